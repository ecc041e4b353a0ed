"""The op that goes before a matrix whose inputs are stored in another order."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sharkrun.export.ops.base import RowWise
from sharkrun.export.ops.norm import rms_norm


@dataclass(frozen=True)
class Reorder(RowWise):
    """Applies the optional RMS norm, and then takes each row's columns in its matrix's order.

    `orders` is f32 [expert, input]. `norm` and `groups` are as in `Project`.
    """

    norm_epsilon: float = 0.0

    def eager(
        self, x: Tensor, norm: Tensor | None, groups: Tensor | None, orders: Tensor
    ) -> Tensor:
        if norm is not None:
            x = rms_norm(x, norm, self.norm_epsilon)
        experts, offsets = ([0], [0]) if groups is None else groups.T.tolist()
        runs = zip(experts, x.tensor_split(offsets[1:]), strict=True)
        return torch.cat([rows[:, orders[expert].long()] for expert, rows in runs])
