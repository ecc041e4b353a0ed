"""Rude clients, bad input and a failing worker, against the server on a tiny model."""

import json
import os
import signal
import socket
import time

import psutil
import pytest

from tests.server.running import CHAT, TEXT, Server, events, frozen, wait_for_pause
from tests.server.soak import soak
from tests.support import sharkrun, tiny_bundle, wait_for

LONG = {"prompt": "abc", "max_tokens": 390, "ignore_eos": True, "seed": 1, "logprobs": 0}
SHORT = LONG | {"max_tokens": 8}
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def server():
    flags = "--pages", 40, "--token-budget", 2, "--preempt", "swap", "--no-prefix-cache"
    with Server(tiny_bundle(), *flags, "--max-queue", 8, key="sesame") as running:
        yield running


def nested(depth):
    return b'{"prompt": "a", "x": ' + b"[" * depth + b"]" * depth + b"}"


def schema(value):
    return {
        "prompt": "a",
        "response_format": {"type": "json_schema", "json_schema": {"schema": value}},
    }


def tool(**function):
    return {"messages": HELLO, "tools": [{"function": function}], "tool_choice": "required"}


CHAIN = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}, {}]} for n in range(4000)}
BAD = {
    "not valid JSON": (TEXT, b'{"prompt": '),
    "codec can't decode": (TEXT, b'{"prompt": "\xff"}'),
    "a JSON object": (TEXT, b"[]"),
    "more than 64 deep": (TEXT, nested(64)),
    "nested more than": (TEXT, nested(10**6)),
    "temperature must be": (TEXT, b'{"prompt": "a", "temperature": NaN}'),
    "prompt must be text": (TEXT, {}),
    "the prompt is empty": (TEXT, {"prompt": []}),
    "prompt is empty": (TEXT, {"prompt": "", "echo": True, "max_tokens": 0, "logprobs": 1}),
    "a prompt must be": (TEXT, {"prompt": ["a", 5]}),
    "outside the vocabulary": (TEXT, {"prompt": [301]}),
    "maximum context length is 400": (TEXT, {"prompt": "a" * 401}),
    "room for only 400": (CHAT, {"messages": [{"role": "user", "content": "a" * 10**6}]}),
    "n must be": (TEXT, {"prompt": "a", "n": 257}),
    "limit of 1024 choices": (TEXT, {"prompt": ["a"] * 1025}),
    "up to 64 strings": (TEXT, {"prompt": "a", "stop": ["x"] * 65}),
    "max_tokens must be": (TEXT, {"prompt": "a", "max_tokens": 0}),
    "stream must be": (TEXT, {"prompt": "a", "stream": "yes"}),
    "suffix is not supported": (TEXT, {"prompt": "a", "suffix": "b"}),
    "messages must be": (CHAT, {"messages": []}),
    "role must be": (CHAT, {"messages": [{"content": "a"}]}),
    "json_schema cannot be used": (TEXT, schema({"type": "shark"})),
    "too deeply to compile": (TEXT, schema({"$ref": "#/$defs/d0", "$defs": CHAIN | {"d4000": {}}})),
    "limit of 262144": (TEXT, schema({"const": "a" * 2**18})),
    "regex cannot be used": (TEXT, {"prompt": "a", "guided_regex": "(" * 10**5}),
    "grammar cannot be": (TEXT, {"prompt": "a", "guided_grammar": "start: " + "(" * 10**5}),
    "takes over 3 s": (TEXT, {"prompt": "a", "guided_regex": "a?" * 10**5}),
    "only one of": (TEXT, schema({}) | {"guided_regex": "a"}),
    "a tool's name": (CHAT, tool(name='a"b')),
    "cannot be used": (CHAT, tool(name="f", parameters={"type": 5})),
    "among the tools": (CHAT, tool(name="f") | {"tool_choice": {"function": {"name": "g"}}}),
    "no tools": (CHAT, {"messages": HELLO, "tool_choice": "required"}),
    "a token id": ("/detokenize", {"tokens": ["a"]}),
}


