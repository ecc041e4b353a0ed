"""Whole models on the emulated card, through the command line and the server."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import packages_distributions

import pytest

from scripts.cuda_emulator import counts
from scripts.gpu_check import prepare, shapes
from sharkrun.export.compiler.target_names import parse_target
from tests.cuda.emulated import SCRIPT, emulate
from tests.families import save_adapter
from tests.server.running import TEXT, Server
from tests.support import (
    ROOT,
    SMOL,
    command,
    exported,
    random_prompts,
    scratch,
    sharkrun,
    tiny_checkpoint,
)

LONG, *SHORT = random_prompts([70, 17, 9, 5, 3, 1])
# With three choices each, 21 sequences decode at once. The last two start as the first does.
LINES = [
    {"prompt": LONG},
    *({"prompt": prompt, "adapter": "tuned"} for prompt in SHORT[:2]),
    *({"prompt": prompt} for prompt in SHORT[2:]),
    {"prompt": LONG[:50]},
]
SAMPLING = {
    "max_tokens": 10,
    "ignore_eos": True,
    "temperature": 0.8,
    "seed": 1,
    "logprobs": 0,
    "n": 3,
}
FLAGS = ["--max-tokens=10", "--ignore-eos", "--temperature=0.8", "--seed=1", "--logprobs=0", "-n3"]
SOLO = ["--max-sequences=1", "--no-prefix-cache", "--no-overlap"]


def bundle(**options):
    return exported(target="cuda:sm_90a", weights="q8", **options)


@pytest.fixture(scope="module")
def lora():
    folder = scratch()
    save_adapter(tiny_checkpoint()[1], folder, 0, r=4)
    return f"--lora=tuned={folder}"


def generate(run, vmfb, *flags, lines=LINES):
    """Gives each line's choices, and the engine's counts."""
    text = "".join(json.dumps(line) + "\n" for line in lines)
    done = run("--vmfb", vmfb, "--prompts=-", "--json", "--stats", *FLAGS, *flags, input=text)
    assert done.returncode == 0, done.stderr
    choices = [json.loads(line)["choices"] for line in done.stdout.splitlines()]
    return choices, json.loads(done.stderr.splitlines()[-1])


def on_cards(*options):
    return lambda *arguments, **more: emulate(*command(*arguments), options=options, **more)


@pytest.fixture(scope="module")
def solo(lora):
    return generate(on_cards(), bundle(), lora, *SOLO)[0]


def first_logprobs(answers):
    """Later ones follow draws, which rounding can tip."""
    return [choice["logprobs"][0] for choices in answers for choice in choices]


def test_a_solo_run_agrees_with_the_cpu(lora, solo):
    precise = exported(target="cpu:portable", weights="q8")  # Others may round to 8 bits.
    on_cpu, _ = generate(sharkrun, precise, lora)
    assert first_logprobs(solo) == pytest.approx(first_logprobs(on_cpu), abs=0.02)
    assert [len(choices) for choices in solo] == [3] * len(LINES)


def test_more_than_16_rows_give_the_solo_bits(lora, solo, tmp_path):
    answers, _ = generate(on_cards("--log", tmp_path / "log"), bundle(), lora, "--token-budget=32")
    assert answers == solo
    events = counts.events(tmp_path / "log")
    assert max(e["grid"][0] for e in events if e.get("kernel", "").startswith("Select")) > 16


def test_chunks_swap_and_prefix_hits_give_the_solo_bits(lora, solo):
    flags = "--token-budget=21", "--pages=9", "--preempt=swap"
    answers, stats = generate(on_cards(), bundle(), lora, *flags)
    assert answers == solo
    assert min(stats[name] for name in ("swapped_pages", "host_hit_pages", "cached_tokens")) > 0


def test_a_draft_model_gives_the_solo_bits(solo, tmp_path, monkeypatch):
    # A draft as slow as the model is never worth its time, unless the prices say so.
    (tmp_path / "sitecustomize.py").write_text(
        "from sharkrun.scheduling import Prices\nPrices.worthwhile = lambda *_: 3"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    answers, stats = generate(on_cards(), bundle(), f"--speculate={bundle()}", lines=LINES[3:5])
    assert answers == solo[3:5]
    assert stats["accepted_tokens"] > 10


@pytest.mark.slow
def test_models_take_turns_on_the_card_with_an_adapter_loaded_later(lora, solo):
    def ask(name, line):
        body = {"model": name, "prompt": line["prompt"], **SAMPLING}
        return [each["logprobs"]["token_logprobs"] for each in server.json(TEXT, body)["choices"]]

    folder = lora.rpartition("=")[2]
    flags = "--vmfb", bundle(), "--served-model-name=a", "--served-model-name=b", "--memory-gb=0.8"
    with Server(bundle(), *flags, "--lora-dir", folder, prefix=[SCRIPT]) as server:
        answers = [ask("a", LINES[0])]
        adapter = {"lora_name": "tuned", "lora_path": folder}
        assert server.call("/v1/load_lora_adapter", adapter).status == 200
        answers += [ask("tuned", LINES[1]), ask("b", LINES[0]), ask("tuned", LINES[1])]
        assert server.log.count("to make room") == 2 and "MiB on cuda://0" in server.log
    assert answers == [[choice["logprobs"] for choice in choices] for choices in solo[:2]] * 2


def test_the_server_gives_the_solo_bits(lora, solo):
    def ask(line):
        body = {"model": line.get("adapter"), "prompt": line["prompt"], **SAMPLING}
        return [each["logprobs"]["token_logprobs"] for each in server.json(TEXT, body)["choices"]]

    flags = "--token-budget=32", "--pages=20", "--preempt=swap", f"--speculate={bundle()}"
    with (
        Server(bundle(), lora, *flags, prefix=[SCRIPT]) as server,
        ThreadPoolExecutor(len(LINES)) as clients,
    ):
        answers = list(clients.map(ask, LINES))
        assert ask(LINES[0]) == answers[0]
        assert server.metrics()["vllm:prefix_cache_hits_total"] > 0
    assert answers == [[choice["logprobs"] for choice in choices] for choices in solo]
    assert server.process.returncode == 0, server.log


def test_two_cards_give_the_bits_of_two_devices_on_one_card(lora, solo, tmp_path):
    split = bundle(tensor_parallel=2)
    lines = LINES[1:5]
    on_one, _ = generate(on_cards(), split, lora, "--device=0,0", *SOLO, lines=lines)
    run = on_cards("--cards=2", "--log", tmp_path / "log")
    flags = "--token-budget=21", "--pages=6", "--preempt=swap"
    on_two, stats = generate(run, split, lora, *flags, lines=lines)
    assert on_two == on_one and stats["swapped_pages"]
    # These widths do not split into whole blocks, so the weights are quantised differently.
    assert first_logprobs(on_two) == pytest.approx(first_logprobs(solo[1:5]), abs=0.1)
    launches = [each for each in counts.events(tmp_path / "log") if each["event"] == "launch"]
    assert {each["card"] for each in launches if each["kernel"].startswith("qkv")} == {0, 1}


@pytest.mark.parametrize("families", [[], pytest.param(["lfm2"], marks=pytest.mark.slow)], ids=str)
def test_the_gpu_check_passes(families, tmp_path, monkeypatch):
    python = "{}.{}".format(*sys.version_info)
    prepare.prepare(tmp_path / "kit", parse_target("cuda:sm_90"), python, [shapes.TINY], families)
    monkeypatch.setenv("PYTHON", sys.executable)
    run = tmp_path / "kit/run", "--json", tmp_path / "out.json"
    done = emulate(*run, options=["--versioned-only"], cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads((tmp_path / "out.json").read_text())
    assert results["passed"] > 15 and not results["failed"]
    assert len(results["shapes"]["tiny"]["timings"]) == 2 * 10


@pytest.mark.slow
def test_a_real_model_gives_the_cpus_first_eight_tokens():
    flags = "--prompt=Why is the sky blue?", "--max-tokens=8", "--temperature=0", "--json"
    tokens = []
    for run, target in ((sharkrun, "cpu:portable"), (on_cards(), "cuda:sm_90")):
        done = run("--vmfb", exported(SMOL, target=target, weights="q8"), *flags)
        assert done.returncode == 0, done.stderr
        tokens.append(json.loads(done.stdout)["choices"][0]["token_ids"])
    assert tokens[0] == tokens[1] and len(tokens[0]) == 8


def test_the_kit_has_a_wheel_for_all_that_the_check_imports():
    """The check's own test cannot tell, since it runs where everything is installed."""
    script = (
        "import sys, torch, numpy, jinja2, sympy; before = set(sys.modules)\n"
        "import scripts.gpu_check.check, tests.export.kernels.cases as c; c.cases('gpu')\n"
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before})"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True
    )
    owners = packages_distributions()
    optional = {"sentencepiece"}  # gguf imports it if it is there.
    for name in (
        set(done.stdout.split())
        - optional
        - {"sharkrun", "scripts", "tests", "torch", "numpy", "jinja2", "sympy"}
    ):
        assert name not in owners or set(owners[name]) & set(prepare.WHEELS), name
