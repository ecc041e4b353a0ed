"""A small random model of each family, and adapters for them, saved by transformers and PEFT."""

import copy
import functools

import torch
import transformers

from sharkrun.export.options import ExportOptions
from sharkrun.export.pipeline import export
from tests.support import TINY, scratch, shared

SIZES = {name: value for name, value in TINY.items() if "bias" not in name} | {"pad_token_id": 0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 100}
LONG = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.3, 2.0, 2.5, 3.0]}
LONG |= {"long_factor": [1.0, 1.5, 2.0, 4.0, 8.0, 9.0], "partial_rotary_factor": 0.67}
SLIDING = {"use_sliding_window": True, "sliding_window": 13}
GEMMA_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 13,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "global_head_dim": 32,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "vocab_size_per_layer_input": SIZES["vocab_size"],
    "hidden_size_per_layer_input": 10,
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 24,
    "final_logit_softcapping": 3.0,
}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
}
QWEN_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
QWEN_EXPERTS |= {"shared_expert_intermediate_size": 40}
LATENT = {"num_key_value_heads": 4, "head_dim": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 12}
LATENT |= {"kv_lora_rank": 26, "v_head_dim": 18, "moe_intermediate_size": 24}
LATENT |= {"n_routed_experts": 12, "num_experts_per_tok": 3}
GRANITE = {
    "layer_types": ["linear_attention", "full_attention"],
    "mamba_n_heads": 8,
    "mamba_n_groups": 2,
    "mamba_d_state": 10,
    "mamba_chunk_size": 16,
    "mamba_proj_bias": True,
    "num_local_experts": 5,
    "shared_intermediate_size": 40,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.1,
    "logits_scaling": 2.0,
}
FAMILIES = {
    "llama": {"rope_parameters": YARN | {"rope_theta": 1e4}, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 13},
    "qwen2": SLIDING | {"max_window_layers": 1},
    "qwen3": {"attention_bias": True},
    "phi3": {
        "head_dim": 18,
        "rope_parameters": LONG,
        "original_max_position_embeddings": 200,
        "sliding_window": 131,
    },
    "gemma3_text": {
        "sliding_window": 13,
        "layer_types": ["sliding_attention", "full_attention"],
        "query_pre_attn_scalar": 40,
        "rope_parameters": GEMMA_ROPES,
    },
    "gpt2": {"n_inner": 100, "bos_token_id": 0, "eos_token_id": 0},
    "mixtral": {"num_local_experts": 4, "sliding_window": 13},
    "qwen3_moe": SLIDING
    | {"num_hidden_layers": 3, "mlp_only_layers": [1], "moe_intermediate_size": 40}
    | {"num_experts": 19, "num_experts_per_tok": 3},
    "ministral3": {"rope_parameters": YARN | {"rope_theta": 1e4, "llama_4_scaling_beta": 0.3}},
    "gemma2": {"sliding_window": 13, "query_pre_attn_scalar": 40}
    | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma4_text": GEMMA4,
    "gpt_oss": {"sliding_window": 13, "num_local_experts": 5, "num_experts_per_tok": 2}
    | {"rope_parameters": YARN | {"rope_theta": 1e4, "truncate": False}},
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | QWEN_EXPERTS,
    "qwen3_next": DELTA_NET | QWEN_EXPERTS | {"mlp_only_layers": [0], "norm_topk_prob": False},
    "deepseek_v3": LATENT
    | {"q_lora_rank": 20, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
    | {"rope_parameters": YARN | {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 0.7}},
    "glm4_moe_lite": LATENT | {"q_lora_rank": None, "rope_interleave": False},
    "lfm2": {"layer_types": ["conv", "full_attention"], "conv_bias": True, "block_multiple_of": 8},
    "granitemoehybrid": GRANITE,
}


def randomised(model):
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        mean = 1 if is_gain else 0
        parameter.data = torch.randn_like(parameter) * 0.15 + mean
    for name, buffer in model.named_buffers():
        if name.endswith(("layer_scalar", "e_score_correction_bias")):
            buffer += torch.randn_like(buffer) * 0.15
    return model.eval()


def make_model(family, **changes):
    settings = copy.deepcopy(SIZES | FAMILIES[family] | changes)
    config = transformers.AutoConfig.for_model(family, **settings)
    torch.manual_seed(0)
    return randomised(transformers.AutoModelForCausalLM.from_config(config))


@functools.cache
def saved(family):
    model = make_model(family)
    folder = scratch()
    model.save_pretrained(folder)
    return folder, model


def bundle(family, target="cpu"):
    def make(vmfb):
        export(ExportOptions(str(saved(family)[0]), target, "f32", "f32"), vmfb)

    return shared((family, target), make)


def lora_modules(family):
    """Names every linear layer that takes LoRA: all but experts, routers and `kv_b_proj`."""
    if family == "gpt2":
        return "all-linear"
    layers = saved(family)[1].named_modules()
    names = {name.split(".")[-1] for name, each in layers if isinstance(each, torch.nn.Linear)}
    names -= {"lm_head", "kv_b_proj", "proj"}
    if family in ("qwen3_moe", "qwen3_next", "deepseek_v3", "glm4_moe_lite"):
        names -= {"gate_proj", "up_proj", "down_proj"}  # PEFT takes these to mean the experts too.
    return sorted(names)


def save_adapter(model, folder, seed=0, dtype=torch.float32, **settings):
    """Saves a random adapter and gives PEFT's model. PEFT's own starting values have no effect."""
    import peft

    settings = {"target_modules": "all-linear", "task_type": "CAUSAL_LM"} | settings
    settings = copy.deepcopy(settings)  # PEFT edits the lists that it is given.
    adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**settings)).eval()
    torch.manual_seed(seed)
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            # In place, since tied matrices share their memory.
            parameter.data = parameter.data.copy_(torch.randn_like(parameter) * 0.06).to(dtype)
        elif parameter.requires_grad:  # A saved module, or some tokens' rows.
            parameter.data += torch.randn_like(parameter) * 0.06
    adapted.save_pretrained(folder)
    return adapted.float()
