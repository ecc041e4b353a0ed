"""Runs the loop on the engine's thread, and keeps it running when a worker process is lost.

Other threads never touch the loop or the scheduler. They post actions to an inbox, which the
engine's thread empties between steps.
"""

import logging
import os
import queue
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from sharkrun.engine.drafters import ModelDrafter
from sharkrun.engine.job import Job
from sharkrun.engine.loop import Loop
from sharkrun.errors import ModelError, SharkrunError
from sharkrun.runtime.lora.peft import Adapter
from sharkrun.runtime.runner import ModelRunner, RunnerLost
from sharkrun.scheduling import Load
from sharkrun.system import exceptions

_log = logging.getLogger("sharkrun")


class Supervisor:
    """Owns the engine's thread. However that thread ends, every open job is told."""

    def __init__(self, loop: Loop) -> None:
        self._num_restarts = 0
        self.stopped: SharkrunError | None = None  # Why it accepts no more jobs.
        self._closed = SharkrunError("the engine is closed")
        self._loop = loop
        self._runner: ModelRunner | None = loop.runner
        drafter = loop.speculation.drafter
        self._draft_model = drafter if isinstance(drafter, ModelDrafter) else None
        self._adapter_refs = Counter(loop.runner.adapters.values())  # By digest.
        self._pid = os.getpid()
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._stop_lock = threading.Lock()  # So that no job is posted after the stop.
        loop.on_loaded = self._post_loaded
        loop.runner.on_loss = self._wake
        self._thread = threading.Thread(target=self._run, name="sharkrun-engine", daemon=True)
        self._thread.start()

    @property
    def num_restarts(self) -> int:
        """Of the model's runner, and of the draft model's."""
        draft_model = self._draft_model
        return self._num_restarts + (draft_model.num_restarts if draft_model else 0)

    @property
    def failure(self) -> SharkrunError | None:
        """Why it has stopped, unless it was closed."""
        return None if self.stopped is self._closed else self.stopped

    @property
    def is_forked(self) -> bool:
        """Whether this is a copy in a forked process, where the thread does not exist."""
        return os.getpid() != self._pid

    def start(self, jobs: Sequence[Job]) -> None:
        self._post(partial(self._start, jobs))

    def add_adapter(self, adapter: Adapter) -> None:
        """Gives the runner an adapter between two steps, and waits. `release_adapter` undoes it."""
        added = Future[None]()
        self._post(partial(self._add_adapter, adapter, added))
        added.result()

    def release_adapter(self, digest: str) -> None:
        """Takes no lock, since the garbage collector may call it."""
        self._inbox.put(partial(self._release_adapter, digest))

    def cancel(self, task_id: Hashable) -> None:
        self._inbox.put(partial(self._loop.router.end, task_id))

    def resume(self, task_id: Hashable) -> None:
        self._inbox.put(partial(self._loop.router.resume, task_id))

    def close(self) -> None:
        """Lets the current step end, fails the open jobs, and waits for the thread."""
        if not self.is_forked:
            self._stop(self._closed)
            self._thread.join()

    def abort(self) -> None:
        """Starts to close, without waiting, and kills a worker that is still in its step."""
        self._stop(self._closed)
        for each in (self._runner, self._draft_model):
            if each:
                each.interrupt()

    def _post(self, action: Callable[[], None]) -> None:
        """Posts an action that is sure to run, or raises."""
        if self.is_forked:
            raise SharkrunError("an engine does not survive a fork: load one in each process")
        with self._stop_lock:
            if self.stopped:
                raise self.stopped
            self._inbox.put(action)

    def _stop(self, reason: SharkrunError) -> None:
        with self._stop_lock:
            self.stopped = self.stopped or reason
            self._wake()

    def _wake(self) -> None:
        self._inbox.put(lambda: None)

    def _post_loaded(self, load: Load, count: int) -> None:
        self._inbox.put(partial(self._loop.scheduler.loaded, load, count))

    # Everything below runs on the engine's thread.

    def _run(self) -> None:
        try:
            while not self.stopped:
                try:
                    self._step_or_wait()
                except RunnerLost as loss:
                    self._recover(loss)
            self._fail_open_jobs()
            while self._loop.step():  # The last pages still have to reach the disk.
                pass
        except SharkrunError as error:
            self._stop(error)
        except BaseException as error:  # A bug, or an exception from a user's code.
            failure = SharkrunError(f"the engine was stopped by {exceptions.describe(error)}")
            failure.__cause__ = error
            _log.error("%s", failure, exc_info=error)
            self._stop(failure)
        finally:
            self._fail_open_jobs()
            self._loop.close()
            self._let_go_of_runners()

    def _step_or_wait(self) -> None:
        self._empty_inbox()
        if not self._loop.step() and not self.stopped:
            self._loop.runner.check()  # Raises if the worker has died while idle.
            action = self._inbox.get()
            action()

    def _recover(self, loss: RunnerLost) -> None:
        """Restarts the runner. Open jobs are recomputed from their tokens, to the same output."""
        loop = self._loop
        jobs = loop.router.jobs
        running = [(task_id, n) for task_id, n in loop.discard_in_flight() if task_id in jobs]
        culprit = loop.quarantine.blame(running)
        if culprit is not None:
            error = ModelError(f"this request keeps stopping the model: {loss}")
            error.__cause__ = loss.__cause__ or loss
            loop.router.end(culprit, error)
        if not self.stopped:
            _log.warning("%s: restarting the model, with %d requests open", loss, len(jobs))
            loop.runner.restart()
            self._num_restarts += 1

    def _empty_inbox(self) -> None:
        for _ in range(self._inbox.qsize()):
            action = self._inbox.get()
            action()

    def _start(self, jobs: Sequence[Job]) -> None:
        if self.stopped:
            for job in jobs:
                job.end(self.stopped)
        else:
            self._loop.router.start(jobs)

    def _add_adapter(self, adapter: Adapter, added: Future[None]) -> None:
        if self.stopped:
            return added.set_exception(self.stopped)
        try:
            if not self._adapter_refs[adapter.digest]:
                self._loop.runner.add_adapter(adapter)
        except RunnerLost as loss:
            added.set_exception(ModelError(f"the adapter was not loaded, as {loss}: try again"))
            raise
        except Exception as error:
            added.set_exception(error)
        else:
            self._adapter_refs[adapter.digest] += 1
            added.set_result(None)

    def _release_adapter(self, digest: str) -> None:
        self._adapter_refs[digest] -= 1
        if not self._adapter_refs[digest] and not self.stopped:
            del self._adapter_refs[digest]
            self._loop.runner.remove_adapter(digest)

    def _fail_open_jobs(self) -> None:
        """Tells every job, even if what has stopped the engine raises again on the way."""
        while not self._inbox.empty():
            with suppress(BaseException):
                self._empty_inbox()
        for task_id in list(self._loop.router.jobs):
            with suppress(BaseException):
                self._loop.router.end(task_id, self.stopped)

    def _let_go_of_runners(self) -> None:
        """Lets their memory be freed."""
        self._num_restarts = self.num_restarts
        self._runner = None
        self._draft_model = None
