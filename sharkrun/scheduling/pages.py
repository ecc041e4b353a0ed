"""The KV cache manager: gives sequences pages, finds prefix hits, and emits page transfers.

Cached pages are on the device, in host memory (where the device's evictions go), or on disk.
The first choice of a request to hit the prompt's pages looks them up and retains them for all the
choices, so admitting or releasing another costs only its own pages.

Tasks run in order, and so do the transfers at the start of each. So a page may be given away
while a row in flight still uses it, and may get its hash as soon as the transfer that fills it
has been emitted.
"""

import itertools
import sys
from array import array
from collections import Counter
from collections.abc import Callable, Collection
from typing import NamedTuple

from sharkrun.scheduling.page_hashes import hash_of_page, page_hashes, partial_page
from sharkrun.scheduling.plan import Plan
from sharkrun.scheduling.sequences import PartialPage, Sequence, SequenceGroup
from sharkrun.scheduling.tasks import Load, Location, Stats, Transfer
from sharkrun.scheduling.tiered_pool import PoolSize, TieredPool


class _PendingPage(NamedTuple):
    """A page that an admitted sequence is going to compute."""

    producer: Sequence
    waiters: list[Sequence]


class Match(NamedTuple):
    """The leading pages of a sequence that are in memory."""

    num_shared: int  # First come this many of its group's shared pages.
    hits: list[bytes]  # Then those with these hashes.
    num_trimmed: int = 0  # So many more are cached, but it cannot resume after them.

    @property
    def num_pages(self) -> int:
        return self.num_shared + len(self.hits)


