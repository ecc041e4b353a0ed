"""Reads a request's JSON body, within limits."""

import asyncio
import codecs
import json
from collections.abc import Callable
from typing import Any

from fastapi import Request

from sharkrun.errors import SharkrunError
from sharkrun.server.errors import ApiError

MAX_BYTES = 8 << 20
MAX_DEPTH = 64
SMALL_BYTES = 32 << 10
_SECONDS = 60


async def read(request: Request, charge: Callable[[int], None]) -> bytes:
    """`charge` hears the size of each part, and may refuse it."""
    too_large = ApiError(413, f"the body is over the limit of {MAX_BYTES} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_BYTES:
        raise too_large
    if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
        raise ApiError(415, f"the body must not be compressed, but is in {encoding[:20]}")
    body = bytearray()
    try:
        async with asyncio.timeout(_SECONDS):
            async for part in request.stream():
                charge(len(part))
                body += part
                if len(body) > MAX_BYTES:
                    raise too_large
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {_SECONDS} s") from None
    return bytes(body)


def parse(body: bytes) -> dict[str, Any]:
    """Its fields, without the null ones."""
    too_deep = SharkrunError(f"the body is nested more than {MAX_DEPTH} deep")
    try:
        # Calls back into Python give other threads their turns while a large body is parsed.
        data = json.loads(
            body.removeprefix(codecs.BOM_UTF8),
            parse_int=lambda text: int(text),
            object_hook=lambda made: made,
        )
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise SharkrunError(f"the body is not valid JSON: {error}") from error
    if not isinstance(data, dict):
        raise SharkrunError("the body must be a JSON object")
    level: list[Any] = [data]
    for _ in range(MAX_DEPTH):
        inside = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in inside for item in items if isinstance(item, dict | list)]
        if not level:
            return {name: value for name, value in data.items() if value is not None}
    raise too_deep
