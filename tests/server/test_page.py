"""The page at /, in Chromium. Contrast is checked in each state that a test reaches."""

import re
import shutil
from contextlib import contextmanager

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from sharkrun.server import markdown
from tests.server.browser import Tab, contrast
from tests.server.running import Server
from tests.support import SMOL, exported, needs, tiny_bundle, wait_for, with_template

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"
ALTERNATING_TEMPLATE = (
    "{% for m in messages %}"
    "{% if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('no turn') }}{% endif %}"
    "[{{ m.content }}]{% endfor %}"
)
ANSWER = """# Steps

1. Use `pip`
2. Be **bold**, and [write to us](mailto:us@localhost)

> A quotation

| Name | Size |
|---|--:|
| a | 1 |

```python
if a < b:
    print("a line that is long enough to need scrolling on a narrow screen, and then some more")
```
"""


@pytest.fixture(scope="module")
def open_tab():
    chromium = shutil.which("chromium")
    needs(chromium, "chromium")
    expect.set_options(timeout=60_000)

    @contextmanager
    def open_tab(server):
        with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
            context.set_default_timeout(60_000)
            tab = Tab(context.new_page(), server.url)
            yield tab
        assert all(request.url.startswith(server.url) for request in tab.requests)
        assert not tab.errors

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        yield open_tab


@pytest.fixture(scope="module")
def server():
    """A model of 400 tokens of context, a token for each byte."""
    with Server(with_template(tiny_bundle(), ALTERNATING_TEMPLATE), "--overlap") as server:
        yield server


@pytest.fixture
def tab(open_tab, server):
    with open_tab(server) as tab:
        expect(tab["#numbers"]).to_be_visible()
        yield tab


@contextmanager
def suspended(process):
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def test_several_models_are_listed_and_one_is_chosen(open_tab):
    names = "--served-model-name=a", f"--served-model-name={MARKUP}"
    with Server(tiny_bundle(), "--vmfb", tiny_bundle(), *names) as server, open_tab(server) as tab:
        expect(tab["#states > *"]).to_have_text(["a", "unloaded", MARKUP, "unloaded"])
        expect(tab["#unloaded"]).to_be_visible()
        tab["#models"].select_option(MARKUP)
        expect(tab["#model"]).to_have_text(MARKUP)
        tab.say("Hello", max_tokens=3, ignore_eos=True)
        expect(tab["#states dd"]).to_have_text(["unloaded", "loaded"])
        expect(tab["#context"]).to_have_text("Context: 10 of 400 tokens")
        tab.page.reload()
        expect(tab["#models"]).to_have_value(MARKUP)
        expect(tab["#numbers"]).to_be_visible()
        tab.check_contrast()


def test_a_chat_with_a_real_model_behind_a_key(open_tab):
    flags = "--served-model-name", MARKUP
    with (
        Server(exported(SMOL, weights="q8"), *flags, key="sesame") as server,
        open_tab(server) as tab,
    ):
        key = tab.page.get_by_label("API key")
        expect(tab["#problem"]).to_contain_text("This server needs an API key")
        key.fill("芝麻")  # As it stands, this cannot go in a header.
        expect(tab["#problem"]).to_contain_text("The API key is wrong")
        tab.say("What is the capital of France?")
        expect(tab[".turn .notice"]).to_have_text("The API key is wrong.")
        tab.check_contrast()

        key.fill("sesame")
        expect(tab["#model"]).to_have_text(MARKUP)
        expect(tab["#banner"]).to_be_hidden()
        tab.amend_next(temperature=0)
        tab.button("Retry").click()
        expect(tab[".assistant"]).to_contain_text("Paris")
        tab.wait_for_end()

        tab.say(MARKUP, guided_choice=["<think><b>a</b></think>- <b>b</b>\n- `c`"])
        expect(tab[".user"].last).to_have_text(MARKUP)
        expect(tab[".reasoning"].last).to_have_text("<b>a</b>")
        expect(tab[".assistant li"]).to_have_text(["<b>b</b>", "c"])
        assert (tab["img, b"].count(), tab.page.title()) == (0, "sharkrun")

        tab.send("Go on.", ignore_eos=True, temperature=0)
        expect(tab[".assistant"].last).to_contain_text(re.compile(r"\w"))
        expect(tab["#requests"]).to_contain_text("Writing the answer1")
        expect(tab["#rate"]).not_to_have_text("0")
        expect(tab["#latest"]).to_contain_text("1 token written")
        expect(tab["#tiers"]).not_to_contain_text(" 0 in use")
        assert len(tab.last_messages()) == 5

        tab.page.reload()  # In mid-answer. The key is kept too.
        expect(tab[".assistant"].last).to_contain_text(re.compile(r"\w"))
        expect(tab[".turn"].last.locator(".notice")).to_be_visible()
        expect(tab.button("Retry")).to_be_visible()
        expect(tab["#tiers"]).to_contain_text(" 0 in use")


