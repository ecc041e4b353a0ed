"""Splits an assistant's reply into reasoning, content and tool calls, as its text arrives.

The parser is a generator that yields whenever it needs more text. It gives out nothing that later
text could change, so the pieces join to the same however the text was cut.
"""

import json
import re
from collections.abc import Callable, Collection, Generator
from contextlib import suppress
from typing import Literal, NamedTuple

from sharkrun.text.tools import CallFormat

THINK, END_THINK = "<think>", "</think>"
_HEAD = re.compile(r'\s*\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')
Kind = Literal["reasoning", "content", "name", "arguments"]
Parsing = Generator[None, None, bool]


class Piece(NamedTuple):
    """A name starts a call, and the arguments after it are that call's."""

    kind: Kind
    text: str


def reasoning_rules(is_open: bool, tag: Callable[[str], str]) -> list[str]:
    """Lark rules, of which `reasoning` is the first, for what may come before an answer."""
    closing = tag(END_THINK)
    thought = f"thought: /(?s:.*)/ {closing}"
    if closing.startswith('"'):  # It is plain text, at whose first appearance the match must end.
        thought = f"thought[lazy]: /(?s:.*)/ {closing}"
    whole = r"thought /\n{1,2}/?"
    return [f"reasoning: {whole}" if is_open else f"reasoning: ({tag(THINK)} {whole})?", thought]


class ReplyParser:
    def __init__(
        self, is_thinking: bool, form: CallFormat | None = None, names: Collection[str] = ()
    ) -> None:
        """`is_thinking` says that the prompt has already opened the reasoning."""
        self._form, self._names = form, names
        self._text, self._is_last = "", False
        self._pieces: list[Piece] = []
        self._parsing = self._reply(is_thinking)

    def add(self, text: str, is_last: bool) -> list[Piece]:
        self._text, self._is_last, self._pieces = self._text + text, is_last, []
        next(self._parsing, None)
        return self._pieces

    def _reply(self, is_thinking: bool) -> Generator[None, None, None]:
        if (yield from self._take(THINK)) or is_thinking:
            yield from self._skip_space()
            yield from self._until(END_THINK, "reasoning")
            yield from self._skip_space()
        if self._form and self._form.opening:
            opening, closing = self._form.opening, self._form.closing
            while (space := (yield from self._until(opening, "content"))) is not None:
                if (yield from self._call()):
                    yield from self._take(closing)
                    yield from self._skip_space()
                else:
                    self._pieces.append(Piece("content", space + opening))
        elif self._form:
            while (yield from self._call()):
                yield from self._take(";")
                yield from self._skip_space()
        self._give("content", len(self._text))
        while (yield from self._more()):
            self._give("content", len(self._text))

    def _call(self) -> Parsing:
        """Reads a call to a known tool, or leaves the text as it is."""
        while not self._text.strip() and (yield from self._more()):
            pass
        if not self._text.lstrip().startswith("{"):
            return False
        nesting, seen = _Nesting(), 0
        while not (head := _HEAD.match(self._text)):
            if end := nesting.find_end(self._text[seen:]):
                return self._whole_call(seen + end)
            seen = len(self._text)
            if not (yield from self._more()):
                return False
        if head[1] not in self._names:
            return False
        self._pieces.append(Piece("name", head[1]))
        self._text, nesting = self._text[head.end() - 1 :], _Nesting()
        while not (end := nesting.find_end(self._text)):
            self._give("arguments", len(self._text))
            if not (yield from self._more()):
                return True
        self._give("arguments", end)
        yield from self._take("}")
        return True

    def _whole_call(self, end: int) -> bool:
        """One whose arguments come before its name, or are missing, cannot be streamed."""
        with suppress(ValueError, RecursionError):
            call = json.loads(self._text[:end])
            name = call.get("name")
            arguments = call.get("arguments", call.get("parameters", {} if len(call) == 1 else 0))
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            if isinstance(name, str) and name in self._names and isinstance(arguments, dict):
                self._pieces += [Piece("name", name), Piece("arguments", json.dumps(arguments))]
                self._text = self._text[end:]
                return True
        return False

    def _until(self, tag: str, kind: Kind) -> Generator[None, None, str | None]:
        """Gives out the text before a tag, and returns the whitespace between the two."""
        while (at := self._text.find(tag)) < 0:
            starts = range(max(len(self._text) - len(tag), 0), len(self._text) + 1)
            unsure = next(start for start in starts if tag.startswith(self._text[start:]))
            self._give(kind, len(self._text[:unsure].rstrip()))
            if not (yield from self._more()):
                self._give(kind, len(self._text))
                return None
        before, after = self._text[:at], self._text[at + len(tag) :]
        self._give(kind, len(before.rstrip()))
        self._text = after
        return before[len(before.rstrip()) :]

    def _take(self, tag: str) -> Parsing:
        """Drops a tag and the whitespace before it, if that is what comes next."""
        while not (rest := self._text.lstrip()).startswith(tag):
            if not tag.startswith(rest) or not (yield from self._more()):
                return False
        self._text = rest[len(tag) :]
        return True

    def _skip_space(self) -> Generator[None, None, None]:
        self._text = self._text.lstrip()
        while not self._text and (yield from self._more()):
            self._text = self._text.lstrip()

    def _more(self) -> Parsing:
        if self._is_last:
            return False
        yield
        return True

    def _give(self, kind: Kind, count: int) -> None:
        if count:
            self._pieces.append(Piece(kind, self._text[:count]))
            self._text = self._text[count:]


class _Nesting:
    """Follows a JSON object through consecutive parts of its text."""

    def __init__(self) -> None:
        self._depth, self._in_string, self._is_escaped = 0, False, False

    def find_end(self, text: str) -> int:
        """The index after its closing brace, or 0 if that is still to come."""
        for index, character in enumerate(text):
            if self._is_escaped:
                self._is_escaped = False
            elif self._in_string:
                self._is_escaped, self._in_string = character == "\\", character != '"'
            elif character == '"':
                self._in_string = True
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    return index + 1
        return 0
