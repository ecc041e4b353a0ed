"""The two ends of a model: from tokens to activations, and from activations to logits."""

import torch
from torch import Tensor

from sharkrun.export import ops
from sharkrun.export.nn.context import ForwardContext
from sharkrun.export.nn.linear import Projection
from sharkrun.export.nn.norms import Norm
from sharkrun.export.nn.settings import ExportSettings
from sharkrun.export.nn.weighted import Weighted, WeightSource
from sharkrun.export.ops.lora import ABSENT_LOGIT
from sharkrun.export.per_token import per_token


class Embedding(Projection):
    """The token embeddings. They are packed as a matrix, so that a tied head can stand in."""

    is_multiplied = False

    def __init__(self, name: str, vocab_size: int, hidden_size: int, scale: float = 1.0) -> None:
        super().__init__("embedding", [name], hidden_size, [vocab_size])
        self.name = name
        self.vocab_size = vocab_size
        self.hidden_size = hidden_size
        self.scale = scale

    def forward(self, tokens: Tensor, previous: Tensor) -> Tensor:
        return look_up(self, tokens, previous, self.scale)


def look_up(table: Projection, tokens: Tensor, previous: Tensor, scale: float) -> Tensor:
    """Gives the tokens' rows of an embedding, or of a head that is tied to one."""
    (whole,) = table.segments
    return ops.Embed(whole.matrix, scale)(tokens, previous, *table.shards(whole))


class LMHead(Projection):
    """The final norm and the product that gives the logits."""

    def __init__(self, name: str, vocab_size: int, norm: Norm) -> None:
        super().__init__("head", [name], norm.size, [vocab_size], norm=norm)
        self.name = name
        self.vocab_size = vocab_size

    def tie_to(self, embedding: Embedding) -> None:
        """Takes the matrix from the embedding's tensor in the checkpoint."""
        self.parts = embedding.parts

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        """`x` has a row for each pick, and so must the adapters' bands."""
        x = self.apply_unfused_norm(x, context)
        gains = self.fused_gains(x, context)
        logits = self.multiply(x, gains=gains)
        if context.adapters is None:
            return logits
        return context.adapters.adapt_logits(x, logits, gains, self.norm_epsilon)


class CappedHead(LMHead):
    """A head whose logits become cap * tanh(logit / cap)."""

    def __init__(self, name: str, vocab_size: int, norm: Norm, cap: float) -> None:
        super().__init__(name, vocab_size, norm)

        def soft_cap(logits: Tensor) -> Tensor:
            return torch.where(logits == ABSENT_LOGIT, logits, (logits / cap).tanh() * cap)

        self.soft_cap = per_token(soft_cap, vocab_size, label="soft_cap")

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self.soft_cap(super().forward(x, context))


class PositionEmbedding(Weighted):
    """Adds a learned vector for each token's position."""

    table: Tensor

    def __init__(self, name: str, num_positions: int, hidden_size: int) -> None:
        super().__init__()
        self.name = name
        self.shape = (num_positions, hidden_size)

    def create_weights(self, settings: ExportSettings) -> None:
        source = WeightSource({f"{self.name}.weight": self.shape}, Tensor.float)
        self.add_weight("table", self.shape, source)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return ops.AddPositions()(x, context.rows, self.table)
