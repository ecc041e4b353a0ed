"""What one workgroup of NVIDIA's GEMM does. `gemm` launches it.

Four warps take a band of prepared rows and four pairs of weight tiles, one for each warp. The rows
are the B operand. `cp.async` brings them to shared memory, steps ahead, and from there Hopper's
`wgmma` reads them itself, while other GPUs use `ldmatrix` and `mma`. Weights are the A operand, and
are unpacked in registers, so any format serves.

Each slice of the inputs is summed from zero (see `gpu/slices.py`), and then added to the totals.
Those are in shared memory, which leaves registers for a second workgroup on the SM.

Shared memory.

    stages   [stage][row][quad ^ row % 8], and then each warp's weights, if the tile copies them
    totals   f32 [row][128 columns], swizzled. A gated matrix has the gate's 64 columns first.
"""

from collections.abc import Sequence
from typing import NamedTuple

from sharkrun.export.kernels.common.projection import Band, Projection
from sharkrun.export.kernels.cuda import ptx
from sharkrun.export.kernels.cuda.ptx import QUAD_BYTES, WARP
from sharkrun.export.kernels.cuda.weight_ring import WeightSlots, slot_bytes
from sharkrun.export.kernels.dsl.memory import View
from sharkrun.export.kernels.dsl.values import F32, I32, INDEX, Value, ceil_div
from sharkrun.export.kernels.dsl.workgroup import Strip
from sharkrun.export.kernels.gpu.matrix import MatrixUnit, Sums
from sharkrun.export.kernels.gpu.slices import Slices
from sharkrun.export.kernels.gpu.weights import TileOperands, WeightPrefetcher, Weights
from sharkrun.export.kernels.gpu.workgroup import GpuWorkgroup
from sharkrun.export.weights.base import TILE
from sharkrun.export.weights.packing import Matrix

THREADS = 128
NUM_PAIRS = THREADS // WARP
COLUMNS = 2 * TILE * NUM_PAIRS
_ROW_BYTES = 8 * QUAD_BYTES  # Of one step's operands.
_TOTALS_ROW_BYTES = 4 * COLUMNS


class Tile(NamedTuple):
    num_rows: int
    num_stages: int  # Steps of rows in shared memory.
    copies_weights: bool  # To the stages too. Otherwise they are loaded into registers.


def row_scale(job: Projection, slices: Slices, row: Value) -> Value:
    return job.x.by_rows()[row.to(INDEX), slices.operand_words].view(F32)


def _stage_bytes(tile: Tile, matrix: Matrix) -> int:
    weights = NUM_PAIRS * slot_bytes(matrix.format, 2) if tile.copies_weights else 0
    return ceil_div(tile.num_rows * _ROW_BYTES + weights, 1024) * 1024


def shared_bytes(tile: Tile, matrix: Matrix) -> int:
    return tile.num_stages * _stage_bytes(tile, matrix) + tile.num_rows * _TOTALS_ROW_BYTES


