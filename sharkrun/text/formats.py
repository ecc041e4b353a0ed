"""Describes how a model writes a reply. The parser and the grammar both follow this description.

    reply   reasoning? content? calls?
    calls   opening arguments (between arguments)* closing

`opening` and `between` hold the tool's name. Arguments are a JSON object, or `Parameters`.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sharkrun.text.markup import ID, INDEX, KEY, NAME, SPACE, TAG, labelled

THINK, END_THINK = "<think>", "</think>"
THINKING_SWITCHES = ("enable_thinking", "thinking")  # Templates name this variable differently.
PYTHON_QUOTES = ('"', "'")


@dataclass(frozen=True)
class Parameters:
    """Arguments that are written one by one, each after markup that holds its key."""

    first: str
    later: str
    closing: str = ""  # It ends a value that is bare text.
    quote: str = ""  # With one, values are literals, which end themselves.
    is_sorted: bool = False
    wrapper: tuple[str, str] | None = None  # It may enclose bare text, as XML's CDATA does.

    def write(self, value: Any) -> str:
        """Returns the text of one value."""
        if not self.quote:
            return value if isinstance(value, str) else dumps(value)
        is_python = self.quote in PYTHON_QUOTES
        comma = ", " if is_python else ","
        if isinstance(value, list):
            return f"[{comma.join(map(self.write, value))}]"
        if isinstance(value, dict):
            items = (self.nested_key(key) + self.write(each) for key, each in value.items())
            return f"{{{comma.join(items)}}}"
        if isinstance(value, str):
            return dumps(value) if is_python else self.quote + value + self.quote
        return repr(value) if is_python else dumps(value)

    def nested_key(self, key: str) -> str:
        return f"{dumps(key)}: " if self.quote in PYTHON_QUOTES else f"{key}:"


@dataclass(frozen=True)
class CallFormat:
    opening: str
    between: str | None  # None if a reply has one call at most.
    closing: str
    parameters: Parameters | None = None
    other_openings: tuple[str, ...] = ()

    @property
    def is_bare(self) -> bool:
        """Whether no tag marks a call, so that `opening` can only start the reply."""
        return "<" not in self.opening and not TAG.search(self.opening)

    def write(self, functions: Sequence[Mapping[str, Any]]) -> str:
        """Returns the text of some calls, each of which has a name and arguments."""
        text = ""
        for index, function in enumerate(functions):
            head = (self.between or self.closing + self.opening) if index else self.opening
            text += _fill(head, function["name"], index)
            arguments = function["arguments"]
            if self.parameters and isinstance(arguments, dict):
                for at, (key, value) in enumerate(arguments.items()):
                    markup = self.parameters.later if at else self.parameters.first
                    text += _fill(markup, key, index)
                    text += self.parameters.write(value) + self.parameters.closing
            else:
                text += dumps(arguments)
        return text + _fill(self.closing, "", len(functions))

    def describe(self) -> str:
        arguments = "{JSON}"
        if each := self.parameters:
            arguments = f"{each.first}{each.quote}VALUE{each.quote}{each.closing}"
        return labelled(self.opening.lstrip() + arguments + self.closing.rstrip())


@dataclass(frozen=True)
class ReplyFormat:
    calls: CallFormat | None = None
    reasoning: tuple[str, str] = (THINK, END_THINK)
    content_openings: tuple[str, ...] = ()
    content_closing: str = ""
    beside_calls: str = ""  # Markup that follows content in a reply with calls, and means nothing.

    def markup(self) -> str:
        """Returns all of the fixed text, in no particular order."""
        parts = [*self.reasoning, *self.content_openings, self.content_closing, self.beside_calls]
        if calls := self.calls:
            parts += [calls.opening, *calls.other_openings, calls.between or "", calls.closing]
            if each := calls.parameters:
                parts += [each.first, each.later, each.closing, each.quote]
        return "\0".join(parts)


def dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _fill(markup: str, name: str, index: int) -> str:
    slots = {NAME: name, KEY: name, ID: f"call{index:05}", INDEX: str(index), SPACE: ""}
    return markup.translate(str.maketrans(slots))


def _repeated(opening: str, separator: str, closing: str, *more: Any) -> CallFormat:
    return CallFormat(opening, closing + separator + opening, closing, *more)


HERMES = _repeated(f'<tool_call>\n{{"name": "{NAME}", "arguments": ', "\n", "}\n</tool_call>")
LLAMA = _repeated(f'{{"name": "{NAME}", "parameters": ', "; ", "}")
LFM2 = CallFormat(
    f"<|tool_call_start|>[{NAME}(",
    f"), {NAME}(",
    ")]<|tool_call_end|>",
    Parameters(f"{KEY}=", f", {KEY}=", quote='"'),
)
_PARAMETER = f"\n<parameter={KEY}>\n"
QWEN_CODER = _repeated(
    f"<tool_call>\n<function={NAME}>",
    "\n",
    "\n</function>\n</tool_call>",
    Parameters(_PARAMETER, _PARAMETER, "\n</parameter>"),
)
MISTRAL = _repeated(f"[TOOL_CALLS]{NAME}[ARGS]", "", "")
NAMED = {
    "hermes": HERMES,
    "llama": LLAMA,
    "mistral": MISTRAL,
    "qwen-coder": QWEN_CODER,
    "lfm2": LFM2,
}

# gpt-oss writes a call's header in more ways than its template does, so Harmony is not inferred.
_HARMONY_OPENINGS = [
    f"{header}{content_type}<|message|>"
    for header in (
        f"<|channel|>commentary to=functions.{NAME}",
        f" to=functions.{NAME}<|channel|>commentary",
    )
    for content_type in (" <|constrain|>json", " json", "", " <|constrain|> json")
]
_NEXT_MESSAGE = "<|end|><|start|>assistant"
HARMONY = ReplyFormat(
    CallFormat(_HARMONY_OPENINGS[0], None, "<|call|>", None, tuple(_HARMONY_OPENINGS[1:])),
    reasoning=("<|channel|>analysis<|message|>", _NEXT_MESSAGE),
    content_openings=(
        "<|channel|>final<|message|>",
        "<|channel|>final <|constrain|>json<|message|>",
        "<|channel|>commentary<|message|>",
    ),
    content_closing=_NEXT_MESSAGE,
)
