"""Gathers each row's columns in the order of its matrix. A workgroup takes one row.

x, out   f32 [row][input]
orders   f32 [expert][input]: the column of x that each column of out takes
groups   i32 [group][expert, first row], in the order of the rows
"""

from functools import partial

from sharkrun.export.kernels.common.norm import weights_start
from sharkrun.export.kernels.dsl.memory import Buffer
from sharkrun.export.kernels.dsl.values import I32, INDEX
from sharkrun.export.kernels.dsl.workgroup import Workgroup
from sharkrun.export.ops.reorder import Reorder


def reorder(
    workgroup: Workgroup,
    op: Reorder,
    x: Buffer,
    norm: Buffer | None,
    groups: Buffer | None,
    orders: Buffer,
    out: Buffer,
) -> None:
    kernel = workgroup.kernel
    width = x.fixed(1)
    (row,) = workgroup.grid(x.size(0))
    expert = kernel.variable(0, I32)
    if groups:
        with kernel.loop(0, groups.fixed(0)) as group:
            listed = groups.by_rows().at(group)
            expert.set((listed[1] <= row).where(listed[0], expert))
    order = orders.row(expert.clamp(0, orders.fixed(0) - 1).to(INDEX))
    source = x.row(row)
    if norm:
        inverse_rms = workgroup.inverse_rms(width, op.norm_epsilon, partial(workgroup.read, source))
    for column in workgroup.parallel_for(width):
        taken = order[column].to(I32).clamp(0, width - 1).to(INDEX)
        value = source[taken]
        if norm:
            value = value * inverse_rms * norm[taken + weights_start(norm, row)]
        out.row(row)[column] = value
