"""Keeps recent responses in memory, so that a request can continue one or refer to its items."""

import re
import secrets
import threading
from collections import OrderedDict
from typing import NamedTuple

MAX_RESPONSES = 10_000
MAX_BYTES = 256 << 20
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})_([0-9]{1,9})")


def new_response_id() -> str:
    return f"resp_{secrets.token_hex(16)}"


def item_id(prefix: str, response_id: str, index: int) -> str:
    """An output item's id says where it is stored."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


class StoredResponse(NamedTuple):
    """All of it is JSON in ASCII, which takes a known amount of memory."""

    response: str
    input: str  # A list of items, which starts with those of any earlier responses.
    output: list[str]  # Each an item.

    @property
    def num_bytes(self) -> int:
        return len(self.response) + len(self.input) + sum(map(len, self.output))


class ResponseStore:
    """Drops the least recently used responses past either limit. Any thread may call it."""

    def __init__(self, max_responses: int = MAX_RESPONSES, max_bytes: int = MAX_BYTES) -> None:
        self._max_responses = max_responses
        self._max_bytes = max_bytes
        self._responses = OrderedDict[str, StoredResponse]()
        self._num_bytes = 0
        self._lock = threading.RLock()

    def add(self, response_id: str, stored: StoredResponse) -> None:
        with self._lock:
            self._responses[response_id] = stored
            self._num_bytes += stored.num_bytes
            while len(self._responses) > self._max_responses or self._num_bytes > self._max_bytes:
                self.delete(next(iter(self._responses)))

    def get(self, response_id: str) -> StoredResponse | None:
        with self._lock:
            if response_id in self._responses:
                self._responses.move_to_end(response_id)
            return self._responses.get(response_id)

    def get_item(self, item_id: str) -> str | None:
        match = _ITEM_ID.fullmatch(item_id)
        if not match or not (stored := self.get(f"resp_{match[1]}")):
            return None
        index = int(match[2])
        return stored.output[index] if index < len(stored.output) else None

    def delete(self, response_id: str) -> None:
        with self._lock:
            if stored := self._responses.pop(response_id, None):
                self._num_bytes -= stored.num_bytes
