"""The matmul kernel for a GPU's few rows, which is bound by reading the weights.

It computes out[rows, outputs] = epilogue(norm(x) @ weights.T) with split-K. Weights are the A
operand of the matrix unit (see `matrix`), and rows of x are the columns of B. A workgroup takes a
band of rows and one or two tiles of 16 outputs. Each wave streams its own slice of the inputs (see
`slices`), and the slices' sums meet in shared memory.

A wave rounds as many steps of the rows as fit in its part of shared memory, and then multiplies
those. So the cost of rounding follows the number of rows, and one row takes a single pass. With no
matrix instruction there is nothing to round, and each thread loads the rows itself.

Where operands are f16, a row beyond their range is scaled, as `outliers` describes. Finding the
scales first would take another pass over the rows, so the first try assumes that there are none.

Shared memory, beside the buffers in `common.projection`.

    staged rows   i32 [wave][step][row][one step's operands, and 16 bytes against bank conflicts]
    slice sums    f32 [wave][tile][row][column]. On NVIDIA, the wave's `WeightRing` is there first.
"""

import operator
from collections.abc import Sequence

from sharkrun.export.compiler.targets import Target
from sharkrun.export.kernels.common.projection import Band, Projection
from sharkrun.export.kernels.cuda import ptx
from sharkrun.export.kernels.cuda.weight_ring import WeightRing, WeightSlots, slot_bytes
from sharkrun.export.kernels.dsl.memory import View
from sharkrun.export.kernels.dsl.values import BOOL, F32, I32, INDEX, Value, vector
from sharkrun.export.kernels.gpu import outliers
from sharkrun.export.kernels.gpu.activations import Activations, Row
from sharkrun.export.kernels.gpu.bands import own_band, store
from sharkrun.export.kernels.gpu.matrix import PLAIN, MatrixUnit, Sums
from sharkrun.export.kernels.gpu.slices import ENOUGH_WORKGROUPS, Slices
from sharkrun.export.kernels.gpu.weights import WeightPrefetcher, Weights
from sharkrun.export.kernels.gpu.workgroup import GpuWorkgroup
from sharkrun.export.weights.base import TILE
from sharkrun.export.weights.packing import Matrix

_BAND_ROWS = 16
_PLAIN_BAND_ROWS = 4  # On a GPU with no matrix instruction.
_QUADS_AT_ONCE = 4  # That each thread has in flight, while it stages rows. A norm doubles each.
_RESIDENT_THREADS = 512  # On an SM.
_Feed = WeightRing | WeightPrefetcher


