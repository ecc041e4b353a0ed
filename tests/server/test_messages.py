"""/v1/messages, through Anthropic's client. Grammars choose the model's words."""

import json
from typing import Literal

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

from tests.server.agents import (
    SCHEMA,
    agent_server,
    all_cached,
    anthropic_client,
    cache_chat,
    call_text,
    chat_call,
    saying,
)
from tests.server.running import MESSAGES, named_events

TOOLS = [{"name": "f", "input_schema": SCHEMA}, {"type": "web_search_20250305", "name": "search"}]
QUESTION = {"role": "user", "content": "?"}
ASKED = {"model": "any", "max_tokens": 200, "messages": [QUESTION]}
THINKING = {"thinking": {"type": "enabled", "budget_tokens": 1024}}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


@pytest.fixture(scope="module")
def server():
    with agent_server() as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with anthropic_client(server) as opened:
        yield opened


def user(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


def test_every_kind_of_block_is_the_same_streamed_and_whole(server, client):
    said = saying("<think>Hm</think>Sé", call_text("f", k=3), call_text("f", k=4))
    asked = ASKED | THINKING | {"tools": TOOLS}
    whole = Message.model_validate(server.json(MESSAGES, asked | said))
    with client.messages.stream(**asked, extra_body=said) as stream:
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        thought, text, first, second = message.content
        assert (thought.thinking, text.text, message.stop_reason) == ("Hm", "Sé", "tool_use")
        assert (first.name, first.input, second.input) == ("f", {"k": 3}, {"k": 4})
        assert thought.signature and first.id != second.id

    events = named_events(server.call(MESSAGES, asked | said | {"stream": True}).text)
    types = [EVENT.validate_python(each).type for each in events if each["type"] != "ping"]
    assert [each for each in types if each != "content_block_delta"] == [
        "message_start",
        *["content_block_start", "content_block_stop"] * 4,
        "message_delta",
        "message_stop",
    ]


def test_a_tool_loop_through_the_client(client):
    choice = {"type": "any", "disable_parallel_tool_use": True}
    first = client.messages.create(**ASKED, tools=TOOLS, tool_choice=choice)
    (call,) = first.content
    assert (call.name, call.input, first.stop_reason) == ("f", {"k": 3}, "tool_use")

    class Answer(pydantic.BaseModel):
        sky: Literal["blue"]

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "blue"}
    messages = [QUESTION, {"role": "assistant", "content": first.content}]
    messages += user(result)["messages"]
    second = client.messages.parse(
        **ASKED | {"messages": messages},
        tools=TOOLS,
        tool_choice={"type": "none"},
        output_format=Answer,
    )
    assert (second.parsed_output, second.stop_reason) == (Answer(sky="blue"), "end_turn")


