"""What clients really send, through a real server. Grammars and biases choose the model's words."""

import json

import jsonschema
import pytest

from tests.server.running import CHAT, TEXT, Server, events
from tests.support import tiny_bundle, wait_for, with_template

TEMPLATE = """{% for m in messages %}[{{ m.role }} {{ m.content }}]{% endfor %}
{%- if add_generation_prompt %}[assistant {% endif %}
{%- if enable_thinking is false %}<think></think>{% endif %}"""
SPECIAL = 256  # The id of <|user|>.
ASKED = {"messages": [{"role": "user", "content": "?"}], "seed": 1}
BAD_TOOL = {"function": {"name": "f", "parameters": {"type": 5}}}
STRINGS = ["\ud83e", "a\udd88b", "\0", "\uffff\U0010ffff", "\x7f\x1b\u2028", '"\\/', "{{ 1 }}"]


@pytest.fixture(scope="module")
def server():
    with_special = with_template(tiny_bundle(), TEMPLATE, ["<|user|>"], special=True)
    with Server(with_template(with_special, TEMPLATE, [" cat"])) as running:
        yield running


def saying(text):
    return {"guided_grammar": f"start: {json.dumps(text)}"}


def prompt_of(server, body):
    tokens = server.json("/tokenize", body)["tokens"]
    assert server.json(CHAT, body | {"max_tokens": 1})["usage"]["prompt_tokens"] == len(tokens)
    return server.json("/detokenize", {"tokens": tokens})["prompt"]


def schema(given, **more):
    described = {"name": "s", "schema": given, **more}
    return ASKED | {"response_format": {"type": "json_schema", "json_schema": described}}


