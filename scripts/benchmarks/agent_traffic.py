"""The conversations of the `agents` benchmark, and the client that holds one over HTTP.

A random model writes noise, which would not come back as the same tokens in the next prompt. So
a logit bias makes every answer one word, repeated, and both servers see the very same text.
"""

import http.client
import json
import random
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from sharkrun.text.tokenizer import Tokenizer

# The borrowed tokenizer's own template has no tools. This one has them in Hermes' format.
TEMPLATE = r"""
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' + (message.content or '') }}
    {%- if loop.first and tools %}
        {%- for tool in tools %}
            {{- '\n' + tool.function | tojson }}
        {%- endfor %}
    {%- endif %}
    {%- for call in message.tool_calls or [] %}
        {{- '\n<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
        {{- call.function.arguments | tojson + '}\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
{%- endif %}
""".strip()
_WORDS = (" file", " line", " test", " error", " value", " name", " list", " path", " code")
_ANSWER_WORD = " done"
_PARAMETERS = {
    "type": "object",
    "properties": {"path": {"type": "string"}, "limit": {"type": "integer"}},
    "required": ["path"],
}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": name, "parameters": _PARAMETERS}}
    for name in ("read_file", "list_folder", "search", "run_tests")
]
Json = dict[str, Any]


@dataclass(frozen=True)
class Sizes:
    """The shape of the traffic. Lengths are in tokens."""

    conversations: int = 4
    turns: int = 12
    start: int = 4000  # The system message, with the tools.
    result: int = 200
    answer: int = 64

    @property
    def context(self) -> int:
        """Room for a whole conversation with its markup, in llama.cpp's multiples of 256."""
        length = self.start + self.turns * (self.result + self.answer + 16)
        return -(-length // 256) * 256


class Turn(NamedTuple):
    first_token_seconds: float
    prompt_tokens: int
    cached_tokens: int


class Traffic:
    """Writes each request. They are the same in every run."""

    def __init__(self, sizes: Sizes, tokenizer: Tokenizer) -> None:
        self.sizes = sizes
        self.answer = _ANSWER_WORD * sizes.answer
        (self._answer_token,) = tokenizer.encode_rendered(_ANSWER_WORD)
        variables = {"tools": _TOOLS, "add_generation_prompt": False}
        empty = tokenizer.render([{"role": "system", "content": ""}], variables, sizes.context)
        self._system = _words("system", sizes.start - len(tokenizer.encode_rendered(empty)))

    def request(self, conversation: int, turn: int) -> Json:
        """The first turn is the user's task. Each later one adds an answer and a tool's result."""
        texts = [_words(f"{conversation} {each}", self.sizes.result) for each in range(turn + 1)]
        messages = [
            {"role": "system", "content": self._system},
            {"role": "user", "content": texts[0]},
        ]
        for text in texts[1:]:
            messages.append({"role": "assistant", "content": self.answer})
            messages.append({"role": "tool", "tool_call_id": "call", "content": text})
        return {
            "messages": messages,
            "tools": _TOOLS,
            "max_tokens": self.sizes.answer,
            "temperature": 0,
            "logit_bias": {self._answer_token: 100},
        }

    def take_turn(self, port: int, request: Json) -> Turn:
        """Streams one answer, and checks it."""
        streamed = request | {"stream": True, "stream_options": {"include_usage": True}}
        start = time.perf_counter()
        first_token_seconds = 0.0
        text = ""
        usage: Json = {}
        with post(port, "/v1/chat/completions", streamed) as response:
            for line in response:
                if not line.startswith(b"data: {"):
                    continue
                event = json.loads(line.removeprefix(b"data: "))
                assert "error" not in event, event
                usage = event.get("usage") or usage
                text += "".join(each["delta"].get("content") or "" for each in event["choices"])
                if text and not first_token_seconds:
                    first_token_seconds = time.perf_counter() - start
        assert text.strip() == self.answer.strip(), f"the answer is {text!r}"
        assert usage["completion_tokens"] == self.sizes.answer, usage
        cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
        return Turn(first_token_seconds, usage["prompt_tokens"], cached_tokens)


@contextmanager
def post(port: int, path: str, body: Mapping[str, Any]) -> Iterator[http.client.HTTPResponse]:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        assert response.status == 200, f"{path}: {response.status} {response.read()!r}"
        yield response


def _words(seed: str, count: int) -> str:
    """Returns text of this many tokens."""
    return "".join(random.Random(seed).choices(_WORDS, k=count))
