"""OpenAI's Responses protocol, as a translation onto the chat route.

request  the handler, and the request's settings
items    its `input`, as messages
tools    its `tools` and `tool_choice`
writer   the response, and its events
store    recent responses, for `previous_response_id`
"""

from functools import partial

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from sharkrun.server.errors import ApiError
from sharkrun.server.handler import Route
from sharkrun.server.responses.request import is_slow, parse
from sharkrun.server.responses.store import ResponseStore
from sharkrun.server.responses.writer import early_failure_events
from sharkrun.server.sse import EarlyEvents

__all__ = ["ResponseStore", "add_store_routes", "post_routes"]


def post_routes(store: ResponseStore) -> dict[str, Route]:
    events = EarlyEvents(early_failure_events)
    return {"/v1/responses": Route(partial(parse, store), is_slow, early_events=events)}


def add_store_routes(app: FastAPI, store: ResponseStore) -> None:
    async def get_or_delete(request: Request) -> Response:
        response_id = request.path_params["id"]
        stored = store.get(response_id)
        if stored is None:
            return ApiError(404, f"there is no stored response {response_id!r:.80}").response()
        if request.method != "DELETE":
            return Response(stored.response, media_type="application/json")
        store.delete(response_id)
        return JSONResponse({"id": response_id, "object": "response", "deleted": True})

    app.add_route("/v1/responses/{id}", get_or_delete, ["GET", "DELETE"])
