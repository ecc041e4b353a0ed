"""Turns a graph of nodes into the loops of one `ops.PerToken`.

Results, reductions and joins are stored in buffers. So is a value that is read in more than one
way, which is then never computed twice with two roundings. Each stored node gets a loop, and
everything else is inlined into the loop that reads it. Views disappear into the strides of that
loop's loads. Where views compose into something that strides cannot express, one is stored too.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sharkrun.export.kernels.dsl.workgroup import LOWEST
from sharkrun.export.ops.per_token import Call, Element, Index, Instruction, Loop, PerToken
from sharkrun.export.per_token.graph import (
    Apply,
    Constant,
    Indexes,
    Join,
    Layout,
    Node,
    Reduce,
    Unsupported,
    Untraceable,
    View,
    ancestors,
)

MAX_TABLE = 64  # A constant that is no arithmetic progression is written element by element.
# The results of these are stored before they are broadcast.
_COSTLY = ("exp", "expm1", "log", "log1p", "tanh", "erf", "silu", "gelu_tanh")


def schedule(
    name: str, inputs: Sequence[Sequence[Node]], outputs: Sequence[tuple[Node, str]]
) -> PerToken:
    """Compiles the nodes between `inputs` and `outputs`, which come with their element types.

    Each of `inputs` is an argument, which holds its nodes one after another.
    """
    order = ancestors([node for node, _ in outputs], set(itertools.chain(*inputs)))
    for node in order:
        if isinstance(node, Unsupported):
            raise Untraceable(node.reason)
    copied_views: set[Node] = set()
    while True:
        try:
            return _Program(inputs, outputs, order, copied_views).op(name)
        except _NoStrides as error:
            copied_views.add(error.view)


def progression(constant: Constant) -> tuple[float, int] | None:
    """Returns a constant's first value and its step, if it has one value or counts in integers."""
    values = constant.values.double().clamp(LOWEST, -LOWEST).numpy()
    if (values == values[0]).all():
        return float(values[0]), 0
    step = values[1] - values[0]
    counts = (np.diff(values) == step).all() and not (values % 1).any()
    return (float(values[0]), int(step)) if counts and abs(values).max() < 2**24 else None


class _NoStrides(Exception):
    def __init__(self, view: View) -> None:
        self.view = view


class _Program:
    def __init__(
        self,
        inputs: Sequence[Sequence[Node]],
        outputs: Sequence[tuple[Node, str]],
        order: list[Node],
        copied_views: set[Node],
    ) -> None:
        self.inputs = inputs
        self.outputs = outputs
        self.buffers: dict[Node, tuple[int, int]] = {}  # A buffer, and an offset in it.
        for buffer, nodes in enumerate(inputs):
            offsets = itertools.accumulate((node.size for node in nodes), initial=0)
            self.buffers |= {node: (buffer, at) for node, at in zip(nodes, offsets, strict=False)}
        self.scratch: list[int] = []
        self.loops: list[Loop] = []
        # An f32 result is computed in its own buffer. Any other is copied there at the end.
        in_place: dict[Node, int] = {}
        for buffer, (node, element) in enumerate(outputs, len(inputs)):
            if element == "f32" and node not in self.buffers:
                in_place.setdefault(node, buffer)
        stored = self._stored(order, copied_views | {node for node, _ in outputs})
        for node in order:
            if node in stored:
                if node not in in_place:
                    self.scratch.append(node.size)
                buffer = in_place.get(node, len(inputs) + len(outputs) + len(self.scratch) - 1)
                self._compute(node, buffer)
                self.buffers[node] = (buffer, 0)
        for buffer, (node, _) in enumerate(outputs, len(inputs)):
            if self.buffers[node] != (buffer, 0):
                self._add_loop(node, buffer, Layout.whole(node.size))

    def op(self, name: str) -> PerToken:
        widths = tuple(sum(node.size for node in nodes) for nodes in self.inputs)
        outputs = tuple((node.size, element) for node, element in self.outputs)
        return PerToken(name, widths, outputs, tuple(self.scratch), tuple(self.loops))

    def _stored(self, order: list[Node], stored: set[Node]) -> set[Node]:
        """Adds the nodes that need a buffer. A way to read a node is a loop, and views in turn."""
        ways: dict[Node, set[tuple[object, ...]]] = defaultdict(set)
        for node in reversed(order):
            if node in self.buffers:
                stored.discard(node)
                continue
            if _needs_buffer(node, ways[node]):
                stored.add(node)
            for index, operand in enumerate(node.operands):
                loop = (node, index if isinstance(node, Join) else 0)
                for way in [loop] if node in stored else ways[node]:
                    ways[operand].add((*way, node.layout) if isinstance(node, View) else way)
        return stored

    def _compute(self, node: Node, buffer: int) -> None:
        if isinstance(node, Reduce):
            target = Layout.merged([node.size, node.run], [1, 0], 0)
            self._add_loop(node.operands[0], buffer, target, node.reduction)
        elif isinstance(node, Join):
            overlaps = sum(place.size for place in node.places) > node.size
            for operand, place in zip(node.operands, node.places, strict=True):
                self._add_loop(operand, buffer, place, overwrites=overlaps)
        elif isinstance(node, Constant) and not progression(node):
            if node.size > MAX_TABLE:
                raise Untraceable(f"uses a table of {node.size} constants, of at most {MAX_TABLE}")
            for offset, value in enumerate(node.values):
                self._add_loop(Constant(value), buffer, Layout((), (), offset))
        else:
            self._add_loop(node, buffer, Layout.whole(node.size))

    def _add_loop(
        self,
        node: Node,
        buffer: int,
        target: Layout,
        reduction: str | None = None,
        overwrites: bool = False,
    ) -> None:
        if node.size:
            body = _Body(self.buffers, node, target)
            element = Element(buffer, body.index(target))
            self.loops.append(Loop(body.shape, body.instructions(), element, reduction, overwrites))


