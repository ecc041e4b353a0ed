"""What the runtime asks of the driver, by the emulated card's counts."""

import sys

import pytest

from scripts.cuda_emulator import counts
from sharkrun.bundle.files import Bundle
from tests.cuda.emulated import emulate
from tests.support import TINY, exported

NUM_STEPS = 40
# The known-answer test would fail with no kernels, and its steps would be counted.
START = """
import sys
from sharkrun import Engine, Sampling
from sharkrun.runtime import known_answer
from sharkrun.runtime.program import weight_upload
known_answer.check_once = lambda *_: None
"""


def bundle():
    return exported(target="cuda:sm_90a", weights="q8")


def logged(log, script, *options):
    options = "--no-kernels", "--log", log, *options
    done = emulate(sys.executable, "-c", START + script, bundle(), options=options)
    assert done.returncode == 0, done.stderr
    return counts.events(log)


def decoding(num_rows, **options):
    return f"""
with Engine.load(sys.argv[1], pages=1024, **{options}) as engine:
    sampling = Sampling(max_tokens={NUM_STEPS}, ignore_eos=True, temperature=1, logprobs=2)
    engine.generate([[row] for row in range({num_rows})], sampling)
"""


@pytest.mark.parametrize(
    ("num_rows", "launches_a_layer", "other_launches"), [(1, 7, 7), (128, 14, 9)]
)
def test_a_steady_step_is_one_submission_and_one_wait(
    num_rows, launches_a_layer, other_launches, tmp_path
):
    events = logged(tmp_path / "log", decoding(num_rows))
    assert not any(each["is_pageable"] for each in events if each["event"] == "copy")
    steps = counts.steps(tmp_path / "log")
    assert len(steps) == NUM_STEPS
    # The first two set up their buffers, and the last is followed by closing.
    for step in steps[2:-1]:
        assert (step.submissions, step.host_waits) == (1, 1)
        assert (step.allocations, step.frees) == (0, 0)
        assert (step.uploads, step.downloads, step.device_copies) == (1, 1, 1)
        assert step.launches == launches_a_layer * TINY["num_hidden_layers"] + other_launches


@pytest.mark.parametrize("isolate", [False, True])
def test_the_next_step_is_queued_before_the_host_waits(isolate, tmp_path):
    if isolate:  # A worker does not see the patch above, so the test has to have passed before.
        load = "import sys, sharkrun; sharkrun.Engine.load(sys.argv[1], pages=4).close()"
        assert emulate(sys.executable, "-c", load, bundle()).returncode == 0
    events = logged(tmp_path / "log", decoding(3, isolate=isolate), "--hold")
    assert sum(each["event"] == "starved" for each in events) == 1  # The last step.


def test_without_overlap_the_card_waits_for_every_step(tmp_path):
    script = decoding(1, overlap=False).replace(f"max_tokens={NUM_STEPS}", "max_tokens=3")
    events = logged(tmp_path / "log", script, "--hold")
    assert sum(each["event"] == "starved" for each in events) == 3


def test_weights_load_through_two_staging_buffers(tmp_path):
    script = "weight_upload.STAGING_BYTES = 20_000\nEngine.load(sys.argv[1], pages=4).close()"
    events = logged(tmp_path / "log", script)
    made = [each for each in events if each["event"] == "allocate"]
    assert [each["bytes"] for each in made if each["kind"] != "device"] == [20_000] * 2
    tensors = dict(Bundle(bundle()).weights().items())
    copied = sum(each["bytes"] for each in events if each["event"] == "copy")
    assert copied == sum(each.length for name, each in tensors.items() if name != "bundle_id")
    assert copied > 5 * 20_000


def test_a_load_that_fails_on_two_cards_leaves_no_thread():
    script = """
import threading
from sharkrun import SharkrunError
try:
    Engine.load(sys.argv[1], pages=4, host_pages=2**31 - 1)
except SharkrunError as error:
    print(error, threading.active_count())
"""
    split = exported(target="cuda:sm_90a", weights="q8", tensor_parallel=2)
    options = "--no-kernels", "--cards=2"
    done = emulate(sys.executable, "-c", START + script, split, options=options)
    assert "host pages do not fit" in done.stdout and done.stdout.endswith(" 1\n"), done.stderr


def test_the_largest_steps_fit_beside_a_pool_that_takes_all_it_may(tmp_path):
    """Every token of these steps wants its logits, and two steps are in flight."""
    script = """
with Engine.load(sys.argv[1], memory_fraction=1, token_budget=16384) as engine:
    for _ in engine.score([1] * 150_000):
        pass
"""
    events = logged(tmp_path / "log", script, "--memory=256")
    first = next(index for index, each in enumerate(events) if each["event"] == "launch")
    full = [e for e in events if "SelectScan" in e.get("kernel", "") and e["grid"][0] > 15000]
    assert len(full) >= 3
    made = [each for each in events[first:] if each["event"] == "allocate"]
    logits = 4 * 16384 * TINY["vocab_size"]
    assert sum(each["bytes"] for each in made if each["kind"] != "pinned") < logits / 4
