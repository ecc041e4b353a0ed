"""POST /v1/responses: checks a request, and translates it into the chat route's fields."""

from typing import Any

from sharkrun.errors import PromptTooLong, SharkrunError, get_typed
from sharkrun.server import body
from sharkrun.server.backend import Backend
from sharkrun.server.blocks import BlockRequest, as_chat_fields
from sharkrun.server.handler import Fields, Json
from sharkrun.server.history import get_objects
from sharkrun.server.openai.fields import needs_grammar, refuse
from sharkrun.server.responses.items import gather_items, read_messages
from sharkrun.server.responses.store import ResponseStore
from sharkrun.server.responses.tools import Tools
from sharkrun.server.responses.writer import ResponseWriter
from sharkrun.text.blame import blaming

# The fields that a response repeats, with their defaults.
_ECHOED: Json = {
    **dict.fromkeys(("instructions", "max_output_tokens", "previous_response_id", "reasoning")),
    **dict.fromkeys(("temperature", "top_p", "user", "prompt_cache_key", "safety_identifier")),
    "metadata": {},
    "parallel_tool_calls": True,
    "store": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
}
_PARAMS = {  # The names here of the chat route's fields.
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format",
}


def is_slow(fields: Fields) -> bool:
    """Besides a grammar, a small body may bring a long history from the store."""
    has_format = "format" in get_typed(fields, "text", Json())
    return has_format or "previous_response_id" in fields or needs_grammar(fields)


def parse(store: ResponseStore, backend: Backend, fields: Fields) -> BlockRequest:
    _refuse_unsupported(fields)
    items = gather_items(store, fields)
    tools = Tools()
    with blaming("tools"):
        tools.add(get_objects(fields, "tools"))
    messages = read_messages(get_typed(fields, "instructions", ""), items, tools)
    with blaming("tool_choice"):
        tool_choice = tools.to_chat_choice(fields.get("tool_choice"))
    translated = {
        "messages": messages,
        "tools": tools.to_chat_tools(),
        "tool_choice": tool_choice,
        "max_tokens": fields.get("max_output_tokens"),
        "reasoning_effort": get_typed(fields, "reasoning", Json()).get("effort"),
        "response_format": _response_format(fields),
        "user": fields.get("user", fields.get("safety_identifier")),
    }
    settings = {name: fields.get(name, default) for name, default in _ECHOED.items()}
    writer = ResponseWriter(body.encode_large(settings), tools.names)
    try:
        request = BlockRequest(backend, as_chat_fields(fields, translated), writer)
    except SharkrunError as error:
        param = "messages" if isinstance(error, PromptTooLong) else error.param
        error.param = _PARAMS.get(param or "", param)
        raise
    if get_typed(fields, "store", True):
        writer.store_in(store, body.encode_large(items))
    return request


def _refuse_unsupported(fields: Fields) -> None:
    for name in ("background", "conversation", "prompt", "top_logprobs"):
        refuse(name, fields.get(name))
    included = get_typed(fields, "include", list[Any]())
    refuse("include of log-probabilities", "message.output_text.logprobs" in included)


def _response_format(fields: Fields) -> Json | None:
    with blaming("text.format"):
        given = get_typed(get_typed(fields, "text", Json()), "format", Json())
    return {"type": given.get("type"), "json_schema": given} if given else None
