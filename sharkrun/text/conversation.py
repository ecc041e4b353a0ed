"""Turns a chat, with any tools, into a prompt and the grammar that its reply is held to.

`Engine.chat` and the server's chat route both go through `ChatPrompt`. It needs only a tokenizer,
so it also works at a cluster's ingress, where there is no engine.
"""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from sharkrun.errors import SharkrunError, get_typed, require, require_known
from sharkrun.requests import CONSTRAINTS, Sampling
from sharkrun.text import lark
from sharkrun.text.blame import blaming
from sharkrun.text.formats import END_THINK, THINKING_SWITCHES
from sharkrun.text.messages import Message, plain_message
from sharkrun.text.reply import Reasoning, ReplyParser, reasoning_after
from sharkrun.text.reply_grammar import ReplyGrammar
from sharkrun.text.reply_reader import ReplyReader
from sharkrun.text.tokenizer import Tokenizer
from sharkrun.text.tools import (
    Tool,
    describe_answer,
    describe_tools,
    spell_out_calls,
    with_instructions,
)

MAX_TOOLS = 512
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_NO_EFFORTS = (None, "", "default", "auto")  # How clients leave it to the model.
_READS_A_SWITCH = re.compile(r"\b(enable_thinking|reasoning_effort)\b|\bthinking is\b")
_TOOL_DEFAULTS = {"description": "", "parameters": {"type": "object", "properties": {}}}
_LOG = logging.getLogger(__name__)
Json = dict[str, Any]


