"""Conversations as clients send them, under templates that lack a role or insist on turns."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sharkrun import Sampling, SharkrunError
from sharkrun.text.conversation import ChatPrompt
from tests.text.test_text import byte_level

OPENING = "{% if add_generation_prompt %}[assistant {% endif %}"
TURN = "[{{ m.role }} {{ m.content }}]"
LOOP = "{% for m in messages %}BODY{% endfor %}" + OPENING


def refusing(condition):
    return LOOP.replace(
        "BODY", "{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}" + TURN
    )


def showing(condition):
    return LOOP.replace("BODY", "{% if " + condition + " %}" + TURN + "{% endif %}")


ANY_ROLE = LOOP.replace("BODY", TURN)
ALTERNATES = refusing("m.role != loop.cycle('user', 'assistant')")
SYSTEM_THEN_ALTERNATES = (
    "{% if messages[0].role == 'system' %}[system {{ messages[0].content }}]"
    "{% set messages = messages[1:] %}{% endif %}" + ALTERNATES
)
FIRST_SYSTEM_ONLY = refusing("m.role == 'system' and not loop.first")
DROPS_OTHER_ROLES = showing("m.role in ['user', 'assistant']")
ROLES = {"S": "system", "D": "developer", "U": "user", "A": "assistant", "T": "tool"}
QUESTION = [{"role": "user", "content": "?"}]
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("f", "g")]


def conversation(shape):
    return [{"role": ROLES[letter], "content": f"m{at}"} for at, letter in enumerate(shape)]


def rendered(template, messages, **options):
    return ChatPrompt(byte_level(template), messages, **options).render(10_000)


@pytest.mark.parametrize(
    ("template", "shape", "want"),
    [
        (ANY_ROLE, "DSAUUS", "[system m0][system m1][assistant m2][user m3][user m4][system m5]"),
        (ALTERNATES, "DU", "[user m0\n\nm1]"),
        (ALTERNATES, "UUAAU", "[user m0\n\nm1][assistant m2\n\nm3][user m4]"),
        (ALTERNATES, "AU", "[user ][assistant m0][user m1]"),
        (SYSTEM_THEN_ALTERNATES, "SDAU", "[system m0\n\nm1][user ][assistant m2][user m3]"),
        (FIRST_SYSTEM_ONLY, "SUASU", "[system m0][user m1][assistant m2][user m3\n\nm4]"),
        (DROPS_OTHER_ROLES, "S", "[user m0]"),
        (DROPS_OTHER_ROLES, "AT", "[assistant m0][user <tool_response>\nm1\n</tool_response>]"),
    ],
)
def test_only_what_a_template_cannot_show_is_rewritten(template, shape, want):
    tokenizer = byte_level(template)
    assert rendered(template, conversation(shape)) == want + "[assistant "
    assert tokenizer.decode(tokenizer.encode(conversation(shape))) == want + "[assistant "


@pytest.mark.parametrize(
    "template", [ALTERNATES, SYSTEM_THEN_ALTERNATES, FIRST_SYSTEM_ONLY, DROPS_OTHER_ROLES]
)
def test_any_conversation_is_shown_whole_and_in_order(template):
    tokenizer = byte_level(template)

    @settings(derandomize=True, database=None, max_examples=100, deadline=None)
    @given(st.text("SDUAT", min_size=1, max_size=9), st.sampled_from([None, TOOLS]))
    def check(shape, tools):
        text = ChatPrompt(tokenizer, conversation(shape), tools=tools).render(10_000)
        places = [text.index(f"m{at}") for at in range(len(shape))]
        assert places == sorted(places)
        assert ('"name": "g"' in text) == bool(tools)

    check()


@pytest.mark.parametrize("template", [ALTERNATES, SYSTEM_THEN_ALTERNATES, FIRST_SYSTEM_ONLY])
@pytest.mark.parametrize("later", ["SU", "DU", "US"])
def test_a_later_system_message_leaves_the_earlier_prompt_to_the_cache(template, later):
    earlier = rendered(template, conversation("SDU"))
    text = rendered(template, conversation(f"SDUA{later}"))
    assert text.startswith(f"{earlier}m3]") and text.index("m4") < text.index("m5")


@pytest.mark.parametrize(
    ("message", "want"),
    [
        (
            {"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]},
            "[assistant No]",
        ),
        ({"role": "assistant", "content": None, "refusal": "No"}, "[assistant No]"),
        ({"role": "function", "name": "f", "content": None}, "<tool_response>\n</tool_response>"),
        ({"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}}, '{"name": "f"'),
        (
            {"role": "assistant", "tool_calls": [{"custom": {"name": "f", "input": "ls"}}]},
            '{"name": "f", "arguments": {"input": "ls"}}',
        ),
    ],
)
def test_the_messages_that_openais_types_allow(message, want):
    assert want in rendered(ANY_ROLE, [*QUESTION, message])


@pytest.mark.parametrize("kind", ["input_audio", "file", "image_url"])
def test_media_are_refused_by_name(kind):
    with pytest.raises(SharkrunError, match="are not supported"):
        rendered(ANY_ROLE, [{"role": "user", "content": [{"type": kind, kind: {}}]}])


@pytest.mark.parametrize(
    ("template", "content", "want"),
    [
        (ANY_ROLE, "One, two, three,", "One, two, three,"),
        (ANY_ROLE, "One, ", "One, "),
        (ANY_ROLE, "", ""),
        (ANY_ROLE, "]", "]"),
        (ANY_ROLE.replace("m.content", "m.content | trim"), "One, ", "One,"),
    ],
)
def test_the_final_message_is_continued(template, content, want):
    messages = [*QUESTION, {"role": "assistant", "content": content}]
    assert rendered(template, messages, continue_final_message=True) == f"[user ?][assistant {want}"


@pytest.mark.parametrize(
    ("content", "want"),
    [("<think>So", ("b", "c")), ("<think>So</think>a", ("", "b</think>c"))],
)
def test_a_message_may_be_continued_within_its_reasoning(content, want):
    messages = [*QUESTION, {"role": "assistant", "content": content}]
    prompt = ChatPrompt(byte_level(ANY_ROLE), messages, continue_final_message=True)
    prompt.encode(1000)
    reply = prompt.reply_reader().add("b</think>c", "stop")
    assert (reply.reasoning, reply.content) == want


def test_a_message_that_cannot_be_continued_is_explained():
    with pytest.raises(SharkrunError, match="leaves it out"):
        rendered("a", QUESTION, continue_final_message=True)
    variables = {"add_generation_prompt": True}
    with pytest.raises(SharkrunError, match="cannot both be true"):
        rendered(ANY_ROLE, QUESTION, continue_final_message=True, template_variables=variables)


SWITCH = "a{% if enable_thinking is false %}<think></think>{% endif %}"


@pytest.mark.parametrize(
    ("template", "effort", "want"),
    [
        (SWITCH, "none", "a<think></think>"),
        (SWITCH, "low", "a"),
        ("{{ '<think>' if thinking else '</think>' }}", "high", "<think>"),
        ("{{ '<think>' if thinking else '</think>' }}", "none", "</think>"),
        ("Reasoning: {{ reasoning_effort }}", "high", "Reasoning: high"),
        ("a{{ reasoning_effort }}{{ thinking }}", "default", "a"),
        ("a<think>", "none", "a<think>\n</think>\n\n"),
        ("a{# </think> #}", "none", "a<think>\n\n</think>\n\n"),
        ("a", "none", "a"),
    ],
)
def test_reasoning_effort(template, effort, want):
    assert rendered(template, QUESTION, reasoning_effort=effort) == want


def test_a_templates_own_variable_wins_over_the_effort():
    variables = {"enable_thinking": True}
    assert rendered(SWITCH, QUESTION, reasoning_effort="none", template_variables=variables) == "a"
    with pytest.raises(SharkrunError, match="reasoning_effort must be one of none"):
        rendered(SWITCH, QUESTION, reasoning_effort="off")


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_are_the_only_ones_called_but_all_are_shown(mode):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": TOOLS[1:]}}
    prompt = ChatPrompt(byte_level(ANY_ROLE, [256]), QUESTION, tools=TOOLS, tool_choice=choice)
    assert prompt.render(1000) == rendered(ANY_ROLE, QUESTION, tools=TOOLS)
    grammar = prompt.constrain(Sampling()).grammar
    assert r"\"g\"" in grammar and r"\"f\"" not in grammar
    text = '<tool_call>{"name": "f"}</tool_call><tool_call>{"name": "g"}</tool_call>'
    assert [call.name for call in prompt.reply_reader().add(text, "stop").tool_calls] == ["g"]


@pytest.mark.parametrize(("ending", "want"), [("", "stop"), ("1}}", "tool_calls")])
def test_a_call_that_a_stop_cut_short_is_not_reported_as_made(ending, want):
    prompt = ChatPrompt(byte_level(ANY_ROLE), QUESTION, tools=TOOLS)
    prompt.encode(1000)
    text = '<tool_call>{"name": "f", "arguments": {"k": ' + ending
    assert prompt.reply_reader().add(text, "stop").finish_reason == want


def test_lone_surrogates_read_as_replacement_characters():
    tokenizer = byte_level(ANY_ROLE)
    assert tokenizer.decode(tokenizer.encode("\ud83e\0\udd88", raw=True)) == "\ufffd\0\ufffd"
    assert tokenizer.decode(tokenizer.encode("\ud83e\udd88", raw=True)) == "🦈"
    tools = [{"function": {"name": "f", "description": "\ud800"}}]
    tokens = ChatPrompt(tokenizer, [{"role": "user", "content": "\udfff"}], tools=tools).encode(999)
    assert tokenizer.decode(tokens).count("\ufffd") == 2
