"""Puts earlier calls into the form that a template accepts, so that any reply can be sent back."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sharkrun.text.formats import CallFormat, dumps
from sharkrun.text.messages import REASONING_KEYS, Message


@dataclass(frozen=True)
class HistoryRules:
    """What one template needs of an assistant's message that has calls."""

    needs_text_arguments: bool = False
    needs_null_content: bool = False
    needs_reasoning: bool = False
    needs_short_ids: bool = False  # Nine letters and digits.
    needs_single_calls: bool = False
    needs_one_text: bool = False  # Reasoning or content, and not both.
    needs_whole_tools: bool = False  # Each with a description and parameters.
    as_content: CallFormat | None = None  # The template ignores calls, so we write them.

    def apply(self, messages: Sequence[Message]) -> list[Message]:
        if self.needs_single_calls:
            messages = _one_call_a_turn(messages)
        return [self._fit(dict(message)) for message in messages]

    def _fit(self, message: Message) -> Message:
        if self.needs_short_ids and message["role"] == "tool":
            message["tool_call_id"] = _short_id(message.get("tool_call_id"))
        if self.needs_reasoning and message["role"] == "assistant":
            message.setdefault("reasoning_content", "")
        if not (calls := message.get("tool_calls")):
            return message
        if self.as_content:
            functions = [call["function"] for call in message.pop("tool_calls")]
            return message | {"content": message["content"] + self.as_content.write(functions)}
        if self.needs_one_text and message["content"] and message.get("reasoning_content"):
            text = f"{message['reasoning_content']}\n\n{message['content']}"
            message |= dict.fromkeys(REASONING_KEYS, text) | {"content": ""}
        if self.needs_null_content:
            message["content"] = None
        return message | {"tool_calls": [self._fit_call(dict(call)) for call in calls]}

    def _fit_call(self, call: dict[str, Any]) -> dict[str, Any]:
        call.setdefault("type", "function")
        function = call["function"]
        if self.needs_text_arguments and not isinstance(function["arguments"], str):
            call["function"] = function | {"arguments": dumps(function["arguments"])}
        if self.needs_short_ids:
            call["id"] = _short_id(call.get("id"))
        return call


def _short_id(given: object) -> str:
    if re.fullmatch("[A-Za-z0-9]{9}", str(given)):
        return str(given)
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]


def _one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Makes a turn of each call, and puts its result after it."""
    turns = []
    at = 0
    while at < len(messages):
        message = messages[at]
        at += 1
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            turns.append(message)
            continue
        results: dict[str, list[Message]] = {}
        while at < len(messages) and messages[at]["role"] == "tool":
            results.setdefault(str(messages[at].get("tool_call_id")), []).append(messages[at])
            at += 1
        for call in calls:
            turns += [message | {"tool_calls": [call]}, *results.pop(str(call.get("id")), ())]
            message = {"role": message["role"], "content": ""}
        turns += [result for unmatched in results.values() for result in unmatched]
    return turns
