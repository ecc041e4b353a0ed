"""Splits an assistant's reply into reasoning, content and tool calls, as its text arrives."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

from sharkrun.text.arguments import BraceMatcher, ParameterReader, read_json
from sharkrun.text.formats import END_THINK, THINK, CallFormat, ReplyFormat
from sharkrun.text.markup import ID, NAME, TAG, atoms
from sharkrun.text.scanner import Piece, Scanner, Waiting

# Where a reply starts: past any reasoning, where it may open some, or within it.
Reasoning = Literal["none", "possible", "open"]
# A call's id, where models leave it out. Ours takes its place in any case.
_OPTIONAL_ID = re.compile(rf', "id": "{ID}"|(?<={NAME})(?:{TAG.pattern}){ID}')
# The opening of a call that is one JSON object. The group is what comes before the object.
_OBJECT_OPENING = re.compile(rf'(.*)\{{\s*"name":\s*"{NAME}",\s*"\w+":\s*', re.DOTALL)
_MAX_RESCANNED = 1024  # Characters of a rejected call that are searched again for another.


def reasoning_after(prompt: str, tags: tuple[str, str] = (THINK, END_THINK)) -> Reasoning:
    """Says how the reply to a chat starts, from the end of its prompt."""
    opening, closing = tags
    ending = prompt.rstrip()
    if ending.endswith(opening):
        return "open"
    # A closing that also starts a message, as Harmony's does, ends every prompt.
    is_closed = ending.endswith(closing) and bool(TAG.fullmatch(atoms(closing)[-1]))
    is_closed = is_closed and (len(TAG.findall(closing)) == 1 or opening in ending[-200:])
    return "none" if is_closed else "possible"


def _variants(*markups: str) -> list[str]:
    """Returns each markup, and then the other ways in which models write it."""
    variants = [*markups, *(_OPTIONAL_ID.sub("", markup) for markup in markups)]
    for one, other in (('"arguments"', '"parameters"'), ('"parameters"', '"arguments"')):
        variants += [markup.replace(one, other) for markup in variants]
    return list(dict.fromkeys(variants))


class ReplyParser:
    """Parses one reply. It finds calls to the tools in `schemas`, which has their parameters."""

    def __init__(
        self,
        starts_in_reasoning: bool,
        form: ReplyFormat | None = None,
        schemas: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        self._format = form or ReplyFormat()
        self._schemas = schemas or {}
        self._calls = self._format.calls if schemas else None
        self._openings: list[str] = []
        self._object_opening = ""
        if calls := self._calls:
            self._openings = _variants(calls.opening, *calls.other_openings)
            if not calls.parameters and (match := _OBJECT_OPENING.fullmatch(calls.opening)):
                self._object_opening = match[1] + "{"
        self._scanner = Scanner()
        self._num_rejected = 0  # Characters that are not searched again for a call.
        self.is_in_call = False  # Whether a call's arguments have begun, and have not ended.
        self._parsing = self._parse_reply(starts_in_reasoning)

    def add(self, text: str, is_last: bool) -> list[Piece]:
        """Takes more text, and returns the pieces that are now certain."""
        scanner = self._scanner
        scanner.text += text
        scanner.is_last = is_last
        scanner.pieces = []
        next(self._parsing, None)
        return scanner.pieces

    def _parse_reply(self, starts_in_reasoning: bool) -> Waiting[None]:
        scanner = self._scanner
        form = self._format
        opening, closing = form.reasoning
        if (yield from scanner.skip(opening)) or starts_in_reasoning:
            yield from scanner.skip_space()
            while (yield from scanner.emit_before([closing], "reasoning")):
                if (yield from scanner.skip(closing)):
                    break
                scanner.emit("reasoning", 1)
            yield from scanner.skip_space()
        if self._calls and self._calls.is_bare:
            while (yield from self._parse_calls(self._calls)):
                yield from scanner.skip(";")
            self._openings = _variants(*self._calls.other_openings)
            self._object_opening = ""
        if (yield from self._skip_any([*form.content_openings])):
            yield from scanner.skip_space()
        around = (*form.content_openings, form.content_closing, form.beside_calls)
        dropped = [markup for markup in around if TAG.search(markup)]
        markups = [markup for markup in (*self._openings, self._object_opening, *dropped) if markup]
        while markups and (yield from scanner.emit_before(markups, "content")):
            if self._calls and (yield from self._parse_calls(self._calls)):
                continue
            if self._num_rejected or not (yield from self._skip_any(dropped)):
                scanner.emit("content", self._num_rejected or 1)
                self._num_rejected = 0
        scanner.put("content", scanner.take(len(scanner.text)))
        while (yield from scanner.wait()):
            scanner.put("content", scanner.take(len(scanner.text)))

    def _parse_calls(self, calls: CallFormat) -> Waiting[bool]:
        """Reads a run of calls to known tools, or leaves the text as it is."""
        scanner = self._scanner
        name = yield from self._read_name(self._openings, calls)
        if not name and not (yield from self._parse_whole_call()):
            return False
        betweens = _variants(calls.between) if calls.between else []
        closings = _variants(calls.closing)
        while True:
            if name and not (yield from self._parse_arguments(name, calls)):
                scanner.take(len(scanner.text))
                return True
            if not (name := (yield from self._read_name(betweens, calls))):
                break
        if not (yield from self._skip_any(closings)):  # Models leave out the end of it.
            for atom in atoms(closings[-1]):
                if not atom.isspace() and not (yield from scanner.skip(atom)):
                    break
        yield from scanner.skip_space()
        return True

    def _parse_arguments(self, name: str, calls: CallFormat) -> Waiting[bool]:
        scanner = self._scanner
        scanner.put("name", name)
        self.is_in_call = True
        if not calls.parameters:
            self.is_in_call = not (yield from read_json(scanner))
        elif (yield from ParameterReader(scanner, calls.parameters, self._schemas[name]).read()):
            # Only the closing shows that no argument is missing.
            first = next(iter(atoms(calls.closing.strip())), "")
            if (yield from scanner.peek(first)) or (
                calls.between and (yield from scanner.peek(calls.between))
            ):
                scanner.put("arguments", "}")
                self.is_in_call = False
        if self.is_in_call:  # It was cut short or is malformed, and the rest cannot be read.
            while (yield from scanner.wait()):
                scanner.take(len(scanner.text))
        return not self.is_in_call

    def _read_name(self, markups: list[str], calls: CallFormat) -> Waiting[str]:
        """Reads up to the arguments of a known tool, if one of the markups leads there."""
        brace = "" if calls.parameters else "{"
        for markup in markups:
            match = yield from self._scanner.peek(markup + brace)
            if match and match["slot"] in self._schemas:
                self._scanner.take(match.end() - len(brace))
                return match["slot"]
        return ""

    def _parse_whole_call(self) -> Waiting[bool]:
        """Reads a JSON call that cannot be streamed: its arguments are missing, or come first."""
        scanner = self._scanner
        match = self._object_opening and (yield from scanner.peek(self._object_opening))
        if not match:
            return False
        start = match.end() - 1
        parts = [scanner.text[:start]]
        scanner.text = scanner.text[start:]
        braces = BraceMatcher()
        while not (end := braces.find_end(scanner.text)):
            parts.append(scanner.text)
            scanner.text = ""
            if not (yield from scanner.wait()):
                break
        end += sum(map(len, parts))
        scanner.text = "".join(parts) + scanner.text
        with suppress(ValueError, RecursionError):
            call = json.loads(scanner.text[start:end])
            name = call.get("name")
            if_missing: object = {} if len(call) == 1 else None  # A name alone is a call.
            arguments = call.get("arguments", call.get("parameters", if_missing))
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            if isinstance(name, str) and name in self._schemas and isinstance(arguments, dict):
                scanner.put("name", name)
                scanner.put("arguments", json.dumps(arguments))
                scanner.take(end - 1)  # The last brace belongs to the closing.
                return True
        if end >= _MAX_RESCANNED:  # Nested openings would each have it scanned again.
            self._num_rejected = end
        return False

    def _skip_any(self, markups: list[str]) -> Waiting[bool]:
        for markup in markups:
            if (yield from self._scanner.skip(markup)):
                return True
        return False
