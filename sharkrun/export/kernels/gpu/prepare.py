"""The kernel that makes a GPU's many rows into operands, once, before a tiled matmul reads them.

A workgroup takes one row, or a part of one if there are few. It normalises the row, scales it (see
`outliers`), rounds it, and pads it with zeros to whole slices. A thread writes a quad at a time: 16
bytes of operands.

    prepared rows   i32 [row][operands; then the scale, if they are f16]

For `ldmatrix` and `wgmma`, quad q of a step has word q of each of the four threads that share the
row (see `slices`). A thread then gets the same inputs in each instruction as it does in `stream`.
"""

from dataclasses import dataclass
from typing import Any

from sharkrun.export.kernels.dsl.memory import Buffer
from sharkrun.export.kernels.dsl.values import I32, INDEX, ceil_div, vector
from sharkrun.export.kernels.gpu.activations import Activations, Row
from sharkrun.export.kernels.gpu.matrix import MatrixUnit
from sharkrun.export.kernels.gpu.slices import ENOUGH_WORKGROUPS, Slices
from sharkrun.export.kernels.gpu.workgroup import GpuWorkgroup
from sharkrun.export.ops import Project, Shapes, Stage

_MAX_PARTS = 8  # Of a row. Each part's workgroup reads the whole row for its norm and scale.
_QUADS_AT_ONCE = 2


@dataclass(frozen=True)
class Prepare(Stage):
    op: Project
    num_words: int

    def results(self, *arguments: Any) -> Shapes:
        return [((arguments[0].shape[0], self.num_words), "i32")]


def prepare(
    workgroup: GpuWorkgroup, stage: Prepare, x: Buffer, norm: Buffer | None, out: Buffer
) -> None:
    kernel = workgroup.kernel
    slices = Slices(stage.op.matrix, workgroup.target)
    num_rows = x.size(0)
    num_parts = ((num_rows + (ENOUGH_WORKGROUPS - 1)) // num_rows).min(
        min(_MAX_PARTS, slices.num_steps)
    )
    part, row = workgroup.early_grid(num_parts, num_rows)
    workgroup.start_next_kernel()
    workgroup.wait_for_inputs()
    unit = MatrixUnit(workgroup, stage.op.matrix.format.gpu_dtype)
    activations = Activations(unit, stage.op, x, norm, row.to(I32), kernel.constant(1, I32), 1)
    activations.find_norms()
    source = activations.row(kernel.constant(0, I32))
    if unit.needs_scaling:
        scale = activations.find_scale(source)
        source = Row(source.base, source.inverse_rms, scale)
        with kernel.when((workgroup.lane == 0) & (part == 0)):
            out.by_rows()[row, slices.operand_words] = scale.view(I32)

    step_quads = slices.step_words // 4
    start, stop = (n * slices.num_steps // num_parts * step_quads for n in (part, part + 1))
    quads = kernel.view(out, I32 * 4).shaped(row=None, quad=stage.num_words // 4)
    at_once = min(_QUADS_AT_ONCE, ceil_div(slices.operand_words // 4, workgroup.width))
    with kernel.loop(start + workgroup.thread, stop, at_once * workgroup.width) as first:
        own = [(first + n * workgroup.width).to(I32) for n in range(at_once)]
        loaded = []
        for quad in own:
            if slices.uses_cuda_tensor_cores:
                at = quad // step_quads * slices.step_inputs + slices.input_of(0, quad % step_quads)
                loaded.append(activations.operands(source, at, 4, slices.part_stride))
            else:
                loaded.append(activations.operands(source, quad * (4 * unit.per_word), 4))
        for quad, words in zip(own, loaded, strict=True):
            with kernel.when(quad < stop):
                quads[row, quad.to(INDEX)] = vector(words)
