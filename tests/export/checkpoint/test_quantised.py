"""Quantised safetensors checkpoints load with their own values, at about their own size."""

import json
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from sharkrun import Engine, Sampling, SharkrunError
from sharkrun.bundle.files import WEIGHTS
from sharkrun.export.assemble import assemble
from sharkrun.export.checkpoint import open_checkpoint
from sharkrun.export.compiler.target_names import parse_target
from sharkrun.export.options import ExportOptions
from sharkrun.export.pipeline import export
from sharkrun.export.rebuild import from_bundle
from sharkrun.export.source import from_checkpoint
from sharkrun.export.weights.packing import Matrix
from tests.export.checkpoint.quantised_files import (
    Awq,
    CompressedTensors,
    Gptq,
    ModelOptNvfp4,
    TransformersFp8,
    write,
    write_model,
)
from tests.families import FAMILIES, saved
from tests.support import random_prompts, reference_logprobs

# Each maker, and the format of a matrix of 896 inputs.
MAKERS = {
    "fp8-block": (TransformersFp8, "fp8_g128_f32"),
    "fp8-exponents": (partial(TransformersFp8, scale_fmt="ue8m0"), "fp8_g128_e8m0"),
    "fp8-tensor": (partial(TransformersFp8, weight_block_size=None), "fp8_g896_f32"),
    "modelopt-nvfp4": (ModelOptNvfp4, "nvfp4_g896"),
    "awq": (Awq, "int4_g128_f16_zp"),
    "awq-32": (partial(Awq, 32), "int4_g32_f16_zp"),
    "gptq": (Gptq, "int4_g128_f16"),
    "gptq-asymmetric": (partial(Gptq, group_size=64, sym=False), "int4_g64_f16_zp"),
    "gptq-v2": (partial(Gptq, sym=False, checkpoint_format="gptq_v2"), "int4_g128_f16_zp"),
    "gptq-8-channel": (partial(Gptq, 8, -1, sym=False, desc_act=True), "int8_g896_f16_zp"),
    "W4A16": (partial(CompressedTensors, "W4A16"), "int4_g128_bf16"),
    "W4A16-f32": (partial(CompressedTensors, "W4A16", torch.float32), "int4_g128_f32"),
    "W4A16_ASYM": (partial(CompressedTensors, "W4A16_ASYM"), "int4_g128_bf16_zp"),
    "W8A16": (partial(CompressedTensors, "W8A16", symmetric=False), "int8_g128_bf16_zp"),
    "W8A8": (partial(CompressedTensors, "W8A8"), "int8_g896_bf16"),
    "W8A8-asymmetric": (partial(CompressedTensors, "W8A8", symmetric=False), "int8_g896_bf16_zp"),
    "FP8": (partial(CompressedTensors, "FP8"), "fp8_g896_bf16"),
    "FP8_DYNAMIC": (partial(CompressedTensors, "FP8_DYNAMIC"), "fp8_g896_bf16"),
    "FP8_BLOCK": (partial(CompressedTensors, "FP8_BLOCK"), "fp8_g128_bf16"),
    "MXFP8": (partial(CompressedTensors, "MXFP8"), "fp8_g32_e8m0"),
    "NVFP4": (partial(CompressedTensors, "NVFP4"), "nvfp4_g896"),
    "MXFP4": (partial(CompressedTensors, "MXFP4"), "mxfp4"),
}
MODEL_MAKERS = {name: make for name, (make, _) in MAKERS.items()}
MODEL_MAKERS["gptq-order"] = partial(Gptq, group_size=32, desc_act=True)
NAME = "layer.weight"


def opened(folder, quantisation, tensors, **config):
    model = write(folder, {"quantization_config": quantisation, **config}, tensors)
    return open_checkpoint(model, None, lambda config: None)


def one_layer(folder, maker, shape=(128, 256), change=dict, **settings):
    """Returns the checkpoint, the layer's tensors, and the weights that they stand for."""
    torch.manual_seed(0)
    parts, values = maker(torch.randn(shape) * torch.rand(shape[0], 1) / 8)
    tensors = {f"layer.{part}": tensor for part, tensor in change(parts).items()}
    return opened(folder, maker.config | settings, tensors), parts, values


