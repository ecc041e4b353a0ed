"""Records what transformers' code does to one token, at any position."""

from collections.abc import Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from sharkrun.export.per_token import Untraceable
from sharkrun.export.per_token.graph import Constant, Depends, Input, Node, Unsupported, ancestors
from sharkrun.export.per_token.lowering import Lowering
from sharkrun.export.per_token.tracing import Call, Traced, aten, node_of
from sharkrun.export.transformers_route.calls import Attend, Lookup, OpaqueCall, Run
from sharkrun.export.transformers_route.deferred import (
    Parameter,
    Positions,
    evaluate,
    no_parameters,
    parameters_in,
    tabulate,
)
from sharkrun.export.transformers_route.reference import Reference


class Recorded(NamedTuple):
    call: OpaqueCall
    inputs: list[Node]
    output: Node


@dataclass(frozen=True)
class Recording:
    calls: list[Recorded]
    logits: Node
    guards: list[tuple[Node, Any]]  # The values, at position 0, that the code branched on.

    @property
    def table_names(self) -> set[str]:
        return {each.call.name for each in self.calls if isinstance(each.call, Lookup)}

    def usable_context(self, limit: int) -> int:
        """Gives the number of positions at which the code takes the branches that it took at 0."""
        for node, value in self.guards:
            differs = tabulate(node, no_parameters, torch.arange(limit))[:, 0] != value
            limit = int(differs.nonzero()[0]) if differs.any() else limit
        if limit < 2:
            raise Untraceable("runs other code at each position")
        return limit


class PositionTracer(Lowering):
    """A tracer for a run whose positions are known, so that the code may branch on them."""

    def __init__(self, num_tokens: int) -> None:
        super().__init__()
        self.positions = Traced.of(Positions(num_tokens), [num_tokens], torch.long)
        self.guards: list[tuple[Node, Any]] = []

    def decide(self, node: Node) -> Any:
        if Depends.ACTIVATIONS in node.depends:
            raise Untraceable("has control flow that depends on the tokens or on activations")
        if Depends.PARAMETERS in node.depends:
            raise Untraceable(f"has control flow that depends on {min(parameters_in([node]))}")
        with _disable_current_modes():
            value = evaluate(node, no_parameters, torch.arange(len(self.positions))).item()
        self.guards.append((node, value))
        return value

    def defer(self, call: Call, like: Any) -> Any:
        """A lone condition on the positions is about the whole sequence, so it is a branch too."""
        result = super().defer(call, like)
        if isinstance(like, Tensor) and like.dtype == torch.bool and like.ndim == 0:  # noqa: SIM102
            if node_of(result).depends == Depends.POSITION:
                decided = Constant(torch.tensor(self.decide(node_of(result))))
                return Traced.of(decided, [], torch.bool)
        return result


class _TextTracer(PositionTracer):
    """Takes the token to be text, and drops a multimodal wrapper's handling of placeholders."""

    def __init__(self, placeholders: Set[int]) -> None:
        super().__init__(1)
        self.token = Input(1)
        self._placeholders = placeholders

    def lower(self, function: Any, args: Any, kwargs: Any, like: Any) -> Any:
        packet = function.overloadpacket
        unchanged = None
        if function is aten.eq.Scalar and args[1] in self._placeholders:
            if node_of(args[0]) is self.token:
                return Traced.of(Constant(torch.tensor(False)), like.shape, like.dtype)
        elif packet is aten.where and _is_false(args[0]):
            unchanged = args[2]
        elif packet in (aten.masked_fill, aten.index_put):
            mask = args[1][0] if packet is aten.index_put else args[1]
            unchanged = args[0] if _is_false(mask) else None
        if unchanged is not None and unchanged.shape == like.shape:
            return Traced.of(node_of(unchanged), like.shape, like.dtype)
        return super().lower(function, args, kwargs, like)


def _is_false(mask: Any) -> bool:
    node = mask.contents.node if isinstance(mask, Traced) and mask.dtype == torch.bool else None
    return isinstance(node, Constant) and not node.values.any()


def traced_parameters(reference: Reference) -> dict[str, Tensor]:
    stored: dict[str, Tensor] = {}
    for name, like in reference.stored.items():
        stored[name] = traced = Traced.of(Parameter(name, like.shape), like.shape, like.dtype)
        traced.contents.is_writable = False
    return stored


class _Recorder(Run):
    def __init__(self, reference: Reference, token: Node) -> None:
        super().__init__(reference, 1)
        self.calls: list[Recorded] = []
        self._token = token

    def is_lookup(self, name: str, indexes: Tensor) -> bool:
        return node_of(indexes) is self._token

    def call(self, call: OpaqueCall, *inputs: Tensor) -> Tensor:
        self.calls.append(Recorded(call, [*map(node_of, inputs)], Input(call.width)))
        return Traced.of(self.calls[-1].output, [1, call.width], torch.float32)


def record(reference: Reference) -> Recording:
    tracer = _TextTracer(reference.placeholders)
    recorder = _Recorder(reference, tracer.token)
    tokens = Traced.of(tracer.token, [1], torch.long)
    with tracer:
        logits = node_of(recorder.logits(tokens, tracer.positions, traced_parameters(reference)))
    if not any(isinstance(each.call, Attend) for each in recorder.calls):
        raise Untraceable("has no attention, or none that uses transformers' attention interface")
    used = ancestors([logits, *(node for each in recorder.calls for node in each.inputs)])
    for node in used:
        if isinstance(node, Unsupported):
            raise Untraceable(node.reason)
    if tracer.token in used:
        raise Untraceable("uses token ids for more than to look up embeddings")
    return Recording(recorder.calls, logits, tracer.guards)
