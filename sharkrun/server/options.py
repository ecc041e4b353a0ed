"""The server's settings. docs/server.md describes them, as flags."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from sharkrun.errors import SharkrunError, require, require_integer, require_number

KEY_VARIABLE = "SHARKRUN_API_KEY"
LOG_LEVELS = ("debug", "info", "warning", "error")


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    allow_origin: Sequence[str] = ()
    served_model_name: str | None = None
    memory_gb: float | None = None
    idle_timeout: float | None = None
    lora_dir: str | None = None
    log_level: str = "info"
    max_queue: int = 2048
    send_timeout: float = 60
    drain_timeout: float = 60

    def __post_init__(self) -> None:
        require(bool(self.host), "host", self.host, "a name or an address")
        require_integer("port", self.port, 0, 65535)
        require_integer("max_queue", self.max_queue, 1, 2**20)
        require_number("send_timeout", self.send_timeout, 0.1, 10**6)
        require_number("drain_timeout", self.drain_timeout, 0, 10**6)
        if self.memory_gb is not None:
            require_number("memory_gb", self.memory_gb, 0.001, 10**6)
        if self.idle_timeout is not None:
            require_number("idle_timeout", self.idle_timeout, 0, 10**6)
        is_level = self.log_level.lower() in LOG_LEVELS
        require(is_level, "log_level", self.log_level, f"one of {', '.join(LOG_LEVELS)}")
        if self.api_key is not None and not re.fullmatch(r"[!-~]+", self.api_key):
            raise SharkrunError("the API key must be printable ASCII, not empty and without spaces")
        name = self.served_model_name
        require(isinstance(name, str | None), "served_model_name", name, "text")
        given = self.allow_origin
        holds = isinstance(given, list | tuple) and all(isinstance(each, str) for each in given)
        require(holds, "allow_origin", given, "a list of origins")
        origins = tuple(origin.lower().removesuffix("/") for origin in self.allow_origin)
        for origin in origins:
            holds = bool(re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+", origin))
            require(holds, "an origin", origin, "* or like https://example.org:8443")
        object.__setattr__(self, "allow_origin", origins)

    @property
    def is_loopback(self) -> bool:
        return bool(re.fullmatch(r"localhost|::1|127\.[\d.]+", self.host.lower()))
