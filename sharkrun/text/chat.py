"""Chat templates, rendered in Jinja's sandbox with the settings that transformers uses."""

import json
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sharkrun.errors import SharkrunError, require
from sharkrun.system.cancellation import checkpoint
from sharkrun.text.messages import Message, has_picture, plain_message, with_parts
from sharkrun.text.roles import RoleFitter
from sharkrun.text.tools import spell_out_calls

if TYPE_CHECKING:
    from sharkrun.text.inference import Findings

MAX_MESSAGES = 100_000
MAX_SECONDS = 5  # Of CPU time. Some templates look back through all the messages at each one.
_LOOKUPS_A_CHECK = 256
_DEFAULT_VARIABLES = {"add_generation_prompt": True, "tools": None, "documents": None}
# transformers' tag that marks the assistant's text for training, and changes no output.
_GENERATION = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")
Rewrite = Callable[[list[Message]], list[Message]]


class ChatTemplate:
    def __init__(
        self,
        source: str,
        special_tokens: Mapping[str, str],
        has_token: Callable[[str], bool] = lambda _: False,
        tool_format: str | None = None,
        response_template: Mapping[str, Any] | None = None,
    ) -> None:
        """The last two give the format of replies, in place of what the template shows."""
        self._source = source
        self._has_token = has_token
        self._tool_format = tool_format or ""
        self._response_template = response_template
        self._sandbox = _TimedSandbox()
        self._sandbox.filters["tojson"] = _to_json
        helpers = {"raise_exception": _refuse, "strftime_now": _strftime_now, **special_tokens}
        try:
            self._template = self._sandbox.from_string(
                _GENERATION.sub(_generation_as_if, source), helpers
            )
        except TemplateError as error:
            raise SharkrunError(f"the chat template is not valid ({error}): use --raw") from error
        self._roles = RoleFitter(
            lambda messages, variables: self.render_as_given(
                self._fit_replies(messages), variables
            ),
            lambda messages: spell_out_calls(messages, self.findings.calls),
        )

    @cached_property
    def findings(self) -> "Findings":
        """How the model writes replies. A plain prompt never needs to know."""
        from sharkrun.text import response_template
        from sharkrun.text.inference import infer

        declared = response_template.read(self._response_template)
        render = self.render_as_given
        return infer(render, self._source, self._has_token, self._tool_format, declared)

    def render_as_given(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        return "".join(self._generate(messages, variables))

    def _fit_replies(self, messages: list[Message]) -> list[Message]:
        has_replies = any(message["role"] == "assistant" for message in messages)
        return self.findings.history.apply(messages) if has_replies else messages

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
        *,
        continues: bool = False,
        rewrite: Rewrite = list,
        join: Callable[[Iterable[str]], str] = "".join,
    ) -> str:
        """Returns the conversation so far, and the opening of the assistant's turn.

        If it `continues`, the text ends with the last message's content instead. `rewrite` is given
        the plain messages first. `join` is given the output as it is made, and may refuse it.
        """
        require(len(messages) <= MAX_MESSAGES, "messages", len(messages), f"{MAX_MESSAGES} at most")
        plain = []
        for message in messages:
            checkpoint()
            plain.append(plain_message(message))
        marker = ""
        if continues:  # The space after the marker shows whether the template trims content.
            marker = secrets.token_hex(8)
            plain[-1]["content"] += f"{marker} "
            variables = {**variables, "add_generation_prompt": False}
        text = join(self._generate(self._fit_replies(self._roles.fit(rewrite(plain))), variables))
        return _before(marker, text) if continues else text

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether it shows content only if that is a list of parts, as some for images do."""

        def shows(message: Message) -> bool:
            try:
                return "Message0" in "".join(self._run([message], {}))
            except SharkrunError:
                return False

        message = {"role": "user", "content": "Message0"}
        return "image" in self._source and not shows(message) and shows(with_parts(message))

    def _generate(self, messages: list[Message], variables: Mapping[str, Any]) -> Iterator[str]:
        given = [
            with_parts(each) if self._needs_parts or has_picture(each) else each
            for each in messages
        ]
        return self._run(given, variables)

    def _run(self, messages: list[Message], variables: Mapping[str, Any]) -> Iterator[str]:
        self._sandbox.start([messages, variables])
        try:
            yield from self._template.generate(
                {**_DEFAULT_VARIABLES, **variables}, messages=messages
            )
        except SharkrunError:
            raise
        except Exception as error:  # A template is a program, and may fail in any way.
            raise SharkrunError(f"the chat template refused the messages: {error}") from error
        finally:
            self._sandbox.finish()


class _TimedSandbox(ImmutableSandboxedEnvironment):
    """Stops a template that takes too long. It reads the clock as the template looks things up."""

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        self._clock = threading.local()

    def start(self, inputs: object) -> None:
        self._clock.inputs = inputs
        self._clock.given_lists = None
        self._clock.deadline = time.thread_time() + MAX_SECONDS
        self._clock.num_lookups = 0

    def finish(self) -> None:
        vars(self._clock).pop("inputs", None)  # The thread should not keep a long chat alive.

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Lets a template use a list of its own making as a queue. Its inputs stay read-only."""
        if type(obj) is list and attr in ("append", "pop") and hasattr(self._clock, "inputs"):
            if self._clock.given_lists is None:
                self._clock.given_lists = _list_ids(self._clock.inputs)
            return id(obj) not in self._clock.given_lists
        return super().is_safe_attribute(obj, attr, value)

    def getattr(self, obj: Any, attribute: str) -> Any:
        self._count_lookup()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        self._count_lookup()
        return super().getitem(obj, argument)

    def _count_lookup(self) -> None:
        clock = self._clock
        if not hasattr(clock, "deadline"):  # Jinja is folding constants, as it compiles.
            return
        clock.num_lookups += 1
        if clock.num_lookups % _LOOKUPS_A_CHECK:
            return
        checkpoint()
        if time.thread_time() > clock.deadline:
            raise SharkrunError(
                f"the chat template takes over {MAX_SECONDS} s for these messages: send fewer"
            )


def _list_ids(value: object) -> set[int]:
    """Returns the ids of the containers within a value."""
    ids = set()
    pending = [value]
    while pending:
        each = pending.pop()
        if isinstance(each, Mapping | list | tuple) and id(each) not in ids:
            ids.add(id(each))
            pending += each.values() if isinstance(each, Mapping) else each
    return ids


def with_tool_use(default: str, tool_use: str) -> str:
    """Combines two templates into one, which uses `tool_use` when tools are offered."""
    # Jinja drops one newline after a tag, and one at the end of a template.
    tool_use = tool_use.removesuffix("\n")
    default = default.removesuffix("\n")
    return f"{{% if tools is not none %}}\n{tool_use}{{%+ else %}}\n{default}{{%+ endif %}}"


def _before(marker: str, text: str) -> str:
    before, found, after = text.rpartition(marker)
    if not found:
        raise SharkrunError("the last message cannot be continued: the chat template leaves it out")
    return before if after.startswith(" ") else before.rstrip()


def _generation_as_if(tag: re.Match[str]) -> str:
    return tag[1] + ("endif" if tag[2] else "if true")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's own filter, which escapes for HTML."""
    value = list(value) if isinstance(value, Iterator) else value  # As `map` gives.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
