"""Embedders and rerankers against sentence-transformers, which the extra `embedding-tests` has."""

import re

import numpy as np
import pytest

from sharkrun import Engine
from tests import pooling_models
from tests.pooling_models import Embedder, LogitReranker, Reranker, saved
from tests.support import ROOT, exported, scratch

pytestmark = pytest.mark.slow
MINI = "sentence-transformers/all-MiniLM-L6-v2"
MPNET = "sentence-transformers/all-mpnet-base-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
PROSE = (ROOT / "sharkrun/export/calibration/default.txt").read_text()
TEXTS = [
    *(
        "",
        " A shark. ",
        "Größe, naïve café; 鲨鱼 <pad> [PAD] \U0001f988",
        "How long do sharks live?",
    ),
    *("?", "the", "x"),  # The shortest texts lose the most at q8.
    *(PROSE[start : start + start // 4] for start in (200, 900, 2000)),
    PROSE[:3000],  # It is over most models' limits.
]


@pytest.fixture(scope="module")
def library():
    return pytest.importorskip("sentence_transformers")


@pytest.mark.parametrize(
    ("model", "weights"),
    [
        *((model, weights) for model in (MINI, MPNET) for weights in ("f32", "q8")),
        ("intfloat/e5-small-v2", "f32"),
        ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "f32"),
        ("distilbert/distilbert-base-uncased", "f32"),
        ("FacebookAI/roberta-base", "f32"),
        ("FacebookAI/xlm-roberta-base", "f32"),
        ("answerdotai/ModernBERT-base", "f32"),
    ],
)
def test_a_published_embedder(library, model, weights):
    want = library.SentenceTransformer(model).encode(TEXTS, batch_size=1)
    with Engine.load(exported(model, weights=weights)) as engine:
        got = engine.embed(TEXTS, truncate=True)
    cosines = (got * want).sum(1) / np.linalg.norm(got, axis=1) / np.linalg.norm(want, axis=1)
    error = np.abs(got - want).max()
    print(f"\n{model} {weights}: largest difference {error:.1e}, least cosine {cosines.min():.5f}")
    assert error < 1e-4 if weights == "f32" else cosines.min() >= 0.999


def test_a_published_reranker(library):
    for_each = library.CrossEncoder(RERANKER).predict
    with Engine.load(exported(RERANKER, weights="f32")) as engine:
        for query in (TEXTS[3], TEXTS[-1]):
            want = for_each([(query, text) for text in TEXTS], batch_size=1)
            error = np.abs(engine.rerank(query, TEXTS, truncate=True) - want).max()
            print(f"\n{RERANKER}: largest difference {error:.1e}")
            assert error < 1e-4


@pytest.mark.parametrize("model_type", ["gemma3_text", "qwen3"])
def test_an_embedder_that_the_library_saves(library, model_type):
    model = library.SentenceTransformer(str(saved(Embedder, model_type).folder))
    model.save(folder := str(scratch()))
    with Engine.load(exported(folder)) as engine:
        got = engine.embed(TEXTS, prompt_name="query", truncate=True)
    np.testing.assert_allclose(got, model.encode_query(TEXTS), atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "model_type"), [(LogitReranker, "qwen3"), (Reranker, "modernbert")]
)
def test_a_reranker_that_the_library_saves(library, kind, model_type):
    model = library.CrossEncoder(str(saved(kind, model_type).folder))
    model.save(folder := str(scratch()))
    texts = [*pooling_models.TEXTS, PROSE[:400]]
    with Engine.load(exported(folder)) as engine:
        got = engine.rerank("fish?", texts, truncate=True)
    np.testing.assert_allclose(got, model.predict([("fish?", text) for text in texts]), atol=1e-5)


def test_the_manuals_python_example():
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/embeddings.md").read_text(), re.S)
    names = {}
    exec(examples[1], names)
    assert names["vectors"].shape == (2, 384) and names["scores"][0] > names["scores"][1]