def test_markdown_is_rendered_and_can_be_copied(tab):
    tab.say_and_get("How?", ANSWER, reasoning="Let me see.")
    expect(tab[".assistant h1"]).to_have_text("Steps")
    expect(tab[".assistant ol > li"]).to_have_count(2)
    expect(tab[".assistant td"].last).to_have_css("text-align", re.compile("right"))
    tab.check_contrast()

    tab.button("Copy answer").click()
    expect(tab.button("Copied")).to_have_count(1)
    assert tab.clipboard() == ANSWER

    # A page that came over plain HTTP from another machine has no `navigator.clipboard`.
    tab.page.evaluate(
        "Object.defineProperty(navigator, 'clipboard', {value: undefined, configurable: true})"
    )
    tab.button("Copy code").click()
    tab.page.evaluate("delete navigator.clipboard")
    assert tab.clipboard() == ANSWER.partition("```python\n")[2].removesuffix("\n```\n")

    tab.page.set_viewport_size({"width": 320, "height": 640})
    for selector in ("html", "#scroller"):
        assert tab[selector].evaluate("each => each.scrollWidth <= each.clientWidth")


def test_an_answer_neither_runs_nor_fetches_anything(tab):
    bait = f"{tab.url}/bait"
    lines = [
        MARKUP,
        f"<script src={bait}></script><iframe src={bait}></iframe>",
        f"<style>@import '{bait}';</style><link rel=stylesheet href={bait}>",
        f"<meta http-equiv=refresh content='0;url={bait}'><svg onload=\"document.title='run'\">",
        f"![picture]({bait}) [script](javascript:document.title='run') [relative](/bait)",
        '```"><img src=bait>\n</code></pre><img src=bait>\n```',
        "The end",
    ]
    tab.say_and_get("Go", "\n\n".join(lines))
    expect(tab[".assistant p"].last).to_have_text("The end")
    tags = tab[".assistant *"].evaluate_all("all => all.map(each => each.localName)")
    assert set(tags) == {"p", "a", "div", "button", "pre", "code"}
    expect(tab["a[href]"]).to_have_text(["picture"])
    assert tab.page.title() == "sharkrun" and not tab.posts("bait")

    # If markup ever did get through, the page's policy would stop it.
    markup = f"{MARKUP}<iframe src={bait}></iframe><style>p {{ color: red }}</style>"
    tab.page.evaluate(
        """markup => {
          window.blocked = new Set();
          addEventListener("securitypolicyviolation", e => blocked.add(e.effectiveDirective));
          document.body.insertAdjacentHTML("beforeend", markup);
        }""",
        markup,
    )
    expected = {"img-src", "frame-src", "style-src-elem", "script-src-attr"}
    wait_for(lambda: set(tab.page.evaluate("[...blocked]")) >= expected)


