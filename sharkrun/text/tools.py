"""Tells a model of tools and calls in plain turns, where its chat template does not."""

from collections.abc import Mapping, Sequence
from typing import Any

from sharkrun.text.formats import HERMES, CallFormat, dumps
from sharkrun.text.messages import Message

Tool = Mapping[str, Any]  # OpenAI's function object: a name, a description and parameters.


def spell_out_calls(messages: Sequence[Message], syntax: CallFormat = HERMES) -> list[Message]:
    """Writes calls in the assistant's turns, and their results in the user's."""
    turns: list[Message] = []
    parts: list[list[str]] = []  # Of each turn's content.
    for message in messages:
        turn = {name: value for name, value in message.items() if name != "tool_calls"}
        own_parts = [message["content"]]
        if calls := message.get("tool_calls"):
            own_parts.append(syntax.write([call["function"] for call in calls]))
        if message["role"] == "tool":
            turn["role"] = "user"
            own_parts = ["<tool_response>", *own_parts, "</tool_response>"]
            if turns and turns[-1]["role"] == "user":  # Some templates insist on taking turns.
                parts[-1] += own_parts
                continue
        turns.append(turn)
        parts.append(own_parts)
    for turn, own_parts in zip(turns, parts, strict=True):
        turn["content"] = "\n".join(filter(None, own_parts))
    return turns


def describe_tools(tools: Sequence[Tool], syntax: CallFormat) -> str:
    """Returns instructions that list the tools, and show how to call one."""
    arguments = {"key": "value"} if syntax.parameters else {}
    example = syntax.write([{"name": "its name", "arguments": arguments}]).replace("{}", "{...}")
    lines = ["These functions are at your disposal:", *map(dumps, tools)]
    return "\n".join([*lines, "To use one, answer in this form:", example])


def describe_answer(schema: Mapping[str, Any]) -> str:
    """Returns instructions for a model that may either call a tool or answer in JSON."""
    return f"When you need no more tools, answer with JSON that fits this schema:\n{dumps(schema)}"


def with_instructions(messages: list[Message], instructions: Sequence[str]) -> list[Message]:
    """Adds paragraphs to the first system message, or makes one of them."""
    if not instructions:
        return messages
    if messages[0]["role"] == "system":
        instructions = [messages[0]["content"], *instructions]
        messages = messages[1:]
    return [{"role": "system", "content": "\n\n".join(instructions)}, *messages]
