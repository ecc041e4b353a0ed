"""/v1/responses, through OpenAI's client. Grammars choose the model's words."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from sharkrun.server.responses.store import ResponseStore, StoredResponse
from tests.server.agents import (
    SCHEMA,
    agent_server,
    all_cached,
    cache_chat,
    call_text,
    chat_call,
    saying,
)
from tests.server.running import RESPONSES, named_events

FUNCTION = {"type": "function", "name": "f", "parameters": SCHEMA, "strict": True}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
TOOLS = [
    FUNCTION,
    {"type": "custom", "name": "patch", "format": GRAMMAR},
    {"type": "namespace", "name": "crm", "description": "People.", "tools": [FUNCTION]},
    {"type": "web_search"},
]
NAMES = ["f", "patch", "crm__f"]
CALLS = [call_text("f", k=3), call_text("patch", input='a\n"b"'), call_text("crm__f", k=3)]
NO_THINKING = {"reasoning": {"effort": "none"}}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def server():
    with agent_server() as running:
        yield running


def without_ids(items):
    return [{k: v for k, v in item.items() if k not in ("id", "call_id")} for item in items]


def assert_same_prompt(server, body, messages, tool_names=()):
    salt, length = cache_chat(server, messages, tool_names)
    usage = server.json(RESPONSES, body | salt | {"max_output_tokens": 1})["usage"]
    assert usage["input_tokens"] == length
    assert usage["input_tokens_details"]["cached_tokens"] == all_cached(length) > 0


def test_every_kind_of_item_is_the_same_streamed_and_whole(server):
    body = {"input": "?", "tools": TOOLS, "seed": 1} | saying("<think>Hm</think>Sé", *CALLS)
    whole = server.json(RESPONSES, body)
    response = Response.model_validate(whole)
    thought, _, function, custom, namespaced = response.output
    assert (response.status, response.output_text) == ("completed", "Sé")
    assert thought.content[0].text == "Hm"
    assert (function.name, function.namespace, function.arguments) == ("f", None, '{"k": 3}')
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", 'a\n"b"')
    assert (namespaced.name, namespaced.namespace) == ("f", "crm")
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens

    events = named_events(server.call(RESPONSES, body | {"stream": True}).text)
    typed = [EVENT.validate_python(event) for event in events]
    assert [event.sequence_number for event in typed] == list(range(len(typed)))
    assert (typed[0].type, typed[-1].type) == ("response.created", "response.completed")
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    assert without_ids(done) == without_ids(whole["output"])
    texts = [
        "".join(e.get("delta", "") for e in events if e.get("item_id") == i["id"]) for i in done
    ]
    assert texts == ["Hm", "Sé", '{"k": 3}', 'a\n"b"', '{"k": 3}']


def test_history_is_the_same_as_items_references_or_a_previous_response(server):
    said = saying("<think>Hm</think>So", *CALLS)
    first = server.json(RESPONSES, {"instructions": "Old", "input": "?", "tools": TOOLS} | said)
    kinds = {"function_call": "function_call_output", "custom_tool_call": "custom_tool_call_output"}
    results = [
        {"type": kinds[item["type"]], "call_id": item["call_id"], "output": str(number)}
        for number, item in enumerate(first["output"][2:])
    ]
    calls = [chat_call("f", k=3), chat_call("patch", input='a\n"b"'), chat_call("crm__f", k=3)]
    messages = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "reasoning": "Hm", "content": "So", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": "c", "content": str(number)} for number in range(3)),
    ]
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    for body in (
        {"input": [messages[0], *first["output"], *results]},
        {"input": [messages[0], *references, *results]},
        {"input": results, "previous_response_id": first["id"]},
    ):
        assert_same_prompt(server, body | {"tools": TOOLS}, messages, NAMES)


def test_a_tool_loop_through_the_client(server):
    responses = server.client.responses
    common = {"model": "any", "tools": [FUNCTION], "parallel_tool_calls": False, **NO_THINKING}
    with responses.stream(input="?", tool_choice="required", **common) as stream:
        first = stream.get_final_response()
    (call,) = first.output
    assert (call.name, json.loads(call.arguments)) == ("f", {"k": 3})

    class Answer(pydantic.BaseModel):
        sky: Literal["blue"]

    second = responses.parse(
        input=[{"type": "function_call_output", "call_id": call.call_id, "output": "blue"}],
        previous_response_id=first.id,
        tool_choice="none",
        text_format=Answer,
        **common,
    )
    assert second.output_parsed == Answer(sky="blue")
    assert responses.retrieve(second.id).output_text == second.output_text
    responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(first.id)
    third = responses.create(
        input="?", previous_response_id=second.id, max_output_tokens=1, **common
    )
    assert third.usage.input_tokens > second.usage.input_tokens > first.usage.input_tokens
    assert (third.status, third.incomplete_details.reason) == ("incomplete", "max_output_tokens")


@pytest.mark.parametrize(
    ("choice", "namespace"),
    [
        ({"type": "function", "name": "f"}, None),
        ({"type": "allowed_tools", "mode": "required", "tools": TOOLS[2:]}, "crm"),
    ],
)
def test_tool_choice(server, choice, namespace):
    body = {"input": "?", "tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False}
    (call,) = server.json(RESPONSES, body | NO_THINKING)["output"]
    assert (call["name"], call.get("namespace")) == ("f", namespace)


def test_a_call_that_is_cut_short_is_incomplete(server):
    body = {"input": "?", "tools": TOOLS, "tool_choice": {"type": "function", "name": "f"}}
    body |= NO_THINKING | {"seed": 1}
    length = server.json(RESPONSES, body)["usage"]["output_tokens"]
    response = server.json(RESPONSES, body | {"max_output_tokens": length - 6})
    assert (response["status"], response["output"][0]["status"]) == ("incomplete", "incomplete")


def test_a_request_as_codex_sends_it(server):
    def message(role, text):
        kind = "output_text" if role == "assistant" else "input_text"
        return {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}

    body = {
        "model": "local",
        "instructions": "Code.",
        "input": [
            message("developer", "Sandboxed."),
            message("user", "Fix it."),
            {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "AAAA"},
            {"type": "web_search_call", "status": "completed"},
            message("assistant", "Done."),
            message("developer", "Now offline."),
            message("user", "More."),
        ],
        "tools": [*TOOLS, {"type": "local_shell"}, {"type": "tool_search", "execution": "client"}],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": {"effort": "medium", "summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "019a",
        "text": {"verbosity": "low"},
        "client_metadata": {"x-codex-installation-id": "1"},
    }
    turns = [(each["role"], each["content"][0]["text"]) for each in body["input"] if "role" in each]
    messages = [{"role": role, "content": text} for role, text in [("system", "Code."), *turns]]
    assert_same_prompt(server, body, messages, NAMES)
    last = named_events(server.call(RESPONSES, body | {"stream": True} | saying("Ok")).text)[-1]
    assert last["type"] == "response.completed"
    assert server.refusal(f"{RESPONSES}/{last['response']['id']}")[0] == 404


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"input": None}, "input", "one or more messages"),
        ({"input": 5}, "input", "a list"),
        ({"input": "a" * 500}, "input", "context length"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input", "images"),
        ({"input": [{"role": "robot", "content": ""}]}, "input", "role"),
        ({"input": [{"type": "compaction"}]}, "input", "compaction"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input", "call_id"),
        ({"input": [{"id": "msg_1"}]}, "input", "no stored item"),
        ({"previous_response_id": "resp_1"}, "previous_response_id", "no stored response"),
        ({"max_output_tokens": 0}, "max_output_tokens", "integer"),
        ({"reasoning": {"effort": "hard"}}, "reasoning.effort", "hard"),
        ({"text": {"format": {"type": "yaml"}}}, "text.format", "yaml"),
        ({"tools": [*TOOLS, FUNCTION | {"name": "crm__f"}]}, "tools", "both"),
        ({"tools": [FUNCTION | {"name": f"f{n}"} for n in range(513)]}, "tools", "512"),
        ({"tools": TOOLS, "tool_choice": {"type": "web_search"}}, "tool_choice", "web_search"),
        ({"background": True}, "background", "not supported"),
        ({"n": 2}, "n", "not supported"),
    ],
)
def test_a_refusal_names_its_field(server, fields, param, words):
    response = server.call(RESPONSES, {"input": "?"} | fields)
    error = json.loads(response.text)["error"]
    assert response.status in (400, 404) and error["param"] == param and words in error["message"]


def test_references_cannot_multiply_a_body(server):
    padding = {"type": "web_search_call", "action": "a" * 7_000_000}
    body = {"input": [padding, {"role": "user", "content": "?"}], "max_output_tokens": 1}
    for _ in range(3):
        body["previous_response_id"] = server.json(RESPONSES, body)["id"]
    assert "over the limit" in server.refusal(RESPONSES, body)[1]


@pytest.mark.parametrize("limit", [{"max_responses": 2}, {"max_bytes": 25}])
def test_the_store_drops_the_least_recently_used(limit):
    store = ResponseStore(**limit)
    stored = StoredResponse("1234", "567", ["8", "90"])
    for name in "abc":
        store.add(name, stored)
        store.get("a")
    assert [store.get(name) for name in "abc"] == [stored, None, stored]