def test_bad_requests_are_refused_and_harm_nobody(server):
    want = server.json(TEXT, LONG)["choices"]
    beside = server.send(TEXT, LONG)
    for cause, (path, body) in BAD.items():
        status, message = server.refusal(path, body)
        assert (status, cause in message) == (400, True), message
    assert server.refusal(TEXT, b" " * (8 << 20) + b"{}")[0] == 413
    assert server.refusal(TEXT, iter([b" " * 2**20] * 9))[0] == 413
    assert [server.refusal(path)[0] for path in ("/v1/moderations", TEXT)] == [404, 405]
    assert json.load(beside.getresponse())["choices"] == want
    assert server.call(TEXT, nested(63)).status == 200
    assert server.call(TEXT, b"\xef\xbb\xbf" + json.dumps(SHORT).encode()).status == 200


def test_any_value_in_any_field_is_answered_or_refused(server):
    names = """prompt messages tools tool_choice response_format structured_outputs stream_options
    stop logprobs top_logprobs logit_bias echo n seed user priority max_completion_tokens best_of
    chat_template_kwargs guided_json guided_choice stop_token_ids top_p tokens content""".split()  # noqa: SIM905
    inner = {"role": [], "type": [], "function": 1, "json": 1, "messages": 1, "tool_calls": 1}
    for name in names:
        for value in (True, -1, 1e300, "x", [], [[]], [None], inner, [inner]):
            for path in (CHAT, TEXT, "/tokenize"):
                body = {"prompt": "a", "messages": HELLO, "max_tokens": 1, name: value}
                body |= {"max_completion_tokens": 1} if value == -1 else {}
                assert server.call(path, body).status in (200, 400), (path, name, value)


def with_each_string_extended(value, text):
    """Yields a copy of some JSON for each of its strings, keys too, with `text` added to it."""
    if isinstance(value, str):
        yield value + text
    elif isinstance(value, list):
        for index, item in enumerate(value):
            for new in with_each_string_extended(item, text):
                yield [*value[:index], new, *value[index + 1 :]]
    elif isinstance(value, dict):
        for key, item in value.items():
            yield {name + text * (name == key): each for name, each in value.items()}
            for new in with_each_string_extended(item, text):
                yield value | {key: new}


@pytest.mark.parametrize("text", ["\ud800", "\0\udfff%s{}\u2028\U0010ffff"], ids=ascii)
def test_any_string_in_any_place_is_answered_or_refused(server, text):
    shape = {"type": "object", "properties": {"k": {"enum": ["v"], "description": "d"}}}
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "user", "name": "n", "content": [{"type": "text", "text": "a"}]},
        {"role": "assistant", "content": "b", "reasoning_content": "r", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "d"},
    ]
    names = {"model": "m", "user": "u", "cache_salt": "s", "stop": ["x"], "logit_bias": {"1": 1}}
    for path, body in (
        (TEXT, names | {"prompt": ["a"], "echo": True, "logprobs": 1, "stream": True}),
        (TEXT, {"prompt": "a", "adapter": "a"}),
        (TEXT, schema(shape)),
        (TEXT, {"prompt": "a", "guided_regex": "a"}),
        (TEXT, {"prompt": "a", "guided_choice": ["a"]}),
        (TEXT, {"prompt": "a", "guided_json": "{}"}),
        (TEXT, {"prompt": "a", "guided_grammar": 'start: "a" //'}),
        (CHAT, {"messages": messages, "chat_template_kwargs": {"k": "v"}}),
        (CHAT, tool(name="f", description="d", parameters=shape) | {"reasoning_effort": "low"}),
        ("/tokenize", {"prompt": "a"}),
        ("/detokenize", {"tokens": ["a"]}),
    ):
        for changed in with_each_string_extended(body, text):
            response = server.call(path, changed | {"max_tokens": 1})
            assert response.status in (200, 400), (changed, response.text)
            assert response.status == 400 or '"error"' not in response.text


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (TEXT, {"prompt": "a", "n": 0}, "n"),
        (TEXT, {"prompt": ["a"] * 1025}, "prompt"),
        (TEXT, {"prompt": "a", "suffix": "b"}, "suffix"),
        (TEXT, schema({"type": "shark"}), "response_format"),
        (CHAT, {"messages": HELLO, "max_completion_tokens": 0}, "max_completion_tokens"),
        (CHAT, {"messages": [{"role": "user", "content": "a" * 500}]}, "messages"),
    ],
)
def test_an_error_names_its_param(server, path, body, param):
    assert json.loads(server.call(path, body).text)["error"]["param"] == param


