"""Gemma 4's text model: layers that share pages, an input for each layer, and optional experts."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from torch import Tensor, nn

from sharkrun.bundle.signature import MAX_CONTEXT
from sharkrun.errors import require, require_integer, require_known
from sharkrun.export import ops
from sharkrun.export.config import Config
from sharkrun.export.models import limits
from sharkrun.export.models.args import FULL, SLIDING, ModelArgs, expert_counts, layer_windows
from sharkrun.export.models.gemma2 import GemmaLayer, gemma_embedding, gemma_head
from sharkrun.export.models.rope_scaling import read_rope
from sharkrun.export.nn.attention import Heads, PagedMixer
from sharkrun.export.nn.constant import Constant
from sharkrun.export.nn.context import ForwardContext
from sharkrun.export.nn.decoder import CausalLM, Mixer, Sublayer
from sharkrun.export.nn.embedding import Embedding
from sharkrun.export.nn.experts import MixtureOfExperts, Router
from sharkrun.export.nn.linear import Linear
from sharkrun.export.nn.mlp import GatedMLP
from sharkrun.export.nn.norms import RMSNorm, ScaledRMSNorm, normalised
from sharkrun.export.nn.shared_attention import NormalisedAttention, SharedAttention
from sharkrun.export.ops.heads import MultiplyByHead
from sharkrun.export.per_token import per_token

_DEFAULTS: dict[str, Any] = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "tie_word_embeddings": True,
}
_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


class Gemma4(CausalLM):
    def __init__(self, config: Config) -> None:
        config = config.defaults(**_DEFAULTS)
        config = config.changed(rope_parameters=config.get("rope_parameters", _ROPES))
        config.one_of("use_bidirectional_attention", "vision", False)  # Text is causal in both.
        activation = config.one_of("hidden_activation", "gelu_pytorch_tanh", *limits.ACTIVATIONS)
        args = ModelArgs.read(_with_rope_of(config, SLIDING).changed(hidden_act=activation))
        input_size = config.get("hidden_size_per_layer_input", 0)
        most = limits.MAX_WIDTH // args.num_layers
        require_integer("config.json's hidden_size_per_layer_input", input_size, 0, most)

        mixers = _mixers(config, args)
        layers = []
        for name, mixer in zip(args.layer_names, mixers, strict=True):
            is_wide = config.flag("use_double_wide_mlp") and isinstance(mixer, SharedAttention)
            feed_forward = _feed_forward(config, args, name, is_wide)
            layers.append(Gemma4Layer(name, args, mixer, feed_forward, input_size))
        super().__init__(
            gemma_embedding(args),
            layers,
            gemma_head(config, args, args.rms_norm("model.norm")),
            tie_embeddings=args.tie_embeddings,
            max_context=args.max_context,
        )
        self.layer_inputs = LayerInputs(config, args, input_size) if input_size else None
        self.spare_tensors = {
            f"{name}.self_attn.{module}.weight"
            for name, mixer in zip(args.layer_names, mixers, strict=True)
            for module in ("k_proj", "v_proj", "k_norm")
            if isinstance(mixer, SharedAttention)
        }

    def forward(
        self, tokens: Tensor, previous: Tensor, picks: Tensor, context: ForwardContext
    ) -> Tensor:
        x = self.embed(tokens, previous, context)
        inputs = self.layer_inputs(x, tokens, previous, context) if self.layer_inputs else None
        *layers, last = cast(list[Gemma4Layer], self.decoder_layers)
        for index, layer in enumerate(layers):
            x = layer.finish(layer.add_mixer(x, context), inputs, index, context)
        x = last.add_mixer(x, context)
        if context.adapters:
            # LoRA indexes the full batch, so select rows afterwards.
            x = ops.Take()(last.finish(x, inputs, len(layers), context), picks)
            return self.head(x, replace(context, adapters=context.adapters.for_picks(picks)))
        inputs = None if inputs is None else ops.Take()(inputs, picks)
        return self.head(last.finish(ops.Take()(x, picks), inputs, len(layers), context), context)


def gemma4_unified_text(config: Config) -> CausalLM:
    """Gemma 4 12B, which has neither inputs for each layer nor experts."""
    config = config.defaults(sliding_window=1024)
    return Gemma4(config.changed(hidden_size_per_layer_input=0, enable_moe_block=False))


class LayerInputs(nn.Module):
    """Makes a token's input for every layer, from a table of its own and from its embedding."""

    def __init__(self, config: Config, args: ModelArgs, size: int) -> None:
        super().__init__()
        width = args.num_layers * size
        config.one_of("vocab_size_per_layer_input", args.vocab_size)
        self.table = Embedding("model.embed_tokens_per_layer", args.vocab_size, width, size**0.5)
        names = ["model.per_layer_model_projection"]
        self.project = Linear("layer_input", names, args.hidden_size, [width])
        self.norm = RMSNorm("model.per_layer_projection_norm", size, args.epsilon)

        def combine(projected: Tensor, looked_up: Tensor, gains: Tensor) -> Tensor:
            by_layer = projected.view(-1, size) * args.hidden_size**-0.5
            return ((normalised(by_layer, args.epsilon) * gains).flatten() + looked_up) * 2**-0.5

        self.combine = per_token(combine, width, width, size, label="combine")

    def forward(
        self, x: Tensor, tokens: Tensor, previous: Tensor, context: ForwardContext
    ) -> Tensor:
        gains = self.norm.norm_weight("weight", x, context)
        return self.combine(self.project(x, context), self.table(tokens, previous), gains)


