"""`Engine.classify`, against transformers. The tiny model has a token for each byte."""

import pytest
import tokenizers

from sharkrun import Engine, Request, SharkrunError
from sharkrun.engine.classification import tokenize_labels
from sharkrun.scheduling import StepCosts
from sharkrun.text.tokenizer import Tokenizer
from tests.support import (
    SMOL,
    exported,
    reference_logprobs,
    tiny_bundle,
    tiny_checkpoint,
    with_template,
)

PROMPTS = ["The tide turns twice a day, and the boats turn with it.", "?"]
PIECES = ["▁", "A", ":", "y", "n", "▁A", "▁y", "▁yn"]
LABELS = ["y", "no", "perhaps, on a fine day", "né"]


@pytest.fixture(scope="module")
def engine():
    with Engine.load(tiny_bundle()) as loaded:
        yield loaded


def chance(model, prompt, label):
    logprobs = reference_logprobs(model, prompt, label).double()
    return logprobs[range(len(label)), label].sum().exp().item()


def chances(engine, prompt, labels, raw):
    tokens = engine.tokenize(prompt, raw=raw)
    return [chance(tiny_checkpoint()[1], tokens, engine.tokenize(x, raw=True)) for x in labels]


def normalised(weights):
    return pytest.approx([weight / sum(weights) for weight in weights], rel=1e-3, abs=0)


@pytest.mark.parametrize("raw", [False, True])
def test_labels_of_any_length_match_transformers(engine, raw):
    for prompt, got in zip(PROMPTS, engine.classify(PROMPTS, LABELS, raw=raw), strict=True):
        assert list(got) == LABELS
        assert list(got.values()) == normalised(chances(engine, prompt, LABELS, raw))


def test_a_reply_counts_for_the_longest_label_that_it_starts_with(engine):
    labels = ["ab", "a", "abc", "ad", "e"]
    ab, a, abc, ad, e = chances(engine, "?", labels, True)
    assert (ab + ad) / a > 0.002  # Or the tolerance would hide a mistake.
    (got,) = engine.classify("?", labels, raw=True)
    assert list(got.values()) == normalised([ab - abc, a - ab - ad, abc, ad, e])


@pytest.mark.parametrize("prefix_cache", [False, True])
def test_the_prompt_is_computed_once(prefix_cache):
    labels = [f"{number:02}" for number in range(20)]
    with Engine.load(tiny_bundle(), prefix_cache=prefix_cache, overlap=False) as engine:
        engine.classify(["x" * 203], labels, raw=True)
        stats = engine.stats()
    assert stats["prefill_tokens"] + stats["decode_tokens"] == 202 + 2 * len(labels)


@pytest.mark.parametrize(
    "options",
    [
        {"overlap": True},
        {"pages": 6, "token_budget": 7, "max_sequences": 2},
        {"speculate": "itself", "overlap": True},
    ],
)
def test_batching_overlap_and_drafts_change_no_bit(engine, options, monkeypatch):
    worthwhile = StepCosts.worthwhile
    monkeypatch.setattr(
        StepCosts, "worthwhile", lambda _, chances, __=0: worthwhile(StepCosts(1.0, 0.05), chances)
    )
    want = [engine.classify(prompt, LABELS)[0] for prompt in PROMPTS]
    draft = {"speculate": tiny_bundle()} if "speculate" in options else {}
    with Engine.load(tiny_bundle(), **options | draft) as other:
        assert other.classify(PROMPTS, LABELS) == want
        assert bool(other.stats()["accepted_tokens"]) == bool(draft)
        assert other.status().page_counts["held"] == 0


def test_a_chat_has_its_reasoning_turned_off():
    template = (
        "{% for m in messages %}[{{m.content}}]{% endfor %}"
        "{% if enable_thinking is false %}<think></think>{% endif %}"
    )
    with Engine.load(with_template(tiny_bundle(), template)) as engine:
        want = engine.classify(Request("[?]<think></think>", raw=True), LABELS)
        assert engine.classify(["?", [{"role": "user", "content": "?"}]], LABELS) == want * 2


@pytest.mark.parametrize(
    ("prompt", "labels", "message"),
    [
        ("?", "yes", "labels must be 2 to 1024 strings"),
        ("?", ["yes"], "labels must be"),
        ("?", ["yes", ""], "labels must be"),
        ("?", ["yes", 1], "labels must be"),
        ("?", ["yes", "no", "yes"], "'yes' and 'yes' are the same tokens"),
        ("", ["yes", "no"], r"prompts\[0\]: the prompt is empty"),
        ("x" * 399, ["yes", "no"], "have 402 tokens, but there is room for only 401"),
    ],
)
def test_bad_input_is_refused(engine, prompt, labels, message):
    with pytest.raises(SharkrunError, match=message):
        engine.classify([prompt], labels, raw=True)


def test_a_label_may_end_where_the_context_does(engine):
    (got,) = engine.classify(["x" * 398], ["yes", "no"], raw=True)
    assert list(got.values()) == normalised(chances(engine, "x" * 398, ["yes", "no"], True))


def merging_tokenizer():
    """Like SentencePiece's, it puts a space before a text and joins spaces to words."""
    vocabulary = {piece: number for number, piece in enumerate(PIECES)}
    merges = [("▁", "A"), ("▁", "y"), ("▁y", "n")]
    definition = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    definition.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    definition.decoder = tokenizers.decoders.Metaspace()
    return Tokenizer(definition.to_str(), None, {}, len(PIECES))


@pytest.mark.parametrize("pieces", [["▁y"], ["▁A", "▁", "y"]])
def test_a_label_that_cannot_be_parted_from_the_prompt_is_refused(pieces):
    with pytest.raises(SharkrunError, match="'n' makes one token with the end of the prompt"):
        tokenize_labels(merging_tokenizer(), list(map(PIECES.index, pieces)), [":", "n"])


@pytest.mark.parametrize(
    ("prompt", "labels", "shared", "own"),
    [
        ("A:", [" y", " n"], "▁A :", ["▁y", "▁ n"]),
        ("A:", ["y", "n"], "▁A :", ["y", "n"]),  # Alone, each would gain a space.
        ("A: ", ["y", "n"], "▁A :", ["▁y", "▁ n"]),
    ],
)
def test_a_label_is_tokenised_as_it_would_be_after_the_prompt(prompt, labels, shared, own):
    tokenizer = merging_tokenizer()
    first, rest = tokenize_labels(tokenizer, tokenizer.encode(prompt), labels)
    assert [" ".join(PIECES[token] for token in each) for each in (first, *rest)] == [shared, *own]


@pytest.mark.slow
def test_a_real_model_matches_transformers():
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    labels = ["Oslo", "Kuala Lumpur", "Paris", "Ouagadougou"]
    cities = {"Norway": "Oslo", "Malaysia": "Kuala Lumpur", "Burkina Faso": "Ouagadougou"}
    prompts = [f"The capital of {country} is " for country in cities]
    with Engine.load(exported(SMOL, weights="f32", kv="f32")) as engine:
        results = engine.classify(prompts, labels, raw=True)
    assert [max(each, key=each.get) for each in results] == list(cities.values())
    for prompt, got in zip(prompts, results, strict=True):
        start = tokenizer.encode(prompt.rstrip())
        weights = [chance(model, start, tokenizer.encode(prompt + x)[len(start) :]) for x in labels]
        want = [weight / sum(weights) for weight in weights]
        assert list(got.values()) == pytest.approx(want, rel=1e-3, abs=0)
