"""Writes what the engine does in Chrome's trace event format, which Perfetto opens."""

import json
import os
import time
from collections.abc import Hashable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from sharkrun.engine.observer import StepReport
from sharkrun.errors import SharkrunError
from sharkrun.scheduling import LlmRequest

# The format's event types, which it calls phases.
_BEGIN = "b"
_END = "e"
_INSTANT = "n"
_COMPLETE = "X"
_COUNTER = "C"


class ChromeTrace:
    """An `Observer` that writes to a hidden file, and renames it on `close`. It logs no text."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise SharkrunError(f"cannot write the trace to {path}: it is not a plain file")
        self._path = path
        self._partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
        self._origin = time.monotonic()
        self._open: set[Hashable] = set()
        self._error: OSError | None = None
        try:
            self._file = self._partial.open("w")
        except OSError as error:
            raise SharkrunError(f"cannot write the trace to {path}: {error.strerror}") from error
        name = {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "sharkrun"}}
        self._file.write(f'{{"traceEvents": [\n{json.dumps(name)}')

    def begin(self, request: LlmRequest) -> None:
        self._open.add(request.task_id)
        sizes = {"prompt_tokens": len(request.prompt), "n": request.n}
        self._span(_BEGIN, request.task_id, request.arrival, args=sizes)

    def end(self, task_id: Hashable, reasons: Sequence[str]) -> None:
        self._span(_END, task_id, time.monotonic())
        self._open.discard(task_id)

    def step(self, report: StepReport) -> None:
        task = report.task
        start = report.start
        sizes = {"rows": len(task.rows), "tokens": sum(len(row.tokens) for row in task.rows)}
        sizes |= {"transfers": len(task.transfers), "loads": len(task.loads)}
        if task.encoder_stages:
            sizes["vision stages"] = len(task.encoder_stages)
        name = task.entry_point if task.rows else "vision" if task.encoder_stages else "transfers"
        self._emit(_COMPLETE, name, start, dur=round(report.seconds * 1e6), args=sizes)
        self._emit(_COUNTER, "pages", start, args=report.page_counts)
        for task_id in task.preempted:
            self._span(_INSTANT, task_id, start, "preempted")
        chunks = {row.task_id: row for row in task.rows if len(row.tokens) > 1}
        for task_id, row in chunks.items():
            place = {"start": row.start_position, "tokens": len(row.tokens)}
            self._span(_BEGIN, task_id, start, "chunk", args=place)
            self._span(_END, task_id, start + report.seconds, "chunk")

    def close(self) -> None:
        try:
            with self._file:
                self._file.write("\n]}\n")
            if not self._error:
                self._partial.replace(self._path)
        except OSError as error:
            self._error = error
        if self._error:
            self._discard()
            raise SharkrunError(f"cannot write the trace to {self._path}: {self._error.strerror}")

    def _discard(self) -> None:
        with suppress(OSError):
            self._file.close()
        self._partial.unlink(missing_ok=True)

    def _span(self, phase: str, task_id: Hashable, at: float, name: str = "", **more: Any) -> None:
        if task_id in self._open:
            self._emit(phase, name or f"request {task_id}", at, cat="request", id=task_id, **more)

    def _emit(self, phase: str, name: str, at: float, **more: Any) -> None:
        micros = round((at - self._origin) * 1e6)
        event = {"ph": phase, "name": name, "ts": micros, "pid": 1, "tid": 1, **more}
        try:
            self._file.write(",\n" + json.dumps(event))
        except OSError as error:  # Requests go on. `close` reports it.
            self._error = error
