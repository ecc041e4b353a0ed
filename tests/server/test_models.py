"""Several models on one port, in a real server."""

import asyncio
import json
import os
import re
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from sharkrun import Engine, Sampling, SharkrunError
from sharkrun.bundle.files import Bundle
from sharkrun.runtime.options import EngineOptions
from sharkrun.server.models.budget import ModelSpec, size_models
from sharkrun.server.models.pool import ModelPool
from tests import pooling_models
from tests.server.running import CHAT, MESSAGES, TEXT, Server, events, frozen
from tests.server.test_preparing import until
from tests.support import (
    copy_bundle,
    edit_manifest,
    scratch,
    sharkrun,
    tiny_bundle,
    wait_for,
    with_template,
    workers,
)

PROMPT = list(range(10, 110))
NAMES = "--served-model-name=a", "--served-model-name=b"


def ask(name, **more):
    return {
        "model": name,
        "prompt": PROMPT,
        "max_tokens": 8,
        "temperature": 0,
        "logprobs": 0,
    } | more


def states(server):
    return {card["id"]: card["state"] for card in server.json("/v1/models")["data"]}


def metric(server, name):
    text = server.call("/metrics").text
    assert text.count("# TYPE vllm:prompt_tokens_total ") == 1
    samples = [each for family in text_string_to_metric_families(text) for each in family.samples]
    return {each.labels.get("model_name"): each.value for each in samples if each.name == name}


def sized(*bundles, memory_gb=None, **options):
    specs = [
        ModelSpec(f"m{n}", Bundle(each), EngineOptions(**options)) for n, each in enumerate(bundles)
    ]
    return size_models(specs, memory_gb)


@pytest.fixture(scope="module")
def other():
    """The tiny model with a longer template, so that a prompt's length tells the two apart."""
    return with_template(tiny_bundle(), "{% for m in messages %}<<{{ m.content }}>>{% endfor %}")


@pytest.fixture(scope="module")
def solo():
    with Engine.load(tiny_bundle()) as engine:
        (result,) = engine.generate([PROMPT], Sampling(max_tokens=8, temperature=0, logprobs=0))
    return result.choices[0].logprobs


def logprobs(answer):
    return answer["choices"][0]["logprobs"]["token_logprobs"]


def test_models_load_on_first_use_and_do_not_stall_each_other(other, solo):
    chat = {"messages": [{"role": "user", "content": "x"}], "max_tokens": 1}
    with Server(tiny_bundle(), "--vmfb", other, *NAMES, "--max-queue=1") as server:
        assert states(server) == {"a": "unloaded", "b": "unloaded"}
        assert not workers(server.process.pid) and server.call("/health").status == 200
        assert server.refusal(CHAT, chat | {"model": "c"})[0] == 404
        assert server.call(MESSAGES, chat | {"model": ["a"]}).status == 404
        for path in ("/v1/models/c", "/status?model=c", "/health?model=c"):
            assert server.refusal(path)[0] == 404
        status, message = server.refusal("/v1/embeddings", {"model": "b", "input": "x"})
        assert status == 400 and message.startswith("b is a language model, and cannot embed")
        answer = server.json(CHAT, chat)
        assert (answer["model"], answer["usage"]["prompt_tokens"]) == ("a", 3)
        assert states(server) == {"a": "loaded", "b": "unloaded"}
        first = server.worker

        # While b's worker hangs in its load, and b's queue is full, a answers.
        waiting = server.send(MESSAGES, chat | {"model": "b"})
        (second,) = wait_for(lambda: workers(server.process.pid)[1:])
        second.suspend()
        assert server.refusal(TEXT, ask("b"))[0] == 429
        assert logprobs(server.json(TEXT, ask("a"))) == solo
        assert states(server)["b"] == "loading"
        second.resume()
        answer = json.load(waiting.getresponse())
        assert (answer["model"], answer["usage"]["input_tokens"]) == ("b", 5)

        # While a's worker hangs and then dies, b answers. Then a does.
        with frozen(server):
            waiting = server.send(TEXT, ask("a"))
            assert logprobs(server.json(TEXT, ask("b"))) == solo
            first.kill()
        assert logprobs(json.load(waiting.getresponse())) == solo
        assert metric(server, "sharkrun:restarts_total") == {"a": 1, "b": 0}
        assert metric(server, "vllm:prompt_tokens_total") == {"a": 203, "b": 105}
        assert server.json("/status?model=b")["generated_tokens"] == 9
        left = workers(server.process.pid)
    assert server.process.returncode == 0 and not any(map(psutil.Process.is_running, left))


