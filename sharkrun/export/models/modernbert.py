"""ModernBERT: a pre-norm encoder with rotary positions, a gated MLP and mostly local attention."""

from torch import nn

from sharkrun.bundle.signature import MAX_CONTEXT
from sharkrun.errors import require_integer
from sharkrun.export.config import Config
from sharkrun.export.models import limits
from sharkrun.export.models.args import FULL, SLIDING, layer_types
from sharkrun.export.models.bert import ACTIVATIONS, read_heads
from sharkrun.export.models.rope_scaling import read_rope
from sharkrun.export.nn.decoder import DecoderLayer
from sharkrun.export.nn.embedding import Embedding
from sharkrun.export.nn.encoder import BidirectionalAttention, UnbiasedLayerNorm
from sharkrun.export.nn.linear import Linear
from sharkrun.export.nn.mlp import GatedMLP
from sharkrun.export.nn.norms import LayerNorm
from sharkrun.export.nn.pooling import Classifier, Dense, Trunk
from sharkrun.export.nn.rotary import Rope

_THETAS = {FULL: ("global_rope_theta", 160_000), SLIDING: ("local_rope_theta", 10_000)}
_HEAD_ACTIVATIONS = {"gelu": "GELU", "silu": "SiLU"}


def modernbert(config: Config) -> Trunk:
    config.refuse("is_causal")
    heads = read_heads(config)
    width = heads.num_heads * heads.head_dim
    intermediate_size = config.size("intermediate_size", limits.MAX_WIDTH)
    activation = ACTIVATIONS[config.one_of("hidden_activation", *ACTIVATIONS)]
    period = config.size("global_attn_every_n_layers", limits.MAX_LAYERS, 3)
    types = layer_types(config, (FULL, SLIDING), lambda index: SLIDING if index % period else FULL)
    ropes = {kind: _rope(config, kind, heads.head_dim) for kind in dict.fromkeys(types)}
    local_size = config.get("local_attention", 128)
    require_integer("config.json's local_attention", local_size, 2, MAX_CONTEXT)
    has_bias = config.flag("attention_bias")

    def norm(name: str) -> LayerNorm:
        kind = LayerNorm if config.flag("norm_bias") else UnbiasedLayerNorm
        return kind(name, width, config.positive("norm_eps", 1e-5))

    def layer(index: int, kind: str) -> DecoderLayer:
        name = f"model.layers.{index}"
        own_norm = norm(f"{name}.attn_norm") if index else None  # The embedding has just had one.
        attention = BidirectionalAttention(
            Linear("qkv", [f"{name}.attn.Wqkv"], width, [width] * 3, norm=own_norm, bias=has_bias),
            Linear("out", [f"{name}.attn.Wo"], width, [width], bias=has_bias),
            heads,
            rope=ropes[kind],
            window=local_size // 2 if kind == SLIDING else 0,
        )
        mlp = GatedMLP(
            f"{name}.mlp",
            norm(f"{name}.mlp_norm"),
            intermediate_size,
            activation,
            bias=config.flag("mlp_bias"),
            gate_up_names=["Wi"],
            down_name="Wo",
        )
        return DecoderLayer(attention, mlp)

    head_activation = _HEAD_ACTIVATIONS[config.one_of("classifier_activation", *_HEAD_ACTIVATIONS)]
    head: list[nn.Module] = [
        Dense("head.dense", width, width, head_activation, config.flag("classifier_bias")),
        norm("head.norm"),
        Dense("classifier", width, 1),
    ]
    vocab_size = config.size("vocab_size", limits.MAX_VOCAB)
    return Trunk(
        Embedding("model.embeddings.tok_embeddings", vocab_size, width),
        [layer(index, kind) for index, kind in enumerate(types)],
        config.size("max_position_embeddings", MAX_CONTEXT, 8192),
        Classifier(config.one_of("classifier_pooling", "cls", "mean"), head),
        first_norm=norm("model.embeddings.norm"),
        final_norm=norm("model.final_norm"),
    )


def _rope(config: Config, kind: str, head_dim: int) -> Rope:
    config.refuse("rope_scaling")
    own = {"rope_theta": config.positive(*_THETAS[kind])}
    if "rope_parameters" in config.settings:
        own |= config.section("rope_parameters").section(kind).settings
    return read_rope(config.changed(rope_parameters=own), head_dim)