@pytest.mark.parametrize(("path", "body"), [(CHAT, ASKED), (TEXT, {"prompt": "a"})])
def test_a_special_tokens_text_stops(server, path, body):
    body = body | {"logit_bias": {SPECIAL: 100}, "max_tokens": 5}
    assert server.json(path, body)["usage"]["completion_tokens"] == 5
    answer = server.json(path, body | {"stop": "<|user|>"})
    assert answer["choices"][0]["finish_reason"] == "stop"
    assert answer["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize(("path", "body"), [(CHAT, ASKED), (TEXT, {"prompt": "a"})])
def test_min_tokens_holds_off_the_end(server, path, body):
    body = body | {"logit_bias": {SPECIAL: 100}, "stop_token_ids": [SPECIAL], "temperature": 0}
    assert server.json(path, body)["usage"]["completion_tokens"] == 1
    assert server.json(path, body | {"min_tokens": 3})["usage"]["completion_tokens"] == 4


def test_a_stop_string_applies_to_a_chats_answer_alone(server):
    body = saying("<think>Task: a</think>b Task: c") | {"stop": "Task:", "max_tokens": 99}
    (choice,) = server.json(CHAT, ASKED | body)["choices"]
    assert (choice["message"]["reasoning"], choice["message"]["content"]) == ("Task: a", "b ")
    assert choice["finish_reason"] == "stop"
    (choice,) = server.json(CHAT, ASKED | body | {"max_tokens": 14})["choices"]
    assert (choice["message"]["reasoning"], choice["finish_reason"]) == ("Task: a", "length")
    assert server.json(TEXT, body | {"prompt": "a"})["choices"][0]["text"] == "<think>"


@pytest.mark.parametrize(("echo", "first"), [(False, 0), (True, 2)])
def test_offsets_do_not_depend_on_what_a_stop_holds_back(server, echo, first):
    (cat,) = server.json("/tokenize", {"content": " cat"})["tokens"]
    body = {"prompt": "ab", "logit_bias": {cat: 100}, "max_tokens": 4, "stop": " cat dog"}
    body |= {"logprobs": 1, "echo": echo}
    want = [*range(first), first, first + 4, first + 8, first + 12]
    assert server.json(TEXT, body)["choices"][0]["logprobs"]["text_offset"] == want
    chunks = events(server.call(TEXT, body | {"stream": True}).text)
    assert [at for each in chunks for at in each["choices"][0]["logprobs"]["text_offset"]] == want


@pytest.mark.parametrize("n", [1, 3])
def test_an_echoed_prompt_is_computed_and_counted_once(server, n):
    body = {"prompt": list(range(n, n + 50)), "logprobs": 1, "max_tokens": 1, "temperature": 0}
    before = server.metrics()
    answer = server.json(TEXT, body | {"echo": True, "n": n})
    wait_for(server.is_idle)
    added = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    assert (added["vllm:prompt_tokens_total"], added["vllm:generation_tokens_total"]) == (50, n)
    assert added["vllm:e2e_request_latency_seconds_count"] == 1
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (50, n)
    apart = [server.json(TEXT, body | more) for more in ({"echo": True, "max_tokens": 0}, {})]
    scored, generated = (each["choices"][0]["logprobs"]["token_logprobs"] for each in apart)
    for choice in answer["choices"]:
        assert choice["logprobs"]["token_logprobs"] == scored + generated


def test_the_final_message_is_continued_and_thinking_turned_off(server):
    messages = [*ASKED["messages"], {"role": "assistant", "content": "One, two, three,"}]
    body = {"messages": messages, "continue_final_message": True}
    assert prompt_of(server, body) == "[user ?][assistant One, two, three,"
    assert prompt_of(server, ASKED | {"reasoning_effort": "none"}).endswith("<think></think>")


def test_a_schema_is_relaxed_unless_it_is_strict(server):
    unique = {"type": "array", "items": {"enum": [1, 2]}, "maxItems": 1, "uniqueItems": True}
    off = {"reasoning_effort": "none"}
    content = server.json(CHAT, schema(unique) | off)["choices"][0]["message"]["content"]
    jsonschema.validate(json.loads(content), unique)
    assert "uniqueItems" in server.refusal(CHAT, schema(unique, strict=True))[1]
    answer = server.json(CHAT, schema(None) | off | {"max_tokens": 1})
    assert answer["choices"][0]["message"]["content"] == "{"


@pytest.mark.parametrize("text", STRINGS, ids=ascii)
def test_any_string_gets_an_answer(server, text):
    short = {"max_tokens": 2, "stop": text, "user": text, "cache_salt": text}
    server.json(TEXT, short | {"prompt": text, "echo": True, "logprobs": 1})
    server.json(TEXT, short | {"prompt": "a", "guided_choice": [text, ""]})
    server.json("/tokenize", {"prompt": text})
    call = {"id": text, "function": {"name": text, "arguments": text}}
    messages = [
        {"role": "assistant", "content": text, "tool_calls": [call]},
        {"role": "tool", "content": text, "tool_call_id": text},
    ]
    server.json(CHAT, short | {"messages": messages})
    server.json(CHAT, short | schema({"enum": [text], "description": text}))


@pytest.mark.parametrize(
    ("param", "body"),
    [
        ("messages", {"messages": [{"role": "user", "content": 5}]}),
        ("messages", {"messages": [{"role": "user", "content": "1" * 8_000_000}]}),
        ("messages", {"messages": [{"role": "tool", "content": "1"}] * 80_000}),
        ("messages", {"tools": [{"function": {"name": "f", "description": "1" * 8_000_000}}]}),
        ("tools", {"tools": [{"function": {"name": 5}}]}),
        ("tool_choice", {"tool_choice": "required"}),
        ("stop", {"stop": "1" * 8_000_000}),
        ("reasoning_effort", {"reasoning_effort": "off"}),
        ("response_format", {"response_format": {"type": "xml"}}),
        ("response_format", schema({"type": 5})),
        ("guided_regex", {"guided_regex": "("}),
        ("guided_json", {"guided_json": "{"}),
        ("guided_regex", {"guided_regex": "a", "guided_choice": ["a"]}),
        ("tools", {"tools": [BAD_TOOL], "tool_choice": "required"}),
        ("max_completion_tokens", {"max_completion_tokens": 0}),
        ("logit_bias", {"logit_bias": {999: 1}}),
        ("messages", {"messages": [{"role": "user", "content": "1" * 500}]}),
        ("audio", {"audio": {"voice": "a"}}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_names_its_field(server, param, body):
    response = server.call(CHAT, ASKED | body)
    assert (response.status, json.loads(response.text)["error"]["param"]) == (400, param)


def test_tokenize_takes_more_than_the_context_but_has_a_limit(server):
    assert server.json("/tokenize", {"prompt": "1" * 131_072})["count"] == 131_072
    for length in (131_073, 8_000_000):
        status, message = server.refusal("/tokenize", {"prompt": "1" * length})
        assert (status, "131072" in message) == (400, True)
