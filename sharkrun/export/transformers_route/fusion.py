"""Turns recorded calls into operations, each of which is one of our fused ops.

Products of one input are merged. An RMS norm before a product, and an activation or a residual
after it, become part of it. Whatever is not recognised here stays in a per-token program, so a
pattern that is missed costs only a dispatch.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch

from sharkrun.export.per_token.graph import (
    Apply,
    Constant,
    Depends,
    Join,
    Layout,
    Node,
    Reduce,
    View,
    ancestors,
)
from sharkrun.export.transformers_route.calls import Attend, Blend, OpaqueCall, Product, Spread
from sharkrun.export.transformers_route.recording import Recording

_ACTIVATIONS = ("silu", "gelu_tanh")  # Those of `ops.Project`.


@dataclass(eq=False)
class Operation:
    call: OpaqueCall
    numbers: list[int]  # Of the recorded calls that it stands for.
    inputs: list[Node]
    outputs: list[Node]  # They are one tensor, one after another.
    role: str = "project"  # Of a product: "head" and "router" have their own weight formats.
    weight: Node | None = None  # The gains of a product's norm, or attention's sinks.
    epsilon: float = 0.0
    activation: str | None = None
    is_gated: bool = False
    residual: Node | None = None
    window: int = 0
    source: "Operation | None" = field(default=None, repr=False)  # Whose keys and values it reads.

    @property
    def needs(self) -> list[Node]:
        return [*self.inputs, *filter(None, [self.residual])]


def fuse(recording: Recording, windows: Sequence[int]) -> list[Operation]:
    """Gives the operations that the logits depend on, in an order in which they can run."""
    operations = [
        Operation(call, [number], list(inputs), [output])
        for number, (call, inputs, output) in enumerate(recording.calls)
    ]
    for operation, window in zip(_of_kind(operations, Attend), windows, strict=True):
        operation.window = window
    operations = _needed(operations, recording.logits)
    _pack_attention(_of_kind(operations, Attend))
    _assign_roles(operations)
    users = _users(operations, recording.logits)
    operations = _merge_siblings(_fuse_activations(operations, users))
    for operation in _of_kind(operations, Product):
        _fuse_norm(operation)
    _fuse_residuals(operations, users)
    return operations


def _of_kind(operations: Sequence[Operation], kind: type) -> list[Operation]:
    return [operation for operation in operations if isinstance(operation.call, kind)]


def _needed(operations: list[Operation], logits: Node) -> list[Operation]:
    needed = set(ancestors([logits]))
    kept = []
    for operation in reversed(operations):
        if operation.outputs[0] in needed:
            kept.append(operation)
            needed.update(ancestors(operation.inputs, needed))
    return kept[::-1]


_Users = dict[Node, list[Node | Operation | None]]  # None stands for the model's result.


def _users(operations: list[Operation], logits: Node) -> _Users:
    users: _Users = defaultdict(list)
    users[logits].append(None)
    for operation in operations:
        for node in operation.inputs:
            users[node].append(operation)
    for node in ancestors(list(users)):
        for operand in node.operands:
            users[operand].append(node)
    return users


def _identity(node: Node) -> object:
    """Equal views of one node are distinct nodes, but the same value."""
    return (node.operands[0], node.layout) if isinstance(node, View) else node


def _pack_attention(operations: list[Operation]) -> None:
    """Leaves each one input: its queries, then its keys and values unless it shares another's."""
    owners: dict[object, Operation] = {}
    for operation in operations:
        queries, keys, values, *sinks = operation.inputs
        operation.weight = sinks[0] if sinks else None
        owner = owners.setdefault((_identity(keys), _identity(values), operation.window), operation)
        if owner is not operation:
            operation.source = owner
            operation.inputs = [queries]
            continue
        pieces = []
        size = 0
        for part in (queries, keys, values):
            pieces.append((part, replace(Layout.whole(part.size), offset=size)))
            size += part.size
        operation.inputs = [Join(size, pieces)]


def _assign_roles(operations: list[Operation]) -> None:
    choices = [operation.inputs[1] for operation in _of_kind(operations, Spread)]
    behind_choices = set(ancestors(choices))
    counts = [each.call.num_experts for each in operations if isinstance(each.call, Spread)]
    for operation in _of_kind(operations, Product):
        if operation.outputs[0] in behind_choices and operation.call.width <= 2 * max(counts):
            operation.role = "router"
    operations[-1].role = "head"


def _only_user(node: Node, users: _Users, *functions: str) -> Apply | None:
    user = users[node][0] if len(users[node]) == 1 else None
    return user if isinstance(user, Apply) and user.function in functions else None


def _other(node: Apply, operand: Node) -> Node:
    return node.operands[node.operands[0] is operand]


def _sibling_key(operation: Operation) -> object:
    """Products with equal keys can share a matrix."""
    call = operation.call
    if not isinstance(call, Product) or operation.role != "project" or operation.activation:
        return operation
    return _identity(operation.inputs[0]), call.has_bias, call.is_transposed, call.num_experts


