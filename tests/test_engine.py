"""The Python API, on a tiny random model that is really compiled and run."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sharkrun import Engine, Request, Sampling, SharkrunError
from tests.support import (
    copy_bundle,
    edit_json,
    exported,
    random_prompts,
    reference_logprobs,
    tiny_bundle,
    tiny_checkpoint,
    vulkan_device,
)

LONG = Sampling(max_tokens=24, ignore_eos=True, logprobs=0)


@pytest.fixture(scope="module")
def engine():
    with Engine.load(tiny_bundle()) as engine:
        yield engine


def choices(results):
    return [result.choices for result in results]


@pytest.mark.parametrize("target", ["cpu", "cpu:portable", "vulkan"])
def test_a_model_matches_transformers_and_itself_under_load(target):
    if target == "vulkan":
        vulkan_device()
    vmfb = tiny_bundle() if target == "cpu" else exported(target=target, kv="f32", page_size=8)
    prompts = random_prompts([140, 15, 16, 17, 1, 127])
    sampling = Sampling(max_tokens=20, ignore_eos=True, logprobs=3, temperature=0.8, seed=1)
    with Engine.load(vmfb, pages=64) as engine:
        alone = [engine.generate([prompt], sampling)[0].choices for prompt in prompts]
    for prompt, (choice,) in zip(prompts, alone, strict=True):
        want = reference_logprobs(tiny_checkpoint()[1], prompt, choice.token_ids)
        chosen = want[range(20), choice.token_ids]
        torch.testing.assert_close(torch.tensor(choice.logprobs), chosen, atol=1e-4, rtol=0)
        top = torch.tensor(choice.top_logprobs)
        torch.testing.assert_close(top[..., 1], want.topk(3).values, atol=1e-4, rtol=0)
        assert top[..., 0].tolist() == want.topk(3).indices.tolist()
    with Engine.load(vmfb, pages=11 if target == "cpu" else 22, token_budget=13) as engine:
        assert choices(engine.generate(prompts, sampling)) == alone
        assert engine.stats()["preemptions"] > 0


def test_software_vulkan_refuses_a_model_that_would_pass_its_loop_limit(tmp_path):
    if not vulkan_device().is_llvmpipe:
        pytest.skip("this machine has a real Vulkan device")
    vmfb = copy_bundle(exported(target="vulkan", weights="q8"), tmp_path / "m.vmfb")
    edit_json(tmp_path / "m.manifest.json", vocab_size=128_256)
    with pytest.raises(SharkrunError, match="software Vulkan gives wrong results"):
        Engine.load(vmfb)


def test_q8_on_vulkan_agrees_with_the_cpu():
    vulkan_device()
    results = []
    for target in ("vulkan", "cpu"):
        with Engine.load(exported(target=target, weights="q8")) as engine:
            results += engine.generate(random_prompts([40]), LONG)[0].choices
    assert results[0].token_ids == results[1].token_ids
    assert results[0].logprobs == pytest.approx(results[1].logprobs, abs=5e-3)


@pytest.mark.parametrize("options", [{"threads": 1}, {"threads": 5}, {"device": "local-sync"}])
def test_threads_do_not_change_a_bit(engine, options):
    prompts = random_prompts([3, 90, 200])
    with Engine.load(tiny_bundle(), **options) as other:
        assert choices(other.generate(prompts, LONG)) == choices(engine.generate(prompts, LONG))


@pytest.mark.parametrize("seed", [7, 0])
def test_seeded_choices_differ_from_each_other_and_repeat(engine, seed):
    sampling = Sampling(n=4, seed=seed, temperature=1, max_tokens=12, ignore_eos=True)
    first, second = choices(engine.generate(["a", "a"], sampling))
    assert first == second
    assert len({tuple(choice.token_ids) for choice in first}) == 4


def test_unseeded_requests_differ(engine):
    first, second = engine.generate(["a", "a"], Sampling(temperature=2, max_tokens=20, n=2))
    assert first.choices != second.choices


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-300}, {"min_p": 1}])
def test_the_narrowest_filters_are_greedy(engine, narrow):
    (drawn,) = engine.generate(["a"], Sampling(temperature=3, max_tokens=20, **narrow))
    assert drawn == engine.generate(["a"], Sampling(temperature=1e-320, max_tokens=20))[0]
    assert drawn == engine.generate(["a"], Sampling(max_tokens=20))[0]


def test_the_models_sampling_defaults_apply_until_overridden(engine, tmp_path):
    vmfb = copy_bundle(tiny_bundle(), tmp_path / "m.vmfb")
    edit_json(tmp_path / "m.manifest.json", sampling={"temperature": 2.0})
    with Engine.load(vmfb) as warm:
        for given, same in [(None, 2.0), (0, None)]:
            got = warm.generate(["a"], Sampling(temperature=given, seed=1, max_tokens=9))
            assert got == engine.generate(["a"], Sampling(temperature=same, seed=1, max_tokens=9))


def test_every_end_token_stops_unless_ignored(engine):
    settings = {"n": 64, "temperature": 20, "seed": 0, "max_tokens": 100}
    (stopped,), (free,) = (
        engine.generate([[1]], Sampling(**settings, ignore_eos=i)) for i in (False, True)
    )
    ends = {choice.token_ids[-1] for choice in stopped.choices if choice.finish_reason == "stop"}
    assert ends == {2, 5, 7}  # The generation config's two, and the tokenizer's.
    for short, long in zip(stopped.choices, free.choices, strict=True):
        assert (len(long.token_ids), long.finish_reason) == (100, "length")
        assert short.token_ids == long.token_ids[: len(short.token_ids)]
        assert not ends & set(short.token_ids[:-1])


def test_generation_ends_with_the_context(engine):
    (result,) = engine.generate(random_prompts([395]), Sampling(ignore_eos=True))
    assert (result.usage.completion_tokens, result.choices[0].finish_reason) == (6, "length")


def test_sync_and_async_streams_give_the_result(engine):
    async def collect():
        return [delta async for delta in engine.stream("hello", LONG)]

    (result,) = engine.generate(["hello"], LONG)
    deltas = list(engine.stream("hello", LONG))
    assert deltas == asyncio.run(collect())
    assert "".join(delta.text for delta in deltas) == result.text
    assert [delta.finish_reason for delta in deltas] == [None] * 23 + ["length"]


def test_many_threads_share_an_engine(engine):
    requests = [Request(prompt, LONG) for prompt in random_prompts(range(1, 30))]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda request: engine.stream(request).result(), requests))
    assert results == engine.generate(requests)


def test_leaving_a_stream_cancels_it():
    with Engine.load(tiny_bundle(), max_sequences=1) as engine:
        stream = engine.stream("a", Sampling(n=256, ignore_eos=True))
        for _ in stream:
            break
        assert stream.result().choices[-1].finish_reason == "cancelled"
        assert engine.generate(["a"], LONG)[0].usage.completion_tokens == 24


def test_one_bad_prompt_runs_nothing(engine):
    before = engine.stats()
    with pytest.raises(SharkrunError, match="401 tokens, but the context holds 400"):
        engine.generate(["fine", [1] * 401])
    assert engine.stats() == before


def test_closing_fails_open_and_later_requests():
    threads = threading.active_count()
    with Engine.load(tiny_bundle(), max_sequences=1) as engine:
        stream = engine.stream("a", Sampling(n=256, ignore_eos=True))
    for use in (stream.result, lambda: list(stream), lambda: engine.generate(["a"])):
        with pytest.raises(SharkrunError, match="closed"):
            use()
    assert threading.active_count() == threads


def test_damaged_weights_fail_the_request_instead_of_giving_nan(tmp_path):
    vmfb = copy_bundle(tiny_bundle(), tmp_path / "m.vmfb")
    with (tmp_path / "m.irpa").open("r+b") as weights:
        weights.seek(100_000)
        weights.write(b"\xff" * 100_000)
    with Engine.load(vmfb) as engine, pytest.raises(SharkrunError, match="not finite"):
        engine.generate(["a"], LONG)
