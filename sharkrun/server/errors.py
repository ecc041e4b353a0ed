"""HTTP errors. They have OpenAI's shape, unless a route gives its own."""

import json
import logging
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from fastapi import Response

from sharkrun.errors import ModelError, PromptTooLong, SharkrunError, Unsupported

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_log = logging.getLogger("sharkrun")


class ApiError(SharkrunError):
    """An error with its HTTP status, and a `code` by which clients recognise it."""

    def __init__(
        self,
        status: int,
        message: str,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
        param: str | None = None,
    ) -> None:
        super().__init__(message, param=param)
        self.status = status
        self.code = code
        self.headers = headers

    @staticmethod
    def of(error: Exception, has_stopped: bool) -> "ApiError":
        """Chooses the status for any error, and logs one that is not expected.

        `has_stopped` says whether the backend has.
        """
        if isinstance(error, ApiError):
            return error
        if not isinstance(error, SharkrunError):
            return _unexpected(error)
        if isinstance(error, Unsupported):
            return ApiError(400, str(error), "unsupported_parameter", param=error.param)
        if isinstance(error, ModelError):
            return ApiError(500, str(error))
        code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
        return ApiError(503 if has_stopped else 400, str(error), code, param=error.param)

    def to_json(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, kind)
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}

    def response(self, to_json: Callable[["ApiError"], dict[str, Any]] = to_json) -> Response:
        return Response(json.dumps(to_json(self)), self.status, self.headers, "application/json")


def no_such_model(name: object) -> ApiError:
    problem = f"there is no model {name!r:.80}: see /v1/models"
    return ApiError(404, problem, "model_not_found", param="model")


def _unexpected(error: Exception) -> ApiError:
    """Its message might quote the prompt, so the log and the answer have only its type."""
    kind = type(error).__name__
    _log.error("%s in\n%s", kind, "".join(traceback.format_tb(error.__traceback__)))
    if isinstance(error, MemoryError):
        return ApiError(503, "the server ran out of memory for this request")
    return ApiError(500, f"the server failed with {kind}: see its log")
