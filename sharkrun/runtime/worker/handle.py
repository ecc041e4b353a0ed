"""The parent's side of one worker process, from its start to its end."""

import itertools
import logging
import queue
import signal
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from sharkrun.bundle.files import Bundle
from sharkrun.errors import SharkrunError
from sharkrun.runtime.inputs import RunnerInputs
from sharkrun.runtime.lora.peft import Adapter
from sharkrun.runtime.options import EngineOptions
from sharkrun.runtime.runner import RunnerLost
from sharkrun.runtime.selection import Outcome, Selection
from sharkrun.runtime.worker import worker_main
from sharkrun.runtime.worker.messages import (
    AdapterAdded,
    AddAdapter,
    Failure,
    LoadDone,
    LogLine,
    Ready,
    RemoveAdapter,
    Step,
)
from sharkrun.runtime.worker.page_tables import TableSender
from sharkrun.runtime.worker.progress import Silence, WorkEstimate
from sharkrun.scheduling import LlmTask, Load
from sharkrun.system import exceptions, subprocesses

_log = logging.getLogger("sharkrun")
_START_SECONDS = 600
_TICK_SECONDS = 0.25


class WorkerHandle:
    """One worker process, with a thread that reads from it and a watchdog that kills it."""

    def __init__(
        self,
        bundle: Bundle,
        options: EngineOptions,
        inputs: RunnerInputs,
        environment: Mapping[str, str],
        interrupted: threading.Event,
    ) -> None:
        """Returns when the worker has loaded the model."""
        self.on_loss: Callable[[], object] = lambda: None
        self.loss: RunnerLost | None = None
        self.was_stuck_on_disk = False
        self._timeout = options.step_timeout
        self._interrupted = interrupted
        self._why_killed = ""
        self._tables = TableSender(2 * options.max_sequences)
        self._window_tables = TableSender(2 * options.max_sequences)
        self._estimate = WorkEstimate(bundle.manifest)
        self._answers: queue.SimpleQueue[Ready | Outcome | RunnerLost] = queue.SimpleQueue()
        self._adapter_answers: queue.SimpleQueue[AdapterAdded | RunnerLost] = queue.SimpleQueue()
        self._loads: dict[int, tuple[Load, Callable[[Load, int], None]]] = {}
        self._load_numbers = itertools.count()
        self._owed_products: deque[int] = deque()  # For each task in flight.
        self._num_received = 0
        self._ready: Ready | None = None
        self._ended = threading.Event()
        self._process, self._connection = subprocesses.spawn(
            worker_main.__name__, environment, [inputs.weights.descriptor]
        )
        self._reader = threading.Thread(target=self._read_messages, daemon=True)
        try:
            self._reader.start()
            threading.Thread(target=self._watchdog, daemon=True).start()
            self._send((bundle, options, inputs))
            ready = self._answers.get()
            if isinstance(ready, RunnerLost):
                raise SharkrunError(*ready.args) from ready.__cause__
        except BaseException:
            self.kill()
            raise
        assert isinstance(ready, Ready)
        self.ready = ready

    def launch(
        self,
        task: LlmTask,
        selections: Sequence[Selection],
        wants_logits: bool,
        loaded: Callable[[Load, int], None],
    ) -> None:
        loads = {next(self._load_numbers): (load, loaded) for load in task.loads}
        self._owed_products.append(self._estimate.products(task))
        self._loads.update(loads)
        bare_rows = tuple([row._replace(pages=()) for row in task.rows])
        bare = replace(task, rows=bare_rows, window_pages=())
        tables = self._tables.updates(task.rows, [row.pages for row in task.rows])
        window_tables = self._window_tables.updates(task.rows, task.window_pages)
        self._send(Step(bare, tables, window_tables, selections, wants_logits, list(loads)))

    def receive(self) -> Outcome:
        outcome = self._answers.get()
        if isinstance(outcome, RunnerLost):
            self._answers.put(outcome)  # For the other tasks in flight.
            raise outcome
        assert isinstance(outcome, Outcome)
        return outcome

    def add_adapter(self, adapter: Adapter) -> None:
        if self.loss:
            raise self.loss
        self._owed_products.append(0)  # So that the watchdog expects an answer.
        self._send(AddAdapter(adapter))
        answer = self._adapter_answers.get()
        if isinstance(answer, RunnerLost):
            raise answer
        if answer.problem:
            raise SharkrunError(answer.problem)

    def remove_adapter(self, digest: str) -> None:
        self._send(RemoveAdapter(digest))

    def close(self) -> None:
        """Asks the worker to exit, and gives it time to finish writing to the disk."""
        self._send(None)
        self._ended.wait(self._timeout)
        self.kill()

    def kill(self) -> None:
        self._process.kill()
        if self._reader.is_alive():
            self._reader.join()
        self._connection.close()

    def _send(self, message: object) -> None:
        with suppress(OSError):  # The reader reports it.
            self._connection.send(message)

    # The reader's thread

    def _read_messages(self) -> None:
        failure = None
        try:
            while not isinstance(message := self._connection.recv(), Failure):
                self._handle(message)
            failure = message
        except (EOFError, OSError):
            pass
        except Exception as error:
            failure = Failure(exceptions.describe(error), error)
        self._process.kill()
        loss = RunnerLost(self._describe_end(self._process.wait(), failure))
        loss.__cause__ = failure.cause if failure else None
        self.loss = loss
        self._answers.put(loss)
        self._adapter_answers.put(loss)
        self._ended.set()
        self.on_loss()

    def _handle(self, message: LogLine | Ready | LoadDone | Outcome | AdapterAdded) -> None:
        if isinstance(message, LogLine):
            _log.log(message.level, "%s", message.text)
            return
        self._num_received += 1
        if isinstance(message, LoadDone):
            load, loaded = self._loads.pop(message.number)
            loaded(load, message.num_pages)
            return
        if isinstance(message, AdapterAdded):
            self._owed_products.popleft()
            self._adapter_answers.put(message)
            return
        if isinstance(message, Ready):
            self._ready = message
        else:
            self._owed_products.popleft()
        self._answers.put(message)

    def _describe_end(self, status: int, failure: Failure | None) -> str:
        if failure:
            return f"the worker failed: {failure.text}" if self._ready else failure.text
        if self._why_killed:
            return f"the worker {self._why_killed}"
        ending = f"exited with status {status}"
        if status < 0:
            ending = f"was killed by signal {-status} ({signal.strsignal(-status)})"
        return f"the worker {ending}" + ("" if self._ready else " while loading the model")

    # The watchdog's thread

    def _watchdog(self) -> None:
        self._why_killed = self._watch_start() or self._watch_steps()
        self._process.kill()

    def _watch_start(self) -> str:
        """Returns why to kill the worker, or nothing once it is ready or has ended."""
        for _ in range(int(_START_SECONDS / self._tick_seconds)):
            if self._ended.wait(self._tick_seconds) or self._ready:
                return ""
            if self._interrupted.is_set():
                return "was interrupted while loading the model"
        return f"did not load the model in {_START_SECONDS} s"

    def _watch_steps(self) -> str:
        """Returns why to kill the worker, or nothing once it has ended."""
        silence = None
        last_received = 0
        while not self._ended.wait(self._tick_seconds):
            cpu_seconds = subprocesses.cpu_seconds(self._process.pid) or 0.0
            owed = self._owed_products.copy()
            if self._num_received != last_received or not (owed or self._loads):
                last_received = self._num_received
                silence = None
            elif self._interrupted.is_set():
                return "was interrupted"
            elif not silence:
                is_cpu = bool(self._ready and self._ready.is_cpu)
                silence = Silence(self._timeout, is_cpu, cpu_seconds)
            elif how := silence.tick(self._tick_seconds, cpu_seconds, sum(owed)):
                self.was_stuck_on_disk = not owed
                how = how if owed else "reading the disk cache"
                return f"ran past the --step-timeout of {self._timeout:g} s, {how}"
        return ""

    @property
    def _tick_seconds(self) -> float:
        return min(self._timeout / 8, _TICK_SECONDS)
