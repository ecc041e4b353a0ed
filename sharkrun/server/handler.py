"""The contract between the shared request handling and a protocol's POST routes.

A handler runs on a pool thread. It checks the body's fields, and raises `SharkrunError` to refuse
them. It returns JSON or a `Response` to answer with, or a `ParsedRequest` if the model has to
run. Long work in it calls `cancellation.checkpoint`, and so stops if the client leaves.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from fastapi import Response
from starlette.types import Send

from sharkrun.bundle.manifest import Manifest
from sharkrun.requests import Usage
from sharkrun.server.backend import Backend, Job
from sharkrun.server.errors import ApiError
from sharkrun.server.sse import EarlyEvents

Json = dict[str, Any]
Fields = Mapping[str, Any]  # A request's body, without its null fields.


class ParsedRequest(Protocol):
    """A request that has been checked, and whose jobs are prepared but have not started."""

    @property
    def jobs(self) -> Sequence[Job]: ...

    async def respond(self, model: str, send: Send) -> Response | None:
        """Runs the jobs. It returns the response, or None if it has streamed one through `send`.

        It is cancelled if the client disconnects. A stream that fails sends its own last event, and
        then raises the error for the log.
        """

    def usage(self) -> Usage:
        """Returns the token counts so far, for the log."""


Handler = Callable[[Backend, Fields], ParsedRequest | Json | Response]


class Route(NamedTuple):
    handler: Handler
    # Whether the handler may take long over even a small body, as it does to compile a grammar.
    is_slow: Callable[[Fields], bool] = lambda _: False
    # How many sequences the request will run. It is admitted by this count before it is handled.
    count_sequences: Callable[[Fields], int] = lambda _: 1
    # The body of an error, in the protocol's shape.
    error_json: Callable[[ApiError], Json] = ApiError.to_json
    model_field: str = "model"  # The field that names the model, or one of its adapters.
    # What its model has to be for, as `Manifest.task` names it. None is any.
    task: str | None = "generate"
    # With these, a request with `stream` is kept alive while it waits for its model.
    early_events: EarlyEvents | None = None

    def serves(self, manifest: Manifest) -> bool:
        """Whether a model suits this route. The first that does takes a request with no name."""
        return self.task in (None, manifest.task)


@contextmanager
def running(backend: Backend, jobs: Sequence[Job]) -> Iterator[None]:
    """Starts jobs, and cancels any that are unfinished when the block is left."""
    backend.start(jobs)
    try:
        yield
    finally:
        for job in jobs:
            job.stream.cancel()
