"""Reads a Responses request's `input`, and what it refers to in the store, as chat messages."""

import json
from typing import Any

from sharkrun.errors import SharkrunError, Unsupported, get_typed, require, require_known
from sharkrun.server.errors import ApiError
from sharkrun.server.handler import Fields, Json
from sharkrun.server.history import History, get_objects, get_parts, get_required
from sharkrun.server.responses.store import ResponseStore
from sharkrun.server.responses.tools import Tools, flat_name
from sharkrun.system.cancellation import checkpoint
from sharkrun.text.blame import blaming

MAX_RECALLED_BYTES = 16 << 20  # Of stored items, in one request.
_ROLES = ("user", "assistant", "system", "developer")
# The items of tools that are left out. They are left out too.
_OTHER_TOOL_ITEMS = ("_call", "_call_output", "mcp_list_tools", "_request", "_response")


def gather_items(store: ResponseStore, fields: Fields) -> list[Json]:
    """Returns the whole conversation: the previous response's items, and then the request's."""
    items: list[Json] = []
    num_bytes = 0

    def recall(text: str) -> Any:
        nonlocal num_bytes
        checkpoint()
        num_bytes += len(text)
        if num_bytes > MAX_RECALLED_BYTES:
            problem = f"the stored items are over the limit of {MAX_RECALLED_BYTES} bytes"
            raise SharkrunError(f"{problem}: start a new conversation", param="input")
        return json.loads(text)

    if previous_id := get_typed(fields, "previous_response_id", ""):
        if not (previous := store.get(previous_id)):
            problem = f"there is no stored response {previous_id!r:.80}: send the whole input"
            code = "previous_response_not_found"
            raise ApiError(400, problem, code, param="previous_response_id")
        items += recall(previous.input)
        items += map(recall, previous.output)
    if isinstance(fields.get("input"), str):
        return [*items, {"role": "user", "content": fields["input"]}]
    for item in get_objects(fields, "input"):
        if _kind(item) != "item_reference":
            items.append(item)
        elif stored := store.get_item(str(item.get("id"))):
            items.append(recall(stored))
        else:
            problem = f"there is no stored item {item.get('id')!r:.80}: send the item itself"
            raise ApiError(404, problem, param="input")
    return items


def read_messages(instructions: str, items: list[Json], tools: Tools) -> list[Json]:
    """Returns the chat's messages. Tools that items bring are added to `tools`."""
    history = History()
    if instructions:
        history.add_text("system", [{"text": instructions}])
    with blaming("input"):
        for item in items:
            checkpoint()
            _read_item(item, history, tools)
    messages = history.to_messages()
    require(bool(messages), "input", items, "text, or a list with one or more messages")
    return messages


def _kind(item: Json) -> str:
    """A message and a reference may both leave out their type."""
    is_reference = "id" in item and "role" not in item
    return str(item.get("type") or ("item_reference" if is_reference else "message"))


def _read_item(item: Json, history: History, tools: Tools) -> None:
    match kind := _kind(item):
        case "message":
            role = get_required(item, "role")
            require_known("role", [role], _ROLES)
            history.add_text(role, get_parts(item, "content"))
        case "reasoning":
            parts = get_objects(item, "content") or get_objects(item, "summary")
            history.add_reasoning("\n".join(get_required(part, "text") for part in parts))
        case "function_call":
            arguments = get_typed(item, "arguments", "")
            history.add_call(get_required(item, "call_id"), flat_name(item), arguments)
        case "custom_tool_call":
            arguments = json.dumps({"input": get_typed(item, "input", "")})
            history.add_call(get_required(item, "call_id"), flat_name(item), arguments)
        case "function_call_output" | "custom_tool_call_output":
            history.add_result(get_typed(item, "call_id", ""), get_parts(item, "output"))
        case "additional_tools" | "tool_search_output":
            tools.add(get_objects(item, "tools"))
        case _ if not kind.endswith(_OTHER_TOOL_ITEMS):
            raise Unsupported(f"input items of type {kind!r:.80} are not supported")
