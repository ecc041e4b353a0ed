"""Reads JSON bodies, within limits, and writes them."""

import asyncio
import json
from collections.abc import Callable
from typing import Any

from fastapi import Request

from sharkrun.errors import SharkrunError
from sharkrun.server.errors import ApiError
from sharkrun.system.cancellation import checkpoint

MAX_BYTES = 8 << 20
MAX_DEPTH = 64
MAX_OBJECTS = 1 << 20  # Strings, lists and objects, which take far more memory than their text.
_CHARACTERS_A_SCAN = 64 << 10
_TIMEOUT_SECONDS = 60
_ENCODER = json.JSONEncoder(separators=(",", ":"))


async def read(request: Request, reserve: Callable[[int], None]) -> bytes:
    """Receives a body. `reserve` is called with the size of each part, and may raise."""
    _check_size(int(request.headers.get("content-length", 0)))
    if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
        raise ApiError(415, f"the body must not be compressed, but is in {encoding[:20]}")
    body = bytearray()
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            async for part in request.stream():
                reserve(len(part))
                body += part
                _check_size(len(body))
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {_TIMEOUT_SECONDS} s") from None
    return bytes(body)


def parse(body: bytes) -> dict[str, Any]:
    """Returns the fields of a JSON object, without the null ones."""
    too_deep = f"the body is nested more than {MAX_DEPTH} deep"
    try:
        text = body.decode(json.detect_encoding(body), "surrogatepass")
        if len(text) > MAX_OBJECTS and _count_objects(text) > MAX_OBJECTS:
            problem = f"the body is over the limit of {MAX_OBJECTS} strings, lists and objects"
            raise SharkrunError(problem)
        # The hooks change nothing, but calling them lets other threads take the GIL.
        data = json.loads(
            text,
            parse_int=lambda digits: int(digits),
            parse_float=lambda digits: float(digits),
            object_hook=lambda value: value,
        )
    except RecursionError:
        raise SharkrunError(too_deep) from None
    except ValueError as error:
        raise SharkrunError(f"the body is not valid JSON: {error}") from error
    if not isinstance(data, dict):
        raise SharkrunError("the body must be a JSON object")
    level: list[Any] = [data]  # All the containers at one depth.
    for _ in range(MAX_DEPTH):
        checkpoint()
        inside = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in inside for item in items if isinstance(item, dict | list)]
        if not level:
            return {name: value for name, value in data.items() if value is not None}
    raise SharkrunError(too_deep)


def encode(value: object) -> str:
    return _ENCODER.encode(value)


def encode_large(value: object) -> str:
    """Encodes piece by piece, which is slower but lets other threads take the GIL."""
    return "".join(_ENCODER.iterencode(value))


def _check_size(num_bytes: int) -> None:
    if num_bytes > MAX_BYTES:
        raise ApiError(413, f"the body is over the limit of {MAX_BYTES} bytes")


def _count_objects(text: str) -> int:
    """Counts the strings, lists and objects in JSON, without building them."""
    num_quotes = 0
    num_containers = 0
    carried = ""  # A backslash that escapes the first character of the next part.
    for start in range(0, len(text), _CHARACTERS_A_SCAN):
        checkpoint()
        part = carried + text[start : start + _CHARACTERS_A_SCAN]
        part = part.replace("\\\\", "").replace('\\"', "")
        carried = "\\" if part.endswith("\\") else ""
        between_quotes = part.split('"')
        outside_strings = "".join(between_quotes[num_quotes % 2 :: 2])
        num_containers += outside_strings.count("[") + outside_strings.count("{")
        num_quotes += len(between_quotes) - 1
    return num_containers + num_quotes // 2
