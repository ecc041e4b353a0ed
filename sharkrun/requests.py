"""What callers ask for, and what they get back."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any, Literal, NamedTuple

from sharkrun.errors import SharkrunError, require, require_integer, require_known, require_number

MAX_BIASES = 4096
MAX_NAME_LENGTH = 1024
MAX_CHOICES = 256
MAX_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_GRAMMAR_LENGTH = 1 << 18  # Characters, as JSON.
CONSTRAINTS = ("json_schema", "regex", "choices", "grammar")

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
TopLogprobs = list[tuple[int, float]]  # Token ids with their log-probabilities, likeliest first.


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How a request's tokens are sampled, and when it stops.

    None leaves `max_tokens`, the temperature, a filter or the repetition penalty to the model.
    """

    max_tokens: int | None = None  # With no default either, the context or the pool is the limit.
    min_tokens: int = 0  # No end token or stop applies until a choice has this many tokens.
    temperature: float | None = None
    top_k: int | None = None  # 0 or -1 for no limit.
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    n: int = 1
    stop: str | Sequence[str] = ()  # Becomes a tuple.
    ignore_eos: bool = False
    logprobs: int | None = None  # Report the chosen token's, and this many alternatives.
    stop_token_ids: Sequence[int | Sequence[int]] = ()  # Each a token, or a sequence of them.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)
    # Structured output. At most one of these may be set.
    json_schema: Mapping[str, Any] | None = field(default=None, hash=False)
    regex: str | None = None
    choices: Sequence[str] | None = None  # Becomes a tuple.
    grammar: str | None = None  # In llguidance's dialect of Lark.

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if hasattr(value, "tolist"):  # From numpy or torch.
                object.__setattr__(self, name, value.tolist())
        for name, check, low, high in (
            ("max_tokens", require_integer, 1, 2**63 - 1),
            ("temperature", require_number, 0, 100),
            ("top_k", require_integer, -1, 2**31 - 1),
            ("top_p", require_number, 0, 1),
            ("min_p", require_number, 0, 1),
            ("repetition_penalty", require_number, 0.01, 100),
            ("seed", require_integer, -(2**63), 2**64 - 1),
            ("logprobs", require_integer, 0, MAX_LOGPROBS),
        ):
            if getattr(self, name) is not None:
                check(name, getattr(self, name), low, high)
        require_integer("min_tokens", self.min_tokens, 0, 2**63 - 1)
        if self.max_tokens is not None:
            wanted = f"no more than max_tokens ({self.max_tokens})"
            require(self.min_tokens <= self.max_tokens, "min_tokens", self.min_tokens, wanted)
        require(self.top_p != 0, "top_p", self.top_p, "above 0")
        require_integer("n", self.n, 1, MAX_CHOICES)
        require(isinstance(self.ignore_eos, bool), "ignore_eos", self.ignore_eos, "true or false")
        stops = (self.stop,) if isinstance(self.stop, str) else self.stop
        holds = isinstance(stops, list | tuple) and len(stops) <= MAX_STOPS
        holds = holds and all(isinstance(s, str) and 0 < len(s) <= MAX_STOP_LENGTH for s in stops)
        wanted = f"up to {MAX_STOPS} strings of 1 to {MAX_STOP_LENGTH} characters"
        require(holds, "stop", self.stop, wanted)
        require_number("presence_penalty", self.presence_penalty, -2, 2)
        require_number("frequency_penalty", self.frequency_penalty, -2, 2)
        object.__setattr__(self, "stop", tuple(stops))
        object.__setattr__(self, "stop_token_ids", _token_sequences(self.stop_token_ids))
        object.__setattr__(self, "logit_bias", _biases(self.logit_bias))
        given = [name for name in CONSTRAINTS if getattr(self, name) is not None]
        if len(given) > 1:
            raise SharkrunError(f"{given[0]} and {given[1]} cannot be used together")
        for name in given:
            object.__setattr__(self, name, _constraint(name, getattr(self, name)))

    @property
    def constraint(self) -> str | None:
        """The name of the structured-output field that is set, if one is."""
        return next((name for name in CONSTRAINTS if getattr(self, name) is not None), None)

    @property
    def stop_sequences(self) -> tuple[tuple[int, ...], ...]:
        """`stop_token_ids`, with each lone token as a sequence of one."""
        return tuple((s,) if isinstance(s, int) else tuple(s) for s in self.stop_token_ids)