def stream(workgroup: GpuWorkgroup, job: Projection) -> None:
    matrix = job.matrix
    slices = Slices(matrix, workgroup.target)
    band_size = _PLAIN_BAND_ROWS if slices.instruction is PLAIN else _BAND_ROWS
    is_narrow = matrix.count == 1 and matrix.num_pairs < ENOUGH_WORKGROUPS
    num_tiles = 1 if is_narrow and not matrix.gated else 2
    workgroup.limit_registers(_RESIDENT_THREADS // workgroup.width)
    # Bands are the fastest axis, so that all but the first find the weights in the cache.
    band_index, across = workgroup.early_grid(
        job.num_bands(band_size), matrix.num_tiles // num_tiles
    )
    with own_band(workgroup, job, band_index, band_size) as band:
        tiles = [across.to(I32) * num_tiles + index for index in range(num_tiles)]
        _SplitK(workgroup, job, slices, band, band_size, tiles).compute()


def _ring_bytes(matrix: Matrix, slices: Slices, target: Target) -> int:
    """Returns how many bytes of weights a warp keeps in flight: more, if an SM has few warps."""
    if slices.threads == 256:
        return 8 << 10
    size = 12 << 10 if target.is_hopper else 8 << 10  # Hopper has more shared memory.
    return 2 * size if matrix.num_pairs < 2 * ENOUGH_WORKGROUPS else size


class _SplitK:
    """One workgroup of `stream`."""

    def __init__(
        self,
        workgroup: GpuWorkgroup,
        job: Projection,
        slices: Slices,
        band: Band,
        band_size: int,
        tiles: Sequence[Value],
    ) -> None:
        self.workgroup = workgroup
        self.kernel = kernel = workgroup.kernel
        self.job = job
        self.slices = slices
        self.band = band
        self.band_size = band_size
        self.tiles = tiles
        self.unit = unit = MatrixUnit(workgroup, job.matrix.format.gpu_dtype)
        self.activations = Activations(
            unit, job.op, job.x, job.norm, band.first_row, band.num_rows, band_size
        )
        self.first_step = unit.wave * slices.steps_per_slice
        # This thread's row in each fragment. Past the end of the band, the last row is repeated.
        self.own_rows = [
            (unit.column + first).min(band.num_rows - 1)
            for first in range(0, band_size, slices.instruction.columns)
        ]
        self.scales = kernel.local(band_size, F32) if unit.needs_scaling else None

        wave_words = len(tiles) * band_size * TILE
        self.ring_depth = 0
        if slices.uses_cuda_tensor_cores:
            ring_bytes = _ring_bytes(job.matrix, slices, workgroup.target)
            size = slot_bytes(job.matrix.format, len(tiles))
            self.ring_depth = min(ring_bytes // size, slices.steps_per_slice)
            wave_words = max(wave_words, self.ring_depth * size // 4)
        memory = kernel.local(unit.num_waves * wave_words, F32, alignment=128)
        self.slice_sums = memory.strided(wave=wave_words, tile=band_size * TILE, row=TILE, column=1)

    def compute(self) -> None:
        workgroup = self.workgroup
        if self.scales is None:
            self._sum_slice(self.kernel.constant(1, BOOL))
            workgroup.barrier()
        else:
            for row in workgroup.distribute(self.band_size):
                self.scales[row] = 1.0
            is_needed = self.kernel.variable(1, BOOL)
            with self.kernel.loop(0, 2) as attempt, self.kernel.when(is_needed):
                saturation = self._sum_slice(is_first_try=attempt == 0)
                is_needed.set(workgroup.reduce(saturation, operator.or_) > 0)
        self._add_slices()

    def _sum_slice(self, is_first_try: Value) -> Value:
        """Leaves this wave's sums in shared memory. Returns the thread's `outliers.saturation`."""
        unit = self.unit
        # The weights depend on no earlier kernel, so their loads start first.
        weights = self._start_weights()
        with self.kernel.when(is_first_try):
            if not self.job.groups:
                self.workgroup.wait_for_inputs()
            self.activations.find_norms()
        if self.scales:
            with self.kernel.when(is_first_try == 0):
                self.activations.store_scales(self.scales)
            self.workgroup.barrier()

        sums = unit.zeros(len(self.tiles), len(self.own_rows))
        multiply = self._multiply_plain if unit.instruction is PLAIN else self._multiply_staged
        saturation = multiply(weights, sums)
        self.workgroup.wave_barrier()
        for (tile, fragment), totals in sums.items():
            first_row = fragment * unit.instruction.columns
            for total, (column, row) in zip(totals, unit.places, strict=True):
                own = self.slice_sums.starting_at(unit.wave, 0, row, column)
                own[0, tile, first_row, 0] = total
        return saturation

    def _start_weights(self) -> _Feed:
        weights = Weights(self.workgroup, self.job.matrix, self.job.shards, self.slices)
        tiles = [self.band.first_tile + tile for tile in self.tiles]
        steps = self.first_step, self.slices.steps_per_slice
        if not self.ring_depth:
            return WeightPrefetcher(self.unit, weights, tiles, *steps)
        memory = ptx.address_of(self.slice_sums.buffer, self.slice_sums.address(self.unit.wave))
        slots = WeightSlots(self.unit, weights, tiles)
        return WeightRing(slots, memory.to(I32), self.ring_depth, *steps)

    def _multiply_plain(self, weights: _Feed, sums: Sums) -> Value:
        slices = self.slices
        rows = [self._row(index) for index in self.own_rows]
        with self.kernel.loop(0, slices.steps_per_slice) as offset:
            step = self.first_step + offset
            a = weights.take(step)
            start = step * slices.step_inputs
            b = [self.activations.operands(row, start, slices.step_words) for row in rows]
            self.unit.multiply(a, b, sums)
        return self.kernel.constant(0, I32)

    def _multiply_staged(self, weights: _Feed, sums: Sums) -> Value:
        unit = self.unit
        kernel = self.kernel
        per_slice = self.slices.steps_per_slice
        # An item is one step of one row. Rows are padded to a power of two, to divide by shifts.
        capacity = self.band_size
        row_bits = kernel.constant(0, I32)
        for bits in range(self.band_size.bit_length() - 1):
            row_bits = (self.band.num_rows > 1 << bits).where(bits + 1, row_bits)
        quads = self.slices.step_words // 4 + 1
        staged = kernel.local_array(I32 * 4, wave=unit.num_waves, item=capacity, quad=quads)
        staged = staged.at(unit.wave)

        saturation = kernel.variable(0, I32)
        chunk_steps = capacity >> row_bits
        with kernel.loop(0, per_slice, chunk_steps.to(INDEX)) as offset:
            first_step = self.first_step + offset
            num_steps = chunk_steps.min(per_slice - offset.to(I32))
            self.workgroup.wave_barrier()
            saturation.set(saturation | self._stage(staged, first_step, num_steps, row_bits))
            self.workgroup.wave_barrier()
            with kernel.loop(0, num_steps.to(INDEX)) as index:
                own = staged.starting_at(index.to(I32) << row_bits, unit.part * 2)
                b = [[*own[row, 0].elements(), *own[row, 1].elements()] for row in self.own_rows]
                unit.multiply(weights.take(first_step + index), b, sums)
        return saturation

    def _stage(self, staged: View, first_step: Value, num_steps: Value, row_bits: Value) -> Value:
        """Rounds some steps of the rows into `staged`, and returns their `outliers.saturation`."""
        kernel = self.kernel
        slices = self.slices
        wave = slices.instruction.wave
        quads_per_item = slices.step_words // 4
        items_per_pass = wave // quads_per_item
        lane = self.workgroup.lane % wave
        quad = lane % quads_per_item
        in_step = slices.input_of(part=quad // 2, word=quad % 2 * 4)
        num_items = num_steps << row_bits
        at_once = self.workgroup.unrolling(_QUADS_AT_ONCE // (2 if self.job.norm else 1))

        saturation = kernel.variable(0, I32)
        with kernel.loop(0, num_items.to(INDEX), at_once * items_per_pass) as first:
            items = [lane // quads_per_item + first + n * items_per_pass for n in range(at_once)]
            loaded = []
            for item in items:
                inside = item.min(num_items - 1)
                row = self._row((inside & ((1 << row_bits) - 1)).min(self.band.num_rows - 1))
                start = (first_step + (inside >> row_bits)) * slices.step_inputs + in_step
                loaded.append(self.activations.operands(row, start, 4, slices.word_stride))
            for item, words in zip(items, loaded, strict=True):
                with kernel.when(item < num_items):
                    staged[item, quad] = vector(words)
                if self.scales:
                    saturation.set(saturation | outliers.saturation(words))
        return saturation

    def _row(self, index: Value) -> Row:
        return self.activations.row(index, self.scales[index] if self.scales else None)

    def _add_slices(self) -> None:
        """Adds the slices in order and stores the result. A thread takes one row and column."""
        for item in self.workgroup.distribute(self.band_size * TILE):
            row = item // TILE
            column = item % TILE
            with self.kernel.when(row < self.band.num_rows):
                totals = []
                for tile in range(len(self.tiles)):
                    total = self.kernel.constant(0.0, F32)
                    for index in range(self.slices.count):
                        total += self.slice_sums[index, tile, row, column]
                    totals.append(total * self.scales[row] if self.scales else total)
                row += self.band.first_row
                store(self.workgroup, self.job, self.band, row, self.tiles[0], column, totals)
