"""Qwen3-Next and Qwen3.5: gated DeltaNet, with gated attention in every fourth layer."""

from collections.abc import Callable

from torch import Tensor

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
from sharkrun.export.models.qwen import sparse_layers
from sharkrun.export.models.rope_scaling import rope_section
from sharkrun.export.nn.context import ForwardContext
from sharkrun.export.nn.decoder import CausalLM, DecoderLayer, Mixer, Sublayer
from sharkrun.export.nn.delta_net import GatedDeltaNet
from sharkrun.export.nn.experts import MixtureOfExperts, Router, WithSharedExpert
from sharkrun.export.nn.gated_attention import GatedAttention
from sharkrun.export.nn.linear import Linear
from sharkrun.export.nn.mlp import GatedMLP
from sharkrun.export.nn.norms import Norm, OffsetRMSNorm, QKNorm
from sharkrun.export.per_token import per_token

_DEFAULTS = {
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}


class GatedSharedExpert(GatedMLP):
    """An MLP whose output a learned sigmoid gate scales."""

    def __init__(self, name: str, norm: Norm, intermediate_size: int) -> None:
        super().__init__(name, norm, intermediate_size, "silu")
        self.gate = Linear("router", [f"{name}_gate"], norm.size, [1], norm=norm)
        self.add_gated = per_token(_add_gated, norm.size, norm.size, 1, label="gate")

    def forward(self, x: Tensor, context: ForwardContext, residual: Tensor | None) -> Tensor:
        return self.add_gated(residual, super().forward(x, context, None), self.gate(x, context))


def _add_gated(residual: Tensor, y: Tensor, gate: Tensor) -> Tensor:
    return residual + y * gate.sigmoid()


def qwen3_5_text(config: Config) -> CausalLM:
    return _model(config, is_sparse=lambda index: False, is_interleaved=False)


def qwen3_5_moe_text(config: Config) -> CausalLM:
    # It has no dense MLP, and always renormalises.
    config = config.changed(intermediate_size=1, norm_topk_prob=True)
    return _model(config, is_sparse=lambda index: True, is_interleaved=False)


def qwen3_next(config: Config) -> CausalLM:
    return _model(config, sparse_layers(config), is_interleaved=True)


def _model(config: Config, is_sparse: Callable[[int], bool], is_interleaved: bool) -> CausalLM:
    config = config.defaults(**_DEFAULTS)
    config.one_of("hidden_act", "silu", "swish")  # The convolution's kernel has no other.
    config.one_of("attn_output_gate", True)
    # Text has the same position on every axis, so the multi-axis rotation is the usual one.
    rope = {key: value for key, value in rope_section(config).items() if "mrope" not in key}
    config = config.changed(rope_scaling=None, rope_parameters=rope)
    args = ModelArgs.read(config, allow_partial_rope=True)
    interval = config.size("full_attention_interval", limits.MAX_LAYERS, 4)
    types = layer_types(config, (FULL, LINEAR), lambda n: LINEAR if (n + 1) % interval else FULL)
    shape = matrix_shape(
        config,
        heads="linear_num_value_heads",
        groups="linear_num_key_heads",
        key_dim="linear_key_head_dim",
        value_dim="linear_value_head_dim",
    )
    taps = convolution_taps(config, "linear_conv_kernel_dim")

    def norm(name: str, size: int = args.hidden_size) -> OffsetRMSNorm:
        return OffsetRMSNorm(name, size, args.epsilon)

    def mixer(index: int, layer: str) -> Mixer:
        input_norm = norm(f"{layer}.input_layernorm")
        if types[index] == LINEAR:
            name = f"{layer}.linear_attn"
            return GatedDeltaNet(name, input_norm, shape, taps, is_interleaved=is_interleaved)
        name = f"{layer}.self_attn"
        dim = args.heads.head_dim
        qk_norm = QKNorm(norm(f"{name}.q_norm", dim), norm(f"{name}.k_norm", dim))
        bias = config.flag("attention_bias")
        return GatedAttention(name, input_norm, args.heads, args.rope, qk_norm, bias=bias)

    def feed_forward(index: int, layer: str) -> Sublayer:
        input_norm = norm(f"{layer}.post_attention_layernorm")
        if is_sparse(index):
            return _experts(config, f"{layer}.mlp", input_norm)
        return GatedMLP(f"{layer}.mlp", input_norm, args.intermediate_size, "silu")

    layers = (
        DecoderLayer(mixer(index, name), feed_forward(index, name))
        for index, name in enumerate(args.layer_names)
    )
    return args.causal_lm(layers, final_norm=norm("model.norm"))


def _experts(config: Config, name: str, norm: Norm) -> Sublayer:
    counts = expert_counts(config, "num_experts", "num_experts_per_tok")
    router = Router(f"{name}.gate", norm, *counts, renormalise=config.flag("norm_topk_prob", True))
    size = config.size("moe_intermediate_size", limits.MAX_WIDTH, 512)
    shared_size = config.size("shared_expert_intermediate_size", limits.MAX_WIDTH, 512)
    return WithSharedExpert(
        MixtureOfExperts(f"{name}.experts", norm, router, size, "silu"),
        GatedSharedExpert(f"{name}.shared_expert", norm, shared_size),
    )
