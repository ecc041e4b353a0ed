"""The cache manager of an encoder, which computes a sequence in one step and keeps none of it."""

from array import array
from collections.abc import Callable

from sharkrun.scheduling.pages import PageCache
from sharkrun.scheduling.sequences import Sequence
from sharkrun.scheduling.tasks import Stats
from sharkrun.scheduling.tiered_pool import PoolSize

# A sequence counts as admitted while it has a page table. No kernel reads this one.
_PLACEHOLDER = array("i", [0])


class NoCache(PageCache):
    """Has no pages. Every sequence fits, and none finds a prefix or leaves one."""

    allows_chunks = False
    has_partial_pages = False

    def __init__(self, page_size: int, stats: Stats) -> None:
        super().__init__(PoolSize(0, 0), page_size, False, stats)

    def wait_for_prefix(self, sequence: Sequence, may_wait_for: Callable[[Sequence], bool]) -> bool:
        return False

    def fits(self, sequence: Sequence) -> bool:
        return True

    def count_victims(self, sequence: Sequence, victims: list[Sequence]) -> int:
        return 0

    def admit(self, sequence: Sequence) -> bool:
        sequence.pages = _PLACEHOLDER
        return True

    def start_load(self, sequence: Sequence) -> None:
        pass

    def publish(self, sequence: Sequence) -> None:
        pass

    def swap_out(self, sequence: Sequence) -> None:
        pass

    def release(self, sequence: Sequence) -> None:
        sequence.pages = array("i")
        sequence.planned = 0
        sequence.computed = 0
        sequence.epoch += 1