def test_models_take_turns_in_the_budget_and_come_back_warm(other, solo):
    (model,), _ = sized(tiny_bundle(), pages=64)
    room_for_one = f"--memory-gb={1.5 * model.size['host'] / 2**30}"
    flags = "--vmfb", other, *NAMES, "--pages=64", room_for_one, "--disk-cache", scratch()
    with Server(tiny_bundle(), *flags) as server, ThreadPoolExecutor() as threads:
        cold = server.json(TEXT, ask("a"))
        assert cold["usage"]["prompt_tokens_details"]["cached_tokens"] == 0

        def waiting():
            return metric(server, "sharkrun:model_waiting_requests")

        # An open stream keeps its model. A later request for that model waits its turn.
        with frozen(server):
            streamed = server.send(TEXT, ask("a", stream=True)).getresponse()
            leaver = server.send(TEXT, ask("b"))
            wait_for(lambda: waiting()["b"] == 1)
            leaver.close()
            wait_for(lambda: waiting()["b"] == 0)
            second = threads.submit(
                server.json, TEXT, ask("b", prompt="other", guided_regex="[a-z]+")
            )
            wait_for(lambda: waiting()["b"] == 1)
            third = threads.submit(server.json, TEXT, ask("a"))
            wait_for(lambda: waiting()["a"] == 1)
            assert states(server) == {"a": "loaded", "b": "unloaded"}
        assert [logprobs(each)[0] for each in events(streamed.read().decode())] == solo
        while not third.done():
            assert len(workers(server.process.pid)) <= 1
            threads.submit(third.exception, 0.02).exception()
        warm = third.result()
        assert second.result()["model"] == "b" and logprobs(warm) == logprobs(cold) == solo
        assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] == 96
        assert metric(server, "sharkrun:model_loads_total") == {"a": 2, "b": 1}
        assert metric(server, "vllm:prompt_tokens_total") == {"a": 300, "b": 5}
        assert metric(server, "sharkrun:model_memory_bytes") == {"a": model.size["host"], "b": 0}
        assert psutil.Process(server.process.pid).children() == workers(server.process.pid)
        assert re.findall(r"Unloading (\w), to make room", server.log) == ["a", "b"]


def test_an_idle_model_goes_and_a_broken_one_fails_alone(solo):
    broken = copy_bundle(tiny_bundle(), scratch() / "broken.vmfb")
    code = broken.read_bytes()
    with Server(tiny_bundle(), "--vmfb", broken, *NAMES, "--idle-timeout=0.2") as server:
        broken.unlink()
        status, message = server.refusal(TEXT, ask("b"))
        assert status == 503 and re.match("cannot load b: .*broken.vmfb is missing", message)
        assert server.refusal("/health?model=b")[0] == 503
        assert server.call("/health").status == server.call("/health?model=a").status == 200
        broken.write_bytes(code)
        assert logprobs(server.json(TEXT, ask("b"))) == solo
        wait_for(lambda: states(server)["b"] == "unloaded")
        assert "Unloading b, which is idle" in server.log and not workers(server.process.pid)
        assert server.call("/health?model=b").status == 200


def test_a_model_whose_worker_cannot_come_back_fails_alone(solo, tmp_path):
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    with Server(tiny_bundle(), "--vmfb", tiny_bundle(), *NAMES, env={"PYTHONPATH": path}) as server:
        for name in "ab":
            server.json(TEXT, ask(name))
        (tmp_path / "sitecustomize.py").write_text("import os; os._exit(3)")
        server.worker.kill()
        status, message = server.refusal(TEXT, ask("a"))
        assert status == 503 and "cannot be restarted" in message
        assert server.refusal("/health?model=a")[0] == 503 and server.call("/health").status == 200
        assert logprobs(server.json(TEXT, ask("b"))) == solo
        (tmp_path / "sitecustomize.py").unlink()
        assert logprobs(server.json(TEXT, ask("a"))) == solo
    assert server.process.returncode == 0 and "Unloading a, which has failed" in server.log


