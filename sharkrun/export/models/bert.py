"""BERT, and the encoders that differ from it in little but names: RoBERTa, MPNet and DistilBERT."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sharkrun.bundle.signature import MAX_CONTEXT
from sharkrun.errors import require, require_integer
from sharkrun.export.config import Config
from sharkrun.export.models import limits
from sharkrun.export.nn.attention import Heads
from sharkrun.export.nn.embedding import Embedding
from sharkrun.export.nn.encoder import (
    BidirectionalAttention,
    FeedForward,
    PositionsAndTypes,
    PostNormLayer,
)
from sharkrun.export.nn.linear import Linear
from sharkrun.export.nn.norms import LayerNorm
from sharkrun.export.nn.pooling import Classifier, Dense, Trunk
from sharkrun.export.nn.weighted import WeightSource

ACTIVATIONS = {"gelu": "gelu", **limits.ACTIVATIONS}
_NUM_BUCKETS = 32  # Of MPNet's relative distances.
_MAX_DISTANCE = 128  # Any greater one shares its bucket.


class _Names(NamedTuple):
    """Where a family keeps its tensors. The defaults are BERT's."""

    prefix: str
    # The classifier: a hidden layer, its activation, and the output layer.
    classifier: tuple[str, str, str] = ("classifier.dense", "Tanh", "classifier.out_proj")
    layers: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    out: str = "attention.output.dense"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    norms: tuple[str, str] = ("attention.output.LayerNorm", "output.LayerNorm")


def bert(config: Config) -> Trunk:
    names = _Names("bert", ("bert.pooler.dense", "Tanh", "classifier"))
    return _encoder(config, names, num_types=config.size("type_vocab_size", limits.MAX_VOCAB, 2))


def roberta(config: Config) -> Trunk:
    pad_token = config.get("pad_token_id", 1)
    require_integer("config.json's pad_token_id", pad_token, 0, limits.MAX_VOCAB)
    num_types = config.size("type_vocab_size", limits.MAX_VOCAB, 2)
    return _encoder(config, _Names("roberta"), num_types=num_types, pad_token=pad_token)


def mpnet(config: Config) -> Trunk:
    config.one_of("relative_attention_num_buckets", _NUM_BUCKETS)
    names = _Names(
        "mpnet",
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        out="attention.attn.o",
        norms=("attention.LayerNorm", "output.LayerNorm"),
    )
    return _encoder(config, names, pad_token=1, bias="mpnet.encoder.relative_attention_bias.weight")


def distilbert(config: Config) -> Trunk:
    config = config.changed(
        hidden_size=config.size("dim", limits.MAX_WIDTH),
        intermediate_size=config.size("hidden_dim", limits.MAX_WIDTH),
        num_hidden_layers=config.size("n_layers", limits.MAX_LAYERS),
        num_attention_heads=config.size("n_heads", limits.MAX_HEADS),
        hidden_act=config.one_of("activation", *ACTIVATIONS),
        layer_norm_eps=1e-12,
    )
    names = _Names(
        "distilbert",
        classifier=("pre_classifier", "ReLU", "classifier"),
        layers="transformer.layer",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        out="attention.out_lin",
        up="ffn.lin1",
        down="ffn.lin2",
        norms=("sa_layer_norm", "output_layer_norm"),
    )
    return _encoder(config, names)


def read_heads(config: Config) -> Heads:
    """Gives the heads that share the hidden size between them."""
    hidden_size = config.size("hidden_size", limits.MAX_WIDTH)
    num_heads = config.size("num_attention_heads", limits.MAX_HEADS)
    head_dim, remainder = divmod(hidden_size, num_heads)
    wanted = f"num_attention_heads times a number up to {limits.MAX_HEAD_DIM}"
    is_valid = not remainder and head_dim <= limits.MAX_HEAD_DIM
    require(is_valid, "config.json's hidden_size", hidden_size, wanted)
    return Heads(num_heads, num_heads, head_dim)


def _encoder(
    config: Config, names: _Names, num_types: int = 0, pad_token: int | None = None, bias: str = ""
) -> Trunk:
    """`ops.AddPositionsAndTypes` describes `pad_token`. `bias` names MPNet's table."""
    config.refuse("is_decoder")
    config.refuse("add_cross_attention")
    config.one_of("position_embedding_type", "absolute")
    heads = read_heads(config)
    width = heads.num_heads * heads.head_dim
    intermediate_size = config.size("intermediate_size", limits.MAX_WIDTH)
    activation = ACTIVATIONS[config.one_of("hidden_act", *ACTIVATIONS)]
    epsilon = config.positive("layer_norm_eps", 1e-12)
    num_unused = 0 if pad_token is None else pad_token + 1
    num_positions = config.get("max_position_embeddings", 512)
    limit = "config.json's max_position_embeddings"
    require_integer(limit, num_positions, num_unused + 1, MAX_CONTEXT)
    bias_shape = heads.num_heads, 2 * _MAX_DISTANCE + 1
    bias_source = WeightSource({bias: (_NUM_BUCKETS, heads.num_heads)}, _by_distance)

    def layer(index: int) -> PostNormLayer:
        name = f"{names.prefix}.{names.layers}.{index}"
        attention = BidirectionalAttention(
            Linear("qkv", [f"{name}.{each}" for each in names.qkv], width, [width] * 3, bias=True),
            Linear("out", [f"{name}.{names.out}"], width, [width], bias=True),
            heads,
            bias=(bias_shape, bias_source) if bias else None,
        )
        mlp = FeedForward(
            f"{name}.{names.up}", f"{name}.{names.down}", width, intermediate_size, activation
        )
        norms = [LayerNorm(f"{name}.{each}", width, epsilon) for each in names.norms]
        return PostNormLayer(attention, mlp, norms)

    embeddings = f"{names.prefix}.embeddings"
    vocab_size = config.size("vocab_size", limits.MAX_VOCAB)
    hidden, hidden_activation, output = names.classifier
    head: list[nn.Module] = [
        Dense(hidden, width, width, hidden_activation),
        Dense(output, width, 1),
    ]
    return Trunk(
        Embedding(f"{embeddings}.word_embeddings", vocab_size, width),
        [layer(index) for index in range(config.size("num_hidden_layers", limits.MAX_LAYERS))],
        num_positions - num_unused,
        Classifier("cls", head),
        positions=PositionsAndTypes(embeddings, width, num_positions, num_types, pad_token),
        first_norm=LayerNorm(f"{embeddings}.LayerNorm", width, epsilon),
    )


def _by_distance(table: Tensor) -> Tensor:
    """Turns MPNet's biases, [bucket, head], into [head, distance].

    Keys after the query take the upper half of the buckets. Of each half, the first half has one
    distance each, and the rest widen geometrically.
    """
    half = _NUM_BUCKETS // 2
    num_exact = half // 2
    distances = torch.arange(-_MAX_DISTANCE, _MAX_DISTANCE + 1)
    sizes = distances.abs()
    growth = (sizes.clamp(min=num_exact) / num_exact).log() / math.log(_MAX_DISTANCE / num_exact)
    wide = (num_exact + (growth * num_exact).long()).clamp(max=half - 1)
    return table[torch.where(sizes < num_exact, sizes, wide) + half * (distances < 0)].T
