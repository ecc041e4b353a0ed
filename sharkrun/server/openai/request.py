"""Runs a chat or text completion, and writes its response: as server-sent events, or whole."""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing
from typing import NamedTuple, Protocol

from fastapi import Response
from starlette.types import Send

from sharkrun.engine import StreamWatcher
from sharkrun.errors import get_typed
from sharkrun.requests import Sampling, Usage
from sharkrun.server import body, sse
from sharkrun.server.backend import Backend, Job
from sharkrun.server.errors import ApiError
from sharkrun.server.handler import Fields, Json, running
from sharkrun.server.openai import chunks, size
from sharkrun.server.openai.encoding import EncodedChoice, as_list, with_field

_VALUES_A_TURN = 1024  # About how many are encoded before other requests get the event loop.
_DONE = sse.event("[DONE]")


class PromptReader(Protocol):
    """Reads the output for one prompt, with all its choices."""

    num_prompt_tokens: int
    num_generated: int
    is_done: bool

    @property
    def jobs(self) -> Sequence[Job]: ...

    def read(self) -> list[Json]:
        """Returns what has arrived since the last call, as the choices of streamed chunks."""


class ResponseFormat(NamedTuple):
    """How the responses of the two kinds of completion differ."""

    id_prefix: str
    object_name: str
    chunk_object_name: str
    # Turns a choice's merged chunks into the choice of a whole response.
    finish_choice: Callable[[Json], Json] = lambda choice: choice


class CompletionRequest:
    """The `ParsedRequest` of both kinds of completion."""

    def __init__(
        self,
        backend: Backend,
        fields: Fields,
        readers: Sequence[PromptReader],
        response_format: ResponseFormat,
        sampling: Sampling,
    ) -> None:
        self.jobs = [job for reader in readers for job in reader.jobs]
        self._backend = backend
        self._readers = readers
        self._format = response_format
        self._adapter = fields.get("adapter")
        self._is_streamed = get_typed(fields, "stream", False)
        options = get_typed(fields, "stream_options", Json())
        self._has_final_usage = get_typed(options, "include_usage", False)
        self._has_running_usage = self._has_final_usage and get_typed(
            options, "continuous_usage_stats", False
        )
        lengths = [reader.num_prompt_tokens for reader in readers]
        echoes = get_typed(fields, "echo", False)
        if echoes:
            size.check_echo(sampling, lengths)
        if not self._is_streamed:
            size.check_values(
                size.count_certain_values(backend.preprocessor, sampling, lengths, echoes)
            )

    async def respond(self, model: str, send: Send) -> Response | None:
        names = self._format
        header = {
            "id": f"{names.id_prefix}-{secrets.token_hex(12)}",
            "object": names.chunk_object_name if self._is_streamed else names.object_name,
            "created": int(time.time()),
            "model": self._adapter or model,
        }
        if self._is_streamed:
            await self._stream(header, send)
            return None
        return Response(await self._whole(header), media_type="application/json")

    def usage(self) -> Usage:
        return Usage(
            prompt_tokens=sum(reader.num_prompt_tokens for reader in self._readers),
            completion_tokens=sum(reader.num_generated for reader in self._readers),
            cached_tokens=sum(job.stream.cached_tokens for job in self.jobs),
        )

    async def _run(self) -> AsyncGenerator[list[Json], None]:
        """Runs the jobs, and yields their choices as they arrive, in batches of limited size.

        It drains no more until the caller comes back. So a client that reads slowly leaves its
        deltas in the streams, whose jobs then pause.
        """
        watcher = StreamWatcher(job.stream for job in self.jobs)
        with running(self._backend, self.jobs):
            unfinished = self._readers
            while unfinished:
                arrived = (choice for reader in unfinished for choice in reader.read())
                for number, batch in enumerate(_batches(arrived)):
                    if number:
                        await asyncio.sleep(0)  # Other requests get the event loop.
                    yield batch
                unfinished = [reader for reader in unfinished if not reader.is_done]
                if unfinished:
                    yield []  # It is the moment for a keep-alive.
                    await sse.wait_briefly(watcher)

    async def _stream(self, header: Json, send: Send) -> None:
        sender = sse.EventSender(send)
        await sender.start()
        try:
            async with aclosing(self._run()) as batches:
                async for choices in batches:
                    await sender.send([sse.event(await self._event(header, c)) for c in choices])
        except Exception as error:
            api_error = ApiError.of(error, bool(self._backend.stopped))
            await sender.send(failure_events(api_error), is_last=True)
            raise api_error from None
        last_events = [_DONE]
        if self._has_final_usage:
            usage: Json = self._chunk(header, with_usage=True) | {"choices": []}
            last_events.insert(0, sse.event(body.encode(usage)))
        await sender.send(last_events, is_last=True)

    async def _event(self, header: Json, choice: Json) -> str:
        chunk = self._chunk(header, self._has_running_usage)
        if chunks.count_values(choice) <= _VALUES_A_TURN:
            return body.encode(chunk | {"choices": [choice]})
        echo = EncodedChoice()
        await echo.add(choice)
        return b"".join(with_field(chunk, "choices", as_list([echo.pieces()]))).decode()

    def _chunk(self, header: Json, with_usage: bool) -> Json:
        """Returns a chunk's fields, but for its choices."""
        if not self._has_final_usage:
            return header
        return header | {"usage": _usage_json(self.usage()) if with_usage else None}

    async def _whole(self, header: Json) -> memoryview:
        """Merges the chunks that a stream would have had, so that the two cannot differ."""
        merged = defaultdict[int, EncodedChoice](EncodedChoice)
        num_values = 0
        async with aclosing(self._run()) as batches:
            async for choices in batches:
                num_values += sum(map(chunks.count_values, choices))
                size.check_values(num_values)
                for choice in choices:
                    await merged[choice["index"]].add(choice)
        finish = self._format.finish_choice
        encoded = (merged.pop(index).pieces(finish) for index in sorted(merged))
        fields = header | {"usage": _usage_json(self.usage())}
        response = bytearray()
        for piece in with_field(fields, "choices", as_list(encoded)):
            response += piece
            if len(piece) > _VALUES_A_TURN:
                await asyncio.sleep(0)
        return memoryview(response)


def failure_events(error: ApiError) -> list[str]:
    return [sse.event(body.encode(error.to_json())), _DONE]


def _batches(choices: Iterable[Json]) -> Iterator[list[Json]]:
    batch: list[Json] = []
    num_values = 0
    for choice in choices:
        batch.append(choice)
        num_values += chunks.count_values(choice)
        if num_values >= _VALUES_A_TURN:
            yield batch
            batch = []
            num_values = 0
    if batch:
        yield batch


def _usage_json(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
