"""GGUF files against llama.cpp itself. They need the build that the benchmarks make:

python -m scripts.benchmarks families --prepare
"""

import json
import random
import shutil
import sys
from pathlib import Path

import gguf
import platformdirs
import pytest
import tokenizers
import torch
from safetensors.torch import load_file, save_file

from scripts.benchmarks.models import CACHE, checkpoint
from scripts.benchmarks.peers import llama
from scripts.benchmarks.peers.build import LLAMA, call
from sharkrun.export.checkpoint import open_checkpoint
from sharkrun.export.checkpoint.gguf import views
from sharkrun.export.checkpoint.gguf.container import read_header
from sharkrun.export.checkpoint.gguf.text import Text
from sharkrun.export.checkpoint.vocabulary import USER_DEFINED, WORDS
from tests.export.checkpoint.gguf_families import CASES, SIZES, fused, saved, tensors_of, write_case
from tests.export.checkpoint.gguf_files import AWKWARD, write_gguf
from tests.export.checkpoint.test_gguf import sentencepiece_keys, tokenizer
from tests.export.comparisons import assert_matches, uncompiled
from tests.support import ROOT, SMOL, exported, sharkrun

# In the user's own cache folder, and not in the empty one that tests get.
PACKAGE = platformdirs.user_cache_path("sharkrun") / LLAMA.relative_to(CACHE.parent)
SOURCE = PACKAGE / "vendor/llama.cpp"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not SOURCE.exists(), reason="needs the benchmarks' build of llama.cpp"),
]


@pytest.fixture(autouse=True)
def built_library(monkeypatch):
    monkeypatch.setattr(llama, "LLAMA", PACKAGE)
    monkeypatch.setattr(llama, "LLAMA_BUILD", SOURCE / "build")


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """The folder with each case's files, as the converter writes them."""
    root = tmp_path_factory.mktemp("converted")
    commands = []
    for case in CASES:
        folder = as_published(case, root / case)
        no_drafter = ["--no-mtp"] if case.startswith("qwen") else []
        experts = ["--fuse-gate-up-exps"] if case.startswith(("qwen", "gemma")) else []
        for variant, flags in (("plain", []), ("fused", ["--fuse-qkv", *experts])):
            output = f"--outfile={root}/{case}-{variant}.gguf"
            commands.append([str(folder), "--outtype=f32", output, *flags, *no_drafter])
    script = Path(__file__).with_name("llama_cpp_converter.py")
    call(sys.executable, script, SOURCE, json.dumps(commands))
    return root


def as_published(case, folder):
    """Copies a model, and gives its layer types the older names that the converter expects."""
    shutil.copytree(saved(case)[0], folder)
    config = json.loads((folder / "config.json").read_text())
    if layer_types := CASES[case].settings.get("layer_types"):
        (folder / "config.json").write_text(json.dumps(config | {"layer_types": layer_types}))
    if case.startswith("gemma"):  # The converter counts its tokens.
        vocabulary = {"model": {"vocab": [0] * SIZES["vocab_size"]}, "added_tokens": []}
        (folder / "tokenizer.json").write_text(json.dumps(vocabulary))
    return folder


@pytest.mark.parametrize("variant", ["plain", "fused"])
@pytest.mark.parametrize("case", CASES)
def test_a_converted_model_gives_the_logits_of_transformers(converted, case, variant):
    assert_matches(uncompiled(converted / f"{case}-{variant}.gguf"), saved(case)[1])


# llama.cpp cannot open the deepseek2 case: only at certain depths may it have no q_lora_rank.
@pytest.mark.parametrize("case", [case for case in CASES if case != "deepseek2"])
def test_a_quantised_model_keeps_its_blocks(converted, case, tmp_path):
    path = tmp_path / "model.gguf"
    call(SOURCE / "build/bin/llama-quantize", converted / f"{case}-plain.gguf", path, "Q4_K_M")
    kept = uncompiled(path)
    assert case == "gpt2" or not [note for note in kept.notes if "rounded again" in note]
    got = torch.tensor(kept.known_answer.logits)
    want = torch.tensor(uncompiled(path, weights="f32").known_answer.logits)
    tolerance = 0.05 if case == "gpt2" else 1e-5  # GPT-2's matrices are rounded again.
    assert (got - want).norm() < tolerance * want.norm()


@pytest.mark.parametrize("case", CASES)
def test_the_stand_in_writes_what_the_converter_does(converted, case, tmp_path):
    real = converted / f"{case}-plain.gguf"
    _, stored = read_header(real)
    ours = tensors_of(case)
    if case == "qwen35":  # The converter always fuses its DeltaNet's inputs.
        ours = fused(ours, ["attn_qkv_gate", "ssm_beta_alpha"])
    assert stored.keys() == ours.keys()
    for name, values in ours.items():
        torch.testing.assert_close(views.whole(stored[name]).read(), torch.tensor(values), msg=name)
    paths = (real, write_case(tmp_path / "ours.gguf", case))
    configs = [open_checkpoint(str(path), None, id).config for path in paths]
    assert configs[0] == configs[1]


