"""The matmul for many rows on any GPU. `prepare` has rounded the rows.

A workgroup takes a tile of rows and of pairs of weight tiles, and a wave takes one pair. Weights
are the A operand of the matrix unit (see `matrix`). They are stored in fragment order, and go
straight to registers. The rows are B, and are double-buffered in shared memory. Each slice of the
inputs is summed from zero, and then added to the totals (see `slices`).

Memory, beside the buffers in `common.projection`.

    panel   two steps of a tile's rows, in shared memory (see `matrix.Panel`)
"""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

from sharkrun.export.kernels.common.projection import Band, Projection
from sharkrun.export.kernels.dsl.values import F32, I32, INDEX, Value
from sharkrun.export.kernels.gpu.bands import own_band, store
from sharkrun.export.kernels.gpu.matrix import MatrixUnit, Panel, Sums, Words
from sharkrun.export.kernels.gpu.slices import ENOUGH_WORKGROUPS, Slices
from sharkrun.export.kernels.gpu.weights import WeightPrefetcher, Weights
from sharkrun.export.kernels.gpu.workgroup import GpuWorkgroup
from sharkrun.export.ops import Project, Shapes, Stage
from sharkrun.export.weights.base import RUN

THREADS = 256


@dataclass(frozen=True)
class Tiled(Stage):
    """Computes the rest of a projection, from prepared rows."""

    op: Project

    @property
    def label(self) -> str:
        return f"{self.op.role}_tiled"

    def results(self, *arguments: Any) -> Shapes:
        return self.op.results(*arguments)


@dataclass(frozen=True)
class _TileShape:
    """The outputs that a workgroup of `tiled` computes. Each wave has one pair, and some rows."""

    slices: Slices
    num_pairs: int
    wave_fragments: int  # Fragments of rows, in each wave.

    @property
    def wave_rows(self) -> int:
        return self.wave_fragments * self.slices.instruction.columns

    @property
    def num_rows(self) -> int:
        num_waves = THREADS // self.slices.instruction.wave
        return num_waves // self.num_pairs * self.wave_rows


