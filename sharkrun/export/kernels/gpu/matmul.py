"""The matmul kernels for GPUs: out[rows, outputs] = epilogue(norm(x) @ weights.T).

Weights are the A operand of the matrix unit (see `matrix`), so its rows are output columns, and
its columns are rows of x. A wave always works on a pair of weight tiles: 32 output columns.

Algorithm. Decode has few rows and is bound by memory, so it uses one kernel:

    stream    Split-K. A workgroup takes a band of rows and one pair of tiles. Each wave streams
              its own slice of the inputs, and the slices' sums meet in shared memory.

Prefill has many rows and is bound by arithmetic, so it uses two:

    prepare   Normalises and rounds each row once, into operands.
    tiled     A GEMM. A workgroup takes a tile of rows and of pairs. Rows are double-buffered in
              shared memory; weights are already in fragment order, and go straight to registers.

Both cut the inputs into the same slices, sum each slice from zero with the same instructions, and
add the slices in order, so a row gets the same bits from either. Where operands are f16, a row that
exceeds their range is scaled, as `outliers` describes.

Memory, beside the buffers in `common.projection`.

    slice sums      f32 [slice][tile of the pair][row][column], in `stream`'s shared memory
    prepared rows   i32 [row][operands, padded to whole slices; then the scale, if they are f16]
    panel           two steps of a tile's rows, in `tiled`'s shared memory (see `matrix.Panel`)
"""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from sharkrun.export.compiler.targets import Target
from sharkrun.export.kernels.common.projection import Band, Projection
from sharkrun.export.kernels.dsl.memory import Buffer
from sharkrun.export.kernels.dsl.values import F32, I32, INDEX, Value, vector
from sharkrun.export.kernels.dsl.workgroup import Strip
from sharkrun.export.kernels.gpu import outliers
from sharkrun.export.kernels.gpu.activations import Activations, Row
from sharkrun.export.kernels.gpu.matrix import MatrixUnit, Panel, Sums, Words, choose
from sharkrun.export.kernels.gpu.weights import PairOperands, WeightPrefetcher, Weights
from sharkrun.export.kernels.gpu.workgroup import GpuWorkgroup
from sharkrun.export.ops import Project, Shapes, Stage
from sharkrun.export.weights.base import RUN, TILE
from sharkrun.export.weights.packing import Matrix

THREADS = 256
_PLAIN_BAND_ROWS = 4  # Of `stream`, on a GPU with no matrix instruction.
_ENOUGH_WORKGROUPS = 128  # To fill a large card.


