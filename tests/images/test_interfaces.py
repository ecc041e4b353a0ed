"""A picture gives one answer through Python, the command line, each protocol and the page."""

import base64
import gc
import io
import json
import pickle
import shutil
import signal

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from sharkrun import Engine, Request, Sampling, SharkrunError
from sharkrun.cluster.router import page_keys
from sharkrun.images import prompts
from sharkrun.server.errors import ApiError
from sharkrun.server.openai.chat import prepare_chat
from sharkrun.text.chat import ChatTemplate
from tests.images.models import bundle, chat, data_url, encoded, picture
from tests.images.test_decoding import huge_png
from tests.server.agents import anthropic_client
from tests.server.browser import Tab
from tests.server.running import MESSAGES, RESPONSES, Server
from tests.support import needs, sharkrun, tiny_bundle, wait_for

PICTURE = picture(50, 20)
URL = data_url(PICTURE)
GREEDY = Sampling(temperature=0, max_tokens=16)
CHAT = "/v1/chat/completions"
_DISPATCH = """([kind, bytes, type]) => {
  const transfer = new DataTransfer();
  transfer.items.add(new File([new Uint8Array(bytes)], "given", { type }));
  const options = { clipboardData: transfer, dataTransfer: transfer, bubbles: true };
  const event = new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options);
  document.getElementById("prompt").dispatchEvent(event);
}"""


@pytest.fixture(scope="module")
def reply():
    with Engine.load(bundle("idefics3")) as engine:
        answer, other = (
            engine.chat(chat(x, "What?"), GREEDY) for x in (PICTURE, picture(50, 20, 1))
        )
    assert answer.text != other.text
    return answer


@pytest.fixture(scope="module")
def server():
    with Server(bundle("idefics3")) as running:
        yield running


def with_url(*urls, text="What?"):
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": "auto"}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def test_the_three_protocols(server, reply):
    num_tokens = reply.result.usage.prompt_tokens
    asked = {"model": "any", "temperature": 0}
    done = server.client.chat.completions.create(messages=with_url(URL), max_tokens=16, **asked)
    assert (done.choices[0].message.content, done.usage.prompt_tokens) == (reply.text, num_tokens)
    tokens = server.json("/tokenize", {"messages": with_url(URL)})["tokens"]
    assert tokens == reply.result.prompt_token_ids

    parts = [{"type": "input_image", "image_url": URL}, {"type": "input_text", "text": "What?"}]
    items = [{"role": "user", "content": parts}]
    done = server.client.responses.create(input=items, max_output_tokens=16, **asked)
    assert done.output_text == reply.text
    later = {"previous_response_id": done.id, "input": "And?", "max_output_tokens": 16}
    assert server.json(RESPONSES, later)["usage"]["input_tokens"] > num_tokens

    source = {"type": "base64", "media_type": "image/png", "data": URL.partition(",")[2]}
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": "What?"}]
    asked = {"model": "any", "messages": [{"role": "user", "content": blocks}]}
    with anthropic_client(server) as client:
        done = client.messages.create(max_tokens=16, extra_body={"temperature": 0}, **asked)
        assert done.content[0].text == reply.text
        assert client.messages.count_tokens(**asked).input_tokens == num_tokens

        def count_result(content):
            call = {"type": "tool_use", "id": "a", "name": "screenshot", "input": {}}
            result = {"type": "tool_result", "tool_use_id": "a", "content": content}
            turns = [
                {"role": "assistant", "content": [call]},
                {"role": "user", "content": [result]},
            ]
            return client.messages.count_tokens(model="any", messages=turns).input_tokens

        assert count_result(blocks) - count_result(blocks[1:]) == num_tokens - len("[What?]")


def test_refusals_name_their_cause(server, tmp_path):
    PICTURE.save(tmp_path / "there.png")
    large = "data:;base64," + base64.b64encode(huge_png(8000, 8000)).decode()
    for messages, words in [
        (with_url(f"{server.url}/health"), "fetches no address"),
        (with_url(URL, str(tmp_path / "there.png")), "image 2: only a data URL"),
        (with_url((tmp_path / "there.png").as_uri()), "opens no path"),
        (with_url(*[URL] * 65), "65 images are over the limit of 64"),
        (with_url(*[large] * 5), "320000000 pixels, over the limit"),
        (with_url(URL, text="An <image> tag"), "may not have <image>"),
    ]:
        status, message = server.refusal(CHAT, {"messages": messages})
        assert status == 400 and words in message
    block = {"type": "image", "source": {"type": "url", "url": f"{server.url}/health"}}
    refused = server.call(MESSAGES, {"messages": [{"role": "user", "content": [block]}]})
    assert refused.status == 400 and "fetches no address" in refused.text


