"""The scheduler that callers use: submit, cancel, plan, commit."""

import itertools
from collections import deque
from collections.abc import Hashable
from collections.abc import Sequence as Items
from dataclasses import dataclass
from typing import Protocol

from sharkrun.errors import SharkrunError, require_integer
from sharkrun.scheduling.decode import DecodeScheduler
from sharkrun.scheduling.pages import PagePool
from sharkrun.scheduling.prefill import ChunkedPrefillScheduler
from sharkrun.scheduling.sequences import Plan, Sequence
from sharkrun.scheduling.tasks import Event, LlmRequest, LlmTask

Results = Items[Items[int]]  # For each row, a token for each of the logits that it wanted.


class Runner(Protocol):
    def run(self, task: LlmTask) -> Results: ...


@dataclass
class Stats:
    steps: int = 0
    preemptions: int = 0
    swapped_pages: int = 0
    prefill_tokens: int = 0  # Tokens recomputed after a preemption count again.
    decode_tokens: int = 0


class Scheduler:
    def __init__(
        self,
        *,
        num_pages: int,
        page_size: int = 16,
        max_context: int = 2**31,
        token_budget: int = 256,
        max_sequences: int = 256,
        max_chunked: int = 2,
    ) -> None:
        for name, value in list(locals().items()):
            if name != "self":
                require_integer(name, value, 1, 2**31)
        self.stats = Stats()
        self._pool = PagePool(num_pages, page_size)
        self._max_context, self._token_budget = max_context, token_budget
        # No more than the budget, so that every admitted sequence can advance in every step.
        self._num_seats = min(max_sequences, token_budget)
        self._prefill = ChunkedPrefillScheduler(self._pool, max_chunked)
        self._decode = DecodeScheduler(self._pool, self._preempt_younger)
        self._live: dict[Hashable, dict[int, Sequence]] = {}
        self._in_flight: deque[tuple[LlmTask, Plan]] = deque()
        self._arrivals = itertools.count()

    @property
    def is_idle(self) -> bool:
        return not self._live and not self._in_flight

    @property
    def num_free_pages(self) -> int:
        return self._pool.num_free

    def check(self, request: LlmRequest) -> None:
        """Refuses a request that could never run. It reads no state, so any thread may call it."""
        length, pool = len(request.prompt), self._pool
        if not length:
            raise SharkrunError("the prompt is empty")
        if length > self._max_context:
            raise SharkrunError(
                f"the prompt has {length} tokens, but the context holds {self._max_context}: "
                "shorten it"
            )
        if length > pool.num_pages * pool.page_size:
            raise SharkrunError(
                f"the prompt has {length} tokens, but the pool holds "
                f"{pool.num_pages * pool.page_size} ({pool.num_pages} pages of {pool.page_size}): "
                "shorten it, or raise --pages"
            )
        require_integer("n", request.n, 1, 2**16)
        if request.max_tokens is not None:
            require_integer("max_tokens", request.max_tokens, 1, 2**63)

    def submit(self, request: LlmRequest) -> None:
        self.check(request)
        if request.task_id in self._live:
            raise SharkrunError(f"request {request.task_id!r} is already running")
        # The last token is never fed back, so it needs no slot.
        max_length = min(self._max_context, self._pool.num_pages * self._pool.page_size) + 1
        if request.max_tokens is not None:
            max_length = min(max_length, len(request.prompt) + request.max_tokens)
        choices = self._live[request.task_id] = {}
        for n in range(request.n):
            choices[n] = Sequence(request, n, next(self._arrivals), [*request.prompt], max_length)
            self._prefill.add(choices[n])

    def cancel(self, task_id: Hashable, choice: int | None = None) -> None:
        """Ends a request, or one of its choices. What has already ended is left alone."""
        for sequence in list(self._live.get(task_id, {}).values()):
            if choice in (None, sequence.choice):
                self._finish(sequence)

    def plan(self, now: float = 0.0) -> LlmTask:
        """The next task. It may be asked for before earlier ones are committed."""
        plan = Plan(self._token_budget)
        self._decode.fill(plan)
        num_decodes = len(plan.rows)
        for sequence in self._prefill.fill(plan, self._num_seats - len(self._decode.running)):
            self._decode.add(sequence)
        task = LlmTask(tuple(plan.rows))
        if task:
            self._in_flight.append((task, plan))
            self.stats.steps += 1
            self.stats.decode_tokens += num_decodes
            self.stats.prefill_tokens += self._token_budget - plan.budget - num_decodes
        return task

    def commit(self, task: LlmTask, results: Results) -> list[Event]:
        """Takes the results of the oldest outstanding task."""
        if not task:
            return []
        if not self._in_flight or self._in_flight[0][0] is not task:
            raise ValueError("tasks must be committed once each, in the order of planning")
        if [len(tokens) for tokens in results] != [row.num_logits for row in task.rows]:
            raise ValueError("each row needs one token for each of the logits that it wanted")
        events = []
        for index, (sequence, epoch) in enumerate(self._in_flight.popleft()[1].owners):
            if sequence.epoch == epoch:
                sequence.computed += len(task.rows[index].tokens)
                events += [self._append(sequence, token, index) for token in results[index]]
        return events

    def run(self, runner: Runner) -> list[Event]:
        """Runs everything that has been submitted to its end."""
        events = []
        while task := self.plan():
            events += self.commit(task, runner.run(task))
        return events

    def _append(self, sequence: Sequence, token: int, row: int) -> Event:
        sequence.tokens.append(token)
        reason = None
        if token in sequence.request.stop_tokens:
            reason = "stop"
        elif len(sequence.tokens) >= sequence.max_length:
            reason = "length"
        if reason:
            self._finish(sequence)
        return Event(sequence.request.task_id, sequence.choice, token, reason, row)

    def _preempt_younger(self, needy: Sequence) -> None:
        youngest = max(self._decode.running[-1:] + self._prefill.chunking)
        if needy < youngest:
            self._unseat(youngest)
            self._prefill.add(youngest)
            self.stats.preemptions += 1

    def _finish(self, sequence: Sequence) -> None:
        self._unseat(sequence)
        choices = self._live[sequence.request.task_id]
        del choices[sequence.choice]
        if not choices:
            del self._live[sequence.request.task_id]

    def _unseat(self, sequence: Sequence) -> None:
        # Tasks run in order, so a row in flight is done with its pages before any new owner starts.
        self._prefill.remove(sequence)
        self._decode.remove(sequence)
        self._pool.give_back(sequence.pages)
        sequence.pages, sequence.planned, sequence.computed = (), 0, 0
        sequence.epoch += 1