def test_requests_as_claude_code_sends_them_hit_the_cache(server):
    cached = {"cache_control": {"type": "ephemeral"}}
    thought = {"type": "thinking", "thinking": "Hm", "signature": "s"}
    call = {"type": "tool_use", "id": "c", "name": "f", "input": {"k": 3}}
    result = {"type": "tool_result", "tool_use_id": "c", "is_error": True}
    result["content"] = [{"type": "text", "text": "No."}]
    document = {"type": "document", "title": "T", "source": {"type": "text", "data": "D"}}
    body = {
        "model": "claude-sonnet-4-5",
        "messages": [
            {"role": "user", "content": [document, {"type": "text", "text": "Fix it."}]},
            {"role": "assistant", "content": [thought, {"type": "text", "text": "So"}, call]},
            {"role": "user", "content": [result, {"type": "text", "text": "Go on."} | cached]},
            {"role": "system", "content": "Be brief."},
        ],
        "tools": TOOLS,
        "metadata": {"user_id": '{"device_id":"1","session_id":"2"}'},
        "max_tokens": 32000,
        "thinking": {"type": "adaptive"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
    }
    calls = [chat_call("f", k=3)]
    messages = [
        {"role": "system", "content": "You code."},
        {"role": "user", "content": "T\nD\nFix it."},
        {"role": "assistant", "reasoning": "Hm", "content": "So", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "c", "content": "Error: No."},
        {"role": "user", "content": "Go on."},
        {"role": "system", "content": "Be brief."},
    ]
    salt, length = cache_chat(server, messages, ["f"])
    for nonce in ("1fdf3", "6d579"):
        header = f"x-anthropic-billing-header: cc_version=2.1.150; cc_entrypoint=cli; cch={nonce};"
        body["system"] = [{"type": "text", "text": text} | cached for text in (header, "You code.")]
        assert server.json(f"{MESSAGES}/count_tokens?beta=true", body) == {"input_tokens": length}
        streamed = body | salt | saying("Ok") | {"stream": True}
        events = named_events(server.call(f"{MESSAGES}?beta=true", streamed).text)
        start = next(each for each in events if each["type"] == "message_start")
        for usage in (start["message"]["usage"], events[-2]["usage"]):
            assert usage["cache_read_input_tokens"] == all_cached(length)
            assert usage["input_tokens"] == length - all_cached(length)


@pytest.mark.parametrize(
    ("fields", "text", "reason", "stop"),
    [
        ({"stop_sequences": ["z", "é c", "b é c"]}, "a ", "stop_sequence", "b é c"),
        ({"stop_sequences": ["d", "é c"]}, "a b ", "stop_sequence", "é c"),
        ({"stop_sequences": ["d e"]}, "a b é c d", "end_turn", None),
        ({"max_tokens": 3}, "a b", "max_tokens", None),
    ],
)
def test_the_stop_reason(server, fields, text, reason, stop):
    message = server.json(MESSAGES, ASKED | saying("a b é c d") | fields)
    assert message["content"] == [{"type": "text", "text": text}]
    assert (message["stop_reason"], message["stop_sequence"]) == (reason, stop)


def test_the_count_includes_a_schema_that_the_prompt_describes(server):
    plain = ASKED | {"tools": TOOLS, "max_tokens": 1}
    body = plain | {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}
    counts = [server.json(f"{MESSAGES}/count_tokens", b)["input_tokens"] for b in (plain, body)]
    usage = server.json(MESSAGES, body)["usage"]
    assert counts[0] < counts[1] == usage["input_tokens"] + usage["cache_read_input_tokens"]


def test_a_full_context_has_its_own_reason(server):
    body = ASKED | user({"type": "text", "text": "a" * 370}) | {"ignore_eos": True}
    assert server.json(MESSAGES, body)["stop_reason"] == "model_context_window_exceeded"


def test_thinking_is_off_unless_asked_for_and_a_last_assistant_turn_is_continued(client):
    def count(messages=(QUESTION,), **fields):
        return client.messages.count_tokens(model="any", messages=messages, **fields).input_tokens

    opening = len("[user ?][assistant ")
    assert count(**THINKING) == count(output_config={"effort": "low"}) == opening
    assert count() == count(thinking={"type": "disabled"}) == opening + 2
    assert count([QUESTION, {"role": "assistant", "content": "One,"}]) == opening + len("One,")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": []}, "one or more"),
        ({"messages": [{"role": "tool", "content": ""}]}, "role"),
        ({"messages": [{"role": "user"}]}, "content"),
        (user({"type": "text", "text": "a" * 500}), "prompt is too long"),
        (user({"type": "image", "source": {}}), "images are not supported"),
        (user({"type": "document", "source": {"type": "base64"}}), "plain text"),
        (user({"type": "tool_result"}), "tool_use_id"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "search"}}, "among the tools"),
        ({"thinking": {"type": "deep"}}, "deep"),
        ({"stop_sequences": [1]}, "strings"),
        ({"output_config": {"format": {"type": "yaml"}}}, "yaml"),
    ],
)
def test_a_refusal_has_anthropics_shape(server, fields, words):
    response = server.call(MESSAGES, ASKED | fields)
    error = ErrorResponse.model_validate_json(response.text).error
    assert (response.status, error.type) == (400, "invalid_request_error")
    assert words in error.message


def test_refusals_before_the_handler_have_the_shape_too(server):
    wrong = anthropic_client(server, "wrong")
    with wrong, pytest.raises(anthropic.AuthenticationError) as caught:
        wrong.messages.create(**ASKED)
    assert ErrorResponse.model_validate(caught.value.body).error.type == "authentication_error"
    for body, status in [(b"{", 400), (None, 405)]:
        response = server.call(MESSAGES, body)
        assert (response.status, json.loads(response.text)["type"]) == (status, "error")
