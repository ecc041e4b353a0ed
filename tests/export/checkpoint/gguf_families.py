"""A small random model for each of llama.cpp's architectures, and a stand-in for its converter.

The stand-in needs no download. test_gguf_llama_cpp.py holds it to the real converter's output.
"""

import copy
import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import gguf
import numpy as np
import transformers
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import load_file

from tests.export.checkpoint.gguf_files import write_raw
from tests.families import randomised
from tests.support import scratch

SLIDING = "sliding_attention"
FULL = "full_attention"
SIZES = {"vocab_size": 160, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 400}
SIZES |= {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
YARN = {"rope_type": "yarn", "rope_theta": 5e3, "factor": 4.0}
YARN |= {"original_max_position_embeddings": 100}
YARN_KEYS = {"rope.freq_base": 5e3, "rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}
YARN_KEYS |= {"rope.scaling.original_context_length": 100}


class Case(NamedTuple):
    model_type: str
    settings: dict  # Of config.json, over SIZES.
    architecture: str
    keys: dict  # The file's metadata, over that of `_common_keys`.
    change: Callable = lambda name, values, config: {name: values}  # Before renaming.
    extra: tuple = ()  # Pairs of a name and a tensor that the converter computes.


def _permuted(name, values, config):
    if re.search(r"\.[qk]_proj", name):
        size = config.hidden_size // config.num_attention_heads
        values = (
            values.reshape(-1, 2, size // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
        )
    return {name: values}


def _plus_one(name, values, config):
    is_shifted = name.endswith("norm.weight") and "linear_attn" not in name
    return {name: values + 1 if is_shifted else values}


def _recurrent(name, values):
    if name.endswith("A_log"):
        values = -np.exp(values)
    return name.replace("dt_bias", "dt_proj.bias"), values.squeeze() if "conv" in name else values


def _qwen3_next(name, values, config):
    name, values = _recurrent(name, values)
    if "in_proj_qkvz" not in name:
        return _plus_one(name, values, config)
    groups = values.reshape(config.linear_num_key_heads, -1, config.hidden_size)
    key = config.linear_key_head_dim
    edges = [key, 2 * key, key + groups.shape[1] // 2]
    *qkv, z = (np.concatenate(part) for part in np.split(groups, edges, 1))
    return {name.replace("qkvz", "qkv"): np.concatenate(qkv), name.replace("qkvz", "z"): z}


def _qwen3_5(name, values, config):
    name, values = _recurrent(name, values)
    num_heads = config.linear_num_value_heads
    if "linear_attn" in name and "norm" not in name:
        heads = np.arange(num_heads).reshape(config.linear_num_key_heads, -1).T.flatten()
        is_wide = re.search("qkv|_z|conv|out_proj", name)
        size = config.linear_value_head_dim if is_wide else 1
        axis = int("out_proj" in name)
        start = values.shape[axis] - num_heads * size
        order = start + (heads[:, None] * size + np.arange(size)).flatten()
        values = values.take([*range(start), *order], axis)
    return _plus_one(name, values, config)


def _gemma4(name, values, config):
    layer = re.sub(r"model\.layers\.(\d+).*", r"blk.\1", name)
    if name.endswith("router.scale"):
        return {f"{layer}.ffn_gate_inp.scale": values}
    if name.endswith("per_expert_scale"):
        return {f"{layer}.ffn_down_exps.scale": values}
    return {name.removesuffix(".weight") + ".weight": values}


def _gpt2(name, values, config):
    return {name: values.T if ".c_" in name else values}


def _gpt_oss(name, values, config):
    if "sinks" in name:
        return {f"{name}.weight": values}
    if "experts" not in name:
        return {name: values}
    if name.endswith("_bias"):
        name = name.replace("_bias", ".bias")
    else:
        name, values = f"{name}.weight", values.swapaxes(1, 2)
    if "gate_up" not in name:
        return {name: values}
    gate, up = values[:, ::2], values[:, 1::2]
    return {name.replace("gate_up", "gate"): gate, name.replace("gate_up", "up"): up}


def _deepseek(name, values, config):
    if "kv_b_proj" not in name:
        return {name.replace("correction_bias", "correction.bias"): values}
    by_head = values.reshape(config.num_attention_heads, -1, config.kv_lora_rank)
    k, v = np.split(by_head, [config.qk_nope_head_dim], 1)
    return {name.replace("kv_b", "k_b"): k.swapaxes(1, 2), name.replace("kv_b", "v_b"): v}


def _lfm2(name, values, config):
    return dict([_recurrent(name, values)])


def _granite(name, values, config):
    name, values = _recurrent(name, values)
    if name.endswith(("A_log", ".D")):
        values = values[:, None]
    if "mamba.norm" in name:
        values = values.reshape(config.mamba_n_groups, -1)
    if not (found := re.match(r"model\.layers\.(\d+)\.(\w+)\.(in|out)put_linear", name)):
        return _permuted(name, values, config)
    shared = "_shexp" if config.num_local_experts else ""
    new = f"blk.{found[1]}.ffn_{{}}{shared if found[2] == 'shared_mlp' else '_exps'}.weight"
    if found[3] == "out":
        return {new.format("down"): values}
    return dict(zip(map(new.format, ("gate", "up")), np.split(values, 2, -2), strict=True))


_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 5}
_GEMMA_KEYS = {"attention.key_length": 32, "attention.sliding_window": 5}
_GEMMA3_ROPES = {
    FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
    SLIDING: {"rope_type": "default", "rope_theta": 50.0},
}
_GEMMA4 = {"head_dim": 32, "global_head_dim": 64, "sliding_window": 5, "num_hidden_layers": 4}
_GEMMA4 |= {"layer_types": [SLIDING, FULL] * 2, "final_logit_softcapping": 3.0}
_GEMMA4_KEYS = {
    "attention.key_length": 64,
    "attention.key_length_swa": 32,
    "attention.sliding_window": 5,
    "attention.sliding_window_pattern": [True, False] * 2,
    "rope.freq_base": 1e6,
    "final_logit_softcapping": 3.0,
}
_GEMMA4_FACTORS = (("rope_freqs.weight", [1] * 8 + [1e30] * 24),)
_SHORT = [1.0, 1.1, 1.3, 2.0, 2.5, 3.0]
_LONG = [1.0, 1.5, 2.0, 4.0, 8.0, 9.0]
_LONG_ROPE = {"rope_type": "longrope", "short_factor": _SHORT, "long_factor": _LONG}
_DELTA_NET = {"head_dim": 32, "layer_types": ["linear_attention", FULL]}
_DELTA_NET |= {"linear_num_key_heads": 2, "linear_key_head_dim": 32}
_DELTA_NET |= {"linear_num_value_heads": 6, "linear_value_head_dim": 32}
_DELTA_NET_KEYS = {"attention.key_length": 32, "rope.dimension_count": 8}
_DELTA_NET_KEYS |= {"full_attention_interval": 2, "ssm.conv_kernel": 4, "ssm.state_size": 32}
_DELTA_NET_KEYS |= {"ssm.group_count": 2, "ssm.time_step_rank": 6, "ssm.inner_size": 192}
_QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN_EXPERTS |= {"shared_expert_intermediate_size": 64}
_EXPERT_KEYS = {"expert_count": 5, "expert_used_count": 2, "expert_feed_forward_length": 32}
_QWEN_EXPERT_KEYS = _EXPERT_KEYS | {"expert_shared_feed_forward_length": 64}
_LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 64, "qk_rope_head_dim": 16}
_LATENT |= {"qk_nope_head_dim": 32, "v_head_dim": 48, "first_k_dense_replace": 1}
_LATENT |= {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LATENT |= {"routed_scaling_factor": 1.5, "scoring_func": "sigmoid"}
_LATENT_KEYS = _EXPERT_KEYS | {
    "attention.head_count_kv": 1,
    "attention.kv_lora_rank": 64,
    "attention.key_length": 80,
    "attention.value_length": 64,
    "attention.key_length_mla": 48,
    "attention.value_length_mla": 48,
    "rope.dimension_count": 16,
    "leading_dense_block_count": 1,
    "expert_count": 8,
    "expert_shared_count": 1,
    "expert_weights_scale": 1.5,
    "expert_weights_norm": True,
    "expert_gating_func": 2,
}
_GRANITE = {"attention_multiplier": 0.1, "embedding_multiplier": 3.0, "residual_multiplier": 0.5}
_GRANITE |= {"logits_scaling": 2.0, "shared_intermediate_size": 96, "mamba_n_heads": 4}
_GRANITE |= {"mamba_d_head": 32, "mamba_d_state": 16, "mamba_n_groups": 2}
_GRANITE_KEYS = {"attention.scale": 0.1, "embedding_scale": 3.0, "residual_scale": 0.5}
_GRANITE_KEYS |= {"logit_scale": 2.0, "expert_shared_feed_forward_length": 96}
_GRANITE_KEYS |= {"ssm.conv_kernel": 4, "ssm.state_size": 16, "ssm.group_count": 2}
_GRANITE_KEYS |= {"ssm.inner_size": 128, "ssm.time_step_rank": 4}
_DENSE = {"num_local_experts": 0, "num_experts_per_tok": 0}
_MAMBA_KEYS = _GRANITE_KEYS | {"attention.head_count_kv": [0, 2], "rope.scaling.finetuned": False}

CASES = {
    "mistral3": Case(
        "ministral3",
        {
            "head_dim": 16,
            "rope_parameters": YARN
            | {
                "original_max_position_embeddings": 4,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "llama_4_scaling_beta": 0.5,
            },
        },
        "mistral3",
        YARN_KEYS
        | {
            "rope.scaling.original_context_length": 4,
            "rope.scaling.yarn_log_multiplier": 1.0,
            "attention.temperature_scale": 0.5,
        },
        _permuted,
    ),
    "gemma2": Case(
        "gemma2",
        _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
        "gemma2",
        _GEMMA_KEYS | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
        _plus_one,
    ),
    "gemma3": Case(
        "gemma3_text",
        _GEMMA | {"num_hidden_layers": 6, "rope_parameters": _GEMMA3_ROPES},
        "gemma3",
        _GEMMA_KEYS
        | {"rope.freq_base": 1e5, "rope.freq_base_swa": 50.0, "rope.scaling.factor": 8.0},
        _plus_one,
    ),
    "gemma4": Case(
        "gemma4_text",
        _GEMMA4
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 160},
        "gemma4",
        _GEMMA4_KEYS
        | {"attention.shared_kv_layers": 2, "embedding_length_per_layer_input": 32}
        | {"feed_forward_length": [96, 96, 192, 192]},
        _gemma4,
        _GEMMA4_FACTORS,
    ),
    "gemma4 with experts": Case(
        "gemma4_text",
        _GEMMA4
        | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
        | {"num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 32}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
        "gemma4",
        _GEMMA4_KEYS | _EXPERT_KEYS | {"attention.head_count_kv": [2, 1] * 2},
        _gemma4,
        _GEMMA4_FACTORS,
    ),
    "phi3": Case(
        "phi3",
        {
            "original_max_position_embeddings": 100,
            "rope_parameters": _LONG_ROPE | {"partial_rotary_factor": 0.75},
        },
        "phi3",
        {
            "rope.dimension_count": 12,
            "rope.scaling.original_context_length": 100,
            "rope.scaling.attn_factor": 1.1406270,
        },
        extra=(("rope_factors_short.weight", _SHORT), ("rope_factors_long.weight", _LONG)),
    ),
    "gpt2": Case(
        "gpt2",
        {"n_ctx": 400},
        "gpt2",
        {"feed_forward_length": 256, "attention.layer_norm_epsilon": 1e-5}
        | dict.fromkeys(["attention.layer_norm_rms_epsilon", "attention.head_count_kv"]),
        _gpt2,
    ),
    "qwen3next": Case(
        "qwen3_next",
        _DELTA_NET | _QWEN_EXPERTS,
        "qwen3next",
        _DELTA_NET_KEYS | _QWEN_EXPERT_KEYS,
        _qwen3_next,
    ),
    "qwen35": Case("qwen3_5_text", _DELTA_NET, "qwen35", _DELTA_NET_KEYS, _qwen3_5),
    "qwen35moe": Case(
        "qwen3_5_moe_text",
        _DELTA_NET | _QWEN_EXPERTS,
        "qwen35moe",
        _DELTA_NET_KEYS | _QWEN_EXPERT_KEYS,
        _qwen3_5,
    ),
    "gpt-oss": Case(
        "gpt_oss",
        {"head_dim": 32, "sliding_window": 5, "rope_parameters": YARN | {"truncate": False}}
        | {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 32},
        "gpt-oss",
        _GEMMA_KEYS | YARN_KEYS | _EXPERT_KEYS,
        _gpt_oss,
    ),
    "deepseek2": Case(
        "deepseek_v3",
        _LATENT
        | {"q_lora_rank": None, "n_group": 4, "topk_group": 2}
        | {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
        "deepseek2",
        _LATENT_KEYS
        | YARN_KEYS
        | {"rope.scaling.yarn_log_multiplier": 0.07}
        | {"expert_group_count": 4, "expert_group_used_count": 2},
        _deepseek,
    ),
    "GLM-4.7-Flash": Case(
        "glm4_moe_lite",
        _LATENT | {"q_lora_rank": 32},
        "deepseek2",
        _LATENT_KEYS | {"attention.q_lora_rank": 32, "expert_group_count": 1},
        _deepseek,
    ),
    "lfm2": Case(
        "lfm2",
        {"layer_types": ["conv", FULL], "block_multiple_of": 32},
        "lfm2",
        {
            "attention.head_count_kv": [0, 2],
            "shortconv.l_cache": 3,
            "feed_forward_length": 64,
            "rope.freq_base": 1e6,
        },
        _lfm2,
    ),
    "granite": Case(
        "granitemoehybrid",
        _GRANITE | _DENSE | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
        "granite",
        _GRANITE_KEYS,
        _granite,
    ),
    "granitehybrid": Case(
        "granitemoehybrid",
        _GRANITE | _DENSE | {"layer_types": ["mamba", "attention"]},
        "granitehybrid",
        _MAMBA_KEYS,
        _granite,
    ),
    "granitehybrid with experts": Case(
        "granitemoehybrid",
        _GRANITE
        | {"layer_types": ["mamba", "attention"], "num_local_experts": 5, "intermediate_size": 32},
        "granitehybrid",
        _MAMBA_KEYS | {"expert_count": 5, "expert_used_count": 2},
        _granite,
    ),
}
_FUSIONS = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
_NEVER_ROUNDED = re.compile("norm|gate_inp|conv1d|conv.conv|position_embd|ssm_[ad]$|bias")


@functools.cache
def saved(case):
    """Gives the model's folder, and the model."""
    settings = copy.deepcopy(SIZES | CASES[case].settings)
    config = transformers.AutoConfig.for_model(CASES[case].model_type, **settings)
    model = randomised(transformers.AutoModelForCausalLM.from_config(config))
    for name, buffer in model.named_buffers():
        if name.endswith(("layer_scalar", "e_score_correction_bias")):
            buffer.uniform_(0.7, 1.0)
    folder = scratch()
    model.save_pretrained(folder)
    return folder, model


def tensors_of(case):
    """Gives the tensors that llama.cpp's converter makes of the model, by their names there."""
    folder, model = saved(case)
    _, _, architecture, _, change, extra = CASES[case]
    (number,) = (n for n, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, model.config.num_hidden_layers)
    tensors = {name: np.float32(values) for name, values in extra}
    for old, stored in _stacked(load_file(folder / "model.safetensors")).items():
        for name, values in change(old, stored, model.config).items():
            new = name if name.startswith("blk.") else names.get_name(name, (".weight", ".bias"))
            assert new, name
            tensors[new] = values
    return tensors


def fused(tensors, wanted=_FUSIONS):
    """Joins what the converter does with --fuse-qkv and --fuse-gate-up-exps, and for Qwen3.5."""
    tensors = dict(tensors)
    for whole in wanted:
        parts = _FUSIONS[whole]
        for first in [name for name in tensors if f".{parts[0]}." in name]:
            names = [first.replace(parts[0], part) for part in parts]
            if tensors.keys() >= set(names):
                pieces = [tensors.pop(name) for name in names]
                tensors[first.replace(parts[0], whole)] = np.concatenate(
                    pieces, int("_exps" in first)
                )
    return tensors


def write_case(path, case, types=lambda name: Type.F32, tensors=None, keys=(), extra=()):
    """Writes the model's file, with the type that `types` gives for each matrix's name."""
    architecture = CASES[case].architecture
    given = _common_keys(saved(case)[1].config) | CASES[case].keys | dict(keys)
    stored = {}
    for name, values in (tensors or tensors_of(case)).items():
        kind = Type.F32 if values.ndim == 1 or _NEVER_ROUNDED.search(name) else types(name)
        stored[name] = gguf.quantize(np.ascontiguousarray(values), kind), kind
    metadata = {f"{architecture}.{key}": value for key, value in given.items()}
    return write_raw(path, architecture, metadata, stored | dict(extra))


def _common_keys(config):
    settings = config.to_dict()
    return {
        "block_count": config.num_hidden_layers,
        "context_length": SIZES["max_position_embeddings"],
        "embedding_length": SIZES["hidden_size"],
        "feed_forward_length": settings.get("intermediate_size"),
        "attention.head_count": SIZES["num_attention_heads"],
        "attention.head_count_kv": SIZES["num_key_value_heads"],
        "attention.layer_norm_rms_epsilon": settings.get("rms_norm_eps", settings.get("norm_eps")),
    }


def _stacked(state):
    """Stacks the experts that a folder has one by one. There are fewer than ten."""
    stacks = {}
    for name, values in sorted(state.items()):
        stacks.setdefault(re.sub(r"experts\.\d", "experts", name), []).append(values)
    return {name: np.stack(each) if len(each) > 1 else each[0] for name, each in stacks.items()}
