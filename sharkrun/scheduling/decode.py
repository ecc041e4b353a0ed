"""Advances the sequences whose prompts are planned, by a token each step."""

import bisect
from collections.abc import Callable

from sharkrun.scheduling.pages import PagePool
from sharkrun.scheduling.sequences import Plan, Sequence


class DecodeScheduler:
    def __init__(self, pool: PagePool, preempt_younger: Callable[[Sequence], None]) -> None:
        self._pool, self._preempt_younger = pool, preempt_younger
        self.running: list[Sequence] = []  # Oldest first.

    def add(self, sequence: Sequence) -> None:
        bisect.insort(self.running, sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)

    def fill(self, plan: Plan) -> None:
        # Preemption shortens the list only behind this loop's place, so no row is ever undone.
        for sequence in self.running:
            if plan.budget and sequence.num_unplanned and self._has_slot(sequence):
                plan.add(sequence, 1)

    def _has_slot(self, sequence: Sequence) -> bool:
        """The youngest has nobody to take a page from, and waits with its work intact."""
        if sequence.planned < len(sequence.pages) * self._pool.page_size:
            return True
        if not self._pool.num_free:
            self._preempt_younger(sequence)
        page = self._pool.take(1)
        sequence.pages += page or ()
        return page is not None
