"""Models exported from transformers' code, against that code. `scripts.census` tries every type."""

import functools
import json
import shutil
import sys
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from scripts.census import compare
from scripts.census.models import small_config, small_model
from sharkrun import Engine, Request, Sampling
from sharkrun.errors import SharkrunError
from sharkrun.export.compiler.target_names import parse_target
from sharkrun.export.models import ROUTE_KEY, traced
from sharkrun.export.nn.linear import Projection
from sharkrun.export.options import ExportOptions, read_recipe
from sharkrun.export.rebuild import from_bundle
from sharkrun.export.source import from_checkpoint
from sharkrun.export.transformers_route.plan import Program
from tests.cuda.emulated import emulate
from tests.export.checkpoint.quantised_files import CompressedTensors
from tests.export.comparisons import assert_matches, uncompiled
from tests.export.test_calibration import divergence, written
from tests.families import save_adapter
from tests.support import (
    SMOL,
    edit_json,
    exported,
    random_prompts,
    reference_logprobs,
    scratch,
    sharkrun,
    tiny_checkpoint,
    vulkan_device,
)

SLOW = pytest.mark.slow
TRACED = "traced from transformers' code"
# Each has a mechanism that the others lack.
SAMPLE = {
    "gpt_neox": "a parallel residual, a partial rotation, and a renamed head",
    "opt": "learned positions with an offset",
    "gpt2": "transposed matrices",
    "falcon": "products that are written as x @ weight.T",
    "cohere2": "windows, rotation by pairs, and scaled logits",
    "gemma4": "a wrapper, a second embedding, and shared keys and values",
    "gpt_oss": "sinks, and interleaved experts with biases",
    "deepseek_v2": "complex rotation, and values that are narrower than keys",
    "glm4_moe": "grouped routing, and a shared expert",
    "phimoe": "renamed experts, and a router of its own",
    "aria_text": "stacked experts under other names",
    "sarvam_moe": "a stored matrix that is split",
    "hrm_text": "layers that run several times",
    "apertus": "an activation with parameters",
    "mistral3": "a wrapper that is no causal type",
}


@functools.cache
def saved(model_type):
    model = small_model(model_type)
    folder = scratch()
    model.save_pretrained(folder)
    return model, folder


def copy_of(model_type, tmp_path):
    return shutil.copytree(saved(model_type)[1], tmp_path / "model")


def reloaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


@pytest.mark.parametrize("model_type", SAMPLE)
def test_the_ops_definitions_give_transformers_logits(model_type):
    assert compare.eager_error(*saved(model_type)) < compare.TOLERANCE


@pytest.mark.parametrize(
    ("model_type", "target"),
    [
        ("glm4_moe", "cpu"),
        ("cohere2", "vulkan"),
        *(
            pytest.param(name, "vulkan", marks=SLOW)
            for name in ("gpt_neox", "gpt_oss", "gemma4", "deepseek_v2")
        ),
    ],
)
def test_compiled_models_match_in_any_chunking(model_type, target):
    if target == "vulkan":
        vulkan_device()
    assert compare.compiled_error(*saved(model_type), target) < compare.TOLERANCE


@pytest.mark.parametrize(
    "model_types",
    [["olmoe"], pytest.param(["gpt_neox", "gpt_oss", "gemma4", "deepseek_v2"], marks=SLOW)],
    ids="-".join,
)
def test_the_census_on_the_emulated_card(model_types):
    done = emulate(sys.executable, "-m", "scripts.census", "--target=cuda:sm_90", *model_types)
    outcomes = [json.loads(line)["outcome"] for line in done.stdout.splitlines()]
    assert outcomes == ["matches"] * len(model_types), done.stdout + done.stderr


