"""What callers ask for, and what they get back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from sharkrun.errors import SharkrunError, require, require_integer, require_known, require_number

MAX_CHOICES = 256
MAX_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
TopLogprobs = list[tuple[int, float]]  # Token ids with their log-probabilities, likeliest first.


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Temperature and the filters, where None, take the model's defaults: greedy if it has none."""

    max_tokens: int | None = None  # None runs to the end of the answer, the context or the pool.
    temperature: float | None = None
    top_k: int | None = None  # 0 or -1 for no limit.
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    n: int = 1
    stop: str | Sequence[str] = ()  # Becomes a tuple.
    ignore_eos: bool = False
    logprobs: int | None = None  # Report the chosen token's, and this many alternatives.

    def __post_init__(self) -> None:
        for name, check, low, high in (
            ("max_tokens", require_integer, 1, 2**63 - 1),
            ("temperature", require_number, 0, 100),
            ("top_k", require_integer, -1, 2**31 - 1),
            ("top_p", require_number, 0, 1),
            ("min_p", require_number, 0, 1),
            ("seed", require_integer, -(2**63), 2**64 - 1),
            ("logprobs", require_integer, 0, MAX_LOGPROBS),
        ):
            if getattr(self, name) is not None:
                check(name, getattr(self, name), low, high)
        require(self.top_p != 0, "top_p", self.top_p, "above 0")
        require_integer("n", self.n, 1, MAX_CHOICES)
        require(isinstance(self.ignore_eos, bool), "ignore_eos", self.ignore_eos, "true or false")
        stops = (self.stop,) if isinstance(self.stop, str) else self.stop
        holds = isinstance(stops, list | tuple) and len(stops) <= MAX_STOPS
        holds = holds and all(isinstance(s, str) and 0 < len(s) <= MAX_STOP_LENGTH for s in stops)
        wanted = f"up to {MAX_STOPS} strings of 1 to {MAX_STOP_LENGTH} characters"
        require(holds, "stop", self.stop, wanted)
        object.__setattr__(self, "stop", tuple(stops))


@dataclass(frozen=True)
class Request:
    """`prompt` is text, token ids, or chat messages. Text becomes a user's turn unless `raw`."""

    prompt: Prompt
    sampling: Sampling = field(default_factory=Sampling)
    raw: bool = False

    @classmethod
    def from_json(
        cls, data: Mapping[str, Any], sampling: Sampling | None = None, raw: bool = False
    ) -> Request:
        """Reads a JSON Lines request. The other arguments stand in for absent and null fields."""
        names = [each.name for each in fields(Sampling)]
        require_known("field", data, ["prompt", "messages", "raw", *names])
        given = {name: value for name, value in data.items() if value is not None}
        if ("prompt" in given) == ("messages" in given):
            raise SharkrunError("a request needs either 'prompt' or 'messages'")
        if "messages" in given:
            prompt = given.pop("messages")
            holds = isinstance(prompt, list) and all(isinstance(each, dict) for each in prompt)
            require(holds, "messages", prompt, "a list of objects")
        else:
            prompt = given.pop("prompt")
        raw = given.pop("raw", raw)
        require(isinstance(raw, bool), "raw", raw, "true or false")
        if isinstance(given.get("logprobs"), bool):  # As in OpenAI's chat requests.
            given["logprobs"] = 0 if given["logprobs"] else None
        return cls(prompt, replace(sampling or Sampling(), **given), raw)


@dataclass(frozen=True, kw_only=True)
class Delta:
    """One new token of one choice. `text` may be empty while a character or a stop is unsettled."""

    choice: int
    token_id: int
    text: str
    finish_reason: str | None = None  # "stop" or "length" on a choice's last token.
    logprob: float | None = None
    top_logprobs: TopLogprobs | None = None


@dataclass(frozen=True, kw_only=True)
class Choice:
    text: str
    token_ids: list[int]
    finish_reason: str
    logprobs: list[float] | None = None
    top_logprobs: list[TopLogprobs] | None = None


@dataclass(frozen=True, kw_only=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class Result:
    prompt_token_ids: list[int]
    choices: list[Choice]
    usage: Usage

    @property
    def text(self) -> str:
        """The first choice's."""
        return self.choices[0].text

    def to_json(self) -> dict[str, Any]:
        choices = [
            {name: value for name, value in vars(choice).items() if value is not None}
            for choice in self.choices
        ]
        return vars(self) | {"choices": choices, "usage": dict(vars(self.usage))}
