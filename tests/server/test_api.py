"""OpenAI's own client, sync and async, against the server on a real model."""

import asyncio
import json
import re
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from sharkrun import Engine, Sampling
from tests.server.running import CHAT, MESSAGES, RESPONSES, TEXT, Server, events, named_events
from tests.support import SMOL, exported

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
CITY = {"city": {"enum": ["Oslo", "Lima"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}}
WEATHER = {"type": "object", "properties": CITY, "required": ["city", "days"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "clock", "description": "Tells the time"}},
]


@pytest.fixture(scope="module")
def server():
    with Server(exported(SMOL, weights="q8"), key="sesame") as running:
        yield running


@pytest.fixture(scope="module")
def engine():
    with Engine.load(exported(SMOL, weights="q8")) as loaded:
        yield loaded


class Caller:
    """Gives a stream as the list of its chunks."""

    def __init__(self, server, is_async):
        self.server = server
        self.is_async = is_async

    def chat(self, messages=FRANCE, **fields):
        return self.call(lambda client: client.chat.completions.create, messages=messages, **fields)

    def text(self, prompt, **fields):
        return self.call(lambda client: client.completions.create, prompt=prompt, **fields)

    def call(self, method, **fields):
        fields = {"model": "any name", "temperature": 0} | fields

        async def run():
            async with openai.AsyncOpenAI(**self.server.options) as client:
                made = await method(client)(**fields)
                return [chunk async for chunk in made] if fields.get("stream") else made

        if self.is_async:
            return asyncio.run(run())
        made = method(self.server.client)(**fields)
        return list(made) if fields.get("stream") else made


@pytest.fixture(params=["sync", "async"])
def api(request, server):
    return Caller(server, request.param == "async")


def test_chat_is_the_engines_answer_streamed_or_not(api, engine):
    (want,) = engine.generate([FRANCE])
    answer = api.chat()
    (choice,) = answer.choices
    assert "Paris" in want.text and (answer.object, answer.model) == ("chat.completion", SMOL)
    assert (choice.message.role, choice.message.content) == ("assistant", want.text)
    assert choice.finish_reason == "stop"

    *chunks, last = api.chat(stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == want.text
    assert (chunks[0].choices[0].delta.role, chunks[0].choices[0].delta.content) == (
        "assistant",
        "The",
    )
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, "stop"]
    assert last.choices == [] and not any(chunk.usage for chunk in chunks)
    for usage in (answer.usage, last.usage):
        assert usage.prompt_tokens == want.usage.prompt_tokens
        assert usage.completion_tokens == want.usage.completion_tokens == len(chunks)
        assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    assert last.usage.prompt_tokens_details.cached_tokens == 32


def test_events_on_the_wire(server):
    body = {"messages": FRANCE, "max_tokens": 2, "stream": True}
    response = server.call(CHAT, body)
    assert response.headers["content-type"].startswith("text/event-stream")
    assert [("usage" in e, len(e["choices"])) for e in events(response.text)] == [(False, 1)] * 2
    body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    assert all(e["usage"]["completion_tokens"] for e in events(server.call(CHAT, body).text))


def test_sampling_fields_reach_the_engine(api, engine):
    standard = {"temperature": 1.2, "top_p": 0.95, "seed": 0, "n": 3, "stop": [" and", "."]}
    standard |= {"presence_penalty": 0.5, "frequency_penalty": 0.5, "logit_bias": {"253": 2}}
    extra = {"top_k": 30, "min_p": 0.01, "repetition_penalty": 1.1, "ignore_eos": True}
    sampling = Sampling(max_tokens=10, logprobs=2, **standard, **extra)
    want = engine.generate([FRANCE], sampling)[0].choices
    extra |= {"ttft_ms": 1e6, "tbt_ms": 0, "priority": -1}
    fields = standard | {"extra_body": extra, "logprobs": True, "top_logprobs": 2, "user": "a"}
    got = api.chat(max_completion_tokens=10, **fields).choices
    assert len({choice.text for choice in want}) > 1
    for index, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        assert (ours.index, ours.message.content) == (index, theirs.text)
        assert ours.finish_reason == theirs.finish_reason
        entries = ours.logprobs.content
        assert [entry.logprob for entry in entries] == theirs.logprobs
        tops = [[each.logprob for each in entry.top_logprobs] for entry in entries]
        assert tops == [[logprob for _, logprob in top] for top in theirs.top_logprobs]
        assert b"".join(bytes(entry.bytes) for entry in entries).startswith(theirs.text.encode())


