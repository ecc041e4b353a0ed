"""The server's backend for a set of replicas. It keeps each stream going when its replica dies."""

import asyncio
import contextvars
import logging
import secrets
import traceback
from collections.abc import Coroutine, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

from prometheus_client import generate_latest
from ray.exceptions import RayActorError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from sharkrun.cluster.replica import WINDOW_DELTAS, MetricsReport, OutputBatch, RemoteRequest
from sharkrun.cluster.router import page_keys
from sharkrun.cluster.spec import ReplicaSpec
from sharkrun.cluster.totals import ClusterMetrics
from sharkrun.engine import PROMPT_CHOICE, Preprocessor, Stream, StreamWriter
from sharkrun.errors import ModelError, SharkrunError
from sharkrun.requests import Delta, PoolingInput, Request, Sampling
from sharkrun.system.cancellation import checkpoint
from sharkrun.text.grammar import Constraint

MAX_REPLICA_DEATHS = 3  # Of replicas under one request, which may be what is killing them.
_BROADCAST_SECONDS = 3  # For a replica's metrics or health.
_log = logging.getLogger("sharkrun")


class RemoteJob:
    """A request on a replica. It records its tokens, so that another replica can continue it."""

    def __init__(
        self, request: Request, keys: list[bytes], echo_top: int | None = None, echo: bool = False
    ) -> None:
        """`RemoteRequest` describes `echo_top` and `echo`."""
        if request.sampling and request.sampling.seed is None:  # So that every replica agrees.
            sampling = replace(request.sampling, seed=secrets.randbits(64))
            request = replace(request, sampling=sampling)
        self.keys = keys  # Of its prompt's pages, for the router.
        self._request = request
        self._echo_top = echo_top
        self._echo = echo
        n = request.sampling.n if request.sampling else 1
        # The unfinished choices, with their tokens so far.
        self._open: dict[int, list[int]] = {choice: [] for choice in range(n)}
        self._has_generated = False
        self._num_scored = 0  # Of the prompt's tokens.
        self._num_to_skip = 0  # Scores that a restarted request will send a second time.
        self._has_caught_up = asyncio.Event()
        self.task: asyncio.Task[None] | None = None
        self._writer = StreamWriter()
        self._writer.limit_backlog(WINDOW_DELTAS // 2, self._has_caught_up.set)
        self.stream = Stream(self._writer, cast(list[int], request.prompt), n, self._cancel)

    @property
    def has_ended(self) -> bool:
        return self._writer.ended.is_set()

    def remote_request(self) -> RemoteRequest:
        """Returns a request for what is left. A prompt that is being scored starts again."""
        if self._has_generated:
            return RemoteRequest(self._request, resumed=self._open)
        self._num_to_skip = self._num_scored
        return RemoteRequest(self._request, self._echo_top, echo=self._echo)

    def accept(self, batch: OutputBatch) -> None:
        if batch.error:
            raise batch.error
        if not self._has_generated:
            self._writer.cached_tokens = batch.cached_tokens
        for delta in batch.deltas:
            if self._num_to_skip:
                self._num_to_skip -= 1
            else:
                self._record(delta)
                self._writer.push(delta)
        if batch.is_last or not self._open:
            self.end(None)

    async def wait_for_reader(self) -> None:
        """Waits until the stream's reader has drained most of what has arrived."""
        self._has_caught_up.clear()
        self._writer.check_backlog()
        if self._writer.is_backed_up:
            await self._has_caught_up.wait()

    def end(self, error: SharkrunError | None) -> None:
        if not self.has_ended:
            self._writer.end(error)

    def _record(self, delta: Delta) -> None:
        if self._echo_top is not None or delta.choice == PROMPT_CHOICE:
            self._num_scored += 1
            return
        self._has_generated = True
        self._open[delta.choice].append(delta.token_id)
        if delta.finish_reason:
            del self._open[delta.choice]

    def _cancel(self) -> None:
        if self.task:
            self.task.cancel()


class RemotePooling(RemoteJob):
    """The inputs of an embedder or a reranker. Their vectors come together, in one delta."""

    def __init__(self, inputs: Sequence[PoolingInput]) -> None:
        super().__init__(Request(inputs[0].tokens), keys=[])
        self._inputs = inputs

    def remote_request(self) -> RemoteRequest:
        return super().remote_request()._replace(inputs=self._inputs)


class Cluster:
    """The `Backend` that sends each job to a replica, and to another if that one dies."""

    def __init__(
        self,
        handle: DeploymentHandle[Any],
        preprocessor: Preprocessor,
        metrics: ClusterMetrics,
        has_cache: bool,
    ) -> None:
        self.preprocessor = preprocessor
        self._handle = handle
        self._run = handle.options(method_name="run", stream=True)
        self._metrics = metrics
        self._has_cache = has_cache
        self.stopped: SharkrunError | None = None
        self._tasks: set[asyncio.Task[Any]] = set()
        self._polling = asyncio.Lock()  # Reports that overtook each other would count backwards.

    @classmethod
    async def connect(cls, handle: DeploymentHandle[Any], spec: ReplicaSpec) -> "Cluster":
        """Waits for a replica, from which it learns the model's capacity."""
        capacity = await handle.capacity.remote()
        report = await handle.report.remote()
        preprocessor = Preprocessor(
            spec.bundle, capacity, spec.options.lora, spec.options.tool_format
        )
        return cls(
            handle, preprocessor, ClusterMetrics(spec.model, report), spec.options.prefix_cache
        )

    def prepare(
        self, request: Request, compiled: Constraint | None = None, *, echo: bool = False
    ) -> RemoteJob:
        checkpoint()
        preprocessor = self.preprocessor
        sampling = request.sampling or Sampling()
        preprocessor.check_tokens(sampling)
        preprocessor.check_adapter(request.adapter)
        if not compiled:  # Only so that a bad grammar is refused before the answer begins.
            preprocessor.compile(sampling)
        tokens = cast(list[int], request.prompt) if self._has_cache else []
        keys = page_keys(request, tokens, preprocessor.manifest.page_size)
        return RemoteJob(replace(request, sampling=sampling), keys, echo=echo)

    def prepare_echo(self, request: Request, num_top: int) -> RemoteJob:
        self.preprocessor.check_adapter(request.adapter)
        return RemoteJob(request, [], num_top)

    def prepare_pooling(self, inputs: Sequence[PoolingInput]) -> RemoteJob:
        return RemotePooling(inputs)

    def start(self, jobs: Sequence[RemoteJob]) -> None:
        if self.stopped:
            raise self.stopped
        for job in jobs:
            job.task = self._spawn(self._run_job(job))
            job.task.add_done_callback(partial(self._end_job, job))

    def abort(self) -> None:
        self.stopped = SharkrunError("the engine is closed")
        for task in self._tasks:
            task.cancel()

    async def health_problem(self) -> str | None:
        """Returns None while any replica is healthy."""
        problems = await self._spawn(self._broadcast("health_problem"))
        return None if None in problems else next(iter(problems), "no replica is running")

    async def exposition(self) -> bytes:
        await self._poll()
        return generate_latest(self._metrics)

    async def status(self) -> dict[str, Any]:
        await self._poll()
        return self._metrics.status()

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Starts a task in a new context, or Serve would give one HTTP request's calls one id."""
        task = asyncio.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _run_job(self, job: RemoteJob) -> None:
        num_deaths = 0
        while not job.has_ended:
            try:
                await self._run_on_a_replica(job)
            except RayActorError as error:
                num_deaths += 1
                if num_deaths == MAX_REPLICA_DEATHS and not job.has_ended:
                    problem = f"{num_deaths} replicas have died while running this request"
                    raise ModelError(problem) from error
            if not job.has_ended:
                self._metrics.num_moved += 1
                _log.warning("A replica has gone: resuming one of its requests on another")

    async def _run_on_a_replica(self, job: RemoteJob) -> None:
        """Returns when the job ends, or when its replica no longer has it after a pause."""
        answers: Any = self._run.remote(job.remote_request(), keys=job.keys)
        try:
            async for batch in answers:
                job.accept(batch)
                if batch.resume_key and not job.has_ended:
                    await job.wait_for_reader()
                    if await self._resume(batch.resume_key):
                        continue
                if batch.resume_key:
                    answers.cancel()
                    return
        except (RayActorError, asyncio.CancelledError):
            answers.cancel()  # A replica that was only out of reach may still be running it.
            raise

    async def _resume(self, key: str) -> bool:
        """Returns whether a replica had paused under this key. Serve cannot address just one."""
        for answer in asyncio.as_completed(await self._spawn(self._call_all("resume", key))):
            if await answer is True:
                return True
        return False

    def _end_job(self, job: RemoteJob, task: asyncio.Task[None]) -> None:
        """Ends a job's stream. The task cannot: it never runs if it is cancelled at once."""
        if task.cancelled():
            job.end(self.stopped or ModelError("the request was cancelled"))
        elif isinstance(error := task.exception(), SharkrunError):
            job.end(error)
        elif error:  # Its message might quote the prompt.
            trace = "".join(traceback.format_tb(error.__traceback__))
            _log.error("%s in\n%s", type(error).__name__, trace)
            job.end(ModelError(f"the request failed with {type(error).__name__}: see the logs"))

    async def _poll(self) -> None:
        async with self._polling:
            reports: list[MetricsReport] = await self._spawn(self._broadcast("report"))
            self._metrics.update(reports)

    async def _broadcast(self, method: str) -> list[Any]:
        """Calls a method on every replica, and returns the answers that come in time."""
        answers = await asyncio.gather(*await self._call_all(method), return_exceptions=True)
        return [answer for answer in answers if not isinstance(answer, BaseException)]

    async def _call_all(self, method: str, *arguments: object) -> list[asyncio.Task[Any]]:
        """Calls a method on every replica. Each task gives an answer, or else its error."""

        async def answer(call: Any) -> Any:
            try:
                return await asyncio.wait_for(call.get_async(), _BROADCAST_SECONDS)
            except Exception as error:
                return error

        try:
            # Serve's public way of gathering the answers gives none if one is late.
            broadcast = self._handle.broadcast(method, *arguments)
            calls = await broadcast._fetch_replica_results_async()  # noqa: SLF001, RUF100
        except RayServeException:  # There is no replica.
            return []
        return [self._spawn(answer(call)) for call in calls]
