"""Reads a Messages request's `system` and `messages` as the chat route's messages."""

import json
import re

from sharkrun.errors import Unsupported, get_typed, require, require_known
from sharkrun.server.handler import Fields, Json
from sharkrun.server.history import History, get_objects, get_parts, get_required
from sharkrun.system.cancellation import checkpoint

# Claude Code starts its system prompt with this line. It changes between requests, so with it
# nothing of the prompt would ever come from the cache.
_BILLING_HEADER = re.compile(r"^x-anthropic-billing-header:.*\n*", re.MULTILINE)
# The blocks of hosted tools, and reasoning that only Anthropic can read.
_LEFT_OUT = ("_tool_use", "_tool_result", "redacted_thinking")


def read_messages(fields: Fields) -> list[Json]:
    messages = get_objects(fields, "messages")
    require(bool(messages), "messages", messages, "a list of one or more objects")
    history = History()
    _add_system(history, get_parts(fields, "system"))
    for message in messages:
        role = get_required(message, "role")
        require_known("role", [role], ("user", "assistant", "system"))
        require("content" in message, "content", None, "text or a list of blocks")
        blocks = get_parts(message, "content")
        if role == "system":
            _add_system(history, blocks)
        else:
            _add_turn(history, role, blocks)
    return history.to_messages()


def _add_system(history: History, blocks: list[Json]) -> None:
    texts = (_BILLING_HEADER.sub("", _text_of(block)) for block in blocks)
    if parts := [{"text": text} for text in texts if text]:
        history.add_text("system", parts)


def _add_turn(history: History, role: str, blocks: list[Json]) -> None:
    """A user's tool results come before its text, since they have to follow their calls."""
    parts = []
    for block in blocks:
        checkpoint()
        match role, get_required(block, "type"):
            case "assistant", "thinking":
                history.add_reasoning(get_typed(block, "thinking", ""))
            case "assistant", "tool_use":
                arguments = json.dumps(get_typed(block, "input", Json()))
                history.add_call(get_required(block, "id"), get_required(block, "name"), arguments)
            case "user", "tool_result":
                history.add_result(get_required(block, "tool_use_id"), _result_parts(block))
            case _, kind if not kind.endswith(_LEFT_OUT):
                parts.append(_part_of(block))
    if parts or not blocks:
        history.add_text(role, parts)


def _result_parts(block: Json) -> list[Json]:
    parts = [_part_of(each) for each in get_parts(block, "content")]
    if get_typed(block, "is_error", False):
        text = parts.pop(0)["text"] if parts and "text" in parts[0] else ""
        parts.insert(0, {"text": f"Error: {text}"})
    return parts


def _part_of(block: Json) -> Json:
    """Translates a block into a part of a chat's message: a picture, or else text."""
    if block.get("type") != "image":
        return {"text": _text_of(block)}
    source = get_typed(block, "source", Json())
    if source.get("type") == "base64":  # The data says what format it has.
        url = f"data:;base64,{get_required(source, 'data')}"
    else:
        url = get_typed(source, "url", "")
    return {"type": "image_url", "image_url": {"url": url}}


def _join(blocks: list[Json]) -> str:
    return "\n".join(map(_text_of, blocks))


def _text_of(block: Json) -> str:
    match kind := get_required(block, "type"):
        case "text":
            return get_required(block, "text")
        case "tool_reference":
            return get_required(block, "tool_name")
        case "search_result":
            heading = [get_required(block, "title"), get_required(block, "source")]
            return "\n".join([*heading, _join(get_parts(block, "content"))])
        case "document":
            return _document_text(block)
    raise Unsupported(f"content blocks of type {kind!r:.80} are not supported here")


def _document_text(block: Json) -> str:
    source = get_typed(block, "source", Json())
    if source.get("type") not in ("text", "content"):
        raise Unsupported("documents other than plain text are not supported")
    text = _join(get_parts(source, "data" if source["type"] == "text" else "content"))
    lines = [get_typed(block, "title", ""), get_typed(block, "context", ""), text]
    return "\n".join(filter(None, lines))
