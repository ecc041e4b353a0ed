"""Computes the nodes that no activation affects: weights, and tables by position."""

import functools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from sharkrun.export.per_token.graph import (
    Constant,
    Deferred,
    Depends,
    Input,
    Node,
    View,
    ancestors,
)

_POSITIONS_AT_ONCE = 8192  # Bounds the size of temporaries.
Read = Callable[[str], Tensor]  # Gives a checkpoint's tensor, as floats.


class Parameter(Input):
    """One of a checkpoint's tensors."""

    def __init__(self, name: str, shape: torch.Size) -> None:
        super().__init__(shape.numel(), Depends.PARAMETERS)
        self.name = name
        self.shape = tuple(shape)


class Positions(Input):
    def __init__(self, count: int) -> None:
        super().__init__(count, Depends.POSITION)


def parameters_in(nodes: Iterable[Node]) -> dict[str, tuple[int, ...]]:
    """Gives the shapes of the tensors that some nodes are made from, by name."""
    return {node.name: node.shape for node in ancestors(nodes) if isinstance(node, Parameter)}


def evaluate(node: Node, read: Read, positions: Tensor | None = None) -> Tensor:
    """Gives a node's flat value, for the positions of the run that recorded it."""
    values: dict[Node, Tensor] = {}
    for each in ancestors([node]):
        operands = [values[operand] for operand in each.operands]
        if isinstance(each, Constant):
            values[each] = each.values
        elif isinstance(each, Parameter):
            values[each] = read(each.name).reshape(-1)
        elif isinstance(each, View):
            values[each] = operands[0][each.layout.indexes()]
        elif isinstance(each, Deferred):
            values[each] = each.compute(*operands)
        else:
            assert isinstance(each, Positions) and positions is not None, each
            values[each] = positions
    return values[node]


def tabulate(node: Node, read: Read, positions: Tensor) -> Tensor:
    """Gives [positions, node.size]: a node of the run on one token, with that token at each."""
    at_one = functools.partial(evaluate, node, functools.cache(read))
    return torch.vmap(at_one, chunk_size=_POSITIONS_AT_ONCE)(positions[:, None])


def no_parameters(name: str) -> Tensor:
    raise AssertionError(f"{name} is not among the node's parameters")
