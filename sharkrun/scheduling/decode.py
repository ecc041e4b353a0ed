"""Advances the sequences whose prompts are planned, by a token and any draft each step."""

import bisect
from collections.abc import Callable

from sharkrun.scheduling.pages import PageCache
from sharkrun.scheduling.sequences import PATIENCE, Plan, Sequence
from sharkrun.scheduling.tasks import Drafts


class DecodeScheduler:
    def __init__(self, cache: PageCache, preempt_junior: Callable[[Sequence], bool]) -> None:
        self._cache, self._preempt_junior = cache, preempt_junior
        self.running: list[Sequence] = []  # The most senior first.
        self._num_skips = 0  # Steps in a row that left some out.

    def add(self, sequence: Sequence) -> None:
        bisect.insort(self.running, sequence, key=lambda each: each.seniority)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)

    @property
    def is_overdue(self) -> bool:
        return self._num_skips >= PATIENCE

    def ready(self, plan: Plan) -> list[Sequence]:
        """Those with a token to feed and a slot for it. The token may still be in the making."""
        ready, size = [], self._cache.page_size
        # Preemption shortens the list only after this loop's place, so no choice is ever undone.
        for sequence in self.running:
            at = sequence.planned
            if (
                at < len(sequence.tokens)
                or (sequence.latest[0] == plan.number - 1 and at + 1 < sequence.max_length)
            ) and (at < len(sequence.pages) * size or self._grow(sequence)):
                ready.append(sequence)
        return ready

    def fill(self, plan: Plan, ready: list[Sequence], budget: int, drafts: Drafts) -> None:
        spare = budget - len(ready)
        for sequence in ready[:budget]:
            plan.add(sequence, 1)
            if drafts and (draft := self._fit(sequence, drafts, spare)):
                plan.extend(sequence, draft)
                spare -= len(draft)
        self._num_skips = self._num_skips + 1 if budget < len(ready) else 0

    def _fit(self, sequence: Sequence, drafts: Drafts, spare: int) -> tuple[int, ...]:
        """As much of its draft as it has use and room for. A draft never preempts."""
        at, cache = sequence.planned, self._cache
        if spare <= 0 or at != len(sequence.tokens) or at != sequence.computed + 1:
            return ()
        draft = drafts.get((sequence.request.task_id, sequence.choice), ())
        stop = min(at + len(draft), at + spare, sequence.max_length - 1)
        while len(sequence.pages) * cache.page_size < stop and cache.device.num_free:
            cache.grow(sequence)
        return tuple(draft[: min(stop, len(sequence.pages) * cache.page_size) - at])

    def _grow(self, sequence: Sequence) -> bool:
        """The most junior has nobody to take a page from, and waits with its work intact."""
        while not self._cache.device.num_free:
            if not self._preempt_junior(sequence):
                return False
        self._cache.grow(sequence)
        return True
