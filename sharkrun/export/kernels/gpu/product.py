"""Projection on a GPU: a workgroup for each row and strip of columns, a thread for each column."""

from sharkrun.export.kernels.gpu.team import THREADS, GpuTeam
from sharkrun.export.kernels.projection import Projection, read_weight
from sharkrun.export.kernels.values import I32
from sharkrun.export.packing import TILE


def project(team: GpuTeam, job: Projection) -> None:
    kernel, matrix = team.kernel, job.op.matrix
    strip, row = team.grid(-(-matrix.outputs // THREADS), job.x.size(0))
    column = (strip * THREADS + team.thread).min(matrix.outputs - 1)
    gate = column // TILE * (2 * TILE) + column % TILE
    columns = [gate, gate + TILE] if matrix.gated else [column]
    scale = job.inverse_rms(team, row) if job.norm else 1.0

    sums = [team.variable(0.0) for _ in columns]
    with kernel.loop(0, matrix.inputs) as index:
        x = job.x[row * matrix.inputs + index]
        if job.norm:
            x = x * scale * job.norm[index]
        for stored, total in zip(columns, sums, strict=True):
            weight = read_weight(team, matrix, job.weight, stored, index.to(I32))
            total.set(team.fma(weight, x, total))
    job.finish(team, row, strip * THREADS, sums)