class Gemma4Layer(GemmaLayer):
    """Ends by adding its own input, if it has one, and then scales the residual stream."""

    def __init__(
        self, name: str, args: ModelArgs, mixer: Mixer, feed_forward: Sublayer, input_size: int
    ) -> None:
        halves = ("attention", "feedforward")
        norms = [args.rms_norm(f"{name}.post_{half}_layernorm") for half in halves]
        super().__init__(mixer, feed_forward, norms)
        size = args.hidden_size
        self.factor = Constant(f"{name}.layer_scalar", (1,))
        self.scale = per_token(Tensor.mul, size, 1, label="scale")
        if input_size:
            gate = [f"{name}.per_layer_input_gate"]
            self.gate = Linear("layer_input", gate, size, [input_size], activation=args.activation)
            self.widen = Linear("layer_input", [f"{name}.per_layer_projection"], input_size, [size])
            self.input_norm = args.rms_norm(f"{name}.post_per_layer_input_norm")

    def finish(
        self, x: Tensor, inputs: Tensor | None, index: int, context: ForwardContext
    ) -> Tensor:
        """Runs all that follows the mixer."""
        x = self.add_feed_forward(x, context)
        if inputs is not None:
            gated = MultiplyByHead()(self.gate(x, context), inputs, index)
            x = self.input_norm(self.widen(gated, context), context, residual=x)
        return self.scale(x, self.factor.value)


class RouterNorm(ScaledRMSNorm):
    suffix = "scale"


class ScaledRouter(Router):
    """Multiplies each chosen expert's weight by a learned factor."""

    def __init__(self, name: str, args: ModelArgs, num_experts: int, top_k: int) -> None:
        norm = RouterNorm(name, args.hidden_size, args.epsilon, args.hidden_size**-0.5)
        super().__init__(f"{name}.proj", norm, num_experts, top_k, renormalise=True)
        self.factors = Constant(f"{name}.per_expert_scale", (num_experts,))
        self.route = _scaled_route(num_experts, top_k)

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return self.route(logits, self.factors.value)


