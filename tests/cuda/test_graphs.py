"""Steps as CUDA graphs whose kernels overlap, on a model that takes NVIDIA's own kernels."""

import json
import sys
from dataclasses import replace

import pytest
import torch

from scripts.cuda_emulator import counts
from scripts.gpu_check import pieces, shapes
from sharkrun.export import ops
from sharkrun.export.compiler.compile import compile_module
from sharkrun.export.compiler.target_names import parse_target
from sharkrun.export.compiler.trace import trace
from sharkrun.runtime.devices.cuda_graphs import can_overlap
from tests.cuda.emulated import emulate
from tests.cuda.test_models import SOLO, generate, on_cards
from tests.families import bundle
from tests.support import exported, random_prompts, reference_logprobs, save_tiny, scratch

# The first crosses a span. The others share a step of `decode`, several tokens each.
LINES = [{"prompt": prompt} for prompt in random_prompts([126, 2, 2])]


def graphs(log):
    """Leaves out those that IREE makes for a single upload."""
    return [each for each in counts.events(log) if each["event"] == "graph" and each["nodes"] > 1]


def test_overlapping_kernels_match_transformers_under_any_load(tmp_path):
    folder = scratch()
    model = save_tiny(folder, head_dim=32).half()
    model.save_pretrained(folder, max_shard_size="100KB")
    vmfb = exported(str(folder), "h100")
    solo, _ = generate(on_cards("--log", tmp_path / "log"), vmfb, *SOLO, lines=LINES)
    for line, (choice, *_) in zip(LINES, solo, strict=True):
        tokens = choice["token_ids"]
        want = reference_logprobs(model.float(), line["prompt"], tokens)[range(len(tokens)), tokens]
        # The f16 cache alone makes an error of 0.025, on a CPU too.
        torch.testing.assert_close(torch.tensor(choice["logprobs"]), want, atol=0.05, rtol=0)
    for budget in (4, 50):
        assert generate(on_cards(), vmfb, f"--token-budget={budget}", lines=LINES)[0] == solo

    # A step is an upload, a chain of kernels, and two copies.
    # The known-answer test, which runs first, copies its logits too.
    copies = [each["nodes"] - each["programmatic_edges"] - 2 for each in graphs(tmp_path / "log")]
    assert copies[:3] == [3, 3, 3]
    assert set(copies[3:]) == {2}


@pytest.mark.slow
def test_experts_share_a_decode_step_of_16_tokens_and_change_no_bit():
    vmfb = bundle("qwen3_moe", "h100")
    assert json.loads(vmfb.with_suffix(".manifest.json").read_text())["decode_tokens"] == 16
    lines = [{"prompt": prompt} for prompt in random_prompts([2] * 8)]
    solo, _ = generate(on_cards(), vmfb, *SOLO, lines=lines)
    assert generate(on_cards(), vmfb, lines=lines)[0] == solo


def test_kernels_overlap_only_if_every_one_waits():
    waits = b".visible .entry a() { griddepcontrol.wait; }"
    assert can_overlap(waits * 2)
    assert not can_overlap(waits + b".visible .entry b() { }")
    assert not can_overlap(b"")


STEP = """
import sys
from scripts.gpu_check import loaded, shapes
from sharkrun.export.compiler.target_names import parse_target
from sharkrun.runtime.devices.device import Device
from sharkrun.runtime.selection import Selection
from sharkrun.scheduling import LlmTask, LlmTaskInput

vmfb = open(sys.argv[1], "rb").read()
model = loaded.Loaded(shapes.TINY, parse_target("cuda:sm_75"), Device("cuda://0"), vmfb).model
model.launch(LlmTask((LlmTaskInput(0, (1,), 0, [0], 1),)), [Selection()])()
"""


def test_a_step_too_wide_for_a_graph_goes_to_the_stream(tmp_path):
    """Bundles before version 5 were compiled with concurrent kernels."""
    target = parse_target("cuda:sm_75")
    model = shapes.TINY.model(target)
    decode = pieces.all_entry_points(shapes.TINY, model)["decode"]

    def forward(module, tensors):
        picked, logits, *cache = decode.forward(module, tensors)
        norms = [ops.Norm(n + 1.0, shapes.TINY.vocab) for n in range(33)]
        return picked, logits, *cache, *(norm(logits, logits, None, None) for norm in norms)

    source = trace(model, {"decode": replace(decode, forward=forward)}, target, "sharkrun")
    flags = ["--iree-stream-partitioning-favor=max-concurrency"]
    (tmp_path / "wide.vmfb").write_bytes(compile_module(source, target, flags))
    options = "--no-kernels", "--log", tmp_path / "log"
    done = emulate(sys.executable, "-c", STEP, tmp_path / "wide.vmfb", options=options)
    assert done.returncode == 0, done.stderr
    assert counts.steps(tmp_path / "log")[0].launches > 33
    assert not graphs(tmp_path / "log")
