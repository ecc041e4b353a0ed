"""Traces a torch module into MLIR through iree-turbine, with a kernel for each fused op."""

import functools
import importlib.util
import io
import sys
import types
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from iree.compiler import ir
from iree.turbine import aot

from sharkrun.bundle.signature import PARAMETER_SCOPE
from sharkrun.export import ops
from sharkrun.export.compiler.custom_ops import Launcher
from sharkrun.export.compiler.program import EntryPoint
from sharkrun.export.compiler.targets import Target
from sharkrun.export.dtypes import DTYPES
from sharkrun.export.kernels.lowering import lower
from sharkrun.export.nn.exported import ExportedModel
from sharkrun.export.nn.weighted import Weighted

# iree-turbine 3.9 calls `Class.isinstance(x)`, which later MLIR bindings dropped.
for _name in (
    *("IntegerType", "IndexType", "F16Type", "F32Type", "F64Type"),
    *("RankedTensorType", "ShapedType", "OpResult", "BlockArgument"),
):
    _class = getattr(ir, _name)
    _class.isinstance = staticmethod(lambda value, kind=_class: isinstance(value, kind))

# MLIR searches for this module again for each op of the dialect that it wraps, until it finds one.
_TORCH_DIALECT = "iree.compiler.dialects.torch"
if _TORCH_DIALECT not in sys.modules and importlib.util.find_spec(_TORCH_DIALECT) is None:
    sys.modules[_TORCH_DIALECT] = types.ModuleType(_TORCH_DIALECT)


def trace(
    module: torch.nn.Module, entry_points: Mapping[str, EntryPoint], target: Target, name: str
) -> bytes:
    """Gives MLIR bytecode, in which the module's weights are parameters to be loaded by name."""
    for owner in module.modules():
        if isinstance(owner, Weighted):
            _mark_as_parameters(owner, target)
    launcher = Launcher(target)
    programs = aot.FxProgramsBuilder(module)
    with warnings.catch_warnings(action="ignore"):
        for entry_name, entry in entry_points.items():
            token = ops.tracer.set(functools.partial(lower, target, entry.tuned_as, launcher))
            try:
                _add_program(programs, entry_name, entry, target)
            finally:
                ops.tracer.reset(token)
        exported = aot.export(programs, module_name=name)
    if isinstance(module, ExportedModel):
        module.scratch_bytes = launcher.scratch_bytes
    stream = io.BytesIO()
    exported.mlir_module.write_bytecode(stream)
    return stream.getvalue()


def _mark_as_parameters(owner: Weighted, target: Target) -> None:
    for buffers, _ in owner.stored_weights():
        for key, buffer in buffers.items():
            aot.ExternalTensorTrait(external_scope=PARAMETER_SCOPE, external_name=key).set(buffer)
            if target.num_devices > 1:
                aot.DeviceTensorTrait(owner.rank).set(buffer)


def _add_program(programs: Any, name: str, entry: EntryPoint, target: Target) -> None:
    def forward(module: torch.nn.Module, tensors: list[torch.Tensor]) -> Any:
        return entry.forward(module, tensors)

    # torch would specialise a dimension whose example size is 0 or 1.
    examples = [
        torch.empty([dim or 2 for dim in kind.shape], dtype=DTYPES[kind.element], device="meta")
        for kind in entry.inputs
    ]
    dynamic = [
        {axis: torch.export.Dim.DYNAMIC for axis, dim in enumerate(kind.shape) if dim is None}
        for kind in entry.inputs
    ]
    affinities = {index: aot.DeviceAffinity(kind.device) for index, kind in enumerate(entry.inputs)}
    # Decomposing traces everything again, so it is done only if there are plain torch ops.
    with aot.extend_aot_decompositions(from_current=False):
        program = programs.export_program(
            forward,
            name=name,
            args=(examples,),
            dynamic_shapes={"tensors": dynamic},
            strict=False,
            arg_device=affinities if target.num_devices > 1 else None,
        )
    if any(getattr(node.target, "namespace", "") == "aten" for node in program.graph.nodes):
        programs.programs[name].target = program.run_decompositions(
            aot.current_aot_decompositions()
        )