def _needs_buffer(node: Node, ways: set[tuple[object, ...]]) -> bool:
    if isinstance(node, Apply):
        is_broadcast = any(
            isinstance(step, Layout) and step.repeats for way in ways for step in way
        )
        return len(ways) > 1 or (is_broadcast and node.function in _COSTLY)
    if isinstance(node, Constant):
        return progression(node) is None
    return isinstance(node, Reduce | Join)


class _Body:
    """One loop's expression, and the coarsest nest in which all its layouts have strides."""

    def __init__(self, buffers: dict[Node, tuple[int, int]], root: Node, target: Layout) -> None:
        self._buffers = buffers
        self._edges = {1, root.size} | _edges(target)  # The products of the innermost axes' sizes.
        # An entry is a number, a call, or a buffer (None for an index itself) with a layout.
        self._entries: dict[float | Call | tuple[int | None, Layout], int] = {}
        self._visited: dict[tuple[Node, Layout], int] = {}
        self._visit(root, Layout.whole(root.size))
        edges = sorted(self._edges, reverse=True)
        self.shape = tuple(outer // inner for outer, inner in itertools.pairwise(edges))

    def index(self, layout: Layout) -> Index:
        """Returns a layout's strides along the nest's axes."""
        strides = []
        for edge in sorted(self._edges, reverse=True)[1:]:
            for size, stride in zip(layout.shape[::-1], layout.strides[::-1], strict=True):
                if edge < size:
                    strides.append(edge * stride)
                    break
                edge //= size
        return Index(layout.offset, tuple(strides))

    def instructions(self) -> tuple[Instruction, ...]:
        def instruction(entry: float | Call | tuple[int | None, Layout]) -> Instruction:
            if not isinstance(entry, tuple):
                return entry
            buffer, layout = entry
            return self.index(layout) if buffer is None else Element(buffer, self.index(layout))

        return tuple(map(instruction, self._entries))

    def _visit(self, node: Node, layout: Layout) -> int:
        """Adds what computes these elements of a node, and returns the last entry's number."""
        if (node, layout) not in self._visited:
            self._visited[node, layout] = self._add(node, layout)
        return self._visited[node, layout]

    def _add(self, node: Node, layout: Layout) -> int:
        entry: float | Call | tuple[int | None, Layout]
        if node in self._buffers:
            buffer, offset = self._buffers[node]
            entry = (buffer, replace(layout, offset=layout.offset + offset))
        elif isinstance(node, View):
            return self._visit(node.operands[0], self._compose(node, layout))
        elif isinstance(node, Apply):
            entry = Call(node.function, tuple(self._visit(each, layout) for each in node.operands))
        else:
            found = progression(node) if isinstance(node, Constant) else None
            assert found, f"{node} is not among the inputs"
            first, step = found
            strides = tuple(stride * step for stride in layout.strides)
            counter = Layout(layout.shape, strides, int(first) + layout.offset * step)
            entry = (None, counter) if step else first
        return self._entries.setdefault(entry, len(self._entries))

    def _compose(self, view: View, layout: Layout) -> Layout:
        """Returns which elements of a view's base are these elements of the view."""
        composed: Layout | None
        if layout == Layout.whole(view.size):
            composed = view.layout
        elif len(view.layout.shape) <= 1:
            step = math.prod(view.layout.strides)
            strides = [stride * step for stride in layout.strides]
            composed = Layout.merged(
                layout.shape, strides, view.layout.offset + layout.offset * step
            )
        else:
            indexes: Indexes = view.layout.indexes()[layout.indexes()]
            composed = Layout.find(indexes)
        if composed is None:
            raise _NoStrides(view)
        edges = sorted(self._edges | _edges(composed))
        if any(outer % inner for inner, outer in itertools.pairwise(edges)):
            raise _NoStrides(view)
        self._edges = set(edges)
        return composed


def _edges(layout: Layout) -> set[int]:
    return set(itertools.accumulate(reversed(layout.shape), int.__mul__))
