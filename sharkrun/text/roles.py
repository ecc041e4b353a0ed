"""Fits a conversation to a template that lacks a role, or that insists on taking turns.

Some templates refuse what they do not know, and others leave it out silently. So a template is
tried on a few short conversations, and only the kinds that it fails to show in full are rewritten.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import cache
from operator import itemgetter
from typing import Any

from sharkrun.errors import SharkrunError
from sharkrun.text.messages import Message

_ROLES = {"S": "system", "U": "user", "A": "assistant", "C": "assistant", "T": "tool"}
_CALL_ID = "a1b2c3d4e"  # Mistral's templates want nine letters and digits.
_FUNCTION = {"name": "f", "description": "f", "parameters": {"type": "object", "properties": {}}}
_CALL = {"id": _CALL_ID, "type": "function", "function": {"name": "f", "arguments": {}}}
_SEPARATOR = "\n\n"


class RoleFitter:
    """Rewrites conversations for one template, which `render` runs."""

    def __init__(
        self,
        render: Callable[[list[Message], dict[str, Any]], str],
        spell_out_calls: Callable[[list[Message]], list[Message]],
    ) -> None:
        self._render = render
        self._spell_out_calls = spell_out_calls
        self._shows = cache(self._try)

    def fit(self, messages: list[Message]) -> list[Message]:
        if not messages or not self._shows("U"):
            return messages
        if _has_role(messages, "tool") and not self._shows("UCT"):
            messages = self._spell_out_calls(messages)
        if _has_role(messages, "system"):
            messages = self._fit_system(messages)
        roles = [message["role"] for message in messages]
        repeats = {role for role, after in itertools.pairwise(roles) if role == after}
        if "user" in repeats and not self._shows("UU"):
            messages = _merge_runs(messages, "user")
        if "assistant" in repeats and not self._shows("UAAU"):
            messages = _merge_runs(messages, "assistant")
        first = _num_leading_system(messages)
        if _has_role(messages[first : first + 1], "assistant"):
            shape = "SAU" if first else "AU"
            if not self._shows(shape):
                messages = [*messages[:first], {"role": "user", "content": ""}, *messages[first:]]
        return messages

    def _fit_system(self, messages: list[Message]) -> list[Message]:
        first = _num_leading_system(messages)
        is_alone = first == len(messages)
        if not self._shows("S" if is_alone else "SU"):
            return _system_as_user(messages)
        leading = messages[:first]
        rest = messages[first:]
        if first > 1 and not self._shows("SSU"):
            leading = _merge_runs(leading, "system")
        if _has_role(rest, "system") and not self._shows("SUASU"):
            rest = _system_as_user(rest)
        return leading + rest

    def _try(self, shape: str) -> bool:
        """Says whether the template shows every message. `shape` has a letter for each."""
        messages: list[Message] = []
        variables = {}
        for number, letter in enumerate(shape):
            message: Message = {"role": _ROLES[letter], "content": f"Message{number}"}
            if letter == "C":
                message |= {"content": "", "tool_calls": [_CALL]}
                variables["tools"] = [{"type": "function", "function": _FUNCTION}]
            elif letter == "T":
                message |= {"name": "f", "tool_call_id": _CALL_ID}
            messages.append(message)
        try:
            text = self._render(messages, variables)
        except SharkrunError:
            return False
        return all(message["content"] in text for message in messages)


def _has_role(messages: Sequence[Message], role: str) -> bool:
    return any(message["role"] == role for message in messages)


def _num_leading_system(messages: Sequence[Message]) -> int:
    others = (at for at, message in enumerate(messages) if message["role"] != "system")
    return next(others, len(messages))


def _system_as_user(messages: Sequence[Message]) -> list[Message]:
    """Makes each system message part of the user's turn at the place where it stands."""
    turns = []
    for _, group in itertools.groupby(messages, lambda each: each["role"] in ("system", "user")):
        run = list(group)
        turns += [_merge(run, "user")] if _has_role(run, "system") else run
    return turns


def _merge_runs(messages: Sequence[Message], role: str) -> list[Message]:
    turns: list[Message] = []
    for own_role, group in itertools.groupby(messages, itemgetter("role")):
        run = list(group)
        turns += [_merge(run, role)] if own_role == role else run
    return turns


def _merge(run: Sequence[Message], role: str) -> Message:
    content = _SEPARATOR.join(message["content"] for message in run if message["content"])
    merged = run[-1] | {"role": role, "content": content}
    if calls := [call for message in run for call in message.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    return merged