def test_an_unload_frees_the_engine_and_keeps_the_tokenizer():
    async def use(pool):
        async with pool.use("m0") as backend:
            constraint = backend.preprocessor.compile(Sampling(regex=f"a{len(tokenizers)}"))
            assert constraint and backend.preprocessor.capacity == pool.listings()[0].capacity
            tokenizers.append(backend.preprocessor.tokenizer)
            return weakref.ref(backend.engine)

    async def run():
        with closing(ModelPool(*sized(tiny_bundle(), pages=8), idle_timeout=0.01)) as pool:
            for _ in range(2):
                engine = await use(pool)
                await until(lambda: pool.listings()[0].state == "unloaded")
                assert engine() is None

    tokenizers = []
    asyncio.run(run())
    assert tokenizers[0] is tokenizers[1]


def test_a_stop_does_not_wait_for_a_load_past_the_drain():
    with Server(tiny_bundle(), "--idle-timeout=0", "--drain-timeout=0.1") as server:
        waiting = server.send(TEXT, ask("any name"))
        with frozen(server):
            server.process.send_signal(signal.SIGTERM)
            assert waiting.getresponse().status == 503
            assert server.process.wait(30) == 0


def test_two_bundles_of_one_source_need_names(other):
    done = sharkrun("serve", "--port=0", "--vmfb", tiny_bundle(), "--vmfb", other, timeout=60)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and "two models are named" in line


@pytest.fixture(scope="module")
def long_context():
    bundle = copy_bundle(tiny_bundle(), scratch() / "model.vmfb")
    edit_manifest(bundle, max_context=100_000)
    return bundle


def test_caches_share_what_the_weights_leave(long_context):
    (one, _), budget = sized(long_context, long_context, pages=1024, memory_gb=1)
    for_tokenizers = 2**30 - budget["host"]
    assert for_tokenizers > 0
    two_gb = (2 * one.size["host"] + for_tokenizers) / 2**30
    models, budget = sized(long_context, long_context, memory_gb=two_gb)
    assert [each.capacity for each in models] == [16384, 16384]
    assert models[0].size + models[1].size <= budget
    # With too little for both, each gets a cache for when it has its turn.
    models, budget = sized(long_context, long_context, memory_gb=0.8 * two_gb)
    assert [each.capacity for each in models] == [32768, 32768]
    (alone,), budget = sized(long_context, memory_gb=0.45 * two_gb)
    assert alone.size <= budget and 0 < alone.capacity < 16384


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory_gb": 0.01}, "m0: it takes at least .* the budget is 10 MiB on host: raise"),
        ({"memory_gb": 1, "pages": 10**6}, "fewer --pages"),
        ({"memory_fraction": 0.5}, "use --memory-gb"),
        ({"policy": "fastest"}, "policy"),
        ({"lora": {"x": "nowhere"}}, "m0: adapter 'x': nowhere has no adapter_config.json"),
    ],
)
def test_a_model_that_could_never_load_is_refused_at_start_up(options, message):
    with pytest.raises(SharkrunError, match=message):
        sized(tiny_bundle(), **options)


def test_a_draft_model_is_checked_at_start_up_and_an_embedder_has_none():
    embedder = pooling_models.bundle(pooling_models.Embedder, "bert")
    with pytest.raises(SharkrunError, match=r"m0: .* cannot be a draft model"):
        sized(tiny_bundle(), speculate=embedder)
    plain, drafting = (
        sized(tiny_bundle(), embedder, pages=8, speculate=each)[0] for each in (None, tiny_bundle())
    )
    assert drafting[0].size > plain[0].size and drafting[1].size == plain[1].size


def test_an_encoders_longest_input_counts_since_it_takes_one_step():
    short = pooling_models.bundle(pooling_models.Embedder, "bert")
    long = copy_bundle(short, scratch() / "model.vmfb")
    edit_manifest(long, max_context=4096)
    (by_context,), _ = sized(long, token_budget=256)
    (by_budget,), _ = sized(short, token_budget=4096)
    assert by_context.size == by_budget.size
