"""Formats that a checkpoint declares. transformers' own parser says what a reply means."""

import json
import random

import jsonschema
import pytest
from transformers.utils.chat_parsing import parse_response

from sharkrun.text import formats, response_template
from sharkrun.text.tokenizer import Tokenizer
from tests.text import test_formats
from tests.text.test_formats import END, TEMPLATES, Chat, calls_of, no_trial_process  # noqa: F401

PLAIN = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|eot|>{% endfor %}<|assistant|>"
NAME = r"(?P<name>[^<>{\n]+)"
CAPTURED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
PARAMETER = r"<parameter=(?P<key>\w+)>\s*(?P<value>.*?)\s*</parameter>"
OBJECT = '{"name": "f", "arguments": {"a": "x", "b": 3}}'
# Each has a declaration of calls, and a call as a model might write it.
CALLS = {
    "json": (
        {"open_pattern": r"\s*<call>", "close": "</call>", "repeats": True, "content": "json"}
        | {"transform": {"type": "function", "function": "{content}"}},
        f"<call>\n{OBJECT}\n</call>\n<call>{OBJECT}</call>",
    ),
    "list": (
        {"open": "[CALLS]", "content": "json", "transform_each": True}
        | {"transform": {"function": {"name": "{name}", "arguments": "{arguments}"}}},
        f"[CALLS] [\n {OBJECT},\n {OBJECT}\n]",
    ),
    "other keys": (
        {"open": ["<do>", "<act>"], "close": "</do>", "content": "json"}
        | {"transform": {"function": {"name": "{content.tool}", "arguments": "{content.with}"}}},
        '<act>{"tool":"f", "with":{"b": 3}}</do>',
    ),
    "text": (
        {"open_pattern": f"<call>{NAME}<sep>", "close": "</call>", "repeats": True}
        | {"content": "json", "transform": CAPTURED},
        '<call>f<sep> {"b": 3}</call>',
    ),
    "tagged": (
        {"open_pattern": rf"<tool_call>\s*<function={NAME}>", "repeats": True}
        | {"close_pattern": r"</function>\s*</tool_call>", "content": "xml-inline"}
        | {"content_args": {"tag_pattern": PARAMETER}, "transform": CAPTURED},
        "<tool_call>\n<function=f>\n<parameter=a>\n7\n</parameter>\n<parameter=b>3</parameter>"
        "</function></tool_call>",
    ),
    "quoted": (
        {"open_pattern": r"<\|call>call:(?P<name>\w+)", "close": "<call|>", "repeats": True}
        | {"content_args": {"unquoted_keys": True, "string_delims": [["<q>", "<q>"]]}}
        | {"content": "json", "transform": CAPTURED},
        '<|call>call:f{a:<q>"x"<q>,b:3}<call|>',
    ),
    "python": (
        {"open": "<calls>", "close": "</calls>", "content": "python-call-list"}
        | {"transform": {"function": {"name": "{name}", "arguments": "{arguments}"}}}
        | {"transform_each": True},
        "<calls>[f(a='x', b=3), f(b=4)]</calls>",
    ),
}
THINKING = {"open": "<plan>", "close_pattern": r"</plan>\s*"}
SCHEMA = {"type": "object", "required": ["b"], "additionalProperties": False}
SCHEMA["properties"] = {"a": {"type": "string", "enum": ["7", "x", '"x"']}}
SCHEMA["properties"]["b"] = {"type": "integer", "minimum": 0, "maximum": 9}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]


def declaring(**fields):
    return {"start_anchor": "<|assistant|>", "fields": {"content": {"close": "<|eot|>"}} | fields}


def tokenizer_of(source, declared, has_tokens=False, tool_format=None):
    tags = json.dumps(declared).replace("\\", "")
    definition = test_formats.definition(source + tags, has_tokens)
    return Tokenizer(definition, source, {}, 300, [END], tool_format, declared)


@pytest.fixture
def chat_with(monkeypatch):
    def chat(declared, has_tokens=False, **options):
        tokenizer = tokenizer_of(PLAIN, declared, has_tokens)
        monkeypatch.setattr(test_formats, "tokenizer_of", lambda *_: tokenizer)
        return Chat(PLAIN, tools=TOOLS, **options)

    return chat


def their_calls(message):
    calls = message["tool_calls"]
    functions = [call["function"] for call in (calls if isinstance(calls, list) else [calls])]
    return [(function["name"], function["arguments"]) for function in functions]


@pytest.mark.parametrize("name", CALLS)
def test_a_reply_means_what_it_does_to_transformers(name, chat_with):
    spec, calls = CALLS[name]
    declared = declaring(thinking=THINKING, tool_calls=spec)
    assert response_template.read(declared).problems == []
    chat = chat_with(declared)
    text = f"<plan>Hm.</plan>\nSo.{calls}"
    theirs = parse_response(text, declared, prefix="", tools=TOOLS)
    reader = chat.prompt.reply_reader()
    by_character = [*(reader.add(each, None) for each in text), reader.add("", "stop")]
    ours = chat.parse(text)
    assert (ours.reasoning, ours.content) == ("Hm.", "So.")
    assert theirs["thinking"] == "Hm." and calls_of(ours) == their_calls(theirs)
    streamed = "".join(call.arguments for delta in by_character for call in delta.tool_calls)
    assert streamed == "".join(call.arguments for call in ours.tool_calls)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("has_tokens", [False, True])
