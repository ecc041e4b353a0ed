"""The server's backend for a set of replicas. It keeps each stream going when its replica dies."""

import asyncio
import contextvars
import logging
import secrets
from collections.abc import Coroutine, Sequence
from dataclasses import replace
from typing import Any, cast

from prometheus_client import generate_latest
from ray.exceptions import RayActorError, RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from sharkrun.cluster.replica import Progress, Report, Ticket
from sharkrun.cluster.router import page_keys
from sharkrun.cluster.totals import Totals
from sharkrun.errors import ModelError, SharkrunError
from sharkrun.intake import Intake
from sharkrun.requests import Request, Sampling
from sharkrun.runtime.bundle import Bundle
from sharkrun.runtime.options import EngineOptions
from sharkrun.stream import Stream
from sharkrun.text.grammar import Constraint

MAX_DEATHS = 3  # Of replicas under one request, which may be what is killing them.
_ANSWER_SECONDS = 3  # For a replica's metrics or health.
_log = logging.getLogger("sharkrun")


class RemoteJob:
    """A request, and all that has come back of it, from whichever replicas."""

    def __init__(self, request: Request, keys: list[bytes], echo_top: int | None = None) -> None:
        self._request, self.keys, self._echo_top = request, keys, echo_top
        n = request.sampling.n if request.sampling else 1
        self._open: dict[int, list[int]] = {choice: [] for choice in range(n)}
        self._is_new, self._num_repeats = True, 0
        self.task: asyncio.Task[None] | None = None
        self.stream = Stream(cast(list[int], request.prompt), n, self._cancel)

    @property
    def is_finished(self) -> bool:
        return not self._open

    def ticket(self) -> Ticket:
        """For what is left. A prompt that is being scored starts again."""
        if self._echo_top is not None:
            self._num_repeats = len(self._open[0])
            return Ticket(self._request, self._echo_top)
        return Ticket(self._request, resumed=None if self._is_new else self._open)

    def accept(self, progress: Progress) -> None:
        if progress.error:
            raise progress.error
        if self._is_new:
            self._is_new, self.stream._cached_tokens = False, progress.cached_tokens
        for delta in progress.deltas:
            if self._num_repeats:
                self._num_repeats -= 1
                continue
            self._open[delta.choice].append(delta.token_id)
            if delta.finish_reason:
                del self._open[delta.choice]
            self.stream._push(delta)

    def _cancel(self) -> None:
        if self.task:
            self.task.cancel()


class Cluster:
    def __init__(
        self, handle: DeploymentHandle[Any], intake: Intake, totals: Totals, has_cache: bool
    ) -> None:
        self._handle, self._run = handle, handle.options(method_name="run", stream=True)
        self.intake, self._totals, self._has_cache = intake, totals, has_cache
        self.stopped: SharkrunError | None = None
        self._tasks: set[asyncio.Task[Any]] = set()
        self._polling = asyncio.Lock()  # Reports that overtook each other would count backwards.

    @classmethod
    async def connect(
        cls, handle: DeploymentHandle[Any], bundle: Bundle, options: EngineOptions, model: str
    ) -> "Cluster":
        """Waits for a replica."""
        capacity, report = await handle.capacity.remote(), await handle.report.remote()
        intake = Intake(bundle, capacity, options.lora)
        return cls(handle, intake, Totals(model, report), options.prefix_cache)

    def prepare(self, request: Request, compiled: Constraint | None = None) -> RemoteJob:
        intake, sampling = self.intake, request.sampling or Sampling()
        intake.check_tokens(sampling)
        intake.check_adapter(request.adapter)
        if not compiled:  # Only so that a bad grammar is refused before the answer begins.
            intake.compile(sampling)
        if sampling.seed is None:
            request = replace(request, sampling=replace(sampling, seed=secrets.randbits(64)))
        tokens = cast(list[int], request.prompt) if self._has_cache else []
        return RemoteJob(request, page_keys(request, tokens, intake.manifest.page_size))

    def prepare_echo(self, request: Request, num_top: int) -> RemoteJob:
        self.intake.check_adapter(request.adapter)
        return RemoteJob(request, [], num_top)

    def start(self, jobs: Sequence[RemoteJob]) -> None:
        if self.stopped:
            raise self.stopped
        for job in jobs:
            job.task = self._spawn(self._follow(job))

    def abort(self) -> None:
        self.stopped = SharkrunError("the engine is closed")
        for task in self._tasks:
            task.cancel()

    async def trouble(self) -> str | None:
        """It is healthy while any replica is."""
        troubles = await self._spawn(self._ask_all("trouble"))
        return None if None in troubles else next(iter(troubles), "no replica is running")

    async def exposition(self) -> bytes:
        await self._poll()
        return generate_latest(self._totals)

    async def status(self) -> dict[str, Any]:
        await self._poll()
        return self._totals.status()

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """In a context of its own: calls made for one HTTP request would share an id in Serve."""
        task = asyncio.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _follow(self, job: RemoteJob) -> None:
        error: SharkrunError | None = ModelError("the server has a bug: see its log")
        try:
            num_deaths = 0
            while not await self._attempt(job):
                if (num_deaths := num_deaths + 1) == MAX_DEATHS:
                    raise ModelError(f"{MAX_DEATHS} replicas have died while running this request")
                self._totals.num_moved += 1
                _log.warning("A replica has died: resuming one of its requests on another")
            error = None
        except SharkrunError as raised:
            error = raised
        except asyncio.CancelledError:
            error = self.stopped or ModelError("the request was cancelled")
        except (RayError, RayServeException) as raised:  # Its message might quote the prompt.
            error = ModelError(f"Ray failed with {type(raised).__name__}: see its logs")
        finally:
            job.stream._end(error)

    async def _attempt(self, job: RemoteJob) -> bool:
        """False if the replica died first."""
        answers: Any = self._run.remote(job.ticket(), keys=job.keys)
        try:
            async for progress in answers:
                job.accept(progress)
        except RayActorError:
            answers.cancel()  # One that was only out of reach may still be running it.
            return job.is_finished
        except asyncio.CancelledError:
            answers.cancel()
            raise
        return True

    async def _poll(self) -> None:
        async with self._polling:
            reports: list[Report] = await self._spawn(self._ask_all("report"))
            self._totals.update(reports)

    async def _ask_all(self, method: str) -> list[Any]:
        """The answers that come in time. Serve's own gathering gives none if one is late."""
        try:
            calls = await self._handle.broadcast(method)._fetch_replica_results_async()
        except RayServeException:  # There is no replica.
            return []
        waits = (asyncio.wait_for(call.get_async(), _ANSWER_SECONDS) for call in calls)
        answers = await asyncio.gather(*waits, return_exceptions=True)
        return [answer for answer in answers if not isinstance(answer, BaseException)]