class PageCache:
    """The cache of a model whose layers all keep full pages. `HybridCache` adds a second pool."""

    allows_chunks = True  # Whether a prompt may be computed over several steps.
    has_partial_pages = True
    max_admitted = sys.maxsize  # Sequences.

    def __init__(self, size: PoolSize, page_size: int, has_disk: bool, stats: Stats) -> None:
        self.page_size = page_size
        self._size = size
        self._has_disk = has_disk
        self._stats = stats
        self.num_lookups = 0  # How many pages admission has looked for: a measure of its work.
        self.clear()

    def clear(self) -> None:
        """Empties the device and the host. No sequence may be holding a page."""
        self.transfers: list[Transfer] = []  # For the next task.
        self.full = TieredPool(self._size, self.transfers, self._stats)
        self.device = self.full.device
        self.host = self.full.host
        self.loads: list[Load] = []  # For the next task.
        self.unblocked: list[Sequence] = []  # They waited for a prefix, and need wait no more.
        self._open_loads: set[Load] = set()
        self._pending: dict[bytes, _PendingPage] = {}  # By hash.
        # How many free pages some waiting sequences need. Any admission can change that.
        self._num_needed: dict[Sequence, int] = {}

    def counts(self) -> dict[str, int]:
        return self.full.counts()

    @property
    def side_sizes(self) -> dict[str, int]:
        return {}

    # Admission

    def wait_for_prefix(self, sequence: Sequence, may_wait_for: Callable[[Sequence], bool]) -> bool:
        """Makes it wait if another sequence is about to compute the pages that it needs next.

        If this returns true, it will appear in `unblocked` when they are computed or abandoned.
        """
        group = sequence.group
        awaited = group.awaited_hash
        if awaited not in self._pending:
            awaited = self._last_coming(sequence)
        if awaited is None or not may_wait_for(self._pending[awaited].producer):
            return False
        self._pending[awaited].waiters.append(sequence)
        return True

    def wake_waiters(self, producer: Sequence) -> None:
        """Unblocks those who wait for a sequence's pages, though it has not computed them."""
        for page_hash in producer.pending_hashes:
            waiters = self._pending[page_hash].waiters
            self.unblocked += waiters
            waiters.clear()

    def is_known_not_to_fit(self, sequence: Sequence) -> bool:
        """Whether too few pages have been freed since it was last found not to fit."""
        return self._num_needed.get(sequence, 0) > self.device.num_free

    def fits(self, sequence: Sequence) -> bool:
        """Whether there are free pages for it. The answer is cheap, and may be out of date."""
        if self._num_pages_of(sequence) <= self.device.num_free:
            return True
        if sequence not in self._num_needed:
            self._count_needed(sequence, self._match_prefix(sequence))
        return not self.is_known_not_to_fit(sequence)

    def count_victims(self, sequence: Sequence, victims: list[Sequence]) -> int | None:
        """Says how many of these, in order, must leave for it to fit. None if all are too few."""
        return self._count_victims(sequence, self._match_prefix(sequence), victims)

    def _count_victims(
        self, sequence: Sequence, match: Match, victims: list[Sequence]
    ) -> int | None:
        device = self.device
        num_missing = self._count_needed(sequence, match) - device.num_free
        if num_missing <= 0:
            return 0
        hit_pages = {device.page_by_hash.get(page_hash) for page_hash in match.hits}
        num_released = Counter[int]()  # By page.
        share_counts: dict[SequenceGroup, dict[int, int]] = {}
        for count, victim in enumerate(victims, 1):
            counts = share_counts.setdefault(victim.group, dict(victim.group.share_counts))
            pages = victim.pages[_drop_share(counts, victim.num_shared) :]
            num_released.update(pages)
            freed = {page for page in pages if num_released[page] == device.ref_counts[page]}
            num_missing -= len(freed - hit_pages)
            if num_missing <= 0:
                return count
        return None

    def admit(self, sequence: Sequence) -> bool:
        """Gives it pages for all its tokens, cached ones first. False if too few are free."""
        match = self._match_prefix(sequence)
        num_spare = self.device.num_free - self._count_needed(sequence, match)
        if self.is_known_not_to_fit(sequence):
            return False
        self._num_needed.clear()
        self._give_pages(sequence, match, num_spare)
        self._mark_pending(sequence)
        return True

    def _give_pages(self, sequence: Sequence, match: Match, num_spare: int) -> None:
        group = sequence.group
        num_shared = match.num_shared
        num_cached = match.num_pages
        partial = self._find_partial(sequence, num_cached, num_spare)
        pages = group.shared_pages[:num_shared]
        pages.extend(self.full.acquire(match.hits, partial.hash if partial else None))
        self.forget_saved(sequence)
        num_fresh = self._num_pages_of(sequence) - len(pages)
        pages.extend([self.full.allocate() for _ in range(num_fresh)])

        # The references to the hits within the prompt pass to the group.
        sequence.num_shared = min(num_cached, len(group.prompt) // self.page_size)
        group.shared_pages += pages[num_shared : sequence.num_shared]
        group.share_counts[sequence.num_shared] = group.share_counts.get(sequence.num_shared, 0) + 1

        sequence.pages = pages
        sequence.computed = partial.end if partial else num_cached * self.page_size
        sequence.planned = sequence.computed
        sequence.num_published = num_cached

    def start_load(self, sequence: Sequence) -> Load | None:
        """Asks the disk for the pages that follow a newly admitted sequence's hit in memory."""
        first, offset = divmod(sequence.computed, self.page_size)
        hashes = self._page_hashes(sequence, first, sequence.first_logit // self.page_size)
        if not self._uses_disk(sequence) or offset or not hashes:
            return None
        transfers = []
        for page_hash, page in zip(hashes, sequence.pages[first:], strict=False):
            self.device.retain(page)  # The load goes on writing if the sequence is cancelled.
            transfers.append(Transfer(Location("disk", page_hash), Location("device", page)))
        load = Load(tuple(transfers))
        self.loads.append(load)
        self._open_loads.add(load)
        return load

    def end_load(self, load: Load, count: int, sequence: Sequence | None) -> Load | None:
        """Caches the first `count` pages of a load, which arrived.

        The sequence, if it still waits, skips them. Returns any further load that it must wait for.
        """
        if load not in self._open_loads:  # It is from before `clear`.
            return None
        self._open_loads.remove(load)
        for source, destination in load.transfers[:count]:
            self.device.add_hash(destination.page, source.page)
        for _, destination in reversed(load.transfers):
            self.device.release(destination.page)
        self._stats.disk_hit_pages += count
        if sequence:
            self._skip_loaded(sequence, count)
        return None

    def _skip_loaded(self, sequence: Sequence, count: int) -> None:
        sequence.computed += count * self.page_size
        sequence.planned = sequence.computed
        self.publish(sequence)

    def _uses_disk(self, sequence: Sequence) -> bool:
        return self._has_disk and not sequence.group.is_private

    # While a sequence runs

    def can_append(self, sequence: Sequence) -> bool:
        return self.device.num_free > 0

    def append_page(self, sequence: Sequence) -> None:
        page = self.full.allocate()
        sequence.pages = sequence.pages + array("i", [page])  # Rows keep the old table.

    @property
    def max_drafted(self) -> int:
        """The most draft tokens that this step can take, as far as they need more than pages."""
        return sys.maxsize

    def prepare_rows(self, plan: Plan) -> None:
        """Gives the rows of a finished plan whatever they need beside their pages."""

    def end_draft(self, sequence: Sequence) -> None:
        """Undoes what a draft's rejected tokens did. In pages, they are simply overwritten."""

    def publish(self, sequence: Sequence) -> None:
        """Puts its newly computed pages in the prefix cache, and unblocks any who wait for them."""
        group = sequence.group
        first = sequence.num_published
        sequence.num_published = sequence.computed // self.page_size
        for index in range(first, sequence.num_published):
            page = sequence.pages[index]
            page_hash = hash_of_page(sequence, index, self.page_size)
            is_new = self.device.add_hash(page, page_hash)
            if is_new and self._uses_disk(sequence):
                on_disk = Location("disk", page_hash)
                self.transfers.append(Transfer(Location("device", page), on_disk))
            if sequence.pending_hashes:
                self._resolve_pending(sequence, page_hash)
        fork = group.fork_page
        if fork and sequence.computed >= fork.end:
            self.device.add_hash(sequence.pages[fork.end // self.page_size], fork.hash)
            self._resolve_pending(sequence, fork.hash)

    # Preemption, and the end of a sequence

    def save_partial(self, sequence: Sequence) -> None:
        """Caches the partly filled page of a sequence that is about to leave, for its return."""
        if partial := self._own_partial(sequence):
            sequence.saved_partial = partial
            self.device.add_hash(sequence.pages[partial.end // self.page_size], partial.hash)

    def swap_out(self, sequence: Sequence) -> None:
        """Keeps the pages that only it uses on the host, as far as there is room."""
        first = _drop_share(dict(sequence.group.share_counts), sequence.num_shared)
        hashes = self._page_hashes(sequence, first, sequence.num_published)
        sequence.saved_partial = self._own_partial(sequence)
        if sequence.saved_partial:
            hashes.append(sequence.saved_partial.hash)
        for page, page_hash in zip(sequence.pages[first:], hashes, strict=False):
            if (host_page := self.full.swap_out(page, page_hash)) is not None:
                sequence.swapped_pages.append(host_page)

    def release_swapped(self, sequence: Sequence) -> None:
        """Frees its pages on the host. They stay cached until they are evicted."""
        while sequence.swapped_pages:
            self.host.release(sequence.swapped_pages.pop())

    def forget_saved(self, sequence: Sequence) -> None:
        """Drops what was kept for the return of a sequence that has now returned or ended."""
        self.release_swapped(sequence)
        self._num_needed.pop(sequence, None)
        if sequence.saved_partial:
            self._remove_hashes([sequence.saved_partial.hash])
        sequence.saved_partial = None

    def release(self, sequence: Sequence) -> None:
        """Frees an admitted sequence's pages. The full ones stay cached until they are evicted."""
        group = sequence.group
        first = _drop_share(group.share_counts, sequence.num_shared)
        del group.shared_pages[max(group.share_counts, default=0) :]
        pages = sequence.pages[first:]
        published = self._page_hashes(sequence, first, sequence.num_published)
        # If two sequences computed the same page, this one's may be the only copy by now.
        for page, page_hash in zip(pages, published, strict=False):
            self.device.add_hash(page, page_hash)
        for page in reversed(pages):  # So that the end of a prefix is evicted first.
            self.device.release(page)
        for page_hash in list(sequence.pending_hashes):
            self._resolve_pending(sequence, page_hash)
        if group.is_private:
            group.private_hashes.update(published)
        sequence.pages = array("i")
        sequence.num_shared = 0
        sequence.planned = 0
        sequence.computed = 0
        sequence.num_published = 0
        sequence.epoch += 1

    def touch_on_disk(self, sequence: Sequence) -> None:
        """Marks an ending sequence's pages as just used, but for those that other choices hold."""
        if sequence.is_admitted and self._uses_disk(sequence):
            first = _drop_share(dict(sequence.group.share_counts), sequence.num_shared)
            for page_hash in reversed(self._page_hashes(sequence, first, sequence.num_published)):
                on_disk = Location("disk", page_hash)
                self.transfers.append(Transfer(on_disk, on_disk))

    def evict_private_pages(self, group: SequenceGroup) -> None:
        """Drops the cached pages that only this request, which has ended, could have hit."""
        self._remove_hashes(group.private_hashes)
        if group.fork_page:
            self._remove_hashes([group.fork_page.hash])

    def _remove_hashes(self, hashes: Collection[bytes]) -> None:
        self.full.remove_hashes(hashes)

    # Hashes and lookups

    def _page_hashes(self, sequence: Sequence, first: int, stop: int) -> list[bytes]:
        return page_hashes(sequence, first, stop, self.page_size)

    def _own_partial(self, sequence: Sequence) -> PartialPage | None:
        """Hashes its last computed page for it alone, so that it can drop the hash on return."""
        if not self.has_partial_pages:
            return None
        salt = b"%d" % sequence.submit_order
        return partial_page(sequence, sequence.computed, self.page_size, salt)

    def _num_pages_of(self, sequence: Sequence) -> int:
        return -(-sequence.length // self.page_size)

    def _match_prefix(self, sequence: Sequence) -> Match:
        """Finds the leading run of its pages that is in memory.

        A token whose logits are wanted has to be computed, so reuse stops before the first one.
        """
        num_reusable = sequence.first_logit // self.page_size
        num_shared = min(len(sequence.group.shared_pages), num_reusable)
        hashes = self._page_hashes(sequence, num_shared, num_reusable)
        self.num_lookups += len(hashes)
        return Match(num_shared, list(itertools.takewhile(self.full.is_cached, hashes)))

    def _count_needed(self, sequence: Sequence, match: Match) -> int:
        """Counts the free pages that admitting it would take. A hit on a page in use takes none."""
        device = self.device
        num_in_use = sum(device.page_by_hash.get(each) in device.ref_counts for each in match.hits)
        self._num_needed[sequence] = self._num_pages_of(sequence) - match.num_shared - num_in_use
        return self._num_needed[sequence]

    def _last_coming(self, sequence: Sequence) -> bytes | None:
        """Returns the last of the pages that it needs next and that others are going to compute."""
        group = sequence.group
        first = self._match_prefix(sequence).num_pages
        missing = self._page_hashes(sequence, first, sequence.first_logit // self.page_size)
        num_common = (len(group.prompt) - 1) // self.page_size - first  # With the other choices.
        if group.fork_page and not group.scorer and num_common >= 0:
            missing.insert(num_common, group.fork_page.hash)
            num_common += 1
        coming = list(itertools.takewhile(self._pending.__contains__, missing))
        if not coming:
            return None
        if num_common > 0 and not sequence.request.score:
            group.awaited_hash = coming[:num_common][-1]
        return coming[-1]

    def _find_partial(self, sequence: Sequence, index: int, num_spare: int) -> PartialPage | None:
        """Finds a cached partial page that can be copied to be the sequence's page `index`."""
        group = sequence.group
        fork = None if group.scorer else group.fork_page  # A scorer needs the prompt's logits.
        for partial in (sequence.saved_partial, fork):
            is_next = partial and partial.end // self.page_size == index
            if partial and is_next and self.full.is_cached(partial.hash):
                # An evictable source counts as free, so holding it for the copy takes a spare page.
                page = self.device.page_by_hash.get(partial.hash)
                if num_spare or page is None or page in self.device.ref_counts:
                    return partial
        return None

    def _mark_pending(self, sequence: Sequence) -> None:
        """Announces the pages that it will compute, unless they are cached or already announced."""
        num_full = sequence.length // self.page_size
        hashes = self._page_hashes(sequence, sequence.num_published, num_full)
        fork = sequence.group.fork_page
        if fork and sequence.computed < fork.end:
            hashes.append(fork.hash)
        for page_hash in hashes:
            if page_hash not in self._pending and self._is_worth_announcing(page_hash):
                sequence.pending_hashes[page_hash] = None
                self._pending[page_hash] = _PendingPage(sequence, [])

    def _is_worth_announcing(self, page_hash: bytes) -> bool:
        return not self.full.is_cached(page_hash)

    def _resolve_pending(self, sequence: Sequence, page_hash: bytes) -> None:
        if page_hash in sequence.pending_hashes:
            del sequence.pending_hashes[page_hash]
            self.unblocked += self._pending.pop(page_hash).waiters


def _drop_share(share_counts: dict[int, int], num_shared: int) -> int:
    """Takes one choice out of a group's counts. Returns how many of its pages the group keeps."""
    share_counts[num_shared] -= 1
    if not share_counts[num_shared]:
        del share_counts[num_shared]
    return min(num_shared, max(share_counts, default=0))
