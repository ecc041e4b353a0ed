"""Reads the pictures that `--image` and `/image` name."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sharkrun.errors import SharkrunError


def read_picture(name: str) -> bytes:
    """Reads a file and checks its header, so that a bad one is refused at once and by name."""
    from sharkrun.images.decoding import open_picture, read_bytes  # Only here: it loads Pillow.

    if "://" in name:
        raise SharkrunError(f"{name} is an address: download the picture, and name its file")
    try:
        data = read_bytes(Path(name).expanduser())
        open_picture(data)
    except (SharkrunError, RuntimeError) as error:  # The second is for an unknown ~user.
        raise SharkrunError(f"cannot use the picture {name}: {error}") from error
    return data


def user_message(text: str, pictures: Sequence[bytes]) -> dict[str, Any]:
    """Returns a user's message, in which any pictures come before the text."""
    if not pictures:
        return {"role": "user", "content": text}
    parts = [{"type": "image", "image": picture} for picture in pictures]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}
