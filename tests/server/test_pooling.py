"""The embeddings and rerank routes, on one server that also holds a chat model."""

import asyncio
import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from sharkrun import Engine
from sharkrun.bundle.files import Bundle
from sharkrun.runtime.options import EngineOptions
from sharkrun.server.backend import Local
from sharkrun.server.pooling import rerank
from tests.pooling_models import TEXTS, Embedder, LogitReranker, Reranker, bundle
from tests.server.running import CHAT, MESSAGES, RESPONSES, TEXT, Server, frozen
from tests.support import ROOT, SMOL, exported, tiny_bundle, wait_for

EMBED = "/v1/embeddings"
RERANK = "/v1/rerank"
LONG = "sharks have no bones " * 20
PAGE = (ROOT / "docs/embeddings.md").read_text()
RETRIEVAL, *_ = re.findall(r"```python\n(.*?)```", PAGE, re.S)


def serve(chat, embedder, reranker):
    names = [f"--served-model-name={name}" for name in ("chat", "embedder", "reranker")]
    return Server(chat, "--vmfb", embedder, "--vmfb", reranker, *names, "--threads=1")


@pytest.fixture(scope="module")
def server():
    with serve(tiny_bundle(), bundle(Embedder, "bert"), bundle(Reranker, "bert")) as running:
        yield running


@pytest.fixture(scope="module")
def embedder():
    with Engine.load(bundle(Embedder, "bert"), threads=1) as engine:
        yield engine


@pytest.fixture(scope="module")
def reranker():
    with Engine.load(bundle(Reranker, "bert"), threads=1) as engine:
        yield engine


def vectors(server, given, **options):
    answer = server.client.embeddings.create(model="embedder", input=given, **options)
    assert [each.index for each in answer.data] == list(range(len(answer.data)))
    return np.array([each.embedding for each in answer.data], np.float32)


def test_the_openai_client_gets_the_engines_bits_in_every_form(server, embedder):
    want = embedder.embed(TEXTS)
    ids = [embedder.tokenize(text or [2, 3]) for text in TEXTS]
    assert np.array_equal(vectors(server, TEXTS), want)  # The client asks for base64.
    assert np.array_equal(vectors(server, TEXTS, encoding_format="float"), want)
    assert np.array_equal(vectors(server, ids), want)
    assert np.array_equal(vectors(server, ids[0]), want[:1])
    assert np.array_equal(vectors(server, TEXTS[0]), want[:1])
    got = vectors(server, TEXTS, dimensions=5, extra_body={"prompt_name": "query"})
    assert np.array_equal(got, embedder.embed(TEXTS, dimensions=5, prompt_name="query"))
    answer = server.json(EMBED, {"input": TEXTS})  # With no name, it finds the embedder.
    assert (answer["object"], answer["model"]) == ("list", "embedder")
    assert answer["usage"] == dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, ids)))


def test_large_requests_at_once_get_their_own_vectors(server, embedder):
    texts = [f"text {number}" for number in range(2048)]
    with ThreadPoolExecutor(2) as pool:
        whole, part = pool.map(lambda each: vectors(server, each), [texts, texts[::-7]])
    assert np.array_equal(whole[::-7], part)
    assert np.array_equal(part, embedder.embed(texts[::-7]))


def test_a_long_input_is_refused_or_truncated(server, embedder):
    with pytest.raises(openai.BadRequestError, match=r"input\[1\].* 342 tokens.* 150") as refusal:
        vectors(server, ["a", LONG])
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "input")
    want = embedder.embed([LONG], truncate=True)
    for asked in ({"truncate": True}, {"truncate_prompt_tokens": -1}):
        assert np.array_equal(vectors(server, LONG, extra_body=asked), want)
    got = vectors(server, LONG, extra_body={"truncate_prompt_tokens": 8})
    assert np.array_equal(got, embedder.embed("sharks"))


@pytest.mark.parametrize("path", [RERANK, "/v2/rerank", "/rerank"])
def test_rerank_gives_the_best_first(server, reranker, path):
    scores = reranker.rerank("fish?", TEXTS)
    want = [
        {"index": scores.index(score), "relevance_score": score}
        for score in sorted(scores, reverse=True)
    ]
    request = {"query": "fish?", "documents": TEXTS, "return_documents": False}
    assert server.json(path, request)["results"] == want
    request = {"query": "fish?", "documents": [{"text": text} for text in TEXTS], "top_n": 2}
    with_texts = [each | {"document": {"text": TEXTS[each["index"]]}} for each in want[:2]]
    assert server.json(path, request)["results"] == with_texts


def test_a_document_may_be_cut_to_a_number_of_tokens(server, reranker):
    request = {"query": "fish?", "documents": [LONG], "max_tokens_per_doc": 6}
    (result,) = server.json(RERANK, request)["results"]
    assert [result["relevance_score"]] == reranker.rerank("fish?", ["sharks"])


