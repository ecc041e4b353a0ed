"""Checks a picture against the limits, and decodes it to RGB as a viewer would show it.

A picture is a data URL, the bytes of a file, a `pathlib.Path` or a Pillow image. Text is never
taken for a path or fetched as an address, so nothing that arrives as JSON can reach either.
"""

import base64
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from sharkrun.errors import SharkrunError, Unsupported, require
from sharkrun.system.files import open_binary

MAX_BYTES = 32 << 20
MAX_PIXELS = 1 << 26
MAX_SIDE = 1 << 15
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_TOO_MANY_PIXELS = f"over the limit of {MAX_PIXELS} pixels, or of {MAX_SIDE} on a side: shrink it"


def open_picture(source: Any) -> Image.Image:
    """Reads a picture's header, and decodes none of its pixels."""
    if isinstance(source, Image.Image):
        picture = source
    else:
        data = read_bytes(source)
        with _explained():
            picture = Image.open(io.BytesIO(data), formats=FORMATS)
    width, height = picture.size
    require(width * height > 0, "its size", picture.size, "at least one pixel")
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise SharkrunError(f"at {width} by {height}, it is {_TOO_MANY_PIXELS}")
    return picture


def to_rgb(picture: Image.Image) -> Image.Image:
    """Decodes the first frame, turns it upright, and puts white behind what is transparent."""
    with _explained():
        picture = ImageOps.exif_transpose(picture)
        if picture.mode.startswith("I"):  # 16-bit grey, which Pillow would clip.
            picture = Image.fromarray((np.asarray(picture).clip(0, 0xFFFF) >> 8).astype(np.uint8))
        if picture.has_transparency_data:
            white = Image.new("RGBA", picture.size, "white")
            picture = Image.alpha_composite(white, picture.convert("RGBA"))
        return picture.convert("RGB")


def read_bytes(source: Any) -> bytes:
    """Returns the contents of a picture's file."""
    if isinstance(source, str):
        data = _from_data_url(source)
    elif isinstance(source, os.PathLike):
        with open_binary(Path(source)) as stream:
            data = stream.read(MAX_BYTES + 1)
    else:
        wanted = "a data URL or, in Python, bytes, a Path or a Pillow image"
        require(isinstance(source, bytes | bytearray), "it", source, wanted)
        data = source
    if len(data) > MAX_BYTES:
        raise _too_many_bytes()
    return bytes(data)


def _too_many_bytes() -> SharkrunError:
    return SharkrunError(f"it is over the limit of {MAX_BYTES} bytes: shrink it")


def _from_data_url(url: str) -> bytes:
    if not (header := _DATA_URL.match(url)):
        raise Unsupported(
            "only a data URL is taken (data:image/png;base64,...). sharkrun fetches no address, "
            "and opens no path that a request names"
        )
    if len(url) > 2 * MAX_BYTES:
        raise _too_many_bytes()
    encoded = "".join(url[header.end() :].split())  # Some encoders break lines.
    try:
        return base64.b64decode(encoded + "=" * (-len(encoded) % 4), b"-_", validate=True)
    except ValueError as error:
        raise SharkrunError(f"its data URL is not valid base64 ({error})") from error


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError as error:
        raise SharkrunError(f"it is in none of the formats {', '.join(FORMATS)}") from error
    except Image.DecompressionBombError as error:
        raise SharkrunError(f"it is {_TOO_MANY_PIXELS}") from error
    except Exception as error:  # Pillow's decoders fail in many ways.
        raise SharkrunError(f"it is damaged ({error})") from error
