"""Serves the app with uvicorn, until a signal or the backend's end."""

import asyncio
import logging
import signal
import socket
import sys
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from sharkrun.errors import SharkrunError
from sharkrun.server.backend import Backend
from sharkrun.server.options import ServerOptions

_IDLE_SECONDS = 75  # Longer than clients and proxies keep a connection for another request.
_BACKLOG = 2048
_log = logging.getLogger("sharkrun")


def listen(options: ServerOptions) -> socket.socket:
    host, port = options.host, options.port
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listening = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise SharkrunError(
            f"cannot listen on {host} port {port} ({cause}): change --host or --port"
        ) from error
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # Connections inherit it.
    return listening


def serve(app: ASGIApp, backend: Backend, listening: socket.socket, options: ServerOptions) -> None:
    class Connection(_Connection):
        send_timeout = options.send_timeout

    config = uvicorn.Config(
        app,
        http=Connection,
        ws="none",
        lifespan="off",
        loop="asyncio",
        log_config=None,
        access_log=False,  # It would hold query strings.
        server_header=False,
        proxy_headers=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_IDLE_SECONDS,
        timeout_graceful_shutdown=int(options.drain_timeout) + 5,
    )
    sys.setswitchinterval(0.001)  # The engine's thread waits this long behind any busy one.
    for number in (signal.SIGINT, signal.SIGTERM):
        # uvicorn raises a signal again once it has drained, which is by then a normal end.
        signal.signal(number, lambda *_: None)
    _Server(config, backend, options.drain_timeout).run([listening])


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, backend: Backend, drain_seconds: float) -> None:
        super().__init__(config)
        self._backend, self._drain_seconds = backend, drain_seconds

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for each in sockets or ():
            host, port = each.getsockname()[:2]
            _log.info("Serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or bool(self._backend.stopped)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Requests that outlast the drain get an error, and not a broken connection."""
        _log.info("Stopping, once %d open requests have ended", len(self.server_state.tasks))
        timer = asyncio.get_running_loop().call_later(self._drain_seconds, self._backend.abort)
        try:
            await super().shutdown(sockets)
        finally:
            timer.cancel()


class _Connection(H11Protocol):
    """Drops a client that stops reading, or that never finishes its request's headers."""

    send_timeout: float
    _blocked: asyncio.TimerHandle | None = None
    _silent: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._await_headers()

    def on_response_complete(self) -> None:
        self._await_headers()
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._await_reading()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._blocked:
            self._blocked.cancel()

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in filter(None, (self._blocked, self._silent)):
            timer.cancel()
        super().connection_lost(exc)

    def _await_reading(self) -> None:
        def check() -> None:
            if self.transport.get_write_buffer_size() < unsent:
                self._await_reading()
            else:
                self.transport.abort()

        unsent = self.transport.get_write_buffer_size()
        self._blocked = self.loop.call_later(self.send_timeout, check)

    def _await_headers(self) -> None:
        def check() -> None:
            if self.cycle is last:
                self.transport.close()

        if self._silent:
            self._silent.cancel()
        last, self._silent = self.cycle, self.loop.call_later(_IDLE_SECONDS + 5, check)