def test_an_unknown_type_exports_by_command_and_takes_adapters(tmp_path):
    model, folder = saved("smollm3")
    vmfb = tmp_path / "m.vmfb"
    done = sharkrun("export", folder, "--target=cpu", "--kv=f32", "-o", vmfb)
    assert done.returncode == 0 and TRACED in done.stderr, done.stderr

    modules = ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj", "lm_head"]
    tuned = save_adapter(model, tmp_path / "a", r=5, target_modules=modules)
    sampling = Sampling(max_tokens=8, ignore_eos=True, logprobs=0)
    prompts = random_prompts([30, 20])
    requests = [Request(prompts[0], sampling), Request(prompts[1], sampling, adapter="a")]
    with Engine.load(vmfb, lora={"a": tmp_path / "a"}) as engine:
        results = engine.generate(requests)
    for reference, prompt, result in zip([model, tuned], prompts, results, strict=True):
        (choice,) = result.choices
        want = reference_logprobs(reference, prompt, choice.token_ids)[range(8), choice.token_ids]
        assert choice.logprobs == pytest.approx(want.tolist(), abs=compare.TOLERANCE)

    save_adapter(model, tmp_path / "b", target_modules=["q_proj"], modules_to_save=["norm"])
    with pytest.raises(SharkrunError, match="norm"):
        Engine.load(vmfb, lora={"b": tmp_path / "b"})


def test_a_llama_layer_has_one_op_more_than_its_native_file():
    plan = traced(small_config("llama").to_dict()).plan
    programs = [step.work.op for step in plan.steps if isinstance(step.work, Program)]
    assert len(programs) == 4 and len(set(programs)) == 1  # The rotation, in each of four layers.
    assert len(plan.operations) == 4 * 5 + 2  # Attention is two ops.


@pytest.mark.parametrize("model_type", ["falcon", "gpt_neox", "olmoe", "youtu"])
def test_a_model_traces_at_its_published_widths(model_type):
    """A small matrix fits in a per-token program, which would hide one that is not recognised."""
    config = transformers.AutoConfig.for_model(model_type, num_hidden_layers=2)
    plan = traced(config.to_dict()).plan
    assert all(len(shape) == 1 for shape in plan.parameters().values())


def test_a_quantised_checkpoint_keeps_its_codes(tmp_path):
    """Its query, key and value are stored as one matrix, and its experts one by one."""
    folder = copy_of("sarvam_moe", tmp_path)
    maker = CompressedTensors("FP8_DYNAMIC", torch.float32)
    codes = {}
    floats = load_file(folder / "model.safetensors")
    for name, tensor in floats.items():
        parts = {"weight": tensor}
        if tensor.ndim == 2 and ".layers." in name and ".gate." not in name:
            parts, floats[name] = maker(tensor)
        codes |= {name.replace("weight", part): each for part, each in parts.items()}
    save_file(floats, folder / "model.safetensors", {"format": "pt"})
    model = reloaded(folder)
    save_file(codes, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=maker.config)
    manifest = uncompiled(folder)
    assert manifest.layer_formats["model.layers.1.self_attn.k_proj"].startswith("fp8")
    assert_matches(manifest, model)


def test_auto_prefers_a_native_file(tmp_path):
    folder = copy_of("llama", tmp_path)
    edit_json(folder / "config.json", **{ROUTE_KEY: "a checkpoint cannot choose"})
    manifest = uncompiled(folder)
    assert ROUTE_KEY not in manifest.config
    assert not any(TRACED in note for note in manifest.notes)
    assert TRACED in uncompiled(folder, implementation="transformers").notes[0]


def test_auto_takes_the_route_for_a_setting_that_the_native_file_refuses(tmp_path):
    folder = copy_of("llama", tmp_path)
    edit_json(folder / "config.json", hidden_act="relu")
    manifest = uncompiled(folder)
    assert "since sharkrun's own file refuses it (config.json's " in manifest.notes[0]
    assert_matches(manifest, reloaded(folder))
    with pytest.raises(SharkrunError, match=r"config\.json's"):
        uncompiled(folder, implementation="native")


def test_auto_does_not_take_it_for_a_setting_that_transformers_ignores(tmp_path):
    folder = copy_of("deepseek_v3", tmp_path)
    edit_json(folder / "config.json", scoring_func="softmax")
    with pytest.raises(SharkrunError, match="does not declare scoring_func either"):
        uncompiled(folder)


def test_what_the_route_cannot_do_is_refused_by_name(tmp_path):
    folder = copy_of("olmo2", tmp_path)
    with pytest.raises(SharkrunError, match="unsupported architecture 'olmo2'"):
        uncompiled(folder, implementation="native")
    with pytest.raises(SharkrunError, match="cannot split a model that is traced"):
        uncompiled(folder, tensor_parallel=2)
    with pytest.raises(SharkrunError, match="not a GGUF file"):
        uncompiled(tmp_path / "m.gguf", implementation="transformers")


