"""DeepSeek V3, and the models that compute as it does, such as GLM-4.7-Flash."""

from sharkrun.errors import SharkrunError
from sharkrun.export.checkpoint.gguf import names, settings
from sharkrun.export.checkpoint.gguf.settings import Settings
from sharkrun.export.checkpoint.gguf.translation import Translation

_MODULES = (
    names.NORMS
    | names.mlp()
    | names.mlp("mlp.shared_experts", "_shexp")
    | {
        "attn_q": "self_attn.q_proj",
        "attn_q_a": "self_attn.q_a_proj",
        "attn_q_a_norm": "self_attn.q_a_layernorm",
        "attn_q_b": "self_attn.q_b_proj",
        "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
        "attn_kv_a_norm": "self_attn.kv_a_layernorm",
        "attn_output": "self_attn.o_proj",
        "ffn_gate_inp": "mlp.gate",
        "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    }
)
_BY_HEAD = {"attn_k_b": "self_attn.k_b_proj.{}", "attn_v_b": "self_attn.v_b_proj.{}"}
_SIGMOID = 2
_MAX_HEADS = 1024


def deepseek2(file: Translation) -> Settings:
    config = settings.sizes(file) | settings.rope(file) | _latent_attention(file) | _experts(file)
    config["model_type"] = "deepseek_v3"
    yarn = config["rope_scaling"]
    # The key holds a tenth of mscale_all_dim. As in llama.cpp, mscale is taken to equal that.
    strength = round(10 * file.keys.number("rope.scaling.yarn_log_multiplier", 0), 6)
    if strength and yarn and yarn["rope_type"] == "yarn":
        yarn |= {"mscale": strength, "mscale_all_dim": strength}

    file.top.rename(names.EMBEDDING | names.FINAL_NORM | names.HEAD)
    for layer in file.layers():
        layer.rename(_MODULES)
        layer.experts("mlp.experts", config["n_routed_experts"])
        if config["split_kv_b_proj"]:
            layer.unstack(_BY_HEAD, config["num_attention_heads"])
        else:
            layer.rename({"attn_kv_b": "self_attn.kv_b_proj"})
        layer.drop("attn_kv_b", *_BY_HEAD)  # Some files have both forms.
    return config


def _latent_attention(file: Translation) -> Settings:
    """Reads the heads' sizes. Newer files give the latent as one KV head, and add `_mla` keys."""
    keys = file.keys
    num_heads = keys.integer("attention.head_count", high=_MAX_HEADS)
    rank = keys.integer("attention.kv_lora_rank")
    rope_dim = keys.integer("rope.dimension_count")
    is_split = "attention.key_length_mla" in keys
    suffix = "_mla" if is_split else ""
    if is_split:
        keys.one_of("attention.key_length", rank + rope_dim)
        keys.one_of("attention.value_length", rank)
    keys.one_of("attention.head_count_kv", 1 if is_split else num_heads)
    return {
        "num_key_value_heads": num_heads,
        "q_lora_rank": keys.integer("attention.q_lora_rank", 0, low=0) or None,
        "kv_lora_rank": rank,
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": keys.integer(f"attention.key_length{suffix}") - rope_dim,
        "v_head_dim": keys.integer(f"attention.value_length{suffix}"),
        "rope_interleave": True,
        "split_kv_b_proj": is_split,
    }


def _experts(file: Translation) -> Settings:
    keys = file.keys
    # A file may leave the gating function out. Only the models with a sigmoid have this bias.
    gating = keys.get("expert_gating_func", 0) or (_SIGMOID if file.has("exp_probs_b") else 0)
    if gating != _SIGMOID:
        raise SharkrunError(
            "its routers do not use a sigmoid (deepseek2.expert_gating_func), as DeepSeek V3's do: "
            "use another model"
        )
    if "expert_group_count" not in keys:
        file.notes.append(
            "The file does not say how experts are grouped, so they are chosen from one group, as "
            "in llama.cpp. If the model's n_group is not 1, convert it again"
        )
    num_experts, top_k = settings.required_experts(keys)
    return {
        "intermediate_size": keys.integer("feed_forward_length"),
        "first_k_dense_replace": keys.integer("leading_dense_block_count", 0, low=0),
        "n_routed_experts": num_experts,
        "num_experts_per_tok": top_k,
        "moe_intermediate_size": keys.integer("expert_feed_forward_length"),
        "n_shared_experts": keys.integer("expert_shared_count", low=0),
        "n_group": keys.integer("expert_group_count", 1, low=0) or 1,
        "topk_group": keys.integer("expert_group_used_count", 1, low=0) or 1,
        "routed_scaling_factor": keys.number("expert_weights_scale", 1) or 1.0,
        "norm_topk_prob": keys.one_of("expert_weights_norm", False, True),
    }
