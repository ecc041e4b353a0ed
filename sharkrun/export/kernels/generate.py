"""Picks an op's kernel for a target, and writes it out as MLIR."""

from collections.abc import Callable, Sequence
from typing import Any

from sharkrun.export import ops
from sharkrun.export.kernels import lookup, paged, selection
from sharkrun.export.kernels.cpu import attention as cpu_attention
from sharkrun.export.kernels.cpu import product as cpu_product
from sharkrun.export.kernels.cpu.team import CpuTeam
from sharkrun.export.kernels.dispatch import TensorType
from sharkrun.export.kernels.gpu import attention as gpu_attention
from sharkrun.export.kernels.gpu import product as gpu_product
from sharkrun.export.kernels.gpu.team import GpuTeam
from sharkrun.export.kernels.projection import Projection
from sharkrun.export.targets import Target

ArgumentType = TensorType | type[int] | None

# Each takes the team, the op, the op's arguments and then its results.
_Kernels = dict[type[ops.Op], Callable[..., None]]
_SHARED: _Kernels = {
    ops.Embed: lookup.embed,
    ops.Take: lookup.take,
    ops.RotateAndStore: paged.rotate_and_store,
    ops.Select: selection.select,
}
_CPU: _Kernels = _SHARED | {
    ops.Project: lambda team, *parts: cpu_product.project(team, Projection(*parts)),
    ops.Attend: cpu_attention.attend,
}
_GPU: _Kernels = _SHARED | {
    ops.Project: lambda team, *parts: gpu_product.project(team, Projection(*parts)),
    ops.Attend: gpu_attention.attend,
}


def generate(name: str, op: ops.Op, kinds: Sequence[ArgumentType], target: Target) -> str:
    """An executable, and a private function `name` that applies the op to tensors."""
    team = CpuTeam(name, target.isa) if target.isa else GpuTeam(name)
    kernel = team.kernel
    arguments: list[Any] = [
        kernel.argument(kind) if isinstance(kind, TensorType) else kind and kernel.scalar()
        for kind in kinds
    ]
    results = [kernel.result(shape, element) for shape, element in op.results(*arguments)]
    if op.passes_on is not None:
        kernel.result_in_place(arguments[op.passes_on])
    (_CPU if target.isa else _GPU)[type(op)](team, op, *arguments, *results)
    return kernel.mlir()
