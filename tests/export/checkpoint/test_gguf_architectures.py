"""Each of llama.cpp's architectures, in files that a stand-in for its converter writes."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from sharkrun import SharkrunError
from sharkrun.export.checkpoint.gguf import model
from sharkrun.export.checkpoint.gguf.container import read_header
from sharkrun.export.weights.quantise import Quantised
from tests.export.checkpoint.gguf_families import CASES, fused, saved, tensors_of, write_case
from tests.export.checkpoint.test_gguf import opened, random_blocks, refusal
from tests.export.comparisons import assert_matches, uncompiled


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def contents(path):
    checkpoint = opened(path)
    tensors = {name: checkpoint.tensor(name).float() for name in checkpoint.names}
    for name, tensor in tensors.items():
        checkpoint.check(name, tuple(tensor.shape))
    return tensors


def assert_same(got, want, tolerance=0):
    assert got.keys() == want.keys()
    torch.testing.assert_close(got, want, atol=tolerance, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_a_file_gives_its_models_logits(path, case):
    assert_matches(uncompiled(write_case(path, case)), saved(case)[1])


@pytest.mark.parametrize(
    "case", [case for case in CASES if CASES[case].architecture not in ("qwen3next", "deepseek2")]
)
def test_a_file_has_the_tensors_of_its_folder(path, case):
    # Adding one to a norm's gains, and the exponential of A_log, cost their last bits.
    assert_same(contents(write_case(path, case)), contents(saved(case)[0]), tolerance=3e-7)


@pytest.mark.parametrize("case", CASES)
def test_fused_and_quantised_matrices_keep_their_blocks(path, case):
    checkpoint = opened(write_case(path, case, lambda name: Type.Q8_0, fused(tensors_of(case))))
    stored = {
        each.name: each
        for each in gguf.GGUFReader(
            write_case(path.with_name("plain.gguf"), case, lambda name: Type.Q8_0)
        ).tensors
    }
    rounded = {name: gguf.dequantize(each.data, each.tensor_type) for name, each in stored.items()}
    assert_same(
        contents(path), contents(write_case(path.with_name("f32.gguf"), case, tensors=rounded))
    )
    assert checkpoint.native_kind() == "q8"
    matrices = [name for name in checkpoint.names if checkpoint.own_format(name).name == "q8"]
    as_floats = [name for name in matrices if not isinstance(checkpoint.tensor(name), Quantised)]
    assert len(matrices) > 8
    assert len(as_floats) == (8 if case == "gpt2" else 0)  # GPT-2's are transposed.


@pytest.mark.parametrize("kind", [Type.Q4_K, Type.Q5_K, Type.Q6_K, Type.IQ4_XS])
@pytest.mark.parametrize(("copies", "head_dim"), [(3, 128), (2, 64)])
def test_reordering_columns_keeps_half_blocks_and_rounds_smaller_parts(
    path, kind, copies, head_dim
):
    width = copies * 2 * head_dim
    keys = {"ssm.inner_size": width, "ssm.time_step_rank": copies * 2}
    tensors = {"token_embd.weight": tensors_of("qwen35")["token_embd.weight"]}
    data = random_blocks(kind, 64, width)
    extra = {"blk.0.ssm_out.weight": (data, kind)}
    checkpoint = opened(write_case(path, "qwen35", tensors=tensors, keys=keys, extra=extra))
    name = "model.layers.0.linear_attn.out_proj.weight"
    values = checkpoint.tensor(name)
    order = np.arange(width).reshape(copies, 2, head_dim).swapaxes(0, 1).flatten()
    assert np.array_equal(values.float(), gguf.dequantize(data, kind)[:, order])
    (note,) = checkpoint.format_notes({name: checkpoint.own_format(name)}, set())
    assert ("kept exactly" in note) == isinstance(values, Quantised) == (head_dim == 128)


def test_an_early_qwen3_next_file_has_its_inputs_in_one_matrix(path):
    want = contents(write_case(path, "qwen3next"))
    tensors = tensors_of("qwen3next")
    del tensors["blk.0.attn_qkv.weight"], tensors["blk.0.attn_gate.weight"]
    state = saved("qwen3next")[1].state_dict()
    tensors["blk.0.ssm_in.weight"] = state["model.layers.0.linear_attn.in_proj_qkvz.weight"].numpy()
    assert_same(contents(write_case(path, "qwen3next", tensors=tensors)), want)


def early_deepseek(path):
    """Writes a file from before llama.cpp split kv_b_proj."""
    tensors = {
        name: each for name, each in tensors_of("deepseek2").items() if "_b.weight" not in name
    }
    for index, layer in enumerate(saved("deepseek2")[1].model.layers):
        tensors[f"blk.{index}.attn_kv_b.weight"] = layer.self_attn.kv_b_proj.weight.detach().numpy()
    keys = {"attention.key_length": 48, "attention.value_length": 48, "attention.head_count_kv": 4}
    keys |= dict.fromkeys(["attention.key_length_mla", "attention.value_length_mla"])
    return write_case(path, "deepseek2", tensors=tensors, keys=keys)


def test_an_early_deepseek_file_gives_its_models_logits(path):
    assert_matches(uncompiled(early_deepseek(path)), saved("deepseek2")[1])


def test_granite_3_has_no_keys_for_mamba_or_a_shared_expert(path):
    absent = [key for key in CASES["granite"].keys if key.startswith(("ssm.", "expert_"))]
    write_case(path, "granite", keys=dict.fromkeys(absent))
    assert_matches(uncompiled(path), saved("granite")[1])


def test_a_deepseek_file_with_no_groups_says_so(path):
    keys = dict.fromkeys(["expert_group_count", "expert_group_used_count", "expert_gating_func"])
    checkpoint = opened(write_case(path, "deepseek2", keys=keys))
    assert checkpoint.config["n_group"] == checkpoint.config["topk_group"] == 1
    assert "how experts are grouped" in checkpoint.notes()[0]


def test_blocks_that_draft_tokens_are_left_out(path):
    config = opened(write_case(path, "qwen35")).config
    want = contents(path)
    tensors = tensors_of("qwen35") | {"blk.2.nextn.eh_proj.weight": np.ones((64, 128), np.float32)}
    keys = {"block_count": 3, "nextn_predict_layers": 1}
    keys["attention.recurrent_layers"] = [True, False, False]
    assert opened(write_case(path, "qwen35", tensors=tensors, keys=keys)).config == config
    assert_same(contents(path), want)


def test_gemma_4s_layers_that_share_keys_may_have_unused_ones(path):
    want = contents(write_case(path, "gemma4"))
    tensors = tensors_of("gemma4")
    for name in ("attn_k", "attn_v", "attn_k_norm"):
        tensors[f"blk.3.{name}.weight"] = tensors[f"blk.1.{name}.weight"]
    assert_same(contents(write_case(path, "gemma4", tensors=tensors)), want)


@pytest.mark.parametrize(("case", "depth"), [("gemma2", 46), ("gemma3", 62)])
def test_gemmas_largest_model_scales_its_queries_by_its_width(path, case, depth):
    write_case(path, case, keys={"block_count": depth})
    assert opened(path).config["query_pre_attn_scalar"] == 64 // 4


@pytest.mark.parametrize(
    ("case", "key", "value", "message"),
    [
        ("deepseek2", "expert_gating_func", 1, "do not use a sigmoid"),
        ("deepseek2", "attention.temperature_scale", 0.1, "deepseek2.attention.temperature_scale"),
        ("deepseek2", "attention.head_count", 2, "'blk.0.attn_k_b.weight' has shape (4, 64, 32)"),
        ("gpt-oss", "expert_count", 4, "has shape (5, 32, 64)"),
        ("gpt-oss", "expert_weights_scale", 2.0, "gpt-oss.expert_weights_scale"),
        ("gemma4", "attention.head_count_kv", [2, 2, 1, 2], "the same in all layers of a kind"),
        ("gemma4", "attention.sliding_window_pattern", [True], "an array of 4"),
        ("gemma4", "attention.key_length", 32, "rope_freqs.weight must be 16 numbers"),
        ("granitehybrid", "rope.dimension_count", 8, "granitehybrid.rope.dimension_count"),
        ("lfm2", "attention.sliding_window", 8, "lfm2.attention.sliding_window"),
        ("qwen35", "ssm.group_count", 4, "does not fit the file's metadata"),
        ("qwen35", "full_attention_interval", 3, "tensor 'blk.1.attn_"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(path, case, key, value, message):
    assert message in refusal(write_case(path, case, keys={key: value}))


def test_a_matrix_that_is_both_fused_and_separate_is_refused(path):
    tensors = tensors_of("gemma2")
    assert "both fused and" in refusal(write_case(path, "gemma2", tensors=tensors | fused(tensors)))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_no_bad_key_or_shape_raises_anything_else(path, case, monkeypatch):
    values, tensors = read_header(write_case(path, case, tensors=fused(tensors_of(case))))
    bad_values = (0, 1, 7, 2**32 - 1, -1, 0.5, float("nan"), True, "x", [], [0, 3], ["x"])
    headers = [(values | {key: bad}, tensors) for key in values for bad in bad_values]
    headers += [({k: v for k, v in values.items() if k != key}, tensors) for key in values]
    for name, stored in tensors.items():
        if not name.startswith(("blk.2", "blk.3", "blk.4", "blk.5")):
            for shape in ((1,), (1, 1), (stored.shape[0],), (stored.shape[0], 1, 1, 1)):
                headers.append((values, tensors | {name: replace(stored, shape=shape)}))
    num_refused = 0
    for header in headers:
        monkeypatch.setattr(model, "read_model", lambda path, header=header: header)
        try:
            opened(path)
        except SharkrunError:
            num_refused += 1
    assert num_refused > 50
