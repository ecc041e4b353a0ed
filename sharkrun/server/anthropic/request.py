"""POST /v1/messages and its count_tokens: they translate a request into the chat route's fields."""

from typing import Any

from sharkrun.errors import get_typed, require_known
from sharkrun.server.anthropic.content import read_messages
from sharkrun.server.anthropic.writer import MessageWriter
from sharkrun.server.backend import Backend
from sharkrun.server.blocks import BlockRequest, as_chat_fields
from sharkrun.server.handler import Fields, Json
from sharkrun.server.history import get_objects, get_required
from sharkrun.server.openai.fields import needs_grammar
from sharkrun.server.openai.tokens import tokenize
from sharkrun.text.formats import THINKING_SWITCHES

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_THINKING_ON = dict.fromkeys(THINKING_SWITCHES, True)


def is_slow(fields: Fields) -> bool:
    return bool(_output_format(fields)) or needs_grammar(fields)


def parse(backend: Backend, fields: Fields) -> BlockRequest:
    stops = get_typed(fields, "stop_sequences", list[Any]())
    writer = MessageWriter(backend.preprocessor, stops)
    return BlockRequest(backend, _chat_fields(fields), writer)


def count_tokens(backend: Backend, fields: Fields) -> Json:
    return {"input_tokens": tokenize(backend, _chat_fields(fields))["count"]}


def _chat_fields(fields: Fields) -> Fields:
    messages = read_messages(fields)
    last = messages[-1] if messages else {}
    translated = {
        "messages": messages,
        "continue_final_message": last.get("role") == "assistant" and "tool_calls" not in last,
        "tools": [_function(tool) for tool in get_objects(fields, "tools") if _is_own(tool)],
        "stop": fields.get("stop_sequences"),
        "response_format": _response_format(fields),
        "user": get_typed(fields, "metadata", Json()).get("user_id"),
    }
    return as_chat_fields(fields, translated | _tool_choice(fields) | _thinking(fields))


def _is_own(tool: Json) -> bool:
    """Tools of any other type are hosted, or have a schema that only Anthropic's models know."""
    return get_typed(tool, "type", "custom") == "custom"


def _function(tool: Json) -> Json:
    function = {
        "name": tool.get("name"),
        "description": tool.get("description"),
        "parameters": get_typed(tool, "input_schema", Json()) or None,
        "strict": get_typed(tool, "strict", False) or None,
    }
    return {"type": "function", "function": function}


def _tool_choice(fields: Fields) -> Json:
    choice = get_typed(fields, "tool_choice", Json())
    kind = get_typed(choice, "type", "auto")
    require_known("tool_choice type", [kind], (*_CHOICES, "tool"))
    return {
        "tool_choice": _CHOICES.get(kind) or {"function": {"name": get_required(choice, "name")}},
        "parallel_tool_calls": not get_typed(choice, "disable_parallel_tool_use", False),
    }


def _thinking(fields: Fields) -> Json:
    """Thinking is off unless it or an effort is asked for: clients expect text to come first."""
    kind = get_typed(get_typed(fields, "thinking", Json()), "type", "")
    effort = get_typed(fields, "output_config", Json()).get("effort")
    if not kind:
        return {"reasoning_effort": effort or "none"}
    require_known("thinking type", [kind], ("enabled", "adaptive", "between_tools", "disabled"))
    if kind == "disabled":
        return {"reasoning_effort": "none"}
    variables = _THINKING_ON | get_typed(fields, "chat_template_kwargs", Json())
    return {"reasoning_effort": effort, "chat_template_kwargs": variables}


def _output_format(fields: Fields) -> Json:
    """`output_format` is the field's name in the beta."""
    config = get_typed(fields, "output_config", Json())
    return get_typed(config, "format", get_typed(fields, "output_format", Json()))


def _response_format(fields: Fields) -> Json | None:
    given = _output_format(fields)
    if not given:
        return None
    require_known("format type", [get_required(given, "type")], ("json_schema",))
    return {"type": "json_schema", "json_schema": {"schema": given.get("schema")}}
