"""Runs one chat whose reply is a list of blocks: reasoning, text and tool calls.

The Responses and Messages protocols both have this form. Each translates its request into the chat
route's fields, and gives a `BlockWriter` for its own events. A response that is not streamed is
written from the same calls, so the two cannot differ.
"""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from fastapi import Response
from starlette.types import Send

from sharkrun.engine import StreamWatcher
from sharkrun.errors import get_typed
from sharkrun.requests import Delta, Usage
from sharkrun.server import sse
from sharkrun.server.backend import Backend
from sharkrun.server.errors import ApiError
from sharkrun.server.handler import Fields, Json, running
from sharkrun.server.openai import size
from sharkrun.server.openai.chat import prepare_chat
from sharkrun.server.openai.fields import refuse
from sharkrun.text.reply_reader import ReplyDelta

Kind = Literal["reasoning", "text", "call"]
_CHAT_ONLY = ("functions", "function_call", "logprobs", "top_logprobs")


@dataclass
class Block:
    """A part of a reply. The text of a call is its arguments."""

    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Ending(NamedTuple):
    finish_reason: str  # "stop", "length" or "tool_calls".
    usage: Usage
    token_ids: list[int]
    num_reasoning_tokens: int


class BlockWriter(Protocol):
    """Writes one response. The methods that return lists return framed events."""

    def start(self, model: str) -> list[str]:
        """Is called before the model runs."""

    def start_reply(self, usage: Usage) -> list[str]:
        """Is called at the first token, when the prompt's cached tokens are known."""

    def open(self, block: Block) -> list[str]: ...

    def add(self, block: Block, text: str) -> list[str]: ...

    def close(self, block: Block, is_complete: bool) -> list[str]: ...

    def finish(self, ending: Ending) -> list[str]: ...

    def fail(self, error: ApiError) -> list[str]: ...

    def keep_alive(self) -> str: ...

    def whole(self) -> str:
        """Returns the JSON of the finished response."""


def as_chat_fields(fields: Fields, translated: Json) -> Fields:
    """Returns the chat route's fields. Extensions such as `top_k` and `cache_salt` carry over."""
    refuse("n other than 1", fields.get("n", 1) != 1)
    merged = {**fields, **dict.fromkeys(_CHAT_ONLY), **translated}
    return {name: value for name, value in merged.items() if value is not None}


class BlockRequest:
    """The `ParsedRequest` of a reply in blocks. It takes the chat route's fields."""

    def __init__(self, backend: Backend, fields: Fields, writer: BlockWriter) -> None:
        self._is_streamed = get_typed(fields, "stream", False)
        chat, job, sampling = prepare_chat(backend, fields)
        self.jobs = [job]
        self._backend = backend
        self._writer = writer
        self._adapter = fields.get("adapter")
        self._stream = job.stream
        self._reader = chat.reply_reader()
        self._block: Block | None = None  # The open one.
        self._token_ids: list[int] = []
        self._num_reasoning_tokens = 0
        self._finish_reason = ""
        if not self._is_streamed:
            lengths = [len(job.stream.prompt_token_ids)]
            size.check_values(
                size.count_certain_values(backend.preprocessor, sampling, lengths, echoes=False)
            )

    async def respond(self, model: str, send: Send) -> Response | None:
        first_events = self._writer.start(self._adapter or model)
        if not self._is_streamed:
            async with aclosing(self._run()) as batches:
                async for _ in batches:
                    size.check_values(len(self._token_ids))
            return Response(self._writer.whole(), media_type="application/json")
        sender = sse.EventSender(send, self._writer.keep_alive)
        await sender.start()
        await sender.send(first_events)
        try:
            async with aclosing(self._run()) as batches:
                async for events in batches:
                    await sender.send(events)
        except Exception as error:
            api_error = ApiError.of(error, bool(self._backend.stopped))
            await sender.send(self._writer.fail(api_error), is_last=True)
            raise api_error from None
        await sender.send([], is_last=True)
        return None

    def usage(self) -> Usage:
        return Usage(
            prompt_tokens=len(self._stream.prompt_token_ids),
            completion_tokens=len(self._token_ids),
            cached_tokens=self._stream.cached_tokens,
        )

    async def _run(self) -> AsyncGenerator[list[str], None]:
        """Yields events as tokens arrive. The job pauses if the caller is slow to come back."""
        watcher = StreamWatcher([self._stream])
        with running(self._backend, self.jobs):
            while True:
                deltas, is_done = self._stream.drain()
                yield [event for delta in deltas for event in self._read(delta)]
                if is_done:
                    break
                await sse.wait_briefly(watcher)
        reason = self._finish_reason
        if not reason:
            raise ApiError(503, "the request was cancelled before its reply ended")
        is_call = self._block and self._block.kind == "call"
        events = self._close(reason == "tool_calls" if is_call else reason != "length")
        ending = Ending(reason, self.usage(), self._token_ids, self._num_reasoning_tokens)
        yield events + self._writer.finish(ending)

    def _read(self, delta: Delta) -> Iterator[str]:
        if not self._token_ids:
            yield from self._writer.start_reply(self.usage())
        self._token_ids.append(delta.token_id)
        reply = self._reader.add(delta.text, delta.finish_reason)
        if reply.reasoning:
            self._num_reasoning_tokens = len(self._token_ids)
        self._finish_reason = reply.finish_reason or ""
        yield from self._write(reply)

    def _write(self, reply: ReplyDelta) -> Iterator[str]:
        """One token may end a call, add text, and start another call, in that order."""
        for call in reply.tool_calls:
            if not call.name:
                yield from self._add(call.arguments)
        texts: dict[Kind, str] = {"reasoning": reply.reasoning, "text": reply.content}
        for kind, text in texts.items():
            if text and not (self._block and self._block.kind == kind):
                yield from self._open(kind)
            yield from self._add(text)
        for call in reply.tool_calls:
            if call.name:
                yield from self._open("call", call.id, call.name)
                yield from self._add(call.arguments)

    def _open(self, kind: Kind, call_id: str = "", name: str = "") -> list[str]:
        events = self._close(is_complete=True)
        index = self._block.index + 1 if self._block else 0
        self._block = Block(kind, index, call_id, name)
        return events + self._writer.open(self._block)

    def _add(self, text: str) -> list[str]:
        if not text:
            return []
        assert self._block
        self._block.pieces.append(text)
        return self._writer.add(self._block, text)

    def _close(self, is_complete: bool) -> list[str]:
        return self._writer.close(self._block, is_complete) if self._block else []
