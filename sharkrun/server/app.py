"""Builds the ASGI app: every route, behind the guard."""

import math
from collections.abc import Callable
from functools import partial

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4 as _PROMETHEUS
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from sharkrun.server import anthropic, openai, responses
from sharkrun.server.admission import AdmissionControl
from sharkrun.server.backend import Backend
from sharkrun.server.endpoint import PostResponse
from sharkrun.server.errors import ApiError
from sharkrun.server.guard import Guard
from sharkrun.server.handler import Route
from sharkrun.server.http_metrics import HttpMetrics
from sharkrun.server.options import ServerOptions
from sharkrun.server.page_routes import add_page_routes
from sharkrun.server.state import ServerState

POST_ROUTES: dict[str, Route] = {
    **openai.POST_ROUTES,
    **anthropic.POST_ROUTES,
}


def build(
    backend: Backend, model: str, options: ServerOptions, max_requests: float = math.inf
) -> ASGIApp:
    """`max_requests` limits the open POSTs, so that they leave some connections for the rest."""
    backend.preprocessor.tokenizer.spell(0)  # Builds the vocabulary now, or it would stall streams.
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    state = ServerState(backend, model, AdmissionControl(options.max_queue, max_requests))
    store = responses.ResponseStore()
    post_routes = POST_ROUTES | responses.post_routes(store)
    for path, route in post_routes.items():
        _add_route(app, "POST", path, partial(PostResponse, state, route))
    page_paths = add_page_routes(app)
    openai.add_model_routes(app, backend, model)
    responses.add_store_routes(app, store)
    registry = CollectorRegistry()  # Of this process. The backend has the metrics of the model.
    ProcessCollector(registry=registry)
    _add_monitoring_routes(app, backend, registry)
    app.add_exception_handler(HTTPException, _no_such_route)

    guarded = Guard(app, options, ("/health", *page_paths), _error_response)
    measured = HttpMetrics(guarded, post_routes, registry)
    if not options.allow_origin:
        return measured
    return CORSMiddleware(
        measured,
        allow_origins=options.allow_origin,
        allow_methods=["GET", "POST", "DELETE"],
        allow_headers=["*"],
        expose_headers=["retry-after"],
    )


def _add_route(app: FastAPI, method: str, path: str, respond: Callable[[], Response]) -> None:
    async def endpoint(request: Request) -> Response:
        return respond()

    app.add_route(path, endpoint, [method])


def _add_monitoring_routes(app: FastAPI, backend: Backend, registry: CollectorRegistry) -> None:
    async def health(request: Request) -> Response:
        problem = await backend.health_problem()
        return ApiError(503, problem).response() if problem else JSONResponse({"status": "ok"})

    async def metrics(request: Request) -> Response:
        text = await backend.exposition() + generate_latest(registry)
        return Response(text, media_type=_PROMETHEUS)

    async def status(request: Request) -> Response:
        return JSONResponse(await backend.status())

    app.add_route("/health", health, ["GET"])
    app.add_route("/metrics", metrics, ["GET"])
    app.add_route("/status", status, ["GET"])


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    problem = f"{error.detail.lower()}: {request.method} {request.scope['path'][:200]}"
    api_error = ApiError(error.status_code, problem, headers=error.headers)
    return _error_response(request.scope["path"], api_error)


def _error_response(path: str, error: ApiError) -> Response:
    route = POST_ROUTES.get(path)
    return error.response(route.error_json) if route else error.response()
