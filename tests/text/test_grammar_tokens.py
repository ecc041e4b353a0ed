"""A grammar can ask for any text, whatever tokens the tokenizer would make of it."""

import json
from functools import cache

import pytest
import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers

from sharkrun import Sampling
from sharkrun.text.tokenizer import Tokenizer

END, THINK = 256, 259
SIZE = 288
TEXTS = {
    "an added tag": "<think>",
    "a tag that is special, and shown": "<tool_call>",
    "a special token": "<|user|>",
    "the end token": "<|end|>",
    "a tag that swallows spaces": "<pad>",
    "an added token that decodes as other bytes": "é!",
    "what the normaliser changes": "e\u0301",
}
CONSTRAINTS = {
    "grammar": lambda text: Sampling(grammar=f"start: {json.dumps(text)}"),
    "grammar with a token": lambda text: Sampling(grammar=f"start: <|user|> {json.dumps(text)}"),
    "regex": lambda text: Sampling(regex=text.replace("|", r"\|")),
    "choices": lambda text: Sampling(choices=[text]),
}


@pytest.fixture(autouse=True)
def no_trial_process(monkeypatch):
    monkeypatch.setattr("sharkrun.text.grammar.GrammarSandbox.compiles_in_time", lambda *_: True)


@cache
def tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(models.BPE({char: n for n, char in enumerate(alphabet)}, []))
    inner.normalizer = normalizers.NFC()
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(["<|end|>", "<|user|>", "<tool_call>"])
    inner.add_tokens(["<think>", AddedToken("<pad>", lstrip=True, rstrip=True), "é!"])
    return Tokenizer(inner.to_str(), None, {}, SIZE, [END])


def written(sampling):
    """Follows a grammar to its end, always by the highest token that it allows."""
    constraint = tokenizer().vocabulary.compile(sampling)
    tokens = []
    while not constraint.is_complete:
        tokens.append(max(filter(constraint.can_continue_with, range(SIZE))))
        constraint.add(tokens[-1])
        constraint.check("the grammar failed")
    return tokens


@pytest.mark.parametrize("constraint", CONSTRAINTS)
@pytest.mark.parametrize("kind", TEXTS)
def test_a_literal_is_written_as_it_stands(kind, constraint):
    text = f"a {TEXTS[kind]} b"
    assert tokenizer().decode(written(CONSTRAINTS[constraint](text))) == text


def test_so_is_a_constant_in_a_schema():
    value = {"<think>": " ".join(TEXTS.values())}
    assert json.loads(tokenizer().decode(written(Sampling(json_schema={"const": value})))) == value


def test_choices_may_part_within_a_character():
    assert tokenizer().decode(written(Sampling(choices=["<|user|>é", "<|user|>è"]))) == "<|user|>é"


@pytest.mark.parametrize("rule", ['"<think>"', '"<think>" // Not <|user|>.', "<think>", "<[259]>"])
def test_an_added_tag_is_written_as_its_own_token(rule):
    assert written(Sampling(grammar=f"start: {rule}")) == [THINK]


@pytest.mark.parametrize(("rule", "is_text"), [("/[^<]*<.*/", True), ("/.*/ <|user|>", False)])
def test_a_tag_is_free_text_only_in_a_grammar_that_names_no_token(rule, is_text):
    constraint = tokenizer().vocabulary.compile(Sampling(grammar=f"start: {rule}"))
    assert constraint.can_continue_with(THINK) == is_text
