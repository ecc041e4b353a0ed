"""The cache of a model with window layers, whose pages are released as they leave the window.

A sequence has a second page table, for the window pool. It gets each page when a row is about to
write to it, and releases it when no later row can read it. The page stays cached under its hash.

Allocation never fails in the middle of a prompt, since room is *reserved*. A sequence reserves
the most pages of its own that it can hold at once. Those that it *borrows*, from a prefix hit, are
counted once for all their borrowers. The sum never exceeds the pool.
"""

from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from sharkrun.scheduling.hybrid_cache import HybridCache, on_disk
from sharkrun.scheduling.page_hashes import hash_of_page
from sharkrun.scheduling.pages import Match
from sharkrun.scheduling.plan import Plan
from sharkrun.scheduling.sequences import Sequence
from sharkrun.scheduling.tasks import Load, Stats, Transfer
from sharkrun.scheduling.tiered_pool import PoolSize


class WindowShape(NamedTuple):
    """How many window pages one sequence can hold."""

    num_before: int  # The pages that a row reads before the one that it starts in.
    quota: int  # Those, and the pages that the longest row writes to.

    @staticmethod
    def of(window: int, page_size: int, token_budget: int) -> "WindowShape":
        num_before = -(-(window - 1) // page_size)
        return WindowShape(num_before, num_before + 1 - (1 - token_budget) // page_size)

    def least_pool(self, longest: int) -> int:
        """Returns the smallest pool in which any sequence of up to `longest` pages fits alone."""
        return min(longest, self.num_before + self.quota)

    def default_pool(self, num_pages: int) -> int:
        """Returns the size of the window pool that goes with so many full pages."""
        return min(num_pages, 2 * self.quota + num_pages // 4)


@dataclass(slots=True)
class _Window:
    """An admitted sequence's window pages. It holds `table[first_held:]`."""

    # From position 0. Rows in flight share it, so it is replaced and never changed in place.
    table: "array[int]"
    first_held: int
    first_own: int  # Those before it are borrowed.
    num_reserved: int = 0
    load: Load | None = None  # While the disk is being read for it.
    load_end: int = 0  # The boundary that the load reaches.


class WindowCache(HybridCache):
    kind = "window"

    def __init__(
        self,
        size: PoolSize,
        page_size: int,
        has_disk: bool,
        stats: Stats,
        window_pages: int,
        shape: WindowShape,
    ) -> None:
        self._shape = shape
        super().__init__(size, page_size, has_disk, stats, window_pages)

    def clear(self) -> None:
        super().clear()
        self._windows: dict[Sequence, _Window] = {}
        self._num_reserved = 0
        self._borrowed = Counter[int]()  # For each page, its borrowers.
        self._abandoned_loads: dict[Load, int] = {}  # The room that each keeps until it ends.

    # Admission

    @property
    def _side_room(self) -> int:
        return self._side_size.device - self._num_reserved - len(self._borrowed)

    def _first_needed(self, boundary: int) -> int:
        """Returns the first page that is read by a row that starts in the page at `boundary`."""
        return max(boundary - self._shape.num_before, 0)

    def _last_resume_point(self, sequence: Sequence, most: int) -> int:
        boundary = index = most
        while index > self._first_needed(boundary):
            index -= 1
            if not self.side.is_cached(hash_of_page(sequence, index, self.page_size)):
                boundary = index
        self.num_lookups += most - index
        return boundary

    def _resume_hashes(self, sequence: Sequence, boundary: int) -> list[bytes]:
        return self._page_hashes(sequence, self._first_needed(boundary), boundary)

    def _hit_pages(self, sequence: Sequence, boundary: int) -> list[int | None]:
        """Returns the pages that it would borrow, with None for each that is on the host."""
        hashes = self._resume_hashes(sequence, boundary)
        return [self.side.device.page_by_hash.get(page_hash) for page_hash in hashes]

    def _count_side_needed(self, sequence: Sequence, boundary: int) -> int:
        num_new = sum(page not in self._borrowed for page in self._hit_pages(sequence, boundary))
        return num_new + min(self._num_pages_of(sequence) - boundary, self._shape.quota)

    def _room_freed(
        self, victims: list[Sequence], sequence: Sequence, boundary: int
    ) -> Iterator[int]:
        wanted = set(self._hit_pages(sequence, boundary))
        num_returned = Counter[int]()  # By page.
        for victim in victims:
            window = self._windows[victim]
            pages = window.table[window.first_held : window.first_own]
            num_returned.update(pages)
            freed = {page for page in pages if num_returned[page] == self._borrowed[page]}
            yield window.num_reserved + len(freed - wanted)

    def _give_side(self, sequence: Sequence, match: Match) -> None:
        first = self._first_needed(match.num_pages)
        borrowed = self.side.acquire(self._resume_hashes(sequence, match.num_pages))
        self._borrowed.update(borrowed)
        table = array("i", [0]) * first + array("i", borrowed)
        self._windows[sequence] = _Window(table, first, match.num_pages)
        self._reserve(sequence)

    def _reserve(self, sequence: Sequence) -> None:
        """Sets its reservation. That rises only at admission, and with `append_page`."""
        window = self._windows[sequence]
        num_left = len(sequence.pages) - max(window.first_own, window.first_held)
        num_reserved = min(num_left, self._shape.quota)
        self._num_reserved += num_reserved - window.num_reserved
        window.num_reserved = num_reserved

    # The disk

    def _start_side_load(self, sequence: Sequence, boundary: int) -> Load:
        first = max(self._first_needed(boundary), sequence.num_published)
        hashes = self._page_hashes(sequence, first, boundary)
        pages = [self.side.allocate() for _ in hashes]
        transfers = [
            Transfer(on_disk(page_hash), self.side.location("device", page))
            for page_hash, page in zip(hashes, pages, strict=True)
        ]
        window = self._windows[sequence]
        window.load = self._open_side_load(Load(tuple(transfers)), pages)
        window.load_end = boundary
        return window.load

    def _end_side_load(self, sequence: Sequence, load: Load, count: int) -> int:
        window = self._windows[sequence]
        window.load = None
        pages = self._side_loads[load]
        if count < len(pages):
            return sequence.num_published
        first = window.load_end - count
        self._slide(sequence, self._first_needed(window.load_end))
        window.table = window.table + array("i", [0] * (first - len(window.table)) + pages)
        hashes = self._page_hashes(sequence, first, window.load_end)
        for page, page_hash in zip(pages, hashes, strict=True):
            self._cache_side(sequence, self.side.device.retain(page), page_hash)
        return window.load_end

    def end_load(self, load: Load, count: int, sequence: Sequence | None) -> Load | None:
        self._num_reserved -= self._abandoned_loads.pop(load, 0)
        return super().end_load(load, count, sequence)

    # While a sequence runs

    def can_append(self, sequence: Sequence) -> bool:
        is_at_quota = self._windows[sequence].num_reserved == self._shape.quota
        return (is_at_quota or self._side_room > 0) and super().can_append(sequence)

    def append_page(self, sequence: Sequence) -> None:
        super().append_page(sequence)
        self._reserve(sequence)

    def prepare_rows(self, plan: Plan) -> None:
        """Releases the pages that each row's window has left, and adds those that it writes to."""
        page_size = self.page_size
        num_before = self._shape.num_before
        for row, sequence in zip(plan.rows, plan.owners, strict=True):
            window = self._windows[sequence]
            first_needed = row.start_position // page_size - num_before
            if first_needed > window.first_held:
                self._slide(sequence, first_needed)
            num_pages = -(-(row.start_position + len(row.tokens)) // page_size)
            if num_pages > len(window.table):
                added = [self.side.allocate() for _ in range(num_pages - len(window.table))]
                window.table = window.table + array("i", added)
            plan.window_pages.append(window.table)

    def publish(self, sequence: Sequence) -> None:
        window = self._windows[sequence]
        first = max(sequence.num_published, window.first_held)
        super().publish(sequence)
        for index in range(first, sequence.num_published):
            self._publish_page(sequence, index)

    def release(self, sequence: Sequence) -> None:
        window = self._windows[sequence]
        self._release_pages(sequence, len(window.table), sequence.num_published)
        self._num_reserved -= window.num_reserved
        if window.load:
            self._abandoned_loads[window.load] = len(window.load.transfers)
            self._num_reserved += len(window.load.transfers)
        del self._windows[sequence]
        super().release(sequence)

    def _slide(self, sequence: Sequence, first_needed: int) -> None:
        """Releases the pages before one. A task in flight may still be computing the last of them.

        They are cached all the same: whoever hits them is in a later task.
        """
        window = self._windows[sequence]
        num_known = sequence.length // self.page_size
        self._release_pages(sequence, min(first_needed, len(window.table)), num_known)
        window.first_held = first_needed
        self._reserve(sequence)

    def _release_pages(self, sequence: Sequence, stop: int, num_full: int) -> None:
        """Releases the pages before `stop`. Those before `num_full` stay cached."""
        window = self._windows[sequence]
        for index in range(window.first_held, stop):
            page = window.table[index]
            if index < window.first_own:
                self._borrowed[page] -= 1
                if not self._borrowed[page]:
                    del self._borrowed[page]
            elif index < num_full:
                self._publish_page(sequence, index)
            self.side.device.release(page)

    def _publish_page(self, sequence: Sequence, index: int) -> None:
        page = self._windows[sequence].table[index]
        page_hash = hash_of_page(sequence, index, self.page_size)
        if self._cache_side(sequence, page, page_hash) and self._uses_disk(sequence):
            self._save_side(page, page_hash)
