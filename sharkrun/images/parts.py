"""Finds the pictures in a chat's messages."""

from collections.abc import Mapping, Sequence
from typing import Any

# Each type of part that holds a picture, and the fields that the picture may be in.
_FIELDS = {"image_url": ("image_url",), "input_image": ("image_url",), "image": ("image", "url")}


def is_picture(part: Any) -> bool:
    return isinstance(part, dict) and str(part.get("type")) in _FIELDS


def pictures_in(messages: Sequence[Mapping[str, Any]]) -> list[Any]:
    """Returns each picture as it was given, in order: empty text for a part that lacks one."""
    contents = (message.get("content") for message in messages)
    parts = (part for each in contents if isinstance(each, list | tuple) for part in each)
    return [_source_of(part) for part in parts if is_picture(part)]


def _source_of(part: dict[str, Any]) -> Any:
    fields = (part.get(name) for name in _FIELDS[part["type"]])
    given = next((each for each in fields if each is not None), "")
    return given.get("url", "") if isinstance(given, dict) else given
