"""The op that runs a small program on each token by itself. `export.per_token` writes programs.

A program is a list of loop nests over flat f32 buffers: the token's arguments, then its results,
then scratch. Each nest evaluates one expression at every point, and stores it or reduces it.
Conditions are 0 or 1, and integers are held as floats, which is exact up to 2**24.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sharkrun.export.dtypes import DTYPES
from sharkrun.export.ops.base import Op, Shapes

FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "lt": torch.lt,
    "le": torch.le,
    "eq": torch.eq,
    "where": lambda condition, yes, no: torch.where(condition != 0, yes, no),
    "abs": torch.abs,
    "floor": torch.floor,
    "sqrt": torch.sqrt,
    "exp": torch.exp,
    "expm1": torch.expm1,
    "log": torch.log,
    "log1p": torch.log1p,
    "tanh": torch.tanh,
    "erf": torch.erf,
    "silu": functional.silu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}
REDUCTIONS: dict[str, Callable[..., Tensor]] = {"sum": torch.sum, "amax": torch.amax}


@dataclass(frozen=True)
class Index:
    """The integer `offset + sum(stride * coordinate)`, at each point of a loop nest."""

    offset: int
    strides: tuple[int, ...]

    def over(self, shape: tuple[int, ...]) -> Tensor:
        """Returns its values. An axis along which it is constant has length 1."""
        total = torch.full([1] * len(shape), self.offset)
        for axis, (size, stride) in enumerate(zip(shape, self.strides, strict=True)):
            if stride:
                steps = torch.arange(size) * stride
                total = total + steps.view(size, *[1] * (len(shape) - 1 - axis))
        return total


@dataclass(frozen=True)
class Element:
    """An element of one of the program's buffers."""

    buffer: int
    index: Index


@dataclass(frozen=True)
class Call:
    """One of `FUNCTIONS`. Its operands are earlier entries of the same body."""

    function: str
    operands: tuple[int, ...]


Instruction = Element | Index | Call | float


@dataclass(frozen=True)
class Loop:
    """A loop nest, outermost axis first, that stores the last entry of `body` in `target`.

    With a `reduction`, the values along the axes where `target` has a stride of 0 are combined.
    """

    shape: tuple[int, ...]
    body: tuple[Instruction, ...]
    target: Element
    reduction: str | None = None
    overwrites: bool = False  # It may store where an earlier loop did.

    @property
    def reduced_axes(self) -> list[int]:
        return [axis for axis, stride in enumerate(self.target.index.strides) if not stride]

    def run(self, buffers: list[Tensor]) -> None:
        """Runs it in torch, on buffers of [rows, width]."""
        values: list[Tensor] = []
        for instruction in self.body:
            if isinstance(instruction, Element):
                value = buffers[instruction.buffer][:, instruction.index.over(self.shape)]
            elif isinstance(instruction, Index):
                value = instruction.over(self.shape)
            elif isinstance(instruction, Call):
                value = FUNCTIONS[instruction.function](*(values[n] for n in instruction.operands))
            else:
                value = torch.tensor(instruction)
            values.append(value.float())
        target = buffers[self.target.buffer]
        result = values[-1].expand(len(target), *self.shape)
        if self.reduction:
            axes = [1 + axis for axis in self.reduced_axes]
            result = REDUCTIONS[self.reduction](result, axes, keepdim=True)
        target[:, self.target.index.over(self.shape)] = result


@dataclass(frozen=True, repr=False)
class PerToken(Op):
    """Runs a program on each row. An argument is [rows, width], or [width] if all rows share it."""

    name: str
    widths: tuple[int, ...]  # Of the arguments.
    outputs: tuple[tuple[int, str], ...]  # The width and element type of each result.
    scratch: tuple[int, ...]  # The sizes of the other buffers.
    loops: tuple[Loop, ...]

    def __repr__(self) -> str:
        return f"PerToken({self.name}: {self.widths} -> {self.outputs}, {len(self.loops)} loops)"

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.name, self.widths, self.loops))

    @property
    def label(self) -> str:
        return self.name

    @property
    def num_results(self) -> int:  # type: ignore[override]
        return len(self.outputs)

    def results(self, *arguments: Any) -> Shapes:
        self._check(arguments)
        return [((arguments[0].shape[0], width), element) for width, element in self.outputs]

    def eager(self, *arguments: Tensor) -> Tensor | tuple[Tensor, ...]:
        self._check(arguments)
        num_rows = len(arguments[0])
        buffers = [each.float().view(-1, each.shape[-1]) for each in arguments]
        sizes = [*(width for width, _ in self.outputs), *self.scratch]
        buffers += [torch.empty(num_rows, size) for size in sizes]
        for loop in self.loops:
            loop.run(buffers)
        made = zip(buffers[len(arguments) :], self.outputs, strict=False)
        results = tuple(buffer.to(DTYPES[element]) for buffer, (_, element) in made)
        return results[0] if len(results) == 1 else results

    def _check(self, arguments: tuple[Any, ...]) -> None:
        shapes = [tuple(each.shape) for each in arguments]
        widths = tuple(shape[-1] for shape in shapes)
        if widths != self.widths or len(shapes[0]) != 2 or max(map(len, shapes)) > 2:
            raise ValueError(f"{self} cannot take arguments of shapes {shapes}")
