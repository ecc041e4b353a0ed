"""Reads a GPU matmul's activations, and makes them operands of the matrix unit.

Algorithm. Operands are x * inverse_rms * norm, divided by the row's scale (see `outliers`), and
rounded to the unit's type. A row's sum of squares is reduced in one fixed order: each thread sums
four inputs of each stretch, the workgroup reduces those to a few partial sums, and a reader adds
up these.

Memory.

    x              f32 [row][input]
    partial sums   f32 [row of the band][part], in shared memory
"""

import math
from typing import NamedTuple

from sharkrun.export.kernels.dsl.memory import Buffer
from sharkrun.export.kernels.dsl.values import F32, I32, INDEX, Value
from sharkrun.export.kernels.gpu import outliers
from sharkrun.export.kernels.gpu.matrix import MatrixUnit, Words
from sharkrun.export.kernels.gpu.workgroup import fold
from sharkrun.export.ops import Project

_VALUES_IN_FLIGHT = 64  # In each thread, while it sums squares.


class Row(NamedTuple):
    """What a thread needs to read one row."""

    base: Value  # The index in x of its first input.
    inverse_rms: Value | None  # None if the op has no norm.
    scale: Value | None  # None stands for 1.


class Activations:
    """A band of rows of x. Call `find_norms` before reading any."""

    def __init__(
        self,
        unit: MatrixUnit,
        op: Project,
        x: Buffer,
        norm: Buffer | None,
        first_row: Value,
        num_rows: Value,
        band_size: int,
    ) -> None:
        self._unit = unit
        self._workgroup = unit.workgroup
        self._width = op.matrix.inputs
        self._epsilon = op.norm_epsilon
        self._x = x
        self._norm = norm
        self._first_row = first_row
        self._num_rows = num_rows
        self._band_size = band_size
        self._num_parts = unit.workgroup.num_partials
        self._partial_sums = None
        if norm:
            self._partial_sums = unit.kernel.local_array(F32, row=band_size, part=self._num_parts)

    def find_norms(self) -> None:
        """Sums each row's squares, if the op has a norm. The whole workgroup must call it."""
        if self._partial_sums is None:
            return
        workgroup = self._workgroup
        kernel = workgroup.kernel
        starts = range(0, self._width, 4 * workgroup.width)
        num_fitting = max(_VALUES_IN_FLIGHT // (4 * len(starts)), 1)
        at_once = workgroup.unrolling(min(num_fitting, self._band_size))
        with kernel.loop(0, self._num_rows.to(INDEX), at_once) as first:
            rows = [(first.to(I32) + n).min(self._num_rows - 1) for n in range(at_once)]
            totals = []
            for row in rows:
                base = (self._first_row + row).to(INDEX) * self._width
                total = kernel.constant(0.0, F32)
                for start in starts:
                    for value in self._read(self._x, base, workgroup.lane * 4 + start, 4):
                        total = workgroup.fma(value, value, total)
                totals.append(total)
            workgroup.partial_sums(totals, [self._partial_sums.at(row) for row in rows])
        workgroup.barrier()

    def row(self, index: Value, scale: Value | None = None) -> Row:
        """Locates a row of the band, and finishes the reduction for its norm."""
        base = (self._first_row + index).to(INDEX) * self._width
        if self._partial_sums is None:
            return Row(base, None, scale)
        sums = [self._partial_sums[index, part] for part in range(self._num_parts)]
        mean_square = self._workgroup.fma(fold(sums, Value.__add__), 1 / self._width, self._epsilon)
        return Row(base, 1.0 / mean_square.math("sqrt"), scale)

    def operands(self, row: Row, start: Value, count: int, stride: int = 0) -> Words:
        """Reads `count` words of operands, whose inputs are `stride` apart, or else adjacent."""
        per_word = self._unit.per_word
        if stride in (0, per_word):
            values = self._normalised(row, start, count * per_word)
        else:
            starts = [start + word * stride for word in range(count)]
            values = [value for at in starts for value in self._normalised(row, at, per_word)]
        if row.scale is not None:
            values = outliers.scale_down(values, row.scale)
        return self._unit.pack(values)

    def find_scale(self, row: Row) -> Value:
        """Finds a row's scale. The whole workgroup must call it together, for the same row."""
        workgroup = self._workgroup
        largest = workgroup.kernel.variable(0, I32)
        with workgroup.kernel.loop(0, self._width, 4 * workgroup.width) as first:
            values = self._normalised(row, workgroup.lane * 4 + first, 4)
            largest.set(outliers.largest_magnitude(values).max(largest))
        return outliers.scale_for(workgroup.reduce(largest, Value.max))

    def store_scales(self, scales: Buffer) -> None:
        """Fills shared memory with each row's scale, for all threads to read."""
        workgroup = self._workgroup
        with workgroup.kernel.loop(0, self._num_rows.to(INDEX)) as index:
            scale = self.find_scale(self.row(index.to(I32)))
            with workgroup.kernel.when(workgroup.lane == 0):
                scales[index] = scale
        workgroup.barrier()

    def _normalised(self, row: Row, start: Value, count: int) -> list[Value]:
        values = self._read(self._x, row.base, start, count)
        if not self._norm or row.inverse_rms is None:
            return values
        has_rows = len(self._norm.shape) == 2  # Then it is laid out as x is.
        base = row.base if has_rows else self._workgroup.kernel.constant(0, INDEX)
        gains = self._read(self._norm, base, start, count)
        return [x * row.inverse_rms * gain for x, gain in zip(values, gains, strict=True)]

    def _read(self, buffer: Buffer, base: Value, start: Value, count: int) -> list[Value]:
        """Loads `count` elements of a row, with zeros past its end."""
        piece = math.gcd(self._width, count)  # So a piece is all inside the row, or all outside.
        values = []
        for offset in range(0, count, piece):
            is_inside = start + offset < self._width
            first = base + is_inside.where(start + offset, 0).to(INDEX)
            loaded = self._workgroup.load_run(buffer, first, piece, min(piece, 4))
            values += [is_inside.where(value, 0.0) for value in loaded]
        return values
