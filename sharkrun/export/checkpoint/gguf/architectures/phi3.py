"""Phi-3, 3.5 and 4."""

from sharkrun.export.checkpoint.gguf import names, settings
from sharkrun.export.checkpoint.gguf.settings import Settings
from sharkrun.export.checkpoint.gguf.translation import Translation

_MODULES = names.NORMS | {
    "attn_qkv": "self_attn.qkv_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_up": "mlp.gate_up_proj",
    "ffn_down": "mlp.down_proj",
}


def phi3(file: Translation) -> Settings:
    keys = file.keys
    config = settings.sizes(file) | settings.heads(file)
    rotated = keys.integer("rope.dimension_count", config["head_dim"])
    context = config["max_position_embeddings"]
    config |= {
        "model_type": "phi3",
        "intermediate_size": keys.integer("feed_forward_length"),
        "sliding_window": settings.window(keys),
        "original_max_position_embeddings": keys.integer(
            "rope.scaling.original_context_length", context
        ),
        "partial_rotary_factor": settings.rotary_fraction(rotated, config["head_dim"]),
        "rope_theta": keys.number("rope.freq_base", 10_000),
        "rope_scaling": None,
    }
    if short_factors := file.top.take_factors("rope_factors_short.weight"):
        config["rope_scaling"] = {
            "rope_type": "longrope",
            "short_factor": short_factors,
            "long_factor": file.top.take_factors("rope_factors_long.weight"),
            "attention_factor": keys.number("rope.scaling.attn_factor", 1),
        }

    file.top.rename(names.EMBEDDING | names.FINAL_NORM | names.HEAD)
    for layer in file.layers():
        layer.join(["attn_q", "attn_k", "attn_v"], _MODULES["attn_qkv"])
        layer.rename(_MODULES)
    return config
