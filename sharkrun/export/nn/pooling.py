"""The frame of a pooling model, which gives one vector for each sequence: an embedding or a score.

A trunk, encoder or decoder, is followed by pooling and then by a head of a few small modules.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from sharkrun.bundle.manifest import Pooling
from sharkrun.export import ops
from sharkrun.export.nn.context import ForwardContext
from sharkrun.export.nn.decoder import DecoderLayer, LayerStack
from sharkrun.export.nn.embedding import Embedding
from sharkrun.export.nn.encoder import PositionsAndTypes
from sharkrun.export.nn.linear import Projection
from sharkrun.export.nn.norms import Norm
from sharkrun.export.nn.settings import ExportSettings
from sharkrun.export.nn.weighted import Weighted, WeightSource
from sharkrun.export.per_token import per_token
from sharkrun.export.weights.floats import Float32
from sharkrun.export.weights.formats import WeightFormat
from sharkrun.scheduling.cache_specs import keeps_nothing

# By the names of torch's modules.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor] | None] = {
    "Identity": None,
    "Tanh": torch.tanh,
    "ReLU": torch.relu,
    "GELU": functional.gelu,
    "SiLU": functional.silu,
    "Sigmoid": torch.sigmoid,
}


class Classifier(NamedTuple):
    """What a family's `ForSequenceClassification` class puts after its trunk, for one label."""

    pooling_mode: str
    head: list[nn.Module]


class Trunk(NamedTuple):
    """A model up to its last hidden states."""

    embedding: Embedding
    layers: Sequence[DecoderLayer]
    max_context: int
    classifier: Classifier
    positions: PositionsAndTypes | None = None
    first_norm: Norm | None = None
    final_norm: Norm | None = None


class PoolingModel(LayerStack):
    """A whole model. Each module of `head` takes and gives [sequences, width]."""

    def __init__(
        self,
        trunk: Trunk,
        modes: Sequence[str],
        head: Sequence[nn.Module],
        pooling: Pooling,
        max_length: int,
    ) -> None:
        """`max_length` is the longest input that the checkpoint's authors allow, or 0."""
        super().__init__(trunk.layers, trunk.max_context)
        self.embedding = trunk.embedding
        self.positions = trunk.positions
        self.first_norm = trunk.first_norm
        self.final_norm = trunk.final_norm
        self.head = nn.ModuleList(head)
        self.pooling = pooling
        self.vocab_size = trunk.embedding.vocab_size
        self._pool = ops.Pool(tuple(modes))
        self._max_length = max_length or trunk.max_context
        for module in self.layers.modules() if self.is_encoder else ():
            if isinstance(module, Projection):
                module.has_outliers = module.role != "out"  # The special tokens' are the largest.

    @property
    def is_encoder(self) -> bool:
        return keeps_nothing([mixer.cache_spec for mixer in self.mixers])

    @property
    def default_context(self) -> int:
        return min(super().default_context, self._max_length)

    def forward(
        self, tokens: Tensor, previous: Tensor, picks: Tensor, context: ForwardContext
    ) -> Tensor:
        """Gives [picks, width]. An encoder has a pick for each of its rows."""
        x = self.embedding(tokens, previous)
        if self.positions is not None:
            x = self.positions(x, tokens, context)
        if self.first_norm is not None:
            x = self.first_norm(x, context)
        for layer in self.decoder_layers:
            x = layer.add_feed_forward(layer.add_mixer(x, context), context)
        if self.final_norm is not None:
            x = self.final_norm(x, context)
        x = (
            self._pool(x, context.rows, context.segments)
            if self.is_encoder
            else ops.Take()(x, picks)
        )
        for module in self.head:
            x = module(x, context)
        return x


class Dense(Projection):
    """A linear layer of a head, and one of `ACTIVATIONS`. It is small, and stays f32."""

    def __init__(
        self, name: str, inputs: int, outputs: int, activation: str = "Identity", bias: bool = True
    ) -> None:
        super().__init__("dense", [name], inputs, [outputs], bias=bias)
        function = ACTIVATIONS[activation]
        self._activate = per_token(function, outputs, label="activate") if function else None

    def usable_format(self, format: WeightFormat) -> WeightFormat:
        return Float32()

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        y = self.multiply(x)
        return self._activate(y) if self._activate else y


class Normalize(nn.Module):
    """Scales each vector to a length of 1."""

    def __init__(self, width: int) -> None:
        super().__init__()

        def normalize(x: Tensor) -> Tensor:
            return x / x.square().sum().sqrt().clamp(min=1e-12)

        self._op = per_token(normalize, width, label="normalize")

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self._op(x)


class LogitScore(Weighted):
    """Scores with a language model's head: the logit of a token, less that of any second one."""

    direction: Tensor

    def __init__(self, name: str, vocab_size: int, width: int, tokens: Sequence[int]) -> None:
        super().__init__()

        def difference(table: Tensor) -> Tensor:
            return table[tokens[0]] - table[list(tokens[1:])].sum(0)

        self._source = WeightSource({f"{name}.weight": (vocab_size, width)}, difference)
        self._width = width
        self._op = per_token(lambda x, y: (x * y).sum(), width, width, label="score")

    def create_weights(self, settings: ExportSettings) -> None:
        self.add_weight("direction", (self._width,), self._source)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self._op(x, self.direction)
