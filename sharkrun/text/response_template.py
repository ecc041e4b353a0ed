"""Reads the format of replies that a checkpoint declares, as transformers' `response_template`.

That is a parser's description. It names the fields of a message, and gives for each the markup that
opens and closes it, the syntax between them, and a `transform` that arranges the parsed parts.
Each field here becomes part of a `ReplyFormat`, or is left out with a reason.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from sharkrun.text.formats import LFM2, CallFormat, Parameters, ReplyFormat, dumps
from sharkrun.text.markup import KEY, NAME, SLOTS, SPACE, atoms
from sharkrun.text.messages import REASONING_KEYS
from sharkrun.text.regex_markup import MAX_ALTERNATIVES, InexpressibleError, markups_of
from sharkrun.text.reply import ReplyParser

MAX_LENGTH = 1 << 14  # Characters, as JSON.
_MAX_MARKUP = 256  # Characters of one markup or pattern.
_VALUE = "\ue00f"  # The slot of a parameter's value, at which its pattern is cut in two.
_PROBES: list[dict[str, Any]] = [
    {"name": "first", "arguments": {"a": "some text", "b": 7}},
    {"name": "second", "arguments": {"a": "more"}},
]
_PROBE_SCHEMA = {"properties": {"a": {"type": "string"}, "b": {"type": "integer"}}}
Json = Mapping[str, Any]


@dataclass
class Declared:
    """The parts of a reply's format that a `response_template` gives."""

    calls: CallFormat | None = None
    reasoning: tuple[str, str] | None = None
    content_openings: tuple[str, ...] = ()
    content_closing: str = ""
    problems: list[str] = field(default_factory=list)  # A sentence for each part that is left out.

    def over(self, inferred: ReplyFormat) -> ReplyFormat:
        """Puts these parts in place of those that the chat template shows.

        A parser's description leaves out whatever it can skip, such as whitespace and ids. The
        grammar needs those too, so an inferred part stays if it has all of the declared markup.
        """
        form = inferred
        if self.reasoning and not all(map(_is_within, self.reasoning, form.reasoning)):
            form = replace(form, reasoning=self.reasoning)
        pairs = ((one, other) for one in self.content_openings for other in form.content_openings)
        if self.content_openings and not any(_is_within(*pair) for pair in pairs):
            form = replace(
                form, content_openings=self.content_openings, content_closing=self.content_closing
            )
        if self.calls and not (form.calls and _is_same_syntax(self.calls, form.calls)):
            form = replace(form, calls=self.calls, beside_calls="")
        return form


def read(template: Any) -> Declared:
    """Takes a `response_template` as JSON gave it, or None. It never raises for a bad one."""
    declared = Declared()
    if template is None:
        return declared
    try:
        fields = _fields(template)
    except InexpressibleError as error:
        declared.problems.append(f"The response_template is not used: {error}")
        return declared
    for name, spec in fields.items():
        try:
            _add_field(declared, name, _object(spec, "it"))
        except InexpressibleError as error:
            declared.problems.append(f"The response_template's {name[:40]!r} is not used: {error}")
    return declared


def is_storable(template: Any) -> bool:
    """Whether a bundle keeps it. A later sharkrun may read more of it than this one."""
    return isinstance(template, dict) and len(dumps(template)) <= MAX_LENGTH


def _fields(template: Any) -> Json:
    if not is_storable(template):
        raise InexpressibleError(f"it is not an object of at most {MAX_LENGTH} characters")
    if template.get("version", 1) != 1:
        raise InexpressibleError("only version 1 is known")
    _only(template, "version", "defaults", "fields", "start_anchor", "start_anchor_pattern")
    return _object(template.get("fields"), "its fields")