def test_a_growing_answer_is_not_rendered_again_from_its_start(tab):
    text = "".join(f"Part {n} 🦈\r\n\r\n1. a\n\n2. b\n\n```\nc\n\nd\n```\n" for n in range(20))
    html = tab.page.evaluate(
        """async text => {
          const view = new (await import("./markdown.js")).MarkdownView();
          const characters = [...text];
          while (characters.length) {
            const changed = new Promise(resolve => {
              new MutationObserver(resolve).observe(view.element, { childList: true });
            });
            view.append(characters.splice(0, 61).join(""));
            await changed;
          }
          for (const frame of view.element.querySelectorAll(".code")) {
            frame.replaceWith(frame.lastChild);
          }
          return [...view.element.children].map(block => block.outerHTML + "\\n").join("");
        }""",
        text,
    )
    whole = markdown.render(text)
    assert html == whole.closed + whole.open
    sizes = [len(request.post_data_buffer) for request in tab.posts("markdown")]
    assert len(sizes) > 10 and max(sizes) < 120


def test_an_answer_past_the_size_of_one_render_is_all_shown(tab):
    paragraph = "鮫" * 30_000
    endless = "a" * 90_000
    tab.say_and_get("Go", f"{paragraph}\n\n" * 4 + f"*b*\n\nc\n\n{endless}")
    expect(tab[".plain"]).to_have_text(f"c {endless}")
    assert tab[".assistant > :not(.plain)"].all_text_contents() == [paragraph] * 4 + ["b"]


def test_a_reload_keeps_the_chat_and_clear_can_be_undone(tab):
    tab.say("One", guided_choice=["**a**"])
    tab.box.fill("Two")
    tab.page.reload()
    expect(tab[".assistant strong"]).to_have_text("a")
    expect(tab.box).to_have_value("Two")

    tab.button("Clear").click()
    expect(tab[".turn"]).to_have_count(0)
    tab.check_contrast()
    tab.page.reload()
    tab.say("Two", guided_choice=["b"])
    assert tab.last_messages() == ["Two"]

    tab.button("Undo clear").click()
    expect(tab[".assistant"]).to_have_text(["a", "b"])
    expect(tab.button("Undo clear")).to_be_hidden()
    tab.say("Three", max_tokens=1)
    assert tab.last_messages() == ["One", "**a**", "Two", "b", "Three"]


def test_a_chat_that_the_browser_cannot_store_goes_on_with_a_notice(tab):
    tab.page.evaluate("() => { Storage.prototype.setItem = () => { throw new Error('full') } }")
    tab.say("One", guided_choice=["a"])
    expect(tab[".assistant"]).to_have_text("a")
    expect(tab["#notice"]).to_contain_text("a reload may lose it")


def test_waiting_shows_and_stop_keeps_the_question_and_the_focus(tab, server):
    with suspended(server.worker):
        tab.send("One")
        expect(tab[".waiting"]).to_contain_text(re.compile(r"Waiting .* \d+ s"))
        tab.check_contrast()
        tab.button("Stop").click()
        expect(tab[".turn .notice"]).to_have_text("You stopped this answer.")
    expect(tab.box).to_be_focused()
    expect(tab[".waiting"]).to_have_count(0)

    tab.say("Two", guided_choice=["b"])
    expect(tab[".user"]).to_have_text(["One", "Two"])
    expect(tab[".assistant"].last).to_have_text("b")
    assert tab.last_messages() == ["One\n\nTwo"]


def test_a_full_context_gets_a_notice_that_says_what_to_do(tab):
    tab.say("a" * 500)
    expect(tab["#notice"]).to_contain_text("Shorten it")
    expect(tab.box).to_have_value("a" * 500)

    tab.say("a" * 370, guided_choice=["b" * 99], max_tokens=2)
    expect(tab[".turn .notice"]).to_contain_text("limit for one reply")
    expect(tab["#context"]).to_have_text("Context: 374 of 400 tokens")
    tab.say("a", guided_choice=["b" * 99])
    expect(tab[".turn .notice"].last).to_contain_text(re.compile("context is full.*Press Clear"))

    tab.say("More")
    expect(tab["#notice"]).to_contain_text(re.compile("context is full.*press Clear"))
    tab.check_contrast()
    tab.button("Clear").click()
    expect(tab.box).to_have_value("More")
    tab.say("More", guided_choice=["c"])
    expect(tab[".assistant"]).to_have_text("c")
    expect(tab["#notice"]).to_be_hidden()


