"""`Engine.embed` and `Engine.rerank`, on compiled models."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from sharkrun import Engine, SharkrunError
from sharkrun.bundle.files import Bundle
from sharkrun.errors import PromptTooLong, Unsupported
from sharkrun.runtime.options import EngineOptions
from tests.cuda.emulated import emulate
from tests.pooling_models import PROMPTS, TEXTS, Embedder, LogitReranker, Reranker, bundle, saved
from tests.support import copy_bundle, edit_manifest, scratch, tiny_bundle, vulkan_device

LONG = "sharks have no bones " * 20
MANY = [f"{index} {'fin ' * (index % 37)}" for index in range(200)]


@pytest.fixture(scope="module")
def embedder():
    with Engine.load(bundle(Embedder, "bert"), threads=2) as engine:
        yield engine


def references(texts, prompt="", model_type="bert"):
    return [saved(Embedder, model_type).reference(text, prompt) for text in texts]


def test_vectors_match_transformers(embedder):
    got = embedder.embed(TEXTS)
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, references(TEXTS), atol=1e-5)
    assert embedder.status().num_pages == 0
    assert embedder.embed([]).shape == (0, 20)


def test_a_prompt_goes_first_and_is_not_pooled(embedder):
    got = embedder.embed(TEXTS, prompt_name="query")
    np.testing.assert_allclose(got, references(TEXTS, PROMPTS["query"]), atol=1e-5)
    assert np.array_equal(got, embedder.embed(TEXTS, prompt=PROMPTS["query"]))


def test_token_ids_give_the_vector_of_their_text(embedder):
    ids = embedder.tokenize(LONG[:30])
    assert np.array_equal(embedder.embed([ids, np.array(ids)]), embedder.embed([LONG[:30]] * 2))


def test_fewer_dimensions_are_normalised_again(embedder):
    start = embedder.embed(TEXTS)[:, :7]
    want = start / np.linalg.norm(start, axis=1, keepdims=True)
    np.testing.assert_allclose(embedder.embed(TEXTS, dimensions=7), want, atol=1e-6)


def test_a_long_input_is_refused_with_both_lengths_or_truncated(embedder):
    with pytest.raises(PromptTooLong, match=r"texts\[1\]: .* has 342 tokens, .* takes 150"):
        embedder.embed(["a", LONG])
    with pytest.raises(PromptTooLong, match=r"has over \d+ tokens"):
        embedder.embed([LONG * 20_000])
    got = embedder.embed([LONG, LONG * 20_000, embedder.tokenize(LONG)], truncate=True)
    np.testing.assert_allclose(got, references([LONG] * 3), atol=1e-5)


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        ([None], {}, "text or a list of token ids"),
        ([[]], {}, "is empty"),
        ([[2, 120]], {}, "outside the vocabulary.*check_embedding_ctx_length"),
        ({"a": 1}, {}, "texts must be a list"),
        (["a"], {"dimensions": 21}, "dimensions must be an integer from 1 to 20"),
        (["a"], {"prompt_name": "quer"}, "did you mean 'query'"),
        (["a"], {"prompt_name": "query", "prompt": "b"}, "unset when a prompt is given"),
        ([" " * 70_000 + "a"], {"truncate": True}, "70001 characters, and the limit is 65536"),
    ],
)
def test_bad_input_is_named(embedder, texts, options, message):
    with pytest.raises(SharkrunError, match=message):
        embedder.embed(texts, **options)


def test_bits_do_not_depend_on_the_load(embedder):
    with Engine.load(bundle(Embedder, "bert"), threads=1, token_budget=40) as other:
        alone = np.concatenate([other.embed([text]) for text in MANY[:40]])
        assert np.array_equal(other.embed(MANY[:40]), alone)  # Some are over the budget.
    with ThreadPoolExecutor(3) as pool:
        forwards, backwards, few = pool.map(embedder.embed, [MANY, MANY[::-1], MANY[:40]])
    assert np.array_equal(forwards, backwards[::-1])
    assert np.array_equal(forwards[:40], alone) and np.array_equal(few, alone)


class Steps:
    """An observer that records each step's lengths, and holds the first until it is released."""

    def __init__(self):
        self.lengths = []
        self.released = threading.Event()

    def step(self, report):
        self.released.wait()
        self.lengths.append([len(row.tokens) for row in report.task.rows])

    def begin(self, request):
        pass

    def end(self, task_id, reasons):
        pass


def started(engine, texts):
    _, maker = engine.preprocessor.pooling("embed")
    call = engine.prepare_pooling(maker.for_texts(texts, "", False))
    engine.start([call])
    return call.stream