def test_a_recipe_names_the_implementation(tmp_path):
    (tmp_path / "r.toml").write_text('implementation = "transformers"')
    assert read_recipe(tmp_path / "r.toml") == ExportOptions(implementation="transformers")
    with pytest.raises(SharkrunError, match="one of auto, native, transformers"):
        ExportOptions(implementation="vllm")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"model.layers.1.mlp.up_proj.bias": torch.ones(96)},
            "has .*1.mlp.up_proj.bias",
        ),
        ({"model.layers.1.self_attn.q_norm.weight": None}, "no tensor model.layers.1.self_attn.q_"),
        ({"model.norm.weight": torch.ones(3)}, r"has shape \(3,\)"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(change, message, tmp_path):
    path = copy_of("olmo2", tmp_path) / "model.safetensors"
    tensors = {name: x for name, x in (load_file(path) | change).items() if x is not None}
    save_file(tensors, path)
    with pytest.raises(SharkrunError, match=message):
        uncompiled(path.parent)


@pytest.mark.parametrize("factor", [1, 2])
def test_a_stored_head_is_tied_only_if_it_equals_the_embedding(factor, tmp_path):
    path = copy_of("cohere2", tmp_path) / "model.safetensors"
    tensors = load_file(path)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * factor
    save_file(tensors, path, {"format": "pt"})
    manifest = uncompiled(path.parent)
    assert manifest.config["tie_word_embeddings"] == (factor == 1)
    assert_matches(manifest, reloaded(path.parent))


@pytest.mark.parametrize("model_type", ["opt", "cohere2"])
def test_a_rebuild_keeps_the_route_and_checks_the_program(model_type, tmp_path):
    model, folder = saved(model_type)
    old, _ = written(tmp_path / "old", from_checkpoint(str(folder), ExportOptions(kv="f32")))
    vmfb = str(tmp_path / "old/model.vmfb")
    source = from_bundle(vmfb, ExportOptions(max_context=50))
    new, _ = written(tmp_path / "new", source, parse_target("vulkan:generic"))
    assert (old.max_context, new.max_context) == (128, 50)
    assert_matches(new, model)
    with pytest.raises(SharkrunError, match="which a rebuild keeps"):
        from_bundle(vmfb, ExportOptions(implementation="native"))
    with pytest.raises(SharkrunError, match="export its checkpoint again"):
        written(tmp_path / "stale", replace(source, config=source.config | {ROUTE_KEY: "0"}))


@pytest.mark.parametrize("model_type", ["gpt_neox", "olmoe"])
def test_calibration_rounds_a_traced_model(model_type, tmp_path):
    folder = copy_of(model_type, tmp_path)
    shutil.copy(tiny_checkpoint()[0] / "tokenizer.json", folder)
    edit_json(folder / "config.json", max_position_embeddings=256)
    options = ExportOptions(implementation="transformers")
    _, exact = written(tmp_path / "f32", from_checkpoint(str(folder), options))
    source = from_checkpoint(str(folder), replace(options, weights="q4"))
    _, calibrated = written(tmp_path / "calibrated", source)
    source.calibration.clear()
    _, plain = written(tmp_path / "plain", source)
    assert divergence(calibrated, exact) < divergence(plain, exact)
    formats = {
        each.role: each.segments[0].matrix.format.name
        for each in calibrated.modules()
        if isinstance(each, Projection)
    }
    assert (formats["project"], formats["head"]) == ("iq4_nl", "q8")
    assert formats.get("router") == ("f32" if model_type == "olmoe" else None)


@SLOW
@pytest.mark.parametrize(
    ("name", "tolerance"),
    # On Pythia, transformers' own f32 is 5e-4 from its f64.
    [("EleutherAI/pythia-70m", 5e-3), (SMOL, compare.TOLERANCE)],
)
def test_published_weights(name, tolerance):
    vmfb = exported(name, weights="f32", kv="f32", implementation="transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert compare.engine_error(model, vmfb) < tolerance
