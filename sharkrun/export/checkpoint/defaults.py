"""How a model's authors meant it to be prompted and sampled."""

from collections.abc import Mapping
from typing import Any

from sharkrun.errors import SharkrunError, require
from sharkrun.requests import Sampling
from sharkrun.text.chat import with_tool_use


def one_template(named: Mapping[Any, Any]) -> str | None:
    """Of a model's named templates, transformers only ever picks these two by itself."""
    default, tool_use = named.get("default"), named.get("tool_use")
    for template in (default, tool_use):
        require(isinstance(template, str | None), "chat_template", template, "text")
    return with_tool_use(default, tool_use) if default and tool_use else default or None


def checked_sampling(source: str, defaults: dict[str, Any]) -> dict[str, Any]:
    try:
        Sampling(**defaults)
    except SharkrunError as error:
        raise SharkrunError(f"{source}: {error}") from error
    return defaults
