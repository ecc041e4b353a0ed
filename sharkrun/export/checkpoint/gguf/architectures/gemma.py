"""Gemma 2, 3 and 4."""

from sharkrun.errors import require
from sharkrun.export.checkpoint.gguf import names, settings, views
from sharkrun.export.checkpoint.gguf.metadata import Metadata
from sharkrun.export.checkpoint.gguf.settings import Settings
from sharkrun.export.checkpoint.gguf.translation import Translation

_NORMS = names.HEAD_NORMS | {
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_PER_LAYER_TABLES = {
    "per_layer_token_embd.weight": "model.embed_tokens_per_layer.weight",
    "per_layer_model_proj.weight": "model.per_layer_model_projection.weight",
    "per_layer_proj_norm.weight": "model.per_layer_projection_norm.weight",
}
_PER_LAYER_INPUT = {
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_BESIDE_EXPERTS = {
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}
_UNROTATED = 1e29  # The converter stops a frequency by dividing it by more than this.


def gemma2(file: Translation) -> Settings:
    keys = file.keys
    return _before_gemma4(file, layers_at_27b=46) | {
        "model_type": "gemma2",
        "sliding_window": keys.integer("attention.sliding_window", 4096),
        "layer_types": settings.layer_types(file, period=2),
        "attn_logit_softcapping": keys.number("attn_logit_softcapping", 50) or None,
        "final_logit_softcapping": keys.number("final_logit_softcapping", 30) or None,
    }


def gemma3(file: Translation) -> Settings:
    config = _before_gemma4(file, layers_at_27b=62)
    window = settings.window(file.keys)
    full_rope = config.pop("rope_scaling") or {"rope_type": "default"}
    full_rope["rope_theta"] = config.pop("rope_theta")
    return config | {
        "model_type": "gemma3_text",
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": settings.layer_types(file, period=6 if window else 1),
        "rope_parameters": _ropes(file.keys, full_rope),
        "final_logit_softcapping": file.keys.number("final_logit_softcapping", 0) or None,
    }


def gemma4(file: Translation) -> Settings:
    keys = file.keys
    config: Settings = settings.sizes(file) | {
        "model_type": "gemma4_text",
        "sliding_window": keys.integer("attention.sliding_window"),
        "layer_types": settings.layer_types(file, period=6),
        "num_kv_shared_layers": keys.integer(
            "attention.shared_kv_layers", 0, 0, file.num_layers - 1
        ),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 30) or None,
        "hidden_size_per_layer_input": keys.integer("embedding_length_per_layer_input", 0, low=0),
    }
    first_shared = file.num_layers - config["num_kv_shared_layers"]
    config |= _gemma4_attention(file, config, first_shared)
    config |= _gemma4_feed_forward(file, first_shared)

    file.top.rename(names.EMBEDDING | names.FINAL_NORM | names.HEAD)
    modules = names.ATTENTION | _NORMS | names.mlp() | {"layer_output_scale.weight": "layer_scalar"}
    if config["hidden_size_per_layer_input"]:
        table_shape = file.shapes.get("per_layer_token_embd.weight", (config["vocab_size"],))
        config["vocab_size_per_layer_input"] = table_shape[0]
        file.top.rename(_PER_LAYER_TABLES)
        modules |= _PER_LAYER_INPUT
    for layer in file.layers():
        layer.rename(modules)
        if config["enable_moe_block"]:
            layer.rename(_BESIDE_EXPERTS)
            layer.experts("experts", config["num_experts"])
    return config


def _before_gemma4(file: Translation, layers_at_27b: int) -> Settings:
    """Reads what Gemma 2 and 3 share, and renames their tensors."""
    config = settings.transformer(file)
    # No key gives the queries' scale. Only the 27B models have an unusual one, and llama.cpp knows
    # them by their depth.
    config["query_pre_attn_scalar"] = config["head_dim"]
    if file.num_layers == layers_at_27b:
        config["query_pre_attn_scalar"] = config["hidden_size"] // config["num_attention_heads"]

    file.top.rename(names.EMBEDDING | names.HEAD)
    file.top.rename(names.FINAL_NORM, views.less_one)
    for layer in file.layers():
        settings.split_qkv(layer, config)
        layer.rename(names.ATTENTION | names.mlp())
        layer.rename(_NORMS, views.less_one)
    return config


def _ropes(keys: Metadata, full: Settings) -> Settings:
    sliding = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", 10_000)}
    return {settings.FULL: full, settings.SLIDING: sliding}


def _gemma4_attention(file: Translation, config: Settings, first_shared: int) -> Settings:
    """Reads the heads of sliding and of full layers, and splits any fused q, k and v."""
    keys = file.keys
    types = config["layer_types"]
    key = "attention.head_count_kv"
    counts = file.per_layer(key)

    def heads(layer_type: str, suffix: str) -> Settings:
        head_dim = keys.integer(f"attention.key_length{suffix}")
        keys.one_of(f"attention.value_length{suffix}", head_dim)
        keys.one_of(f"rope.dimension_count{suffix}", head_dim)
        of_type = (count for count, each in zip(counts, types, strict=True) if each == layer_type)
        return {"head_dim": head_dim, "num_key_value_heads": keys.same_in(key, of_type, counts[0])}

    by_type = {
        settings.SLIDING: heads(settings.SLIDING, "_swa"),
        settings.FULL: heads(settings.FULL, ""),
    }
    has_keys_as_values = False
    for index, (layer, layer_type) in enumerate(zip(file.layers(), types, strict=True)):
        settings.split_qkv(layer, config | by_type[layer_type])
        if index >= first_shared:
            layer.drop("attn_k", "attn_v", "attn_k_norm")
        elif layer_type == settings.FULL and "attn_v.weight" not in layer:
            has_keys_as_values = True
    full = by_type[settings.FULL]
    return by_type[settings.SLIDING] | {
        "global_head_dim": full["head_dim"],
        "num_global_key_value_heads": full["num_key_value_heads"],
        "attention_k_eq_v": has_keys_as_values,
        "rope_parameters": _ropes(keys, _proportional_rope(file, full["head_dim"])),
    }


def _proportional_rope(file: Translation, head_dim: int) -> Settings:
    """Reads the full layers' RoPE, in which only the first frequencies turn."""
    factors = file.top.take_factors("rope_freqs.weight") or []
    num_turning = factors.count(1)
    is_valid = 2 * len(factors) == head_dim and all(f > _UNROTATED for f in factors[num_turning:])
    require(is_valid, "rope_freqs.weight", factors, f"{head_dim // 2} numbers: ones, and then 1e30")
    return {
        "rope_type": "proportional",
        "rope_theta": file.keys.number("rope.freq_base", 10_000),
        "partial_rotary_factor": settings.rotary_fraction(2 * num_turning, head_dim),
    }


def _gemma4_feed_forward(file: Translation, first_shared: int) -> Settings:
    keys = file.keys
    widths = file.per_layer("feed_forward_length")
    width = keys.same_in("feed_forward_length", widths[:first_shared], widths[0])
    shared_width = keys.same_in("feed_forward_length", widths[first_shared:], width)
    num_experts, top_k = settings.experts(keys)
    expert_width = keys.integer("expert_feed_forward_length", 0, low=0)
    config: Settings = {
        "intermediate_size": width,
        "use_double_wide_mlp": shared_width == 2 * width,
        "enable_moe_block": num_experts > 0,
    }
    if num_experts:
        config |= {"num_experts": num_experts, "top_k_experts": top_k}
        config["moe_intermediate_size"] = expert_width
    return config
