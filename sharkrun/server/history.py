"""Builds the chat route's messages from a history that comes as separate items or blocks."""

from typing import Any

from sharkrun.errors import get_typed, require
from sharkrun.server.handler import Fields, Json


def get_objects(fields: Fields, name: str) -> list[Json]:
    """Returns a field that has to be a list of objects."""
    given = get_typed(fields, name, list[Any]())
    require(all(isinstance(each, dict) for each in given), name, given, "a list of objects")
    return given


def get_parts(fields: Fields, name: str) -> list[Json]:
    """Returns a field that is a list of parts, or is text and so stands for one part."""
    if isinstance(fields.get(name), str):
        return [{"type": "text", "text": fields[name]}]
    return get_objects(fields, name)


def get_required(fields: Fields, name: str) -> str:
    """Returns a field that has to be text."""
    require(isinstance(fields.get(name), str), name, fields.get(name), "text")
    return fields[name]


class History:
    """A conversation. Consecutive reasoning, text and calls of the assistant make one message."""

    def __init__(self) -> None:
        self._messages: list[Json] = []
        self._tool_names: dict[str, str] = {}  # By call id. Some templates name a result's tool.

    def add_text(self, role: str, parts: list[Json]) -> None:
        if role == "assistant":
            self._assistant()["content"] += parts
        else:
            self._messages.append({"role": role, "content": list(parts)})

    def add_reasoning(self, text: str) -> None:
        if text:
            self._assistant().setdefault("reasoning_content", []).append(text)

    def add_call(self, call_id: str, name: str, arguments: str) -> None:
        function = {"name": name, "arguments": arguments}
        call = {"id": call_id, "type": "function", "function": function}
        self._assistant().setdefault("tool_calls", []).append(call)
        self._tool_names[call_id] = name

    def add_result(self, call_id: str, parts: list[Json]) -> None:
        name = self._tool_names.get(call_id)
        self._messages.append(
            {"role": "tool", "tool_call_id": call_id, "name": name, "content": parts}
        )

    def to_messages(self) -> list[Json]:
        return [
            each | {"reasoning_content": "\n".join(each["reasoning_content"])}
            if "reasoning_content" in each
            else each
            for each in self._messages
        ]

    def _assistant(self) -> Json:
        if not self._messages or self._messages[-1]["role"] != "assistant":
            self._messages.append({"role": "assistant", "content": []})
        return self._messages[-1]
