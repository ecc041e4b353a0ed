"""Granite 4. llama.cpp calls one that has no Mamba-2 layer "granite" or "granitemoe"."""

from sharkrun.export.checkpoint.gguf import names, settings, views
from sharkrun.export.checkpoint.gguf.architectures.llama import permuted_attention
from sharkrun.export.checkpoint.gguf.metadata import Metadata
from sharkrun.export.checkpoint.gguf.names import Scope
from sharkrun.export.checkpoint.gguf.settings import Settings
from sharkrun.export.checkpoint.gguf.translation import Translation


def granite(file: Translation) -> Settings:
    keys = file.keys
    num_kv_heads, has_attention = settings.hybrid_kv_heads(file)
    config = settings.transformer(file, num_kv_heads)
    num_experts, top_k = settings.experts(keys)
    # In a dense model, the shared MLP is the only one.
    default_shared_size = None if num_experts else config["intermediate_size"]
    has_rope = keys.one_of("rope.scaling.finetuned", True, False)  # The key's meaning here.
    config |= _mamba_sizes(keys, config["hidden_size"]) if "ssm.inner_size" in keys else {}
    config |= {
        "model_type": "granitemoehybrid",
        "layer_types": [settings.FULL if each else "linear_attention" for each in has_attention],
        "position_embedding_type": "rope" if has_rope else "nope",
        "num_local_experts": num_experts,
        "num_experts_per_tok": top_k,
        "shared_intermediate_size": keys.integer(
            "expert_shared_feed_forward_length", default_shared_size
        ),
        "attention_multiplier": keys.number("attention.scale", 0) or config["head_dim"] ** -0.5,
        "embedding_multiplier": keys.number("embedding_scale", 0) or 1.0,
        "residual_multiplier": keys.number("residual_scale", 0) or 1.0,
        "logits_scaling": keys.number("logit_scale", 0) or 1.0,
        "mamba_conv_bias": file.has(r"ssm_conv1d\.bias"),
        "mamba_proj_bias": file.has(r"ssm_in\.bias"),
    }

    file.top.rename(names.EMBEDDING | names.FINAL_NORM | names.HEAD)
    shared = "_shexp" if num_experts else ""
    for layer in file.layers():
        permuted_attention(layer, config)
        _mamba(layer)
        layer.join([f"ffn_gate{shared}", f"ffn_up{shared}"], "shared_mlp.input_linear")
        layer.rename(names.NORMS | {f"ffn_down{shared}": "shared_mlp.output_linear"})
        if num_experts:
            layer.rename({"ffn_gate_inp": "block_sparse_moe.router.layer"})
            layer.experts("block_sparse_moe.experts", num_experts)
    return config


def _mamba_sizes(keys: Metadata, hidden_size: int) -> Settings:
    inner_size = keys.integer("ssm.inner_size")
    num_heads = keys.integer("ssm.time_step_rank")
    return {
        "mamba_expand": inner_size // hidden_size,
        "mamba_n_heads": num_heads,
        "mamba_d_head": inner_size // num_heads,
        "mamba_n_groups": keys.integer("ssm.group_count"),
        "mamba_d_state": keys.integer("ssm.state_size"),
        "mamba_d_conv": keys.integer("ssm.conv_kernel"),
    }


def _mamba(layer: Scope) -> None:
    layer.rename({"ssm_in": "mamba.in_proj", "ssm_out": "mamba.out_proj"})
    layer.rename({"ssm_conv1d": "mamba.conv1d"}, views.as_convolution)
    layer.rename({"ssm_a": "mamba.A_log"}, views.log_of_negated)
    vectors = {"ssm_dt.bias": "mamba.dt_bias", "ssm_d": "mamba.D", "ssm_norm": "mamba.norm"}
    layer.rename(vectors, views.flattened)
