"""A plan as a `CausalLM`, which export lays out, fills with weights and traces like any other.

Each step is a module that takes its inputs and the state of the pass. A layer here ends with its
attention: it has the steps since the last attention, and the last layer also has those that follow.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from sharkrun.errors import SharkrunError
from sharkrun.export import ops
from sharkrun.export.kernels.dsl.workgroup import LOWEST
from sharkrun.export.nn.attention import Heads, PagedMixer
from sharkrun.export.nn.context import ForwardContext
from sharkrun.export.nn.decoder import CausalLM, DecoderLayer
from sharkrun.export.nn.embedding import Embedding, look_up
from sharkrun.export.nn.linear import Linear, Projection
from sharkrun.export.nn.settings import ExportSettings
from sharkrun.export.nn.weighted import Weighted, WeightSource
from sharkrun.export.ops import experts
from sharkrun.export.per_token import per_token
from sharkrun.export.per_token.graph import Node
from sharkrun.export.transformers_route.calls import (
    Attend,
    Blend,
    Lookup,
    Product,
    Spread,
    module_of,
)
from sharkrun.export.transformers_route.deferred import (
    Read,
    evaluate,
    no_parameters,
    parameters_in,
    tabulate,
)
from sharkrun.export.transformers_route.fusion import Operation
from sharkrun.export.transformers_route.plan import Plan, Program, Step, Table
from sharkrun.export.transformers_route.reference import MAX_CONSTANT, Reference
from sharkrun.scheduling.cache_specs import SHARED, CacheSpec


@dataclass
class _Pass:
    """What the steps of one forward pass share."""

    context: ForwardContext
    slots: dict[int, Tensor]
    routing: tuple[Tensor, ...] = ()  # The places, groups and weights of the present experts.


@dataclass(frozen=True)
class _Computed(WeightSource):
    """A weight that torch computes. If it has tensors, `convert` takes a function to read them."""

    def make(self, read: Callable[[str], Any]) -> Iterator[Tensor]:
        yield self.convert(lambda name: read(name).float())


def _finite(values: Tensor) -> Tensor:
    """Vulkan need not honour infinities, so kernels get the largest floats instead."""
    return values.float().clamp(LOWEST, -LOWEST)


def _source(nodes: Sequence[Node]) -> WeightSource:
    def convert(read: Read = no_parameters) -> Tensor:
        return torch.cat([_finite(evaluate(node, read)) for node in nodes])

    return _Computed(parameters_in(nodes), convert)


class _Weights(Weighted):
    """Holds some nodes' values, one after another."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        super().__init__()
        self._nodes = nodes

    def create_weights(self, settings: ExportSettings) -> None:
        if self._nodes:
            self.add_weight("values", (sum(x.size for x in self._nodes),), _source(self._nodes))

    def arguments(self) -> list[Tensor]:
        return list(self.buffers())


class _Table(Weighted):
    table: Tensor

    def __init__(self, node: Node, max_context: int) -> None:
        super().__init__()
        self._node = node
        self._max_context = max_context

    def create_weights(self, settings: ExportSettings) -> None:
        tensors = parameters_in([self._node])
        # A learned table is kept whole, since a rebuild cannot compute more of it.
        count = self._max_context if tensors else settings.max_context
        if count * self._node.size > MAX_CONSTANT:
            raise SharkrunError(
                f"this model has a table of {self._node.size} numbers for each position, which is "
                f"too many for {count}: give --max-context {MAX_CONSTANT // self._node.size}"
            )

        def convert(read: Read = no_parameters) -> Tensor:
            return _finite(tabulate(self._node, read, torch.arange(count)))

        self.add_weight("table", (count, self._node.size), _Computed(tensors, convert))

    def forward(self, state: _Pass) -> Tensor:
        any_rows = next(iter(state.slots.values()))
        return ops.AtPositions()(any_rows, state.context.rows, self.table)


class _Program(_Weights):
    def __init__(self, program: Program) -> None:
        super().__init__(program.weights)
        self._op = program.op

    def forward(self, state: _Pass, *inputs: Tensor) -> Any:
        return self._op(*inputs, *self.arguments())


@functools.cache
def _repeater(width: int) -> ops.PerToken:
    return per_token(lambda _, gains: gains, width, width, label="repeat_gains")