def test_the_key_guards_all_but_health_and_the_page(server):
    for header in ("", "Bearer other", "Basic sesame", "Bearer é"):
        for path in ("/metrics", "/status", "/v1/models", "/nowhere"):
            assert server.refusal(path, None, {"Authorization": header})[0] == 401
        assert server.refusal("/tokenize", {"prompt": "a"}, {"Authorization": header})[0] == 401
    for path in ("/health", "/", "/page.js"):
        assert server.call(path, None, {"Authorization": ""}).status == 200
    server.json(TEXT + "?key=sesame", {"prompt": "private words"})
    server.refusal(TEXT, {"prompt": ["private words", 1]})
    assert f"POST {TEXT}: 200" in server.log
    assert "sesame" not in server.log and "private" not in server.log


def test_other_origins_are_kept_out_unless_allowed():
    friend = "https://friend.example"
    with Server(tiny_bundle(), "--allow-origin", friend + "/") as server:
        for headers in (
            {"Origin": "https://other.example", "Content-Type": "text/plain"},
            {"Origin": "null"},
            {"Origin": "http://127.0.0.1:1"},
            {"Host": "other.example", "Origin": "http://other.example"},
            {"Host": "other.example"},
        ):
            assert server.refusal(TEXT, SHORT, headers)[0] == 403
        assert server.call(TEXT, SHORT, {"Origin": server.url}).status == 200
        response = server.call(TEXT, SHORT, {"Origin": friend})
        assert (response.status, response.headers["access-control-allow-origin"]) == (200, friend)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("state", ["waiting", "prefilling", "decoding", "swapped"])
def test_a_disconnect_cancels(server, state, stream):
    body = LONG | {"stream": stream} | ({"prompt": "a" * 300} if state == "prefilling" else {})
    count = {"waiting": 3, "swapped": 2}.get(state, 1)
    aborted = server.metrics()["vllm:request_success_total abort"]
    worker = server.worker
    with frozen(server):
        connections = [server.send(TEXT, body) for _ in range(count)]
        while not server.requests()[state]:  # A few steps at a time, or it could be missed.
            worker.resume()
            server.call("/health")
            worker.suspend()
        logged = server.log.count("POST")
        for connection in connections:
            connection.close()
        wait_for(lambda: server.log.count("POST") == logged + count)
        steps = server.json("/status")["stats"]["steps"]
    wait_for(server.is_idle)
    assert server.json("/status")["stats"]["steps"] <= steps + 3
    assert server.metrics()["vllm:request_success_total abort"] == aborted + count


def test_a_full_queue_answers_429(server):
    with frozen(server):
        first = server.send(TEXT, SHORT | {"n": 7, "stream": True}).getresponse()
        assert server.call(TEXT, SHORT | {"n": 2}).status == 429
        second = server.send(TEXT, SHORT | {"stream": True}).getresponse()
        response = server.call(TEXT, SHORT)
        assert (response.status, response.headers["retry-after"]) == (429, "1")
        assert server.call("/health").status == 200
    assert [len(events(each.read().decode())) for each in (first, second)] == [56, 8]
    assert len(server.json(TEXT, SHORT | {"n": 9})["choices"]) == 9


