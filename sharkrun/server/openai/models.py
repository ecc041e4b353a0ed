"""GET /v1/models: the models and their adapters."""

import time

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from sharkrun.server.handler import Json
from sharkrun.server.state import ServerState


def add_model_routes(app: FastAPI, state: ServerState) -> None:
    created = int(time.time())

    def cards() -> dict[str, Json]:
        by_name = {}
        for model in state.catalog.listings():
            card: Json = {
                "id": model.name,
                "object": "model",
                "created": created,
                "owned_by": "sharkrun",
                "max_model_len": model.capacity,
            }
            if model.state:
                card["state"] = model.state
            by_name[model.name] = card
            for name in model.adapters:
                by_name[name] = card | {"id": name, "parent": model.name}
        return by_name

    async def list_models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": list(cards().values())})

    async def get_model(request: Request) -> Response:
        by_name = cards()
        target = state.find(request.path_params["name"])
        return JSONResponse(by_name.get(target.adapter or "", by_name[target.model]))

    app.add_route("/v1/models", list_models, ["GET"])
    app.add_route("/v1/models/{name:path}", get_model, ["GET"])