def _merge(first: Operation, second: Operation) -> None:
    assert isinstance(first.call, Product) and isinstance(second.call, Product)
    names = first.call.names + second.call.names
    first.call = replace(first.call, names=names, outputs=first.call.outputs + second.call.outputs)
    first.numbers += second.numbers
    first.outputs += second.outputs


def _fuse_activations(operations: list[Operation], users: _Users) -> list[Operation]:
    products = {each.outputs[0]: each for each in _of_kind(operations, Product)}
    dropped = set()
    for output, operation in products.items():
        if operation.role != "project" or operation in dropped:
            continue
        halves = _halves(output, users)
        activated = _only_user(halves[0] if halves else output, users, *_ACTIVATIONS)
        if activated is None:
            continue
        gated = _only_user(activated, users, "mul")
        up = _other(gated, activated) if gated else None
        if gated and up and len(users[up]) == 1:
            sibling = products.get(up)
            if halves and up is halves[1]:
                assert isinstance(operation.call, Product)
                operation.call = replace(operation.call, outputs=(up.size, up.size))
                operation.is_gated = True
            elif not halves and sibling and _sibling_key(sibling) == _sibling_key(operation):
                _merge(operation, sibling)
                dropped.add(sibling)
                operation.is_gated = True
        if operation.is_gated or not halves:
            operation.activation = activated.function
            operation.outputs = [gated if gated and operation.is_gated else activated]
    return [operation for operation in operations if operation not in dropped]


def _halves(output: Node, users: _Users) -> list[Node]:
    """Gives the views of a node's two halves, if nothing else uses it."""
    half = output.size // 2
    views = {user.layout: user for user in users[output] if isinstance(user, View)}
    layouts = [replace(Layout.whole(half), offset=offset) for offset in (0, half)]
    if len(users[output]) != 2 or output.size % 2 or views.keys() != set(layouts):
        return []
    return [views[layout] for layout in layouts]


def _merge_siblings(operations: list[Operation]) -> list[Operation]:
    firsts: dict[object, Operation] = {}
    for operation in operations:
        first = firsts.setdefault(_sibling_key(operation), operation)
        if first is operation:
            continue
        assert isinstance(first.call, Product) and isinstance(operation.call, Product)
        if set(first.call.names) & set(operation.call.names):
            firsts[operation] = operation
        else:
            _merge(first, operation)
    return list(firsts.values())


def _both_orders(node: Node, function: str) -> Iterator[tuple[Node, ...]]:
    if isinstance(node, Apply) and node.function == function:
        yield node.operands
        yield node.operands[::-1]


def _operands(node: Node, function: str) -> tuple[Node, ...]:
    return next(_both_orders(node, function), ())


def _number(node: Node) -> float | None:
    return float(node.values) if isinstance(node, Constant) and node.size == 1 else None


def _rms_norm(node: Node) -> tuple[Node, float] | None:
    """Recognises x * (1 / sqrt(sum(x * x) / n + epsilon)), and gives x and epsilon."""
    for x, factor in _both_orders(node, "mul"):
        match _operands(factor.operands[0], "div") if isinstance(factor, View) else ():
            case (one, Apply(function="sqrt", operands=(shifted,))) if _number(one) == 1:
                pass
            case _:
                continue
        for mean, epsilon in _both_orders(shifted, "add"):
            match _operands(mean, "div"), _number(epsilon):
                case (Reduce(reduction="sum", operands=(squares,)), count), float(small):
                    squared = [_identity(each) for each in _operands(squares, "mul")]
                    if squared == [_identity(x)] * 2 and _number(count) == x.size and small > 0:
                        return x, small
    return None


def _fuse_norm(operation: Operation) -> None:
    (normed,) = operation.inputs
    candidates = [*_both_orders(normed, "mul"), (normed, Constant(torch.ones(normed.size)))]
    for scaled, gains in candidates:
        if gains.depends in (Depends.NOTHING, Depends.PARAMETERS) and (found := _rms_norm(scaled)):
            x, operation.epsilon = found
            operation.inputs = [x]
            operation.weight = gains
            return


def _fuse_residuals(operations: list[Operation], users: _Users) -> None:
    """A residual is fused if an earlier operation has it as a tensor anyway."""
    tensors: set[Node] = set()
    for operation in operations:
        call = operation.call
        is_single = isinstance(call, Product) and len(call.names) == 1 and not operation.activation
        tensors.update(operation.inputs[:1])
        if isinstance(call, Blend) or (is_single and operation.role == "project"):
            total = _only_user(operation.outputs[0], users, "add")
            if total and _other(total, operation.outputs[0]) in tensors:
                operation.residual = _other(total, operation.outputs[0])
                operation.outputs = [total]
        if len(operation.outputs) == 1:
            tensors.add(operation.outputs[0])