def tiled(workgroup: GpuWorkgroup, job: Projection) -> None:
    """Chooses between two tile shapes at launch: the large one, if enough of it fill the card."""
    kernel = workgroup.kernel
    slices = Slices(job.matrix, workgroup.target)
    fragments = min(32 // slices.instruction.num_sums, 16)
    large = _TileShape(slices, num_pairs=4, wave_fragments=fragments)
    small = _TileShape(slices, num_pairs=2, wave_fragments=fragments // 4)

    def num_across(shape: _TileShape) -> Value:
        return kernel.constant(-(-job.matrix.num_pairs // shape.num_pairs), INDEX)

    large_bands = job.num_bands(large.num_rows)
    small_bands = job.num_bands(small.num_rows)
    is_tall = job.x.size(0) > small.num_rows * job.matrix.count
    is_large = (large_bands * num_across(large) >= ENOUGH_WORKGROUPS) & is_tall
    band_index, across = workgroup.early_grid(
        is_large.where(large_bands, small_bands),
        is_large.where(num_across(large), num_across(small)),
    )
    unit = MatrixUnit(workgroup, job.matrix.format.gpu_dtype)
    panel = Panel(unit, large.num_rows, 2 * slices.step_inputs)
    for shape, is_chosen in ((large, is_large), (small, is_large == 0)):
        with kernel.when(is_chosen), own_band(workgroup, job, band_index, shape.num_rows) as band:
            _Gemm(unit, job, shape, panel, band, across.to(I32)).compute()


class _Quad(NamedTuple):
    """Four words of a step's rows, which one thread copies to the panel."""

    row: Value
    word: Value


class _Gemm:
    """One workgroup of `tiled`. Here `job.x` holds prepared rows."""

    def __init__(
        self,
        unit: MatrixUnit,
        job: Projection,
        shape: _TileShape,
        panel: Panel,
        band: Band,
        across: Value,
    ) -> None:
        self.unit = unit
        self.workgroup = unit.workgroup
        self.kernel = unit.kernel
        self.job = job
        self.shape = shape
        self.slices = shape.slices
        self.panel = panel
        self.band = band
        self.pair = across * shape.num_pairs + unit.wave % shape.num_pairs
        self.wave_first_row = unit.wave // shape.num_pairs * shape.wave_rows  # Within the band.

    def compute(self) -> None:
        self._store_all(self._main_loop())

    def _main_loop(self) -> Sums:
        """Multiplies each step while the next step's rows and weights are being loaded."""
        unit = self.unit
        kernel = self.kernel
        slices = self.slices
        matrix = self.job.matrix
        fragment_rows = [
            self.wave_first_row + first
            for first in range(0, self.shape.wave_rows, slices.instruction.columns)
        ]
        zero = kernel.constant(0, I32)
        first_tile = self.band.first_tile + self.pair.min(matrix.num_pairs - 1) * 2
        weights = Weights(self.workgroup, matrix, self.job.shards, slices)
        tiles = first_tile, first_tile + 1
        prefetcher = WeightPrefetcher(unit, weights, tiles, zero, slices.num_steps)
        if not self.job.groups:
            self.workgroup.wait_for_inputs()
        self._write_panel(zero, self._load_rows(zero))

        totals = unit.zeros(2, self.shape.wave_fragments)
        with kernel.loop(0, slices.num_steps, slices.steps_per_slice) as first_step:
            slice_sums = unit.zeros(2, self.shape.wave_fragments)
            with kernel.loop(0, slices.steps_per_slice) as index:
                step = (first_step + index).to(I32)
                next_step = (step + 1).min(slices.num_steps - 1)
                next_rows = self._load_rows(next_step)
                a = prefetcher.take(step)
                self.workgroup.barrier()
                start = step % 2 * slices.step_inputs + unit.part * RUN
                b = [self.panel.read(first + unit.column, start, RUN) for first in fragment_rows]
                unit.multiply(a, b, slice_sums)
                self._write_panel((step + 1) % 2, next_rows)
            for key, registers in totals.items():
                for total, value in zip(registers, slice_sums[key], strict=True):
                    total.set(total + value)
        return totals

    def _store_all(self, totals: Sums) -> None:
        """Runs the epilogue in a loop over fragments, which keeps the code small.

        Registers cannot be indexed, so each pass stores fragment 0 and moves the others down.
        """
        unit = self.unit
        job = self.job
        # A buffer's size takes no register, and the large tile has none to spare.
        end_row = self.band.first_row + self.band.num_rows if job.groups else job.x.size(0)
        with self.kernel.loop(0, self.shape.wave_rows, unit.instruction.columns) as first:
            for register, (column, fragment_row) in enumerate(unit.places):
                row = self.band.first_row + self.wave_first_row + first + fragment_row
                sums: list[Value] = [totals[side, 0][register] for side in (0, 1)]
                if unit.needs_scaling:
                    scale = self._scale_of(row)
                    sums = [total * scale for total in sums]
                with self.kernel.when(row < end_row):
                    store(self.workgroup, job, self.band, row, self.pair * 2, column, sums)
            for side, fragment in itertools.product((0, 1), range(1, self.shape.wave_fragments)):
                moves = zip(totals[side, fragment - 1], totals[side, fragment], strict=True)
                for destination, total in moves:
                    destination.set(total)

    def _scale_of(self, row: Value) -> Value:
        x = self.job.x
        return x.by_rows()[row.to(INDEX).min(x.size(0) - 1), self.slices.operand_words].view(F32)

    def _own_quads(self) -> list[_Quad]:
        thread = self.workgroup.lane
        quads_per_row = self.slices.step_words // 4
        rows_at_once = min(THREADS // quads_per_row, self.shape.num_rows)
        row = thread // quads_per_row % rows_at_once
        word = thread % quads_per_row * 4
        return [_Quad(row + first, word) for first in range(0, self.shape.num_rows, rows_at_once)]

    def _load_rows(self, step: Value) -> list[Words]:
        """Loads this thread's share of a step's rows into registers."""
        x = self.job.x
        quads = self.kernel.view(x, I32 * 4)
        last_row = x.size(0) - 1
        loaded: list[Words] = []
        for quad in self._own_quads():
            row = (self.band.first_row + quad.row).min(last_row)
            first_word = row * x.fixed(1) + (step * self.slices.step_words + quad.word)
            loaded.append(quads[first_word // 4].elements())
        return loaded

    def _write_panel(self, half: Value, loaded: list[Words]) -> None:
        for quad, words in zip(self._own_quads(), loaded, strict=True):
            start = half * self.slices.step_inputs + quad.word * self.unit.per_word
            self.panel.write(quad.row, start, words)
