"""Errors in OpenAI's shape."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import Response

from sharkrun.errors import ModelError, PromptTooLong, SharkrunError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(SharkrunError):
    def __init__(
        self,
        status: int,
        message: str,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.headers = status, code, headers

    @staticmethod
    def of(error: SharkrunError, has_stopped: bool) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        status = 500 if isinstance(error, ModelError) else 503 if has_stopped else 400
        code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
        return ApiError(status, str(error), code)

    def to_json(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, kind)
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}

    def response(self) -> Response:
        return Response(json.dumps(self.to_json()), self.status, self.headers, "application/json")
