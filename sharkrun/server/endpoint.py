"""Takes one POST from its body to its response. A disconnect at any point cancels it."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from sharkrun.server import body, sse
from sharkrun.server.backend import Backend
from sharkrun.server.errors import ApiError
from sharkrun.server.handler import Route
from sharkrun.server.request_log import RequestRecord
from sharkrun.server.state import ServerState

_BYTES_A_WRITE = 64 << 10


class PostResponse(Response):
    """A response that does the request's work when it is sent, and so can see a disconnect."""

    def __init__(self, state: ServerState, path: str, route: Route) -> None:
        super().__init__()
        self._state = state
        self._route = route
        self._sent_status: int | None = None
        self._is_sent_whole = False
        self._late_error_status: int | None = None  # Of an error after the response had begun.
        self._backend: Backend | None = None
        self._has_responder = False  # From then on, the request ends its own stream.
        self._record = RequestRecord(path)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_and_record(message: Message) -> None:
            if "status" in message:
                if self._sent_status:  # The stream began while it waited for its model.
                    return
                self._sent_status = message["status"]
                message = {**message, "headers": [*message["headers"], *self._record.headers]}
            await _send_in_pieces(send, message)
            self._is_sent_whole = "body" in message and not message.get("more_body")

        try:
            await self._handle_until_disconnect(Request(scope, receive), send_and_record)
        except ClientDisconnect:
            pass
        except Exception as error:
            api_error = ApiError.of(error, bool(self._backend and self._backend.stopped))
            response = api_error.response(self._route.error_json)
            _release_frames(error)
            if self._sent_status is None:
                await response(scope, receive, send_and_record)
            else:
                self._late_error_status = response.status_code
                if (events := self._route.early_events) and not self._has_responder:
                    await sse.EventSender(send).send(events.failure(api_error), is_last=True)
        finally:
            self._log_request()

    async def _handle_until_disconnect(self, request: Request, send: Send) -> None:
        admission = self._state.admission
        admission.check_any_room()  # A full queue refuses it before its body is read.
        with admission.body_bytes.hold() as reserve:
            data = await body.read(request, reserve)
            work = asyncio.create_task(self._handle(request, data, send))
            disconnect = asyncio.ensure_future(request.receive())  # No other message is left.
            disconnect.add_done_callback(lambda _: work.cancel())
            try:
                await asyncio.wait([work])
            finally:
                disconnect.cancel()
            if not work.cancelled():
                work.result()

    async def _handle(self, request: Request, data: bytes, send: Send) -> None:
        admission = self._state.admission
        with admission.requests.hold(1):
            if response := await self._run(data, send):
                with admission.answer_bytes.hold(len(response.body)):
                    await response(request.scope, request.receive, send)

    async def _run(self, data: bytes, send: Send) -> Response | None:
        state = self._state
        cost = await state.measure(self._route, data)
        model = cost.target.model
        self._record.target = cost.target
        async with AsyncExitStack() as held:
            held.enter_context(state.admission.admit(model, cost.num_sequences))
            async with self._waiting(cost.is_streamed, send):
                self._backend = await held.enter_async_context(state.catalog.use(model))
            result = await state.run_handler(self._route, self._backend, data, cost)
            if isinstance(result, Response):
                return result
            self._record.follow(result)
            self._has_responder = True
            return await result.respond(model, send)

    @asynccontextmanager
    async def _waiting(self, is_streamed: bool, send: Send) -> AsyncIterator[None]:
        """Times the wait for a model, and keeps a stream alive through it."""
        start = time.monotonic()
        is_over = asyncio.Event()
        events = self._route.early_events if is_streamed else None
        keeping = events and asyncio.create_task(sse.keep_alive(send, events, is_over))
        try:
            yield
        finally:
            self._record.load_seconds = time.monotonic() - start
            is_over.set()
            if keeping:
                await keeping

    def _log_request(self) -> None:
        """Only an answer that was sent whole is logged with its status."""
        if status := self._late_error_status:
            self._record.write(f"{status} mid-stream", is_fault=status >= 500)
        elif self._is_sent_whole and (status := self._sent_status):
            self._record.write(str(status), is_fault=status >= 500)
        else:
            self._record.write("client left")


async def _send_in_pieces(send: Send, message: Message) -> None:
    """Sends a large body only as fast as the client reads it, so that it is never copied whole."""
    data = memoryview(message.get("body", b""))
    while len(data) > _BYTES_A_WRITE:
        await send({**message, "body": bytes(data[:_BYTES_A_WRITE]), "more_body": True})
        await asyncio.sleep(0)
        data = data[_BYTES_A_WRITE:]
    await send({**message, "body": bytes(data)} if "body" in message else message)


def _release_frames(error: BaseException | None) -> None:
    """Frees a refused request's data now. Its traceback is in a cycle, which may last long."""
    while error and error.__traceback__:
        error.__traceback__ = None
        error = error.__cause__ or error.__context__
