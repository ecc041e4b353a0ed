"""Formats of calls and reasoning: found from small templates, parsed, and held by a grammar."""

import json
import random
import runpy
from functools import cache
from pathlib import Path

import jsonschema
import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from sharkrun import Sampling, SharkrunError
from sharkrun.runtime.options import TOOL_FORMATS, EngineOptions
from sharkrun.text import formats, inference
from sharkrun.text.conversation import ChatPrompt
from sharkrun.text.markup import TAG
from sharkrun.text.stops import Stops, TextStream
from sharkrun.text.tokenizer import Tokenizer

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts/check-templates"))
END = 256


def template(call, separator="", before="", after="", think=("<think>", "</think>"), macros=""):
    return (
        macros + "{{ tools | tojson }}{% for m in messages %}<|{{ m.role }}|>"
        "{% if m.reasoning_content %}" + "{{ m.reasoning_content }}".join(think) + "{% endif %}"
        "{{ m.content }}{% if m.tool_calls %}" + before + "{% for c in m.tool_calls %}"
        "{% set f = c.function %}" + call + "{% if not loop.last %}" + separator + "{% endif %}"
        "{% endfor %}" + after + "{% endif %}<|eot|>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )


def each_argument(text, separator=""):
    return (
        "{% for k, v in f.arguments.items() %}" + text
        + "{% if not loop.last %}" + separator + "{% endif %}{% endfor %}"
    )  # fmt: skip


BARE = "{{ v if v is string else v | tojson }}"
REPR = "{{ ([v] | string)[1:-1] }}"
OBJECT = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}'
QUOTED = """{% macro q(v) %}{% if v is string %}<q>{{ v }}<q>{% elif v is mapping %}{{ '{' }}
{%- for k in v | sort %}{{ k }}:{{ q(v[k]) }}{{ '' if loop.last else ',' }}{% endfor %}{{ '}' }}
{%- elif v is iterable %}[{% for e in v %}{{ q(e) }}{{ '' if loop.last else ',' }}{% endfor %}]
{%- else %}{{ v | tojson }}{% endif %}{% endmacro %}"""
SHORT_ID = "{% if c.id | length != 9 %}{{ raise_exception('id') }}{% endif %}"
ONLY_ONE = "{% if not loop.first %}{{ raise_exception('one') }}{% endif %}"
TEMPLATES = {
    "json": template("<call>\n" + OBJECT + "}\n</call>", "{{ '\\n' }}"),
    "list": template(SHORT_ID + OBJECT + ', "id": "{{ c.id }}"}', ", ", "[CALLS][", "]"),
    "bare": template(ONLY_ONE + OBJECT + "}").replace(
        "{{ m.content }}", "{{ '' if m.tool_calls else m.content }}"
    ),
    "tagged": template(
        "<tool_call>\n<function={{ f.name }}>\n"
        + each_argument("<parameter={{ k }}>\n" + BARE + "\n</parameter>\n")
        + "</function>\n</tool_call>"
    ),
    "pairs": template(
        "<call>{{ f.name }}" + each_argument("<k>{{ k }}</k><v>" + BARE + "</v>") + "</call>",
        think=("[THINK]", "[/THINK]"),
    ),
    "python": template(
        "{{ f.name }}(" + each_argument("{{ k }}=" + REPR, ", ") + ")",
        ", ",
        "<calls>[",
        "]</calls>",
    ),
    "quoted": template(
        "<|call>call:{{ f.name }}{{ q(f.arguments) }}<call|>",
        think=("<|note>thought\n", "<note|>"),
        macros=QUOTED,
    ),
    "text": template("<call>{{ f.name }}<sep>{{ '' + f.arguments }}</call>", "", "<all>", "</all>"),
    "harmony": """{{ tools | tojson }}{% for m in messages %}<|start|>{{ m.role }}
{%- if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking -}}
<|end|><|start|>assistant{% endif %}
{%- if m.tool_calls %}{% set f = m.tool_calls[0].function %} to=functions.{{ f.name -}}
<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>
{%- elif m.role == 'assistant' %}<|channel|>final<|message|>{{ m.content }}<|eot|>
{%- else %}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}""",
}
ITEM = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
SCHEMA = {
    "type": "object",
    "$defs": {"item": ITEM | {"additionalProperties": False}},
    "properties": {
        "a": {"type": "string"},
        "b": {"type": "integer", "minimum": 0, "maximum": 9},
        "c": {"type": "array", "items": {"$ref": "#/$defs/item"}, "maxItems": 2},
        "d": {"anyOf": [{"enum": ["x", "xy"]}, {"type": "null"}]},
        "e": {"type": "string", "pattern": "^[0-9]{2}$"},
    },
    "required": ["b"],
}
GOOD = {"a": "1 < 2", "b": 3, "c": [{"on": True}], "d": None, "e": "07"}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": SCHEMA, "strict": True}}
    for name in ("f", "fg")
]
QUESTION = [{"role": "user", "content": "?"}]
EVERY_FORM = pytest.mark.parametrize("has_tokens", [False, True])
EVERY_TEMPLATE = pytest.mark.parametrize("name", TEMPLATES)