def _add_field(declared: Declared, name: str, spec: Json) -> None:
    common = ("open", "open_pattern", "close", "close_pattern", "content", "repeats", "optional")
    if name == "tool_calls":
        _only(spec, *common, "content_args", "transform", "transform_each")
        declared.calls = _checked(_calls(spec))
        return
    if name not in ("content", *REASONING_KEYS):
        raise InexpressibleError("a reply has only reasoning, content and tool calls")
    _only(spec, *common, "content_args", "join")
    if spec.get("content", "text") != "text":
        raise InexpressibleError("its content is not text")
    openings = _tags(spec, "open")
    if name != "content":
        opening = _one(openings, "opening")
        declared.reasoning = (opening, _one(_tags(spec, "close"), "closing"))
    elif openings:  # Else it is all the other text, and what closes it is the end of the turn.
        closings = _tags(spec, "close")
        declared.content_closing = _one(closings, "closing") if closings else ""
        declared.content_openings = tuple(openings)


def _calls(spec: Json) -> CallFormat:
    syntax = spec.get("content", "text")
    options = _object(spec.get("content_args", {}), "its content_args")
    name, arguments = _sources(spec)
    is_captured = arguments == "content" and not spec.get("transform_each")
    openings = [
        each.lstrip() for each in _markups(spec, "open", {name: NAME} if is_captured else {})
    ]
    closings = _markups(spec, "close", {})
    closing = _one(closings, "closing").strip() if closings else ""
    if not openings or not all(openings):
        raise InexpressibleError("no markup opens it")
    if is_captured and not all(NAME in each for each in openings):
        raise InexpressibleError("its opening does not have the tool's name")

    if is_captured and syntax == "json":
        body = _json_arguments(options)
    elif is_captured and syntax == "xml-inline":
        body = CallFormat("", None, SPACE, _tagged_parameters(options))
    elif syntax == "json":
        _only(options, "allow_non_json")
        body = _json_calls(name, arguments, bool(spec.get("transform_each")))
    elif syntax == "python-call-list" and (name, arguments) == ("name", "arguments"):
        body = replace(LFM2, opening=f"[{NAME}(", closing=")]")
    else:
        raise InexpressibleError(f"calls are not read as {str(syntax)[:40]!r} with that transform")

    first, *others = (_joined(each, body.opening) for each in openings)
    closing = _joined(body.closing, closing)
    between = body.between or (_joined(closing, first) if spec.get("repeats") else None)
    return CallFormat(first, between, closing, body.parameters, tuple(others))


def _sources(spec: Json) -> tuple[str, str]:
    """Returns the placeholders from which the transform takes a call's name and its arguments."""
    function = _object(spec.get("transform"), "its transform").get("function")
    if function == "{content}" and not spec.get("transform_each"):
        return "content.name", "content.arguments"
    function = _object(function, "its transform's function")
    name, arguments = (
        re.fullmatch(r"\{([\w.]+)\}", str(function.get(key))) for key in ("name", "arguments")
    )
    if not name or not arguments:
        raise InexpressibleError("its transform does not take a name and arguments from the text")
    return name[1], arguments[1]


def _json_arguments(options: Json) -> CallFormat:
    """Arguments are JSON, or like it with bare keys and a quote of the model's own."""
    _only(options, "allow_non_json", "unquoted_keys", "string_delims")
    match options.get("string_delims") or [], bool(options.get("unquoted_keys")):
        case [], False:
            return CallFormat(SPACE, None, SPACE)
        case [[str(quote), str(closing)]], True if quote == closing and quote.startswith("<"):
            return CallFormat("{", None, "}", Parameters(f"{KEY}:", f",{KEY}:", quote=quote))
    raise InexpressibleError("bare keys have to come with one tag that opens and closes strings")


def _json_calls(name: str, arguments: str, is_list: bool) -> CallFormat:
    """A call is a JSON object with its name and arguments. Several may be in a list."""
    prefix = "" if is_list else r"content\."
    name_key, arguments_key = (re.fullmatch(rf"{prefix}(\w+)", each) for each in (name, arguments))
    if not name_key or not arguments_key:
        raise InexpressibleError("a call's name and arguments are not members of one object")
    start = f'{{"{name_key[1]}": "{NAME}", "{arguments_key[1]}": '
    if is_list:
        return CallFormat(f"[{SPACE}{start}", f"}},{SPACE}{start}", f"}}{SPACE}]")
    return CallFormat(start, None, "}")