def stored_values(matrix, weights):
    return matrix.look_up(torch.arange(matrix.outputs), matrix.pack(matrix.stack([weights])))


@pytest.mark.parametrize("scheme", MAKERS)
def test_a_layer_is_stored_with_its_makers_values_at_nearly_its_size(tmp_path, scheme):
    make, format_name = MAKERS[scheme]
    checkpoint, parts, values = one_layer(tmp_path, make(), (256, 896))
    assert list(checkpoint.names) == [NAME]
    assert "quantization_config" not in checkpoint.config
    checkpoint.check(NAME, (256, 896))
    assert checkpoint.own_format(NAME).name == format_name
    # The library divides by NVFP4's overall scale, and sharkrun multiplies by its f32 reciprocal.
    rtol = 3e-7 if scheme == "NVFP4" else 0
    for order in ("cpu", "gpu"):
        matrix = Matrix(256, 896, format_name, order=order)
        got = stored_values(matrix, checkpoint.tensor(NAME))
        torch.testing.assert_close(got, values, rtol=rtol, atol=0)
    size = sum(tensor.nbytes for part, tensor in parts.items() if part != "g_idx")
    assert 4 * matrix.num_tiles * matrix.tile_words <= 1.05 * size


@pytest.mark.parametrize(("inputs", "name"), [(2880, "fp8_g64_bf16"), (1000, "fp8_g128_bf16")])
def test_the_last_blocks_may_be_short(tmp_path, inputs, name):
    checkpoint, _, values = one_layer(tmp_path, CompressedTensors("FP8_BLOCK"), (200, inputs))
    matrix = Matrix(200, inputs, checkpoint.own_format(NAME))
    assert matrix.format.name == name
    assert torch.equal(stored_values(matrix, checkpoint.tensor(NAME)), values)


@pytest.mark.parametrize(
    ("scheme", "start", "stop", "format_name"),
    [
        ("awq", 128, 200, "int4_g96_f16_zp"),
        ("awq", 64, 256, "int4_g64_f16_zp"),
        ("awq", 100, 256, None),
        ("fp8-tensor", 100, 256, "fp8_g160_f32"),
        ("modelopt-nvfp4", 208, 256, "nvfp4_g64"),
        ("modelopt-nvfp4", 8, 256, None),
        ("MXFP4", 32, 120, "mxfp4"),
    ],
)
def test_a_slice_keeps_its_codes_where_it_can(tmp_path, scheme, start, stop, format_name):
    checkpoint, _, values = one_layer(tmp_path, MAKERS[scheme][0]())
    part = checkpoint.tensor(NAME)[3:40, start:stop]
    assert (None if isinstance(part, torch.Tensor) else part.format.name) == format_name
    matrix = Matrix(37, stop - start, format_name or "f32")
    assert torch.equal(stored_values(matrix, part), values[3:40, start:stop])


@pytest.mark.parametrize("maker", [Awq(16), Gptq(group_size=16, desc_act=True)])
def test_groups_that_no_format_holds_become_their_makers_floats(tmp_path, maker):
    checkpoint, _, values = one_layer(tmp_path, maker)
    assert torch.equal(checkpoint.tensor(NAME), values.half())
    (note,) = checkpoint.format_notes({NAME: checkpoint.own_format(NAME)}, set())
    assert "matrix is dequantised to f16 because their groups of 16 are not" in note


def test_a_layer_in_activation_order_keeps_its_codes(tmp_path):
    checkpoint, _, values = one_layer(tmp_path, Gptq(group_size=32, desc_act=True))
    weights = checkpoint.tensor(NAME)
    assert torch.equal(weights.float(), values)
    assert torch.equal(weights[5:9].float(), values[5:9])
    assert torch.equal(weights[:, :128], values[:, :128])
    matrix = Matrix(128, 256, "int4_g32_f16_r256")
    assert torch.equal(stored_values(matrix, weights), values[:, weights.order])
    torch.testing.assert_close(
        stored_values(Matrix(128, 256, "q8"), weights), values, atol=3e-3, rtol=0
    )


