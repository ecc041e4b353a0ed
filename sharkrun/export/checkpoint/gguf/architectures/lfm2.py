"""LFM2: attention in a few layers, and short convolutions in the rest."""

from sharkrun.export.checkpoint.gguf import names, settings, views
from sharkrun.export.checkpoint.gguf.settings import Settings
from sharkrun.export.checkpoint.gguf.translation import Translation

_MODULES = names.ATTENTION | {
    "attn_output": "self_attn.out_proj",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    "attn_norm": "operator_norm",
    "shortconv.in_proj": "conv.in_proj",
    "shortconv.out_proj": "conv.out_proj",
    "ffn_norm": "ffn_norm",
    "ffn_gate": "feed_forward.w1",
    "ffn_up": "feed_forward.w3",
    "ffn_down": "feed_forward.w2",
}


def lfm2(file: Translation) -> Settings:
    num_kv_heads, has_attention = settings.hybrid_kv_heads(file)
    config = settings.transformer(file, num_kv_heads)
    config["norm_eps"] = config.pop("rms_norm_eps")
    config |= {
        "model_type": "lfm2",
        "layer_types": [settings.FULL if each else "conv" for each in has_attention],
        "conv_L_cache": file.keys.integer("shortconv.l_cache"),
        "conv_bias": file.has(r"shortconv.*\.bias"),
        "block_auto_adjust_ff_dim": False,  # The converter has adjusted the width.
    }

    final_norm = {"token_embd_norm.weight": "model.embedding_norm.weight"}
    file.top.rename(names.EMBEDDING | final_norm | names.HEAD)
    for layer in file.layers():
        settings.split_qkv(layer, config)
        layer.rename(_MODULES)
        layer.rename({"shortconv.conv": "conv.conv"}, views.as_convolution)
    return config
