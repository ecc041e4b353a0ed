import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sharkrun.text import formats
from sharkrun.text.reply import ReplyParser
from sharkrun.text.tools import describe_tools, spell_out_calls, with_instructions

HERMES, LLAMA = formats.ReplyFormat(formats.HERMES), formats.ReplyFormat(formats.LLAMA)
F = '{"name": "f", "arguments": {"k":3}}'
G = '{"name": "g", "arguments": {}}'
TWO = [("name", "f"), ("arguments", '{"k":3}'), ("name", "g"), ("arguments", "{}")]


def parse(parts, form, is_thinking=False):
    parser = ReplyParser(is_thinking, form, {"f": {}, "g": {}})
    joined = []
    for index, part in enumerate(parts):
        for kind, text in parser.add(part, index == len(parts) - 1):
            if joined and joined[-1][0] == kind != "name":
                text = joined.pop()[1] + text
            joined.append((kind, text))
    return joined


@pytest.mark.parametrize(
    ("form", "text", "want"),
    [
        (HERMES, f"<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>\n", TWO),
        (LLAMA, f"{F}; {G}".replace("arguments", "parameters"), TWO),
        (HERMES, f"So:\n<tool_call>{F}", [("content", "So:"), *TWO[:2]]),
        (HERMES, '<tool_call>{"arguments": {}, "name": "g"}</tool_call>', TWO[2:]),
        (HERMES, '<tool_call>{"name": "g"}</tool_call>', TWO[2:]),
        (
            HERMES,
            '<tool_call>{"name":"f","arguments":{"a":"\\"}',
            [TWO[0], ("arguments", '{"a":"\\"}')],
        ),
        (HERMES, f"<think>\n<tool_call>{F}\n</think>\n\n", [("reasoning", f"<tool_call>{F}")]),
        (None, " <think>a</think> b ", [("reasoning", "a"), ("content", "b ")]),
        (None, "<think>cut </thi", [("reasoning", "cut </thi")]),
        (None, f" <thin <think>a</think><tool_call>{F}", None),
        (HERMES, 'a <tool_call> {"name": "h", "arguments": {}}</tool_call> <tool ', None),
        (HERMES, "<tool_call>{not json}</tool_call>", None),
        (LLAMA, '{"name": "f", "age": 3}', None),
        (LLAMA, f"As in {F}", None),
    ],
)
def test_a_reply_split_at_every_position(form, text, want):
    for parts in [list(text), *([text[:at], text[at:]] for at in range(len(text) + 1))]:
        assert parse(parts, form) == (want or [("content", text)])


@pytest.mark.parametrize("form", [HERMES, LLAMA])
@pytest.mark.parametrize(
    "opening", ["", "a", "<think>a", "<tool_call>", '<tool_call>{"name": "', "{"]
)
@pytest.mark.parametrize("unit", [" ", "x", "<tool_call>{"])
def test_text_that_is_held_back_is_not_scanned_at_each_step(form, opening, unit):
    parser = ReplyParser(False, form, {"f": {}})
    pieces = parser.add(opening, False)
    for _ in range(1500):
        pieces += parser.add(unit, False)
        assert len(parser._scanner.text) <= 1024
    pieces += parser.add("", True)
    assert "".join(text for _, text in pieces) == opening.removeprefix("<think>") + unit * 1500


def test_a_long_call_may_have_its_name_last():
    arguments = f'{{"k": "{"a" * 2000}"}}'
    text = f'<tool_call> {{"arguments": {arguments}, "name": "f"}}</tool_call>'
    assert parse(list(text), HERMES) == [("name", "f"), ("arguments", arguments)]


def test_reasoning_that_the_prompt_opened():
    assert parse(["a\n</th", "ink>b"], None, True) == [("reasoning", "a"), ("content", "b")]


def test_arguments_are_given_out_as_they_come():
    parser = ReplyParser(False, HERMES, {"f": {}})
    assert parser.add(f"<tool_call>{F[:-3]}", False) == [("name", "f"), ("arguments", '{"k":')]


BITS = ["<think>", "</think>", "<tool_call>", "</tool_call>", F, G, *'{}"\\; \na<', '{"name": "f"']


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from(BITS), min_size=1), st.sampled_from([HERMES, LLAMA]), st.booleans())
def test_no_text_depends_on_how_it_is_cut(bits, form, is_thinking):
    text = "".join(bits)
    assert parse(list(text), form, is_thinking) == parse([text], form, is_thinking)


def test_a_template_without_tools_gets_them_as_plain_turns():
    call = {"function": {"name": "f", "arguments": {"k": 3}}}
    messages = [{"role": "system", "content": "Be brief."}]
    messages += [{"role": "assistant", "content": "", "tool_calls": [call]}]
    messages += [{"role": "tool", "content": text} for text in ("one", "two")]
    described = describe_tools([{"name": "f", "description": "Finds"}], formats.HERMES)
    system, assistant, user = with_instructions(spell_out_calls(messages), [described])
    assert system["content"].startswith("Be brief.") and "Finds" in system["content"]
    assert parse([assistant["content"]], HERMES) == [("name", "f"), ("arguments", '{"k": 3}')]
    assert user["role"] == "user" and user["content"].count("<tool_response>") == 2
