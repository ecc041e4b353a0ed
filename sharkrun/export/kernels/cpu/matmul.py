"""The matmul kernel for CPUs: out[rows, outputs] = epilogue(norm(x) @ weights.T).

Algorithm. The grid is [band of rows, run of tile pairs], and one thread runs each workgroup:

    1. Prepare the band's rows in scratch memory: apply the norm, and round them (`activations`).
    2. For each pair of tiles in the run, multiply all the band's rows by it (`microkernels`,
       `integer_microkernels` or `amx_matmul`). The pair is read from memory once.
    3. Apply the epilogue to the pair's sums, and store them.

A band of one row, as in decode, is bound by memory. Some CPUs then read faster from several distant
places at once, so the run is cut into that many streams, which advance together.

Each output is one chain of multiply-adds in input order, whatever band, run or register tile it
falls in. So its bits do not depend on the batch or on the number of threads.

Memory.

    x         f32 [row][input]
    weights   i32 [tile][word]; a tile is 16 output columns, laid out by the weight format
    sums      f32 [row of the band, or stream][tile of the pair][column], in scratch
    out       f32 [row][output]
"""

from contextlib import nullcontext
from typing import NamedTuple

from sharkrun.export.kernels.common.projection import Band, Projection
from sharkrun.export.kernels.cpu import amx
from sharkrun.export.kernels.cpu.amx_matmul import AmxMultiplier, multiplier_for
from sharkrun.export.kernels.cpu.integer_microkernels import (
    OutputStationaryMicrokernel,
    WeightStationaryMicrokernel,
)
from sharkrun.export.kernels.cpu.microkernels import (
    BFloat16Microkernel,
    FloatMicrokernel,
    Fp8Microkernel,
    Microkernel,
)
from sharkrun.export.kernels.cpu.workgroup import LANES, CpuWorkgroup
from sharkrun.export.kernels.dsl.memory import View
from sharkrun.export.kernels.dsl.values import F32, INDEX, Size, Value, ceil_div
from sharkrun.export.weights.base import TILE
from sharkrun.export.weights.floats import BFloat16, FloatFormat
from sharkrun.export.weights.quantise import QuantisedFormat

_MAX_BAND_ROWS = 32
_MAX_BYTE_BAND_ROWS = 64  # Of 8-bit activations, which are smaller and multiplied faster.
_ACTIVATED_ROWS = 8  # At a time, with AVX-512's registers.
_MAX_RUN_PAIRS = 32  # For each stream.
_WORKGROUPS_PER_WORKER = 4  # Enough to balance the load.
_AMX_WORKGROUPS_PER_WORKER = 2  # Beside AMX's products, preparing a band again costs more.


class _Share(NamedTuple):
    """What one workgroup computes."""

    band: Band
    first_pair: Value
    end_pair: Value


def project(workgroup: CpuWorkgroup, job: Projection) -> None:
    multiplier = multiplier_for(workgroup, job)
    if multiplier is None:
        microkernel = _microkernel_for(workgroup, job)
        share = _share(workgroup, job, microkernel.band_size, _WORKGROUPS_PER_WORKER)
        _VectorMatmul(microkernel, share).compute()
        return
    share = _share(workgroup, job, multiplier.band_size, _AMX_WORKGROUPS_PER_WORKER)
    with workgroup.kernel.when(share.band.num_rows >= multiplier.min_rows):
        _compute_on_amx(multiplier, share)
    if multiplier.min_rows > 1:
        with workgroup.kernel.when(share.band.num_rows < multiplier.min_rows):
            microkernel = _microkernel_for(workgroup, job, multiplier.min_rows - 1)
            _VectorMatmul(microkernel, share).compute()


def _microkernel_for(
    workgroup: CpuWorkgroup, job: Projection, max_rows: int = _MAX_BYTE_BAND_ROWS
) -> Microkernel:
    format = job.matrix.format
    isa = workgroup.isa
    if isinstance(format, QuantisedFormat) and not format.has_integer_codes:
        return Fp8Microkernel(workgroup, job, format, min(max_rows, _MAX_BAND_ROWS))
    if isinstance(format, QuantisedFormat) and isa.dots_accumulate:
        kind = WeightStationaryMicrokernel if isa.lanes == LANES else OutputStationaryMicrokernel
        return kind(workgroup, job, format, max_rows)
    max_rows = min(max_rows, _MAX_BAND_ROWS)
    if isinstance(format, QuantisedFormat):
        return OutputStationaryMicrokernel(workgroup, job, format, max_rows)
    if isinstance(format, BFloat16) and isa.bf16_dot:
        return BFloat16Microkernel(workgroup, job, max_rows)
    assert isinstance(format, FloatFormat)
    return FloatMicrokernel(workgroup, job, format, max_rows)


