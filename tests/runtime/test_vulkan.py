"""Whole models on a Vulkan device, which in CI is Mesa's software one."""

import dataclasses
import json
import os
import subprocess
import sys

import pytest

from scripts.gpu_check import prepare, shapes
from sharkrun import Engine, Sampling, SharkrunError
from sharkrun.bundle.files import Bundle, sibling
from sharkrun.export.compiler.target_names import parse_target
from sharkrun.export.compiler.targets import Target
from sharkrun.export.options import ExportOptions
from sharkrun.export.pipeline import export
from sharkrun.runtime.devices import gpu_memory, gpus
from tests.support import (
    SMOL,
    copy_bundle,
    edit_manifest,
    exported,
    random_prompts,
    scratch,
    sharkrun,
    vulkan_device,
)


@pytest.fixture(
    scope="module", params=["generic", pytest.param("subgroup", marks=pytest.mark.slow)]
)
def vmfb(request):
    """Rebuilt from the CPU's bundle, with buffers so small that most matrices are in shards."""
    vulkan_device()
    path = scratch() / "model.vmfb"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Target, "max_buffer_bytes", property(lambda own: 0 if own.isa else 14_000))
        source = str(exported(target="cpu", weights="q8"))
        export(ExportOptions(source, target=f"vulkan:{request.param}"), path)
    assert "head.weight2" in dict(Bundle(path).weights().items())
    return path


@pytest.fixture
def gpu():
    vulkan_device()
    return gpus.choose("vulkan:generic", None)


def test_the_cli_agrees_with_the_cpu_and_with_itself_under_load(vmfb):
    long, *short = random_prompts([140, 15, 16, 17, 1])
    lines = "".join(json.dumps({"prompt": each}) + "\n" for each in (long, *short, long[:100]))
    sampling = (
        "--max-tokens=20",
        "--ignore-eos",
        "--temperature=0.8",
        "--seed=1",
        "--logprobs=0",
        "-n2",
    )

    def run(bundle, *flags):
        done = sharkrun(
            "--vmfb", bundle, "--prompts=-", "--json", "--stats", *sampling, *flags, input=lines
        )
        assert done.returncode == 0, done.stderr
        choices = [c for line in done.stdout.splitlines() for c in json.loads(line)["choices"]]
        return choices, json.loads(done.stderr.splitlines()[-1])

    alone, _ = run(vmfb, "--max-sequences=1", "--no-prefix-cache", "--no-overlap", "--device=0")
    loaded, stats = run(vmfb, "--token-budget=21", "--pages=13", "--preempt=swap")
    assert loaded == alone and len(alone) == 12
    assert min(stats[name] for name in ("swapped_pages", "host_hit_pages", "cached_tokens")) > 0
    precise = exported(target="cpu:portable", weights="q8")  # Others may round to 8 bits.
    for got, want in zip(alone, run(precise)[0], strict=True):
        assert got["token_ids"] == want["token_ids"]
        assert got["logprobs"] == pytest.approx(want["logprobs"], abs=5e-3)


def test_pages_come_back_from_the_disk(vmfb, tmp_path):
    results = []
    for _ in range(2):
        with Engine.load(vmfb, pages=16, disk_cache=tmp_path) as engine:
            results += engine.generate(random_prompts([70]), Sampling(max_tokens=3, logprobs=0))
    assert results[0].choices == results[1].choices
    assert results[1].usage.cached_tokens == 64


def test_device_memory_does_not_grow_from_step_to_step(vmfb):
    with Engine.load(vmfb, pages=32) as engine:
        allocator = engine.local_model().device.hal.allocator
        held = []
        for length in (40, 41, 42, 43):
            engine.generate(random_prompts([length]), Sampling(max_tokens=30, ignore_eos=True))
            held.append(allocator.statistics["device_bytes_peak"])
    assert 0 < held[1] == held[-1]


def test_the_cards_optional_features_are_read(gpu):
    if gpu.is_software:
        assert gpu.architecture == "subgroup"
    assert gpu.runs("generic")


