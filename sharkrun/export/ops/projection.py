"""The op for a linear layer, with everything that is fused into it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sharkrun.export.ops.base import Op, RowWise, Shapes
from sharkrun.export.ops.norm import rms_norm
from sharkrun.export.weights.base import CHUNK
from sharkrun.export.weights.packing import Matrix

# The constants of gpt-oss's activation.
SWIGLU_LIMIT = 7.0
SWIGLU_ALPHA = 1.702


@dataclass(frozen=True)
class Project(Op):
    """Computes `residual + activation(rms_norm(x) @ W.T + bias + added)`.

    Everything but the matmul is optional. `added` is a term for each token, such as LoRA's. For a
    gated matrix, `bias` and `added` hold the gate's columns and then the up matrix's. For experts'
    matrices, `groups` says which rows belong to which expert, as `experts.Group` returns it,
    and `bias` has one expert's after another.
    `norm` has the RMS norm's gains: a vector, or a row for each token.
    """

    matrix: Matrix
    norm_epsilon: float = 0.0
    # silu, gelu, gelu_tanh or clamped_swiglu. A gated matrix needs one.
    activation: str | None = None
    role: str = "project"  # Names its kernels in a profile.
    rotates: bool = False  # Applies `Hadamard` after the norm. Only a CPU's kernel can.

    @property
    def label(self) -> str:
        return self.role

    def results(self, *arguments: Any) -> Shapes:
        return [((arguments[0].shape[0], self.matrix.outputs), "f32")]

    def eager(
        self,
        x: Tensor,
        norm: Tensor | None,
        bias: Tensor | None,
        added: Tensor | None,
        residual: Tensor | None,
        groups: Tensor | None,
        *shards: Tensor,
    ) -> Tensor:
        if norm is not None:
            x = rms_norm(x, norm, self.norm_epsilon)
        if self.rotates:
            x = Hadamard().eager(x)
        experts, offsets = ([0], [0]) if groups is None else groups.T.tolist()
        runs = zip(experts, x.tensor_split(offsets[1:]), strict=True)
        used = [(expert, rows) for expert, rows in runs if len(rows)]
        y = x.new_empty(len(x), self.matrix.outputs * (2 if self.matrix.gated else 1))
        for (expert, rows), out in zip(used, y.split([len(rows) for _, rows in used]), strict=True):
            out.copy_(self.matrix.multiply(rows, *shards, expert=expert))
        if bias is not None:
            by_expert = bias.view(self.matrix.count, -1)
            bias = torch.cat([by_expert[expert].expand(len(rows), -1) for expert, rows in used])
        return self.epilogue(y, bias, added, residual)

    def epilogue(
        self, y: Tensor, bias: Tensor | None, added: Tensor | None, residual: Tensor | None
    ) -> Tensor:
        """Computes everything that follows the matmul."""
        if bias is not None:
            y = y + bias
        if added is not None:
            y = y + added
        if self.activation == "clamped_swiglu":
            gate, up = y.clamp(max=SWIGLU_LIMIT).chunk(2, dim=1)
            y = (up.clamp(min=-SWIGLU_LIMIT) + 1) * gate * (gate * SWIGLU_ALPHA).sigmoid()
        elif self.activation and self.matrix.gated:
            gate, up = y.chunk(2, dim=1)
            y = up * self._activate(gate)
        elif self.activation:
            y = self._activate(y)
        return y if residual is None else residual + y

    def _activate(self, y: Tensor) -> Tensor:
        if self.activation == "silu":
            return functional.silu(y)
        return functional.gelu(y, approximate="none" if self.activation == "gelu" else "tanh")


@dataclass(frozen=True)
class Hadamard(RowWise):
    """Multiplies each 32 columns by an orthonormal Hadamard matrix.

    A product is unchanged if both its operands get this. But an outlier is then spread over its
    block, which rounds to 8 bits with far less error.
    """

    def eager(self, x: Tensor) -> Tensor:
        matrix = x.new_ones(1, 1)
        while len(matrix) < CHUNK:
            matrix = torch.kron(x.new_tensor([[1, 1], [1, -1]]), matrix)
        return (x.unflatten(1, (-1, CHUNK)) @ matrix).flatten(1) * CHUNK**-0.5


@dataclass(frozen=True)
class Concatenate(Op):
    """Joins tensors by columns: the outputs of a projection whose parts differ in format."""

    def results(self, *arguments: Any) -> Shapes:
        return [((arguments[0].shape[0], sum(each.shape[1] for each in arguments)), "f32")]

    def eager(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, 1)