def _share(workgroup: CpuWorkgroup, job: Projection, band_size: int, per_worker: int) -> _Share:
    """Launches the grid, having chosen how many runs the tile pairs are cut into.

    Every run prepares its band again and starts on cold memory, so runs are long, and each worker
    gets the same number of them. With many bands, fewer runs are needed to keep the workers busy.
    """
    num_pairs = job.matrix.num_pairs
    num_bands = job.num_bands(band_size)
    num_workers = workgroup.kernel.num_workers()
    longest = _MAX_RUN_PAIRS * workgroup.isa.streams
    runs_per_worker = (num_pairs - 1) // (num_workers * longest) + 1
    num_runs = (runs_per_worker * num_workers).min(num_pairs)
    num_runs = num_runs.min((num_workers * per_worker + num_bands - 1) // num_bands)

    band_index, run = workgroup.grid(num_bands, num_runs)
    band = job.band(workgroup, band_index, band_size)
    return _Share(band, run * num_pairs // num_runs, (run + 1) * num_pairs // num_runs)


def _compute_on_amx(multiplier: AmxMultiplier, share: _Share) -> None:
    workgroup = multiplier.workgroup
    kernel = workgroup.kernel
    job = multiplier.job
    band = share.band
    multiplier.prepare(band)
    with (
        amx.configured(kernel, multiplier.depth_bytes) as unit,
        kernel.loop(share.first_pair, share.end_pair) as pair,
    ):
        multiplier.multiply_pair(
            unit, band.first_tile + pair * 2, ceil_div(band.num_rows, amx.ROWS)
        )
        _store_band(workgroup, job, band, pair, multiplier.sums)


class _VectorMatmul:
    """One workgroup, with its sums in vector registers."""

    def __init__(self, microkernel: Microkernel, share: _Share) -> None:
        self.workgroup = microkernel.workgroup
        self.kernel = microkernel.kernel
        self.job = microkernel.job
        self.microkernel = microkernel
        self.share = share
        self.band = share.band
        num_slots = max(microkernel.band_size, self.workgroup.isa.streams)
        self.sums = self.kernel.local_array(F32, slot=num_slots, side=2, column=TILE)

    def compute(self) -> None:
        self.microkernel.prepare(self.band)
        _, first_pair, end_pair = self.share
        if self.workgroup.isa.streams > 1:
            first_pair = self._stream_single_row(first_pair, end_pair)
        with self.kernel.loop(first_pair, end_pair) as pair:
            self._multiply_pair(pair)

    def _multiply_pair(self, pair: Value) -> None:
        """Computes a pair of tiles for all the rows."""
        num_rows = self.band.num_rows
        self.microkernel.multiply_pair(self.band.first_tile + pair * 2, num_rows, self.sums)
        _store_band(self.workgroup, self.job, self.band, pair, self.sums)

    def _stream_single_row(self, first_pair: Value, end_pair: Value) -> Value:
        """If the band is one row, computes pairs in parallel streams. Returns the first left."""
        kernel = self.kernel
        num_streams = self.workgroup.isa.streams
        length = (self.band.num_rows == 1).where((end_pair - first_pair) // num_streams, 0)
        with kernel.loop(first_pair, first_pair + length) as pair:
            with kernel.loop(0, 2) as side:
                tiles = [self._tile(pair + length * stream, side) for stream in range(num_streams)]
                row = kernel.constant(0, INDEX)
                (totals,) = self.microkernel.multiply(row, 1, tiles, are_distant=True)
                for stream, total in enumerate(totals):
                    self.sums[stream, side, 0] = total
            with kernel.loop(0, num_streams) as index:
                sums = [self.sums.at(index)]
                _store(self.workgroup, self.job, self.band, 0, pair + length * index, sums)
        return first_pair + length * num_streams

    def _tile(self, pair: Value, side: Value) -> Value:
        return self.band.first_tile + pair * 2 + side


def _store_band(
    workgroup: CpuWorkgroup, job: Projection, band: Band, pair: Value, sums: View
) -> None:
    """Applies the epilogue to every row's sums for a pair of tiles: [row, side, column]."""
    has_room = workgroup.isa.lanes == LANES
    heights = (_ACTIVATED_ROWS, 1) if job.op.activation and has_room else (1,)
    for row, height in workgroup.strips_of_rows(band.num_rows, heights):
        rows = [sums.starting_at(row).at(offset) for offset in range(height)]
        _store(workgroup, job, band, row, pair, rows)


def _store(
    workgroup: CpuWorkgroup,
    job: Projection,
    band: Band,
    in_band: Size,
    pair: Value,
    sums: list[View],
) -> None:
    """Applies the epilogue to consecutive rows' sums for a pair. Each row's are [side, column]."""
    outputs = job.matrix.outputs

    def store(column: Value, *sides: int) -> None:
        totals = [[row.load(side, 0, lanes=TILE) for side in sides] for row in sums]
        strip = workgroup.strip(column, outputs)
        job.interleaved_epilogue(workgroup, band, band.first_row + in_band, strip, totals)

    if job.matrix.gated:
        store(pair * TILE, 0, 1)
        return
    for side in (0, 1):
        column = (pair * 2 + side) * TILE
        with workgroup.kernel.when(column < outputs) if outputs % (2 * TILE) else nullcontext():
            store(column, side)
