"""Checks a plan against a real run of transformers' code on several tokens.

No weights are needed. In the real run, each call that becomes one of our ops is given a random
result, and the other parameters are random too. The plan then gets the same results, and has to
reproduce the inputs of every call, and the logits. It computes each token alone, so it fails if
tokens mix anywhere else, or if positions come from anywhere but their argument.

Attention is checked by itself: our op must agree with the model's own eager function.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from sharkrun.export import ops
from sharkrun.export.ops.norm import rms_norm
from sharkrun.export.per_token import Untraceable
from sharkrun.export.transformers_route.calls import Attend, OpaqueCall, Product, Run, Spread, label
from sharkrun.export.transformers_route.deferred import evaluate, tabulate
from sharkrun.export.transformers_route.fusion import Operation
from sharkrun.export.transformers_route.lengths import NUM_TOKENS
from sharkrun.export.transformers_route.plan import Plan, Program, Table
from sharkrun.export.transformers_route.recording import Recording
from sharkrun.export.transformers_route.reference import MAX_CONSTANT, Reference, refusing_failures
from sharkrun.export.weights.floats import Float32
from sharkrun.export.weights.packing import Matrix

TOLERANCE = 5e-5  # As a share of the largest value in a token's row.


class _Seen(NamedTuple):
    call: OpaqueCall
    inputs: list[Tensor]
    output: Tensor


def prove(reference: Reference, recording: Recording, plan: Plan, context: int) -> None:
    """Tries the first positions, which the model is left to number, and then scattered ones."""
    used = plan.parameters()
    stored = {name: _stand_in(like, name in used) for name, like in reference.stored.items()}
    count = min(NUM_TOKENS, context)
    text = (token for token in torch.randperm(recording.logits.size).tolist())
    special = {*reference.placeholders, getattr(reference.model.config, "pad_token_id", None)}
    ordinary = [token for token in text if token not in special] or [0]
    tokens = torch.tensor((ordinary * count)[:count])
    scattered = (context ** torch.linspace(0, 1, count, dtype=torch.float64)).round().long() - 1
    for given in (None, scattered):
        run = _RealRun(reference, recording, tokens)
        logits = run.logits(tokens, given, stored)
        if [each.call for each in run.seen] != [each.call for each in recording.calls]:
            raise Untraceable("calls other layers for one token than for several")
        positions = torch.arange(count) if given is None else given
        with refusing_failures("has a table that cannot be computed"):
            got = _follow(plan, run.seen, stored, positions)
        _require_equal(got, logits, "the logits")


def _stand_in(like: Tensor, is_used: bool) -> Tensor:
    """Gives random values, which are positive as some must be.

    A matrix that only our ops should read is NaN, so that any other use of it shows.
    """
    if is_used and not like.is_floating_point():
        raise Untraceable("has integer tensors in its checkpoint")
    if is_used and like.numel() > MAX_CONSTANT:
        raise Untraceable(f"has a table of {like.numel():,} elements, of at most {MAX_CONSTANT:,}")
    if is_used or (like.ndim <= 1 and like.is_floating_point()):
        return torch.rand(like.shape) + 0.5
    unset = torch.nan if like.is_floating_point() else 0
    return torch.tensor(unset, dtype=like.dtype).expand(like.shape)


def _agree(got: Tensor, want: Tensor) -> bool:
    if got.shape != want.shape:
        return False
    largest = want.abs().where(want.abs() < 1e30, 0).amax(-1, keepdim=True)
    return bool(((got - want.clamp(-3e38, 3e38)).abs() <= TOLERANCE * largest).all())


def _require_equal(got: Tensor, want: Tensor, what: str) -> None:
    if not _agree(got, want):
        raise Untraceable(
            f"mixes tokens outside attention, or numbers them in its own way: {what} cannot be "
            "computed from one token and its position"
        )


class _RealRun(Run):
    def __init__(self, reference: Reference, recording: Recording, tokens: Tensor) -> None:
        super().__init__(reference, len(tokens))
        self.seen: list[_Seen] = []
        self._table_names = recording.table_names
        self._tokens = tokens

    def is_lookup(self, name: str, indexes: Tensor) -> bool:
        return name in self._table_names and torch.equal(indexes.flatten(), self._tokens)

    def call(self, call: OpaqueCall, *inputs: Tensor) -> Tensor:
        output = torch.randn(self.num_tokens, call.width)
        self.seen.append(_Seen(call, [each.clone() for each in inputs], output))
        return output.clone()  # The model may change either in place.

    def on_attention(
        self, call: Attend, mask_function: Callable[..., Tensor], module: nn.Module, *arguments: Any
    ) -> None:
        *given, keywords = arguments
        own = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
        if own is None:
            raise Untraceable(f"has no eager function for {call.name}, to compare ours with")
        query, key, value = (torch.randn(each.shape) for each in given)
        # Scores of this size show a soft cap, and still leave several positions some weight.
        query *= 3 / (call.scale * query.shape[3] ** 0.5)
        mask = torch.full([self.num_tokens] * 2, torch.finfo(torch.float32).min).triu(1)
        want, *_ = own(module, query, key, value, mask[None, None], **keywords)
        got = _our_attention(call, [query, key, value], keywords.get("s_aux"))
        if not _agree(got[..., : value.shape[3]].flatten(1), want.reshape(self.num_tokens, -1)):
            raise Untraceable(f"computes attention in {call.name} in a way of its own")


def _our_attention(call: Attend, qkv: list[Tensor], sinks: Tensor | None) -> Tensor:
    """Takes [1, heads, tokens, size] each, and gives [tokens, heads, head_dim]."""
    heads = [functional.pad(x[0], (0, call.head_dim - x.shape[3])) for x in qkv]
    packed = torch.cat(heads).transpose(0, 1).flatten(1)
    paging = ops.Paging(1, call.num_kv_heads, call.head_dim, len(packed), "f32", "cpu")
    cache = torch.zeros(1, paging.page_elements)
    rows = torch.zeros(1, 3, dtype=torch.int32)
    store = ops.RotateAndStore(paging, call.num_heads, False)
    queries, cache = store.eager(packed, cache, rows, 0, None)
    attend = ops.Attend(paging, call.num_heads, False, 0, call.scale, call.softcap)
    output, _ = attend.eager(queries, cache, rows, 0, sinks)
    return output.unflatten(1, (call.num_heads, -1))


def _follow(
    plan: Plan, seen: list[_Seen], stored: Mapping[str, Tensor], positions: Tensor
) -> Tensor:
    """Runs the plan, with the real run's results for its operations. Gives the logits."""
    slots: dict[int, Tensor] = {}
    for step in plan.steps:
        inputs = [slots[slot] for slot in step.inputs]
        results: Tensor | tuple[Tensor, ...]
        if isinstance(step.work, Table):
            results = tabulate(step.work.node, stored.__getitem__, positions).float()
        else:
            weights = [evaluate(node, stored.__getitem__).float() for node in step.weights]
            if isinstance(step.work, Program):
                results = step.work.op.eager(*inputs, *([torch.cat(weights)] if weights else []))
            else:
                own = [seen[number] for number in step.work.numbers]
                results = _check_operation(step.work, own, inputs, weights)
        listed = results if isinstance(results, tuple) else [results]
        slots.update(zip(step.outputs, listed, strict=True))
    return slots[plan.steps[-1].outputs[0]]


