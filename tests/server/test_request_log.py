"""The log's line for each request, and --log-level."""

import re

import anthropic

from tests.server.running import TEXT, Server, frozen
from tests.support import tiny_bundle, wait_for

SECRET = "private " * 5


def test_each_request_has_one_line_with_its_id_and_counts_and_no_text():
    flags = "--served-model-name=tiny", "--log-level=DEBUG"
    with Server(tiny_bundle(), *flags, key="sesame") as server:

        def line(request_id):
            (found,) = wait_for(lambda: re.findall(f"POST (.*), id {request_id}\n", server.log))
            return re.sub(r"\d+\.\d+ s", "T", found)

        asked = {"model": SECRET, "messages": [{"role": "user", "content": SECRET}]}
        asked |= {"max_tokens": 3, "extra_body": {"ignore_eos": True}}
        answer = server.client.chat.completions.create(**asked)
        counts = "200 in T, 42 + 3 tokens, {} cached, first token in T, model tiny"
        assert line(answer._request_id) == "/v1/chat/completions: " + counts.format(0)
        with anthropic.Anthropic(base_url=server.url, api_key="sesame") as client:
            answer = client.messages.create(**asked)
        assert line(answer._request_id) == "/v1/messages: " + counts.format(32)

        refused = server.call(TEXT, {"prompt": "a", "stop": {SECRET: 1}})
        assert line(refused.headers["x-request-id"]) == f"{TEXT}: 400 in T, model tiny"
        refused = server.call(TEXT, {}, {"Authorization": f"Bearer {SECRET}"})
        assert line(refused.headers["x-request-id"]) == f"{TEXT}: 401 in T"

        with frozen(server):
            cut = server.send(TEXT, {"prompt": "a", "stream": True}).getresponse()
            assert cut.status == 200
            cut.close()
            left = f"{TEXT}: client left in T, 1 + 0 tokens, 0 cached, model tiny"
            assert line(cut.headers["x-request-id"]) == left
    assert server.log.count("POST") == 5 and "token_budget=" in server.log
    assert "private" not in server.log and "sesame" not in server.log
