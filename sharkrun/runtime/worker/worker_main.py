"""The worker of a `ProcessRunner`. One thread launches tasks, and another waits for them."""

import logging
import os
import pickle
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from typing import NoReturn

from sharkrun.errors import SharkrunError
from sharkrun.runtime.runner import LocalRunner
from sharkrun.runtime.selection import Outcome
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
from sharkrun.runtime.worker.page_tables import TableReceiver
from sharkrun.scheduling import Load
from sharkrun.system import exceptions, subprocesses
from sharkrun.system.serial_executor import SerialExecutor


class _Server:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._send_lock = threading.Lock()
        self._tables = TableReceiver()
        self._window_tables = TableReceiver()

    def serve(self) -> None:
        runner = LocalRunner(*self._connection.recv())
        self.send(
            Ready(
                runner.is_cpu,
                runner.token_budget,
                runner.num_pages,
                runner.num_side,
                runner.num_host_pages,
                runner.adapters,
            )
        )
        waiter = SerialExecutor("sharkrun-step")
        while message := self._connection.recv():
            if isinstance(message, Step):
                waiter.submit(partial(self._send_outcome, self._launch(runner, message)))
            elif isinstance(message, AddAdapter):
                waiter.submit(partial(self.send, _add_adapter(runner, message)))
            else:
                assert isinstance(message, RemoveAdapter)
                runner.remove_adapter(message.digest)
        waiter.close()
        runner.close()

    def fail(self, error: BaseException) -> NoReturn:
        """Reports an error and exits."""
        try:
            text = str(error) if isinstance(error, SharkrunError) else exceptions.describe(error)
            self.send(Failure(text, _portable(error)))
        finally:
            os._exit(1)  # A thread may be stuck on the device.

    def send(self, message: object) -> None:
        with self._send_lock, suppress(OSError):  # `serve` finds that the parent has gone.
            self._connection.send(message)

    def _launch(self, runner: LocalRunner, step: Step) -> Callable[[], Outcome]:
        rows = [
            row._replace(pages=self._tables.apply(update))
            for row, update in zip(step.task.rows, step.tables, strict=True)
        ]
        window_pages = tuple(map(self._window_tables.apply, step.window_tables))
        task = replace(step.task, rows=tuple(rows), window_pages=window_pages)
        loaded = partial(self._loaded, dict(zip(task.loads, step.load_numbers, strict=True)))
        return runner.launch(task, step.selections, step.wants_logits, loaded)

    def _send_outcome(self, wait: Callable[[], Outcome]) -> None:
        try:
            self.send(wait())
        except BaseException as error:
            self.fail(error)

    def _loaded(self, numbers: dict[Load, int], load: Load, count: int) -> None:
        self.send(LoadDone(numbers[load], count))


class _LogToParent(logging.Handler):
    def __init__(self, server: _Server) -> None:
        super().__init__()
        self._server = server

    def emit(self, record: logging.LogRecord) -> None:
        self._server.send(LogLine(record.levelno, record.getMessage()))


def _add_adapter(runner: LocalRunner, message: AddAdapter) -> AdapterAdded:
    try:
        runner.add_adapter(message.adapter)
    except SharkrunError as error:
        return AdapterAdded(str(error))
    return AdapterAdded(None)


def _portable(error: BaseException) -> BaseException:
    """Copies an exception for the parent, or stands in for one that does not survive pickling."""
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note("In the worker:\n" + "".join(traceback.format_exception(error)).rstrip())
    return copy


if __name__ == "__main__":
    server = _Server(subprocesses.parent())
    logging.getLogger("sharkrun").addHandler(_LogToParent(server))
    try:
        server.serve()
    except BaseException as error:
        server.fail(error)
    os._exit(0)