def test_only_a_client_that_stops_reading_is_dropped():
    with Server(tiny_bundle(), "--send-timeout", 1) as server:
        body = {"prompt": [9] * 300, "echo": True, "max_tokens": 0, "logprobs": 20, "n": 4}
        slow = server.send(TEXT, body, buffer=1024).getresponse()
        data = b""
        while part := slow.read(4096):
            data += part
            time.sleep(0.015)
        assert len(json.loads(data)["choices"]) == 4

        body = LONG | {"n": 256, "logprobs": 20, "stream": True}
        stalled = server.send(TEXT, body, buffer=1024)
        assert server.json(TEXT, SHORT)["usage"]["completion_tokens"] == 8
        wait_for(lambda: server.metrics()["vllm:request_success_total abort"] == 256)
        assert server.is_idle()
        stalled.close()


def test_a_hung_worker_fails_the_health_check_and_is_replaced():
    with Server(tiny_bundle(), "--step-timeout", 3) as server:
        want = server.json(TEXT, LONG)["choices"]
        worker = server.worker
        worker.suspend()
        assert server.call("/health").status == 200
        waiting = server.send(TEXT, LONG)
        wait_for(lambda: server.call("/health").status == 503)
        assert json.load(waiting.getresponse())["choices"] == want
        assert server.call("/health").status == 200 and not worker.is_running()
        assert "--step-timeout" in server.log


@pytest.mark.parametrize(
    ("number", "drain"), [(signal.SIGTERM, 60), (signal.SIGTERM, 0), (signal.SIGHUP, 60)]
)
def test_a_signal_drains_and_leaves_no_child(number, drain):
    with Server(tiny_bundle(), "--drain-timeout", drain) as server:
        server.json(TEXT, SHORT | {"guided_regex": "a+"})
        children = psutil.Process(server.process.pid).children()
        with frozen(server):
            response = server.send(TEXT, LONG | {"stream": True}).getresponse()
            server.process.send_signal(number)
            wait_for(lambda: "Stopping" in server.log)
            wait_for(lambda: socket.socket().connect_ex(("127.0.0.1", server.port)))
            if not drain:  # A step that never ends does not hold it up.
                server.process.wait(30)
        got = events(response.read().decode())
        assert len(got) == 390 if drain else got[-1]["error"]["message"] == "the engine is closed"
        assert server.process.wait(60) == 0
        assert [child.is_running() for child in children] == [False, False]


@pytest.mark.parametrize("ctrl_c", [False, True])
def test_a_client_that_never_reads_does_not_hold_up_the_end(ctrl_c):
    with Server(tiny_bundle(), "--drain-timeout", 60 if ctrl_c else 0) as server:
        stalled = server.send(TEXT, LONG | {"n": 32, "logprobs": 20, "stream": True}, buffer=1024)
        wait_for_pause(server, 0)
        server.process.terminate()
        if ctrl_c:
            wait_for(lambda: "Stopping" in server.log)
            server.process.send_signal(signal.SIGINT)
        assert server.process.wait(40) == 0
        stalled.close()


def test_the_worker_does_not_outlive_a_killed_server():
    with Server(tiny_bundle()) as server:
        worker = server.worker
        server.process.send_signal(signal.SIGKILL)
        wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)


def test_it_exits_if_the_worker_cannot_come_back(tmp_path):
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    with Server(tiny_bundle(), env={"PYTHONPATH": path}) as server:
        (tmp_path / "sitecustomize.py").write_text("import os; os._exit(3)")
        server.worker.kill()
        assert server.process.wait(60) == 1
        assert "cannot be restarted: the worker exited with status 3" in server.log


def test_bad_flags(server):
    for flags, cause in (
        (["--port", server.port], "already in use"),
        (["--api-key", ""], "not empty"),
        (["--allow-origin", "example.org"], "an origin must be"),
        (["--port", 0, "--pages", 2**30], "pages do not fit"),
    ):
        done = sharkrun("serve", "--vmfb", tiny_bundle(), *flags, timeout=60)
        assert (done.returncode, done.stderr.count("\n")) == (1, 1) and cause in done.stderr


def test_a_short_soak():
    report = soak(num_clients=256, seconds=12)
    assert min(report["good"], report["left"], report["bad"]) > 10 and report["restarts"] == 3
