"""Builds the ASGI app: every route, behind the guard."""

import math
from collections.abc import Callable, Mapping
from functools import partial

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4 as _PROMETHEUS
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from sharkrun.server import adapters, anthropic, openai, pooling, responses
from sharkrun.server.admission import AdmissionControl
from sharkrun.server.backend import Backend
from sharkrun.server.endpoint import PostResponse
from sharkrun.server.errors import ApiError
from sharkrun.server.guard import Guard
from sharkrun.server.handler import Route
from sharkrun.server.http_metrics import HttpMetrics
from sharkrun.server.models.catalog import Catalog, OneModel
from sharkrun.server.options import ServerOptions
from sharkrun.server.page_routes import add_page_routes
from sharkrun.server.request_log import RequestRecord
from sharkrun.server.state import ServerState

POST_ROUTES: dict[str, Route] = {
    **openai.POST_ROUTES,
    **anthropic.POST_ROUTES,
    **pooling.POST_ROUTES,
}


def build(backend: Backend, model: str, options: ServerOptions) -> ASGIApp:
    """Builds the app for one model, which is loaded already."""
    return build_for_catalog(OneModel(backend, model), options)


def build_for_catalog(
    catalog: Catalog, options: ServerOptions, max_requests: float = math.inf
) -> ASGIApp:
    """`max_requests` limits the open POSTs, so that they leave some connections for the rest."""
    names = [each.name for each in catalog.listings()]
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    admission = AdmissionControl(names, options.max_queue, max_requests)
    state = ServerState(catalog, admission, may_load_adapters=options.lora_dir is not None)
    store = responses.ResponseStore()
    post_routes = POST_ROUTES | responses.post_routes(store)
    if options.lora_dir is None:
        for path in adapters.PATHS:
            _add_route(app, "POST", path, adapters.refusal)
    else:
        post_routes |= adapters.post_routes(catalog, options.lora_dir)
    for path, route in post_routes.items():
        _add_route(app, "POST", path, partial(PostResponse, state, path, route))
    page_paths = add_page_routes(app)
    openai.add_model_routes(app, state)
    responses.add_store_routes(app, store)
    registry = CollectorRegistry()  # Of this process. The catalog has the models' metrics.
    ProcessCollector(registry=registry)
    _add_monitoring_routes(app, state, registry)
    app.add_exception_handler(HTTPException, _no_such_route)
    app.add_exception_handler(ApiError, _respond_to_error)

    guarded = Guard(app, options, ("/health", *page_paths), partial(_refusal, post_routes))
    measured = HttpMetrics(guarded, post_routes, registry)
    if not options.allow_origin:
        return measured
    return CORSMiddleware(
        measured,
        allow_origins=options.allow_origin,
        allow_methods=["GET", "POST", "DELETE"],
        allow_headers=["*"],
        expose_headers=["retry-after", "x-request-id", "request-id"],
    )


def _add_route(app: FastAPI, method: str, path: str, respond: Callable[[], Response]) -> None:
    async def endpoint(request: Request) -> Response:
        return respond()

    app.add_route(path, endpoint, [method])


def _add_monitoring_routes(app: FastAPI, state: ServerState, registry: CollectorRegistry) -> None:
    catalog = state.catalog
    can_chat = POST_ROUTES["/v1/chat/completions"].serves

    async def health(request: Request) -> Response:
        name = request.query_params.get("model")
        problem = await catalog.health_problem(None if name is None else state.find(name).model)
        return ApiError(503, problem).response() if problem else JSONResponse({"status": "ok"})

    async def metrics(request: Request) -> Response:
        text = await catalog.exposition() + generate_latest(registry)
        return Response(text, media_type=_PROMETHEUS)

    async def status(request: Request) -> Response:
        model = state.find(request.query_params.get("model"), can_chat).model
        found = await catalog.status(model)
        if pooled := [each for each in catalog.listings() if each.state]:
            found["models"] = [
                {
                    "name": each.name,
                    "state": each.state,
                    "can_chat": can_chat(each.manifest),
                }
                for each in pooled
            ]
        return JSONResponse(found)

    app.add_route("/health", health, ["GET"])
    app.add_route("/metrics", metrics, ["GET"])
    app.add_route("/status", status, ["GET"])


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    problem = f"{error.detail.lower()}: {request.method} {request.scope['path'][:200]}"
    api_error = ApiError(error.status_code, problem, headers=error.headers)
    return _error_response(request.scope["path"], api_error)


async def _respond_to_error(request: Request, error: Exception) -> Response:
    assert isinstance(error, ApiError)
    return error.response()


def _refusal(post_routes: Mapping[str, Route], path: str, error: ApiError) -> Response:
    """Answers a request that the guard has kept out, and logs it if it was for the API."""
    response = _error_response(path, error)
    if path in post_routes:
        record = RequestRecord(path)
        response.raw_headers += record.headers
        record.write(str(error.status))
    return response


def _error_response(path: str, error: ApiError) -> Response:
    route = POST_ROUTES.get(path)
    return error.response(route.error_json) if route else error.response()
