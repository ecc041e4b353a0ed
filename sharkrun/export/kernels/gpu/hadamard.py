"""The Hadamard transform of each 32 columns, which a CPU's matmul applies as it reads its rows.

A workgroup takes one row. A thread loads its column's whole block, and folds it.
"""

from sharkrun.export.kernels.dsl.memory import Buffer
from sharkrun.export.kernels.gpu.workgroup import GpuWorkgroup
from sharkrun.export.ops.projection import Hadamard
from sharkrun.export.weights.base import CHUNK


def transform(workgroup: GpuWorkgroup, op: Hadamard, x: Buffer, out: Buffer) -> None:
    (row,) = workgroup.grid(x.size(0))
    with workgroup.kernel.loop(workgroup.thread, x.fixed(1), workgroup.width) as column:
        block = x.row(row).address(column // CHUNK * CHUNK)
        values = workgroup.load_run(x, block, CHUNK, 4)
        while len(values) > 1:  # Each step halves them, by one bit of the column.
            is_odd = (column & CHUNK // len(values)) != 0
            pairs = zip(values[::2], values[1::2], strict=True)
            values = [is_odd.where(low - high, low + high) for low, high in pairs]
        out.row(row)[column] = values[0] * CHUNK**-0.5
