"""The matmul for many rows on NVIDIA's tensor cores. `gpu/prepare.py` has rounded the rows.

A workgroup takes a band of rows and 128 columns of weights: see `gemm_tile`. The launch has one of
three forms, chosen by the number of rows:

    tall bands    if they give most SMs two workgroups
    short bands   otherwise. These are bound by memory, so they keep more weights in flight.
    split-K       if even those do not fill the card. A workgroup takes one slice of a short band,
                  and writes its sums. A second kernel, `AddSlices`, adds them and does the rest.

Memory, beside the buffers in `common.projection`.

    slice sums   f32 [row][slice][workgroup across][128 columns]
"""

from dataclasses import dataclass
from typing import Any

import torch

from sharkrun.export.compiler.targets import Target
from sharkrun.export.kernels.common.projection import Band, Projection
from sharkrun.export.kernels.cuda import ptx
from sharkrun.export.kernels.cuda.gemm_tile import (
    COLUMNS,
    NUM_PAIRS,
    GemmTile,
    Tile,
    row_scale,
    shared_bytes,
)
from sharkrun.export.kernels.dsl.memory import Buffer, View
from sharkrun.export.kernels.dsl.values import F32, I32, INDEX, Value, ceil_div
from sharkrun.export.kernels.dsl.workgroup import Strip
from sharkrun.export.kernels.gpu.bands import own_band
from sharkrun.export.kernels.gpu.slices import ENOUGH_WORKGROUPS, Slices
from sharkrun.export.kernels.gpu.tiled import Tiled
from sharkrun.export.kernels.gpu.workgroup import GpuWorkgroup
from sharkrun.export.ops import Project, Shapes, Stage
from sharkrun.export.weights.packing import Matrix

_MAX_SPLIT_ROWS = 256  # Beyond them, the slices' sums cost more than idle SMs do.


def _tiles(target: Target) -> tuple[Tile, Tile]:
    """Gives the tall and the short tile. Two workgroups fit in an SM's shared memory."""
    if target.is_hopper:
        return Tile(128, 3, copies_weights=False), Tile(64, 3, copies_weights=True)
    return Tile(64, 2, copies_weights=False), Tile(32, 3, copies_weights=True)


def may_split(matrix: Matrix, target: Target) -> bool:
    is_narrow = _num_across(matrix) < ENOUGH_WORKGROUPS
    return is_narrow and matrix.count == 1 and Slices(matrix, target).count > 1


@dataclass(frozen=True)
class Gemm(Tiled):
    """`Tiled`, with this kernel."""


@dataclass(frozen=True)
class SplitGemm(Gemm):
    """Also gives the slices' sums. It writes either those or the output, as `_is_split` says."""

    num_slices: int
    num_results = 2

    def results(self, *arguments: Any) -> Shapes:
        rows = arguments[0].shape[0]
        smaller = Value.min if isinstance(rows, Value) else torch.sym_min
        width = self.num_slices * _num_across(self.op.matrix) * COLUMNS
        return [*self.op.results(*arguments), ((smaller(rows, _MAX_SPLIT_ROWS), width), "f32")]


@dataclass(frozen=True)
class AddSlices(Stage):
    """Fills in the output of a `SplitGemm`, if that has written the slices' sums."""

    op: Project
    passes_on = 0
    num_results = 0

    def results(self, *arguments: Any) -> Shapes:
        return []


def _num_across(matrix: Matrix) -> int:
    return ceil_div(matrix.num_pairs, NUM_PAIRS)


def _is_split(job: Projection, target: Target) -> Value:
    _, short = _tiles(target)
    num_workgroups = job.num_bands(short.num_rows) * _num_across(job.matrix)
    return (num_workgroups < ENOUGH_WORKGROUPS) & (job.x.size(0) <= _MAX_SPLIT_ROWS)


def _by_slice(slice_sums: Buffer, matrix: Matrix, slices: Slices) -> View:
    across = _num_across(matrix)
    return slice_sums.shaped(row=None, slice=slices.count, across=across, column=COLUMNS)


def gemm(workgroup: GpuWorkgroup, job: Projection, slice_sums: Buffer | None) -> None:
    """The grid is (band, four pairs, slice). Here `job.x` holds prepared rows."""
    kernel = workgroup.kernel
    target = workgroup.target
    slices = Slices(job.matrix, target)
    tall, short = _tiles(target)
    num_across = _num_across(job.matrix)
    tall_bands = job.num_bands(tall.num_rows)
    is_tall = tall_bands * num_across >= ENOUGH_WORKGROUPS * 3 // 2
    is_tall &= job.x.size(0) > short.num_rows * job.matrix.count
    num_splits = kernel.constant(1, INDEX)
    if slice_sums:
        num_splits = _is_split(job, target).where(slices.count, num_splits)
    num_bands = is_tall.where(tall_bands, job.num_bands(short.num_rows))
    band_index, across, split = workgroup.early_grid(num_bands, num_across, num_splits)

    memory = ptx.shared_memory(
        kernel, max(shared_bytes(each, job.matrix) for each in (tall, short))
    )
    for tile, is_chosen in ((tall, is_tall), (short, is_tall == 0)):
        with kernel.when(is_chosen), own_band(workgroup, job, band_index, tile.num_rows) as band:
            work = GemmTile(workgroup, job, slices, tile, memory, band, across.to(I32))
            if not slice_sums or tile is tall:
                work.multiply(kernel.constant(0, I32), slices.count)
                work.store_output()
                continue
            is_split = num_splits > 1
            work.multiply(split.to(I32), is_split.where(1, kernel.constant(slices.count, I32)))
            with kernel.when(is_split):
                work.store_totals(_by_slice(slice_sums, job.matrix, slices), split)
            with kernel.when(is_split == 0):
                work.store_output()


def add_slices(workgroup: GpuWorkgroup, job: Projection, slice_sums: Buffer) -> None:
    """A thread takes one output of one row. If nothing was split, one workgroup does nothing."""
    kernel = workgroup.kernel
    matrix = job.matrix
    slices = Slices(matrix, workgroup.target)
    is_split = _is_split(job, workgroup.target)
    one = kernel.constant(1, INDEX)
    part, row = workgroup.early_grid(
        is_split.where(ceil_div(matrix.outputs, workgroup.width), one),
        is_split.where(job.x.size(0), one),
    )
    workgroup.start_next_kernel()
    workgroup.wait_for_inputs()
    output = part * workgroup.width + workgroup.lane
    num_parts = 2 if matrix.gated else 1
    num_outputs = COLUMNS // num_parts
    with kernel.when(is_split & (output < matrix.outputs)):
        own = _by_slice(slice_sums, matrix, slices).at(row)
        sums = []
        for first_column in range(0, COLUMNS, num_outputs):
            total = kernel.constant(0.0, F32)
            for index in range(slices.count):
                total += own[index, output // num_outputs, output % num_outputs + first_column]
            sums.append(total * row_scale(job, slices, row) if slices.dtype == "f16" else total)
        band = Band(row, one, kernel.constant(0, INDEX))
        job.epilogue(workgroup, band, row, Strip(output, output, None), sums)
