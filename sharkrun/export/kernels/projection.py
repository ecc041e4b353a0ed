"""What comes before and after a projection's product, for any target."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from sharkrun.export.kernels.builder import Buffer
from sharkrun.export.kernels.team import Team
from sharkrun.export.kernels.values import F32, I32, Value
from sharkrun.export.ops import Project
from sharkrun.export.packing import BLOCK, SCALE_WORDS, TILE, Matrix


@dataclass(frozen=True)
class Projection:
    op: Project
    x: Buffer
    weight: Buffer
    norm: Buffer | None
    bias: Buffer | None
    added: Buffer | None
    residual: Buffer | None
    out: Buffer

    def inverse_rms(self, team: Team, row: Value) -> Value:
        inputs, squares = self.op.matrix.inputs, team.variable(0.0)
        with team.across(inputs) as strip:
            x = team.load(self.x, row * inputs, strip)
            squares.set(team.fma(x, x, squares))
        return 1.0 / team.fma(team.sum(squares), 1 / inputs, self.op.norm_epsilon).math("sqrt")

    def finish(self, team: Team, row: Value, column: Value, sums: Sequence[Value]) -> None:
        """Stores a strip of columns, given its products: the gate's and the up matrix's, or one."""
        outputs = self.op.matrix.outputs
        strip, parts = team.strip(column, outputs), []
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


def read_weight(team: Team, matrix: Matrix, words: Buffer, column: Value, index: Value) -> Value:
    """One f32 weight for each lane, out of a packed matrix."""
    base, within = column // TILE * matrix.tile_words, (column % TILE).to(I32)

    def half(first_word: Value, element: Value) -> Value:
        return team.gather(words, base, first_word + (element >> 1)) >> ((element & 1) << 4)

    if matrix.kind == "f32":
        return team.gather(words, base, index * TILE + within).view(F32)
    if matrix.kind != "q8":
        return team.widen(half(index * (TILE // 2), within), matrix.kind)
    block = index // BLOCK * matrix.block_words
    pair = half(block + SCALE_WORDS + index % BLOCK // 2 * (TILE // 2), within)
    code = (pair << (24 - ((index & 1) << 3))).shift_signed(24)
    return code.to(F32) * team.widen(half(block, within), "f16")
