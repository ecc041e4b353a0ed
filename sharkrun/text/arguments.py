"""Reads a call's arguments in the model's syntax, and emits them as JSON while they arrive."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from sharkrun.text.formats import PYTHON_QUOTES, Parameters, dumps
from sharkrun.text.scanner import Scanner, Waiting
from sharkrun.text.surrogates import replace_surrogates

_WORDS = {"true": True, "false": False, "null": None, "none": None}
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
_TYPES |= {list: "array", dict: "object"}
_MAX_DEPTH = 8  # Of references and unions that are followed to find a parameter's types.
_WORD_END = re.compile(r"[,:)\]}]")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "/": "/", "\n": ""}
_ESCAPES |= {character: character for character in "\\'\""}
_CODE_POINT = re.compile(r"(?:\\u[0-9a-fA-F]{4}){1,2}|\\x[0-9a-fA-F]{2}|\\U000[0-9a-fA-F]{5}")
_MAX_ESCAPE = 12  # Characters, in a surrogate pair.


def resolve(reference: Any, root: Mapping[str, Any]) -> Any:
    """Returns the part of a schema that a `$ref` points at, or None."""
    document, *steps = str(reference).split("/")
    found: Any = root if document == "#" else None
    for step in steps:
        key = step.replace("~1", "/").replace("~0", "~")
        found = found.get(key) if isinstance(found, Mapping) else None
    return found


def options_of(schema: Any, root: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Splits a schema into alternatives, each of one type or, if it allows any, of none."""
    options: list[dict[str, Any]] = []
    pending = [(schema, 0)]
    for each, depth in pending:
        if not isinstance(each, Mapping) or depth > _MAX_DEPTH or len(pending) > 1024:
            options.append({})
            continue
        parts = _alternatives(dict(each), root)
        if parts is None:
            options.append(dict(each))
        pending += [(part, depth + 1) for part in parts or ()]
    return options


def _alternatives(schema: dict[str, Any], root: Mapping[str, Any]) -> list[Any] | None:
    def merged(parts: list[Any]) -> list[Any]:
        return [schema | part if isinstance(part, dict) else schema for part in parts]

    if "$ref" in schema:
        return merged([resolve(schema.pop("$ref"), root)])
    for keyword in ("anyOf", "oneOf", "allOf"):
        parts = schema.get(keyword)
        if isinstance(parts, list) and (keyword != "allOf" or len(parts) == 1):
            return merged(schema.pop(keyword))
    if isinstance(schema.get("type"), list):
        return merged([{"type": name} for name in schema["type"]])
    if "const" in schema:
        return merged([{"enum": [schema.pop("const")]}])
    return None


def types_of(schema: Any, root: Mapping[str, Any]) -> set[str]:
    types: set[str] = set()
    for option in options_of(schema, root):
        if isinstance(option.get("enum"), list):
            types |= {_TYPES.get(type(value), "string") for value in option["enum"]}
        else:
            types |= {str(option["type"])} if "type" in option else set(_TYPES.values())
    return types | {"integer"} if "number" in types else types


