"""The one loop that joins the scheduler, the runner and the requests, on a thread of its own.

Other threads reach it only by posting actions to its inbox.
"""

import itertools
import math
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import attrgetter

from sharkrun.errors import SharkrunError
from sharkrun.generation import Generation
from sharkrun.runtime.runner import LocalRunner
from sharkrun.runtime.selection import Outcome, Selection
from sharkrun.runtime.worker import Worker
from sharkrun.scheduling import LlmTask, LlmTaskInput, Load, Scheduler
from sharkrun.scoring import Scoring
from sharkrun.speculation import Drafter
from sharkrun.timeline import Timeline

Job = Generation | Scoring


class Loop:
    def __init__(
        self,
        runner: LocalRunner,
        scheduler: Scheduler,
        overlap: bool | None,
        timeline: Timeline | None,
        drafter: Drafter | None,
    ) -> None:
        self._drafter = drafter
        self.runner, self._scheduler, self._timeline = runner, scheduler, timeline
        self._overlap, self._stepper = overlap, Worker("sharkrun-step")
        self._jobs: dict[Hashable, Job] = {}
        self._in_flight: deque[tuple[LlmTask, Callable[[], Outcome]]] = deque()
        self._may_overlap, self._pid = False, os.getpid()
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._posting = threading.Lock()
        self._stopped: SharkrunError | None = None
        self._thread = threading.Thread(target=self._serve, name="sharkrun-engine", daemon=True)
        self._thread.start()

    def start(self, jobs: Sequence[Job]) -> None:
        if os.getpid() != self._pid:
            raise SharkrunError("an engine does not survive a fork: load one in each process")
        with self._posting:
            if self._stopped:
                raise self._stopped
            self._inbox.put(partial(self._start, jobs))

    def cancel(self, task_id: Hashable) -> None:
        self._inbox.put(partial(self._end, task_id))

    def resume(self, task_id: Hashable) -> None:
        self._inbox.put(partial(self._scheduler.resume, task_id))

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        self._stop(SharkrunError("the engine is closed"))
        self._thread.join()
        timeline, self._timeline = self._timeline, None
        if timeline:
            timeline.close()

    def _stop(self, reason: SharkrunError) -> None:
        with self._posting:
            self._stopped = self._stopped or reason
            self._inbox.put(lambda: None)

    def _loaded(self, load: Load, count: int) -> None:
        self._inbox.put(partial(self._scheduler.loaded, load, count))

    # Everything below runs on the loop's thread.

    def _serve(self) -> None:
        try:
            while not self._stopped:
                self._read_inbox()
                if not self._step() and not self._stopped:
                    self._inbox.get()()
            self._end_all()
            while self._step():  # The last pages still have to reach the disk.
                pass
        except SharkrunError as error:
            self._stop(error)
        finally:  # Even after a bug, nobody is left waiting.
            self._stop(SharkrunError("the engine has crashed"))
            self._end_all()
            self._stepper.close()
            self.runner.close()
            self._in_flight.clear()
            del self.runner
            self._drafter = None

    def _step(self) -> bool:
        """Plans a task, or commits one, or both. False if there is nothing to do but wait."""
        task = LlmTask()
        drafter, scheduler = self._drafter, self._scheduler
        if not self._in_flight:
            drafts = drafter.draft(*scheduler.decoding(), self._select) if drafter else None
            task = scheduler.plan(time.monotonic(), drafts)
        elif self._may_overlap and not (drafter and drafter.is_hopeful(*scheduler.decoding())):
            task = scheduler.plan(time.monotonic())
        if task:
            self._launch(task)
        num_left_running = 1 if task and self._may_overlap else 0
        if len(self._in_flight) > num_left_running:
            self._commit()
            return True
        return bool(task)

    def _select(self, row: LlmTaskInput) -> list[Selection]:
        return self._jobs[row.task_id].selections(row)

    def _launch(self, task: LlmTask) -> None:
        wanting = [(self._jobs[row.task_id], row) for row in task.rows if row.num_logits]
        selections = [each for job, row in wanting for each in job.selections(row)]
        wants_logits = any(job.wants_logits for job, _ in wanting)
        run = self.runner.prepare(task, selections, wants_logits, self._loaded)
        # Unless told, a CPU overlaps only a lone decode: the one case that measures faster.
        is_lone = len(task.rows) == 1 and task.entry_point == "decode"
        is_wanted = is_lone if self._overlap is None else self._overlap
        self._may_overlap = is_wanted and not any(job.needs_tokens for job, _ in wanting)
        if self._may_overlap or self._in_flight:
            run = self._stepper.submit(run).result
        self._in_flight.append((task, run))

    def _commit(self) -> None:
        task, finish = self._in_flight.popleft()
        outcome = finish()
        if self._timeline:
            self._timeline.step(task, outcome.start, outcome.seconds, self._scheduler.page_counts())
        tokens = (each.token for each in outcome.selected)
        results = [list(itertools.islice(tokens, row.num_logits)) for row in task.rows]
        events = self._scheduler.commit(task, results, outcome.seconds)
        for task_id, some in itertools.groupby(events, attrgetter("task_id")):
            job, own = self._jobs.get(task_id), list(some)
            if job is None:
                continue
            if not all(math.isfinite(outcome.selected[event.pick].logprob) for event in own):
                problem = "the model's logits are not finite: check it with `inspect --verify`"
                self._end(task_id, SharkrunError(problem))
                continue
            for choice in job.accept(own, outcome):
                self._scheduler.cancel(task_id, choice)
            if job.is_finished:
                self._end(task_id)
            elif job.is_backed_up:
                self._scheduler.pause(task_id)

    def _read_inbox(self) -> None:
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _start(self, jobs: Sequence[Job]) -> None:
        self._jobs |= {job.request.task_id: job for job in jobs}
        for job in () if self._stopped else jobs:
            self._scheduler.submit(job.request)
            if self._timeline:
                self._timeline.begin(job.request)

    def _end(self, task_id: Hashable, error: SharkrunError | None = None) -> None:
        if job := self._jobs.pop(task_id, None):
            job.end(error)
            if self._timeline:
                self._timeline.end(task_id)
        if self._drafter:
            self._drafter.forget(task_id)
        self._scheduler.cancel(task_id)

    def _end_all(self) -> None:
        self._read_inbox()
        for task_id in list(self._jobs):
            self._end(task_id, self._stopped)
