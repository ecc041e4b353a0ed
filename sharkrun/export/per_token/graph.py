"""The nodes that a computation on one token is recorded as. Each stands for a flat array."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from sharkrun.errors import SharkrunError

Indexes = NDArray[np.int64]


class Untraceable(SharkrunError):
    """Code does something that a program on one token cannot. The message completes "it ..."."""


class Depends(enum.Flag):
    """What a node's value varies with."""

    NOTHING = 0
    PARAMETERS = enum.auto()
    POSITION = enum.auto()
    ACTIVATIONS = enum.auto()  # Anything that a kernel computes counts as such.


@dataclass(frozen=True)
class Layout:
    """Which elements of a flat array a strided tensor has, in row-major order."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def whole(cls, size: int) -> Self:
        return cls.merged([size], [1], 0)

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls.merged(tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    @classmethod
    def merged(cls, shape: Sequence[int], strides: Sequence[int], offset: int) -> Self:
        """Makes the layout with the fewest axes, so that equal sequences of indexes are equal."""
        axes: list[tuple[int, int]] = []
        for size, stride in zip(shape, strides, strict=True):
            if axes and axes[-1][1] == size * stride:
                axes[-1] = (axes[-1][0] * size, stride)
            elif size != 1:
                axes.append((size, stride))
        return cls(tuple(size for size, _ in axes), tuple(stride for _, stride in axes), offset)

    @classmethod
    def find(cls, indexes: Indexes) -> Self | None:
        """Returns the layout that has these indexes, if there is one."""
        shape: list[int] = []
        strides: list[int] = []
        while len(indexes) > 1:
            steps = np.diff(indexes)
            changes = np.flatnonzero(steps != steps[0])
            run = int(changes[0]) + 1 if len(changes) else len(indexes)
            if ((changes + 1) % run).any() or len(indexes) % run:
                return None
            shape.insert(0, run)
            strides.insert(0, int(steps[0]))
            indexes = indexes[::run]
        return cls(tuple(shape), tuple(strides), int(indexes[0]))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def repeats(self) -> bool:
        return 0 in self.strides

    def indexes(self) -> Indexes:
        indexes = np.array([self.offset], np.int64)
        for size, stride in zip(self.shape, self.strides, strict=True):
            indexes = (indexes[:, None] + np.arange(size) * stride).ravel()
        return indexes


class Node:
    """A flat array of `size` numbers. Nodes compare by identity."""

    def __init__(
        self, size: int, operands: Sequence[Node] = (), depends: Depends = Depends.NOTHING
    ) -> None:
        self.size = size
        self.operands = tuple(operands)
        self.depends = depends
        for operand in operands:
            self.depends |= operand.depends


class Input(Node):
    """A value from outside."""

    def __init__(self, size: int, depends: Depends = Depends.ACTIVATIONS) -> None:
        super().__init__(size, depends=depends)


class Constant(Node):
    def __init__(self, values: Tensor) -> None:
        super().__init__(values.numel())
        self.values = values.reshape(-1)


class Deferred(Node):
    """A value that no activation affects, so that torch can compute it at export."""

    def __init__(self, size: int, operands: Sequence[Node], compute: Callable[..., Any]) -> None:
        """`compute` takes the operands' flat values."""
        super().__init__(size, operands)
        self.compute = compute


class Unsupported(Node):
    """The result of an op that cannot be compiled. It is an error only if something needs it."""

    def __init__(self, size: int, reason: str) -> None:
        super().__init__(size, depends=Depends.ACTIVATIONS)
        self.reason = reason


class View(Node):
    """Elements of another node: any slice, transpose or broadcast."""

    def __init__(self, base: Node, layout: Layout) -> None:
        super().__init__(layout.size, [base])
        self.layout = layout


class Apply(Node):
    """One of the op's `FUNCTIONS`, on operands of one size."""

    def __init__(self, function: str, operands: Sequence[Node]) -> None:
        super().__init__(operands[0].size, operands, Depends.ACTIVATIONS)
        self.function = function


class Reduce(Node):
    """One of the op's `REDUCTIONS`, over each `run` consecutive elements."""

    def __init__(self, reduction: str, operand: Node, run: int) -> None:
        super().__init__(operand.size // run, [operand], Depends.ACTIVATIONS)
        self.reduction = reduction
        self.run = run


class Join(Node):
    """An array into which each operand is written in turn: a concatenation, or an assignment."""

    def __init__(self, size: int, pieces: Sequence[tuple[Node, Layout]]) -> None:
        super().__init__(size, [node for node, _ in pieces], Depends.ACTIVATIONS)
        self.places = [place for _, place in pieces]


def view(base: Node, layout: Layout) -> Node:
    return base if layout == Layout.whole(base.size) else View(base, layout)


def ancestors(nodes: Iterable[Node], stop_at: Container[Node] = ()) -> list[Node]:
    """Lists nodes and all that they need, with operands first. It has no recursion limit."""
    listed: dict[Node, None] = {}
    stack = [(node, False) for node in nodes][::-1]
    while stack:
        node, is_ready = stack.pop()
        if is_ready or node in stop_at:
            listed[node] = None
        elif node not in listed:
            stack.append((node, True))
            stack += [(operand, False) for operand in reversed(node.operands)]
    return list(listed)
