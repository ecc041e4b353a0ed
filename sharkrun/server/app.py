"""The routes."""

import time
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4 as _PROMETHEUS
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from sharkrun.errors import SharkrunError
from sharkrun.server import chat, completions, tokens
from sharkrun.server.backend import Backend
from sharkrun.server.errors import ApiError
from sharkrun.server.exchange import Desk, Exchange, Handler
from sharkrun.server.guard import Guard
from sharkrun.server.options import ServerOptions

_POSTS: dict[str, Handler] = {
    "/v1/chat/completions": chat.order,
    "/v1/completions": completions.order,
    "/tokenize": tokens.tokenize,
    "/detokenize": tokens.detokenize,
}
_PAGE = {
    "/": ("index.html", "text/html"),
    "/page.js": ("page.js", "text/javascript"),
    "/page.css": ("page.css", "text/css"),
}
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
}


def build(backend: Backend, model: str, options: ServerOptions) -> ASGIApp:
    intake = backend.intake
    intake.tokenizer.spell(0)  # Builds the vocabulary, which would stall streams later.
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    desk = Desk(backend, model, options.max_queue)
    card: dict[str, Any] = {"id": model, "object": "model", "created": int(time.time())}
    card |= {"owned_by": "sharkrun", "max_model_len": intake.capacity}
    if model in intake.adapters:
        raise SharkrunError(f"an adapter has the model's own name, {model!r}: give it another")
    cards = {name: card | {"id": name, "parent": model} for name in intake.adapters}

    def route(path: str, method: str, respond: Callable[[], Response]) -> None:
        async def endpoint(request: Request) -> Response:
            return respond()

        app.add_route(path, endpoint, [method])

    async def one_model(request: Request) -> Response:
        return JSONResponse(cards.get(request.path_params["name"], card))

    async def health(request: Request) -> Response:
        trouble = await backend.trouble()
        return ApiError(503, trouble).response() if trouble else JSONResponse({"status": "ok"})

    async def metrics(request: Request) -> Response:
        return Response(await backend.exposition(), media_type=_PROMETHEUS)

    async def status(request: Request) -> Response:
        return JSONResponse(await backend.status())

    for path, handler in _POSTS.items():
        route(path, "POST", partial(Exchange, desk, handler))
    for path, (name, kind) in _PAGE.items():
        content = (files(__package__) / "page" / name).read_bytes()
        route(path, "GET", partial(Response, content, 200, _PAGE_HEADERS, kind))
    route(
        "/v1/models",
        "GET",
        lambda: JSONResponse({"object": "list", "data": [card, *cards.values()]}),
    )
    app.add_route("/v1/models/{name:path}", one_model, ["GET"])
    for path, endpoint in (("/health", health), ("/metrics", metrics), ("/status", status)):
        app.add_route(path, endpoint, ["GET"])
    app.add_exception_handler(HTTPException, _no_route)

    guarded = Guard(app, options, ("/health", *_PAGE))
    if not options.allow_origin:
        return guarded
    methods, shown = ["GET", "POST"], ["retry-after"]
    return CORSMiddleware(guarded, options.allow_origin, methods, ["*"], expose_headers=shown)


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    problem = f"{error.detail.lower()}: {request.method} {request.scope['path'][:200]}"
    return ApiError(error.status_code, problem, headers=error.headers).response()
