"""The jobs of embedders and rerankers, which give a vector for each input and generate nothing.

Each input is a request of its own to the scheduler. A call keeps only a few steps' worth of them
there, and adds more as those end. So a call of thousands never holds another call up for long.
"""

import math
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import NDArray

from sharkrun.bundle.manifest import Pooling
from sharkrun.engine.stream import Stream, StreamWriter
from sharkrun.engine.supervisor import Supervisor
from sharkrun.errors import ModelError, SharkrunError, require_integer
from sharkrun.requests import Delta, PoolingInput
from sharkrun.runtime.selection import Outcome, Selection
from sharkrun.scheduling import Event, LlmRequest, LlmTaskInput

Vectors = NDArray[np.float32]
_STEPS_AHEAD = 2  # One runs while the next is planned.


@dataclass(frozen=True, kw_only=True)
class PooledDelta(Delta):
    """The one delta of a call: a row for each of its inputs."""

    vectors: Vectors


class PoolingCall:
    """A call's inputs, and the stream that gets their vectors. Starting `first_jobs` starts it."""

    def __init__(
        self,
        inputs: Sequence[PoolingInput],
        width: int,
        token_budget: int,
        task_ids: Iterator[Hashable],
        supervisor: Supervisor,
    ) -> None:
        self._inputs = inputs
        self._window = _STEPS_AHEAD * token_budget
        self._task_ids = task_ids
        self._supervisor = supervisor
        self._vectors = np.empty((len(inputs), width), np.float32)
        self._num_started = 0
        self._num_open_tokens = 0
        self._open: set[Hashable] = set()
        self._is_cancelled = False
        self._writer = StreamWriter()
        self.stream = Stream(self._writer, [], 1, self._cancel)
        self.first_jobs = self._next_jobs()
        self._end_if_done()

    def _next_jobs(self) -> list["_Input"]:
        jobs = []
        while self._num_started < len(self._inputs) and self._num_open_tokens < self._window:
            given = self._inputs[self._num_started]
            request = LlmRequest(
                next(self._task_ids),
                given.tokens,
                max_tokens=1,
                pools=True,
                cache_salt=given.cache_salt.encode(errors="surrogatepass"),
                arrival=time.monotonic(),
            )
            jobs.append(_Input(request, given, self._vectors[self._num_started], self._end_input))
            self._open.add(request.task_id)
            self._num_started += 1
            self._num_open_tokens += len(given.tokens)
        return jobs

    def _end_input(self, job: "_Input", error: SharkrunError | None) -> None:
        """Runs on the engine's thread."""
        self._open.discard(job.request.task_id)
        self._num_open_tokens -= len(job.request.prompt)
        self.first_jobs = []  # They refer back to this call.
        if self._writer.ended.is_set():
            return
        try:
            if error or self._is_cancelled or not job.is_finished:
                raise error or SharkrunError("the request was cancelled")
            if jobs := self._next_jobs():
                self._supervisor.start(jobs)
        except SharkrunError as failure:
            self._cancel()
            self._writer.end(failure)
            return
        self._end_if_done()

    def _end_if_done(self) -> None:
        if not self._open:
            vectors = self._vectors
            self._writer.deltas.append(
                PooledDelta(choice=0, token_id=0, text="", finish_reason="stop", vectors=vectors)
            )
            self._writer.end(None)

    def _cancel(self) -> None:
        self._is_cancelled = True
        for task_id in self._open.copy():
            self._supervisor.cancel(task_id)


class _Input:
    """The `Job` of one input. Its vector comes where a language model's logits would."""

    needs_tokens = False
    wants_logits = True
    is_backed_up = False

    def __init__(
        self,
        request: LlmRequest,
        given: PoolingInput,
        vector: Vectors,
        on_end: Callable[["_Input", SharkrunError | None], None],
    ) -> None:
        self.request = request
        self.finish_reasons: Sequence[str] = ()
        self._selection = Selection(segments=(given.second, given.first_pooled))
        self._vector = vector
        self._on_end = on_end

    @property
    def is_finished(self) -> bool:
        return bool(self.finish_reasons)

    def selections(self, row: LlmTaskInput) -> list[Selection]:
        return [self._selection]

    def accept(self, events: Sequence[Event], outcome: Outcome) -> list[int]:
        assert outcome.logits is not None
        self._vector[:] = outcome.logits[events[0].pick]
        if not np.isfinite(self._vector).all():
            raise ModelError("the model's output is not finite: check it with `inspect --verify`")
        self.finish_reasons = ("stop",)
        return []

    def end(self, error: SharkrunError | None) -> None:
        self._on_end(self, error)


class PoolingOutputs:
    """Turns the stream of a call that has ended into what its caller asked for."""

    def __init__(self, pooling: Pooling, dimensions: int | None = None) -> None:
        if dimensions is not None:
            require_integer("dimensions", dimensions, 1, pooling.width)
        self._pooling = pooling
        self.dimensions = dimensions or pooling.dimensions

    def embeddings(self, stream: Stream) -> Vectors:
        """Keeps each vector's first dimensions. One of length 1 is scaled back to that."""
        vectors = _vectors_of(stream)
        if self.dimensions == self._pooling.width:
            return vectors
        vectors = vectors[:, : self.dimensions].copy()
        if self._pooling.is_normalised:
            for vector in vectors:  # One by one, so that no sum depends on the others.
                vector /= max(np.sqrt(np.square(vector, dtype=np.float64).sum()), 1e-12)
        return vectors

    def scores(self, stream: Stream) -> list[float]:
        logits = _vectors_of(stream)[:, 0].tolist()
        return [_sigmoid(logit) for logit in logits] if self._pooling.has_sigmoid else logits


def _vectors_of(stream: Stream) -> Vectors:
    (delta,) = stream
    return cast(PooledDelta, delta).vectors


def _sigmoid(x: float) -> float:
    return 1 / (1 + math.exp(min(-x, 700)))
