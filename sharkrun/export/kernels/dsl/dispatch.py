"""Wraps a kernel body as an IREE executable, and a function on tensors that dispatches it.

The MLIR has three parts, and size arithmetic is copied into each one that needs it:

    the caller       runs on the host: it reads the tensors' sizes, and allocates the results
    the grid         runs on the host: it turns those sizes into a count of workgroups
    the kernel       runs on the device: a prologue that binds the buffers, and then the body
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from sharkrun.export.kernels.dsl.builder import Builder
from sharkrun.export.kernels.dsl.memory import Buffer, View
from sharkrun.export.kernels.dsl.values import I16, INDEX, Size, Type, Value


@dataclass(frozen=True)
class TensorType:
    """The type of a kernel's or an entry point's argument."""

    shape: tuple[int | None, ...]  # None is a dynamic dimension.
    element: str
    device: int = 0  # Which device an entry point's argument is on.

    def __str__(self) -> str:
        return "x".join([*(str(dim or "?") for dim in self.shape), self.element])


@dataclass(frozen=True, eq=False)
class _Tensor:
    """A tensor as the caller sees it, with the buffer that the kernel sees."""

    buffer: Buffer
    element: str

    @property
    def type(self) -> str:
        dims = tuple(None if isinstance(dim, Value) else dim for dim in self.buffer.shape)
        return f"tensor<{TensorType(dims, self.element)}>"

    @property
    def dynamic(self) -> str:
        """The dynamic sizes, as IREE writes them after a type."""
        dims = _join([dim for dim in self.buffer.shape if isinstance(dim, Value)])
        return f"{{{dims}}}" if dims else ""


class Kernel(Builder):
    """One dispatch. Declare the arguments and results, call `grid`, then write the body."""

    def __init__(self, name: str, threads: int = 0) -> None:
        """`threads` is the size of a GPU workgroup, and 0 on a CPU."""
        super().__init__()
        self.name = name
        self.threads = threads
        self._arguments: list[_Tensor | Value] = []
        self._outputs: list[_Tensor] = []  # What the dispatch allocates, scratch included.
        self._results: list[_Tensor] = []  # What the caller returns.
        self._dims: dict[Value, str] = {}  # Sizes that the host passes, and how it finds each.
        self.subgroup_size = 0  # Declared to the compiler, if the kernel relies on it.
        self.attributes: list[str] = []
        self._sizes: list[str] = []  # Arithmetic for the shapes of results.
        self._prologue: list[str] = []
        self._views: dict[tuple[str, Type], Buffer] = {}
        self._bound: dict[str, Buffer] = {}  # For a view's name, the tensor that it shows.
        self._grid = ""

    def argument(self, kind: TensorType) -> Buffer:
        """Declares the next argument, a tensor."""
        shape = tuple(self.fresh(INDEX) if dim is None else dim for dim in kind.shape)
        tensor = self._tensor(shape, kind.element)
        for axis, dim in enumerate(shape):
            if isinstance(dim, Value):
                self._dims[dim] = (
                    f"{dim}_axis = arith.constant {axis} : index\n"
                    f"{dim} = tensor.dim {tensor.buffer.name}, {dim}_axis : {tensor.type}"
                )
        self._arguments.append(tensor)
        return tensor.buffer

    def scalar(self) -> Value:
        """Declares the next argument, an index."""
        value = self.fresh(INDEX)
        self._arguments.append(value)
        return value

    def num_workers(self) -> Value:
        """Returns the CPU's thread count. It may decide who does a sum, but not its order."""
        count = self.fresh(INDEX)
        self._dims[count] = f"""
{count}_first = arith.constant 0 : index
{count}_device = hal.devices.get {count}_first : !hal.device
{count}_known, {count}_answer = hal.device.query<{count}_device : !hal.device>
    key("hal.dispatch" :: "concurrency") : i1, i32 = 1 : i32
{count} = arith.index_cast {count}_answer : i32 to index"""
        return count

    def scratch(self, shape: Sequence[Size], element: str) -> Buffer:
        """Allocates device memory for this dispatch. The code so far may only compute sizes."""
        self._sizes += self.lines
        self._prologue += self.lines
        self.lines = []
        self._outputs.append(self._tensor(tuple(shape), element))
        return self._outputs[-1].buffer

    def result(self, shape: Sequence[Size], element: str) -> Buffer:
        """Declares the next result, a new tensor."""
        buffer = self.scratch(shape, element)
        self._results.append(self._outputs[-1])
        return buffer

    def result_in_place(self, argument: Buffer) -> None:
        """Returns an argument tied to its own memory, so that IREE never copies it."""
        self._results += [each for each in self._tensors() if each.buffer is argument]

    def view(self, buffer: Buffer, element: Type) -> Buffer:
        """Reinterprets a tensor as elements of another size. A GPU loads each element at once."""
        tensor = self._bound[buffer.name]
        if (tensor.name, element) not in self._views:
            self._bind(tensor, self.fresh(INDEX).name, element)
        return self._views[tensor.name, element]

    def local(self, size: int, element: Type, alignment: int = 0) -> Buffer:
        """Allocates workgroup memory: shared memory on a GPU, and thread scratch on a CPU."""
        space = "#gpu.address_space<workgroup>" if self.threads else "#iree_codegen.workgroup_local"
        name = self.fresh(INDEX).name
        # LLVM may widen the loads of an array's last elements to a whole 16 bytes.
        per_load = max(128 // (element.bits * max(element.lanes, 1)), 1)
        padding = -size % per_load if self.threads else 0
        memref = f"memref<{size + padding}x{element}, {space}>"
        alignment = alignment or (0 if self.threads else 64)
        attribute = f"alignment = {alignment} " if alignment else ""
        self._prologue.append(f"{name} = memref.alloc() {attribute}: {memref}")
        return Buffer(self, name, element, (size,), memref)

    def local_array(self, element: Type, /, **sizes: int) -> View:
        """Allocates workgroup memory, and returns a row-major view of it with these axes."""
        return self.local(math.prod(sizes.values()), element).shaped(**sizes)

    def grid(self, *counts: Size) -> list[Value]:
        """Launches a workgroup for each point, first axis fastest, and returns its coordinates.

        The host evaluates the code emitted so far, which must be arithmetic on sizes alone.
        """
        if len(counts) > 3:
            raise ValueError(f"a grid has at most three axes, not {len(counts)}")
        padded = [self.coerce(count, INDEX) for count in (*counts, 1, 1)[:3]]
        returned = f"stream.return {_join(padded)} : index, index, index"
        self._grid = "\n".join([*self._sizes, self.text(), returned])
        axes = range(len(counts))
        return [self.emit(INDEX, f"stream.dispatch.workgroup.id[{a}] : index") for a in axes]

    def mlir(self) -> str:
        return self._executable() + self._caller()

    def _tensors(self) -> list[_Tensor]:
        return [each for each in self._arguments if isinstance(each, _Tensor)]

    def _tensor(self, shape: tuple[Size, ...], element: str) -> _Tensor:
        # Kernels see 16-bit floats as their bits: not every device can load them as floats.
        seen_as = I16 if element in ("f16", "bf16") else Type(element)
        tensor = Buffer(self, self.fresh(INDEX).name, seen_as, shape, f"memref<?x{seen_as}>")
        self._bind(tensor, tensor.name, seen_as)
        return _Tensor(tensor, element)

    def _bind(self, tensor: Buffer, name: str, element: Type) -> None:
        """Emits, in the prologue, a flat memref of `element` over a tensor's memory."""
        memref = f"memref<?x{element}>"
        body = self.lines
        self.lines = self._prologue
        size = math.prod(tensor.shape, start=self.constant(1, INDEX))
        size //= element.bits * max(element.lanes, 1) // tensor.element.bits
        binding = f"{tensor.name}_binding[{self.constant(0, INDEX)}] : !stream.binding"
        self.lines.append(f"{name} = stream.binding.subspan {binding} -> {memref}{{{size}}}")
        self.lines = body
        self._views[tensor.name, element] = Buffer(self, name, element, tensor.shape, memref)
        self._bound[name] = tensor

    def _executable(self) -> str:
        def parameter(each: _Tensor | Value) -> str:
            if isinstance(each, Value):
                return f"{each}: index"
            return f"{each.buffer.name}_binding: !stream.binding"

        # A kernel receives the dispatch's operands, then its untied results.
        parameters = map(parameter, [*self._arguments, *self._dims, *self._outputs])
        size = f" workgroup_size = [{self.threads}, 1, 1]" if self.threads else ""
        size += f" subgroup_size = {self.subgroup_size}" if self.subgroup_size else ""
        pipeline = f"#iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline{size}>"
        prologue = "\n".join(self._prologue)
        return f"""
stream.executable private @{self.name}_executable {{
stream.executable.export public @{self.name}_kernel
    workgroups({_join(list(map(parameter, self._dims)))}) -> (index, index, index) {{
{self._grid}
}}
builtin.module {{
func.func @{self.name}_kernel({_join(list(parameters))})
    attributes {{{_join([f"translation_info = {pipeline}", *self.attributes])}}} {{
{prologue}
{self.text()}
return
}} }} }}"""

    def _caller(self) -> str:
        def name(each: _Tensor | Value) -> str:
            return each.name if isinstance(each, Value) else each.buffer.name

        def sized(each: _Tensor | Value) -> str:
            return "index" if isinstance(each, Value) else each.type + each.dynamic

        operands = [*self._arguments, *self._dims]
        tied = [each for each in self._results if each not in self._outputs]
        made = [*map(sized, self._outputs), *(name(each) + each.dynamic for each in tied)]
        made_names = [f"{name(each)}_out" for each in (*self._outputs, *tied)]
        returned = _join([each.type for each in self._results])
        dims = "\n".join([*self._dims.values(), *self._sizes])
        return f"""
util.func private @{self.name}({_join([f"{name(a)}: {a.type}" for a in self._arguments])})
    -> ({returned}) {{
{dims}
{_join(made_names)} = flow.dispatch @{self.name}_executable::@{self.name}_kernel
    [{_join(list(self._dims))}]({_join(list(map(name, operands)))})
    : ({_join(list(map(sized, operands)))}) -> ({_join(made)})
util.return {_join([f"{name(each)}_out" for each in self._results])} : {returned}
}}"""


def local_bytes(mlir: str) -> int:
    """Adds up the memory that a kernel has taken with `Kernel.local`, with room to align each."""
    found = re.findall(r"memref\.alloc\(\).*memref<(\d+)x(\w+),", mlir)
    return sum(int(size) * Type(element).bits // 8 + 64 for size, element in found)


def _join(items: Sequence[object]) -> str:
    return ", ".join(map(str, items))
