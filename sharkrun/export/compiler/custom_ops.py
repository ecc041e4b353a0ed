"""Registers each kernel as a torch custom op, which iree-turbine expands into the kernel's MLIR."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from iree.compiler import ir
from iree.turbine.runtime.op_reg import CustomOp, def_library, impl_helper

from sharkrun.export import ops
from sharkrun.export.compiler.targets import Target
from sharkrun.export.dtypes import DTYPES
from sharkrun.export.kernels.dsl.dispatch import TensorType, local_bytes
from sharkrun.export.kernels.generate import ArgumentType, generate

_ELEMENTS = {dtype: name for name, dtype in DTYPES.items()}
_LIBRARY = def_library("sharkrun")
_scratch_by_operator: dict[Any, int] = {}  # It is filled as kernels are generated.


class Launcher:
    """Adds calls of kernels to the graph that is being traced."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._operators: set[Any] = set()

    def __call__(self, stage: ops.Stage, arguments: Sequence[Any]) -> Any:
        types = tuple(_type_of(argument) for argument in arguments)
        # mypy does not see that the class `int`, which is among the types, can be hashed.
        operator = _custom_op(stage, types, self._target)  # type: ignore[arg-type]
        self._operators.add(operator)
        return operator(*(argument for argument in arguments if argument is not None))

    @property
    def scratch_bytes(self) -> int:
        """The most workgroup memory that any of the kernels takes, once they are generated."""
        return max((_scratch_by_operator.get(each, 0) for each in self._operators), default=0)


def _type_of(argument: Any) -> ArgumentType:
    if argument is None:
        return None
    if not isinstance(argument, torch.Tensor):
        return int
    shape = tuple(dim if isinstance(dim, int) else None for dim in argument.shape)
    return TensorType(shape, _ELEMENTS[argument.dtype])


@functools.cache
def _custom_op(stage: ops.Stage, types: tuple[ArgumentType, ...], target: Target) -> Any:
    """Makes one torch operator, and so one compiled kernel, for all the layers that are alike.

    Arguments that are None are left out of its operands.
    """
    operand_types = [each for each in types if each is not None]
    parameters = [
        f"{'int' if each is int else 'Tensor'} a{index}" for index, each in enumerate(operand_types)
    ]
    num_results = stage.num_results
    if stage.passes_on is not None:
        num_results += 1
    returns = "Tensor" if num_results == 1 else f"({', '.join(['Tensor'] * num_results)})"
    # Describing a tensor to iree-turbine is slow, and all calls have the same types.
    descriptions: dict[int, Any] = {}

    def meta(*operands: Any) -> Any:
        remaining = iter(operands)
        arguments: list[Any] = [None if each is None else next(remaining) for each in types]
        results = [(shape, DTYPES[element]) for shape, element in stage.results(*arguments)]
        if stage.passes_on is not None:
            in_place = arguments[stage.passes_on]
            results.append((in_place.shape, in_place.dtype))
        tensors = tuple(torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in results)
        return tensors[0] if num_results == 1 else tensors

    class Fused(CustomOp):  # type: ignore[misc]
        signature = f"{stage.label}_@UNIQUE@({', '.join(parameters)}) -> {returns}"

        def select(self, selection: Any) -> None:
            for index, operand_type in enumerate(operand_types):
                if not isinstance(operand_type, TensorType):
                    selection.attr_int(index)
                elif index in descriptions:
                    selection.arg_descs[index] = descriptions[index]
                else:
                    descriptions[index] = selection.arg_tensor(index)
                    static_axes = [axis for axis, dim in enumerate(operand_type.shape) if dim]
                    descriptions[index].specialize_dims(*static_axes)
            # iree-turbine only counts these.
            selection.result_descs += [descriptions[0]] * num_results

        def generate(self, selection: Any, builder: Any) -> None:
            if self.name not in builder.symbol_table:
                text = generate(self.name, stage, types, target)
                _scratch_by_operator[fused] = local_bytes(text)
                parsed = ir.Module.parse(text, builder.context)
                for operation in list(parsed.body.operations):
                    builder.module_body.append(operation)
                    builder.symbol_table.insert(operation)
            bindings = zip(builder.arg_bindings, selection.arg_descs, strict=True)
            operands = [
                builder.constant_index(description.v) if value is None else value
                for value, description in bindings
            ]
            function = builder.symbol_table[self.name]
            builder.yield_results(*impl_helper.call_function(function, *operands))

    fused = CustomOp.register(Fused, library=_LIBRARY, register_impl=False, register_meta=False)
    _LIBRARY.impl(fused.default, meta, "Meta")
    return fused
