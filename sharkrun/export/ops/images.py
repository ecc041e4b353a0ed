"""The ops that bring an image into a model: its patches' positions, and its tokens' features."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sharkrun.bundle.signature import ImageToken
from sharkrun.export.ops.base import Op, RowWise, Shapes


@dataclass(frozen=True)
class AddRows(RowWise):
    """Adds a weighted sum of a table's rows to each patch: its position embedding."""

    num_taps: int

    def eager(self, x: Tensor, places: Tensor, table: Tensor) -> Tensor:
        index, weights = places[:, : 2 * self.num_taps].chunk(2, 1)
        return x + (table[index.long()] * weights[..., None]).sum(1)


@dataclass(frozen=True)
class InsertFeatures(RowWise):
    """Puts the tower's features in place of the embeddings of the tokens that stand for images."""

    def eager(self, x: Tensor, image_tokens: Tensor, features: Tensor) -> Tensor:
        index = image_tokens[:, ImageToken.FEATURE]
        return torch.where(index[:, None] < 0, x, features.view(torch.float32)[index])


@dataclass(frozen=True)
class AtAxes(Op):
    """Gives each token's cosines and sines for interleaved multi-axis rotation.

    The pairs of dimensions take turns at the token's time, row and column. The last two axes have
    only so many pairs each, and time takes the rest.
    """

    row_pairs: int
    column_pairs: int

    def results(self, *arguments: Any) -> Shapes:
        image_tokens, table = arguments
        return [((image_tokens.shape[0], table.shape[1]), "f32")]

    def eager(self, image_tokens: Tensor, table: Tensor) -> Tensor:
        axes = torch.full([table.shape[1] // 2], ImageToken.TIME)
        axes[1 : 3 * self.row_pairs : 3] = ImageToken.ROW
        axes[2 : 3 * self.column_pairs : 3] = ImageToken.COLUMN
        return table.gather(0, image_tokens[:, axes.repeat(2)].long())
