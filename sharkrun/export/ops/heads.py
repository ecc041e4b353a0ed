"""The ops that take a row apart into heads: equal runs of its columns."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sharkrun.export.ops.base import Op, RowWise, Shapes


@dataclass(frozen=True)
class ByHead(Op):
    """Makes a row of `width` columns of each head, from `start` on, for a matrix of that head's.

    The rows are sorted by head. It also returns their groups, as `experts.Group` does.
    """

    num_heads: int
    start: int
    width: int

    num_results = 2

    def results(self, *arguments: Any) -> Shapes:
        num_rows = arguments[0].shape[0] * self.num_heads
        return [((num_rows, self.width), "f32"), ((self.num_heads, 2), "i32")]

    def eager(self, x: Tensor) -> tuple[Tensor, Tensor]:
        heads = x.unflatten(1, (self.num_heads, -1))[..., self.start : self.start + self.width]
        numbers = torch.arange(self.num_heads, dtype=torch.int32)
        return heads.transpose(0, 1).flatten(0, 1), torch.stack([numbers, numbers * len(x)], 1)


@dataclass(frozen=True)
class ByToken(Op):
    """Joins rows that are sorted by head. Only the number of tokens is read from `like`."""

    num_heads: int

    def results(self, *arguments: Any) -> Shapes:
        x, like = arguments
        return [((like.shape[0], self.num_heads * x.shape[1]), "f32")]

    def eager(self, x: Tensor, like: Tensor) -> Tensor:
        return x.unflatten(0, (self.num_heads, -1)).transpose(0, 1).flatten(1)


@dataclass(frozen=True)
class MultiplyByHead(RowWise):
    """Multiplies `x` by one of the heads of `factors`, which are as wide as `x`."""

    def eager(self, x: Tensor, factors: Tensor, head: int) -> Tensor:
        return x * factors.split(x.shape[1], 1)[head]
