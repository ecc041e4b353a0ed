"""The op for attention in an encoder, which sees a whole sequence at once and keeps no cache."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sharkrun.bundle.signature import Row
from sharkrun.export.ops.base import Op, Shapes


@dataclass(frozen=True)
class AttendBidirectional(Op):
    """Grouped-query attention in which each token sees all the tokens of its sequence.

    `qkv` is [token][queries, keys, values]. Only the offsets in `rows` are read, and a sequence
    ends where the next one starts. `bias` is [head, 2 * reach + 1]: a scaled score gets the entry
    at `clamp(query - key, -reach, reach) + reach`.
    """

    num_heads: int
    num_kv_heads: int
    head_dim: int
    window: int = 0  # If set, a token sees this many tokens on each side.
    scale: float = 0.0  # Of the scores. 0 stands for head_dim ** -0.5.
    # Of a GPU's matrix instruction: f32, f16 or bf16. f16 saturates. A CPU may take f16 as bf16.
    operands: str = "f32"

    @property
    def group_size(self) -> int:
        """The number of query heads that share a KV head."""
        return self.num_heads // self.num_kv_heads

    @property
    def softmax_scale(self) -> float:
        return self.scale or self.head_dim**-0.5

    def results(self, *arguments: Any) -> Shapes:
        return [((arguments[0].shape[0], self.num_heads * self.head_dim), "f32")]

    def eager(self, qkv: Tensor, rows: Tensor, bias: Tensor | None) -> Tensor:
        outputs = []
        for own in qkv.tensor_split(rows[1:, Row.OFFSET].tolist()):
            heads = own.unflatten(1, (-1, self.head_dim))
            counts = [self.num_heads, self.num_kv_heads, self.num_kv_heads]
            queries, *shared = heads.split(counts, 1)
            keys, values = (each.repeat_interleave(self.group_size, 1) for each in shared)
            scores = torch.einsum("qhd,khd->hqk", queries, keys) * self.softmax_scale
            positions = torch.arange(len(own), device=qkv.device)
            distances = positions[:, None] - positions
            if bias is not None:
                reach = bias.shape[1] // 2
                scores += bias[:, distances.clamp(-reach, reach) + reach]
            if self.window:
                scores.masked_fill_(distances.abs() > self.window, -torch.inf)
            outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), values).flatten(1))
        return torch.cat(outputs)
