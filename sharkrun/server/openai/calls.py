"""Writes a reply's tool calls in the form that the request's kind of tool expects."""

import json
from collections.abc import Callable, Collection
from functools import partial
from typing import Protocol

from sharkrun.server.handler import Fields, Json
from sharkrun.server.openai.chunks import merge
from sharkrun.text.reply_reader import ReplyDelta, ToolCallDelta


class CallWriter(Protocol):
    """Writes the calls of one choice."""

    finish_reason: str  # Of a reply that ends with its calls.

    def write(self, reply: ReplyDelta) -> Json:
        """Returns the fields that the calls add to a chunk's `delta`."""


def choose_writer(fields: Fields) -> Callable[[], CallWriter]:
    """Returns what makes a writer for each choice. The request's tools have been checked."""
    if fields.get("functions"):
        return _FunctionCallWriter
    tools = fields.get("tools", ())
    return partial(_ToolCallWriter, {t["custom"]["name"] for t in tools if "function" not in t})


def join_calls(parts: list[Json]) -> list[Json]:
    """Joins the entries of a stream's `tool_calls` into those of a whole message."""
    calls: dict[int, Json] = {}
    for part in parts:
        merge(calls.setdefault(part.pop("index"), {}), part)
    return [calls[index] for index in sorted(calls)]


class _ToolCallWriter:
    """Streams a function's call as it comes. A custom tool's is sent whole, as the reply ends."""

    finish_reason = "tool_calls"

    def __init__(self, custom_names: Collection[str]) -> None:
        self._custom_names = custom_names
        self._custom_calls: dict[int, list[ToolCallDelta]] = {}  # By index.

    def write(self, reply: ReplyDelta) -> Json:
        entries = []
        for call in reply.tool_calls:
            if call.name in self._custom_names or call.index in self._custom_calls:
                self._custom_calls.setdefault(call.index, []).append(call)
            else:
                identity = {"id": call.id, "type": "function"} if call.id else {}
                entries.append({"index": call.index, **identity, "function": _function(call)})
        if reply.finish_reason:
            entries += map(_custom_call, self._custom_calls.values())
        return {"tool_calls": entries} if entries else {}


class _FunctionCallWriter:
    """Writes the one `function_call` that answers a request with `functions`."""

    finish_reason = "function_call"

    def write(self, reply: ReplyDelta) -> Json:
        return {"function_call": _function(reply.tool_calls[0])} if reply.tool_calls else {}


def _function(call: ToolCallDelta) -> Json:
    return ({"name": call.name} if call.name else {}) | {"arguments": call.arguments}


def custom_input(arguments: str) -> str:
    """The model wrote the input as a function's one argument. Anything else is passed on as is."""
    try:
        text = json.loads(arguments).get("input")
    except (ValueError, RecursionError):
        text = None
    return text if isinstance(text, str) else arguments


def _custom_call(parts: list[ToolCallDelta]) -> Json:
    first = parts[0]
    custom = {"name": first.name, "input": custom_input("".join(part.arguments for part in parts))}
    return {"index": first.index, "id": first.id, "type": "custom", "custom": custom}