def test_pictures_are_refused_while_open_requests_hold_too_many(monkeypatch):
    monkeypatch.setattr(prompts, "MAX_HELD_BYTES", 1)
    asked = {"messages": with_url(URL), "max_tokens": 1}
    with Engine.load(bundle("idefics3")) as engine:
        gc.disable()  # The room has to come back as soon as a request ends.
        try:
            _, job, _ = prepare_chat(engine, asked)
            with pytest.raises(ApiError, match="full of images"):
                prepare_chat(engine, asked)
            assert prepare_chat(engine, {"messages": [{"role": "user", "content": "Text"}]})
            engine.start([job])
            stream = job.stream
            del job
            assert stream.result().usage.completion_tokens == 1
            wait_for(lambda: not engine.preprocessor.images.is_full, 10)
        finally:
            gc.enable()


def test_a_prompt_reaches_a_replica_with_its_images_and_is_routed_by_them(reply):
    with Engine.load(bundle("idefics3")) as engine:
        sent = [engine.tokenize(chat(each, "What?")) for each in (PICTURE, picture(50, 20, 1))]
        first, second = (page_keys(Request(tokens), tokens, 16) for tokens in sent)
        assert sent[0] == sent[1] and first[0] != second[0]
        (result,) = engine.generate([pickle.loads(pickle.dumps(Request(sent[0])))], GREEDY)
        assert result.choices == reply.result.choices


def test_a_model_with_no_tower_is_refused_by_name():
    with Engine.load(tiny_bundle()) as engine, pytest.raises(SharkrunError, match="a llama model"):
        engine.chat(chat(PICTURE, "What?"))


def test_a_template_that_reads_only_parts_gets_text_as_parts():
    source = "{% for m in messages %}{% for part in m.content %}{{ part.text }}"
    source += "{{ '#' if part.type == 'image' }}{% endfor %};{% endfor %}"
    messages = [*chat("a", PICTURE, PICTURE, "b"), {"role": "assistant", "content": "c"}]
    assert ChatTemplate(source, {}).render(messages, {}) == "a##b;c;"


def test_the_command_line(reply, tmp_path):
    path = tmp_path / "A cat.png"
    PICTURE.save(path)
    flags = "--vmfb", bundle("idefics3"), "--temperature", 0, "--max-tokens", 16
    done = sharkrun(*flags, "--image", path, "--prompt", "What?", "--json")
    assert json.loads(done.stdout)["choices"][0]["text"] == reply.result.text
    typed = f"/image {tmp_path}/missing.png\n/image '{path}'\nWhat?\nAnd?\n"
    done = sharkrun("chat", *flags, "--stats", input=typed)
    first, second = (json.loads(line) for line in done.stderr.splitlines() if line.startswith("{"))
    assert first["prompt_tokens"] == reply.result.usage.prompt_tokens < second["prompt_tokens"]
    assert second["cached_tokens"] > 0 and "cannot use the picture" in done.stderr


@pytest.mark.slow
def test_a_restarted_worker_encodes_the_picture_again(server, reply):
    asked = {"messages": with_url(URL), "temperature": 0, "max_tokens": 16}
    server.json(CHAT, asked)
    killed = server.worker
    killed.send_signal(signal.SIGKILL)
    wait_for(lambda: server.worker != killed)
    assert server.json(CHAT, asked)["choices"][0]["message"]["content"] == reply.text


def test_pasting_and_dropping_on_the_page(server):
    chromium = shutil.which("chromium")
    needs(chromium, "chromium")
    expect.set_options(timeout=60_000)

    def give(kind, data, media_type="image/png"):
        tab.page.evaluate(_DISPATCH, [kind, list(data), media_type])

    with sync_playwright() as playwright:
        tab = Tab(playwright.chromium.launch(executable_path=chromium).new_page(), server.url)
        give("drop", b"words", "text/plain")
        expect(tab["#notice"]).to_contain_text("given is not a picture")
        give("drop", encoded(picture(9, 9)))
        tab.button("Remove picture 1").click()
        give("paste", encoded(PICTURE))
        expect(tab["#pictures img"]).to_have_count(1)
        give(
            "drop", encoded(Image.new("RGB", (4096, 64))), ""
        )  # Of no known type, so it is redrawn.
        expect(tab["#pictures img"]).to_have_count(2)
        tab.say("What?", max_tokens=3)
        expect(tab["#pictures img"]).to_have_count(0)
        sent = next(each for each in tab.requests if each.url.endswith(CHAT)).post_data_json
        first, second, text = sent["messages"][0]["content"]
        assert (first["image_url"]["url"], text["text"]) == (URL, "What?")
        redrawn = base64.b64decode(second["image_url"]["url"].partition(",")[2])
        assert Image.open(io.BytesIO(redrawn)).size == (2048, 32)
        tab.page.reload()
        expect(tab[".turn img"]).to_have_count(2)
        assert not tab.errors
