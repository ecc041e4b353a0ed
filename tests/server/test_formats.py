"""Models whose templates know of tools or reasoning. Random weights show what grammars hold."""

import json

import jsonschema
import pytest

from tests.server.running import CHAT, Server
from tests.support import tiny_bundle, with_template

TURNS = """{% for m in messages %}[{{m.role}} {{m.content}}
{%- for call in m.tool_calls or [] %} k={{call.function.arguments.k}}{% endfor %}]{% endfor %}"""
LISTING = "{% for tool in tools or [] %}({{tool.function.name}}){% endfor %}"
THINKING = "{% if enable_thinking is false %}<think></think>{% elif is_open %}<think>{% endif %}"
QWEN = LISTING + TURNS + "{# <tool_call> #}" + THINKING
LLAMA = LISTING + TURNS + "{# ipython #}"
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
SCHEMA = {"type": "object", "properties": {"k": {"enum": [1, 2, 3]}}, "required": ["k"]}
TOOLS = [{"type": "function", "function": {"name": n, "parameters": SCHEMA}} for n in ("f", "fg")]
ASKED = {"messages": [{"role": "user", "content": "?"}], "seed": 1}
FORMS = {"tokens": (QWEN, TAGS), "special": (QWEN, TAGS, True), "llama": (LLAMA,)}


@pytest.fixture(scope="module", params=FORMS)
def server(request):
    with Server(with_template(tiny_bundle(), *FORMS[request.param])) as running:
        running.thinks = request.param != "llama"
        yield running


def test_the_template_writes_tools_and_earlier_calls(server):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"k": 2}'}}
    messages = [
        {"role": "developer", "content": "s"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "r"},
    ]
    tokens = server.json("/tokenize", {"messages": messages, "tools": TOOLS})["tokens"]
    text = server.json("/detokenize", {"tokens": tokens})["prompt"]
    assert text == "(f)(fg)[system s][assistant  k=2][tool r]"


def test_required_calls_fit_their_schemas(server):
    body = ASKED | {"tools": TOOLS, "tool_choice": "required", "n": 12}
    body["logit_bias"] = dict.fromkeys(
        "257", -2
    )  # The end tokens, so that some make several calls.
    body["chat_template_kwargs"] = {"enable_thinking": False}
    choices = server.json(CHAT, body)["choices"]
    finished = [c["message"] for c in choices if c["finish_reason"] == "tool_calls"]
    calls = [call["function"] for message in finished for call in message["tool_calls"]]
    assert {call["name"] for call in calls} == {"f", "fg"} and len(calls) > len(finished) > 6
    assert not any(message["content"] for message in finished)
    for call in calls:
        jsonschema.validate(json.loads(call["arguments"]), SCHEMA)


@pytest.mark.parametrize("is_open", [False, True])
def test_reasoning_is_free_and_the_answer_is_held(server, is_open):
    body = ASKED | {"guided_choice": ["yes", "no"], "n": 4, "logit_bias": {"256": 20, "257": 4}}
    body["chat_template_kwargs"] = {"is_open": is_open}
    messages = [choice["message"] for choice in server.json(CHAT, body)["choices"]]
    assert {message["content"] for message in messages} <= {"yes", "no"}
    assert any(message.get("reasoning_content") for message in messages) == server.thinks
