"""The log's line for each POST. It has counts, times and our own names, but no client's text."""

import logging
import secrets
import time

from sharkrun.server.handler import ParsedRequest
from sharkrun.server.models.catalog import Target

_NOTABLE_WAIT_SECONDS = 0.005
_log = logging.getLogger("sharkrun")


class RequestRecord:
    """Follows one request from its arrival, and then writes its line."""

    def __init__(self, path: str) -> None:
        self.id = f"req_{secrets.token_hex(12)}"
        self.target: Target | None = None
        self.load_seconds = 0.0  # Spent waiting for its model.
        self._path = path
        self._arrival = time.monotonic()
        self._first_output: float | None = None
        self._request: ParsedRequest | None = None

    @property
    def headers(self) -> list[tuple[bytes, bytes]]:
        """The id, where OpenAI's clients look for it and where Anthropic's do."""
        return [(name, self.id.encode()) for name in (b"x-request-id", b"request-id")]

    def follow(self, request: ParsedRequest) -> None:
        """Call it before the request's jobs start."""
        self._request = request
        for job in request.jobs:
            job.stream.add_listener(self._on_output)

    def write(self, outcome: str, is_fault: bool = False) -> None:
        """A fault of the server's is a warning, and so is logged at more levels."""
        parts = [f"POST {self._path}: {outcome} in {time.monotonic() - self._arrival:.2f} s"]
        if self._request:
            usage = self._request.usage()
            self._request = None  # Its streams refer to this record.
            parts.append(f"{usage.prompt_tokens} + {usage.completion_tokens} tokens")
            parts.append(f"{usage.cached_tokens} cached")
            if usage.completion_tokens and self._first_output:
                parts.append(f"first token in {self._first_output - self._arrival:.3f} s")
        if self.load_seconds >= _NOTABLE_WAIT_SECONDS:
            parts.append(f"waited {self.load_seconds:.2f} s for the model")
        if self.target:
            parts.append(f"model {self.target.adapter or self.target.model}")
        parts.append(f"id {self.id}")
        _log.log(logging.WARNING if is_fault else logging.INFO, "%s", ", ".join(parts))

    def _on_output(self) -> None:
        self._first_output = self._first_output or time.monotonic()