@functools.cache
def _scaled_route(num_experts: int, top_k: int) -> ops.Op:
    def route(logits: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
        best, choices = logits.topk(top_k)
        return choices, best.softmax(0) * factors.gather(0, choices)

    return per_token(route, num_experts, num_experts, label="route")


class DenseAndExperts(Sublayer):
    """The sum of an MLP and a mixture of experts, each with a norm of its output."""

    def __init__(self, dense: GatedMLP, routed: MixtureOfExperts, norms: Sequence[RMSNorm]) -> None:
        super().__init__()
        self.dense = dense
        self.routed = routed
        self.dense_norm, self.routed_norm = norms

    def forward(self, x: Tensor, context: ForwardContext, residual: Tensor | None) -> Tensor:
        y = self.dense_norm(self.dense(x, context, None), context, residual)
        return self.routed_norm(self.routed(x, context, None), context, y)


def _feed_forward(config: Config, args: ModelArgs, layer: str, is_wide: bool) -> Sublayer:
    width = args.intermediate_size * (2 if is_wide else 1)
    norm = args.rms_norm(f"{layer}.pre_feedforward_layernorm")
    dense = GatedMLP(f"{layer}.mlp", norm, width, args.activation)
    if not config.flag("enable_moe_block"):
        return dense
    routed = MixtureOfExperts(
        f"{layer}.experts",
        args.rms_norm(f"{layer}.pre_feedforward_layernorm_2"),
        ScaledRouter(
            f"{layer}.router", args, *expert_counts(config, "num_experts", "top_k_experts")
        ),
        config.size("moe_intermediate_size", limits.MAX_WIDTH),
        args.activation,
    )
    norms = [args.rms_norm(f"{layer}.post_feedforward_layernorm_{number}") for number in (1, 2)]
    return DenseAndExperts(dense, routed, norms)


def _mixers(config: Config, args: ModelArgs) -> list[PagedMixer]:
    """The last few layers read the pages of the last earlier layer of their type."""
    config.size("sliding_window", MAX_CONTEXT)  # It may not be null.
    windows = layer_windows(config, lambda index: (index + 1) % 6 != 0)
    windows[-1] = 0  # transformers makes the last layer a full one, whatever the config says.
    num_shared = config.get("num_kv_shared_layers", 0)
    require_integer("config.json's num_kv_shared_layers", num_shared, 0, args.num_layers - 1)
    bias = config.flag("attention_bias")
    rope_of = functools.cache(lambda kind, dim: read_rope(_with_rope_of(config, kind), dim))

    mixers: list[PagedMixer] = []
    sources: dict[int, int] = {}  # By window, the index of the last layer with pages of its own.
    for index, (layer, window) in enumerate(zip(args.layer_names, windows, strict=True)):
        name = f"{layer}.self_attn"
        norm = args.rms_norm(f"{layer}.input_layernorm")
        if index >= args.num_layers - num_shared:
            wanted = "few enough to leave a layer of each type"
            require(window in sources, "config.json's num_kv_shared_layers", num_shared, wanted)
            source = sources[window]
            mixers.append(SharedAttention(name, norm, mixers[source], source, bias=bias))
            continue
        heads = _heads(config, args.heads, index, is_full=not window)
        rope = rope_of(SLIDING if window else FULL, heads.head_dim)
        keys_as_values = config.flag("attention_k_eq_v") and not window
        sources[window] = index
        mixers.append(
            NormalisedAttention(
                name, norm, heads, rope, window=window, bias=bias, keys_as_values=keys_as_values
            )
        )
    return mixers


def _heads(config: Config, usual: Heads, index: int, is_full: bool) -> Heads:
    """A config lists the layers that differ, or else gives the sizes of all the full ones."""
    own: dict[str, Any] = {}
    if "per_layer_config" in config.settings:
        by_layer = config.section("per_layer_config")
        for key in by_layer.settings:
            if str(key).lstrip("0") == str(index).lstrip("0"):  # Numbers may be padded with zeros.
                own = by_layer.section(key).settings
        require_known("setting of per_layer_config", own, ["head_dim", "num_key_value_heads"])
    elif is_full:
        own["head_dim"] = config.get("global_head_dim")
        if config.flag("attention_k_eq_v"):
            own["num_key_value_heads"] = config.settings.get("num_global_key_value_heads")
    layer = Config(own)
    head_dim = layer.size("head_dim", limits.MAX_HEAD_DIM, usual.head_dim)
    require(head_dim % 2 == 0, "config.json's head_dim", head_dim, "even")
    num_kv_heads = layer.size("num_key_value_heads", limits.MAX_HEADS, usual.num_kv_heads)
    return Heads(usual.num_heads, num_kv_heads, head_dim)


def _with_rope_of(config: Config, layer_type: str) -> Config:
    section = config.section("rope_parameters").section(layer_type)
    return config.changed(rope_parameters=section.settings)