class ChatPrompt:
    """A conversation for the model's chat template. Its arguments take OpenAI's forms.

    `encode` renders it, and so has to come before the other methods.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        messages: Sequence[Mapping[str, Any]] | None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        template_variables: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        reasoning_effort: str | None = None,
    ) -> None:
        is_bool = isinstance(continue_final_message, bool)
        require(is_bool, "continue_final_message", continue_final_message, "true or false")
        with blaming("tools"):
            offered = _read_tools(tools)
        with blaming("tool_choice"):
            self._callable, self._must_call = _read_tool_choice(offered, tool_choice)
        self._tokenizer = tokenizer
        self._messages = _read_messages(messages)
        names_one = isinstance(tool_choice, Mapping) and "allowed_tools" not in tool_choice
        self._is_single = names_one or not parallel_tool_calls
        self._shown = offered if self._callable else []
        self._variables = _effort_variables(reasoning_effort) | dict(template_variables or {})
        self._continues = continue_final_message
        if self._continues and self._variables.get("add_generation_prompt"):
            raise SharkrunError(
                "continue_final_message and add_generation_prompt cannot both be true",
                param="continue_final_message",
            )
        self.reasoning: Reasoning  # Where the reply starts. It is known once rendered.

    def encode(self, capacity: int, sampling: Sampling | None = None) -> list[int]:
        """Returns the prompt's tokens, unless they are well over `capacity`.

        A model that may call a tool or answer is told of the JSON Schema in `sampling`.
        """
        text = self.render(capacity, sampling)
        with blaming("messages"):
            return self._tokenizer.encode_chat(text, self._messages, capacity)

    def render(self, capacity: int, sampling: Sampling | None = None) -> str:
        with blaming("messages"):
            found = self._tokenizer.findings
        variables = self._variables
        instructions = []
        if self._shown and found.lists_tools:
            defaults = _TOOL_DEFAULTS if found.history.needs_whole_tools else {}
            described = [
                {"type": "function", "function": {**tool, **defaults, **tool}}
                for tool in self._shown
            ]
            variables = variables | {"tools": described}
        elif self._shown:
            instructions.append(describe_tools(self._shown, found.calls))
            if not found.origin:
                _warn_of_no_format()
        if self._shown and not self._must_call and sampling and sampling.json_schema is not None:
            instructions.append(describe_answer(sampling.json_schema))

        def rewrite(messages: list[Message]) -> list[Message]:
            turns = messages if found.origin else spell_out_calls(messages)
            return with_instructions(turns, instructions)

        with blaming("messages"):
            text = self._tokenizer.render(
                self._messages, variables, capacity, continues=self._continues, rewrite=rewrite
            )
        if self._continues:
            self.reasoning = _reasoning_within(
                plain_message(self._messages[-1])["content"], text, found.reply.reasoning
            )
            return text
        text += self._reasoning_to_skip(text)
        self.reasoning = reasoning_after(text, found.reply.reasoning)
        return text

    def constrain(self, sampling: Sampling) -> Sampling:
        """Widens a request's constraint to the whole reply: any reasoning, then calls or an answer.

        The sampling is returned as it is if the reply is free, or can only be the answer.
        """
        answer = None if self._must_call else lark.answer_rule(sampling)
        if self._must_call or answer:
            is_wrapped = bool(self._tokenizer.findings.reply.content_openings)
            is_answer_alone = not (self._callable or self._may_reason() or is_wrapped)
            return sampling if is_answer_alone else self._with_grammar(sampling, answer)
        if not self._callable or sampling.constraint or sampling.ignore_eos or self._continues:
            return sampling
        try:
            constrained = self._with_grammar(sampling, None)
            self._tokenizer.vocabulary.compile(constrained)  # It is kept for the request.
        except SharkrunError as error:
            if any(tool.get("strict") for tool in self._callable):
                error.param = "tools"
                raise
            _LOG.warning("tool calls are not held to their schemas: %s", error)
            return sampling
        return constrained

    def _with_grammar(self, sampling: Sampling, answer: str | None) -> Sampling:
        tokenizer = self._tokenizer
        grammar = ReplyGrammar(tokenizer.findings.reply, self._special_token, tokenizer.stop_tokens)
        endings = [grammar.content(answer)] if answer else []
        if self._callable:
            write = grammar.calls if answer or self._must_call else grammar.content_or_calls
            try:
                endings.append(write(self._callable, self._is_single))
            except RecursionError as error:
                raise SharkrunError("the tools are nested too deeply", param="tools") from error
        opening = grammar.reasoning(self.reasoning == "open") if self._may_reason() else ""
        text = grammar.finish(f"{opening} ({' | '.join(endings)})")
        constraints: Json = dict.fromkeys(CONSTRAINTS) | {"grammar": text}
        return replace(sampling, **constraints)

    def reply_reader(self) -> ReplyReader:
        """Returns a new reader, for the reply of one choice."""
        schemas = {tool["name"]: tool.get("parameters", {}) for tool in self._callable}
        parser = ReplyParser(self.reasoning == "open", self._tokenizer.findings.reply, schemas)
        return ReplyReader(parser, self._is_single)

    def _reasoning_to_skip(self, text: str) -> str:
        """Returns empty reasoning, if none is wanted and the template has no way to say so."""
        variables = self._variables
        is_unwanted = variables.get("reasoning_effort") == "none"
        if not is_unwanted or any(variables.get(name) for name in THINKING_SWITCHES):
            return ""
        opening, closing = tags = self._tokenizer.reasoning_tags
        space = "\n" if closing == END_THINK else ""
        reasoning = reasoning_after(text, tags)
        if reasoning == "open":
            return f"{space}{closing}{space * 2}"
        has_switch = _READS_A_SWITCH.search(self._tokenizer.template or "")
        has_turn = variables.get("add_generation_prompt", True)
        if (
            reasoning == "possible"
            and self._tokenizer.knows_reasoning
            and has_turn
            and not has_switch
        ):
            return f"{opening}{space * 2}{closing}{space * 2}"
        return ""

    def _may_reason(self) -> bool:
        if self.reasoning == "possible":
            return self._tokenizer.knows_reasoning
        return self.reasoning == "open"

    def _special_token(self, text: str) -> int | None:
        """Returns the id of a tag that a grammar cannot match as text."""
        token = self._tokenizer.find(text)
        return token if token is not None and self._tokenizer.vocabulary.is_special(token) else None


@lru_cache(maxsize=1)  # Once is enough.
def _warn_of_no_format() -> None:
    _LOG.warning(
        "the chat template shows no format for tool calls, so the model is asked for Hermes JSON: "
        "name another with --tool-format"
    )


def _read_list(name: str, given: Any) -> Sequence[Any]:
    require(isinstance(given, list | tuple | None), name, given, "a list")
    return given or []


def _read_messages(given: Any) -> Sequence[Mapping[str, Any]]:
    messages = _read_list("messages", given)
    are_objects = bool(messages) and all(isinstance(message, Mapping) for message in messages)
    require(are_objects, "messages", given, "a list of one or more objects")
    return messages


def _effort_variables(effort: str | None) -> Json:
    if effort in _NO_EFFORTS:
        return {}
    require(effort in EFFORTS, "reasoning_effort", effort, f"one of {', '.join(EFFORTS)}")
    return {"reasoning_effort": effort} | dict.fromkeys(THINKING_SWITCHES, effort != "none")


def _reasoning_within(content: str, text: str, tags: tuple[str, str]) -> Reasoning:
    """Says where a message that is to be continued has got to. The prompt `text` ends with it."""
    if not content.strip():
        return reasoning_after(text, tags)
    if tags[1] in content:
        return "none"
    before = text.rstrip().removesuffix(content.strip())
    is_open = content.lstrip().startswith(tags[0]) or reasoning_after(before, tags) == "open"
    return "open" if is_open else "none"


def _read_tools(given: Any) -> list[Tool]:
    """Checks a list of tools, and returns the function of each."""
    entries = _read_list("tools", given)
    require(len(entries) <= MAX_TOOLS, "the number of tools", len(entries), f"{MAX_TOOLS} at most")
    tools: list[Tool] = []
    for entry in entries:
        function = _function_of(entry)
        require(isinstance(function, Mapping), "a tool", entry, "an object with a function")
        tool = {name: value for name, value in function.items() if value is not None}
        is_name = bool(re.fullmatch(r"[\w.:/-]{1,128}", get_typed(tool, "name", "")))
        require(is_name, "a tool's name", tool.get("name"), "1 to 128 letters, digits or _.:/-")
        get_typed(tool, "parameters", Json())  # Only to check its type.
        tools.append(tool if "function" in entry else _custom_as_function(tool))
    return tools


def _function_of(entry: Any) -> Any:
    """Returns the part of a tool, or of a reference to one, that has its name."""
    return entry.get("function", entry.get("custom")) if isinstance(entry, Mapping) else None


def _custom_as_function(tool: Json) -> Tool:
    """A custom tool takes free text. The model is told of a function with one argument."""
    text: Json = {"type": "string"}
    grammar = get_typed(get_typed(tool, "format", Json()), "grammar", Json())
    if definition := get_typed(grammar, "definition", ""):
        if grammar.get("syntax") == "regex":
            text["pattern"] = f"^(?:{definition})$"
        else:
            text["description"] = f"Text in this Lark grammar:\n{definition}"
    parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    described = {key: tool[key] for key in ("name", "description") if key in tool}
    return described | {"parameters": parameters}


def _read_tool_choice(tools: list[Tool], choice: Any) -> tuple[list[Tool], bool]:
    """Returns the tools that the model may call, and whether it has to call one."""
    if isinstance(choice, Mapping):
        if "allowed_tools" not in choice:
            return _named_tools(tools, [choice]), True
        allowed = get_typed(choice, "allowed_tools", Json())
        tools = _named_tools(tools, get_typed(allowed, "tools", list[Any]()))
        choice = allowed.get("mode", "auto")
    require_known("tool_choice", [str(choice)], ("none", "auto", "required"))
    if choice == "required" and not tools:
        raise SharkrunError("tool_choice is required, but there are no tools")
    return [] if choice == "none" else tools, choice == "required"


def _named_tools(tools: list[Tool], references: Sequence[Any]) -> list[Tool]:
    offered = {tool["name"] for tool in tools}
    names = set()
    for reference in references:
        function = _function_of(reference)
        name = function.get("name") if isinstance(function, Mapping) else None
        is_offered = isinstance(name, str) and name in offered
        require(is_offered, "tool_choice", function or reference, "a function among the tools")
        names.add(name)
    return [tool for tool in tools if tool["name"] in names]