class _Matrix(Projection):
    """A product that adapters cannot change. Its norm's gains are a computed weight."""

    norm: Tensor

    def __init__(self, operation: Operation) -> None:
        call = operation.call
        assert isinstance(call, Product)
        super().__init__(
            operation.role,
            call.names,
            call.inputs,
            call.outputs,
            bias=call.has_bias,
            activation=operation.activation,
            gated=operation.is_gated,
        )
        self.is_transposed = call.is_transposed  # type: ignore[misc]
        self.num_experts = call.num_experts or 1
        self.norm_epsilon = operation.epsilon
        self._norm_source = _source([operation.weight]) if operation.weight else None
        self._for_each_row = _repeater(call.inputs)

    def fused_gains(self, x: Tensor, context: ForwardContext) -> Tensor | None:
        """Only adapters' ops ask, and they take a row of gains for each token."""
        return self._for_each_row(x, self.norm) if self._norm_source else None

    def forward(self, x: Tensor, context: ForwardContext, residual: Tensor | None = None) -> Tensor:
        return self.multiply(x, residual=residual)


class _Linear(_Matrix, Linear):
    """A product that adapters can change."""


class _Head(_Matrix):
    def __init__(self, operation: Operation, name: str) -> None:
        super().__init__(operation)
        self.name = name
        self.vocab_size = operation.call.width

    def tie_to(self, embedding: Embedding) -> None:
        """It has the embedding's matrix already."""

    def forward(self, x: Tensor, context: ForwardContext, residual: Tensor | None = None) -> Tensor:
        logits = self.multiply(x)
        if context.adapters is None:
            return logits
        gains = self.fused_gains(x, context)
        return context.adapters.adapt_logits(x, logits, gains, self.norm_epsilon)


