"""Finds how a model writes replies, by rendering probe messages through its chat template.

A probe has known words for the content, the reasoning, names, keys and values. Whatever lies
between them is markup. A format counts as found only if it parses the probes back.
"""

import itertools
import json
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from sharkrun.errors import SharkrunError
from sharkrun.text import formats
from sharkrun.text.formats import END_THINK, HARMONY, THINK, CallFormat, Parameters, ReplyFormat
from sharkrun.text.history import HistoryRules
from sharkrun.text.markup import (
    ID,
    INDEX,
    KEY,
    NAME,
    TAG,
    atoms,
    common_prefix,
    common_suffix,
    labelled,
)
from sharkrun.text.messages import Message
from sharkrun.text.reply import ReplyParser
from sharkrun.text.response_template import Declared

Render = Callable[[list[Message], dict[str, Any]], str]
_MAX_SECONDS = 5  # Of CPU time, after which no more probes are rendered.
_MAX_REPLY = 4096  # Characters of a probe's reply.
_MAX_CLOSING = 80  # Characters. Any more after the content are not the model's.
_QUESTION, _CONTENT, _REASONING = "ProbeQuestion", "ProbeContent", "ProbeReasoning"
_NAMES = ("probe_first", "probe_second")
_IDS = ("probeid0a", "probeid0b")  # Mistral's templates want nine letters and digits.
_A, _B, _TEXT, _OTHER_TEXT, _NUMBER = "probe_a", "probe_b", "ProbeText", "ProbeOther", 7351
_AWKWARD = f'{_TEXT} "a" <b>\n&c {_OTHER_TEXT}'
_NESTED = [_NUMBER, True, {"key": _OTHER_TEXT}]
_PROPERTIES = {
    _A: {"type": "string", "description": "A"},
    _B: {"type": "array", "description": "B"},
}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": [_A]}
_DECLARED = "from the response_template"
_THINKING = dict.fromkeys(formats.THINKING_SWITCHES, True)
# For templates that list tools but never write a call: a tag that gives the format away.
_TELLTALES = {
    "<tool_call>": "hermes",
    "<|python_tag|>": "llama",
    "ipython": "llama",
    "<|tool_list_start|>": "lfm2",
    "<|tool_call_start|>": "lfm2",
}


@dataclass(frozen=True)
class Findings:
    """What is known of a template and its model."""

    reply: ReplyFormat
    origin: str  # Where the format of calls came from. It is empty if there is none.
    knows_reasoning: bool
    lists_tools: bool
    history: HistoryRules
    declares_reasoning: bool = False  # Whether its tags are from the response_template.

    @property
    def calls(self) -> CallFormat:
        return self.reply.calls or formats.HERMES

    def describe(self) -> dict[str, str]:
        """Returns the rows that `sharkrun inspect` shows."""
        calls = "no format found: the model is asked for Hermes JSON (see --tool-format)"
        if self.origin:
            calls = f"{self.calls.describe()} ({self.origin})"
        reasoning = labelled(" ... ".join(self.reply.reasoning))
        if self.declares_reasoning:
            reasoning += f" ({_DECLARED})"
        return {
            "tool calls": calls,
            "reasoning": reasoning if self.knows_reasoning else "not found",
        }


class _NotFoundError(Exception):
    """The template refuses a probe, or does not show what was looked for."""


