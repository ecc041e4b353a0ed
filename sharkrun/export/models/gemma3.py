"""Gemma 3's text model: Gemma 2's layers, with QK norms and mostly sliding windows."""

from sharkrun.bundle.signature import MAX_CONTEXT
from sharkrun.export.config import Config
from sharkrun.export.models.args import ModelArgs, layer_windows
from sharkrun.export.models.gemma2 import gemma
from sharkrun.export.models.limits import ACTIVATIONS, MAX_LAYERS
from sharkrun.export.models.rope_scaling import read_rope
from sharkrun.export.nn.attention import Attention
from sharkrun.export.nn.decoder import CausalLM
from sharkrun.export.nn.norms import OffsetRMSNorm, QKNorm


def gemma3_text(config: Config) -> CausalLM:
    config = config.defaults(  # The larger models' configs leave these out.
        vocab_size=262_208,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        max_position_embeddings=131_072,
        sliding_window=4096,
        tie_word_embeddings=True,
    )
    config.refuse("attn_logit_softcapping")
    config.refuse("use_bidirectional_attention")
    full_config, sliding_config = _configs_by_layer_type(config)
    activation = config.one_of("hidden_activation", "gelu_pytorch_tanh", *ACTIVATIONS)
    args = ModelArgs.read(full_config.changed(hidden_act=activation))
    head_dim = args.heads.head_dim
    pattern = config.size("sliding_window_pattern", MAX_LAYERS, 6)
    config.size("sliding_window", MAX_CONTEXT)  # It may not be null.
    windows = layer_windows(config, lambda index: (index + 1) % pattern != 0)
    sliding_rope = read_rope(sliding_config, head_dim)
    query_scale = (head_dim / config.positive("query_pre_attn_scalar", 256)) ** 0.5

    def attention(name: str, window: int) -> Attention:
        query_norm = OffsetRMSNorm(f"{name}.self_attn.q_norm", head_dim, args.epsilon)
        key_norm = OffsetRMSNorm(f"{name}.self_attn.k_norm", head_dim, args.epsilon)
        return Attention(
            f"{name}.self_attn",
            OffsetRMSNorm(f"{name}.input_layernorm", args.hidden_size, args.epsilon),
            args.heads,
            rope=sliding_rope if window else args.rope,
            window=window,
            qk_norm=QKNorm(query_norm, key_norm, query_scale),
            qkv_bias=config.flag("attention_bias"),
            out_bias=config.flag("attention_bias"),
        )

    return gemma(config, args, map(attention, args.layer_names, windows))


def _configs_by_layer_type(config: Config) -> tuple[Config, Config]:
    """Gives the config with the full layers' rope settings, and with the sliding layers'."""
    if "rope_parameters" in config.settings:
        by_type = config.section("rope_parameters")
        full = by_type.section("full_attention").settings
        sliding = by_type.section("sliding_attention").settings
        if config.get("rope_scaling", {}):
            full |= config.section("rope_scaling").settings
        config = config.changed(rope_scaling=None)
        return config.changed(rope_parameters=full), config.changed(rope_parameters=sliding)
    config = config.assuming(rope_theta=1_000_000, rope_local_base_freq=10_000)
    return config, config.changed(rope_scaling=None, rope_theta=config.get("rope_local_base_freq"))
