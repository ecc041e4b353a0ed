"""The cache of a model with recurrent layers, whose state is one slot for each sequence.

A sequence's *live* slot is updated in place, and can be neither shared nor rewound. So a row also
saves its state to spare slots as it passes chosen page boundaries. Once the row is committed, these
*snapshots* are cached under the hash of the page that ends there. A prefix hit copies one.

A snapshot is *kept*, until it is evicted, where a later request is likely to resume:

- every `SNAPSHOT_TOKENS`, which bounds what a shared start has to compute again;
- at the last boundary before the prompt's final token, for the other choices and for a repeat;
- where another sequence waits for this one, or where this one parted from a cached prefix.

Any other row saves a *rolling* snapshot at its last boundary, if slots are plentiful, which
replaces the one before. The last is kept, for a return from preemption, or for the next
turn of a conversation.

A row with a draft saves the state after each token but its last. If the draft is rejected, one of
those slots becomes the live one.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from sharkrun.scheduling.hybrid_cache import HybridCache, on_disk
from sharkrun.scheduling.page_hashes import hash_of_page
from sharkrun.scheduling.pages import Match
from sharkrun.scheduling.plan import Plan
from sharkrun.scheduling.sequences import Sequence
from sharkrun.scheduling.tasks import Load, RowState, Stats, Transfer
from sharkrun.scheduling.tiered_pool import PoolSize

SNAPSHOT_TOKENS = 512


@dataclass(slots=True)
class _Slots:
    """The slots that an admitted sequence holds. It has a reference for each entry."""

    live: int
    parted_at: int  # The boundary at which the cached pages of its prefix ended.
    snapshots: dict[int, int] = field(default_factory=dict)  # Of rows in flight, by boundary.
    drafted: dict[int, int] = field(default_factory=dict)  # By the number of tokens in the state.
    rolling_hash: bytes | None = None


class StateCache(HybridCache):
    kind = "state"

    def __init__(
        self, size: PoolSize, page_size: int, has_disk: bool, stats: Stats, num_slots: int
    ) -> None:
        super().__init__(size, page_size, has_disk, stats, num_slots)
        self.max_admitted = max(3 * num_slots // 4, 1)  # The rest are for snapshots and drafts.
        self._interval = max(SNAPSHOT_TOKENS // page_size, 1)

    def clear(self) -> None:
        super().clear()
        self._slots: dict[Sequence, _Slots] = {}
        self._rolling: set[bytes] = set()  # The snapshots that their sequences' next will replace.

    @property
    def max_drafted(self) -> int:
        return self._num_spare

    @property
    def _num_spare(self) -> int:
        """How many slots rows may save to. One is left, so that they cannot hold up admission."""
        may_admit = len(self._slots) < self.max_admitted
        return self.side.device.num_free - (1 if may_admit else 0)

    def _hash_at(self, sequence: Sequence, boundary: int) -> bytes:
        return hash_of_page(sequence, boundary - 1, self.page_size)

    # Admission

    @property
    def _side_room(self) -> int:
        return self.side.device.num_free

    def _last_resume_point(self, sequence: Sequence, most: int) -> int:
        boundary = most
        while boundary and not self.side.is_cached(self._hash_at(sequence, boundary)):
            boundary -= 1
        self.num_lookups += most - boundary
        return boundary

    def _resume_hashes(self, sequence: Sequence, boundary: int) -> list[bytes]:
        return [self._hash_at(sequence, boundary)] if boundary else []

    def _count_side_needed(self, sequence: Sequence, boundary: int) -> int:
        return 1

    def _room_freed(
        self, victims: list[Sequence], sequence: Sequence, boundary: int
    ) -> Iterable[int]:
        return [1] * len(victims)

    def _give_side(self, sequence: Sequence, match: Match) -> None:
        if match.num_pages:
            live = self._copy_snapshot(sequence, self._hash_at(sequence, match.num_pages))
        else:
            live = self.side.allocate()  # A row that starts at position 0 does not read it.
        self._slots[sequence] = _Slots(live, match.num_pages + match.num_trimmed)

    def _copy_snapshot(self, sequence: Sequence, page_hash: bytes) -> int:
        self._keep(sequence, page_hash)
        device = self.side.device
        source = device.page_by_hash.get(page_hash)
        if device.num_free == 1 and source is not None and source not in device.ref_counts:
            return self.side.allocate()  # The only free slot is the snapshot's own.
        (live,) = self.side.acquire([], to_copy=page_hash)
        return live

    # The disk

    def _start_side_load(self, sequence: Sequence, boundary: int) -> Load:
        slots = self._slots[sequence]
        slots.parted_at = max(slots.parted_at, boundary)
        live = self.side.location("device", slots.live)
        hashes = self._page_hashes(sequence, sequence.num_published, boundary)
        load = Load(tuple(Transfer(on_disk(each), live) for each in hashes), last_only=True)
        return self._open_side_load(load, [self.side.device.retain(slots.live)])

    def _end_side_load(self, sequence: Sequence, load: Load, count: int) -> int:
        boundary = sequence.num_published + count
        if count and self._num_spare > 0:  # The next to resume here then finds it in memory.
            snapshot = self.side.copy("device", self._slots[sequence].live)
            self._cache_side(sequence, snapshot, self._hash_at(sequence, boundary))
            self.side.device.release(snapshot)
        return boundary

    # While a sequence runs

    def prepare_rows(self, plan: Plan) -> None:
        """Chooses where each row saves its state. Drafts go first, as they have to."""
        if plan.num_drafted:
            for row, sequence in zip(plan.rows, plan.owners, strict=True):
                if sequence.planned > sequence.length:
                    ends = range(row.start_position + 1, sequence.planned)
                    self._slots[sequence].drafted = {end: self.side.allocate() for end in ends}
        page_size = self.page_size
        for row, sequence in zip(plan.rows, plan.owners, strict=True):
            slots = self._slots[sequence]
            start = row.start_position
            saves = slots.drafted  # By the number of tokens in the state.
            if start // page_size != sequence.planned // page_size:
                saves = saves | self._plan_snapshots(sequence, start)
            by_index = tuple([(end - start - 1, slot) for end, slot in saves.items()])
            plan.states.append(RowState(slots.live, by_index))

    def _plan_snapshots(self, sequence: Sequence, start: int) -> dict[int, int]:
        """Takes slots for the snapshots of a row, from its last back. Returns them by position."""
        slots = self._slots[sequence]
        page_size = self.page_size
        last = sequence.planned // page_size
        saves = {}
        for boundary in range(last, start // page_size, -1):
            end = boundary * page_size
            page_hash = self._hash_at(sequence, boundary) if end <= sequence.length else None
            is_kept = self._is_kept(sequence, boundary, page_hash)
            if page_hash and page_hash in self.side.device.page_by_hash:
                if is_kept:
                    self._keep(sequence, page_hash)
            elif end in slots.drafted:
                slots.snapshots[boundary] = self.side.device.retain(slots.drafted[end])
            elif self._num_spare > 0 and (is_kept or (boundary == last and self._may_roll(slots))):
                slots.snapshots[boundary] = saves[end] = self.side.allocate()
        return saves

    def _may_roll(self, slots: _Slots) -> bool:
        """Whether there is room for a sequence's next rolling snapshot.

        They get at most half of the slots that are not live, or they would evict all kept ones.
        """
        num_live = len(self._slots)
        num_saving = len(self.side.device.ref_counts) - num_live
        num_others = len(self._rolling) - (slots.rolling_hash in self._rolling)
        if 2 * (num_saving + num_others) < self._side_size.device - num_live:
            return True
        if slots.rolling_hash:
            self._rolling.discard(slots.rolling_hash)  # It no longer counts, and is left to age.
        return False

    def _is_kept(self, sequence: Sequence, boundary: int, page_hash: bytes | None) -> bool:
        group = sequence.group
        return (
            boundary == (len(group.prompt) - 1) // self.page_size
            or boundary == self._slots[sequence].parted_at
            or (boundary % self._interval == 0 and not group.is_private)
            or (page_hash in self._pending and bool(self._pending[page_hash].waiters))
        )

    def publish(self, sequence: Sequence) -> None:
        slots = self._slots[sequence]
        for boundary in sorted(slots.snapshots):
            if boundary * self.page_size <= sequence.computed:
                self._publish_snapshot(sequence, boundary, slots.snapshots.pop(boundary))
        super().publish(sequence)

    def _publish_snapshot(self, sequence: Sequence, boundary: int, slot: int) -> None:
        slots = self._slots[sequence]
        page_hash = self._hash_at(sequence, boundary)
        if slots.rolling_hash in self._rolling:
            self._rolling.remove(slots.rolling_hash)
            self.side.remove_hashes([slots.rolling_hash])
        slots.rolling_hash = None
        if self._cache_side(sequence, slot, page_hash):
            slots.rolling_hash = page_hash
            self._rolling.add(page_hash)
        if self._is_kept(sequence, boundary, page_hash):
            self._keep(sequence, page_hash)
        self.side.device.release(slot)

    def _keep(self, sequence: Sequence, page_hash: bytes) -> None:
        """Stops a rolling snapshot from being replaced, and writes it to the disk."""
        if page_hash in self._rolling:
            self._rolling.remove(page_hash)
            slot = self.side.device.page_by_hash.get(page_hash)
            if slot is not None and self._uses_disk(sequence):
                self._save_side(slot, page_hash)

    def end_draft(self, sequence: Sequence) -> None:
        """Goes back to the state after the last accepted token."""
        slots = self._slots[sequence]
        saved = slots.drafted.pop(sequence.computed, None)
        if saved is None:
            pass  # All were accepted.
        elif sequence.computed % self.page_size:
            slots.live, saved = saved, slots.live
        else:  # It may be a snapshot by now, which must not change.
            source = self.side.location("device", saved)
            self.transfers.append(Transfer(source, self.side.location("device", slots.live)))
        if saved is not None:
            self.side.device.release(saved)
        self._drop_saves(slots)

    def release(self, sequence: Sequence) -> None:
        slots = self._slots.pop(sequence)
        if slots.rolling_hash:
            self._keep(sequence, slots.rolling_hash)
        self._drop_saves(slots)
        self.side.device.release(slots.live)
        super().release(sequence)

    def _drop_saves(self, slots: _Slots) -> None:
        for saves in (slots.snapshots, slots.drafted):
            while saves:
                _, slot = saves.popitem()
                self.side.device.release(slot)