def test_a_large_call_fills_its_steps_and_lets_a_small_one_through():
    steps = Steps()
    with Engine(Bundle(bundle(Embedder, "bert")), EngineOptions(token_budget=60), steps) as engine:
        streams = started(engine, ["abcd"] * 500), started(engine, ["a"])
        steps.released.set()
        for stream in streams:
            stream.result()
    assert steps.lengths[0] == [6] * 10 and len(steps.lengths) <= 52
    assert any(3 in lengths for lengths in steps.lengths[:6])


def test_cancelling_or_closing_ends_a_call():
    steps = Steps()
    with Engine(Bundle(bundle(Embedder, "bert")), EngineOptions(token_budget=60), steps) as engine:
        cancelled = started(engine, MANY)
        cancelled.cancel()
        steps.released.set()
        with pytest.raises(SharkrunError, match="cancelled"):
            cancelled.result()
        engine.embed(["a"])
        assert len(steps.lengths) <= 4
        steps.released.clear()
        cut_short = started(engine, MANY)
        engine.abort()
        steps.released.set()
    with pytest.raises(SharkrunError, match="closed"):
        cut_short.result()


def test_a_model_says_what_it_cannot_do(embedder):
    for refused in (
        lambda: embedder.generate(["a"]),
        lambda: embedder.chat([{"role": "user", "content": "a"}]),
        lambda: embedder.classify(["a"], ["b", "c"]),
        lambda: embedder.score("a b"),
        lambda: embedder.rerank("a", ["b"]),
    ):
        with pytest.raises(Unsupported, match=r"is an embedder, and cannot .*/v1/embeddings"):
            refused()
    with Engine.load(tiny_bundle()) as engine, pytest.raises(Unsupported, match="cannot embed"):
        engine.embed(["a"])
    with pytest.raises(SharkrunError, match="takes no adapters"):
        Engine.load(bundle(Embedder, "bert"), lora={"a": "b"})


def test_wrong_answers_are_caught_at_load():
    copy = copy_bundle(bundle(Embedder, "bert"), scratch() / "model.vmfb")
    known = Bundle(copy).manifest.known_answer
    edit_manifest(copy, known_answer=replace(known, columns=known.columns[::-1]))
    with pytest.raises(SharkrunError, match="gives wrong answers"):
        Engine.load(copy)


@pytest.mark.parametrize(("kind", "model_type"), [(Reranker, "bert"), (LogitReranker, "qwen3")])
def test_scores_match_transformers(kind, model_type):
    model = saved(kind, model_type)
    pairs = [("fish?", [*TEXTS, LONG]), (LONG[:120], [LONG[:100], LONG[:120], LONG, "a"])]
    with Engine.load(bundle(kind, model_type)) as engine:
        for query, documents in pairs:
            want = [model.reference(query, document) for document in documents]
            got = engine.rerank(query, documents, truncate=True)
            np.testing.assert_allclose(got, want, atol=1e-5)
        with pytest.raises(PromptTooLong, match=r"documents\[1\]: the input has 3\d\d tokens"):
            engine.rerank("fish?", ["a", LONG])


def test_a_causal_model_shares_the_query_between_documents_to_the_same_bits():
    vmfb = bundle(LogitReranker, "qwen3")
    with Engine.load(vmfb, prefix_cache=False, token_budget=7) as engine:
        cold = engine.rerank(LONG[:80], MANY[:8])
    with Engine.load(vmfb) as engine:
        assert engine.rerank(LONG[:80], MANY[:8]) == cold
        assert engine.stats()["cached_tokens"] >= 7 * 80


KINDS_OF_LAYER = "mpnet", "modernbert", "gemma3_text", "mistral"
DEVICES = ("cpu", {}, 1e-5), ("vulkan", {}, 1e-5), ("cuda:sm_90", {"kv": "f16"}, 3e-3)
PROGRAM = """
import sys
import numpy as np
from sharkrun import Engine

vmfb, output, *texts = sys.argv[1:]
with Engine.load(vmfb, token_budget=64, pages=64) as engine:
    together = engine.embed(texts, prompt_name="query")
    assert np.array_equal(together[-1:], engine.embed(texts[-1:], prompt_name="query"))
np.save(output, together)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "target", "options", "tolerance"),
    [
        *((model_type, *device) for model_type in KINDS_OF_LAYER for device in DEVICES),
        ("mpnet", "cuda:sm_90", {"weights": "q8"}, 1e-2),
    ],
)
def test_each_kind_of_layer_runs_on_each_device(model_type, target, options, tolerance):
    if target == "vulkan":
        vulkan_device()
    output = scratch() / "vectors.npy"
    vmfb = bundle(Embedder, model_type, target, **options)
    done = emulate(sys.executable, "-c", PROGRAM, vmfb, output, *TEXTS)
    assert done.returncode == 0, done.stderr
    want = references(TEXTS, PROMPTS["query"], model_type)
    np.testing.assert_allclose(np.load(output), want, atol=tolerance)
