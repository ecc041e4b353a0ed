"""Checks that transformers' code does the same for a few tokens as for a whole context.

The proof runs real numbers, and so only a few tokens. It would miss what starts at some length: a
sparse index, a scale that grows, a delay of many tokens. Tensors with no values cost the same at
any length. So the code runs on those twice, and the two lists of ops must agree: in their order,
in their constants, and in sizes that are fixed or proportional to the length.
"""

import itertools
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from sharkrun.export.per_token import Untraceable
from sharkrun.export.per_token.graph import Constant, Input
from sharkrun.export.per_token.tracing import Call, Traced, traced
from sharkrun.export.transformers_route.calls import Attend, OpaqueCall, Run, label
from sharkrun.export.transformers_route.masks import window_of
from sharkrun.export.transformers_route.recording import (
    PositionTracer,
    Recording,
    traced_parameters,
)
from sharkrun.export.transformers_route.reference import MAX_CONSTANT, Reference

NUM_TOKENS = 7  # Of the short run here, and of the proof's runs.


class _Entry(NamedTuple):
    name: str
    constants: list[Any]
    sizes: list[int]


class _Logger(PositionTracer):
    """Lists the ops whose operands are not all constants."""

    def __init__(self, num_tokens: int) -> None:
        super().__init__(num_tokens)
        self.log: list[_Entry] = []

    def compute(self, call: Call, values: list[Tensor]) -> Any:
        sizes = []
        with suppress(Untraceable, RuntimeError):  # Its size depends on the values.
            sizes = [x.numel() for x in tree_leaves(call.meta_results()) if isinstance(x, Tensor)]
        if max(sizes, default=0) > MAX_CONSTANT:
            raise Untraceable(f"computes a constant of {max(sizes):,} elements for a long sequence")
        return super().compute(call, values)

    def lower(self, function: Any, args: Any, kwargs: Any, like: Any) -> Any:
        self._note(function, args, kwargs, like)
        return tree_map(lambda x: Traced.of(Input(x.numel()), x.shape, x.dtype), like)

    def defer(self, call: Call, like: Any) -> Any:
        self._note(call.function, [call.tensors, call.args], call.kwargs, like)
        return super().defer(call, like)

    def _note(self, function: Any, args: Any, kwargs: Any, like: Any) -> None:
        # Other ops' integers may be sizes.
        kinds = (int, float) if torch.Tag.pointwise in function.tags else float
        constants: list[Any] = []
        sizes = [each.numel() for each in tree_leaves(like)]
        for each in _arguments([*args, *kwargs.values()]):
            if isinstance(each, kinds):
                constants.append(repr(each))
            elif isinstance(each, Tensor):
                sizes.append(each.numel())
                node = traced(each).contents.node
                if isinstance(node, Constant) and node.size and not each.is_complex():
                    values = node.values if node.values.stride(0) else node.values[:1]
                    constants.append(repr([x.item() for x in values.aminmax()]))
        self.log.append(_Entry(str(function), constants, sizes))


def _arguments(values: list[Any]) -> list[Any]:
    return [x for each in values for x in (_arguments(each) if isinstance(each, list) else [each])]


class _ShapeRun(Run):
    def __init__(self, reference: Reference, recording: Recording, num_tokens: int) -> None:
        super().__init__(reference, num_tokens)
        self._table_names = recording.table_names
        self._known_windows: dict[Callable[..., Tensor], int] = {}
        self.windows: list[int] = []
        self._logger = _Logger(num_tokens)
        self.log = self._logger.log
        token = next(token for token in itertools.count(3) if token not in reference.placeholders)
        with self._logger:
            tokens = torch.full([num_tokens], token)
            self.logits(tokens, self._logger.positions, traced_parameters(reference))

    def is_lookup(self, name: str, indexes: Tensor) -> bool:
        return name in self._table_names

    def call(self, call: OpaqueCall, *inputs: Tensor) -> Tensor:
        self.log.append(_Entry(label(call), [call], [each.numel() for each in inputs]))
        shape = (self.num_tokens, call.width)
        return Traced.of(Input(shape[0] * shape[1]), shape, torch.float32)

    def on_attention(
        self, call: Attend, mask_function: Callable[..., Tensor], module: nn.Module, *arguments: Any
    ) -> None:
        if mask_function not in self._known_windows:
            window = window_of(mask_function, self.num_tokens, call.name)
            self._known_windows[mask_function] = window
        window = self._known_windows[mask_function]
        stated = arguments[-1].get("sliding_window")
        if stated and stated < self.num_tokens and stated != window:
            raise Untraceable(f"gives {call.name} a sliding_window that its mask does not have")
        self.windows.append(window)


def check_lengths(reference: Reference, recording: Recording, context: int) -> list[int]:
    """Refuses code that changes with the length. Gives the window of each call of attention."""
    num_tokens = min(NUM_TOKENS, context)
    short = _ShapeRun(reference, recording, num_tokens)
    long = _ShapeRun(reference, recording, context)
    place = "the start"
    for few, many in itertools.zip_longest(short.log, long.log, fillvalue=_Entry("", [], [])):
        sizes = itertools.zip_longest(few.sizes, many.sizes, fillvalue=-1)
        if few[:2] != many[:2] or any(a != b and a * context != b * num_tokens for a, b in sizes):
            raise Untraceable(
                f"does not treat each token alike: after {place}, {many.name or few.name} is not "
                f"the same for {num_tokens} tokens as for {context}"
            )
        if few.constants and isinstance(few.constants[0], OpaqueCall):
            place = few.name
    if [window if window < num_tokens else 0 for window in long.windows] != short.windows:
        raise Untraceable("has a mask that changes with the length of the sequence")
    return long.windows
