"""LFM2: short convolutions, with attention in a few layers."""

from sharkrun.errors import require
from sharkrun.export.config import Config
from sharkrun.export.models import limits
from sharkrun.export.models.args import FULL, ModelArgs, convolution_taps, layer_types
from sharkrun.export.nn.attention import Attention
from sharkrun.export.nn.decoder import CausalLM, DecoderLayer, Mixer
from sharkrun.export.nn.mlp import GatedMLP
from sharkrun.export.nn.norms import QKNorm, RMSNorm
from sharkrun.export.nn.short_convolution import ShortConvolution

_CONVOLUTION = "conv"


def lfm2(config: Config) -> CausalLM:
    config = config.defaults(conv_L_cache=3, block_ffn_dim_multiplier=1.0)
    config = config.changed(
        intermediate_size=_mlp_width(config),
        rms_norm_eps=config.positive("norm_eps", 1e-5),
        tie_word_embeddings=config.flag("tie_embedding", config.flag("tie_word_embeddings", True)),
    )
    args = ModelArgs.read(config)
    attending = config.get("full_attn_idxs", [*range(args.num_layers)])
    require(isinstance(attending, list), "config.json's full_attn_idxs", attending, "a list")
    types = layer_types(
        config, (FULL, _CONVOLUTION), lambda index: FULL if index in attending else _CONVOLUTION
    )

    def mixer(layer: str, kind: str) -> Mixer:
        norm = args.rms_norm(f"{layer}.operator_norm")
        if kind == _CONVOLUTION:
            taps = convolution_taps(config, "conv_L_cache")
            return ShortConvolution(f"{layer}.conv", norm, taps, bias=config.flag("conv_bias"))
        name = f"{layer}.self_attn"
        query_norm = RMSNorm(f"{name}.q_layernorm", args.heads.head_dim, args.epsilon)
        key_norm = RMSNorm(f"{name}.k_layernorm", args.heads.head_dim, args.epsilon)
        qk_norm = QKNorm(query_norm, key_norm)
        return Attention(
            name, norm, args.heads, rope=args.rope, qk_norm=qk_norm, out_name="out_proj"
        )

    def layer(name: str, kind: str) -> DecoderLayer:
        mlp = GatedMLP(
            f"{name}.feed_forward",
            args.rms_norm(f"{name}.ffn_norm"),
            args.intermediate_size,
            "silu",
            gate_up_names=("w1", "w3"),
            down_name="w2",
        )
        return DecoderLayer(mixer(name, kind), mlp)

    layers = map(layer, args.layer_names, types)
    return args.causal_lm(layers, final_norm=args.rms_norm("model.embedding_norm"))


def _mlp_width(config: Config) -> int:
    """The config gives an ungated MLP's width, unless it says otherwise."""
    key = "block_ff_dim" if "block_ff_dim" in config.settings else "intermediate_size"
    width = config.size(key, limits.MAX_WIDTH)
    if not config.flag("block_auto_adjust_ff_dim", True):
        return width
    width = 2 * width // 3
    if "block_ffn_dim_multiplier" not in config.settings:
        return width
    width = int(config.positive("block_ffn_dim_multiplier") * width)
    return width + -width % config.size("block_multiple_of", limits.MAX_WIDTH, 256)
