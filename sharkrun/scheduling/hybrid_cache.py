"""What the caches of models with window layers and with recurrent layers have in common.

Such a model has a *side pool* beside its full pages: of window pages, or of state slots. What the
side pool caches has the same hashes as the full pages, and moves through the same tiers.

A sequence can start only from a *resume point*: a page boundary up to which the full pages are
cached, and for which the side pool has the window's pages or a snapshot of the state. So a prefix
hit is trimmed to its last resume point, and no partly filled page is ever cached.

The disk is read in two loads. The first finds how far the full pages go, and the second fetches
what the side pool needs there. If that fails, the sequence starts from its hit in memory.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable

from sharkrun.scheduling.pages import Match, PageCache
from sharkrun.scheduling.sequences import Sequence
from sharkrun.scheduling.tasks import Load, Location, Stats, Transfer
from sharkrun.scheduling.tiered_pool import PoolSize, TieredPool


def host_share(num_side: int, size: PoolSize) -> int:
    """Returns the side pool's size on the host, which has as large a share as on the device."""
    return -(-size.host * num_side // max(size.device, 1))


class HybridCache(PageCache, ABC):
    """A `PageCache` with a side pool. Boundaries and resume points are counted in pages."""

    has_partial_pages = False
    kind: str  # The side pool's name.

    def __init__(
        self, size: PoolSize, page_size: int, has_disk: bool, stats: Stats, num_side: int
    ) -> None:
        self._side_size = PoolSize(num_side, host_share(num_side, size))
        super().__init__(size, page_size, has_disk, stats)

    def clear(self) -> None:
        super().clear()
        self.side = TieredPool(self._side_size, self.transfers, self._stats, offset=self._size)
        self._side_needed: dict[Sequence, int] = {}  # Valid for those in `_num_needed`.
        self._side_swapped: dict[Sequence, list[int]] = {}  # Held on the host until they return.
        self._side_loads: dict[Load, list[int]] = {}  # The open ones, and the pages that they hold.

    def counts(self) -> dict[str, int]:
        return super().counts() | self.side.counts(f"{self.kind}_")

    @property
    def side_sizes(self) -> dict[str, int]:
        return {self.kind: self._side_size.device, f"{self.kind}_host": self._side_size.host}

    # What each kind of side pool defines

    @property
    @abstractmethod
    def _side_room(self) -> int:
        """How much of the side pool admissions may take."""

    @abstractmethod
    def _last_resume_point(self, sequence: Sequence, most: int) -> int:
        """Returns the last boundary, up to `most`, at which the side pool lets it resume."""

    @abstractmethod
    def _resume_hashes(self, sequence: Sequence, boundary: int) -> list[bytes]:
        """Returns the hashes of what the side pool must have for a sequence to resume there."""

    @abstractmethod
    def _count_side_needed(self, sequence: Sequence, boundary: int) -> int:
        """Says how much of `_side_room` it takes to admit a sequence that resumes there."""

    @abstractmethod
    def _room_freed(
        self, victims: list[Sequence], sequence: Sequence, boundary: int
    ) -> Iterable[int]:
        """Yields the room that each victim's leaving makes for a sequence that resumes there."""

    @abstractmethod
    def _give_side(self, sequence: Sequence, match: Match) -> None:
        """Gives a sequence that has just got its full pages its part of the side pool."""

    @abstractmethod
    def _start_side_load(self, sequence: Sequence, boundary: int) -> Load:
        """Asks the disk for what it takes to resume there. The full pages have been loaded."""

    @abstractmethod
    def _end_side_load(self, sequence: Sequence, load: Load, count: int) -> int:
        """Takes over what a side load has read, and returns the resume point."""

    # Admission

    def is_known_not_to_fit(self, sequence: Sequence) -> bool:
        if sequence not in self._num_needed:
            return False
        lacks_side = self._side_needed[sequence] > self._side_room
        return lacks_side or super().is_known_not_to_fit(sequence)

    def fits(self, sequence: Sequence) -> bool:
        if sequence not in self._num_needed:
            self._count_needed(sequence, self._match_prefix(sequence))
        return not self.is_known_not_to_fit(sequence)

    def _count_victims(
        self, sequence: Sequence, match: Match, victims: list[Sequence]
    ) -> int | None:
        num_for_pages = super()._count_victims(sequence, match, victims)
        if num_for_pages is None:
            return None
        freed = self._room_freed(victims, sequence, match.num_pages)
        for count, room in enumerate(itertools.accumulate(freed, initial=self._side_room)):
            if room >= self._side_needed[sequence]:
                return max(count, num_for_pages)
        return None

    def _match_prefix(self, sequence: Sequence) -> Match:
        cached = super()._match_prefix(sequence)
        boundary = self._last_resume_point(sequence, cached.num_pages)
        num_shared = min(cached.num_shared, boundary)
        return Match(num_shared, cached.hits[: boundary - num_shared], cached.num_pages - boundary)

    def _count_needed(self, sequence: Sequence, match: Match) -> int:
        self._side_needed[sequence] = self._count_side_needed(sequence, match.num_pages)
        return super()._count_needed(sequence, match)

    def _give_pages(self, sequence: Sequence, match: Match, num_spare: int) -> None:
        super()._give_pages(sequence, match, num_spare)
        self._give_side(sequence, match)
        sequence.note_resume_point()
        if self._uses_disk(sequence) and sequence.group.cached_tokens is None:
            for page_hash in self._resume_hashes(sequence, match.num_pages):
                self.transfers.append(Transfer(on_disk(page_hash), on_disk(page_hash)))

    def _is_worth_announcing(self, page_hash: bytes) -> bool:
        return True  # A cached page is of no use to others until there is a resume point after it.

    def _last_coming(self, sequence: Sequence) -> bytes | None:
        """Looks past the cached pages that follow its resume point, to those being computed."""
        match = self._match_prefix(sequence)
        first = match.num_pages + match.num_trimmed
        stop = sequence.first_logit // self.page_size
        reachable = self._page_hashes(sequence, match.num_pages, first)
        reachable += itertools.takewhile(
            lambda page_hash: page_hash in self._pending or self.full.is_cached(page_hash),
            self._page_hashes(sequence, first, stop),
        )
        coming = [page_hash for page_hash in reachable if page_hash in self._pending]
        if not coming:
            return None
        num_common = (len(sequence.group.prompt) - 1) // self.page_size
        if stop == num_common and not sequence.request.score:
            sequence.group.awaited_hash = coming[-1]
        return coming[-1]

    # The disk

    def end_load(self, load: Load, count: int, sequence: Sequence | None) -> Load | None:
        if load in self._side_loads:
            if sequence:
                self._resume_loaded(sequence, self._end_side_load(sequence, load, count))
            for page in self._side_loads.pop(load):
                self.side.device.release(page)
            return None
        # The full pages get no hashes yet: those after the resume point will be written again.
        super().end_load(load, 0, None)
        if sequence and count:
            return self._start_side_load(sequence, sequence.num_published + count)
        return None

    def _open_side_load(self, load: Load, pages: list[int]) -> Load:
        """Emits a load. It owns a reference to each of `pages`, as it outlasts a cancellation."""
        self._side_loads[load] = pages
        self.loads.append(load)
        return load

    def _resume_loaded(self, sequence: Sequence, boundary: int) -> None:
        first = sequence.num_published
        for index, page_hash in enumerate(self._page_hashes(sequence, first, boundary), first):
            self.device.add_hash(sequence.pages[index], page_hash)
        self._stats.disk_hit_pages += boundary - first
        self._skip_loaded(sequence, boundary - first)

    def _cache_side(self, sequence: Sequence, page: int, page_hash: bytes) -> bool:
        """Lets a hash find a page of the side pool. False if the hash already has one."""
        if sequence.group.is_private:
            sequence.group.private_hashes.add(page_hash)
        return self.side.device.add_hash(page, page_hash)

    def _save_side(self, page: int, page_hash: bytes) -> None:
        self.transfers.append(Transfer(self.side.location("device", page), on_disk(page_hash)))

    # Preemption, and the end of a sequence

    def swap_out(self, sequence: Sequence) -> None:
        super().swap_out(sequence)
        boundary = self._last_resume_point(sequence, sequence.num_published)
        swapped = self._side_swapped.setdefault(sequence, [])
        for page_hash in self._resume_hashes(sequence, boundary):
            page = self.side.device.page_by_hash.get(page_hash)
            if page is not None and (held := self.side.swap_out(page, page_hash)) is not None:
                swapped.append(held)

    def release_swapped(self, sequence: Sequence) -> None:
        super().release_swapped(sequence)
        for page in self._side_swapped.pop(sequence, ()):
            self.side.host.release(page)

    def forget_saved(self, sequence: Sequence) -> None:
        super().forget_saved(sequence)
        self._side_needed.pop(sequence, None)

    def _remove_hashes(self, hashes: Collection[bytes]) -> None:
        super()._remove_hashes(hashes)
        self.side.remove_hashes(hashes)


def on_disk(page_hash: bytes) -> Location:
    """Names a page of the side pool on the disk, apart from the full page with the same hash."""
    return Location("disk", page_hash + b" side")
