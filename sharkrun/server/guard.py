"""Keeps out other web origins, and callers without the key."""

import hmac
import ipaddress
import socket
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from sharkrun.server.errors import ApiError
from sharkrun.server.options import ServerOptions


class Guard:
    def __init__(self, app: ASGIApp, options: ServerOptions, open_paths: Collection[str]) -> None:
        self._app, self._options, self._open_paths = app, options, open_paths
        self._names = {"localhost", socket.gethostname().lower(), options.host.lower()}
        self._names |= {_name(origin) for origin in options.allow_origin}
        self._is_loopback = options.is_loopback

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, is_open = Headers(scope=scope), scope["path"] in self._open_paths
        error = self._check_origin(headers) or (None if is_open else self._check_key(headers))
        await (error.response() if error else self._app)(scope, receive, send)

    def _check_origin(self, headers: Headers) -> ApiError | None:
        origin, host, allowed = (
            headers.get("origin"),
            headers.get("host", ""),
            self._options.allow_origin,
        )
        if origin in allowed or "*" in allowed:
            return None
        if origin is not None and origin.partition("://")[2] != host:
            return ApiError(403, f"pages from {origin[:200]} need --allow-origin", "origin_refused")
        # A page can point its own name at this address, and so pass for the same origin.
        # It cannot know the key.
        name = _name(f"//{host}")
        may_be_page = self._options.api_key is None and (self._is_loopback or origin is not None)
        if may_be_page and host and name not in self._names and not _is_address(name):
            problem = f"the name {host[:200]} is not this server's: give it with --allow-origin"
            return ApiError(403, problem, "host_refused")
        return None

    def _check_key(self, headers: Headers) -> ApiError | None:
        key, (scheme, _, token) = (
            self._options.api_key,
            headers.get("authorization", "").partition(" "),
        )
        given = token.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        if key is None or hmac.compare_digest(given, key.encode()):
            return None
        problem = "the API key is missing or wrong: send it as `Authorization: Bearer KEY`"
        return ApiError(401, problem, "invalid_api_key", {"www-authenticate": "Bearer"})


def _name(url: str) -> str:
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