def typed(text: str, types: set[str]) -> Any:
    """Reads bare text as JSON or a Python literal, unless the schema would rather have a string."""
    word = text.strip()
    for read in (lambda: _WORDS[word.lower()], lambda: json.loads(word), lambda: _python(word)):
        with suppress(KeyError, ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = json.loads(json.dumps(read(), allow_nan=False))
            fits = _TYPES[type(value)] in types - {"string"}
            return value if fits or "string" not in types else text
    return text


def _python(text: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # About unknown escapes.
        return ast.literal_eval(text)


def read_json(scanner: Scanner) -> Waiting[bool]:
    """Emits the JSON object that comes next. Returns whether it was complete."""
    yield from scanner.skip_space()
    braces = BraceMatcher()
    while not (end := braces.find_end(scanner.text)):
        scanner.put("arguments", scanner.take(len(scanner.text)))
        if not (yield from scanner.wait()):
            return False
    scanner.put("arguments", scanner.take(end))
    return True


class ParameterReader:
    """Reads the `Parameters` of one call, whose tool has this schema."""

    def __init__(self, scanner: Scanner, syntax: Parameters, schema: Mapping[str, Any]) -> None:
        self._scanner = scanner
        self._syntax = syntax
        self._schema = schema

    def read(self) -> Waiting[bool]:
        """Emits all but the closing brace. Returns whether the last value was complete."""
        self._put("{")
        markup = self._syntax.first
        comma = ""
        while match := (yield from self._scanner.skip(markup)):
            self._put(f"{comma}{dumps(match['slot'])}: ")
            value = self._literal() if self._syntax.quote else self._bare(match["slot"], markup)
            if not (yield from value):
                return False
            markup = self._syntax.later
            comma = ", "
        return True

    def _bare(self, key: str, markup: str) -> Waiting[bool]:
        """Reads a value that has no quotes, so that only the schema can give its type."""
        scanner = self._scanner
        padding = markup[len(markup.rstrip()) :]
        if (yield from scanner.starts_with(padding)):
            scanner.take(len(padding))
        ends = [self._syntax.closing, self._syntax.closing.lstrip()]
        if (wrapper := self._syntax.wrapper) and (yield from scanner.starts_with(wrapper[0])):
            scanner.take(len(wrapper[0]))
            ends = [wrapper[1] + end for end in ends]
        listed = self._schema.get("properties")
        others = self._schema.get("additionalProperties")
        schema = listed.get(key, others) if isinstance(listed, Mapping) else others
        types = types_of(schema, self._schema)
        if types == {"string"}:
            return (yield from self._string_until(ends))
        parts: list[str] = []
        is_whole = yield from scanner.read_until(ends, parts.append)
        if is_whole:
            self._put(replace_surrogates(dumps(typed("".join(parts), types))))
        return is_whole

    def _literal(self) -> Waiting[bool]:
        """Reads a value like JSON's, but with other quotes, Python's words or bare keys."""
        scanner = self._scanner
        quote = self._syntax.quote
        depth = 0
        while True:
            yield from scanner.skip_space()
            first = scanner.text[:1]
            is_whole = True
            if not first:
                return False
            if quote in PYTHON_QUOTES and first in PYTHON_QUOTES:
                is_whole = yield from self._python_string(scanner.take(1))
            elif (yield from scanner.starts_with(quote)):
                is_whole = yield from self._string_until([scanner.take(len(quote))])
            elif first in "([{" or (depth and first in ")]},:"):
                depth += (first in "([{") - (first in ")]}")
                scanner.take(1)
                if first == ",":
                    yield from scanner.skip_space()
                if first != "," or not scanner.text.startswith(tuple(")]}")):  # Not a last comma.
                    self._put({"(": "[", ")": "]", ",": ", ", ":": ": "}.get(first, first))
            else:
                is_whole = yield from self._word()
            if not is_whole or not depth:
                return is_whole

    def _word(self) -> Waiting[bool]:
        scanner = self._scanner
        parts = []
        while not (end := _WORD_END.search(scanner.text)):
            parts.append(scanner.take(len(scanner.text)))
            if not (yield from scanner.wait()):
                return False
        word = ("".join(parts) + scanner.take(end.start())).strip()
        self._put(replace_surrogates(dumps(word if end[0] == ":" else typed(word, set()))))
        return True

    def _string_until(self, ends: list[str]) -> Waiting[bool]:
        self._put('"')
        is_whole = yield from self._scanner.read_until(ends, self._put_characters)
        self._put('"' if is_whole else "")
        return is_whole

    def _python_string(self, quote: str) -> Waiting[bool]:
        scanner = self._scanner
        self._put('"')
        while True:
            plain, *_ = re.split(rf"[\\{quote}]", scanner.text, maxsplit=1)
            self._put_characters(scanner.take(len(plain)))
            is_escape = scanner.text.startswith("\\")
            if len(scanner.text) < (_MAX_ESCAPE if is_escape else 2) and not scanner.is_last:
                yield from scanner.wait()
            elif is_escape:
                self._put_characters(self._escape())
            elif not scanner.text:
                return False
            elif scanner.text[1:2] in ",:)]}\n":
                scanner.take(1)
                self._put('"')
                return True
            else:  # Some templates teach the model not to escape its quotes.
                self._put_characters(scanner.take(1))

    def _escape(self) -> str:
        scanner = self._scanner
        if code := _CODE_POINT.match(scanner.text):
            return replace_surrogates(scanner.take(code.end()).encode().decode("unicode_escape"))
        if scanner.text[1:2] in _ESCAPES:
            return _ESCAPES[scanner.take(2)[1]]
        return scanner.take(1)

    def _put_characters(self, text: str) -> None:
        self._put(dumps(text)[1:-1])

    def _put(self, text: str) -> None:
        self._scanner.put("arguments", text)


class BraceMatcher:
    """Follows a JSON object through consecutive parts of its text."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False
        self._is_escaped = False

    def find_end(self, text: str) -> int:
        """Returns the index after its closing brace, or 0 if that is still to come."""
        for index, character in enumerate(text):
            if self._is_escaped:
                self._is_escaped = False
            elif self._in_string:
                self._is_escaped = character == "\\"
                self._in_string = character != '"'
            elif character == '"':
                self._in_string = True
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    return index + 1
        return 0
