"""Translates a Responses request's tools and `tool_choice` into the chat route's."""

from typing import Any, NamedTuple

from sharkrun.errors import SharkrunError, Unsupported, get_typed
from sharkrun.server.handler import Fields, Json
from sharkrun.server.history import get_objects, get_required
from sharkrun.system.cancellation import checkpoint
from sharkrun.text.conversation import MAX_TOOLS

_KINDS = ("function", "custom")  # The rest are hosted, or have a syntax of OpenAI's models.


class ToolName(NamedTuple):
    """How the client knows a tool."""

    name: str
    namespace: str
    is_custom: bool


def flat_name(fields: Fields) -> str:
    """Returns the name by which the model knows a tool. Templates have no namespaces."""
    name = get_required(fields, "name")
    namespace = get_typed(fields, "namespace", "")
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class Tools:
    """The function and custom tools that a request offers."""

    def __init__(self) -> None:
        self.names: dict[str, ToolName] = {}  # By flat name.
        self._chat_tools: dict[str, Json] = {}

    def add(self, entries: list[Json]) -> None:
        for entry in entries:
            if get_required(entry, "type") == "namespace":
                self._add_namespace(entry)
            else:
                self._add_tool(entry)

    def to_chat_tools(self) -> list[Json]:
        return list(self._chat_tools.values())

    def to_chat_choice(self, choice: Any) -> Any:
        if not isinstance(choice, dict):
            return choice
        kind = get_required(choice, "type")
        if kind in _KINDS:
            return self._reference(choice)
        if kind != "allowed_tools":
            raise Unsupported(f"tool_choice of type {kind!r:.80} is not supported")
        allowed = []
        for entry in get_objects(choice, "tools"):
            checkpoint()
            if entry.get("type") in _KINDS:
                allowed.append(self._reference(entry))
            elif entry.get("type") == "namespace":
                namespace = get_required(entry, "name")
                inside = (flat for flat, tool in self.names.items() if tool.namespace == namespace)
                allowed += [{"function": {"name": flat}} for flat in inside]
        return {"allowed_tools": {"mode": choice.get("mode", "auto"), "tools": allowed}}

    def _reference(self, entry: Json) -> Json:
        """A reference may leave out the namespace, if only one tool has the name."""
        name = flat_name(entry)
        if name not in self.names:
            matches = [flat for flat, tool in self.names.items() if tool.name == name]
            name = matches[0] if len(matches) == 1 else name
        return {"function": {"name": name}}

    def _add_namespace(self, entry: Json) -> None:
        """The namespace's description goes with its first tool, so that it is shown once."""
        namespace = get_required(entry, "name")
        shared = get_typed(entry, "description", "")
        for tool in get_objects(entry, "tools"):
            description = f"{shared}\n\n{get_typed(tool, 'description', '')}".strip()
            self._add_tool(tool | {"namespace": namespace, "description": description or None})
            shared = ""

    def _add_tool(self, entry: Json) -> None:
        kind = get_required(entry, "type")
        if kind not in _KINDS:
            return
        flat = flat_name(entry)
        name = ToolName(entry["name"], get_typed(entry, "namespace", ""), kind == "custom")
        if self.names.setdefault(flat, name) != name:
            raise SharkrunError(f"two tools would both be called {flat!r:.200}: rename one")
        if len(self.names) > MAX_TOOLS:
            raise SharkrunError(f"the tools are over the limit of {MAX_TOOLS}")
        tool: Json = {"name": flat, "description": entry.get("description")}
        if name.is_custom:
            tool["format"] = {"grammar": get_typed(entry, "format", Json())}
        else:
            tool["parameters"] = entry.get("parameters")
            tool["strict"] = get_typed(entry, "strict", False) or None
        self._chat_tools[flat] = {"type": kind, kind: tool}
