"""What the embeddings and rerank routes share: their limits and fields, and running the inputs."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

from fastapi import Response
from starlette.types import Send

from sharkrun.engine import Stream
from sharkrun.errors import SharkrunError, Unsupported, get_typed, require, require_integer
from sharkrun.requests import PoolingInput, Request, Usage
from sharkrun.server import body
from sharkrun.server.backend import Backend
from sharkrun.server.handler import Fields, Json, running
from sharkrun.text.pooling_inputs import PoolingInputs

MAX_INPUTS = 2048  # In one request, as at OpenAI.
_INPUTS_A_SEQUENCE = 16  # For admission. Only a few of a request's inputs are running at a time.
_BYTES_A_TURN = 64 << 10  # The most that are encoded before other requests get the event loop.


def count_as_sequences(inputs: object) -> int:
    count = min(len(inputs), MAX_INPUTS) if isinstance(inputs, list) else 1
    return max(count // _INPUTS_A_SEQUENCE, 1)


def refuse_fields(fields: Fields, *names: str) -> None:
    for name in names:
        if fields.get(name):
            raise Unsupported(f"{name} is not supported: leave it out", param=name)


def require_defaults(fields: Fields, **defaults: object) -> None:
    """Refuses vLLM's settings where to ignore them would give other numbers than were asked for."""
    for name, default in defaults.items():
        if fields.get(name, default) != default:
            problem = f"{name} can only be {body.encode(default)} here: leave it out"
            raise Unsupported(problem, param=name)


def checked_inputs(name: str, given: Any, wanted: str) -> list[Any]:
    require(isinstance(given, list) and len(given) > 0, name, given, wanted)
    if len(given) > MAX_INPUTS:
        problem = (
            f"{name} has {len(given)} items, over the limit of {MAX_INPUTS}: split the request"
        )
        raise SharkrunError(problem, param=name)
    return list(given)


def with_salt(fields: Fields, inputs: Iterable[PoolingInput]) -> list[PoolingInput]:
    """Reads `cache_salt`, since a causal model's inputs go through the prefix cache."""
    salt = Request([], cache_salt=fields.get("cache_salt")).cache_salt  # That checks it.
    return [each._replace(cache_salt=salt or "") for each in inputs]


def read_truncation(fields: Fields, maker: PoolingInputs) -> tuple[PoolingInputs, bool]:
    """Reads `truncate`, and vLLM's `truncate_prompt_tokens`, which may also lower the limit."""
    truncate = get_typed(fields, "truncate", False)
    if "truncate_prompt_tokens" not in fields:
        return maker, truncate
    limit = fields["truncate_prompt_tokens"]
    if limit == -1:
        return maker, True
    require_integer("truncate_prompt_tokens", limit, 1, maker.capacity)
    return maker.with_capacity(limit), True


class PoolingRequest(ABC):
    """A `ParsedRequest` whose answer is an object that ends with a list."""

    def __init__(self, backend: Backend, inputs: Sequence[PoolingInput]) -> None:
        self._backend = backend
        self._num_tokens = sum(len(each.tokens) for each in inputs)
        self.jobs = [backend.prepare_pooling(inputs)]

    @abstractmethod
    def answer(self, stream: Stream) -> tuple[Json, str, Iterable[Json]]:
        """Returns the answer's own fields, the name of its list, and that list's items."""

    def usage(self) -> Usage:
        return Usage(prompt_tokens=self._num_tokens, completion_tokens=0, cached_tokens=0)

    async def respond(self, model: str, send: Send) -> Response:
        stream = self.jobs[0].stream
        with running(self._backend, self.jobs):
            async for _ in stream:
                pass
        fields, name, items = self.answer(stream)
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), self._num_tokens)
        opening = body.encode(fields | {"model": model, "usage": usage, name: []})
        encoded = bytearray(opening.removesuffix("]}").encode())
        next_turn = _BYTES_A_TURN
        for index, item in enumerate(items):
            encoded += b"," * (index > 0) + body.encode(item).encode()
            if len(encoded) > next_turn:
                next_turn = len(encoded) + _BYTES_A_TURN
                await asyncio.sleep(0)
        encoded += b"]}"
        return Response(memoryview(encoded), media_type="application/json")