class _Product(nn.Module):
    def __init__(self, matrix: _Matrix) -> None:
        super().__init__()
        self.matrix = matrix

    def forward(self, state: _Pass, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.matrix(x, state.context, residual)


class _ExpertsProduct(_Product):
    def forward(self, state: _Pass, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.matrix.multiply(x, groups=state.routing[1])


class _Spread(nn.Module):
    def __init__(self, num_experts: int) -> None:
        super().__init__()
        self.num_experts = num_experts

    def forward(self, state: _Pass, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        places, groups = experts.Group(self.num_experts)(choices)
        state.routing = (places, groups, weights)
        return experts.Spread()(x, places)


class _Blend(nn.Module):
    def forward(self, state: _Pass, y: Tensor, residual: Tensor | None = None) -> Tensor:
        places, _, weights = state.routing
        return experts.Blend()(residual, y, places, weights)


class RoutedAttention(PagedMixer):
    def __init__(self, operation: Operation, source: int | None) -> None:
        """`source` is the index of the layer whose keys and values it reads, if not its own."""
        call = operation.call
        assert isinstance(call, Attend)
        heads = Heads(call.num_heads, call.num_kv_heads, call.head_dim)
        super().__init__(heads, operation.window, call.scale, call.softcap)
        self.sinks = _Weights([operation.weight] if operation.weight else [])
        self._source = source

    @property
    def cache_spec(self) -> CacheSpec:
        own = super().cache_spec
        return own if self._source is None else replace(own, kind=SHARED, source=self._source)

    def forward(self, state: _Pass, x: Tensor) -> Tensor:  # type: ignore[override]
        attend = self.attend if self._source is None else self.attend_to_cache
        return attend(x, state.context, *self.sinks.arguments())


class RoutedModel(CausalLM):
    def __init__(self, plan: Plan, reference: Reference, max_context: int) -> None:
        (head_matrix,) = plan.head.names
        tied = [x for x in plan.lookups if x.name == head_matrix and not plan.head.is_transposed]
        first = (tied or plan.lookups)[0]
        head_name = reference.aliases.get(f"{head_matrix}.weight", [head_matrix])[-1]
        head = _Head(plan.operations[-1], module_of(head_name))
        modules = _modules_of(plan, head, max_context)
        super().__init__(
            Embedding(first.name, first.num_rows, first.width),
            _layers([each for each in modules.values() if head not in each.children()]),
            head,  # type: ignore[arg-type]
            tie_embeddings=bool(tied),
            max_context=max_context,
        )
        self._other_lookups = [each for each in plan.lookups if each != first]
        self.other_tables = nn.ModuleList(
            Embedding(each.name, each.num_rows, each.width) for each in self._other_lookups
        )
        # An adapter's embedding is checked against the head's shape, so no other can be adapted.
        self._is_embedding_adaptable = first.width == plan.head.inputs
        self._steps = plan.steps
        self._modules_by_step = modules
        self._last_uses = {slot: step for step in plan.steps for slot in step.inputs}

    @property
    def table_width(self) -> int:
        tables = [step.work for step in self._steps if isinstance(step.work, Table)]
        return max((table.node.size for table in tables), default=0)

    def forward(
        self, tokens: Tensor, previous: Tensor, picks: Tensor, context: ForwardContext
    ) -> Tensor:
        state = _Pass(context, {})
        modules = [self._modules_by_step.get(step) for step in self._steps]
        # After the last attention, only the picked rows matter. But LoRA indexes the full batch.
        take_at = modules.index(self.mixers[-1]) + 1
        if context.adapters:
            take_at = max(
                n for n, step in enumerate(self._steps) if isinstance(step.work, Operation)
            )
        for number, (step, module) in enumerate(zip(self._steps, modules, strict=True)):
            if number == take_at:
                state.slots = {slot: ops.Take()(x, picks) for slot, x in state.slots.items()}
                if context.adapters:
                    state.context = replace(context, adapters=context.adapters.for_picks(picks))
            if module is None:
                results = self._look_up(step, tokens, previous, context)
            else:
                results = module(state, *(state.slots[slot] for slot in step.inputs))
            listed = [results] if isinstance(results, Tensor) else results
            state.slots.update(zip(step.outputs, listed, strict=True))
            for slot in set(step.inputs):
                if self._last_uses[slot] is step:
                    del state.slots[slot]
        return state.slots[self._steps[-1].outputs[0]]

    def _look_up(
        self, step: Step, tokens: Tensor, previous: Tensor, context: ForwardContext
    ) -> Tensor:
        assert isinstance(step.work, Operation) and isinstance(step.work.call, Lookup)
        if step.work.call not in self._other_lookups:
            adapters = context.adapters if self._is_embedding_adaptable else None
            return self.embed(tokens, previous, replace(context, adapters=adapters))
        table: Any = self.other_tables[self._other_lookups.index(step.work.call)]
        return look_up(table, tokens, previous, 1.0)


def _modules_of(plan: Plan, head: _Head, max_context: int) -> dict[Step, nn.Module]:
    """Gives a module for each step but the lookups."""
    products = [each.call for each in plan.operations if isinstance(each.call, Product)]
    num_uses = Counter(name for product in products for name in product.names)
    layer_numbers: dict[Operation | None, int] = {}
    modules: dict[Step, nn.Module] = {}
    top_k = 0
    for step in plan.steps:
        work = step.work
        if isinstance(work, Table):
            modules[step] = _Table(work.node, max_context)
        elif isinstance(work, Program):
            modules[step] = _Program(work)
        elif isinstance(work.call, Attend):
            layer_numbers[work] = len(layer_numbers)
            modules[step] = RoutedAttention(work, layer_numbers.get(work.source))
        elif isinstance(work.call, Spread):
            top_k = work.call.top_k
            modules[step] = _Spread(work.call.num_experts)
        elif isinstance(work.call, Blend):
            modules[step] = _Blend()
        elif isinstance(work.call, Product) and work.call.num_experts:
            matrix = _Matrix(work)
            matrix.experts_per_token = top_k
            modules[step] = _ExpertsProduct(matrix)
        elif isinstance(work.call, Product):
            is_plain = work.role == "project" and all(num_uses[x] == 1 for x in work.call.names)
            kind = _Linear if is_plain else _Matrix
            modules[step] = _Product(head if work.role == "head" else kind(work))
    return modules


def _layers(modules: Sequence[nn.Module]) -> list[DecoderLayer]:
    layers = []
    pending: list[nn.Module] = []
    for module in modules:
        if isinstance(module, RoutedAttention):
            layers.append(DecoderLayer(module, nn.ModuleList()))  # type: ignore[arg-type]
            layers[-1].before = nn.ModuleList(pending)
            pending = []
        else:
            pending.append(module)
    layers[-1].feed_forward = nn.ModuleList(pending)  # type: ignore[assignment]
    return layers