def test_the_engine_picture_is_labelled_and_shows_only_the_work_asked_for(tab, server):
    # The stop string ends the answer with the next step already launched.
    tab.say("z" * 11, logit_bias={"64": 100}, stop="aaa")
    tab.button("Clear").click()
    tab.say("y" * 5, max_tokens=1)  # It runs after that step.

    expect(tab["#latest"]).to_contain_text("7 tokens read")
    titles = tab["#steps > div"].evaluate_all("bars => bars.map(bar => bar.title)")
    work = [title.partition(" in ")[0] for title in titles[-4:]]
    assert work == ["13 tokens read", "1 token written", "1 token written", "7 tokens read"]

    expect(tab["#chart"]).to_contain_text(re.compile("Tokens computed.*Steps ago", re.DOTALL))
    expect(tab[".legend"].first).to_contain_text("Reading a prompt")
    top = int(tab["#y-ticks > span"].first.inner_text())
    bar = tab["#steps .prefill"].nth(-2).bounding_box()["height"]
    axis = tab["#steps"].bounding_box()["height"]
    assert bar == pytest.approx(max(axis * 13 / top, 2), abs=1)
    tab.check_contrast()


def test_a_server_that_stops_is_reported_and_found_again(open_tab):
    with Server(tiny_bundle()) as first, open_tab(first) as tab:
        tab.say("One", guided_choice=["a"])
        expect(tab["#latest"]).to_contain_text("token")
        first.process.terminate()
        first.process.wait(60)
        expect(tab["#problem"]).to_contain_text("The server is unreachable")
        expect(tab["#stale"]).to_contain_text("These numbers are stale")
        expect(tab["#rate"]).not_to_contain_text(re.compile(r"\d"))
        tab.say("Two")
        expect(tab[".turn .notice"]).to_have_text("The server is unreachable.")
        tab.button("Clear").click()
        tab.button("Undo clear").click()
        expect(tab[".plain"]).to_have_text("a")  # It cannot be rendered now.
        tab.check_contrast()

        with Server(tiny_bundle(), port=first.port):
            expect(tab["#banner"]).to_be_hidden()
            expect(tab["#stale"]).to_be_hidden()
            expect(tab[".plain"]).to_have_count(0)
            tab.amend_next(guided_choice=["b"])
            tab.button("Retry").click()
            expect(tab[".assistant"]).to_have_text(["a", "b"])
            assert tab.last_messages() == ["One", "a", "Two"]


def test_a_poll_that_gets_no_answer_times_out_and_can_be_retried(tab, server):
    tab.page.evaluate(  # Drops the page's own retries, which leaves only the button.
        """() => {
          const set = setTimeout;
          window.setTimeout = (call, ms, ...rest) => (ms < 1000 ? set(call, ms, ...rest) : 0);
        }"""
    )
    with suspended(psutil.Process(server.process.pid)):
        expect(tab["#problem"]).to_contain_text("The server is unreachable")
    tab.button("Retry now").click()
    expect(tab["#banner"]).to_be_hidden()


def test_a_stream_that_breaks_off_keeps_its_text_and_says_so(tab):
    cut = 'data: {"choices": [{"delta": {"content": "Half"}}]}\n\ndata: {"cho'
    tab.page.route("**/completions", lambda route: route.fulfill(body=cut))
    tab.box.fill("One")
    tab.button("Send").click()
    expect(tab[".turn .notice"]).to_contain_text("The connection broke")
    expect(tab[".assistant"]).to_have_text("Half")
    expect(tab.button("Retry")).to_be_visible()


def test_the_contrast_ratio_is_wcags():
    assert contrast("rgb(0, 0, 0)", "rgb(255, 255, 255)") == pytest.approx(21)
    assert contrast("rgb(255, 255, 255)", "rgb(119, 119, 119)") == pytest.approx(4.48, abs=0.01)
