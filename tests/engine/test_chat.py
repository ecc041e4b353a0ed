"""`Engine.chat`, on random weights. Grammars stand in for a real model's choice of words."""

import json

import jsonschema
import pytest

from sharkrun import Engine, Request, Sampling, SharkrunError
from sharkrun.cli import inspect
from tests.support import tiny_bundle, with_template
from tests.text.test_formats import TEMPLATES

TEMPLATE = """{% for tool in tools or [] %}({{tool.function.name}}){% endfor %}
{%- for m in messages %}[{{m.role}} {{m.content}}
{%- for call in m.tool_calls or [] %} k={{call.function.arguments.k}}{% endfor %}]{% endfor %}
{#- <tool_call> #}{% if is_thinking %}<think>{% endif %}"""
SCHEMA = {"type": "object", "properties": {"k": {"enum": [1, 2, 3]}}, "required": ["k"]}
TOOLS = [{"type": "function", "function": {"name": n, "parameters": SCHEMA}} for n in ("f", "g")]
QUESTION = [{"role": "user", "content": "?"}]
CALL = '<tool_call>{"name": "f", "arguments": {"k": 2}}</tool_call>'


@pytest.fixture(scope="module")
def engine():
    with Engine.load(with_template(tiny_bundle(), TEMPLATE)) as loaded:
        yield loaded


def saying(text, **more):
    return Sampling(grammar=f"start: {json.dumps(text)}", **more)


def test_a_plain_reply_is_what_generate_gives(engine):
    sampling = Sampling(max_tokens=12, ignore_eos=True, logprobs=0)
    (want,) = engine.generate([QUESTION], sampling)
    reply = engine.chat(QUESTION, sampling)
    assert (reply.text, reply.reasoning, reply.tool_calls) == (want.text, "", [])
    assert (reply.finish_reason, reply.result.choices) == ("length", want.choices)


def test_reasoning_content_and_calls_are_told_apart(engine):
    reply = engine.chat(QUESTION, saying(f"<think>Hm.</think>\nOK {CALL}{CALL}"), tools=TOOLS)
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Hm.", "OK", "tool_calls")
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("f", '{"k": 2}')] * 2
    assert len({call.id for call in reply.tool_calls}) == 2


def test_the_template_may_open_the_reasoning(engine):
    variables = {"is_thinking": True}
    reply = engine.chat(QUESTION, saying("Hm.</think>OK"), chat_template_kwargs=variables)
    assert (reply.reasoning, reply.text) == ("Hm.", "OK")


@pytest.mark.parametrize("opening", ["<think>", ""])
def test_a_stop_string_applies_to_the_answer_alone(engine, opening):
    sampling = saying(f"{opening}Task: a</think>b Task: c", stop="Task:")
    reply = engine.chat(QUESTION, sampling, chat_template_kwargs={"is_thinking": not opening})
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Task: a", "b ", "stop")


def test_only_a_prompt_that_is_a_chat_has_reasoning(engine):
    sampling = saying("<think>a.</think>b.c", stop=".")
    prompts = ["?", QUESTION, Request("?", raw=True), [1, 2]]
    texts = [result.text for result in engine.generate(prompts, sampling)]
    assert texts == ["<think>a.</think>b"] * 2 + ["<think>a"] * 2


def test_the_final_message_is_continued(engine):
    messages = [*QUESTION, {"role": "assistant", "content": "<think>So"}]
    reply = engine.chat(messages, saying(".</think>b.c", stop="."), continue_final_message=True)
    assert (reply.reasoning, reply.text) == (".", "b")
    assert reply.result.prompt_token_ids == engine.tokenize(
        "[user ?][assistant <think>So", raw=True
    )


def test_calls_can_be_limited_to_one_or_none(engine):
    twice = saying(CALL + CALL)
    assert len(engine.chat(QUESTION, twice, tools=TOOLS, parallel_tool_calls=False).tool_calls) == 1
    reply = engine.chat(QUESTION, twice, tools=TOOLS, tool_choice="none")
    assert (reply.text, reply.tool_calls, reply.finish_reason) == (CALL + CALL, [], "stop")
    assert reply.result.prompt_token_ids == engine.tokenize(QUESTION)


@pytest.mark.parametrize(
    ("tool_choice", "names"),
    [("required", {"f", "g"}), ({"type": "function", "function": {"name": "g"}}, {"g"})],
)
def test_a_call_that_is_demanded_fits_its_schema(engine, tool_choice, names):
    reply = engine.chat(QUESTION, tools=TOOLS, tool_choice=tool_choice, parallel_tool_calls=False)
    (call,) = reply.tool_calls
    assert call.name in names and not reply.text
    jsonschema.validate(json.loads(call.arguments), SCHEMA)


@pytest.mark.parametrize(
    ("tool_format", "opening"), [(None, "<call>g<k>k</k><v>"), ("mistral", "[TOOL_CALLS]g[ARGS]")]
)
def test_a_call_is_made_in_the_models_own_format(tool_format, opening, capfd):
    tags = ["<call>", "</call>", "[TOOL_CALLS]"]
    bundle = with_template(
        tiny_bundle(),
        TEMPLATES["pairs"].replace(
            " | tojson }}{% for m", " | map(attribute='function.name') | join }}{% for m"
        ),
        tags,
        True,
    )
    with Engine.load(bundle, tool_format=tool_format) as loaded:
        choice = {"function": {"name": "g"}}
        reply = loaded.chat(QUESTION, tools=TOOLS, tool_choice=choice, reasoning_effort="none")
    assert reply.result.text.startswith(opening) and reply.finish_reason == "tool_calls"
    jsonschema.validate(json.loads(reply.tool_calls[0].arguments), SCHEMA)
    inspect.run([str(bundle)])
    assert "<call>NAME<k>KEY</k><v>VALUE</v></call> (from the chat" in capfd.readouterr().out


def test_a_reply_goes_back_into_the_conversation(engine):
    reply = engine.chat(QUESTION, saying(CALL), tools=TOOLS)
    answer = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "r"}
    second = engine.chat([*QUESTION, reply.to_message(), answer], saying("OK"), tools=TOOLS)
    want = engine.tokenize("(f)(g)[user ?][assistant  k=2][tool r]", raw=True)
    assert second.result.prompt_token_ids == want


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"messages": "Hello"}, "messages must be a list"),
        ({"messages": []}, "one or more objects"),
        ({"sampling": Sampling(n=2)}, "n must be 1 in a chat"),
        ({"sampling": {"seed": 1}}, "a Sampling"),
        ({"tools": [len]}, "an object with a function"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": TOOLS, "tool_choice": "f"}, "unknown tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "h"}}}, "among the tools"),
        ({"parallel_tool_calls": "no"}, "true or false"),
        ({"chat_template_kwargs": [1]}, "a mapping"),
        ({"adapter": "absent"}, "no adapter"),
    ],
)
def test_misuse_is_explained(engine, arguments, message):
    with pytest.raises(SharkrunError, match=message):
        engine.chat(**{"messages": QUESTION} | arguments)
