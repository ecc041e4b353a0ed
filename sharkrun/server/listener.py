"""Serves the app with uvicorn, until a signal or the end of a lone model."""

import asyncio
import gc
import logging
import signal
import socket
import sys
from functools import partial
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from sharkrun.errors import SharkrunError
from sharkrun.server.connections import IDLE_SECONDS, Acceptor, Connection
from sharkrun.server.models.catalog import Catalog
from sharkrun.server.options import ServerOptions

_BACKLOG = 2048
_LAST_WRITE_SECONDS = 3  # For clients to read the error that ends a drain.
_log = logging.getLogger("sharkrun")


def listen(options: ServerOptions) -> socket.socket:
    """Opens the socket. Do it before the model loads, so that a busy port is reported at once."""
    host = options.host
    port = options.port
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


def serve(
    app: ASGIApp,
    catalog: Catalog,
    listening: socket.socket,
    options: ServerOptions,
    max_connections: int,
) -> None:
    config = uvicorn.Config(
        app,
        ws="none",
        lifespan="off",
        loop="asyncio",
        log_config=None,
        access_log=False,  # It would log query strings, which may hold secrets.
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=IDLE_SECONDS,
        timeout_graceful_shutdown=int(options.drain_timeout) + 2 * _LAST_WRITE_SECONDS,
    )
    sys.setswitchinterval(0.001)  # How long the engine's thread may have to wait for the GIL.
    server = _Server(config, catalog, listening, options, max_connections)
    # uvicorn handles the first two while it runs. It raises them again once it has drained.
    signal.signal(signal.SIGINT, server.stop)
    signal.signal(signal.SIGTERM, server.stop)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        signal.signal(signal.SIGHUP, server.stop)
    gc.freeze()  # A full collection stalls every stream. It need not visit what loading has made.
    try:
        server.run(sockets=[])  # uvicorn would accept connections without limit, so it gets none.
    finally:
        gc.unfreeze()  # Or IREE's bindings would report leaks at exit.


class _Server(uvicorn.Server):
    """Stops when the catalog does, and aborts the open requests if draining takes too long."""

    def __init__(
        self,
        config: uvicorn.Config,
        catalog: Catalog,
        listening: socket.socket,
        options: ServerOptions,
        max_connections: int,
    ) -> None:
        super().__init__(config)
        self._catalog = catalog
        self._drain_seconds = options.drain_timeout
        self._address = listening.getsockname()[:2]
        new_connection = partial(Connection, config, self.server_state, options.send_timeout)
        self._acceptor = Acceptor(listening, max_connections, new_connection)

    def stop(self, number: int, frame: FrameType | None) -> None:
        self.should_exit = True

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._acceptor.start()
        host, port = self._address
        _log.info("Serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or bool(self._catalog.stopped)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Drains. Requests that outlast the timeout get an error, and not a broken connection."""
        _log.info("Stopping, once %d open requests have ended", len(self.server_state.tasks))
        await self._acceptor.close()
        loop = asyncio.get_running_loop()
        timers = [
            loop.call_later(self._drain_seconds, self._catalog.abort),
            loop.call_later(self._drain_seconds + _LAST_WRITE_SECONDS, self._acceptor.drop_all),
        ]
        try:
            await super().shutdown(sockets)
        finally:
            for timer in timers:
                timer.cancel()
        if self.force_exit:  # By a second Ctrl-C. uvicorn would cancel requests, with tracebacks.
            self._acceptor.drop_all()
            await asyncio.gather(*self.server_state.tasks)