@cache
def definition(source, has_tokens):
    """A tokenizer of bytes, in which the template's tags may be special tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(models.BPE({char: n for n, char in enumerate(alphabet)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(["<|eot|>", "<|user|>", *(TAG.findall(source) if has_tokens else ())])
    return inner.to_str()


def tokenizer_of(source, has_tokens=False, tool_format=None):
    return Tokenizer(definition(source, has_tokens), source, {}, 300, [END], tool_format)


@pytest.fixture(autouse=True)
def no_trial_process(monkeypatch):
    """Starting one for each tokenizer would take most of the time."""
    monkeypatch.setattr("sharkrun.text.grammar.GrammarSandbox.compiles_in_time", lambda *_: True)


class Chat:
    def __init__(self, source, has_tokens=False, sampling=None, tools=TOOLS, **options):
        self.tokenizer = tokenizer_of(source, has_tokens)
        self.prompt = ChatPrompt(self.tokenizer, QUESTION, tools=tools, **options)
        self.tokens = self.prompt.encode(10_000)
        self.sampling = self.prompt.constrain(sampling or Sampling())

    def write(self, *calls):
        functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
        return self.tokenizer.findings.calls.write(functions)

    def allows(self, text):
        constraint = self.tokenizer.vocabulary.compile(self.sampling)
        for token in self.tokenizer.encode_rendered(text):
            if not constraint.can_continue_with(token):
                return False
            constraint.add(token)
        return bool(constraint.mask[END // 8] & 1 << END % 8)

    def read(self, tokens, sampling=None):
        stops = Stops(self.tokenizer, sampling or Sampling(), self.prompt.reasoning)
        stream = TextStream(stops, self.tokens)
        text = ""
        for token in [*tokens, END]:
            text += "" if stream.is_stopped else stream.add(token, token == END, token == END)
        return self.prompt.reply_reader().add(text, "stop")

    def parse(self, text, sampling=None):
        return self.read(self.tokenizer.encode_rendered(text), sampling)


def calls_of(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]


@EVERY_TEMPLATE
def test_what_a_template_renders_is_parsed_back_at_every_split(name):
    verdict, line = SCRIPT["check"](TEMPLATES[name])
    assert verdict == "round-trips", line


def test_the_measure_notices_a_value_that_changes():
    source = TEMPLATES["pairs"].replace("{{ v if", "{{ v | replace('ü', 'u') if")
    assert SCRIPT["check"](source)[0] == "MISPARSED"


@EVERY_TEMPLATE
@EVERY_FORM
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_is_held_to_its_schema_once_it_opens(name, has_tokens, choice):
    chat = Chat(TEMPLATES[name], has_tokens, tool_choice=choice)
    form = chat.tokenizer.findings.reply
    thought = "Hm.".join(form.reasoning)
    good = chat.write(("fg", GOOD))
    assert chat.allows(good) and chat.allows(thought + good)
    reply = chat.parse(thought + good)
    assert (reply.reasoning, reply.content, calls_of(reply)) == ("Hm.", "", [("fg", GOOD)])
    assert chat.allows(chat.write(("f", GOOD), ("fg", {"b": 1}))) == bool(form.calls.between)
    for bad in ({"a": "x"}, {"b": 10}, {"b": 1, "z": 1}, GOOD | {"c": [{}]}, GOOD | {"e": "7"}):
        assert not chat.allows(thought + chat.write(("f", bad))), bad
    assert chat.allows("".join(form.content_openings[:1]) + "No < yes.") == (choice == "auto")
    if not form.calls.is_bare:
        assert not chat.allows(chat.write(("h", GOOD)))


@EVERY_TEMPLATE
@EVERY_FORM
def test_whatever_the_grammar_allows_is_a_valid_call(name, has_tokens):
    schema = SCHEMA | {"properties": SCHEMA["properties"] | {"a": {"enum": ["1", "a b"]}}}
    tools = [{"function": {"name": each, "parameters": schema}} for each in ("f", "fg")]
    chat = Chat(TEMPLATES[name], has_tokens, tools=tools, tool_choice="required")
    chat.prompt.reasoning = "none"
    sampling = chat.prompt.constrain(Sampling())
    choose = random.Random(0).choice
    for _ in range(8):
        constraint = chat.tokenizer.vocabulary.compile(sampling)
        tokens = []
        while not constraint.is_complete:
            token = choose([n for n in range(300) if constraint.mask[n // 8] & 1 << n % 8])
            if token == END:
                break
            tokens.append(token)
            constraint.add(token)
        reply = chat.read(tokens)
        assert (reply.finish_reason, reply.content) == ("tool_calls", "")
        for _, arguments in calls_of(reply):
            jsonschema.validate(arguments, schema)


@pytest.mark.parametrize(
    ("name", "text", "want"),
    [
        ("list", '[CALLS][{"name": "f", "arguments": {"b": 3}}]', {"b": 3}),
        (
            "tagged",
            "<tool_call><function=f><parameter=b>3</parameter><parameter=a>3</parameter></function>",
            {"b": 3, "a": "3"},
        ),
        ("pairs", "<call>f<k>c</k><v>[{'on': True}]</v></call>", {"c": [{"on": True}]}),
        ("pairs", "<call>f<k>b</k><v>NaN</v><k>d</k><v>None</v></call>", {"b": "NaN", "d": None}),
        ("python", r"<calls>[f(a='it's \u00e9\n', c=(1,))]</calls>", {"a": "it's é\n", "c": [1]}),
        (
            "harmony",
            '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"b":3}',
            {"b": 3},
        ),
    ],
)
def test_what_models_write_besides(name, text, want):
    chat = Chat(TEMPLATES[name])
    reader = chat.prompt.reply_reader()
    deltas = [*(reader.add(each, None) for each in text), reader.add("", "stop")]
    arguments = "".join(call.arguments for delta in deltas for call in delta.tool_calls)
    assert json.loads(arguments) == want and deltas[-1].finish_reason == "tool_calls"
    assert not any(delta.content for delta in deltas)


@pytest.mark.parametrize("name", ["tagged", "pairs", "python", "quoted"])
def test_a_string_is_streamed_and_a_cut_call_is_not_reported_as_made(name):
    chat = Chat(TEMPLATES[name])
    text = chat.write(("f", {"a": "one two"})).partition(" two")[0]
    reader = chat.prompt.reply_reader()
    assert reader.add(text, None).tool_calls[0].arguments == '{"a": "one'
    assert reader.add("", "stop").finish_reason == "stop"


@pytest.mark.parametrize("name", ["pairs", "quoted", "harmony"])
def test_reasoning_in_other_tags_is_free_of_stops_and_of_the_answers_grammar(name):
    chat = Chat(TEMPLATES[name], True, Sampling(choices=["a.b"]), tools=None)
    form = chat.tokenizer.findings.reply
    text = "So. Yes".join(form.reasoning) + "".join(form.content_openings[:1]) + "a.b"
    assert chat.allows(text) and not chat.allows(text[:-1] + "c")
    reply = chat.parse(text, Sampling(stop="."))
    assert (reply.reasoning, reply.content) == ("So. Yes", "a")


@EVERY_TEMPLATE
def test_any_reply_is_accepted_as_history(name):
    calls = [
        {"id": f"call_{n:024}", "function": {"name": "f", "arguments": f'{{"a": "value{n}"}}'}}
        for n in range(2)
    ]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"result{n}"}
        for n, call in enumerate(calls)
    ]
    messages = [*QUESTION, {"role": "assistant", "tool_calls": calls}, *results]
    text = ChatPrompt(tokenizer_of(TEMPLATES[name]), messages, tools=TOOLS).render(10_000)
    assert text.index("value0") < text.index("result0") and "<tool_response>" not in text
    assert text.index("value1") < text.index("result1")


def test_a_format_that_is_not_understood_is_said_to_be_missing():
    source = TEMPLATES["tagged"].replace("{{ v if", "{{ v | e if")  # It escapes strings for XML.
    assert tokenizer_of(source).findings.describe()["tool calls"].startswith("no format found")
    named = tokenizer_of(source, tool_format="qwen-coder").findings
    assert named.calls == formats.QWEN_CODER and "--tool-format" in named.origin
    assert tuple(formats.NAMED) == TOOL_FORMATS
    with pytest.raises(SharkrunError, match="tool_format must be one of hermes"):
        EngineOptions(tool_format="xml")


def test_what_a_template_leaves_out_is_written_in_the_models_format():
    unlisted = TEMPLATES["pairs"].removeprefix("{{ tools | tojson }}")
    text = ChatPrompt(tokenizer_of(unlisted), QUESTION, tools=TOOLS).render(10_000)
    assert '"name": "fg"' in text and "<call>its name<k>key</k><v>value</v></call>" in text
    no_calls = "<|tool_list_start|>{{ tools }}{% for m in messages %}{{ m.content }}{% endfor %}"
    call = {"function": {"name": "f", "arguments": {"b": 1}}}
    messages = [*QUESTION, {"role": "assistant", "tool_calls": [call]}]
    text = ChatPrompt(tokenizer_of(no_calls), messages, tools=TOOLS).render(10_000)
    assert text.endswith("?<|tool_call_start|>[f(b=1)]<|tool_call_end|>")


def test_a_model_with_tools_is_told_of_the_answers_schema():
    sampling = Sampling(json_schema={"const": 417})
    chat = Chat(TEMPLATES["json"], sampling=sampling)
    text = chat.prompt.render(10_000, sampling)
    assert '{"const": 417}' in text and '"name": "fg"' in text
    assert chat.allows("417") and chat.allows(chat.write(("f", GOOD))) and not chat.allows("418")


@EVERY_TEMPLATE
def test_a_template_that_lists_tools_gets_no_prompt_of_ours(name):
    text = ChatPrompt(tokenizer_of(TEMPLATES[name]), QUESTION, tools=TOOLS).render(10_000)
    assert text.startswith(json.dumps(TOOLS)) and text.count('"name": "fg"') == 1


@pytest.mark.parametrize("is_strict", [False, True])
def test_only_a_strict_tool_is_refused_for_a_schema_that_cannot_be_held(is_strict):
    tools = [{"function": {"name": "f", "parameters": {"type": 5}, "strict": is_strict}}]
    if not is_strict:
        assert Chat(TEMPLATES["json"], tools=tools).sampling == Sampling()
        return
    with pytest.raises(SharkrunError, match="cannot be used"):
        Chat(TEMPLATES["json"], tools=tools)
    tools[0]["function"]["parameters"] = {"properties": {"a": {"format": "date"}}}
    with pytest.raises(SharkrunError, match="its format cannot be enforced"):
        Chat(TEMPLATES["tagged"], tools=tools)


def test_a_plain_prompt_probes_nothing(monkeypatch):
    monkeypatch.delattr(inference, "infer")
    tokenizer = tokenizer_of(TEMPLATES["pairs"], has_tokens=True)
    prompt = tokenizer.encode("Hello") + tokenizer.encode_rendered("<call>")
    stops = Stops(tokenizer, Sampling(), tokenizer.reasoning_after("Hello", False, prompt))
    stream = TextStream(stops, prompt)
    tokens = [*tokenizer.encode_rendered("é!"), END]
    assert "".join(stream.add(each, each == END, each == END) for each in tokens) == "é!"


def test_a_template_may_change_only_its_own_lists():
    own = "{% set q = [] %}{% set _ = q.append(1) %}{{ q.pop() }}"
    assert tokenizer_of(own).render(QUESTION, {}, 100) == "1"
    with pytest.raises(SharkrunError, match="unsafe"):
        tokenizer_of("{{ given.a.pop() }}").render(QUESTION, {"given": {"a": [1]}}, 100)
