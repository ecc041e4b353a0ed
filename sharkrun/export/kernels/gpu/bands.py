"""What a GPU's matmul kernels share: finding a workgroup's band of rows, and storing results."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from sharkrun.export.kernels.common.projection import Band, Projection
from sharkrun.export.kernels.dsl.values import I32, INDEX, Value
from sharkrun.export.kernels.dsl.workgroup import Strip
from sharkrun.export.kernels.gpu.workgroup import GpuWorkgroup
from sharkrun.export.weights.base import TILE


@contextmanager
def own_band(workgroup: GpuWorkgroup, job: Projection, index: Value, size: int) -> Iterator[Band]:
    """Yields a band in i32, and skips the `with` body if it is an expert's empty one.

    With experts it also waits for the kernel's inputs, since the routing is one of them.
    """
    if job.groups:
        workgroup.wait_for_inputs()
    band = Band(*(field.to(I32) for field in job.band(workgroup, index, size)))
    with workgroup.kernel.when(band.num_rows > 0) if job.groups else nullcontext():
        yield band


def store(
    workgroup: GpuWorkgroup,
    job: Projection,
    band: Band,
    row: Value,
    first_tile: Value,
    column: Value,
    sums: Sequence[Value],
) -> None:
    """Applies the epilogue to one row's sums for the same column of consecutive tiles."""
    if job.matrix.gated:
        output_tiles = [(first_tile // 2, sums)]
    else:
        output_tiles = [(first_tile + index, [total]) for index, total in enumerate(sums)]
    for tile, parts in output_tiles:
        output = tile * TILE + column
        with workgroup.kernel.when(output < job.matrix.outputs):
            job.epilogue(workgroup, band, row.to(INDEX), Strip(output, output, None), parts)