def _tagged_parameters(options: Json) -> Parameters:
    """Each value is bare text between tags. The tool's schema gives its type."""
    _only(options, "tag_pattern", "value_parser", "value_parser_by")
    match options.get("value_parser"):
        case None | {"name": "text"} | {"name": "json", "args": {"allow_non_json": True}}:
            pass
        case _:
            raise InexpressibleError("its value_parser does not take bare text")
    regex = _short(options.get("tag_pattern"), "its tag_pattern")
    markup = _one(markups_of(regex, {"key": KEY, "value": _VALUE}), "tag_pattern").strip()
    before, _, after = markup.partition(_VALUE)
    if KEY not in before or before.endswith(KEY) or not after or {*SLOTS} & {*after}:
        raise InexpressibleError("its tag_pattern is not a key and then a value, between markup")
    # Space around a value is a line break, which the parser does not insist on.
    before = SPACE + re.sub(f"{SPACE}+$", "\n", before)
    after = re.sub(f"^{SPACE}+", "\n", after)
    if SPACE in after:
        raise InexpressibleError("what closes a value is not fixed text")
    return Parameters(before, before, after)


def _checked(calls: CallFormat) -> CallFormat:
    """Refuses a format whose own calls do not parse back."""
    probes = _PROBES[: 2 if calls.between else 1]
    schemas = {each["name"]: _PROBE_SCHEMA for each in probes}
    pieces = ReplyParser(False, ReplyFormat(calls), schemas).add(calls.write(probes), is_last=True)
    wanted = "".join(each["name"] + dumps(each["arguments"]) for each in probes)
    has_content = any(piece.kind == "content" for piece in pieces)
    if has_content or "".join(piece.text for piece in pieces) != wanted:
        raise InexpressibleError("its markup does not tell the parts of a call apart")
    return calls


def _markups(spec: Json, end: str, slots: Mapping[str, str]) -> list[str]:
    """Returns the alternatives for one end of a field, which is "open" or "close"."""
    if f"{end}_pattern" in spec:
        return markups_of(_short(spec[f"{end}_pattern"], f"its {end}_pattern"), slots)
    given = spec.get(end, [])
    literals = given if isinstance(given, list) else [given]
    if len(literals) > MAX_ALTERNATIVES:
        raise InexpressibleError(f"its {end} has over {MAX_ALTERNATIVES} alternatives")
    return [_short(each, f"its {end}") for each in literals]


def _tags(spec: Json, end: str) -> list[str]:
    tags = [markup.strip() for markup in _markups(spec, end, {})]
    if not all(tags) or {*SLOTS, SPACE} & {*"".join(tags)}:
        raise InexpressibleError(f"its {end} is not fixed text")
    return tags


def _joined(first: str, second: str) -> str:
    """Joins markup, with any whitespace between, unless a side settles that itself."""
    is_settled = not first or not second or first[-1].isspace() or second[0].isspace()
    return first + second if is_settled else first + SPACE + second


def _is_same_syntax(declared: CallFormat, inferred: CallFormat) -> bool:
    probes = _PROBES[: 2 if declared.between and inferred.between else 1]
    return _is_within(declared.write(probes), inferred.write(probes))


def _is_within(part: str, whole: str) -> bool:
    """Whether `whole` has the tags, words and signs of `part`, in order."""
    remaining = iter(atoms(whole.replace("'", '"')))
    return all(atom in remaining for atom in atoms(part) if not atom.isspace())


def _only(spec: Json, *known: str) -> None:
    if unknown := sorted(spec.keys() - known):
        raise InexpressibleError(f"{unknown[0][:40]!r} is not supported")


def _one(markups: list[str], what: str) -> str:
    if len(markups) != 1:
        raise InexpressibleError(f"it has to have exactly one {what}")
    return markups[0]


def _short(value: Any, what: str) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= _MAX_MARKUP:
        raise InexpressibleError(f"{what} is not text of 1 to {_MAX_MARKUP} characters")
    return value


def _object(value: Any, what: str) -> Json:
    if not isinstance(value, dict):
        raise InexpressibleError(f"{what} is not an object")
    return value
