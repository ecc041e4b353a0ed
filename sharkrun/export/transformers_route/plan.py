"""Lists the steps of a forward pass: the operations, and a program before each that needs one.

Steps pass tensors in numbered slots. A program computes the inputs of the next operation from the
slots so far. It also stores whatever it computes on the way that later programs need.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sharkrun.export.models import limits
from sharkrun.export.ops import PerToken
from sharkrun.export.per_token import Untraceable
from sharkrun.export.per_token.graph import Constant, Depends, Node, View, ancestors
from sharkrun.export.per_token.schedule import progression, schedule
from sharkrun.export.transformers_route.calls import Attend, Lookup, Product, Spread, label
from sharkrun.export.transformers_route.deferred import parameters_in
from sharkrun.export.transformers_route.fusion import Operation, fuse
from sharkrun.export.transformers_route.recording import Recording

MAX_WEIGHT = 1 << 20  # Elements of a tensor that a program reads. Larger ones belong in products.


@dataclass(frozen=True, eq=False)
class Table:
    """Gives each token the value that a node has at its position."""

    node: Node


@dataclass(frozen=True, eq=False)
class Program:
    """If there are `weights`, the op's last argument holds them one after another."""

    op: PerToken
    weights: list[Node]


@dataclass(frozen=True, eq=False)
class Step:
    work: Operation | Table | Program
    inputs: list[int]
    outputs: list[int]

    @property
    def weights(self) -> list[Node]:
        """The nodes in it that are computed at export."""
        if isinstance(self.work, Program):
            return self.work.weights
        if isinstance(self.work, Table):
            return [self.work.node]
        return [self.work.weight] if self.work.weight else []


@dataclass(frozen=True)
class Plan:
    """The lookups and tables come first. The logits are the last step's first output."""

    steps: list[Step]

    @property
    def operations(self) -> list[Operation]:
        return [step.work for step in self.steps if isinstance(step.work, Operation)]

    @property
    def head(self) -> Product:
        call = self.operations[-1].call
        assert isinstance(call, Product)
        return call

    @property
    def lookups(self) -> list[Lookup]:
        calls = (operation.call for operation in self.operations)
        return list(dict.fromkeys(call for call in calls if isinstance(call, Lookup)))

    def parameters(self) -> dict[str, tuple[int, ...]]:
        """The tensors that weights and tables are computed from."""
        return parameters_in(node for step in self.steps for node in step.weights)

    def tensor_names(self) -> set[str]:
        """The names of all that it reads from a checkpoint."""
        names = set(self.parameters())
        for call in (operation.call for operation in self.operations):
            if isinstance(call, Lookup):
                names.add(f"{call.name}.weight")
            elif isinstance(call, Product):
                names.update(
                    f"{name.format(expert=expert)}.{part}"
                    for name in call.names
                    for expert in range(call.num_experts or 1)
                    for part in (("weight", "bias") if call.has_bias else ("weight",))
                )
        return names

    def digest(self) -> str:
        """Differs between plans that cannot use each other's weights files."""
        described: list[object] = []
        for step in self.steps:
            work = step.work
            weights = [(node.size, parameters_in([node])) for node in step.weights]
            described += [step.inputs, step.outputs, weights]
            if isinstance(work, Program):
                described.append(work.op.loops)
            elif isinstance(work, Operation):
                described += [work.call, work.activation, work.epsilon, work.window]
        return hashlib.sha256(repr(described).encode()).hexdigest()


def make_plan(recording: Recording, windows: Sequence[int]) -> Plan:
    operations = fuse(recording, windows)
    _check(operations, recording.logits)
    planner = _Planner(operations, recording.logits)
    for operation in operations:
        if not isinstance(operation.call, Lookup):
            planner.add(operation)
    planner.provide([(recording.logits, "f32")], "logits")
    return Plan([*planner.first_steps, *planner.steps])


def _check(operations: list[Operation], logits: Node) -> None:
    head = operations[-1].call
    if not isinstance(head, Product) or head.num_experts or head.width != logits.size:
        raise Untraceable("does not get its logits from one linear layer")
    lookups = [each.call for each in operations if isinstance(each.call, Lookup)]
    if not lookups or any(lookup.num_rows < head.width for lookup in lookups):
        raise Untraceable("does not have an embedding for each token that it can give")
    if not any(isinstance(each.call, Attend) for each in operations):
        raise Untraceable("does not use its attention")
    for operation in operations:
        call = operation.call
        if operation.weight and operation.weight.depends & ~Depends.PARAMETERS:
            raise Untraceable(f"gives {label(call)} sinks that differ between tokens")
        if isinstance(call, Lookup | Product):
            rows = call.num_rows if isinstance(call, Lookup) else call.width
            columns = call.width if isinstance(call, Lookup) else call.inputs
            if not (0 < rows <= limits.MAX_VOCAB and 0 < columns <= limits.MAX_WIDTH):
                raise Untraceable(
                    f"has a matrix, {label(call)}, of {rows} by {columns}, and the limit is "
                    f"{limits.MAX_VOCAB} by {limits.MAX_WIDTH}"
                )


