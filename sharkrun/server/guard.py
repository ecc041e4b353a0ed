"""Keeps out other web origins, and callers without the key."""

import hmac
import ipaddress
import socket
from collections.abc import Callable, Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from sharkrun.server.errors import ApiError
from sharkrun.server.options import ServerOptions


class Guard:
    """ASGI middleware that checks each request's origin and host, and then its API key."""

    def __init__(
        self,
        app: ASGIApp,
        options: ServerOptions,
        keyless_paths: Collection[str],
        error_response: Callable[[str, ApiError], Response],
    ) -> None:
        """`error_response` writes a refusal in the shape that a path's clients expect."""
        self._error_response = error_response
        self._app = app
        self._options = options
        self._keyless_paths = keyless_paths
        self._own_hostnames = {"localhost", socket.gethostname().lower(), options.host.lower()}
        self._own_hostnames |= {_hostname(origin) for origin in options.allow_origin}
        self._is_loopback = options.is_loopback

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        error = self._check_origin(headers)
        if not error and scope["path"] not in self._keyless_paths:
            error = self._check_key(headers)
        respond = self._error_response(scope["path"], error) if error else self._app
        await respond(scope, receive, send)

    def _check_origin(self, headers: Headers) -> ApiError | None:
        origin = headers.get("origin")
        host = headers.get("host", "")
        allowed = self._options.allow_origin
        if origin in allowed or "*" in allowed:
            return None
        if origin is not None and origin.partition("://")[2] != host:
            return ApiError(403, f"pages from {origin[:200]} need --allow-origin", "origin_refused")
        # DNS rebinding: a page can point its own name at this address, and so pass for the same
        # origin. With a key there is no need to check, since the page cannot know it.
        name = _hostname(f"//{host}")
        may_be_page = self._options.api_key is None and (self._is_loopback or origin is not None)
        if may_be_page and host and name not in self._own_hostnames and not _is_address(name):
            problem = f"the name {host[:200]} is not this server's: give it with --allow-origin"
            return ApiError(403, problem, "host_refused")
        return None

    def _check_key(self, headers: Headers) -> ApiError | None:
        key = self._options.api_key
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        if key is None or any(
            hmac.compare_digest(each.strip().encode("latin-1"), key.encode()) for each in given
        ):
            return None
        problem = (
            "the API key is missing or wrong: "
            "send it as `Authorization: Bearer KEY` or `x-api-key: KEY`"
        )
        return ApiError(401, problem, "invalid_api_key", {"www-authenticate": "Bearer"})


def _hostname(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
