"""The step loop: the scheduler plans a batch, the runner computes it, and the jobs get the tokens.

The loop has no thread of its own, and handles no faults. The supervisor calls `step`.
"""

import itertools
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sharkrun.engine.observer import Observer, StepReport
from sharkrun.engine.output import OutputRouter
from sharkrun.engine.quarantine import Quarantine, SequenceId
from sharkrun.engine.speculation import Drafter, Speculation
from sharkrun.runtime.runner import ModelRunner
from sharkrun.runtime.selection import Outcome
from sharkrun.scheduling import LlmTask, Load, Scheduler


class _Launched(NamedTuple):
    """A task that the runner has been given, and whose results have not been committed."""

    task: LlmTask
    wait: Callable[[], Outcome]
    planning_seconds: float


class Loop:
    """Steps one model. With `overlap`, it plans each batch while the one before is running."""

    def __init__(
        self,
        runner: ModelRunner,
        scheduler: Scheduler,
        overlap: bool | None = None,
        observers: Sequence[Observer] = (),
        drafter: Drafter | None = None,
    ) -> None:
        self.runner = runner
        self.scheduler = scheduler
        self.quarantine = Quarantine(scheduler)
        self.speculation = Speculation(scheduler, drafter)
        self.router = OutputRouter(scheduler, self.quarantine, self.speculation, observers)
        # The runner calls this, from another thread, when pages have been read from disk.
        self.on_loaded: Callable[[Load, int], None] = scheduler.loaded
        self._observers = observers
        # True is always, False is never, and None is for a CPU's lone decodes.
        self._overlap = True if overlap is None and not runner.is_cpu else overlap
        self._in_flight: deque[_Launched] = deque()  # Oldest first. There are two at most.
        self._may_overlap = False  # Whether a task may be planned behind the newest in flight.

    def step(self) -> bool:
        """Launches a batch and commits one. Returns False if there is no work.

        Without overlap, they are the same batch. With it, successive calls launch 1; launch 2 and
        commit 1; launch 3 and commit 2; and so on.
        """
        # A request that may have killed a worker runs alone.
        self.quarantine.isolate_suspect(self.router.jobs, self.router.paused)
        has_launched = self._may_plan() and self._launch_next()
        if has_launched and self._may_overlap and len(self._in_flight) == 1:
            return True  # Leave it running, so that the next step plans while the device works.
        if not self._in_flight:
            return False
        self._commit_oldest()
        return True

    def discard_in_flight(self) -> list[SequenceId]:
        """Forgets what a lost runner held, and returns the sequences that it was computing."""
        running = [(row.task_id, row.choice) for each in self._in_flight for row in each.task.rows]
        stages = (stage for each in self._in_flight for stage in each.task.encoder_stages)
        running += [(stage.task_id, 0) for stage in stages if stage.task_id in self.router.jobs]
        self._in_flight.clear()
        self.scheduler.restart()
        return running

    def close(self) -> None:
        """Closes the runners, and drops every reference to them so that their memory is freed."""
        self.runner.close()
        self.speculation.close()
        self._in_flight.clear()
        del self.runner

    def _may_plan(self) -> bool:
        """True if nothing is in flight, or if overlap is allowed and no draft needs its tokens."""
        if not self._in_flight:
            return True
        return self._may_overlap and not self.speculation.is_worth_waiting_for()

    def _launch_next(self) -> bool:
        """Plans a task and gives it to the runner. Returns False if there was nothing to plan."""
        drafts = None if self._in_flight else self.speculation.draft(self.router.selections)
        start = time.monotonic()
        task = self.scheduler.plan(start, drafts)
        if not task:
            return False
        planning_seconds = time.monotonic() - start

        jobs = self.router.jobs
        sampled = [(jobs[row.task_id], row) for row in task.rows if row.num_logits]
        selections = [each for job, row in sampled for each in job.selections(row)]
        wants_logits = any(job.wants_logits for job, _ in sampled)
        wait = self.runner.launch(task, selections, wants_logits, self.on_loaded)
        self._in_flight.append(_Launched(task, wait, planning_seconds))
        self._may_overlap = self._wants_overlap(task) and not any(
            job.needs_tokens for job, _ in sampled
        )
        return True

    def _wants_overlap(self, task: LlmTask) -> bool:
        if self._overlap is not None:
            return self._overlap
        # By default a CPU overlaps only a lone decode: the one case that measures faster.
        return len(task.rows) == 1 and task.entry_point == "decode"

    def _commit_oldest(self) -> None:
        """Waits for the oldest task, tells the scheduler its tokens, and delivers them."""
        task, wait, planning_seconds = self._in_flight[0]
        outcome = wait()
        self._in_flight.popleft()  # Only now: if the runner is lost, this task takes the blame.

        start = time.monotonic()
        page_counts = self.scheduler.page_counts() if self._observers else {}
        events = self.scheduler.commit(task, _tokens_by_row(task, outcome), outcome.seconds)
        planning_seconds += time.monotonic() - start
        for observer in self._observers:
            observer.step(
                StepReport(
                    task, outcome.start, outcome.seconds, planning_seconds, events, page_counts
                )
            )
        self.quarantine.credit(events)
        self.router.deliver(events, outcome)


def _tokens_by_row(task: LlmTask, outcome: Outcome) -> list[list[int]]:
    tokens = [each.token for each in outcome.selected]
    bounds = itertools.accumulate([row.num_logits for row in task.rows], initial=0)
    return [tokens[start:stop] for start, stop in itertools.pairwise(bounds)]
