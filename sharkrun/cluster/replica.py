"""One engine in a Ray Serve replica, and the messages that pass between it and the ingress."""

import asyncio
import os
import secrets
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from prometheus_client import Metric

from sharkrun.cluster.loopback import confine_replica
from sharkrun.cluster.resources import limit_to_actor
from sharkrun.cluster.spec import ReplicaSpec
from sharkrun.engine import StreamedJob, StreamWatcher
from sharkrun.errors import SharkrunError
from sharkrun.requests import Delta, PoolingInput, Request
from sharkrun.server.backend import Local
from sharkrun.server.handler import running
from sharkrun.server.lanes import run_cancellably

# A message costs far more than a token in it, so a replica sends no more than about this many a
# second. The more streams it has, the more tokens wait for each message.
_MESSAGES_A_SECOND = 500
# Ray buffers a stream without limit. So a replica pauses after this many deltas, until resumed.
WINDOW_DELTAS = 1024
_MAX_PAUSE_SECONDS = 600  # The ingress may have died. If not, it will send the request again.


class RemoteRequest(NamedTuple):
    """What the ingress asks a replica to run."""

    request: Request
    echo_top: int | None = None  # Only score the prompt, with this many alternatives.
    resumed: Mapping[int, Sequence[int]] | None = None  # See `Engine.prepare`.
    echo: bool = False  # Likewise.
    inputs: Sequence[PoolingInput] = ()  # For an embedder or a reranker, in place of `request`.


class OutputBatch(NamedTuple):
    """One message of a replica's answer."""

    deltas: list[Delta]
    cached_tokens: int = 0
    is_last: bool = True
    error: SharkrunError | None = None  # Ray would wrap one that was raised, and log it.
    resume_key: str | None = None  # If set, no more come until `Replica.resume` is given it.


class MetricsReport(NamedTuple):
    """A replica's metrics, for the ingress to add up."""

    replica: str
    families: list[Metric]
    status: dict[str, Any]


class Replica:
    """The deployment's class. The ingress, the router and Serve call its methods remotely."""

    def __init__(self, spec: ReplicaSpec) -> None:
        confine_replica()
        options = replace(limit_to_actor(spec.options), isolate=True)
        self._local = Local(spec.bundle, options, spec.model)
        self._threads = ThreadPoolExecutor(64)  # They mostly wait for the grammar compiler.
        self._name = secrets.token_hex(8)
        self._num_open = 0
        self._paused: dict[str, asyncio.Event] = {}  # By resume key.
        sys.setswitchinterval(0.001)  # How long the engine's thread may have to wait for the GIL.

    def __del__(self) -> None:
        """Closes the engine when Serve stops the replica, so its last pages reach the disk."""
        if local := getattr(self, "_local", None):
            local.engine.close()

    async def run(self, remote: RemoteRequest, keys: Sequence[bytes]) -> AsyncIterator[OutputBatch]:
        """Runs a request, and yields its output. Only the router reads `keys`."""
        self._num_open += 1
        try:
            job = await self._prepare_in_turn(remote)
            async with aclosing(self._batches(job)) as batches:
                async for batch in batches:
                    yield batch
        except SharkrunError as error:
            await self.check_health()
            yield OutputBatch([], error=error)
        finally:
            self._num_open -= 1

    async def resume(self, key: str) -> bool:
        """Continues a paused answer, and returns whether this replica has it."""
        if resumed := self._paused.get(key):
            resumed.set()
        return resumed is not None

    async def capacity(self) -> int:
        return self._local.preprocessor.capacity

    async def health_problem(self) -> str | None:
        return await self._local.health_problem()

    async def report(self) -> MetricsReport:
        metrics = self._local.metrics
        return MetricsReport(self._name, list(metrics.collect()), metrics.status())

    async def record_routing_stats(self) -> dict[str, int]:
        status = self._local.engine.status()
        return {"pages": status.num_pages + status.num_host_pages}

    async def check_health(self) -> None:
        """Exits at once if the engine has stopped, so that its requests move to other replicas."""
        if self._local.stopped:
            print(f"sharkrun: {self._local.stopped}", file=sys.stderr, flush=True)
            os._exit(1)

    async def _batches(self, job: StreamedJob) -> AsyncGenerator[OutputBatch, None]:
        """Runs a job. While it waits for the ingress it drains nothing, so the engine pauses it."""
        watcher = StreamWatcher([job.stream])
        with running(self._local, [job]):
            num_sent = 0
            is_last = False
            while not is_last:
                await watcher.wait()
                deltas, is_last = job.stream.drain()
                batch = OutputBatch(deltas, job.stream.cached_tokens, is_last)
                num_sent += len(deltas)
                if num_sent >= WINDOW_DELTAS and not is_last:
                    num_sent = 0
                    key = secrets.token_hex(8)
                    resumed = self._paused[key] = asyncio.Event()
                    try:
                        yield batch._replace(resume_key=key)
                        await asyncio.wait_for(resumed.wait(), _MAX_PAUSE_SECONDS)
                    except TimeoutError:
                        return
                    finally:
                        del self._paused[key]
                elif deltas or is_last:
                    yield batch
                await asyncio.sleep(0 if is_last else self._num_open / _MESSAGES_A_SECOND)

    async def _prepare_in_turn(self, remote: RemoteRequest) -> StreamedJob:
        """Compiling a grammar and replaying tokens take long, so they leave the event loop."""
        sampling = remote.request.sampling
        if remote.resumed or (sampling and sampling.constraint):
            return await run_cancellably(self._threads, partial(self._prepare, remote))
        return self._prepare(remote)

    def _prepare(self, remote: RemoteRequest) -> StreamedJob:
        if remote.inputs:
            return self._local.prepare_pooling(remote.inputs)
        if remote.echo_top is not None:
            return self._local.prepare_echo(remote.request, remote.echo_top)
        return self._local.engine.prepare(remote.request, resumed=remote.resumed, echo=remote.echo)
