"""`min_tokens` keeps a choice from ending early."""

from dataclasses import replace

import pytest

from sharkrun import Engine, Sampling, SharkrunError
from sharkrun.engine.generation import Generation
from sharkrun.scheduling import StepCosts
from tests.support import copy_bundle, edit_manifest, random_prompts, tiny_bundle

EAGER_TO_END = Sampling(max_tokens=30, logit_bias={2: 100, 5: 90}, logprobs=0)
PROMPTS = random_prompts([20, 5, 33])


@pytest.fixture(scope="module")
def engine():
    with Engine.load(tiny_bundle()) as loaded:
        yield loaded


def first_choice(engine, sampling):
    return engine.generate(PROMPTS[:1], sampling)[0].choices[0]


@pytest.mark.parametrize("count", [0, 1, 9])
def test_an_end_token_comes_only_after_min_tokens(engine, count):
    choice = first_choice(engine, replace(EAGER_TO_END, min_tokens=count))
    without = replace(EAGER_TO_END, logit_bias={2: -100, 5: -100, 7: -100})
    assert choice.token_ids == [*first_choice(engine, without).token_ids[:count], 2]
    assert choice.finish_reason == "stop"


def test_a_stop_token_is_not_sampled_before_min_tokens(engine):
    sampling = Sampling(min_tokens=4, stop_token_ids=[70], logit_bias={70: 100})
    assert first_choice(engine, sampling).token_ids.index(70) == 4


def test_a_grammar_that_ends_sooner_wins(engine):
    assert first_choice(engine, Sampling(choices=["ab"], min_tokens=9)).text == "ab"


def test_a_grammar_that_may_go_on_does(engine):
    assert first_choice(engine, replace(EAGER_TO_END, regex="a+", min_tokens=6)).text == "a" * 6


def test_min_tokens_may_not_exceed_max_tokens_but_raises_the_models_default(tmp_path):
    with pytest.raises(SharkrunError, match=r"min_tokens must be no more than max_tokens \(3\)"):
        Sampling(min_tokens=4, max_tokens=3)
    vmfb = copy_bundle(tiny_bundle(), tmp_path / "model.vmfb")
    edit_manifest(vmfb, sampling={"max_tokens": 3})
    with Engine.load(vmfb) as engine:
        assert len(first_choice(engine, Sampling(min_tokens=8)).token_ids) == 8


@pytest.mark.parametrize("speculates", [False, True])
def test_overlap_and_drafts_change_no_bit(engine, speculates, monkeypatch):
    worthwhile = StepCosts.worthwhile
    monkeypatch.setattr(
        StepCosts, "worthwhile", lambda _, chances, __=0: worthwhile(StepCosts(1.0, 0.05), chances)
    )
    sampling = replace(EAGER_TO_END, min_tokens=18, temperature=0.8, seed=1, n=2)
    want = [result.choices for result in engine.generate(PROMPTS, sampling)]
    assert {len(choice.token_ids) for choices in want for choice in choices} == {19}
    draft = tiny_bundle() if speculates else None
    with Engine.load(tiny_bundle(), overlap=True, speculate=draft) as other:
        assert [result.choices for result in other.generate(PROMPTS, sampling)] == want
        assert bool(other.stats()["accepted_tokens"]) == speculates


@pytest.mark.parametrize(
    ("count", "text"),
    [(0, "a"), (2, "a"), (3, "axyb"), (5, "axyb"), (6, "axybxyc")],
)
@pytest.mark.parametrize("as_tokens", [False, True])
def test_a_stop_that_ends_within_min_tokens_is_ignored(engine, count, text, as_tokens):
    stop = {"stop_token_ids": [engine.tokenize("xy", raw=True)]} if as_tokens else {"stop": "xy"}
    assert first_choice(engine, Sampling(regex="axybxyc", min_tokens=count, **stop)).text == text


def test_it_holds_with_the_hosts_penalties_of_an_old_bundle(engine, monkeypatch):
    sampling = replace(EAGER_TO_END, min_tokens=9, repetition_penalty=1.5)
    want = first_choice(engine, sampling)
    monkeypatch.setattr(
        "sharkrun.engine.api.Generation",
        lambda *given, **named: Generation(*given, **named | {"has_history": False}),
    )
    assert first_choice(engine, sampling) == want
    assert len(want.token_ids) == 10
