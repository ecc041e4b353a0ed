"""Runs tasks in a worker process, which may die or hang without taking this one along.

`handle` is this end of one worker, `worker_main` is the other, and `messages` pass between them.
"""

import itertools
import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace

from sharkrun.bundle.files import Bundle
from sharkrun.errors import SharkrunError
from sharkrun.runtime.inputs import open_inputs
from sharkrun.runtime.lora.peft import Adapter
from sharkrun.runtime.options import EngineOptions
from sharkrun.runtime.runner import LocalRunner, ModelRunner
from sharkrun.runtime.selection import Outcome, Selection
from sharkrun.runtime.worker.handle import WorkerHandle
from sharkrun.scheduling import LlmTask, Load
from sharkrun.system import subprocesses

_log = logging.getLogger("sharkrun")
_MAX_STARTS = 5  # In a row, for one restart.
_MAX_SPAWNS = 60  # A lack of descriptors, memory or processes may pass, so it gets about a minute.


def open_runner(bundle: Bundle, options: EngineOptions) -> ModelRunner:
    return ProcessRunner(bundle, options) if options.isolate else LocalRunner(bundle, options)


class ProcessRunner:
    """The `ModelRunner` that passes tasks to a `LocalRunner` in a worker process."""

    def __init__(self, bundle: Bundle, options: EngineOptions) -> None:
        self.on_loss: Callable[[], object] = lambda: None
        self._bundle = bundle
        self._options = replace(options, policy=EngineOptions.policy)  # A user's may not pickle.
        self._environment = subprocesses.current_environment()
        self._interrupted = threading.Event()
        with ExitStack() as resources:
            self._inputs = resources.enter_context(open_inputs(bundle, options))
            self._start()
            self._resources = resources.pop_all()
        ready = self._worker.ready
        self.is_cpu = ready.is_cpu
        self.token_budget = ready.token_budget
        self.num_pages = ready.num_pages
        self.num_side = ready.num_side
        self.num_host_pages = ready.num_host_pages
        self.adapters = ready.adapters
        # The scheduler is built for these, whatever memory is free at a restart.
        self._options = replace(
            self._options,
            token_budget=self.token_budget,
            pages=self.num_pages or None,  # An encoder has none.
            window_pages=self.num_side if bundle.manifest.window else None,
            state_slots=self.num_side if bundle.manifest.has_state else None,
            host_pages=self.num_host_pages,
        )

    def launch(
        self,
        task: LlmTask,
        selections: Sequence[Selection],
        wants_logits: bool = False,
        loaded: Callable[[Load, int], None] = lambda *_: None,
    ) -> Callable[[], Outcome]:
        """Sends a task to the worker, and returns the call that waits for its outcome."""
        self._worker.launch(task, selections, wants_logits, loaded)
        return self._worker.receive

    def add_adapter(self, adapter: Adapter) -> None:
        """Keeps a copy, from which a restarted worker gets it."""
        self._worker.add_adapter(adapter)
        self._inputs.adapters[adapter.digest] = adapter

    def remove_adapter(self, digest: str) -> None:
        self._worker.remove_adapter(digest)
        adapters = self._inputs.adapters
        for name in [name for name, each in adapters.items() if each.digest == digest]:
            del adapters[name]

    def check(self) -> None:
        if self._worker.loss:
            raise self._worker.loss

    def restart(self) -> None:
        self._worker.kill()
        if self._worker.was_stuck_on_disk:
            _log.warning("the disk cache does not answer: going on without it")
            self._inputs = replace(self._inputs, disk=None)
        for attempt in itertools.count(1):
            try:
                self._start()
                return
            except SharkrunError as error:
                most = _MAX_SPAWNS if isinstance(error, subprocesses.SpawnError) else _MAX_STARTS
                if attempt >= most or self._interrupted.is_set():
                    raise SharkrunError(f"the worker cannot be restarted: {error}") from error
                _log.warning("start %d of the worker failed: %s", attempt, error)
                # A driver may be slow to free a dead process's memory.
                self._interrupted.wait(min(0.25 * attempt, 1))

    def interrupt(self) -> None:
        self._interrupted.set()

    def close(self) -> None:
        with self._resources:
            self._worker.close()

    def _start(self) -> None:
        self._inputs.weights.verify()
        self._worker = WorkerHandle(
            self._bundle, self._options, self._inputs, self._environment, self._interrupted
        )
        self._worker.on_loss = lambda: self.on_loss()
        if self._worker.loss:  # It has died in the meantime.
            self.on_loss()