def _constraint(name: str, given: Any) -> Any:
    """Checks a constraint's type and size, and returns a copy. Compiling checks its meaning."""
    if name == "json_schema":
        require(isinstance(given, Mapping), name, given, "a JSON object")
        given = dict(given)
    elif name == "choices":
        holds = isinstance(given, list | tuple) and all(isinstance(each, str) for each in given)
        require(holds and bool(given), name, given, "a list of one or more strings")
    else:
        require(isinstance(given, str) and bool(given), name, given, "text")
    try:
        text = json.dumps(given, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise SharkrunError(f"{name} is not plain JSON: {error}", param=name) from error
    if len(text) > MAX_GRAMMAR_LENGTH:
        raise SharkrunError(
            f"{name} is over the limit of {MAX_GRAMMAR_LENGTH} characters", param=name
        )
    return tuple(given) if name == "choices" else json.loads(text)


def _token_sequences(given: Any) -> tuple[int | tuple[int, ...], ...]:
    def is_stop(stop: Any) -> bool:
        tokens = stop if isinstance(stop, list | tuple) else [stop]
        return 0 < len(tokens) <= MAX_STOPS and all(type(token) is int for token in tokens)

    holds = isinstance(given, list | tuple) and len(given) <= MAX_STOPS and all(map(is_stop, given))
    wanted = f"up to {MAX_STOPS} token ids, or lists of up to {MAX_STOPS}"
    require(holds, "stop_token_ids", given, wanted)
    return tuple(stop if isinstance(stop, int) else tuple(stop) for stop in given)


def _biases(given: Any) -> dict[int, float]:
    """Checks `logit_bias`. Its token ids may be strings, as the keys of JSON have to be."""
    holds = isinstance(given, Mapping) and len(given) <= MAX_BIASES
    holds = holds and all(re.fullmatch(r"[0-9]{1,10}", str(token)) for token in given)
    require(holds, "logit_bias", given, f"a map of up to {MAX_BIASES} token ids to numbers")
    for bias in given.values():
        require_number("logit_bias", bias, -100, 100)
    return {int(token): bias for token, bias in given.items()}


@dataclass(frozen=True)
class Request:
    """A prompt with its own settings.

    `prompt` is text, token ids, or chat messages. Text becomes a user's turn unless `raw`.
    """

    prompt: Prompt
    sampling: Sampling | None = None  # None takes that of the call which runs it.
    raw: bool = False
    _: KW_ONLY
    cache_salt: str | None = None  # Cached pages are shared only between equal salts.
    adapter: str | None = None  # A name given to `lora`.
    # Stop strings skip a reply's reasoning. The reply starts inside some ("open"), may start with
    # some ("possible"), or has "none". None reads that from the prompt.
    reasoning: Literal["none", "possible", "open"] | None = None
    # The rest are for the `deadline` policy.
    ttft_ms: float | None = None
    tbt_ms: float | None = None
    priority: int = 0  # Lower goes first, as in vLLM.
    user: str | None = None

    def __post_init__(self) -> None:
        require(isinstance(self.sampling, Sampling | None), "sampling", self.sampling, "a Sampling")
        require(isinstance(self.raw, bool), "raw", self.raw, "true or false")
        holds = self.reasoning in (None, "none", "possible", "open")
        require(holds, "reasoning", self.reasoning, "none, possible or open")
        require_integer("priority", self.priority, -(2**31), 2**31 - 1)
        for name in ("ttft_ms", "tbt_ms"):
            if getattr(self, name) is not None:
                require_number(name, getattr(self, name), 0, 10**9)
        for name in ("cache_salt", "user", "adapter"):
            value = getattr(self, name)
            holds = value is None or (isinstance(value, str) and len(value) <= MAX_NAME_LENGTH)
            require(holds, name, value, f"text of up to {MAX_NAME_LENGTH} characters")

    def to_json(self) -> dict[str, Any]:
        """Returns the JSON Lines request that `from_json` reads back as this one."""
        data = vars(self) | vars(self.sampling or Sampling())
        del data["sampling"]
        if not isinstance(self.prompt, str):
            items: list[Any] = list(data.pop("prompt"))
            if items and isinstance(items[0], Mapping):
                data["messages"] = [dict(message) for message in items]
            else:
                data["prompt"] = [int(token) for token in items]
        data["logit_bias"] = {str(token): bias for token, bias in data["logit_bias"].items()}
        return {name: value for name, value in data.items() if value is not None}

    @classmethod
    def from_json(
        cls,
        data: Mapping[str, Any],
        sampling: Sampling | None = None,
        raw: bool = False,
        adapter: str | None = None,
    ) -> Request:
        """Reads a JSON Lines request. The other arguments stand in for absent and null fields."""
        sampling_names = [each.name for each in fields(Sampling)]
        own_names = [each.name for each in fields(cls) if each.name != "sampling"]
        require_known("field", data, [*own_names, "messages", "top_logprobs", *sampling_names])
        given = {name: value for name, value in data.items() if value is not None}
        if ("prompt" in given) == ("messages" in given):
            raise SharkrunError("a request needs either 'prompt' or 'messages'")
        if "messages" in given:
            prompt = given.pop("messages")
            holds = isinstance(prompt, list) and all(isinstance(each, dict) for each in prompt)
            require(holds, "messages", prompt, "a list of objects")
        else:
            prompt = given.pop("prompt")
        given = {"raw": raw, "adapter": adapter} | given
        settings = {name: given.pop(name) for name in own_names if name in given}
        if isinstance(given.get("logprobs"), bool):  # As in OpenAI's chat requests.
            given["logprobs"] = 0 if given["logprobs"] else None
        if "top_logprobs" in given:
            given["logprobs"] = given.pop("top_logprobs")
        if given.keys() & CONSTRAINTS:  # It takes the place of a default of any kind.
            given = dict.fromkeys(CONSTRAINTS) | given
        return cls(prompt, replace(sampling or Sampling(), **given), **settings)


class PoolingInput(NamedTuple):
    """One input of an embedder or a reranker, as tokens."""

    tokens: list[int]
    second: int = 0  # Where the tokens of type 1 start, or 0 if there are none.
    first_pooled: int = 0  # The tokens before it are a prompt, which pooling leaves out.
    cache_salt: str = ""  # As in `Request`.


@dataclass(frozen=True, kw_only=True)
class Delta:
    """One new token of one choice. `text` may be empty inside a character or a possible stop."""

    choice: int
    token_id: int
    text: str
    finish_reason: str | None = None  # "stop" or "length" on a choice's last token.
    logprob: float | None = None
    top_logprobs: TopLogprobs | None = None


@dataclass(frozen=True, kw_only=True)
class Choice:
    """One of a request's `n` outputs."""

    text: str
    token_ids: list[int]
    finish_reason: str
    logprobs: list[float] | None = None
    top_logprobs: list[TopLogprobs] | None = None


@dataclass(frozen=True, kw_only=True)
class Usage:
    """A request's token counts. The cached tokens are among the prompt's."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class Result:
    """All the output of a request that has ended."""

    prompt_token_ids: list[int]
    choices: list[Choice]
    usage: Usage

    @property
    def text(self) -> str:
        """The text of the first choice."""
        return self.choices[0].text

    def to_json(self) -> dict[str, Any]:
        choices = [
            {name: value for name, value in vars(choice).items() if value is not None}
            for choice in self.choices
        ]
        return vars(self) | {"choices": choices, "usage": dict(vars(self.usage))}


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """A model's request to call one of the tools that it was offered."""

    id: str
    name: str
    arguments: str  # A JSON object, as text. It is incomplete if the reply was cut short.


@dataclass(frozen=True, kw_only=True)
class Reply:
    """An assistant's turn in a chat, split into its answer, its reasoning and its tool calls."""

    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    finish_reason: str  # As a choice's, but "tool_calls" takes the place of "stop" if it has any.
    result: Result  # The unparsed text, with its tokens, log-probabilities and usage.

    def to_message(self) -> dict[str, Any]:
        """Returns the reply as a message, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in self.tool_calls
            ]
        return message


@dataclass(frozen=True, kw_only=True)
class Score:
    """Consecutive tokens of a text, from index `start`, with their log-probabilities."""

    start: int
    token_ids: list[int]
    logprobs: list[float]
    logits: Any = None  # If asked for, an f32 array with the row that predicts each token.
