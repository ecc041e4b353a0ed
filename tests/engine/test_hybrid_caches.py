"""Models with window layers or recurrent layers give the same bits, whatever the cache does."""

import json
from dataclasses import replace

import pytest

from sharkrun import Engine, Request, Sampling, SharkrunError
from sharkrun.bundle.files import Bundle
from sharkrun.runtime.devices.gpu_memory import MemoryBudget
from sharkrun.runtime.kv_cache import sizing
from sharkrun.runtime.options import EngineOptions
from sharkrun.scheduling import StepCosts
from tests import families
from tests.engine.test_restarts import load
from tests.server.running import Server
from tests.support import random_prompts, sharkrun, tiny_bundle, vulkan_device, workers

WINDOW = "gemma3_text"
STATE = "lfm2"
SAMPLING = Sampling(max_tokens=24, ignore_eos=True, logprobs=1, temperature=1, seed=1)
# Few tokens are likely, so that the text repeats itself and lookup drafts are right and wrong.
REPEATING = replace(SAMPLING, temperature=0.5, logit_bias={5: 9, 6: 9}, max_tokens=40)
START, *ENDS = random_prompts([70, 9, 30, 47])
REQUESTS = [
    *(Request(START + end, SAMPLING) for end in ENDS),
    Request(START, replace(SAMPLING, n=3)),
    Request(START[:33], replace(SAMPLING, frequency_penalty=0.5, repetition_penalty=1.3)),
    Request(ENDS[0], REPEATING),
    Request(ENDS[1], replace(REPEATING, n=2)),
]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((family, target), id=f"{family}-{target}", marks=marks)
        for family in (WINDOW, STATE)
        for target, marks in (("cpu", ()), ("vulkan:generic", pytest.mark.slow))
    ],
)
def vmfb(request):
    family, target = request.param
    if target != "cpu":
        vulkan_device()
    return families.bundle(family, target)


@pytest.fixture(scope="module")
def alone(vmfb):
    """Each request by itself, with nothing cached."""
    with Engine.load(vmfb, prefix_cache=False, pages=64, max_sequences=1) as engine:
        assert engine.manifest.window or engine.manifest.has_state
        return [answers(engine, [request])[0] for request in REQUESTS]


@pytest.fixture
def cheap_drafts(monkeypatch):
    """Or the length of drafts would depend on this machine's timings."""
    monkeypatch.setattr(StepCosts, "worthwhile", lambda *_: 5)


def answers(engine, requests=REQUESTS):
    return [result.choices for result in engine.generate(requests)]


@pytest.mark.parametrize("preempt", ["recompute", "swap"])
@pytest.mark.parametrize("overlap", [False, True])
def test_preemption_changes_no_bit(vmfb, alone, preempt, overlap):
    with Engine.load(vmfb, pages=14, token_budget=23, preempt=preempt, overlap=overlap) as engine:
        assert answers(engine) == alone
        stats = engine.stats()
    assert stats["preemptions"] and stats["cached_tokens"]
    assert bool(stats["swapped_pages"]) == (preempt == "swap")


def test_the_smallest_side_pool_changes_no_bit(vmfb, alone):
    with Engine.load(vmfb, pages=64, token_budget=13, window_pages=4, state_slots=2) as engine:
        assert answers(engine) == alone


def test_a_repeat_and_a_next_turn_resume_from_the_device(vmfb, alone):
    next_turn = Request(REQUESTS[0].prompt + alone[0][0].token_ids + ENDS[1], SAMPLING)
    with Engine.load(vmfb, pages=64) as engine:
        cold = answers(engine, [replace(next_turn, cache_salt="other")])
        answers(engine, REQUESTS[:1])
        again, continued = engine.generate([REQUESTS[0], next_turn])
    assert (again.choices, [continued.choices]) == (alone[0], cold)
    assert (again.usage.cached_tokens, continued.usage.cached_tokens) == (64, 96)


def test_a_hit_on_the_host_changes_no_bit(vmfb, alone):
    with Engine.load(vmfb, pages=10, state_slots=4, host_pages=100) as engine:
        answers(engine, REQUESTS[:1])
        engine.generate(random_prompts([130, 131, 132]), SAMPLING)  # These evict all of it.
        before = engine.stats()["host_hit_pages"]
        (again,) = engine.generate(REQUESTS[:1])
        # Four full pages, and a snapshot or the one page that the window reaches.
        assert engine.stats()["host_hit_pages"] - before == 4 + 1
    assert again.choices == alone[0] and again.usage.cached_tokens == 64


