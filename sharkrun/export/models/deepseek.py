"""DeepSeek V3 and GLM-4.7-Flash: latent attention, and experts with sigmoid routing."""

import math
from collections.abc import Sequence

from sharkrun.errors import require, require_integer
from sharkrun.export.config import Config
from sharkrun.export.models import limits
from sharkrun.export.models.args import ModelArgs, expert_counts, layer_types
from sharkrun.export.models.rope_scaling import rope_section
from sharkrun.export.nn.decoder import CausalLM, DecoderLayer, Sublayer
from sharkrun.export.nn.experts import (
    MixtureOfExperts,
    SigmoidRouter,
    SigmoidRouting,
    WithSharedExpert,
)
from sharkrun.export.nn.latent_attention import LatentAttention, LatentShape
from sharkrun.export.nn.mlp import GatedMLP

_MAX_ROPE_DIM = 128


def deepseek_v3(config: Config) -> CausalLM:
    config = config.defaults(q_lora_rank=1536, n_group=8, topk_group=4, routed_scaling_factor=2.5)
    num_layers = config.size("num_hidden_layers", limits.MAX_LAYERS)
    num_dense = config.get("first_k_dense_replace", 3)
    require_integer("config.json's first_k_dense_replace", num_dense, 0, limits.MAX_LAYERS)
    return _model(config, [index >= num_dense for index in range(num_layers)])


def glm4_moe_lite(config: Config) -> CausalLM:
    config = config.defaults(
        q_lora_rank=768, n_group=1, topk_group=1, routed_scaling_factor=1.8, rms_norm_eps=1e-5
    )
    types = layer_types(
        config, ("dense", "sparse"), lambda index: "sparse" if index else "dense", "mlp_layer_types"
    )
    return _model(config, [each == "sparse" for each in types])


def _model(config: Config, are_sparse: Sequence[bool]) -> CausalLM:
    config.refuse("attention_bias")
    config.one_of("scoring_func", "sigmoid")
    config.one_of("moe_layer_freq", 1)
    shape = _latent_shape(config)
    args = ModelArgs.read(config.changed(head_dim=shape.rope_dim))
    scale = (shape.nope_dim + shape.rope_dim) ** -0.5 * _yarn_gain(config) ** 2
    is_split = config.flag("split_kv_b_proj")  # A GGUF file's reader sets it.

    def feed_forward(layer: str, is_sparse: bool) -> Sublayer:
        name = f"{layer}.mlp"
        norm = args.rms_norm(f"{layer}.post_attention_layernorm")
        if not is_sparse:
            return GatedMLP(name, norm, args.intermediate_size, args.activation)
        size = config.size("moe_intermediate_size", limits.MAX_WIDTH)
        num_shared = config.size("n_shared_experts", limits.MAX_WIDTH // size, 1)
        router = SigmoidRouter(f"{name}.gate", norm, _routing(config))
        return WithSharedExpert(
            MixtureOfExperts(f"{name}.experts", norm, router, size, args.activation),
            GatedMLP(f"{name}.shared_experts", norm, num_shared * size, args.activation),
        )

    def layer(name: str, is_sparse: bool) -> DecoderLayer:
        norm = args.rms_norm(f"{name}.input_layernorm")
        attention = LatentAttention(
            f"{name}.self_attn", norm, shape, args.rope, scale, is_split=is_split
        )
        return DecoderLayer(attention, feed_forward(name, is_sparse))

    return args.causal_lm(map(layer, args.layer_names, are_sparse))


def _latent_shape(config: Config) -> LatentShape:
    has_q_rank = config.get("q_lora_rank", 0)
    shape = LatentShape(
        num_heads=config.size("num_attention_heads", limits.MAX_HEADS),
        q_rank=config.size("q_lora_rank", limits.MAX_WIDTH) if has_q_rank else 0,
        kv_rank=config.size("kv_lora_rank", limits.MAX_HEAD_DIM),
        nope_dim=config.size("qk_nope_head_dim", limits.MAX_HEAD_DIM),
        rope_dim=config.size("qk_rope_head_dim", _MAX_ROPE_DIM),
        value_dim=config.size("v_head_dim", limits.MAX_HEAD_DIM),
        is_interleaved=config.flag("rope_interleave", True),
    )
    require(shape.kv_rank % 2 == 0, "config.json's kv_lora_rank", shape.kv_rank, "even")
    return shape


def _routing(config: Config) -> SigmoidRouting:
    num_experts, top_k = expert_counts(config, "n_routed_experts", "num_experts_per_tok")
    num_groups = config.size("n_group", max(num_experts // 2, 1))
    wanted = "a divisor of n_routed_experts"
    require(num_experts % num_groups == 0, "config.json's n_group", num_groups, wanted)
    top_groups = config.size("topk_group", num_groups)
    num_open = num_experts // num_groups * top_groups
    require_integer("config.json's num_experts_per_tok", top_k, 1, num_open)
    renormalise = config.flag("norm_topk_prob", True)
    scale = config.positive("routed_scaling_factor")
    return SigmoidRouting(num_experts, top_k, num_groups, top_groups, renormalise, scale)


def _yarn_gain(config: Config) -> float:
    """Gives the factor by which YaRN scales all of a query, and all of a key."""
    rope = Config(rope_section(config))
    if rope.get("rope_type", "default") == "default" or not rope.get("mscale_all_dim", 0):
        return 1.0
    return 1 + 0.1 * rope.positive("mscale_all_dim") * math.log(max(rope.positive("factor"), 1))
