"""The ops at the two ends of an encoder: its learned positions and token types, and pooling."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sharkrun.bundle.signature import Row, Segment
from sharkrun.export.ops.base import Op, RowWise, Shapes

# By sentence-transformers' names.
POOLING_MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


@dataclass(frozen=True)
class AddPositionsAndTypes(RowWise):
    """Adds to each token a row of `positions`, and one of `types` if there is that table.

    With a `pad_token`, positions are counted as in RoBERTa. That token has the position of its own
    id and is not counted, and the others count from the next one.
    """

    pad_token: int | None = None

    def eager(
        self,
        x: Tensor,
        tokens: Tensor,
        rows: Tensor,
        segments: Tensor,
        positions: Tensor,
        types: Tensor | None,
    ) -> Tensor:
        terms = []
        by_sequence = tokens.tensor_split(rows[1:, Row.OFFSET].tolist())
        for own, second in zip(by_sequence, segments[:, Segment.SECOND].tolist(), strict=True):
            index = torch.arange(len(own), device=x.device)
            counted = index
            if self.pad_token is not None:
                is_real = own != self.pad_token
                counted = is_real.cumsum(0) * is_real + self.pad_token
            term = positions[counted]
            if types is not None:
                is_second = (index >= second) & (second > 0) & (len(types) > 1)
                term = term + types[is_second.long()]
            terms.append(term)
        return x + torch.cat(terms)


@dataclass(frozen=True)
class Pool(Op):
    """Reduces each sequence's tokens to a vector for each of `modes`, and joins those.

    It leaves out the tokens before `Segment.FIRST_POOLED`, but never the last one.
    """

    modes: tuple[str, ...]

    def results(self, *arguments: Any) -> Shapes:
        x, rows, _ = arguments
        return [((rows.shape[0], len(self.modes) * x.shape[1]), "f32")]

    def eager(self, x: Tensor, rows: Tensor, segments: Tensor) -> Tensor:
        vectors = []
        by_sequence = x.tensor_split(rows[1:, Row.OFFSET].tolist())
        for own, first in zip(by_sequence, segments[:, Segment.FIRST_POOLED].tolist(), strict=True):
            first = min(first, len(own) - 1)
            kept = own[first:]
            weights = torch.arange(first + 1, len(own) + 1, device=x.device)[:, None]
            by_mode = {
                "cls": kept[0],
                "max": kept.amax(0),
                "mean": kept.mean(0),
                "mean_sqrt_len_tokens": kept.sum(0) / len(kept) ** 0.5,
                "weightedmean": (kept * weights).sum(0) / weights.sum(),
                "lasttoken": kept[-1],
            }
            vectors.append(torch.cat([by_mode[mode] for mode in self.modes]))
        return torch.stack(vectors)