def test_transformers_parses_whatever_the_grammar_allows(name, has_tokens, chat_with):
    declared = declaring(tool_calls=CALLS[name][0])
    chat = chat_with(declared, has_tokens, tool_choice="required")
    choose = random.Random(0).choice
    for _ in range(6):
        constraint = chat.tokenizer.vocabulary.compile(chat.sampling)
        tokens = []
        while END not in tokens and not constraint.is_complete:
            tokens.append(choose([n for n in range(300) if constraint.mask[n // 8] & 1 << n % 8]))
            constraint.add(tokens[-1])
        theirs = parse_response(chat.tokenizer.decode(tokens), declared, prefix="", tools=TOOLS)
        assert calls_of(chat.read([each for each in tokens if each != END])) == their_calls(theirs)
        for _, arguments in their_calls(theirs):
            jsonschema.validate(arguments, SCHEMA)


@pytest.mark.parametrize("has_tokens", [False, True])
@pytest.mark.parametrize("name", ["json", "text", "tagged"])
def test_the_grammar_leaves_whitespace_to_the_model(name, has_tokens, chat_with):
    chat = chat_with(declaring(tool_calls=CALLS[name][0]), has_tokens)
    tight = chat.write(("f", {"b": 3}), ("f", {"b": 4}))
    loose = tight.replace("><", ">\n<").replace(">{", ">\n{").replace("}<", "}\n<")
    assert tight != loose and chat.allows(f"So.{tight}") and chat.allows(f"So.\n{loose}")
    assert not chat.allows(loose.replace("4", "10"))


@pytest.mark.parametrize("name", [name for name in CALLS if name in TEMPLATES])
def test_a_chat_template_that_agrees_gives_the_layout(name):
    found = tokenizer_of(TEMPLATES[name], declaring(tool_calls=CALLS[name][0])).findings
    assert found.reply == tokenizer_of(TEMPLATES[name], None).findings.reply
    assert found.origin == "from the response_template, laid out as in the chat template"


def test_the_declaration_overrules_the_chat_template_and_the_flag_overrules_both():
    content = {"open": "<say>", "close": "</say>"}
    declared = declaring(thinking=THINKING, content=content, tool_calls=CALLS["text"][0])
    found = tokenizer_of(TEMPLATES["json"], declared).findings
    assert found.describe() == {
        "tool calls": "<call>NAME<sep>{JSON}</call> (from the response_template)",
        "reasoning": "<plan> ... </plan> (from the response_template)",
    }
    assert (found.reply.content_openings, found.reply.content_closing) == (("<say>",), "</say>")
    named = tokenizer_of(TEMPLATES["json"], declared, tool_format="llama").findings
    assert named.calls == formats.LLAMA and named.reply.reasoning == found.reply.reasoning


def changed(name, **changes):
    return declaring(tool_calls=CALLS[name][0] | changes)


@pytest.mark.parametrize(
    ("declared", "words"),
    [
        ("text", "is not an object"),
        (declaring(padding={"open": "x" * 20_000}), "at most 16384 characters"),
        (declaring() | {"version": 2}, "only version 1"),
        (declaring() | {"fields": []}, "its fields is not an object"),
        (declaring(citations={"open": "<cite>"}), "'citations' is not used: a reply has only"),
        (declaring(thinking={"open_pattern": "(?:^|<plan>)", "close": "</plan>"}), "at '^'"),
        (declaring(thinking={"close": "</plan>"}), "exactly one opening"),
        (declaring(content={"content": "int"}), "not text"),
        (changed("text", open_pattern=f"<call>{NAME}.*?<sep>"), "not fixed text at '.*?<sep>'"),
        (changed("text", open_pattern="(?:a|b)" * 30), "over 16 alternatives"),
        (changed("text", open_pattern="<call>"), "does not have the tool's name"),
        (changed("text", close=["</call>", "</all>"]), "exactly one closing"),
        (changed("text", content="kv-lines"), "not read as 'kv-lines'"),
        (changed("text", transform=None), "its transform is not an object"),
        (changed("text", later=1), "'later' is not supported"),
        (changed("quoted", content_args={"string_delims": [["<q>", "</q>"]]}), "one tag"),
        (changed("tagged", content_args={"merge_duplicates": True}), "'merge_duplicates'"),
        (changed("tagged", content_args={"tag_pattern": r"(?P<key>\w+)=(?P<value>\w+)"}), "markup"),
        (changed("tagged", content_args={"value_parser": {"name": "int"}}), "value_parser"),
    ],
)
def test_what_cannot_be_expressed_is_said_and_left_to_the_chat_template(declared, words):
    (problem,) = response_template.read(declared).problems
    assert words in problem
    assert tokenizer_of(TEMPLATES["json"], declared).findings.origin == "from the chat template"


def test_no_value_in_any_place_is_more_than_a_problem():
    def with_each_replaced(value, other):
        yield other
        if isinstance(value, dict):
            for key in value:
                yield from (value | {key: each} for each in with_each_replaced(value[key], other))

    num_problems = 0
    for spec, _ in CALLS.values():
        for other in (None, 3, "", " ", "(", "{x}", [], [[1]], {}, {"name": []}):
            for declared in with_each_replaced(
                declaring(thinking=THINKING, tool_calls=spec), other
            ):
                num_problems += bool(response_template.read(declared).problems)
    assert num_problems > 500