class _Planner:
    def __init__(self, operations: list[Operation], logits: Node) -> None:
        self.first_steps: list[Step] = []
        self.steps: list[Step] = []
        self._contents: list[list[Node]] = []  # Of each slot.
        self._slots: dict[Node, int] = {}  # Where a program can read a node.
        self._whole: dict[tuple[Node, str], int] = {}  # The slots that hold one node alone.
        self._needed = {logits, *(node for each in operations for node in each.needs)}
        results = {node for each in operations for node in each.outputs}
        self._users: dict[Node, list[Node]] = defaultdict(list)
        for node in ancestors(self._needed, results):
            for operand in () if node in results else node.operands:
                self._users[operand].append(node)
        for each in operations:
            if isinstance(each.call, Lookup):
                self.first_steps.append(Step(each, [], [self._new_slot(each.outputs)]))

    def add(self, operation: Operation) -> None:
        needs = [(node, "f32") for node in operation.needs]
        if isinstance(operation.call, Spread):
            needs[1] = (needs[1][0], "i32")
        inputs = self.provide(needs, f"before_{type(operation.call).__name__.lower()}")
        self.steps.append(Step(operation, inputs, [self._new_slot(operation.outputs)]))

    def provide(self, needs: list[tuple[Node, str]], name: str) -> list[int]:
        """Gives the slots of these nodes, after a program for those that have none."""
        missing = list(dict.fromkeys(need for need in needs if need not in self._whole))
        if missing:
            self._add_program(missing, name)
        return [self._whole[need] for need in needs]

    def _new_slot(self, nodes: list[Node], element: str = "f32") -> int:
        slot = len(self._contents)
        self._contents.append(nodes)
        for node in nodes:
            self._slots.setdefault(node, slot)
        if len(nodes) == 1:
            self._whole[nodes[0], element] = slot
        return slot

    def __contains__(self, node: object) -> bool:
        """Whether a program takes this node as given."""
        assert isinstance(node, Node)
        if node in self._slots:
            return True
        if Depends.ACTIVATIONS in node.depends:
            return False
        return not isinstance(node, View) or node.operands[0].size > MAX_WEIGHT

    def _add_program(self, outputs: list[tuple[Node, str]], name: str) -> None:
        nodes = ancestors([node for node, _ in outputs], self)
        given = [node for node in nodes if node in self]
        computed = [node for node in nodes if node not in self]
        outputs += [(node, "f32") for node in self._used_later(computed, dict(outputs))]
        weights = []
        for node in given:
            if node in self._slots or (isinstance(node, Constant) and progression(node)):
                continue
            if node.size > MAX_WEIGHT:
                source = next(iter(parameters_in([node])), "a constant")
                raise Untraceable(
                    f"uses {source}, of {node.size:,} elements, outside a linear layer"
                )
            if Depends.POSITION in node.depends:
                self.first_steps.append(Step(Table(node), [], [self._new_slot([node])]))
            else:
                weights.append(node)
        slots = list(dict.fromkeys(self._slots[node] for node in given if node in self._slots))
        arguments = [*(self._contents[slot] for slot in slots), *filter(None, [weights])]
        op = schedule(name, arguments, outputs)
        if not slots:
            raise Untraceable("gives a layer an input that is the same for every token")
        results = [self._new_slot([node], element) for node, element in outputs]
        self.steps.append(Step(Program(op, weights), slots, results))

    def _used_later(self, computed: list[Node], outputs: Iterable[Node]) -> list[Node]:
        """Picks the nodes that later steps read. A view is made again from its base."""
        inside = set(computed)
        later = set()
        for node in reversed(computed):
            if node in outputs:
                continue
            users = self._users[node]
            is_read = any(user not in inside and user not in self._slots for user in users)
            is_viewed = any(user in later and isinstance(user, View) for user in users)
            if node in self._needed or is_read or is_viewed:
                later.add(node)
        return [node for node in computed if node in later and not isinstance(node, View)]