def test_the_cards_memory_is_known(gpu):
    memory = gpu_memory.budget(gpu)
    assert 1 << 20 < memory.free < 1 << 40 and 1 << 27 <= memory.max_buffer <= 1 << 31


def test_a_wrong_answer_is_refused_and_a_right_one_is_remembered(vmfb, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARKRUN_CACHE", str(tmp_path))
    copy = copy_bundle(vmfb, tmp_path / "m.vmfb")
    Engine.load(copy, pages=4).close()
    assert len(list((tmp_path / "tested").iterdir())) == 1
    known = Bundle(copy).manifest.known_answer
    for step in range(len(known.logits)):
        logits = [row[::-1] if index == step else row for index, row in enumerate(known.logits)]
        edit_manifest(copy, known_answer=dataclasses.replace(known, logits=logits))
        with pytest.raises(SharkrunError, match="gives wrong answers on this device"):
            Engine.load(copy, pages=4)
    assert len(list((tmp_path / "tested").iterdir())) == 1


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"device": "7"}, r"no device '7': use one of vulkan://0 \("),
        ({}, {"device": "cpu"}, "cannot run on 'cpu': use --device vulkan, or rebuild"),
        ({}, {"pages": 10**8}, "pages do not fit"),
        ({"target": "hip:gfx906"}, {}, r"is for hip:gfx906, but .* or rebuild it with"),
        ({"target": "tpu:v9"}, {}, "upgrade sharkrun"),
    ],
)
def test_a_device_that_cannot_serve_says_what_to_do(vmfb, tmp_path, changes, options, message):
    edit_manifest(copy_bundle(vmfb, tmp_path / "m.vmfb"), **changes)
    with pytest.raises(SharkrunError, match=message):
        Engine.load(tmp_path / "m.vmfb", **options)


def test_software_vulkan_refuses_a_model_that_would_pass_its_loop_limit(vmfb, gpu, tmp_path):
    if "llvmpipe" not in gpu.name:
        pytest.skip("this machine has a real Vulkan device")
    edit_manifest(copy_bundle(vmfb, tmp_path / "m.vmfb"), vocab_size=128_256)
    with pytest.raises(SharkrunError, match="software Vulkan gives wrong results"):
        Engine.load(tmp_path / "m.vmfb")


@pytest.mark.slow
def test_sharded_weights_rebuild_for_the_cpu_bit_for_bit(vmfb, tmp_path, monkeypatch):
    monkeypatch.setattr(Target, "max_buffer_bytes", property(lambda own: 0 if own.isa else 14_000))
    export(ExportOptions(str(vmfb), target="cpu"), tmp_path / "m.vmfb")
    old, new = (
        sibling(path, ".irpa").read_bytes().replace(Bundle(path).manifest.bundle_id.encode(), b"")
        for path in (exported(target="cpu", weights="q8"), tmp_path / "m.vmfb")
    )
    assert new == old


@pytest.mark.slow  # The default run has it on the emulated card.
def test_the_gpu_check_passes(gpu, tmp_path):
    python = "{}.{}".format(*sys.version_info)
    prepare.prepare(tmp_path / "kit", parse_target("vulkan"), python, [shapes.TINY], [])
    command = [tmp_path / "kit/run", "--json", tmp_path / "out.json"]
    subprocess.run(command, env=os.environ | {"PYTHON": sys.executable}, cwd=tmp_path, check=True)
    results = json.loads((tmp_path / "out.json").read_text())
    assert results["passed"] > 30 and not results["failed"]
    assert len(results["shapes"]["tiny"]["timings"]) == 2 * 10


@pytest.mark.slow
@pytest.mark.parametrize("target", ["vulkan", "vulkan:emulated-mma"])
def test_a_real_model_gives_the_cpus_tokens(target, gpu):
    tokens = []
    for each in ("cpu:portable", target):
        with Engine.load(exported(SMOL, target=each), pages=16) as engine:
            (result,) = engine.generate(["Why is the sky blue?"], Sampling(max_tokens=8))
        tokens.append(result.choices[0].token_ids)
    assert tokens[0] == tokens[1] and len(tokens[0]) == 8
