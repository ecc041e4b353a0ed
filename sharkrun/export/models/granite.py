"""Granite 4's hybrid: Mamba-2, with attention in a few layers, and optionally experts."""

import functools
import math

from torch import Tensor

from sharkrun.errors import require
from sharkrun.export.config import Config
from sharkrun.export.models import limits
from sharkrun.export.models.args import (
    FULL,
    LINEAR,
    ModelArgs,
    convolution_taps,
    expert_counts,
    layer_types,
    matrix_shape,
)
from sharkrun.export.nn.attention import Attention
from sharkrun.export.nn.context import ForwardContext
from sharkrun.export.nn.decoder import CausalLM, DecoderLayer, Mixer, Sublayer
from sharkrun.export.nn.experts import MixtureOfExperts, Router, WithSharedExpert
from sharkrun.export.nn.mamba import Mamba2
from sharkrun.export.nn.mlp import GatedMLP
from sharkrun.export.nn.norms import RMSNorm, ScaledRMSNorm
from sharkrun.export.ops import Op
from sharkrun.export.per_token import per_token

_DEFAULTS = {
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "shared_intermediate_size": 1024,
    "mamba_n_heads": 128,
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
}
_MAMBA_TYPES = (LINEAR, "mamba")
_ATTENTION_TYPES = (FULL, "attention")
_NO_STEP_LIMITS = ([0, math.inf], [0, {"__float__": "Infinity"}], (0, math.inf))


class GraniteLayer(DecoderLayer):
    """A layer that scales each half's output before it joins the residual stream."""

    def __init__(self, mixer: Mixer, feed_forward: Sublayer, add_scaled: Op) -> None:
        super().__init__(mixer, feed_forward)
        self.add_scaled = add_scaled

    def add_mixer(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self.add_scaled(x, self.mixer(x, context, None))

    def add_feed_forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self.add_scaled(x, self.feed_forward(x, context, None))


def granitemoehybrid(config: Config) -> CausalLM:
    config = config.defaults(**_DEFAULTS)
    has_rope = config.one_of("position_embedding_type", "nope", "rope") == "rope"
    args = ModelArgs.read(config if has_rope else config.defaults(rope_theta=1e4))
    key = "layers_block_type" if "layers_block_type" in config.settings else "layer_types"
    types = layer_types(config, _MAMBA_TYPES + _ATTENTION_TYPES, lambda index: LINEAR, key)
    add_scaled = _add_scaled(args.hidden_size, config.positive("residual_multiplier", 1))

    def mixer(layer: str, kind: str) -> Mixer:
        norm = args.rms_norm(f"{layer}.input_layernorm")
        if kind in _MAMBA_TYPES:
            return _mamba(config, f"{layer}.mamba", norm)
        return Attention(
            f"{layer}.self_attn",
            norm,
            args.heads,
            rope=args.rope if has_rope else None,
            scale=config.positive("attention_multiplier", 1),
            qkv_bias=config.flag("attention_bias"),
            out_bias=config.flag("attention_bias"),
        )

    def layer(name: str, kind: str) -> DecoderLayer:
        return GraniteLayer(mixer(name, kind), _feed_forward(config, args, name), add_scaled)

    logit_scale = 1 / config.positive("logits_scaling", 1)
    return args.causal_lm(
        map(layer, args.layer_names, types),
        final_norm=ScaledRMSNorm("model.norm", args.hidden_size, args.epsilon, logit_scale),
        embedding_scale=config.positive("embedding_multiplier", 1),
    )


@functools.cache
def _add_scaled(size: int, factor: float) -> Op:
    return per_token(lambda x, y: x + y * factor, size, size, label="add")


def _mamba(config: Config, name: str, norm: RMSNorm) -> Mamba2:
    config.one_of("hidden_act", "silu", "swish")  # The convolution's kernel has no other.
    limit = config.get("time_step_limit", _NO_STEP_LIMITS[0])
    require(limit in _NO_STEP_LIMITS, "config.json's time_step_limit", limit, "0 to infinity")
    inner_size = config.size("mamba_expand", limits.MAX_WIDTH // norm.size) * norm.size
    head_dim = inner_size // config.size("mamba_n_heads", limits.MAX_HEADS)
    config.one_of("mamba_d_head", head_dim, "auto")
    shape = matrix_shape(
        config.changed(mamba_d_head=head_dim),
        heads="mamba_n_heads",
        groups="mamba_n_groups",
        key_dim="mamba_d_state",
        value_dim="mamba_d_head",
    )
    return Mamba2(
        name,
        norm,
        shape,
        convolution_taps(config, "mamba_d_conv"),
        convolution_bias=config.flag("mamba_conv_bias", True),
        projection_bias=config.flag("mamba_proj_bias"),
    )


def _feed_forward(config: Config, args: ModelArgs, layer: str) -> Sublayer:
    norm = args.rms_norm(f"{layer}.post_attention_layernorm")
    shared = GatedMLP(
        f"{layer}.shared_mlp",
        norm,
        config.size("shared_intermediate_size", limits.MAX_WIDTH),
        args.activation,
        gate_up_names=["input_linear"],
        down_name="output_linear",
    )
    if not config.get("num_local_experts", 0):
        return shared
    name = f"{layer}.block_sparse_moe"
    counts = expert_counts(config, "num_local_experts", "num_experts_per_tok")
    router = Router(f"{name}.router.layer", norm, *counts, renormalise=True)
    routed = MixtureOfExperts(
        f"{name}.experts", norm, router, args.intermediate_size, args.activation
    )
    return WithSharedExpert(routed, shared)