def test_batched_and_token_id_prompts(api, engine):
    prompts = ["One, two, three,", "Dear Sir,"]
    sampling = Sampling(max_tokens=4, n=2, temperature=1, seed=3)
    want = [c.text for r in engine.generate(prompts, sampling, raw=True) for c in r.choices]
    ids = [engine.tokenize(prompt, raw=True) for prompt in prompts]
    fields = {"max_tokens": 4, "n": 2, "temperature": 1, "seed": 3}
    assert [choice.text for choice in api.text(prompts, **fields).choices] == want
    assert [choice.text for choice in api.text(ids[0], **fields).choices] == want[:2]
    joined = [""] * 4
    for chunk in api.text(ids, stream=True, **fields):
        joined[chunk.choices[0].index] += chunk.choices[0].text
    assert joined == want


def test_echo_scores_the_prompt(api, engine):
    text = "A shark 🦈 is a fish."
    want = [logprob for score in engine.score(text) for logprob in score.logprobs]
    answer = api.text(text, echo=True, max_tokens=0, logprobs=1)
    (choice,) = answer.choices
    scores = choice.logprobs
    assert (choice.text, answer.usage.completion_tokens) == (text, 0)
    assert scores.token_logprobs == [None, *want] and scores.top_logprobs[0] is None
    assert all(t in top for t, top in zip(scores.tokens[1:], scores.top_logprobs[1:], strict=True))
    assert any(token.startswith("bytes:") for token in scores.tokens)
    assert scores.text_offset[-2:] == [text.index(" fish"), text.index(".")]

    (longer,) = api.text(text, echo=True, max_tokens=2, logprobs=1).choices
    assert longer.text == text + api.text(text, max_tokens=2).choices[0].text
    assert longer.logprobs.token_logprobs[:-2] == scores.token_logprobs
    assert api.text([5], echo=True, max_tokens=0, logprobs=0).choices[0].logprobs.text_offset == [0]


def test_a_salt_keeps_caches_apart(api):
    def cached(salt):
        usage = api.text([9] * 20, max_tokens=1, extra_body={"cache_salt": salt}).usage
        return usage.prompt_tokens_details.cached_tokens

    first = f"a{api.is_async}"
    second = f"b{api.is_async}"
    assert [cached(first), cached(first), cached(second)] == [0, 16, 0]


def test_null_means_absent_and_text_parts_are_text(api, server):
    nulls = dict.fromkeys(["n", "stop", "tools", "seed", "logprobs", "stream", "response_format"])
    parts = [{"role": "user", "content": [{"type": "text", "text": FRANCE[0]["content"]}]}]
    body = nulls | {"messages": parts, "temperature": 0, "max_tokens": 3, "novelty": 1}
    want = api.chat(max_tokens=3).choices[0].message.content
    assert server.json(CHAT, body)["choices"][0]["message"]["content"] == want


def test_errors_are_those_that_the_client_knows(api, server):
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    with pytest.raises(openai.BadRequestError, match="images are not supported"):
        api.chat(image, stream=True)
    with pytest.raises(openai.BadRequestError) as raised:
        api.text([1] * 9000)
    assert raised.value.code == "context_length_exceeded"
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="other").models.list()


def test_models_and_tokens(server, engine):
    (model,) = server.client.models.list()
    assert (model.id, model.max_model_len) == (SMOL, 8192)
    assert server.client.models.retrieve(SMOL) == model
    text = "<|im_start|>a🦈 b"
    tokens = server.json("/tokenize", {"prompt": text})["tokens"]
    assert tokens == engine.tokenize(text, raw=True)
    assert server.json("/tokenize", {"content": text})["tokens"] == tokens
    assert server.json("/detokenize", {"tokens": tokens})["prompt"] == text
    assert server.json("/tokenize", {"messages": FRANCE})["tokens"] == engine.tokenize(FRANCE)


