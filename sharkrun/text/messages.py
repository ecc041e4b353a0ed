"""Converts OpenAI's messages into the plain ones that chat templates read."""

import itertools
import json
import secrets
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from sharkrun.errors import SharkrunError, Unsupported, require
from sharkrun.images.parts import is_picture

Message = dict[str, Any]  # A plain one: its role and its content are text.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # Clients and templates differ.
_ROLES = {"developer": "system", "function": "tool"}
# Marks a picture's place in a plain message's content, through all the rewriting of messages.
_PICTURE = f"<picture {secrets.token_hex(16)}>"
_MEDIA = {
    "image": "images of this type",
    "audio": "audio parts",
    "video": "videos",
    "file": "files",
}


def plain_message(message: Mapping[str, Any]) -> Message:
    """Converts one message. Templates want its content as text, and arguments as objects."""
    plain = {name: value for name, value in message.items() if value is not None}
    role: Any = plain.get("role")
    require(isinstance(role, str), "a message's role", role, "text")
    plain["role"] = _ROLES.get(role, role)
    calls = plain.pop("tool_calls", None)
    if not calls and "function_call" in plain:  # The form that came before tools.
        calls = [{"type": "function", "function": plain.pop("function_call")}]
    if calls:
        require(isinstance(calls, list | tuple), "tool_calls", calls, "a list")
        plain["tool_calls"] = [_plain_call(call) for call in calls]
    if reasoning := [plain[name] for name in REASONING_KEYS if name in plain]:
        plain = {
            "thinking": reasoning[0],
            "reasoning": reasoning[0],
            **plain,
            "reasoning_content": reasoning[0],
        }
    content = plain.get("content")
    if content is None and plain["role"] in ("assistant", "tool"):
        content = plain.get("refusal", "")
    if isinstance(content, list | tuple):
        content = "".join(
            _PICTURE * len(list(run)) if are_pictures else "\n".join(map(_text_of, run))
            for are_pictures, run in itertools.groupby(content, is_picture)
        )
    require(isinstance(content, str), "a message's content", content, "text or text parts")
    plain["content"] = content
    return plain


def has_picture(message: Message) -> bool:
    return isinstance(content := message.get("content"), str) and _PICTURE in content


def with_parts(message: Message) -> Message:
    """Gives a plain message's content as parts, in the form that transformers gives a template."""
    if not isinstance(content := message.get("content"), str):  # It is a probe of the template.
        return message
    parts = []
    for text in content.split(_PICTURE):
        parts += [{"type": "image"}] + ([{"type": "text", "text": text}] if text else [])
    return message | {"content": parts[1:] or [{"type": "text", "text": ""}]}


def _text_of(part: Any) -> str:
    fields = part if isinstance(part, dict) else {}
    kind = str(fields.get("type"))
    for word, media in _MEDIA.items():
        if word in kind:
            raise Unsupported(
                f"{media} are not supported: a message's content must be text or images"
            )
    text = fields.get("refusal" if kind == "refusal" else "text")
    require(isinstance(text, str), "a message's content", part, "text or text parts")
    return str(text)


def _plain_call(call: Any) -> dict[str, Any]:
    fields = dict(call) if isinstance(call, dict) else {}
    function = fields.get("function")
    if isinstance(custom := fields.pop("custom", None), dict):  # Its input is free text.
        fields["type"] = "function"
        function = {"name": custom.get("name"), "arguments": {"input": custom.get("input", "")}}
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise SharkrunError("each of tool_calls must have a function with a name")
    arguments: Any = function.get("arguments") or {}
    with suppress(TypeError, ValueError, RecursionError):  # A model may have written bad JSON.
        arguments = json.loads(arguments)
    return fields | {"function": {"name": function["name"], "arguments": arguments}}