def _check_operation(
    operation: Operation, seen: list[_Seen], inputs: list[Tensor], weights: list[Tensor]
) -> Tensor:
    call = operation.call
    residual = inputs.pop() if operation.residual else None
    if isinstance(call, Product) and weights:
        inputs = [rms_norm(inputs[0], weights[0], operation.epsilon)]
    elif isinstance(call, Attend):
        sizes = [call.width, *[call.num_kv_heads * call.head_dim] * 2]
        inputs = inputs if operation.source else list(inputs[0].split(sizes, 1))
        if weights:
            _require_equal(weights[0][None], seen[0].inputs[3], f"the sinks of {call.name}")
    for each in seen:
        wanted = each.inputs
        if isinstance(call, Spread):
            inputs, wanted = (_by_expert(call, *tensors) for tensors in (inputs, wanted))
        for got, want in zip(inputs, wanted, strict=False):
            _require_equal(got, want, f"the input of {label(each.call)}")
    y = torch.cat([each.output for each in seen], 1)
    matrix = Matrix(1, 1, Float32(), operation.is_gated)
    return ops.Project(matrix, activation=operation.activation).epilogue(y, None, None, residual)


def _by_expert(call: Spread, x: Tensor, choices: Tensor, weights: Tensor) -> list[Tensor]:
    """Gives a weight for every expert, since the order of a token's choices does not matter."""
    dense = torch.zeros(len(x), call.num_experts)
    return [x, dense.scatter_add(1, choices.long(), weights)]
