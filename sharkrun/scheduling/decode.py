"""Advances the sequences whose prompts are planned, by a token and any draft each step."""

import bisect
from collections.abc import Callable
from operator import attrgetter

from sharkrun.scheduling.pages import PageCache
from sharkrun.scheduling.plan import Plan
from sharkrun.scheduling.sequences import MAX_SKIPS, Sequence
from sharkrun.scheduling.tasks import Drafts

_ADMIT_ORDER = attrgetter("admit_order")


class DecodeScheduler:
    """Holds each sequence from the end of its prompt until it finishes or is preempted."""

    def __init__(self, cache: PageCache, preempt_junior: Callable[[Sequence], bool]) -> None:
        """The callback preempts the newest sequence. It returns False if that is the one given."""
        self._cache = cache
        self._preempt_newest = preempt_junior
        self.running: list[Sequence] = []  # In the order of admission.
        self._num_skips = 0  # Steps in a row in which some that were ready got no token.
        self._skipped: set[Sequence] = set()  # Those that got none in the last step.

    def add(self, sequence: Sequence) -> None:
        bisect.insort(self.running, sequence, key=_ADMIT_ORDER)

    def remove(self, sequence: Sequence) -> None:
        index = bisect.bisect_left(self.running, sequence.admit_order, key=_ADMIT_ORDER)
        if index < len(self.running) and self.running[index] is sequence:
            del self.running[index]

    @property
    def is_overdue(self) -> bool:
        """Whether decodes have been skipped so often that they all have to advance now."""
        return self._num_skips >= MAX_SKIPS

    def ready(self, plan: Plan) -> list[Sequence]:
        """Returns the sequences that have a token to feed in, and room for it in their pages.

        The token is either known, or being sampled by the previous task, which is still in flight.
        """
        ready = []
        page_size = self._cache.page_size
        previous_task = plan.task_number - 1
        # Preemption removes only sequences that this loop has yet to reach, so nothing is undone.
        for sequence in self.running:
            position = sequence.planned
            has_token = position < sequence.length or (
                sequence.pending_task == previous_task and position + 1 < sequence.max_length
            )
            if has_token and (position < len(sequence.pages) * page_size or self._grow(sequence)):
                ready.append(sequence)
        return ready

    def fill(self, plan: Plan, ready: list[Sequence], budget: int, drafts: Drafts) -> None:
        """Adds a row of one token for each ready sequence. Drafts get the rest of the budget."""
        chosen = self._choose(ready, budget)
        self._num_skips = self._num_skips + 1 if self._skipped else 0
        draft_budget = min(budget - len(ready), self._cache.max_drafted)
        if draft_budget <= 0 or not any(drafts.values()):
            plan.add_decodes(chosen)
            return
        for sequence in chosen:
            plan.add_decodes([sequence])
            if draft := self._fit_draft(sequence, drafts, draft_budget):
                plan.add_draft(sequence, draft)
                draft_budget -= len(draft)

    def _choose(self, ready: list[Sequence], budget: int) -> list[Sequence]:
        """Returns those that fit the budget, in order. Those with the most slots sit out first."""
        if len(ready) <= budget:
            self._skipped.clear()
            return ready
        skipped = self._skipped

        def order(each: Sequence) -> tuple[int, ...]:
            group = each.group
            has_run = each not in skipped
            return has_run, each.request.priority, group.num_slots, group.usage.num_slots

        self._skipped = set(sorted(ready, key=order)[budget:] if budget else ready)
        return [sequence for sequence in ready if sequence not in self._skipped]

    def _fit_draft(self, sequence: Sequence, drafts: Drafts, budget: int) -> tuple[int, ...]:
        """Cuts its draft to the budget, its length limit and the free pages. It never preempts."""
        start = sequence.planned
        has_earlier_row_in_flight = start != sequence.length or start != sequence.computed + 1
        if budget <= 0 or has_earlier_row_in_flight:
            return ()
        cache = self._cache
        draft = drafts.get((sequence.request.task_id, sequence.choice), ())
        stop = min(start + len(draft), start + budget, sequence.max_length - 1)
        while len(sequence.pages) * cache.page_size < stop and cache.can_append(sequence):
            cache.append_page(sequence)
        stop = min(stop, len(sequence.pages) * cache.page_size)
        return tuple(draft[: stop - start])

    def _grow(self, sequence: Sequence) -> bool:
        """Gives it one more page. The newest sequence has to wait, and later preempts itself."""
        while not self._cache.can_append(sequence):
            if not self._preempt_newest(sequence):
                return False
        self._cache.append_page(sequence)
        sequence.num_skips = 0
        return True