class GemmTile:
    """Call `multiply`, and then one of the two methods that store the totals."""

    def __init__(
        self,
        workgroup: GpuWorkgroup,
        job: Projection,
        slices: Slices,
        tile: Tile,
        memory: Value,
        band: Band,
        across: Value,
    ) -> None:
        self.workgroup = workgroup
        self.kernel = workgroup.kernel
        self.unit = MatrixUnit(workgroup, job.matrix.format.gpu_dtype)
        self.job = job
        self.slices = slices
        self.tile = tile
        self.band = band
        self.across = across
        self.stages = memory
        self.stage_bytes = _stage_bytes(tile, job.matrix)
        self.totals = memory + tile.num_stages * self.stage_bytes

    def multiply(self, first_slice: Value, num_slices: Value | int) -> None:
        """Leaves the sum of these slices in the totals."""
        workgroup = self.workgroup
        kernel = self.kernel
        matrix = self.job.matrix
        num_stages = self.tile.num_stages
        per_slice = self.slices.steps_per_slice
        first_step = first_slice * per_slice
        num_steps = num_slices * per_slice
        stop_step = first_step + num_steps

        pair = (self.across * NUM_PAIRS + self.unit.wave).min(matrix.num_pairs - 1)
        tiles = [self.band.first_tile + pair * 2 + side for side in (0, 1)]
        weights = Weights(workgroup, matrix, self.job.shards, self.slices)
        slots = WeightSlots(self.unit, weights, tiles)
        own_slot = self.tile.num_rows * _ROW_BYTES + self.unit.wave * slot_bytes(matrix.format, 2)
        prefetcher = None
        if not self.tile.copies_weights:
            prefetcher = WeightPrefetcher(self.unit, weights, tiles, first_step, num_steps)
        first_stages = [
            (first_step + n, self.stages + n * self.stage_bytes) for n in range(num_stages - 1)
        ]
        for step, stage in () if prefetcher else first_stages:
            with kernel.when(step < stop_step):
                slots.copy(step, stage + own_slot)
        if not self.job.groups:
            workgroup.wait_for_inputs()
        for step, stage in first_stages:
            with kernel.when(step < stop_step):
                self._copy_rows(step, stage)
            ptx.commit_copies(kernel)

        # The offsets of this step's stage, and of the one that the step before has finished with.
        current = kernel.variable(0, I32)
        spare = kernel.variable((num_stages - 1) * self.stage_bytes, I32)
        with kernel.loop(first_step.to(INDEX), stop_step.to(INDEX), per_slice) as slice_start:
            sums = self.unit.zeros(2, self.tile.num_rows // 8)
            with kernel.loop(0, per_slice) as offset:
                step = (slice_start + offset).to(I32)
                stage = self.stages + current
                ptx.wait_for_copies(kernel, num_stages - 2)
                if workgroup.target.is_hopper:
                    ptx.publish_to_warpgroup(kernel)
                workgroup.barrier()
                a = prefetcher.take(step) if prefetcher else slots.operands(step, stage + own_slot)
                ahead = step + (num_stages - 1)
                with kernel.when(ahead < stop_step):
                    self._copy_rows(ahead, self.stages + spare)
                    if not prefetcher:
                        slots.copy(ahead, self.stages + spare + own_slot)
                ptx.commit_copies(kernel)
                self._multiply_step(a, stage, sums)
                spare.set(current)
                following = current + self.stage_bytes
                current.set((following < num_stages * self.stage_bytes).where(following, 0))
            self._add_to_totals(sums, is_first=slice_start == first_step)
        workgroup.barrier()

    def _copy_rows(self, step: Value, stage: Value) -> None:
        """Starts copying a step of the band. Rows past its end become zeros."""
        x = self.job.x
        row = self.workgroup.lane // 8
        quad = self.workgroup.lane % 8
        first_word = (self.band.first_row + row).to(INDEX) * x.fixed(1)
        in_row = step * self.slices.step_words + quad * 4
        source = ptx.address_of(x, first_word + in_row.to(INDEX))
        destination = stage + row * _ROW_BYTES + (quad ^ row % 8) * QUAD_BYTES
        whole = self.kernel.constant(QUAD_BYTES, I32)
        for first in range(0, self.tile.num_rows, THREADS // 8):
            size = (row + first < self.band.num_rows).where(whole, 0)
            offset = first * 4 * x.fixed(1)
            ptx.copy_async(destination + first * _ROW_BYTES, source + offset, num_read=size)

    def _multiply_step(self, a: TileOperands, stage: Value, sums: Sums) -> None:
        fragments = range(self.tile.num_rows // 8)
        if self.workgroup.target.is_hopper:
            registers = [[word for both in zip(*rows, strict=True) for word in both] for rows in a]
            by_side = [[each for j in fragments for each in sums[side, j]] for side in (0, 1)]
            ptx.multiply_by_warpgroup(self.unit.kind, registers, stage, by_side)
            return
        lane = self.workgroup.lane % WARP
        for first in (0, 4):
            own = stage + lane % 8 * _ROW_BYTES + ((lane // 8 + first) ^ lane % 8) * QUAD_BYTES
            b = [ptx.load_matrices(own + j * 8 * _ROW_BYTES) for j in fragments]
            self.unit.multiply([[row[first : first + 4] for row in rows] for rows in a], b, sums)

    def _total_at(self, row: Value, column: Value) -> Value:
        """Returns a total's address. The swizzle gives the four rows of a store their own banks."""
        return self.totals + row * _TOTALS_ROW_BYTES + (column ^ (row // 2 % 4 * 8)) * 4

    def _add_to_totals(self, sums: Sums, is_first: Value) -> None:
        """Each total belongs to one thread until the end, so this needs no barrier."""
        wave = self.unit.wave
        places = []
        for side in (0, 1):
            tile = wave + side * NUM_PAIRS if self.job.matrix.gated else wave * 2 + side
            for register, (column, row) in enumerate(self.unit.places):
                address = self._total_at(row, tile * TILE + column)
                places += [
                    (address + j * 8 * _TOTALS_ROW_BYTES, sums[side, j][register])
                    for j in range(self.tile.num_rows // 8)
                ]
        with self.kernel.when(is_first):
            for address, value in places:
                ptx.store_shared(address, value)
        with self.kernel.when(is_first == 0):
            for first in range(0, len(places), 16):
                some = places[first : first + 16]
                totals = [ptx.load_shared(address, F32) + value for address, value in some]
                for (address, _), total in zip(some, totals, strict=True):
                    ptx.store_shared(address, total)

    def store_totals(self, slice_sums: View, index: Value) -> None:
        """Writes the totals as one slice's sums. A warp takes a row, and a thread four columns."""
        column = self.workgroup.lane % WARP * 4
        quads = self.kernel.view(slice_sums.buffer, F32 * 4)
        with self.kernel.loop(
            self.unit.wave.to(INDEX), self.band.num_rows.to(INDEX), NUM_PAIRS
        ) as row:
            at = slice_sums.address(self.band.first_row.to(INDEX) + row, index, self.across, column)
            quads[at // 4] = ptx.load_shared(self._total_at(row.to(I32), column), F32 * 4)

    def store_output(self) -> None:
        """Applies the epilogue. A thread takes one output, and several rows at a time."""
        workgroup = self.workgroup
        job = self.job
        num_parts = 2 if job.matrix.gated else 1
        num_outputs = COLUMNS // num_parts
        column = workgroup.lane % num_outputs
        output = self.across * num_outputs + column
        strip = Strip(output, output, None)
        at_once = 8 if job.op.activation else 32
        first_row = (workgroup.lane // num_outputs * at_once).to(INDEX)
        with (
            self.kernel.when(output < job.matrix.outputs),
            self.kernel.loop(first_row, self.band.num_rows.to(INDEX), at_once * num_parts) as first,
        ):
            # All loads come first, to be in flight together. Rows past the end repeat the last.
            results = []
            for offset in range(at_once):
                in_band = (first.to(I32) + offset).min(self.band.num_rows - 1)
                row = (self.band.first_row + in_band).to(INDEX)
                places = [
                    self._total_at(in_band, column + n * num_outputs) for n in range(num_parts)
                ]
                sums: Sequence[Value] = [ptx.load_shared(place, F32) for place in places]
                if self.unit.needs_scaling:
                    scale = row_scale(job, self.slices, row)
                    sums = [total * scale for total in sums]
                results.append((row, job.finish(workgroup, self.band, row, strip, sums)))
            for row, result in results:
                workgroup.write(job.out.row(row), strip, result)
