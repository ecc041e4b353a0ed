"""Sends server-sent events, with a keep-alive whenever a stream would be silent for long."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from starlette.types import Send

from sharkrun.engine import StreamWatcher
from sharkrun.server.errors import ApiError

KEEP_ALIVE_SECONDS = 5
_POLL_SECONDS = 1
_COMMENT = ": keep-alive\n\n"
_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the events back.
]


class EarlyEvents(NamedTuple):
    """What a protocol may stream before its handler has run, while the model is loading."""

    failure: Callable[[ApiError], list[str]]  # The last events.
    keep_alive: str = _COMMENT


def event(data: str, name: str = "") -> str:
    """Frames one line of data."""
    return f"event: {name}\ndata: {data}\n\n" if name else f"data: {data}\n\n"


async def wait_briefly(watcher: StreamWatcher) -> None:
    """Waits for output, but returns in time for the caller to send a keep-alive."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_POLL_SECONDS):
            await watcher.wait()


async def keep_alive(send: Send, events: EarlyEvents, until: asyncio.Event) -> None:
    """Starts a stream if it has waited long, and then keeps it alive.

    After a shorter wait nothing has been sent, so a refusal can still have its own status.
    """
    sender = None
    while True:
        with suppress(TimeoutError):
            await asyncio.wait_for(until.wait(), KEEP_ALIVE_SECONDS)
        if until.is_set():
            return
        if not sender:
            sender = EventSender(send)
            await sender.start()
        await sender.send([events.keep_alive])


class EventSender:
    """One streamed response. Call `send` after each `wait_briefly`, even with no events."""

    def __init__(self, send: Send, keep_alive: Callable[[], str] = lambda: _COMMENT) -> None:
        self._send = send
        self._keep_alive = keep_alive
        self._last_sent = time.monotonic()

    async def start(self) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": _HEADERS})

    async def send(self, events: Sequence[str], is_last: bool = False) -> None:
        if not events and not is_last:
            if time.monotonic() - self._last_sent < KEEP_ALIVE_SECONDS:
                return
            events = [self._keep_alive()]
        data = "".join(events).encode()
        await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})
        self._last_sent = time.monotonic()
