"""Chat templates, rendered in Jinja's sandbox with the settings that transformers uses."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sharkrun.errors import SharkrunError, require

MAX_MESSAGES = 100_000
# transformers' tag that marks the assistant's text for training, and changes no output.
_GENERATION = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _refuse, "strftime_now": _strftime_now, **special_tokens}
        try:
            self._template = environment.from_string(_GENERATION.sub(_as_if, source), helpers)
        except TemplateError as error:
            raise SharkrunError(f"the chat template is not valid ({error}): use --raw") from error

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """The conversation so far, and the opening of the assistant's turn."""
        require(len(messages) <= MAX_MESSAGES, "messages", len(messages), f"{MAX_MESSAGES} at most")
        plain = [_with_plain_content(message) for message in messages]
        try:
            return self._template.render(messages=plain, add_generation_prompt=True)
        except Exception as error:  # A template is a program, and may fail in any way.
            raise SharkrunError(f"the chat template refused the messages: {error}") from error


def _as_if(tag: re.Match[str]) -> str:
    return tag[1] + ("endif" if tag[2] else "if true")


def _with_plain_content(message: Mapping[str, Any]) -> dict[str, Any]:
    role, content = message.get("role"), message.get("content")
    require(isinstance(role, str), "a message's role", role, "text")
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, dict) else None for part in content]
        if all(isinstance(text, str) for text in texts):
            content = "\n".join(map(str, texts))
    require(isinstance(content, str), "a message's content", content, "text or text parts")
    return {**message, "content": content}


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
