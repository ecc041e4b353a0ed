"""Writes the Lark grammar of a whole reply in a model's format: reasoning, content and calls.

llguidance's lexer is greedy and never goes back. So adjacent text is written as one literal, and
text that ends at a tag is a lazy rule.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sharkrun.errors import SharkrunError
from sharkrun.requests import MAX_GRAMMAR_LENGTH
from sharkrun.text.arguments import options_of
from sharkrun.text.formats import PYTHON_QUOTES, CallFormat, Parameters, ReplyFormat, dumps
from sharkrun.text.lark import json_rule, literal, regex_rule
from sharkrun.text.markup import ID, INDEX, KEY, NAME, SLOTS, SPACE, TAG, atoms
from sharkrun.text.patterns import widen
from sharkrun.text.schema import as_strict
from sharkrun.text.tools import Tool

MAX_CALLS = 16  # In a reply that is held to calls.
_MAX_RULES = 20_000
_ANY = "/(?s:.*)/"
_SPACE = r"/[ \n]{1,2}/?"
_SLOT_RULES = {ID: "/[A-Za-z0-9_.:-]{1,40}/", INDEX: "/[0-9]{1,2}/", SPACE: r"/[ \n]{1,8}/?"}
_ANY_KEY = "/[A-Za-z_][A-Za-z0-9_.-]{0,63}/"
_TYPES = ("string", "number", "boolean", "null", "array", "object")
# Keywords that only llguidance's own JSON can enforce.
_JSON_ONLY = {"allOf", "not", "if", "format", "uniqueItems", "contains", "prefixItems"}
_JSON_ONLY |= {"patternProperties", "propertyNames", "minProperties", "maxProperties"}
_JSON_ONLY |= {"dependentRequired", "dependentSchemas", "unevaluatedProperties"}
Schema = Mapping[str, Any]


class ReplyGrammar:
    """Collects the rules of one grammar. Its methods return Lark expressions."""

    def __init__(
        self,
        form: ReplyFormat,
        special_token: Callable[[str], int | None],
        stop_tokens: Sequence[int],
    ) -> None:
        """`special_token` gives the id of a tag that a grammar cannot match as text."""
        self._format = form
        self._special_token = special_token
        self._stop_tokens = stop_tokens
        self._rules: list[str] = []

    def finish(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def reasoning(self, is_open: bool) -> str:
        opening, closing = self._format.reasoning
        thought = rf"{self.until(closing)} /\n{{1,2}}/?"
        if is_open:
            return thought
        return f"({self.until(_after_role(opening), '')} {thought})?"

    def content(self, rule: str) -> str:
        return f"{self._content_opening()} {self.define(rule)} {self._content_closing()}"

    def calls(self, tools: Sequence[Tool], is_single: bool) -> str:
        assert self._format.calls
        space = _SPACE if self._format.calls.opening.startswith("\n") else ""
        return f"{space} {self._calls(tools, is_single, self.text)}"

    def content_or_calls(self, tools: Sequence[Tool], is_single: bool) -> str:
        """Any text, in which a call is held to its schema from the moment that it opens."""
        form = self._format
        assert form.calls
        closing = self._content_closing()
        if form.content_openings:
            calls = self.define(self.calls(tools, is_single))
            return f"({self._content_opening()} {_ANY} {closing} {calls}? | {calls})"
        if form.calls.is_bare:  # Only a tool's name tells a call from an answer in JSON.
            calls = self._calls(tools, is_single, lambda opening: self.until(opening, ""))
            return f"({_ANY} | {calls})"
        opening = form.calls.opening.lstrip()
        tag = TAG.match(opening)
        trigger = tag[0] if tag else re.split(f"[{''.join(SLOTS)}]", opening)[0]
        before = self.until(trigger)
        calls = self._calls(
            tools, is_single, lambda each: self.text(each.lstrip().removeprefix(trigger))
        )
        return f"({_ANY} {closing} | {before} {calls})"

    def _content_opening(self) -> str:
        openings = self._format.content_openings
        return _either([self.text(_after_role(each)) for each in openings]) if openings else ""

    def _content_closing(self) -> str:
        closing = self._before_stop(self._format.content_closing)
        return f"({self.text(closing)})?" if closing else ""

    def _calls(self, tools: Sequence[Tool], is_single: bool, opens: Callable[[str], str]) -> str:
        syntax = self._format.calls
        assert syntax
        if len(dumps([tool.get("parameters") for tool in tools])) > MAX_GRAMMAR_LENGTH:
            raise SharkrunError(
                f"the tools' parameters are over the limit of {MAX_GRAMMAR_LENGTH} characters",
                param="tools",
            )
        arguments = {tool["name"]: self.define(self._arguments(syntax, tool)) for tool in tools}

        def call(markups: Sequence[str], write: Callable[[str], str]) -> str:
            options = [
                f"{write(markup.replace(NAME, name))} {rule}"
                for name, rule in arguments.items()
                for markup in markups
            ]
            return self.define(" | ".join(options))

        openings = [syntax.opening, *(() if syntax.is_bare else syntax.other_openings)]
        rule = call([each.lstrip("\n") for each in openings], opens)
        if syntax.between and not is_single:
            rule += f" {call([syntax.between], self.text)}{{0,{MAX_CALLS - 1}}}"
        closing = self._before_stop(syntax.closing)
        return f"{rule} {_either([self.text(closing), self.text(closing.rstrip())])}"

    def _before_stop(self, markup: str) -> str:
        """Cuts markup at an end token, which llguidance allows wherever a grammar may end."""
        for tag in TAG.finditer(markup):
            if self._special_token(tag[0]) in self._stop_tokens:
                return markup[: tag.start()]
        return markup

    def _arguments(self, syntax: CallFormat, tool: Tool) -> str:
        schema = _closed({"type": "object", **(tool.get("parameters") or {"properties": {}})})
        if not syntax.parameters:
            return json_rule(as_strict(schema) if tool.get("strict") else schema)
        return _ParameterRules(self, syntax.parameters, tool, schema).arguments()

    def define(self, expression: str, attributes: str = "") -> str:
        name = self.reserve()
        self.assign(name, expression, attributes)
        return name

    def reserve(self) -> str:
        """Returns the name of a new rule, which `assign` has to be given."""
        if len(self._rules) >= _MAX_RULES:
            raise SharkrunError(f"the tools need over {_MAX_RULES} grammar rules", param="tools")
        self._rules.append("")
        return f"rule{len(self._rules) - 1}"

    def assign(self, name: str, expression: str, attributes: str = "") -> None:
        self._rules[int(name.removeprefix("rule"))] = f"{name}{attributes}: {expression}"

    def text(self, markup: str) -> str:
        return " ".join(self._terminals(markup)) or '""'

    def until(self, markup: str, before: str = _ANY) -> str:
        """Text that matches the regex `before`, and ends at the first appearance of markup."""
        first, *rest = self._terminals(markup)
        is_padding = bool(before and rest) and not first.replace("\\n", "").strip('" ')
        if first.startswith('"') and not is_padding:
            return " ".join([self.define(f"{before} {first}", "[lazy]"), *rest])
        if is_padding:  # The greedy regex would take it, so the two are one terminal.
            return " ".join([f"{before[:-1]}{first[1:-1]}/", *rest])
        return " ".join([before, first, *rest])

    def _terminals(self, markup: str) -> list[str]:
        terminals = []
        text = ""
        for atom in atoms(markup):
            token = self._special_token(atom) if TAG.fullmatch(atom) else None
            if token is None and atom not in (KEY, *_SLOT_RULES):
                text += atom
                continue
            terminals += [literal(text)] if text else []
            terminals.append(_SLOT_RULES.get(atom, _ANY_KEY) if token is None else f"<[{token}]>")
            text = ""
        return terminals + ([literal(text)] if text else [])


class _ParameterRules:
    """Writes the rules for one tool's arguments, where those are not JSON."""

    def __init__(self, grammar: ReplyGrammar, syntax: Parameters, tool: Tool, root: Schema) -> None:
        self._grammar = grammar
        self._syntax = syntax
        self._tool = tool
        self._root = root
        self._literals: dict[str, str] = {}  # Rules by schema, since a schema may hold itself.

    def arguments(self) -> str:
        syntax = self._syntax
        value = self._literal if syntax.quote else self._bare
        options = options_of(self._root, self._root)
        return _either([self._members(each, syntax.first, syntax.later, value) for each in options])

    def _members(self, schema: Schema, first: str, later: str, value: Callable[[Any], str]) -> str:
        """An object's members, in the schema's order, each after markup that holds its key."""
        grammar = self._grammar
        self._check(schema)
        listed = schema.get("properties")
        required = schema.get("required")
        required = [*map(str, required)] if isinstance(required, list) else []
        others = schema.get("additionalProperties", not isinstance(listed, dict))
        listed = dict(listed) if isinstance(listed, dict) else {}
        listed |= {key: others for key in required if key not in listed}
        start = rest = '""'  # What may follow, with no member before it and with some.
        if others is not False and not listed:
            rest = grammar.define(f"({grammar.text(later)} {value(others)})*")
            start = grammar.define(f"({grammar.text(first)} {value(others)} {rest})?")
        keys = sorted(listed, key=str.lower) if self._syntax.is_sorted else list(listed)
        for key in reversed(keys):
            rule = grammar.define(f"{value(listed[key])} {rest}")
            as_first = f"{grammar.text(first.replace(KEY, key))} {rule}"
            as_later = f"{grammar.text(later.replace(KEY, key))} {rule}"
            start = grammar.define(as_first if key in required else f"{as_first} | {start}")
            rest = grammar.define(as_later if key in required else f"{as_later} | {rest}")
        return start

    def _bare(self, schema: Any) -> str:
        """A value and its closing. A string has no quotes, and anything else is JSON."""
        grammar = self._grammar
        closing = self._syntax.closing
        rules = []
        for option in options_of(schema, self._root):
            kind = option.get("type", "string")
            values = option.get("enum", {"boolean": [True, False], "null": [None]}.get(str(kind)))
            if isinstance(values, list):
                texts = [self._syntax.write(each) for each in values]
                texts += [repr(each) for each in values if isinstance(each, bool | None)]
                rules += [grammar.text(text + closing) for text in texts]
            elif kind != "string":
                rules.append(f"{self._json(option)} {grammar.text(closing)}")
            elif (characters := self._characters(option)) != _ANY:
                rules.append(grammar.until(closing, characters))
            else:  # It covers every other option.
                return grammar.until(closing.lstrip())
        return _either(rules)

    def _literal(self, schema: Any) -> str:
        key = dumps(schema)
        if key not in self._literals:
            name = self._literals[key] = self._grammar.reserve()
            rules = [self._option(option) for option in options_of(schema, self._root)]
            self._grammar.assign(name, _either(rules))
        return self._literals[key]

    def _option(self, schema: Schema) -> str:
        grammar = self._grammar
        syntax = self._syntax
        is_python = syntax.quote in PYTHON_QUOTES
        kind = schema.get("type")
        values = schema.get("enum", {"boolean": [True, False], "null": [None]}.get(str(kind)))
        if isinstance(values, list):
            texts = [*map(syntax.write, values), *(map(repr, values) if is_python else ())]
            return _either([*map(grammar.text, texts)])
        if kind is None:
            return _either([self._literal({**schema, "type": each}) for each in _TYPES])
        if kind == "string" and not is_python:
            characters = self._characters(schema)
            return f"{grammar.text(syntax.quote)} {grammar.until(syntax.quote, characters)}"
        if kind == "string" and not {"pattern", "format", "minLength", "maxLength"} & schema.keys():
            return rf"""({self._json(schema)} | /'([^'\\]|\\.)*'/)"""
        comma = ", " if is_python else ","
        if kind == "array":
            return f'"[" {self._items(schema, comma)} "]"'
        if kind == "object":
            key = syntax.nested_key(KEY)
            members = self._members(schema, key, comma + key, self._literal)
            if is_python:
                key = f"'{KEY}': "
                members += f" | {self._members(schema, key, comma + key, self._literal)}"
            return f'"{{" ({members}) "}}"'
        return self._json(schema)

    def _items(self, schema: Schema, comma: str) -> str:
        self._check(schema)
        least, most = (_count(schema, keyword) for keyword in ("minItems", "maxItems"))
        if most == 0:
            return '""'
        item = self._literal(schema.get("items", {}))
        count = f"{{{max((least or 0) - 1, 0)},{most - 1 if most else ''}}}"
        items = item if most == 1 else f"{item} ({literal(comma)} {item}){count}"
        return items if least else f"({items})?"

    def _characters(self, schema: Schema) -> str:
        """Returns a regex for a string that has no escapes."""
        self._check(schema)
        least, most = (_count(schema, keyword) for keyword in ("minLength", "maxLength"))
        has_length = bool(least) or most is not None
        if isinstance(given := schema.get("pattern"), str):
            pattern, is_exact = widen(given)
            is_anchored = pattern.startswith("^") and pattern.endswith("$")
            if is_anchored and not re.search(r"(?<![\\\[])[$^]", pattern[1:-1]):
                if has_length or not is_exact:
                    self._relax("pattern")
                return regex_rule(f"(?:{pattern[1:-1]})")
            self._relax("pattern")
        return f"/(?s:.{{{least or 0},{'' if most is None else most}}})/" if has_length else _ANY

    def _json(self, schema: Schema) -> str:
        shared = {key: self._root[key] for key in ("$defs", "definitions") if key in self._root}
        whole = {**shared, **schema}
        return self._grammar.define(
            json_rule(as_strict(whole) if self._tool.get("strict") else whole)
        )

    def _check(self, schema: Schema) -> None:
        for keyword in sorted(_JSON_ONLY & schema.keys()):
            self._relax(keyword)

    def _relax(self, keyword: str) -> None:
        if self._tool.get("strict"):
            raise SharkrunError(
                f"the tool {self._tool['name']} is strict, but its {keyword} cannot be enforced "
                "in this model's format of calls: remove one or the other",
                param="tools",
            )


def _after_role(markup: str) -> str:
    """Puts a space before markup that goes on with a message's header, such as `to=user<|x|>`."""
    return f" {markup}" if markup[0].isalpha() and TAG.search(markup) else markup


def _count(schema: Schema, keyword: str) -> int | None:
    count = schema.get(keyword)
    return count if type(count) is int and count >= 0 else None


def _either(expressions: Sequence[str]) -> str:
    return f"({' | '.join(dict.fromkeys(expressions))})"


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """Closes the schema of a tool's arguments to properties that it does not list."""
    listed = schema.get("properties")
    required = schema.get("required", [])
    is_plain = not {"$ref", "allOf", "anyOf", "oneOf"} & schema.keys()
    if is_plain and isinstance(listed, dict) and isinstance(required, list):
        requires_unlisted = any(str(name) not in listed for name in required)
        schema.setdefault("additionalProperties", requires_unlisted)
    return schema