@pytest.mark.parametrize("case", ["qwen35", "qwen35moe", "qwen3next", "gpt-oss"])
def test_llama_cpp_gives_the_same_logits(converted, case):
    path = converted / f"{case}-plain.gguf"
    if case == "gpt-oss":  # llama.cpp truncates YaRN's ramp, whatever the file says.
        key = b"yarn_truncate" + gguf.GGUFValueType.BOOL.to_bytes(4, "little")
        data = path.read_bytes().replace(key + b"\0", key + b"\1")
        path = converted / "truncated.gguf"
        path.write_bytes(data)
    known = uncompiled(path).known_answer
    theirs = llama.Llama(path, threads=1, flash=False).logits(known.tokens)
    want = torch.tensor(theirs)[-len(known.logits) :, known.columns]
    print(f"\nlargest difference in logits {(torch.tensor(known.logits) - want).abs().max():.1e}")
    # llama.cpp's cache is f16.
    torch.testing.assert_close(torch.tensor(known.logits), want, atol=0.02, rtol=0)


@pytest.mark.parametrize("name", ["gemma-4", "qwen35", "phi-3", "gpt-2", "llama-spm", "refact"])
def test_published_vocabularies_give_the_tokens_that_llama_cpp_expects(name):
    path = SOURCE / f"models/ggml-vocab-{name}.gguf"
    inner = tokenizers.Tokenizer.from_str(Text(read_header(path)[0]).definition)
    separator = "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    lines = Path(f"{path}.out").read_text().splitlines()
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        ids = inner.encode(text, add_special_tokens=False).ids
        assert ids == [*map(int, line.split())], text
        assert inner.decode(ids) == text


def assert_tokenises_as_llama_cpp(path, source=AWKWARD):
    rng = random.Random(0)
    starts = rng.choices(range(len(source)), k=3000)
    text = "".join(source[at : at + rng.randrange(12)] for at in starts) + "abc" + source
    assert tokenizer(path).encode(text).ids == llama.tokenize(path, text)


@pytest.mark.parametrize("name", [*WORDS, "sentencepiece"])
def test_tokens_are_those_of_llama_cpp(tmp_path, name):
    keys = {"tokenizer.ggml.pre": name} if name in WORDS else sentencepiece_keys()
    # On this character, llama.cpp departs from the model's own tokenizer.
    source = AWKWARD.replace("\u3000", "") if name == "deepseek-llm" else AWKWARD
    assert_tokenises_as_llama_cpp(write_gguf(tmp_path / "model.gguf", keys=keys), source)


def test_gemmas_runs_of_spaces_are_tokenised_as_in_llama_cpp(tmp_path):
    keys = sentencepiece_keys() | {"tokenizer.ggml.add_space_prefix": False}
    runs = [char * length for char in " \n" for length in range(2, 32)]
    keys["tokenizer.ggml.tokens"] += runs
    keys["tokenizer.ggml.scores"] += [-1000.0] * len(runs)
    keys["tokenizer.ggml.token_type"] += [USER_DEFINED] * len(runs)
    path = write_gguf(tmp_path / "model.gguf", keys=keys)
    assert_tokenises_as_llama_cpp(path)
    assert tokenizer(path).decode(tokenizer(path).encode(AWKWARD).ids) == AWKWARD


@pytest.mark.parametrize(
    ("model", "tolerances"),
    [
        (SMOL, {"Q8_0": 0.005, "Q4_K_M": 0.1, "Q4_0": 0.4}),
        ("openai-community/gpt2", {"Q8_0": 0.02}),
    ],
)
def test_a_real_model_from_llama_cpps_quantiser(tmp_path, model, tolerances):
    def perplexity(vmfb):
        done = sharkrun("perplexity", ROOT / "docs/cli.md", "--vmfb", vmfb, "--json", check=True)
        return json.loads(done.stdout)["perplexity"]

    path = tmp_path / "model.gguf"
    converter = SOURCE / "convert_hf_to_gguf.py"
    folder = shutil.copytree(checkpoint(model), tmp_path / "model")
    # The converter cannot take the masks that GPT-2 was published with.
    weights = load_file(folder / "model.safetensors")
    unmasked = {name: each for name, each in weights.items() if not name.endswith(".attn.bias")}
    save_file(unmasked, folder / "model.safetensors")
    call(sys.executable, converter, folder, "--outtype=f32", f"--outfile={path}")
    original = perplexity(exported(model))
    for kind, tolerance in tolerances.items():
        quantised = path.with_name(f"{kind}.gguf")
        call(SOURCE / "build/bin/llama-quantize", path, quantised, kind)
        assert_tokenises_as_llama_cpp(quantised)
        assert perplexity(exported(str(quantised))) == pytest.approx(original, rel=tolerance)