def test_a_hit_on_the_disk_changes_no_bit(vmfb, alone, tmp_path):
    with Engine.load(vmfb, pages=64, disk_cache=tmp_path) as engine:
        answers(engine)
    with Engine.load(vmfb, pages=64, disk_cache=tmp_path) as engine:
        (first,) = engine.generate(REQUESTS[2:3])
        assert first.usage.cached_tokens == 16 * engine.stats()["disk_hit_pages"] == 112
        assert first.choices == alone[2] and answers(engine) == alone


@pytest.mark.parametrize("source", ["ngram", "model"])
def test_speculation_changes_no_bit(vmfb, alone, cheap_drafts, source):
    speculate = tiny_bundle() if source == "model" else source
    with Engine.load(vmfb, pages=40, token_budget=40, speculate=speculate) as engine:
        assert answers(engine) == alone
        assert answers(engine, REQUESTS[5:6]) == alone[5:6]  # A GPU splits a few tokens into rows.
        stats = engine.stats()
    assert stats["drafted_tokens"] > stats["accepted_tokens"] > 10


def test_a_window_model_drafts_for_itself_without_a_miss(cheap_drafts):
    vmfb = families.bundle(WINDOW)
    with Engine.load(vmfb, speculate=vmfb) as engine:
        answers(engine, REQUESTS[:3])
        stats = engine.stats()
    assert stats["drafted_tokens"] == stats["accepted_tokens"] > 30


def test_a_recurrent_draft_model_is_refused():
    with pytest.raises(SharkrunError, match="recurrent layers, which a draft model may not have"):
        Engine.load(tiny_bundle(), speculate=families.bundle(STATE))


def test_a_restarted_worker_changes_no_bit(vmfb, alone):
    actions = {20: lambda: workers()[-1].kill()}
    with load(vmfb, actions, isolate=True, pages=40, token_budget=37) as engine:
        assert answers(engine) == alone
        assert engine.status().num_restarts == 1


@pytest.mark.parametrize("family", [WINDOW, STATE])
@pytest.mark.parametrize("mebibytes", [1, 30, 4000])
def test_the_two_pools_share_the_memory_and_fill_it(family, mebibytes):
    manifest = Bundle(families.bundle(family)).manifest
    memory = MemoryBudget(sizing.weight_bytes(manifest, [0]) + (mebibytes << 21))
    options = EngineOptions(memory_fraction=0.5)
    num_pages = sizing.count_pages(manifest, options, memory)
    num_side = sizing.count_side(manifest, options, num_pages, memory)
    page_bytes, side_bytes = sizing.page_bytes(manifest), sizing.side_bytes(manifest)
    unused = (mebibytes << 20) - num_pages * page_bytes - num_side * side_bytes
    assert 0 <= unused < page_bytes + 3 * side_bytes
    if family == WINDOW:  # The window reaches one page back, and a step's 256 tokens lie in 17.
        assert num_side == min(num_pages, 2 * 18 + num_pages // 4)
    else:
        assert min(num_pages, 256) < num_side <= (mebibytes << 19) // side_bytes


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        (WINDOW, {"window_pages": 18}, "too few for a window of 13 .* --window-pages at least 19"),
        (WINDOW, {"window_pages": 2**31 - 1}, "--window-pages 2147483647 does not fit"),
        (STATE, {"state_slots": 2**31 - 1}, "--state-slots 2147483647 does not fit"),
        (STATE, {"state_slots": 0}, "state_slots must be"),
    ],
)
def test_a_side_pool_that_cannot_work_is_refused(family, options, message):
    with pytest.raises(SharkrunError, match=message):
        Engine.load(families.bundle(family), **options)


@pytest.mark.parametrize(("family", "pool"), [(WINDOW, "window"), (STATE, "state")])
def test_inspect_and_the_metrics_show_the_side_pool(family, pool):
    vmfb = families.bundle(family)
    assert f"\n{pool}  " in sharkrun("inspect", vmfb).stdout
    with Server(vmfb, "--window-pages=20", "--state-slots=20") as server:
        server.json("/v1/completions", {"prompt": START, "max_tokens": 2, "ignore_eos": True})
        metrics = server.metrics()
    counts = [metrics[f"sharkrun:pages {state} {pool}"] for state in ("held", "cached", "blank")]
    assert counts == ([0, 4, 16] if pool == "window" else [0, 1, 19])


@pytest.mark.slow
@pytest.mark.parametrize("family", [WINDOW, STATE])
def test_a_step_can_be_profiled(family):
    done = sharkrun("bench", "--vmfb", families.bundle(family), "--profile", "--rounds=1", "--json")
    assert all("attention" in job["kernels"] for job in json.loads(done.stdout)["jobs"])