@pytest.mark.parametrize(
    ("path", "request_", "message"),
    [
        (EMBED, {}, "input must be"),
        (EMBED, {"input": []}, "input must be"),
        (EMBED, {"input": ["a"] * 2049}, "2049 items, over the limit of 2048"),
        (EMBED, {"input": "a", "add_special_tokens": False}, "add_special_tokens can only be true"),
        (EMBED, {"input": "a", "cache_salt": 1}, "cache_salt must be"),
        (EMBED, {"input": "a", "normalize": False}, "normalize can only be true"),
        (EMBED, {"input": "a", "embed_dtype": "float16"}, "embed_dtype can only be"),
        (EMBED, {"input": "a", "endianness": "big"}, "endianness must be"),
        (RERANK, {"query": "a", "documents": ["a"], "use_activation": False}, "use_activation"),
        (EMBED, {"input": [{"text": "a"}]}, r"input\[0\]"),
        (EMBED, {"input": [2, "a"]}, "token id"),
        (EMBED, {"input": "a", "dimensions": 0}, "dimensions"),
        (EMBED, {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        (EMBED, {"input": "a", "truncate_prompt_tokens": 1}, "has 2 tokens"),
        (EMBED, {"input": "a", "model": "chat"}, "language model, and cannot embed"),
        (EMBED, {"input": "a", "model": "reranker"}, "reranker, and cannot embed"),
        (RERANK, {"documents": ["a"]}, "query must be text"),
        (RERANK, {"query": "a"}, "documents must be"),
        (RERANK, {"query": "a", "documents": [{"image": "a"}]}, r"documents\[0\]"),
        (RERANK, {"query": "a", "documents": ["a"], "top_n": -1}, "top_n"),
        (RERANK, {"query": "a", "documents": ["a"], "rank_fields": ["title"]}, "rank_fields"),
        (RERANK, {"query": "a", "documents": ["a"], "model": "embedder"}, "cannot rerank"),
        *(
            (path, {"model": "embedder"}, "embedder, and cannot generate")
            for path in (CHAT, TEXT, RESPONSES, MESSAGES)
        ),
    ],
)
def test_a_bad_request_is_a_400_that_says_why(server, path, request_, message):
    response = server.call(path, request_)
    assert response.status == 400
    assert re.search(message, json.loads(response.text)["error"]["message"])


def test_a_causal_model_shares_pages_only_under_one_salt():
    async def cached_after(salt):
        fields = {"query": LONG[:80], "documents": ["a"], "cache_salt": salt}
        await rerank.parse(backend, fields).respond("model", None)
        return backend.engine.stats()["cached_tokens"]

    backend = Local(Bundle(bundle(LogitReranker, "qwen3")), EngineOptions(threads=1), "model")
    with backend.engine:
        first, other, again = (asyncio.run(cached_after(salt)) for salt in "aba")
    assert first == other == 0 and again >= 80


def test_metrics_count_an_embedders_tokens_as_prompts(server):
    def count(name):
        pattern = rf'^vllm:{name}_tokens_total{{.*model_name="embedder".*}} (.+)'
        return float(re.search(pattern, server.call("/metrics").text, re.M)[1])

    vectors(server, "a")
    before = count("prompt")
    vectors(server, ["ab", "c"])
    assert (count("prompt") - before, count("generation")) == (7, 0)


@pytest.mark.slow
def test_a_lone_embedder_has_every_page_and_outlives_its_worker(embedder):
    with Server(bundle(Embedder, "bert")) as server:
        for path in ("/", "/health", "/metrics", "/status", "/v1/models"):
            assert server.call(path).status == 200, path
        assert server.json("/tokenize", {"prompt": "a"})["count"] == 3
        with ThreadPoolExecutor(1) as pool, frozen(server):
            answer = pool.submit(vectors, server, TEXTS * 40)
            wait_for(lambda: any(server.requests().values()))
            server.worker.kill()
        assert np.array_equal(answer.result(), embedder.embed(TEXTS * 40))


def run_the_retrieval_example(server):
    names = {}
    exec(RETRIEVAL.replace("http://localhost:8000", server.url), names)
    names["client"].close()
    return names


def test_the_retrieval_example_runs(server, reranker):
    names = run_the_retrieval_example(server)
    scores = reranker.rerank(names["question"], names["nearest"])
    assert names["best"] == names["nearest"][np.argmax(scores)]
    assert names["reply"].usage.completion_tokens > 0


@pytest.mark.slow
def test_the_retrieval_example_finds_the_answer_with_real_models():
    chat, *others = re.findall(r"--model (\S+)", PAGE)[:3]
    assert chat == SMOL
    with serve(exported(chat), *map(exported, others)) as server:
        names = run_the_retrieval_example(server)
    assert "Greenland" in names["best"]
    assert "250" in names["reply"].choices[0].message.content


@pytest.mark.slow
def test_langchain_embeds(server, embedder, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    langchain_openai = pytest.importorskip("langchain_openai")
    model = langchain_openai.OpenAIEmbeddings(
        model="embedder", check_embedding_ctx_length=False, **server.options
    )
    assert model.embed_documents(TEXTS) == embedder.embed(TEXTS).tolist()
    assert [model.embed_query("a shark")] == embedder.embed("a shark").tolist()


@pytest.mark.slow
@pytest.mark.parametrize("version", ["Client", "ClientV2"])
def test_coheres_client_reranks(server, reranker, version):
    client = getattr(pytest.importorskip("cohere"), version)("none", base_url=server.url)
    (best,) = client.rerank(model="reranker", query="fish?", documents=TEXTS, top_n=1).results
    scores = reranker.rerank("fish?", TEXTS)
    assert (best.index, best.relevance_score) == (np.argmax(scores), max(scores))