class Capital(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    is_coastal: bool


def test_structured_output(api):
    def said(**fields):
        return api.chat(max_tokens=40, **fields).choices[0].message.content

    parse = {"messages": FRANCE, "response_format": Capital}
    answer = api.call(lambda client: client.chat.completions.parse, **parse)
    assert answer.choices[0].message.parsed.city == "Paris"
    closing = {"109": 8}  # A small model needs a push towards the closing brace.
    assert isinstance(
        json.loads(said(response_format={"type": "json_object"}, logit_bias=closing)), dict
    )
    assert said(extra_body={"structured_outputs": {"choice": ["Lyon", "Paris"]}}) == "Paris"
    assert re.fullmatch(r"\d{3}/[a-c]", said(extra_body={"guided_regex": r"\d{3}/[a-c]"}))


def test_required_and_named_calls_fit_the_tools(api):
    named = {"type": "function", "function": {"name": "weather"}}
    (choice,) = api.chat(tools=TOOLS, tool_choice=named).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert call.function.name == "weather"
    jsonschema.validate(json.loads(call.function.arguments), WEATHER)

    fields = {"tools": TOOLS[1:], "tool_choice": "required", "parallel_tool_calls": False}
    (only,) = api.chat(**fields).choices[0].message.tool_calls
    assert (only.function.name, json.loads(only.function.arguments)) == ("clock", {})

    result = {"role": "tool", "tool_call_id": call.id, "content": "Rain"}
    answer = api.chat(
        [*FRANCE, choice.message, result], tools=TOOLS, tool_choice="none", max_tokens=2
    )
    assert answer.choices[0].message.content and not answer.choices[0].message.tool_calls


def test_reasoning_and_free_calls_are_parsed_streamed_or_not(api):
    """The grammar stands in for a larger model's own choice of words."""
    reply = (
        '<think>Hm.</think>\nOK <tool_call>{"name": "weather", "arguments": {"k":3}}</tool_call>'
    )
    reply += '\n<tool_call>{"name": "clock", "arguments": {}}</tool_call>'
    forced = {"structured_outputs": {"grammar": f"start: {json.dumps(reply)}"}}
    (choice,) = api.chat(tools=TOOLS, extra_body=forced).choices
    message = choice.message
    assert (message.reasoning_content, message.content) == ("Hm.", "OK")
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls]
    assert calls == [("weather", '{"k":3}'), ("clock", "{}")]

    chunks = [chunk.choices[0] for chunk in api.chat(tools=TOOLS, extra_body=forced, stream=True)]
    parts = [part for chunk in chunks for part in chunk.delta.tool_calls or ()]
    joined = ["".join(p.function.arguments for p in parts if p.index == index) for index in (0, 1)]
    assert joined == ['{"k":3}', "{}"] and len({part.id for part in parts if part.id}) == 2
    assert "".join(getattr(chunk.delta, "reasoning", "") for chunk in chunks) == "Hm."
    assert chunks[-1].finish_reason == choice.finish_reason == "tool_calls"


def test_metrics_count_what_happened(server):
    body = {"prompt": [11] * 20, "max_tokens": 5, "ignore_eos": True, "ttft_ms": 1e6, "tbt_ms": 0}
    before = server.metrics()
    server.json(TEXT, body), server.json(TEXT, body)
    after = server.metrics()
    want = {
        "vllm:prompt_tokens_total": 40,
        "vllm:generation_tokens_total": 10,
        "vllm:prefix_cache_queries_total": 40,
        "vllm:prefix_cache_hits_total": 16,
        "vllm:num_preemptions_total": 0,
        "vllm:request_success_total length": 2,
        "vllm:inter_token_latency_seconds_count": 8,
        "sharkrun:planning_seconds_count": 10,
        "sharkrun:deadlines_total ttft met": 2,
        "sharkrun:deadlines_total tbt missed": 8,
        "vllm:prompt_tokens_cached_total": 16,
        "vllm:prompt_tokens_by_source_total local_cache_hit": 16,
        "vllm:prompt_tokens_by_source_total local_compute": 24,
        "vllm:request_prompt_tokens_bucket 10.0": 0,
        "vllm:request_prompt_tokens_bucket 20.0": 2,
        "vllm:request_prompt_tokens_sum": 40,
        "vllm:request_prefill_kv_computed_tokens_sum": 24,
        "vllm:request_generation_tokens_sum": 10,
        "vllm:request_max_num_generation_tokens_sum": 10,
        "vllm:iteration_tokens_total_sum": 24 + 8,
        "vllm:request_time_per_output_token_seconds_count": 2,
    }
    stages = ["request_queue_time", "request_prefill_time", "request_decode_time"]
    for name in ["time_to_first_token", "e2e_request_latency", *stages]:
        want[f"vllm:{name}_seconds_count"] = 2
    grown = {name: after[name] - before[name] for name in after}
    assert {name: grown[name] for name in want} == want
    parts = sum(grown[f"vllm:{name}_seconds_sum"] for name in stages)
    assert parts == pytest.approx(grown["vllm:e2e_request_latency_seconds_sum"])
    decoding = pytest.approx(grown["vllm:request_decode_time_seconds_sum"])
    assert 4 * grown["vllm:request_time_per_output_token_seconds_sum"] == decoding
    assert grown["vllm:inter_token_latency_seconds_sum"] == decoding
    assert after["sharkrun:pages cached device"] > 0 == after["vllm:kv_cache_usage_perc"]


def test_the_three_chat_protocols_give_one_answer(server):
    settings = {"temperature": 0, "guided_regex": "[A-Za-z ]{99}"}
    settings |= {"reasoning_effort": "none", "reasoning": {"effort": "none"}}
    body = settings | {"messages": FRANCE, "max_tokens": 4}
    want = server.json(CHAT, body)["choices"][0]["message"]["content"]
    streamed = named_events(server.call(MESSAGES, body | {"stream": True}).text)
    deltas = [each["delta"] for each in streamed if each["type"] == "content_block_delta"]
    assert "".join(delta["text"] for delta in deltas) == want
    response = server.json(RESPONSES, settings | {"input": FRANCE, "max_output_tokens": 4})
    assert response["output"][0]["content"][0]["text"] == want
    assert server.json(f"{RESPONSES}/{response['id']}") == response