class Slices:
    """The split of the inputs (K) into slices, one for each wave of `stream`.

    A slice is a whole number of steps. In a step, each thread of a wave takes one run of inputs.
    """

    def __init__(self, matrix: Matrix, target: Target) -> None:
        self.instruction, dtype = choose(target, matrix.format.gpu_dtype)
        self.step_inputs = RUN * self.instruction.num_parts
        steps_needed = -(-matrix.inputs // self.step_inputs)
        num_waves = THREADS // self.instruction.wave
        self.steps_per_slice = -(-steps_needed // num_waves)
        self.count = -(-steps_needed // self.steps_per_slice)
        self.num_steps = self.count * self.steps_per_slice

        self.step_words = self.step_inputs if dtype == "f32" else self.step_inputs // 2
        self.operand_words = self.num_steps * self.step_words
        # A prepared row's scale follows its operands. It takes a whole step, to keep rows aligned.
        self.row_words = self.operand_words + (self.step_words if dtype == "f16" else 0)


@dataclass(frozen=True)
class Prepare(Stage):
    """Makes rows into operands: normalised, scaled, rounded, and zero-padded to whole slices."""

    op: Project
    num_words: int

    def results(self, *arguments: Any) -> Shapes:
        return [((arguments[0].shape[0], self.num_words), "i32")]


@dataclass(frozen=True)
class Tiled(Stage):
    """Computes the rest of a projection, from prepared rows."""

    op: Project

    @property
    def label(self) -> str:
        return f"{self.op.role}_tiled"

    def results(self, *arguments: Any) -> Shapes:
        return self.op.results(*arguments)


def stream(workgroup: GpuWorkgroup, job: Projection) -> None:
    slices = Slices(job.matrix, workgroup.target)
    fragment_rows = slices.instruction.columns
    band_size = fragment_rows if fragment_rows > 1 else _PLAIN_BAND_ROWS
    # Bands are the fastest axis, so that all but the first find the weights in the cache.
    band_index, pair = workgroup.grid(job.num_bands(band_size), job.matrix.num_pairs)
    with _band(workgroup, job, band_index, band_size) as band:
        _SplitK(workgroup, job, slices, band, band_size, pair.to(I32)).compute()


class _SplitK:
    """One workgroup of `stream`."""

    def __init__(
        self,
        workgroup: GpuWorkgroup,
        job: Projection,
        slices: Slices,
        band: Band,
        band_size: int,
        pair: Value,
    ) -> None:
        self.workgroup = workgroup
        self.kernel = workgroup.kernel
        self.job = job
        self.slices = slices
        self.band = band
        self.band_size = band_size
        self.pair = pair
        self.unit = unit = MatrixUnit(workgroup, job.matrix.format.gpu_dtype)
        self.first_step = unit.wave * slices.steps_per_slice

        weights = Weights(workgroup, job.matrix, job.shards)
        self.weights = WeightPrefetcher(unit, weights, band.first_tile + pair * 2, self.first_step)
        self.activations = Activations(
            unit, job.op, job.x, job.norm, band.first_row, band.num_rows, band_size
        )
        # This thread's row in each fragment. Past the end of the band, the last row is repeated.
        self.own_rows = [
            (unit.column + first).min(band.num_rows - 1)
            for first in range(0, band_size, slices.instruction.columns)
        ]
        self.shared = self.kernel.local(unit.num_waves * 2 * band_size * TILE, F32)

    def compute(self) -> None:
        def prefetched(step: Value) -> PairOperands:
            next_step = (step + 1).min(self.slices.steps_per_slice - 1)
            return self.weights.advance(self.first_step + next_step)

        rows = [self.activations.row(index) for index in self.own_rows]
        saturation = self._sum_slice(prefetched, rows)
        if self.unit.needs_scaling:
            self._add_slices(self._redo_if_saturated(saturation))
        else:
            self.workgroup.barrier()
            self._add_slices(None)

    def _sum_slice(self, weights_at: Callable[[Value], PairOperands], rows: Sequence[Row]) -> Value:
        """Leaves this wave's sums in shared memory. Returns the thread's `outliers.saturation`."""
        unit = self.unit
        sums = unit.zeros(2, len(rows))
        saturation = self.kernel.variable(0, I32)
        with self.kernel.loop(0, self.slices.steps_per_slice) as step:
            a = weights_at(step)
            start = (self.first_step + step) * self.slices.step_inputs + unit.part * RUN
            b = [self.activations.operands(row, start) for row in rows]
            unit.multiply(a, b, sums)
            if unit.needs_scaling:
                saturation.set(saturation | outliers.saturation([*itertools.chain(*b)]))

        slice_sums = self.shared.shaped(slice=None, side=2, row=self.band_size, column=TILE)
        for (side, fragment), totals in sums.items():
            first_row = fragment * unit.instruction.columns
            for total, (column, row) in zip(totals, unit.places, strict=True):
                slice_sums.starting_at(unit.wave, 0, row, column)[0, side, first_row, 0] = total
        return saturation

    def _redo_if_saturated(self, saturation: Value) -> Buffer:
        """Sums the band again with scaled rows, if any overflowed f16. Returns each row's scale.

        Finding the scales first would have every workgroup read its rows twice. Outliers are rare,
        so the first pass assumes that there are none.
        """
        workgroup = self.workgroup
        scales = self.kernel.local(self.band_size, F32)
        for row in workgroup.distribute(self.band_size):
            scales[row] = 1.0
        with self.kernel.when(workgroup.reduce(saturation, operator.or_) > 0):
            self.activations.store_scales(scales)
            rows = [self.activations.row(index, scales[index]) for index in self.own_rows]
            # If this pass prefetched too, LLVM would keep the first step's weights in registers
            # for it throughout the first pass, and occupancy would fall.
            self._sum_slice(lambda step: self.weights.load_now(self.first_step + step), rows)
            workgroup.barrier()
        return scales

    def _add_slices(self, scales: Buffer | None) -> None:
        """Adds the slices in order and stores the result. A thread takes one row and column."""
        num_items = self.band_size * TILE
        slice_sums = self.shared.shaped(slice=None, side=2, item=num_items)
        for item in self.workgroup.distribute(num_items):
            totals = []
            for side in (0, 1):
                total = self.kernel.constant(0.0, F32)
                for index in range(self.slices.count):
                    total += slice_sums[index, side, item]
                totals.append(total)
            if scales:
                totals = [total * scales[item // TILE] for total in totals]
            row = self.band.first_row + item // TILE
            _store(self.workgroup, self.job, self.band, row, self.pair, item % TILE, totals)


def prepare(
    workgroup: GpuWorkgroup, stage: Prepare, x: Buffer, norm: Buffer | None, out: Buffer
) -> None:
    """A workgroup takes one row, and each thread writes runs of its operands."""
    kernel = workgroup.kernel
    matrix = stage.op.matrix
    (row,) = workgroup.grid(x.size(0))
    unit = MatrixUnit(workgroup, matrix.format.gpu_dtype)
    activations = Activations(unit, stage.op, x, norm, row.to(I32), kernel.constant(1, I32), 1)
    source = activations.row(kernel.constant(0, I32))
    operand_words = Slices(matrix, workgroup.target).operand_words
    if unit.needs_scaling:
        scale = activations.find_scale(source)
        source = Row(source.base, source.inverse_rms, scale)
        with kernel.when(workgroup.lane == 0):
            out.by_rows()[row, operand_words] = scale.view(I32)

    quads = kernel.view(out, I32 * 4)  # For 16-byte stores.
    run_words = RUN // unit.per_word
    with kernel.loop(workgroup.lane.to(INDEX), operand_words // run_words, THREADS) as run:
        words = activations.operands(source, run.to(I32) * RUN)
        for offset in range(0, run_words, 4):
            first_word = row * stage.num_words + run * run_words + offset
            quads[first_word // 4] = vector(words[offset : offset + 4])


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
    is_large = (large_bands * num_across(large) >= _ENOUGH_WORKGROUPS) & is_tall
    band_index, across = workgroup.grid(
        is_large.where(large_bands, small_bands),
        is_large.where(num_across(large), num_across(small)),
    )
    unit = MatrixUnit(workgroup, job.matrix.format.gpu_dtype)
    panel = Panel(unit, large.num_rows, 2 * slices.step_inputs)
    for shape, is_chosen in ((large, is_large), (small, is_large == 0)):
        with kernel.when(is_chosen), _band(workgroup, job, band_index, shape.num_rows) as band:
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
        weights = Weights(self.workgroup, matrix, self.job.shards)
        prefetcher = WeightPrefetcher(unit, weights, first_tile, zero)
        self._write_panel(zero, self._load_rows(zero))

        totals = unit.zeros(2, self.shape.wave_fragments)
        with kernel.loop(0, slices.num_steps, slices.steps_per_slice) as first_step:
            slice_sums = unit.zeros(2, self.shape.wave_fragments)
            with kernel.loop(0, slices.steps_per_slice) as index:
                step = (first_step + index).to(I32)
                next_step = (step + 1).min(slices.num_steps - 1)
                next_rows = self._load_rows(next_step)
                a = prefetcher.advance(next_step)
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
        with self.kernel.loop(0, self.shape.wave_rows, unit.instruction.columns) as first:
            for register, (column, fragment_row) in enumerate(unit.places):
                row = self.band.first_row + self.wave_first_row + first + fragment_row
                sums: list[Value] = [totals[side, 0][register] for side in (0, 1)]
                if unit.needs_scaling:
                    scale = self._scale_of(row)
                    sums = [total * scale for total in sums]
                _store(self.workgroup, self.job, self.band, row, self.pair, column, sums)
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


@contextmanager
def _band(workgroup: GpuWorkgroup, job: Projection, index: Value, size: int) -> Iterator[Band]:
    """Yields a band in i32, and skips the `with` body if it is an expert's empty one."""
    band = Band(*(field.to(I32) for field in job.band(workgroup, index, size)))
    with workgroup.kernel.when(band.num_rows > 0) if job.groups else nullcontext():
        yield band


def _store(
    workgroup: GpuWorkgroup,
    job: Projection,
    band: Band,
    row: Value,
    pair: Value,
    column: Value,
    sums: Sequence[Value],
) -> None:
    """Applies the epilogue to one row's sums for the same column of both tiles of a pair."""
    if job.matrix.gated:
        output_tiles = [(pair, sums)]
    else:
        output_tiles = [(pair * 2 + side, [total]) for side, total in enumerate(sums)]
    # A buffer's size takes no register, and the large tile has none to spare.
    end_row = band.first_row + band.num_rows if job.groups else job.x.size(0)
    for tile, parts in output_tiles:
        output = tile * TILE + column
        with workgroup.kernel.when((row < end_row) & (output < job.matrix.outputs)):
            job.epilogue(workgroup, band, row.to(INDEX), Strip(output, output, None), parts)
