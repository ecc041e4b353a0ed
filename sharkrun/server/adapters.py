"""POST /v1/load_lora_adapter and /v1/unload_lora_adapter, in vLLM's form."""

import logging
import os
import threading
from pathlib import Path

from fastapi import Response
from fastapi.responses import PlainTextResponse

from sharkrun.errors import SharkrunError, get_typed, require
from sharkrun.server.backend import Backend, Local
from sharkrun.server.errors import ApiError, no_such_model
from sharkrun.server.handler import Fields, Route
from sharkrun.server.models.catalog import Catalog

_LOAD = "/v1/load_lora_adapter"
_UNLOAD = "/v1/unload_lora_adapter"
PATHS = _LOAD, _UNLOAD
_MAX_PATH_CHARACTERS = 4096
_log = logging.getLogger("sharkrun")


def post_routes(catalog: Catalog, folder: str) -> dict[str, Route]:
    routes = _AdapterRoutes(catalog, Path(folder))
    return {
        _LOAD: Route(routes.load, is_slow=lambda _: True),
        _UNLOAD: Route(routes.unload, is_slow=lambda _: True, model_field="lora_name"),
    }


def refusal() -> Response:
    """Is the answer of both routes when they are off."""
    return ApiError(404, "adapters load and unload while serving only with --lora-dir").response()


class _AdapterRoutes:
    def __init__(self, catalog: Catalog, folder: Path) -> None:
        self._catalog = catalog
        self._folder = folder.absolute()
        self._lock = threading.Lock()
        self._loading: set[str] = set()  # So that two models cannot take one name at once.

    def load(self, backend: Backend, fields: Fields) -> Response:
        assert isinstance(backend, Local)  # --lora-dir is refused with replicas.
        name = _get_text(fields, "lora_name")
        path = self._locate(_get_text(fields, "lora_path"))
        replace = get_typed(fields, "load_inplace", False)
        with self._lock:
            self._check_name(name, backend, replace)
            self._loading.add(name)
        try:
            backend.load_adapter(name, path, replace)
        finally:
            self._loading.remove(name)
        _log.info("Loaded the adapter %s", name)
        return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")

    def unload(self, backend: Backend, fields: Fields) -> Response:
        assert isinstance(backend, Local)
        name = _get_text(fields, "lora_name")
        if name not in backend.preprocessor.adapters:
            raise no_such_model(name)
        backend.unload_adapter(name)
        _log.info("Unloaded the adapter %s", name)
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")

    def _locate(self, given: str) -> Path:
        """Follows links first, so that neither they nor `..` lead out of the folder."""
        is_path = len(given) <= _MAX_PATH_CHARACTERS and given.isprintable()
        require(is_path, "lora_path", given, "a path")
        folder = os.path.realpath(self._folder)
        path = Path(os.path.realpath(self._folder / given))
        # One answer for both faults, which so tells nothing of the files outside.
        if not (path.is_relative_to(folder) and os.path.isdir(path)):  # noqa: PTH112 (never raises)
            problem = f"lora_path {given!r:.200} is not a folder inside the server's --lora-dir"
            raise ApiError(404, problem, param="lora_path")
        return path

    def _check_name(self, name: str, backend: Local, replace: bool) -> None:
        if name in self._loading:
            raise ApiError(409, f"the adapter {name!r:.80} is being loaded", param="lora_name")
        if name in backend.preprocessor.adapters:
            if not replace:
                raise SharkrunError(
                    f"the adapter {name!r} has already been loaded: set load_inplace to replace it",
                    param="lora_name",
                )
        elif any(name in (each.name, *each.adapters) for each in self._catalog.listings()):
            problem = f"{name!r} names a model, or another model's adapter: choose another name"
            raise SharkrunError(problem, param="lora_name")


def _get_text(fields: Fields, name: str) -> str:
    text = get_typed(fields, name, "")
    require(bool(text), name, text, "some text")
    return text