def infer(
    render: Render, source: str, has_token: Callable[[str], bool], name: str, declared: Declared
) -> Findings:
    """Probes a template. What is `declared` overrules it, and a `name` of `formats.NAMED` both."""
    prober = _Prober(render)
    writes_calls = prober.find_history_rules()
    reply = ReplyFormat()
    knows_reasoning = END_THINK in source
    with suppress(_NotFoundError):
        if tags := prober.reasoning_tags():
            reply = ReplyFormat(reasoning=tags)
            knows_reasoning = True
        reply = prober.with_content_markup(reply)
    lists_tools = prober.lists_tools()
    origin = ""
    if all(tag in source for tag in ("<|channel|>", "<|message|>", "<|call|>")):
        reply, origin, knows_reasoning = HARMONY, "Harmony", True
    elif writes_calls:
        with suppress(_NotFoundError):
            reply, origin = prober.with_calls(reply), "from the chat template"
    elif lists_tools:
        for tag, known in _TELLTALES.items():
            if not origin and (tag in source or (known == "lfm2" and has_token(tag))):
                reply = replace(reply, calls=formats.NAMED[known])
                origin = f"assumed from the model's {tag}"
    inferred, reply = reply, declared.over(reply)
    knows_reasoning = knows_reasoning or bool(declared.reasoning)
    if declared.calls:
        is_shown = writes_calls and reply.calls == inferred.calls
        origin = f"{_DECLARED}, laid out as in the chat template" if is_shown else _DECLARED
    if name:
        reply, origin = replace(reply, calls=formats.NAMED[name]), "from --tool-format"
    history = prober.history
    if not origin:
        reply = replace(reply, calls=formats.HERMES)
    elif not writes_calls and not prober.reads_calls():
        history = replace(history, as_content=reply.calls)
    lists_tools = lists_tools and bool(origin)
    return Findings(reply, origin, knows_reasoning, lists_tools, history, bool(declared.reasoning))


def _calling(*arguments: dict[str, Any], **more: str) -> Message:
    calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": each}}
        for call_id, name, each in zip(_IDS, _NAMES, arguments, strict=False)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls, **more}


def _reasoning_fields() -> dict[str, str]:
    return dict.fromkeys(("reasoning_content", "thinking", "reasoning"), _REASONING)


def _split(text: str, *words: str) -> list[str]:
    """Returns what comes before, between and after some words."""
    parts = []
    for word in words:
        before, found, text = text.partition(word)
        if not found:
            raise _NotFoundError
        parts.append(before)
    return [*parts, text]


def _with_slots(text: str) -> str:
    text = re.sub("|".join(_IDS), ID, re.sub("|".join(_NAMES), NAME, text))
    return "".join(INDEX if atom in ("0", "1", "2") else atom for atom in atoms(text))


