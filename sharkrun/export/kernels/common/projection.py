"""What the CPU and GPU matmuls share: their arguments, how rows are divided, and the epilogue.

Rows are cut into bands (the M tiles of a GEMM), and a workgroup takes one. In a mixture of experts
the rows come sorted by expert, and a band never spans two experts.

    x          f32 [row][input]
    norm       f32 [input], or [row][input] with adapters
    bias       f32 [expert][part][output]; a gated matrix has two parts, the gate and the up matrix
    added      f32 [row][part][output], such as LoRA's term
    residual   f32 [row][output]
    groups     i32 [group][expert, first row]
    shards     i32 [tile][word] each: the packed weights
    out        f32 [row][output]
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from sharkrun.export.kernels.common.elementary import gelu
from sharkrun.export.kernels.common.paged import find_row
from sharkrun.export.kernels.dsl.memory import Buffer
from sharkrun.export.kernels.dsl.values import INDEX, Value, concatenate
from sharkrun.export.kernels.dsl.workgroup import Strip, Workgroup
from sharkrun.export.ops import Project
from sharkrun.export.ops.projection import SWIGLU_ALPHA, SWIGLU_LIMIT
from sharkrun.export.weights.packing import Matrix

# The fields of a group.
_EXPERT = 0
_FIRST_ROW = 1


class Band(NamedTuple):
    """Consecutive rows that are multiplied by the same matrix. With experts it may be empty."""

    first_row: Value
    num_rows: Value
    first_tile: Value  # Of that matrix, among all the experts' tiles.


@dataclass(frozen=True)
class Projection:
    """A `Project` op with the buffers of its kernel."""

    op: Project
    x: Buffer
    norm: Buffer | None
    bias: Buffer | None
    added: Buffer | None
    residual: Buffer | None
    groups: Buffer | None
    shards: list[Buffer]
    out: Buffer

    @classmethod
    def of(cls, op: Project, *buffers: Any) -> Self:
        """Names the op's arguments and its result, given in order."""
        x, norm, bias, added, residual, groups, *shards, out = buffers
        return cls(op, x, norm, bias, added, residual, groups, shards, out)

    @property
    def matrix(self) -> Matrix:
        return self.op.matrix

    def num_bands(self, band_size: int) -> Value:
        """How many bands to launch. With experts, that is enough for any routing."""
        num_rows = self.x.size(0)
        if self.groups:
            return num_rows // band_size + num_rows.min(self.matrix.count)
        return (num_rows + (band_size - 1)) // band_size

    def band(self, workgroup: Workgroup, index: Value, band_size: int) -> Band:
        """Finds the rows and the matrix of the band with this index."""
        num_rows = self.x.size(0)
        if not self.groups:
            first_row = index * band_size
            first_tile = workgroup.kernel.constant(0, INDEX)
            return Band(first_row, (num_rows - first_row).min(band_size), first_tile)
        groups = self.groups.shaped(group=None, field=2)
        num_experts = self.matrix.count

        def start_of(group: Value) -> Value:
            given = groups[group.min(num_experts - 1), _FIRST_ROW].to(INDEX).clamp(0, num_rows)
            return (group < num_experts).where(given, num_rows)

        def first_band_of(group: Value) -> Value:
            # This leaves each group enough bands, and at most one to spare, with no prefix sum.
            return start_of(group) // band_size + group

        group = find_row(workgroup, self.groups, first_band_of, index)
        first_row = start_of(group) + (index - first_band_of(group)).max(0) * band_size
        expert = groups[group, _EXPERT].clamp(0, num_experts - 1).to(INDEX)
        rows_left = start_of(group + 1) - first_row
        return Band(first_row, rows_left.clamp(0, band_size), expert * self.matrix.num_tiles)

    def epilogue(
        self, workgroup: Workgroup, band: Band, row: Value, strip: Strip, sums: Sequence[Value]
    ) -> None:
        """Finishes a strip of outputs, and stores it."""
        y = self.finish(workgroup, band, row, strip, sums)
        workgroup.write(self.out.by_rows().at(row), strip, y)

    def finish(
        self, workgroup: Workgroup, band: Band, row: Value, strip: Strip, sums: Sequence[Value]
    ) -> Value:
        """Applies bias, added term, activation and residual to a strip of outputs.

        `sums` has one value for each part: the gate's and the up matrix's, or just one.
        """
        parts = self._biased(workgroup, band, row, strip, sums)
        y = self._activate(workgroup, *parts) if self.op.activation else parts[0]
        return self._with_residual(workgroup, row, strip, y)

    def interleaved_epilogue(
        self,
        workgroup: Workgroup,
        band: Band,
        first_row: Value,
        strip: Strip,
        sums: Sequence[Sequence[Value]],
    ) -> None:
        """Is `epilogue` for a CPU's consecutive rows, whose number is a power of two.

        An activation is a long chain of instructions. One wide vector runs the rows' side by side.
        """
        rows = [first_row + offset for offset in range(len(sums))]
        by_row = [
            self._biased(workgroup, band, row, strip, own)
            for row, own in zip(rows, sums, strict=True)
        ]
        parts = [concatenate(part) for part in zip(*by_row, strict=True)]
        y = self._activate(workgroup, *parts) if self.op.activation else parts[0]
        for row, own in zip(rows, y.split(workgroup.width), strict=True):
            finished = self._with_residual(workgroup, row, strip, own)
            workgroup.write(self.out.by_rows().at(row), strip, finished)

    def _biased(
        self, workgroup: Workgroup, band: Band, row: Value, strip: Strip, sums: Sequence[Value]
    ) -> list[Value]:
        outputs = self.matrix.outputs
        parts = []
        for part, y in enumerate(sums):
            if self.bias:
                expert = band.first_tile.to(INDEX) // self.matrix.num_tiles if self.groups else 0
                biases = self.bias.shaped(expert=None, part=len(sums), output=outputs)
                y += workgroup.read(biases.at(expert, part), strip)
            if self.added:
                added = self.added.shaped(row=None, part=len(sums), output=outputs)
                y += workgroup.read(added.at(row, part), strip)
            parts.append(y)
        return parts

    def _with_residual(self, workgroup: Workgroup, row: Value, strip: Strip, y: Value) -> Value:
        if self.residual:
            y += workgroup.read(self.residual.by_rows().at(row), strip)
        return y

    def _activate(self, workgroup: Workgroup, gate: Value, up: Value | None = None) -> Value:
        """Every activation but the exact GELU is gate * sigmoid(z), for its own z."""
        if self.op.activation == "gelu":
            return workgroup.fma(gelu(workgroup, gate), 1.0 if up is None else up, 0.0)
        z = gate
        if self.op.activation == "clamped_swiglu":
            assert up is not None
            gate = gate.min(SWIGLU_LIMIT)
            up = up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1.0
            z = gate * SWIGLU_ALPHA
        if self.op.activation == "gelu_tanh":
            z = gate * (workgroup.fma(gate * gate, 0.044715, 1.0) * math.sqrt(8 / math.pi))
        numerator = gate if up is None else gate * up
        return workgroup.logistic(numerator, z)
