"""Ops that do nothing but read, or nothing but multiply, to measure what a device can do."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sharkrun.export.ops import Op, Shapes

READ_WORDS = 1 << 16
PRODUCTS_IN_A_ROUND = 1 << 18


@dataclass(frozen=True)
class Read(Op):
    """The sum of each row of i32 words, which wraps round."""

    def results(self, *arguments: Any) -> Shapes:
        return [((arguments[0].shape[0],), "i32")]

    def eager(self, words: Tensor) -> Tensor:
        return words.sum(1, dtype=torch.int32)


@dataclass(frozen=True)
class Multiply(Op):
    """Adds up many copies of each number's square, as weights of this kind are multiplied."""

    kind: str
    rounds: int

    def results(self, *arguments: Any) -> Shapes:
        return [((arguments[0].shape[0],), "f32")]

    def eager(self, numbers: Tensor) -> Tensor:
        return numbers * numbers * (self.rounds * PRODUCTS_IN_A_ROUND)