def test_gpt_oss_experts_have_the_values_that_transformers_gives(tmp_path):
    torch.manual_seed(0)
    tensors = {}
    expected = {}
    for name, outputs, inputs in (("gate_up_proj", 128, 2880), ("down_proj", 2880, 64)):
        blocks = torch.randint(256, (3, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(100, 130, blocks.shape[:3], dtype=torch.uint8)
        tensors |= {f"m.experts.{name}_blocks": blocks, f"m.experts.{name}_scales": scales}
        expected[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)[2].T
    checkpoint = opened(tmp_path, {"quant_method": "mxfp4"}, tensors, model_type="gpt_oss")
    gate_up, down = expected.values()
    for module, values in (("gate", gate_up[::2]), ("up", gate_up[1::2]), ("down", down)):
        name = f"m.experts.2.{module}_proj.weight"
        matrix = Matrix(*values.shape, checkpoint.own_format(name))
        assert torch.equal(stored_values(matrix, checkpoint.tensor(name)), values)
        assert 32 * matrix.num_tiles * matrix.tile_words == 4.25 * values.numel()


@pytest.mark.parametrize("is_transposed", [False, True])
def test_stacked_fp8_experts_keep_their_codes(tmp_path, is_transposed):
    maker = TransformersFp8()
    tensors = {}
    expected = {}
    for name, shape in (("gate_up_proj", (2, 256, 384)), ("down_proj", (2, 384, 128))):
        parts, values = maker(torch.randn(shape).mT if is_transposed else torch.randn(shape))
        tensors |= {part.replace("weight", f"m.experts.{name}"): parts[part] for part in parts}
        expected[name] = values[1].T if is_transposed else values[1]
    up = opened(tmp_path, maker.config, tensors).tensor("m.experts.1.up_proj.weight")
    assert up.format.name == "fp8_g128_f32"
    assert torch.equal(up.float(), expected["gate_up_proj"][128:])


def test_older_modelopt_checkpoints_have_their_settings_in_a_file(tmp_path):
    settings = {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings))
    parts, values = ModelOptNvfp4()(torch.randn(8, 48))
    tensors = {f"layer.{part}": tensor for part, tensor in parts.items()}
    checkpoint = opened(tmp_path, None, tensors | {"other.k_scale": torch.tensor(1.0)})
    assert list(checkpoint.names) == [NAME]
    assert torch.equal(checkpoint.tensor(NAME).float(), values)


def test_a_wrapper_may_have_the_settings_with_its_text_model(tmp_path):
    parts, values = Awq()(torch.randn(8, 128))
    tensors = {f"layer.{part}": tensor for part, tensor in parts.items()}
    checkpoint = opened(tmp_path, None, tensors, text_config={"quantization_config": Awq().config})
    assert checkpoint.config == {"text_config": {}}
    assert torch.equal(checkpoint.tensor(NAME).float(), values)


@pytest.mark.parametrize("value", [0.0, 1.0])
def test_a_model_need_not_use_the_zeros_that_autogptq_saves_for_no_bias(tmp_path, value):
    bias = torch.full((128,), value).half()
    checkpoint, *_ = one_layer(tmp_path, Gptq(), change=lambda parts: parts | {"bias": bias})
    assert ("layer.bias" in checkpoint.names) == bool(value)
    assert torch.equal(checkpoint.tensor("layer.bias"), bias)


def test_gptq_settings_may_differ_by_layer(tmp_path):
    dynamic = {"+:.*layer": {"bits": 8, "group_size": 32, "sym": False}, "-:.*head": {}}
    settings = Gptq().config | {"dynamic": dynamic}
    checkpoint, _, values = one_layer(tmp_path, Gptq(8, 32, sym=False), **settings)
    assert torch.equal(checkpoint.tensor(NAME).float(), values)


def compressed(**weights):
    group = {"weights": {"num_bits": 4, "group_size": 128} | weights}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    return config | {"config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("awq", "quantization_config must be an object"),
        ({"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt is 'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size must be two"),
        ({"quant_method": "fp8", "weight_block_size": [0, 1]}, "weight_block_size must be an int"),
        ({"quant_algo": "NVFP4_AWQ"}, "quant_algo is 'NVFP4_AWQ'"),
        (Awq().config | {"version": "gemv"}, "version is 'gemv'"),
        (Awq().config | {"backend": "llm-awq"}, "backend is 'llm-awq'"),
        (Awq(0).config, "group_size must be an integer"),
        (Gptq(bits=3).config, "bits is 3"),
        (Gptq(checkpoint_format="marlin").config, "checkpoint_format is 'marlin'"),
        (Gptq().config | {"dynamic": {".*": {"bits": 2}}}, "bits is 2"),
        (Gptq().config | {"rotation": "hadamard"}, "sets rotation"),
        (compressed(num_bits=6), "num_bits is 6"),
        (compressed(strategy="token"), "strategy is 'token'"),
        (compressed() | {"format": "marlin-24"}, "format is 'marlin-24'"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "sets transform_config"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
    ],
)
def test_a_scheme_is_refused_by_name_before_any_weights_are_needed(tmp_path, settings, message):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
    with pytest.raises(SharkrunError, match=message):
        open_checkpoint(str(tmp_path), None, lambda config: None)


def edited(part, edit):
    return lambda parts: parts | {part: edit(parts.get(part))}


def without(part):
    return lambda parts: {name: tensor for name, tensor in parts.items() if name != part}


def all_bytes(byte):
    return lambda tensor: torch.full_like(tensor.view(torch.uint8), byte).view(tensor.dtype)


@pytest.mark.parametrize(
    ("scheme", "change", "message"),
    [
        ("fp8-block", without("weight_scale_inv"), "has no weight_scale"),
        ("fp8-block", without("weight"), "has no weight"),
        ("fp8-block", edited("weight", torch.Tensor.bfloat16), "weight stored as bf16"),
        ("fp8-block", edited("weight", all_bytes(0x7F)), "holds NaN"),
        ("fp8-block", edited("weight", all_bytes(0xFF)), "holds NaN"),
        ("fp8-block", edited("weight_scale_inv", torch.t), r"scales of shape \(2, 1\), but its"),
        ("fp8-block", edited("weight_scale_inv", lambda x: x * torch.nan), "scale that is NaN"),
        ("fp8-block", edited("weight_scale_inv", lambda x: 1 / x), "far too large"),
        ("MXFP4", edited("weight_scale", all_bytes(255)), "scale that is NaN"),
        ("NVFP4", edited("weight_global_scale", torch.zeros_like), "scale that is NaN"),
        ("modelopt-nvfp4", edited("weight_scale", all_bytes(0x7F)), "scale that is NaN"),
        ("modelopt-nvfp4", edited("pre_quant_scale", lambda _: torch.ones(256)), "pre_quant_scale"),
        ("awq", edited("act.scales", lambda _: torch.ones(256)), "scale on an activation"),
        ("awq", edited("qzeros", lambda x: x[:1]), r"qzeros of shape \(1, 16\)"),
        ("awq", edited("qweight", lambda x: x[:0]), r"qweight of shape \(0, 16\)"),
        ("gptq", edited("qzeros", lambda x: x + 0x11111111), "sym and checkpoint_format"),
        ("gptq", edited("g_idx", lambda x: x + 1), "does not put 128 inputs in each group"),
        ("W4A16_ASYM", without("weight_zero_point"), "has no weight_zero_point"),
        ("W4A16", edited("weight_shape", lambda x: x * 2), "weight_packed of shape"),
        ("W8A8", edited("weight_zero_point", lambda _: torch.ones(128, 1).char()), "symmetric"),
    ],
)
def test_a_damaged_layer_is_named(tmp_path, scheme, change, message):
    with pytest.raises(SharkrunError, match=f"layer.* .*{message}"):
        one_layer(tmp_path, MAKERS[scheme][0](), change=change)[0].tensor(NAME)


def test_codes_without_a_config_are_refused(tmp_path):
    checkpoint = opened(tmp_path, None, {NAME: torch.zeros(4, 4, dtype=torch.float8_e4m3fn)})
    with pytest.raises(SharkrunError, match="stored as f8_e4m3"):
        checkpoint.check(NAME, (4, 4))


def random_llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=1, **sizes)
    config.initializer_range = 0.1
    return transformers.LlamaForCausalLM(config).eval()


def assembled(vmfb, source, target="cpu"):
    """Writes a bundle without compiling it."""
    return assemble(vmfb, source, parse_target(target), lambda model: b"", lambda *_: None)


def assert_computes(manifest, model):
    answer = manifest.known_answer
    with torch.no_grad():
        want = model(torch.tensor([answer.tokens])).logits[0, -len(answer.logits) :, answer.columns]
    torch.testing.assert_close(torch.tensor(answer.logits), want, atol=1e-4, rtol=0)


def test_each_expert_has_an_activation_order_of_its_own(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "moe_intermediate_size": 96, "num_attention_heads": 4}
    config = transformers.Qwen3MoeConfig(
        vocab_size=256, num_hidden_layers=1, num_experts=9, initializer_range=0.1, **sizes
    )
    transformers.Qwen3MoeForCausalLM(config).save_pretrained(tmp_path)
    maker = Gptq(group_size=32, desc_act=True)
    floats = load_file(tmp_path / "model.safetensors")
    codes = dict(floats)
    for name in [each for each in floats if ".experts." in each]:
        parts, floats[name] = maker(codes.pop(name), seed=int(name.split(".")[-3]))
        codes |= {name.replace("weight", part): tensor for part, tensor in parts.items()}
    model = transformers.Qwen3MoeForCausalLM.from_pretrained(
        write(tmp_path, config.to_dict(), floats)
    )
    folder = write(tmp_path, config.to_dict() | {"quantization_config": maker.config}, codes)
    source = from_checkpoint(folder, ExportOptions(kv="f32"))
    assert_computes(assembled(tmp_path / "a.vmfb", source), model)


def test_a_gate_and_its_up_matrix_must_have_one_order(tmp_path):
    folder = write_model(tmp_path, random_llama(), MODEL_MAKERS["gptq-order"]())
    tensors = load_file(tmp_path / "model.safetensors")
    name = "model.layers.0.mlp.up_proj.g_idx"
    save_file(tensors | {name: tensors[name].roll(1)}, tmp_path / "other")
    (tmp_path / "other").replace(tmp_path / "model.safetensors")
    with pytest.raises(SharkrunError, match=r"up_proj\.weight have the same inputs but another"):
        assembled(tmp_path / "a.vmfb", from_checkpoint(folder, ExportOptions()))


@pytest.mark.parametrize(
    "scheme", ["fp8-block", "modelopt-nvfp4", "gptq-order", "W4A16_ASYM", "MXFP4"]
)
def test_a_bundle_computes_its_model_and_survives_a_rebuild(tmp_path, scheme):
    model = random_llama()
    folder = write_model(tmp_path, model, MODEL_MAKERS[scheme]())
    source = from_checkpoint(folder, ExportOptions(kv="f32"))
    manifest = assembled(tmp_path / "a.vmfb", source)
    assert manifest.weights == "bf16"
    assert any(note.endswith("matrices are kept exactly") for note in manifest.notes)
    is_noted = any("activations and the KV cache are ignored" in note for note in manifest.notes)
    assert is_noted == (scheme in ("fp8-block", "modelopt-nvfp4", "MXFP4"))
    assert_computes(manifest, model)

    for old, new, target in (("a", "b", "vulkan:generic"), ("b", "c", "cpu:portable")):
        source = from_bundle(str(tmp_path / f"{old}.vmfb"), ExportOptions(target=target))
        rebuilt = assembled(tmp_path / f"{new}.vmfb", source, target)
        assert rebuilt.known_answer == manifest.known_answer
    assert rebuilt.files[WEIGHTS].size == manifest.files[WEIGHTS].size


@pytest.mark.parametrize(
    ("scheme", "options", "note"),
    [
        ("awq", {"tensor_parallel": 2}, "7 AWQ matrices are kept exactly"),
        ("fp8-tensor", {"tensor_parallel": 4}, "7 FP8 matrices are kept exactly"),
        ("awq", {"weights": "q8"}, "7 AWQ matrices are rounded again to q8, at 2.05 times"),
        ("gptq-order", {"tensor_parallel": 2}, "2 GPTQ matrices are rounded again to q8"),
        ("gptq", {"weights": "f32"}, "7 GPTQ matrices are kept exactly in f32"),
    ],
)
def test_notes_say_what_becomes_of_the_matrices(tmp_path, scheme, options, note):
    folder = write_model(tmp_path, random_llama(), MODEL_MAKERS[scheme]())
    notes = from_checkpoint(folder, ExportOptions(**options)).notes
    assert any(each.startswith(note) for each in notes), notes


@pytest.mark.parametrize(
    ("scheme", "target", "devices"),
    [
        ("gptq-order", "cpu", 1),
        pytest.param("gptq-order", "vulkan", 1, marks=pytest.mark.slow),
        pytest.param("awq", "cpu", 2, marks=pytest.mark.slow),
        pytest.param("fp8-block", "cpu", 2, marks=pytest.mark.slow),
        pytest.param("NVFP4", "cpu", 2, marks=pytest.mark.slow),
        pytest.param("FP8_DYNAMIC", "vulkan", 1, marks=pytest.mark.slow),
    ],
)
def test_a_checkpoint_runs_as_its_model_does(tmp_path, scheme, target, devices):
    model = random_llama()
    folder = write_model(tmp_path, model, MODEL_MAKERS[scheme]())
    vmfb = tmp_path / "model.vmfb"
    export(ExportOptions(folder, target, kv="f32", tensor_parallel=devices), vmfb)
    (prompt,) = random_prompts([20])
    with Engine.load(vmfb) as engine:
        (result,) = engine.generate([prompt], Sampling(max_tokens=6, logprobs=0, ignore_eos=True))
    (choice,) = result.choices
    want = reference_logprobs(model, prompt, choice.token_ids)[range(6), choice.token_ids]
    assert choice.logprobs == pytest.approx(want.tolist(), abs=0.1)  # With 8-bit activations.


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=[] if name in ("deepseek_v3", "qwen3_next") else pytest.mark.slow)
        for name in FAMILIES
        if name != "gpt2"  # Its layers are not linear modules, so nothing quantises them.
    ],
)
def test_a_family_computes_with_codes_what_it_does_with_their_values(tmp_path, family):
    original = saved(family)[0]
    config = json.loads((original / "config.json").read_text())
    maker = CompressedTensors("FP8_DYNAMIC", torch.float32)
    codes = {}
    floats = {}
    for file in original.glob("*.safetensors"):
        for name, tensor in load_file(file).items():
            parts = {"weight": tensor}
            if tensor.ndim == 2 and name.endswith(".weight"):
                parts, tensor = maker(tensor)
            codes |= {name.replace("weight", part): each for part, each in parts.items()}
            floats[name] = tensor.bfloat16().float() if "kv_b_proj" in name else tensor
    answers = []
    for tensors, settings in ((codes, {"quantization_config": maker.config}), (floats, {})):
        source = from_checkpoint(
            write(tmp_path, config | settings, tensors), ExportOptions(kv="f32")
        )
        answers.append(assembled(tmp_path / "a.vmfb", source).known_answer.logits)
    torch.testing.assert_close(*answers, atol=1e-4, rtol=0)


def test_a_model_that_is_traced_from_transformers_keeps_its_codes_too(tmp_path):
    model = random_llama()
    folder = write_model(tmp_path, model, MODEL_MAKERS["gptq-order"]())
    source = from_checkpoint(folder, ExportOptions(kv="f32", implementation="transformers"))
    assert "7 GPTQ matrices are kept exactly" in source.notes
    assert_computes(assembled(tmp_path / "a.vmfb", source), model)
