"""Llama, Mistral and Mixtral, all of which llama.cpp calls "llama", and Mistral 3."""

from functools import partial

from sharkrun.export.checkpoint.gguf import names, settings, views
from sharkrun.export.checkpoint.gguf.names import Scope
from sharkrun.export.checkpoint.gguf.settings import Settings
from sharkrun.export.checkpoint.gguf.translation import Translation


def llama(file: Translation) -> Settings:
    config = settings.transformer(file) | {"model_type": "llama"}
    num_experts, top_k = settings.experts(file.keys)
    window = settings.window(file.keys)
    if num_experts:
        config |= {"model_type": "mixtral", "sliding_window": window}
        config |= {"num_local_experts": num_experts, "num_experts_per_tok": top_k}
    elif window:
        config |= {"model_type": "mistral", "sliding_window": window}
    if file.has(r"ffn_.*\.bias"):
        config["mlp_bias"] = True

    file.top.rename(names.EMBEDDING | names.FINAL_NORM | names.HEAD)
    for layer in file.layers():
        permuted_attention(layer, config)
        layer.rename(names.NORMS)
        if num_experts:
            layer.rename({"ffn_gate_inp": "block_sparse_moe.gate"})
            layer.experts("block_sparse_moe.experts", num_experts, ("w1", "w3", "w2"))
        else:
            layer.rename(names.mlp())
    return config


def mistral3(file: Translation) -> Settings:
    """Mistral Small 3, and Ministral 3, whose queries grow with the logarithm of the position."""
    config = llama(file)
    if config["model_type"] == "llama":
        config |= {"model_type": "mistral", "sliding_window": None}
    yarn = config["rope_scaling"]
    if yarn is None or yarn["rope_type"] != "yarn":
        return config
    if strength := file.keys.number("rope.scaling.yarn_log_multiplier", 0):
        yarn |= {"mscale": 1.0, "mscale_all_dim": strength}
    if beta := file.keys.number("attention.temperature_scale", 0):
        yarn["llama_4_scaling_beta"] = beta
        config["model_type"] = "ministral3"
    return config


def permuted_attention(layer: Scope, config: Settings) -> None:
    """Renames attention whose q and k the converter has reordered for llama.cpp's RoPE."""
    settings.split_qkv(layer, config)
    layer.rename(names.QUERY_KEY, partial(views.rotary_halves, head_dim=config["head_dim"]))
    layer.rename(names.ATTENTION)
