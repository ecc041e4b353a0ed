"""Qwen2 and 2.5, Qwen3, and Qwen3's mixture of experts."""

from collections.abc import Callable

from sharkrun.errors import require, require_integer
from sharkrun.export.config import Config
from sharkrun.export.models import limits
from sharkrun.export.models.args import ModelArgs, expert_counts, layer_windows, sliding_window
from sharkrun.export.nn.attention import Attention
from sharkrun.export.nn.decoder import CausalLM, DecoderLayer
from sharkrun.export.nn.experts import MixtureOfExperts, Router
from sharkrun.export.nn.mlp import GatedMLP
from sharkrun.export.nn.norms import QKNorm, RMSNorm


def qwen2(config: Config) -> CausalLM:
    windows = _windows(config)
    args = ModelArgs.read(config)

    def layer(name: str, window: int) -> DecoderLayer:
        norm = args.rms_norm(f"{name}.input_layernorm")
        attention = Attention(
            f"{name}.self_attn", norm, args.heads, rope=args.rope, window=window, qkv_bias=True
        )
        return DecoderLayer(attention, _mlp(args, name))

    return args.causal_lm(map(layer, args.layer_names, windows))


def qwen3(config: Config) -> CausalLM:
    windows = _windows(config)
    args = ModelArgs.read(config.defaults(head_dim=128))

    def layer(name: str, window: int) -> DecoderLayer:
        return DecoderLayer(_qwen3_attention(config, args, name, window), _mlp(args, name))

    return args.causal_lm(map(layer, args.layer_names, windows))


def qwen3_moe(config: Config) -> CausalLM:
    config = config.defaults(
        num_experts=config.get("num_local_experts", 128), num_experts_per_tok=8
    )
    _windows(config)  # Only for its checks: in this family, all layers have the same window.
    window = sliding_window(_with_window_switch(config))
    args = ModelArgs.read(config)
    num_experts, top_k = expert_counts(config, "num_experts", "num_experts_per_tok")
    expert_size = config.size("moe_intermediate_size", limits.MAX_WIDTH, 768)
    renormalise = config.flag("norm_topk_prob")
    is_sparse = sparse_layers(config)

    def layer(index: int, name: str) -> DecoderLayer:
        attention = _qwen3_attention(config, args, name, window)
        if not is_sparse(index):
            return DecoderLayer(attention, _mlp(args, name))
        norm = args.rms_norm(f"{name}.post_attention_layernorm")
        router = Router(f"{name}.mlp.gate", norm, num_experts, top_k, renormalise=renormalise)
        experts = MixtureOfExperts(
            f"{name}.mlp.experts", norm, router, expert_size, args.activation
        )
        return DecoderLayer(attention, experts)

    return args.causal_lm(layer(index, name) for index, name in enumerate(args.layer_names))


def sparse_layers(config: Config) -> Callable[[int], bool]:
    """Gives a function that says whether the layer with an index has experts."""
    step = config.size("decoder_sparse_step", limits.MAX_LAYERS, 1)
    dense_layers = config.get("mlp_only_layers", [])
    require(isinstance(dense_layers, list), "config.json's mlp_only_layers", dense_layers, "a list")
    return lambda index: index not in dense_layers and (index + 1) % step == 0


def _qwen3_attention(config: Config, args: ModelArgs, layer: str, window: int) -> Attention:
    name = f"{layer}.self_attn"
    query_norm = RMSNorm(f"{name}.q_norm", args.heads.head_dim, args.epsilon)
    key_norm = RMSNorm(f"{name}.k_norm", args.heads.head_dim, args.epsilon)
    return Attention(
        name,
        args.rms_norm(f"{layer}.input_layernorm"),
        args.heads,
        rope=args.rope,
        window=window,
        qk_norm=QKNorm(query_norm, key_norm),
        qkv_bias=config.flag("attention_bias"),
        out_bias=config.flag("attention_bias"),
    )


def _mlp(args: ModelArgs, layer: str) -> GatedMLP:
    norm = args.rms_norm(f"{layer}.post_attention_layernorm")
    return GatedMLP(f"{layer}.mlp", norm, args.intermediate_size, args.activation)


def _windows(config: Config) -> list[int]:
    config.refuse("dual_chunk_attention_config")
    first_sliding = config.get("max_window_layers", 28)
    require_integer("config.json's max_window_layers", first_sliding, 0, limits.MAX_LAYERS)
    return layer_windows(_with_window_switch(config), lambda index: index >= first_sliding)


def _with_window_switch(config: Config) -> Config:
    """Qwen's configs give a `sliding_window` even when `use_sliding_window` turns it off."""
    if config.flag("use_sliding_window"):
        return config.defaults(sliding_window=4096)
    return config.changed(sliding_window=None)
