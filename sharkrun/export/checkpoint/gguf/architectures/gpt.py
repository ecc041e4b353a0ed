"""GPT-2 and gpt-oss."""

from sharkrun.export.checkpoint.gguf import names, settings, views
from sharkrun.export.checkpoint.gguf.settings import Settings
from sharkrun.export.checkpoint.gguf.translation import Translation

_GPT2_TOP = names.HEAD | {
    "token_embd.weight": "transformer.wte.weight",
    "position_embd.weight": "transformer.wpe.weight",
    "output_norm": "transformer.ln_f",
}
_GPT2_MATRICES = {
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}
_GPT_OSS_MODULES = names.ATTENTION | {
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "attn_sinks.weight": "self_attn.sinks",
    "ffn_gate_inp": "mlp.router",
}


def gpt2(file: Translation) -> Settings:
    keys = file.keys
    file.top.rename(_GPT2_TOP)
    for layer in file.layers("transformer.h"):
        layer.rename({"attn_norm": "ln_1", "ffn_norm": "ln_2"})
        layer.rename(_GPT2_MATRICES, views.transposed)
    return {
        "model_type": "gpt2",
        "vocab_size": keys.integer("vocab_size", file.shapes["token_embd.weight"][0]),
        "n_embd": keys.integer("embedding_length"),
        "n_inner": keys.integer("feed_forward_length"),
        "n_layer": file.num_layers,
        "n_head": keys.integer("attention.head_count"),
        "n_positions": keys.integer("context_length"),
        "layer_norm_epsilon": keys.number("attention.layer_norm_epsilon"),
        "tie_word_embeddings": "output.weight" not in file.shapes,
    }


def gpt_oss(file: Translation) -> Settings:
    keys = file.keys
    num_experts, top_k = settings.required_experts(keys)
    # The published models turn YaRN's truncation off, which older files do not record.
    config = settings.sizes(file) | settings.heads(file) | settings.rope(file, truncates=False)
    keys.one_of("rope.dimension_count", config["head_dim"])
    config |= {
        "model_type": "gpt_oss",
        "intermediate_size": keys.integer(
            "expert_feed_forward_length", keys.integer("feed_forward_length")
        ),
        "num_local_experts": num_experts,
        "num_experts_per_tok": top_k,
        "sliding_window": keys.integer("attention.sliding_window"),
        "layer_types": settings.layer_types(file, period=2),
    }

    file.top.rename(names.EMBEDDING | names.FINAL_NORM | names.HEAD)
    for layer in file.layers():
        settings.split_qkv(layer, config)
        layer.rename(_GPT_OSS_MODULES)
        layer.experts("mlp.experts", num_experts)
    return config