class _Prober:
    def __init__(self, render: Render) -> None:
        self._render = render
        self._deadline = time.thread_time() + _MAX_SECONDS
        self._tools = [
            {"type": "function", "function": {"name": n, "description": n, "parameters": _SCHEMA}}
            for n in _NAMES
        ]
        self.history = HistoryRules()
        self._prompt = self._try([], add_generation_prompt=True)
        self._end_of_turn = ""

    def _try(self, replies: list[Message], **variables: Any) -> str:
        """Returns what follows the question, or nothing if the template refuses."""
        return self._try_whole(replies, **variables).rpartition(_QUESTION)[2][:_MAX_REPLY]

    def _try_whole(self, replies: list[Message], **variables: Any) -> str:
        messages = [{"role": "user", "content": _QUESTION}, *self.history.apply(replies)]
        defaults = {"tools": self._tools, "add_generation_prompt": False, **_THINKING}
        with suppress(SharkrunError):
            if time.thread_time() < self._deadline:
                return self._render(messages, defaults | variables)
        return ""

    def _reply(self, message: Message) -> str:
        """Returns the text of a message, from where it departs from the generation prompt."""
        text = self._try([message])
        text = text.removeprefix(common_prefix(text, self._prompt))
        # Some templates open another turn even when they are not asked to.
        return text.removesuffix("".join(atoms(self._prompt)[1:]))

    def lists_tools(self) -> bool:
        return _NAMES[1] in self._try_whole([], add_generation_prompt=True)

    def reads_calls(self) -> bool:
        """Says whether the template writes anything at all for a call."""
        text = self._try([_calling({_A: _TEXT})])
        return bool(text) and text != self._try([{"role": "assistant", "content": ""}])

    def find_history_rules(self) -> bool:
        """Finds the form in which the template takes calls. Returns False if it writes none."""
        call = _calling({_A: _TEXT})
        for reasoning, no_content, as_text in itertools.product((False, True), repeat=3):
            self.history = HistoryRules(as_text, no_content, reasoning)
            text = self._try([call])
            if _NAMES[0] in text and _TEXT in text and repr({_A: _TEXT}) not in text:
                break
        else:
            self.history = HistoryRules()
            return False
        rules = self.history
        self.history = replace(rules, needs_null_content=True)
        with_null = self._try([call])
        self.history = rules
        if _TEXT in with_null and text.startswith(with_null) and TAG.search(text[len(with_null) :]):
            no_content = True  # Any content, even none, would be written as another turn.
        long_id = call | {"tool_calls": [call["tool_calls"][0] | {"id": "call_" + "0" * 24}]}
        everything = self._try([call | _reasoning_fields() | {"content": _CONTENT}])
        bare = [{"type": "function", "function": {"name": _NAMES[0]}}]
        self.history = replace(
            self.history,
            needs_short_ids=not self._try([long_id]),
            needs_single_calls=_OTHER_TEXT not in self._try([_calling({}, {_A: _OTHER_TEXT})]),
            needs_one_text=not everything,
            needs_null_content=no_content or (bool(everything) and _TEXT not in everything),
            needs_whole_tools=not self._try([], tools=bare, add_generation_prompt=True),
        )
        return True

    def reasoning_tags(self) -> tuple[str, str] | None:
        answer = {"role": "assistant", "content": _CONTENT}
        chunks = [{"type": "thinking", "thinking": _REASONING}, {"type": "text", "text": _CONTENT}]
        for message in (
            answer | _reasoning_fields(),
            answer | {"content": chunks},
            _calling({_A: _TEXT}, **_reasoning_fields()),
        ):
            before, found, after = self._try([message]).partition(_REASONING)
            first_tag = TAG.match(after.lstrip())
            if not found or not first_tag:
                continue
            closing = first_tag[0]
            if _CONTENT in after:
                closing = after.partition(_CONTENT)[0].strip()
                plain = self._reply(answer).partition(_CONTENT)[0].strip()
                if not plain.endswith(closing):
                    closing = closing.removesuffix(common_suffix(closing, plain)).strip()
            if closing == END_THINK:
                return THINK, END_THINK
            opening = self._reasoning_opening(before, closing)
            return (opening, closing) if opening and closing else None
        return None

    def _reasoning_opening(self, before: str, closing: str) -> str:
        shared = common_prefix(before, self._prompt)
        for text in (before, self._prompt):
            opening = text.removeprefix(shared).strip()
            if opening and opening != closing:
                return opening
        for tag in reversed([*TAG.finditer(before)]):  # The prompt itself opens the reasoning.
            if before[tag.start() :].strip() not in closing:
                return before[tag.start() :].strip()
        return ""

    def with_content_markup(self, form: ReplyFormat) -> ReplyFormat:
        before, after = _split(self._reply({"role": "assistant", "content": _CONTENT}), _CONTENT)
        opening = _without_reasoning(before, form).strip()
        tags = [*TAG.finditer(after)]
        is_wrapped = bool(TAG.search(opening)) or len(TAG.findall(form.reasoning[1])) > 1
        closing = after[: tags[-1].start()] if tags and is_wrapped else ""
        if len(closing) > _MAX_CLOSING:
            raise _NotFoundError
        self._end_of_turn = after.removeprefix(closing).strip()
        openings = (opening,) if TAG.search(opening) else ()
        return replace(form, content_openings=openings, content_closing=closing.strip())

    def _calls(self, form: ReplyFormat, *arguments: dict[str, Any]) -> str:
        """Returns the text of calls alone, with slots for their names and ids."""
        text = _without_reasoning(self._without_end(self._reply(_calling(*arguments))), form)
        for opening in form.content_openings:
            text = text.removeprefix(opening + form.content_closing)
        return _with_slots(text)

    def _without_end(self, text: str) -> str:
        end = self._end_of_turn
        return text.rpartition(end)[0] if end and text.rstrip().endswith(end) else text

    def with_calls(self, form: ReplyFormat) -> ReplyFormat:
        one = {_A: _TEXT}
        text = self._calls(form, one)
        parameters = None
        if match := re.search(rf'\{{\s*"{_A}":\s*"{_TEXT}"\s*\}}', text):
            opening, closing = _split(text, match[0])
        else:
            opening, parameters, closing = self._parameters(form, text)
        if NAME not in opening or (self._end_of_turn and self._end_of_turn in opening):
            raise _NotFoundError
        between = None
        if not self.history.needs_single_calls:
            arguments = text[len(opening) : len(text) - len(closing)]
            _, between, closing = _split(self._calls(form, one, one), arguments, arguments)
            if NAME not in between:
                raise _NotFoundError
        form = self._with_content_beside(form, CallFormat(opening, between, closing, parameters))
        self._check(form, 2 if between else 1)
        return form

    def _with_content_beside(self, form: ReplyFormat, calls: CallFormat) -> ReplyFormat:
        """Adds the calls, and any markup that content has only in a reply with calls."""
        form = replace(form, calls=calls)
        text = self._without_end(self._reply(_calling({_A: _TEXT}, content=_CONTENT)))
        before, found, after = _with_slots(_without_reasoning(text, form)).partition(_CONTENT)
        if not found:
            return form
        if NAME in before:  # The template puts content last.
            return replace(form, beside_calls=after.strip())
        opening = before.strip()
        gap = after.partition(calls.opening.strip())[0].strip()
        if opening and (TAG.search(opening) or calls.is_bare):
            openings = tuple(dict.fromkeys([*form.content_openings, opening]))
            form = replace(form, content_openings=openings)
        if gap and calls.is_bare:
            return replace(form, calls=replace(calls, other_openings=(gap + calls.opening,)))
        if form.content_openings and not form.content_closing:
            return replace(form, content_closing=gap)
        return form if gap == form.content_closing else replace(form, beside_calls=gap)

    def _parameters(self, form: ReplyFormat, text: str) -> tuple[str, Parameters, str]:
        """Returns the markup before a call's parameters, their syntax, and the markup after."""
        head, infix, tail = _split(text, _A, _TEXT)
        _, number_infix, number_tail = _split(self._calls(form, {_A: _NUMBER}), _A, str(_NUMBER))
        middle = _split(self._calls(form, {_A: _TEXT, _B: _OTHER_TEXT}), _TEXT, _B)[1]
        reverse = self._calls(form, {_B: _OTHER_TEXT, _A: _TEXT})
        quote = closing = ""
        if infix != number_infix and tail == infix.removeprefix(number_infix) + number_tail:
            quote = infix.removeprefix(number_infix)
            infix = number_infix
        else:
            closing = common_prefix(tail, middle).rstrip()
            if not closing or len(atoms(infix)) != len(atoms(number_infix)):
                raise _NotFoundError
            pairs = zip(atoms(infix), atoms(number_infix), strict=True)
            infix = "".join(one if one == other else ID for one, other in pairs)  # It has the type.
        middle = middle.removeprefix(quote + closing)
        opening = head.removesuffix(common_suffix(head, middle)).rstrip()
        first = head.removeprefix(opening) + KEY + infix
        is_sorted = reverse.find(_A) < reverse.find(_B)
        wrapper = None
        before, found, after = self._calls(form, {_A: _AWKWARD}).partition(_AWKWARD)
        if closing and found and after != tail:
            wrapper = (before.removeprefix(text.partition(_TEXT)[0]), after.removesuffix(tail))
        parameters = Parameters(first, middle + KEY + infix, closing, quote, is_sorted, wrapper)
        return opening, parameters, tail.removeprefix(quote + closing)

    def _check(self, form: ReplyFormat, num_calls: int) -> None:
        """Parses harder probes than those that the format came from."""
        arguments: list[dict[str, Any]] = [{_A: _AWKWARD, _B: _NESTED}, {_A: str(_NUMBER)}]
        del arguments[num_calls:]
        for content in ("", _CONTENT):
            text = self._without_end(self._reply(_calling(*arguments, content=content)))
            if content and not text:
                continue
            text = _without_reasoning(text, form)
            parser = ReplyParser(False, form, dict.fromkeys(_NAMES, _SCHEMA))
            calls: list[str] = []
            others = ""
            for kind, piece in parser.add(text, is_last=True):
                if kind == "name":
                    calls.append("")
                elif kind == "arguments":
                    calls[-1] += piece
                else:
                    others += piece
            try:
                is_same = [*map(json.loads, calls)] == arguments
            except ValueError:
                is_same = False
            if others.strip() not in ("", content) or not (
                is_same or (content and _TEXT not in text)
            ):
                raise _NotFoundError


def _without_reasoning(text: str, form: ReplyFormat) -> str:
    """Removes the empty reasoning that a template writes at the start of a reply."""
    for tag in form.reasoning:
        if text.lstrip().startswith(tag):
            text = text.lstrip().removeprefix(tag)
    return text
