"""The ops that select rows by index: embeddings, learned positions and the tokens to sample."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sharkrun.bundle.signature import Pick, Picked
from sharkrun.export.ops.attention import locate_tokens
from sharkrun.export.ops.base import Op, RowWise, Shapes
from sharkrun.export.weights.packing import Matrix


@dataclass(frozen=True)
class Embed(Op):
    """Looks tokens up in a packed matrix, which the output head may share.

    The token -1 - p stands for the one that the previous step sampled in its row p.
    """

    matrix: Matrix
    scale: float = 1.0

    def results(self, *arguments: Any) -> Shapes:
        return [((arguments[0].shape[0], self.matrix.inputs), "f32")]

    def eager(self, tokens: Tensor, previous: Tensor, *shards: Tensor) -> Tensor:
        tokens = resolve_pending(tokens, previous)
        return self.matrix.look_up(tokens, *shards) * self.scale


def resolve_pending(tokens: Tensor, previous: Tensor) -> Tensor:
    """Replaces each negative token with the one that it stands for."""
    pending = previous[(-1 - tokens).clamp(min=0), Picked.TOKEN]
    return torch.where(tokens < 0, pending, tokens)


@dataclass(frozen=True)
class AddPositions(RowWise):
    """Adds each token's learned position embedding."""

    def eager(self, x: Tensor, rows: Tensor, table: Tensor) -> Tensor:
        positions, _ = locate_tokens(rows, len(x))
        return x + table[positions]


@dataclass(frozen=True)
class AtPositions(Op):
    """Gives row `position` of a table for each token. `x` only says how many tokens there are."""

    def results(self, *arguments: Any) -> Shapes:
        x, _, table = arguments
        return [((x.shape[0], table.shape[1]), "f32")]

    def eager(self, x: Tensor, rows: Tensor, table: Tensor) -> Tensor:
        positions, _ = locate_tokens(rows, len(x))
        return table[positions]


@dataclass(frozen=True)
class Take(Op):
    """Gathers the activations of the tokens whose logits are wanted."""

    def results(self, *arguments: Any) -> Shapes:
        x, picks = arguments
        return [((picks.shape[0], x.shape[1]), "f32")]

    def eager(self, x: Tensor, picks: Tensor) -> Tensor:
        return x[picks[:, Pick.SOURCE]]
