"""What the server needs of the model, and the backend that has one engine on this machine."""

import os
import threading
from collections.abc import Sequence
from typing import Any, Protocol

from prometheus_client import generate_latest

from sharkrun.bundle.files import Bundle
from sharkrun.engine import Engine, Preprocessor, Stream, StreamedJob
from sharkrun.errors import SharkrunError
from sharkrun.requests import PoolingInput, Request
from sharkrun.runtime.options import EngineOptions
from sharkrun.server.instruments import Instruments
from sharkrun.server.metrics import Metrics
from sharkrun.system.cancellation import checkpoint
from sharkrun.text.grammar import Constraint


class Job(Protocol):
    """A request that a backend has prepared. Its output comes through `stream` once started."""

    stream: Stream


class Backend(Protocol):
    """Runs requests. Any thread may call the `prepare` methods, and the event loop the rest."""

    preprocessor: Preprocessor

    @property
    def stopped(self) -> SharkrunError | None:
        """Why it accepts no more jobs, if it does not."""

    def prepare(
        self, request: Request, compiled: Constraint | None = ..., *, echo: bool = ...
    ) -> Job:
        """Checks a request whose prompt is tokens, and compiles its grammar unless given that.

        The job pauses while its reader is behind. `Engine.prepare` describes `echo`.
        """

    def prepare_echo(self, request: Request, num_top: int) -> Job:
        """Prepares a job that streams the prompt's own tokens, with their log-probabilities."""

    def prepare_pooling(self, inputs: Sequence[PoolingInput]) -> Job:
        """Prepares an embedder's or a reranker's job. `PoolingOutputs` reads its stream."""

    def start(self, jobs: Sequence[Any]) -> None: ...

    def abort(self) -> None:
        """Stops, and fails the open jobs."""

    async def health_problem(self) -> str | None:
        """Returns why a health check should fail, if it should."""

    async def exposition(self) -> bytes:
        """Returns the metrics, in Prometheus's text format."""

    async def status(self) -> dict[str, Any]:
        """Returns what the page shows."""


class Local:
    """The `Backend` with one engine, in this process."""

    def __init__(
        self,
        bundle: Bundle,
        options: EngineOptions,
        model: str,
        instruments: Instruments | None = None,
        preprocessor: Preprocessor | None = None,
    ) -> None:
        """A model that is loaded more than once keeps the last two from one time to the next."""
        self.metrics = Metrics(model, options, instruments)
        self.engine = Engine(bundle, options, self.metrics, preprocessor=preprocessor)
        self.metrics.engine = self.engine
        self.adapter_folders = dict(options.lora)  # By name. Replaced whole, for other threads.
        self._adapter_lock = threading.Lock()
        self._max_stall_seconds = options.step_timeout / 2
        self.preprocessor = self.engine.preprocessor

    @property
    def stopped(self) -> SharkrunError | None:
        return self.engine.stopped

    @property
    def failure(self) -> SharkrunError | None:
        return self.engine.status().failure

    def prepare(
        self, request: Request, compiled: Constraint | None = None, *, echo: bool = False
    ) -> StreamedJob:
        checkpoint()
        return self.engine.prepare(request, compiled, echo=echo)

    def prepare_echo(self, request: Request, num_top: int) -> StreamedJob:
        return self.engine.prepare_echo(request, num_top)

    def prepare_pooling(self, inputs: Sequence[PoolingInput]) -> StreamedJob:
        return self.engine.prepare_pooling(inputs)

    def start(self, jobs: Sequence[StreamedJob]) -> None:
        self.engine.start(jobs)

    def load_adapter(self, name: str, folder: str | os.PathLike[str], replace: bool) -> None:
        with self._adapter_lock:
            self.engine.load_adapter(name, folder, replace=replace)
            self.adapter_folders = {**self.adapter_folders, name: folder}

    def unload_adapter(self, name: str) -> None:
        with self._adapter_lock:
            self.engine.unload_adapter(name)
            self.adapter_folders = {k: v for k, v in self.adapter_folders.items() if k != name}

    def abort(self) -> None:
        self.engine.abort()

    async def health_problem(self) -> str | None:
        if self.stopped:
            return str(self.stopped)
        if (seconds := self.engine.status().stalled_seconds) > self._max_stall_seconds:
            return f"requests have waited {seconds:.0f} s for a step"
        return None

    async def exposition(self) -> bytes:
        return generate_latest(self.metrics)

    async def status(self) -> dict[str, Any]:
        return self.metrics.status()
