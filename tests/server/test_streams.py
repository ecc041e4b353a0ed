"""What the streams of all protocols share: keep-alives, and how a failure ends them."""

import asyncio
from types import SimpleNamespace

from sharkrun.server import sse
from tests.server.agents import agent_server
from tests.server.running import CHAT, MESSAGES, RESPONSES, TEXT, events, frozen, named_events

MESSAGE = {"messages": [{"role": "user", "content": "?"}]}
BODIES = {CHAT: MESSAGE, TEXT: {"prompt": "a"}, MESSAGES: MESSAGE, RESPONSES: {"input": "?"}}
COMMENT = ": keep-alive\n\n"


def start_streams(server):
    short = {"stream": True, "max_tokens": 2, "max_output_tokens": 2, "ignore_eos": True}
    return {path: server.send(path, body | short).getresponse() for path, body in BODIES.items()}


def next_event(response):
    return b"".join(iter(response.readline, b"\n")).decode() + "\n"


def test_silent_streams_are_kept_alive_and_failed_ones_are_logged_as_such():
    with agent_server("--drain-timeout", 0.1) as server:
        with frozen(server):
            streams = start_streams(server)
            assert next_event(streams[CHAT]) == next_event(streams[TEXT]) == COMMENT
            assert named_events(next_event(streams[MESSAGES])) == [{"type": "ping"}]
            types = [named_events(next_event(streams[RESPONSES]))[0]["type"] for _ in range(3)]
            assert types == ["response.created", "response.in_progress", "response.in_progress"]
        texts = {path: stream.read().decode() for path, stream in streams.items()}
        assert len(events(texts[CHAT])) == len(events(texts[TEXT])) == 2
        assert named_events(texts[MESSAGES])[-1]["type"] == "message_stop"
        assert named_events(texts[RESPONSES])[-1]["type"] == "response.incomplete"

        with frozen(server):
            streams = start_streams(server)
            server.process.terminate()
            texts = {path: stream.read().decode() for path, stream in streams.items()}
    assert "error" in events(texts[CHAT])[-1] and "error" in events(texts[TEXT])[-1]
    assert named_events(texts[MESSAGES])[-1]["error"]["type"] == "overloaded_error"
    failed = named_events(texts[RESPONSES])[-1]
    assert failed["type"] == "response.failed"
    for path in BODIES:
        assert server.log.count(f"POST {path}: 200 ") == 1
        assert server.log.count(f"POST {path}: 503 mid-stream ") == 1


def test_a_stream_is_kept_alive_while_its_model_loads_and_may_then_be_refused():
    short = {"stream": True, "max_tokens": 2, "max_output_tokens": 2, "ignore_eos": True}
    with agent_server("--idle-timeout=0") as server:
        good = {path: server.send(path, body | short) for path, body in BODIES.items()}
        with frozen(server):
            bad = {
                path: server.send(path, body | short | {"temperature": -1})
                for path, body in BODIES.items()
            }
            whole = server.send(CHAT, MESSAGE | {"temperature": -1})
            good, bad = ({k: v.getresponse() for k, v in each.items()} for each in (good, bad))
            for streams in (good, bad):
                assert {next_event(streams[path]) for path in (CHAT, TEXT, RESPONSES)} == {COMMENT}
                assert named_events(next_event(streams[MESSAGES])) == [{"type": "ping"}]
        assert whole.getresponse().status == 400
        good, bad = (
            {path: stream.read().decode().replace(COMMENT, "") for path, stream in each.items()}
            for each in (good, bad)
        )
    assert len(events(good[CHAT])) == len(events(good[TEXT])) == 2
    assert named_events(good[MESSAGES])[-1]["type"] == "message_stop"
    assert named_events(good[RESPONSES])[0]["type"] == "response.created"
    for path, text in bad.items():
        last = (events if path in (CHAT, TEXT) else named_events)(text)[-1]
        assert "temperature" in last["error"]["message"]
        assert server.log.count(f"POST {path}: 200 ") == 1
        assert server.log.count(f"POST {path}: 400 mid-stream ") == 1
    assert "Traceback" not in server.log


def test_tokens_that_send_nothing_as_in_a_buffered_call_do_not_put_off_a_keep_alive(monkeypatch):
    clock = SimpleNamespace(seconds=0, monotonic=lambda: clock.seconds)
    monkeypatch.setattr(sse, "time", clock)
    sent = {}

    async def record(message):
        sent[clock.seconds] = message["body"].decode()

    async def a_token_a_second():
        sender = sse.EventSender(record)
        for clock.seconds in range(1, 14):
            await sender.send(["text"] if clock.seconds == 2 else [])

    asyncio.run(a_token_a_second())
    assert sent == {2: "text", 7: COMMENT, 12: COMMENT}
