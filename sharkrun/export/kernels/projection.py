"""What comes after a projection's product, for any target."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from sharkrun.export.kernels.builder import Buffer
from sharkrun.export.kernels.team import Strip, Team
from sharkrun.export.kernels.values import Value
from sharkrun.export.ops import Project


@dataclass(frozen=True)
class Projection:
    op: Project
    x: Buffer
    norm: Buffer | None
    bias: Buffer | None
    added: Buffer | None
    residual: Buffer | None
    shards: list[Buffer]
    out: Buffer

    @classmethod
    def of(cls, op: Project, *buffers: Any) -> Self:
        x, norm, bias, added, residual, *shards, out = buffers
        return cls(op, x, norm, bias, added, residual, shards, out)

    def finish(self, team: Team, row: Value, strip: Strip, sums: Sequence[Value]) -> None:
        """Stores a strip of columns, given its products: the gate's and the up matrix's, or one."""
        outputs, parts = self.op.matrix.outputs, []
        for part, y in enumerate(sums):
            if self.bias:
                y += team.load(self.bias, part * outputs, strip)
            if self.added:
                y += team.load(self.added, (row * len(sums) + part) * outputs, strip)
            parts.append(y)
        y = parts[0]
        if self.op.matrix.gated:
            # Both activations are x * sigmoid(something). Ending on the division leaves no product
            # that LLVM could fuse with the residual's addition.
            if self.op.activation == "gelu_tanh":
                y *= team.fma(y * y, 0.044715, 1.0) * math.sqrt(8 / math.pi)
            y = parts[0] * parts[1] / (1.0 + team.exp(y * -1.0))
        if self.residual:
            y += team.load(self.residual, row * outputs, strip)
        team.store(self.out, row * outputs, strip, y)
