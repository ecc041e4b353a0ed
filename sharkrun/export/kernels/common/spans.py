"""The online softmax that all attention kernels share, and the kernel that merges its states.

A sequence's positions are cut into spans of 128, at fixed absolute positions. For one query, a
span gives a softmax state, as a block of keys does in FlashAttention:

    max = the largest of score[p] = q . k[p]
    sum = the sum of weight[p] = exp((score[p] - max) * scale)
    acc = the sum of weight[p] * v[p]

Two states merge by rescaling each to the larger max and adding. The output is acc / sum.

Unlike in FlashAttention, a span's weights use the span's own max, not the running one. A span's
state then depends on no other span, so there are two ways to compute the same bits:

    prefill   `Attend`: one workgroup computes the spans in order, and merges as it goes.
    decode    `Spans`: workgroups compute the spans in parallel, as in Flash-Decoding, so that one
              sequence fills the device. `Merge` then merges them in order.

In memory a state is head_dim + 2 floats, [acc ..., max, sum]. `Spans` passes its states to `Merge`
as [token][span][head][state].
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from sharkrun.bundle.signature import SPAN
from sharkrun.export.kernels.common.paged import cache_position, first_visible, num_slots
from sharkrun.export.kernels.dsl.builder import Variable
from sharkrun.export.kernels.dsl.memory import Buffer, View
from sharkrun.export.kernels.dsl.values import INDEX, Operand, Size, Value
from sharkrun.export.kernels.dsl.workgroup import LOWEST, Workgroup
from sharkrun.export.ops import Attend, Shapes, Stage

_GPU_UNROLL = 8  # How many spans' loads are in flight together.
_CPU_STATES = 128  # The fewest that are worth a thread of their own.


@dataclass(frozen=True)
class Spans(Stage):
    """The first kernel of decode attention: a softmax state for each token, span and head."""

    op: Attend
    passes_on = 1  # The index of the cache, which is returned in place.

    def results(self, *arguments: Any) -> Shapes:
        q, _, rows, _ = arguments
        # At least 2, or torch would fix the dimension.
        num_spans = rows.shape[1] * self.op.paging.page_size // SPAN + 2
        return [((q.shape[0], num_spans, self.op.num_heads * state_size(self.op)), "f32")]


@dataclass(frozen=True)
class Merge(Stage):
    """The second kernel of decode attention: merges each head's states into its output."""

    op: Attend

    def results(self, *arguments: Any) -> Shapes:
        return self.op.results(*arguments)


@dataclass(frozen=True)
class Rescale:
    """The factors that bring a running state and a new span's state to their common max."""

    workgroup: Workgroup
    running: Value
    new: Value

    @classmethod
    def between(
        cls, workgroup: Workgroup, op: Attend, running_max: Value, new_max: Value
    ) -> Rescale:
        """Computes the factors. A span that is all masked gives exactly 1 and 0."""
        common_max = new_max.max(running_max)
        running = workgroup.exp((running_max - common_max) * op.softmax_scale)
        new = workgroup.exp((new_max - common_max) * op.softmax_scale)
        return cls(workgroup, running, new)

    def merge(self, running: Value, new: Value) -> Value:
        """Returns the merged `sum`, or a merged part of `acc`."""
        return self.workgroup.fma(running, self.running, new * self.new)


class SoftmaxState:
    """A running softmax state in registers. It starts empty, given an `acc` of zeros."""

    def __init__(self, workgroup: Workgroup, acc: list[Variable]) -> None:
        self.max = workgroup.kernel.variable(LOWEST)
        self.sum = workgroup.kernel.variable(0.0)
        self.acc = acc


class StoredSoftmaxState:
    """A softmax state in memory. Reading `max` or `sum` emits a load, and assigning it a store."""

    def __init__(self, op: Attend, memory: View) -> None:
        self.acc = memory  # [dim]
        self._memory = memory
        self._head_dim = op.paging.head_dim

    @property
    def max(self) -> Value:
        return self._memory[self._head_dim]

    @max.setter
    def max(self, value: Operand) -> None:
        self._memory[self._head_dim] = value

    @property
    def sum(self) -> Value:
        return self._memory[self._head_dim + 1]

    @sum.setter
    def sum(self, value: Operand) -> None:
        self._memory[self._head_dim + 1] = value


def state_size(op: Attend) -> int:
    """Returns the number of floats in a stored state."""
    return op.paging.head_dim + 2


def capped(workgroup: Workgroup, op: Attend, score: Value) -> Value:
    """Applies any soft cap to a score that is not yet scaled, and leaves it so."""
    if not op.softcap:
        return score
    limit = op.softcap / op.softmax_scale
    # limit * tanh(score / limit)
    return limit - 2 * limit / (1.0 + workgroup.exp(score * (2 / limit)))


def denominator(
    workgroup: Workgroup, op: Attend, sinks: Buffer | None, head: Value, max: Value, sum: Value
) -> Value:
    """Returns what a query's `acc` is divided by: its `sum`, and the weight of its head's sink."""
    if sinks is None:
        return sum
    return sum + workgroup.exp(workgroup.fma(max, -op.softmax_scale, sinks[head]))


def num_spans(op: Attend, rows: Buffer) -> Value:
    """Returns how many spans the longest sequence of this call could have."""
    return (num_slots(op, rows) + (SPAN - 1)) // SPAN


def span_states(op: Attend, buffer: Buffer, token: Value, span: Value) -> View:
    """Returns one token's and one span's part of the result of `Spans`, as [head, state]."""
    start = (token * buffer.size(1) + span) * buffer.fixed(2)
    return buffer.shaped(start, head=op.num_heads, state=state_size(op))


def merge(
    workgroup: Workgroup,
    stage: Merge,
    states: Buffer,
    rows: Buffer,
    sinks: Buffer | None,
    out: Buffer,
) -> None:
    """The `Merge` kernel. Its lanes run along the head dimension."""
    kernel = workgroup.kernel
    op = stage.op
    head_dim = op.paging.head_dim
    unroll = _GPU_UNROLL if workgroup.is_gpu else 1
    num_parts: Size = op.num_heads
    if not workgroup.is_gpu:  # Waking a thread costs as much as merging several heads' spans.
        num_parts = (states.size(1) * op.num_heads // _CPU_STATES).clamp(1, op.num_heads)

    part, token = workgroup.grid(num_parts, states.size(0))
    output = out.shaped(token=None, head=op.num_heads, dim=head_dim)
    position = cache_position(op, rows, token.min(rows.size(0) - 1), token)
    last_span = (position // SPAN).min(states.size(1) - 1)
    first_head = part * op.num_heads // num_parts
    stop_head = first_head + 1 if workgroup.is_gpu else (part + 1) * op.num_heads // num_parts
    with kernel.loop(first_head, stop_head) as head:
        starts = range(0, head_dim, workgroup.width)
        strips = [workgroup.strip(kernel.constant(start, INDEX), head_dim) for start in starts]
        running = SoftmaxState(workgroup, [workgroup.variable(0.0) for _ in strips])
        first_span = first_visible(position, op.window) // SPAN
        with kernel.loop(first_span, last_span + 1, unroll) as start:
            for step in range(unroll):
                # Unrolled steps past the end read the last span again, with a factor of 0.
                span = start + step
                stored = span_states(op, states, token, span.min(last_span))
                new = StoredSoftmaxState(op, stored.at(head))
                new_max = (span <= last_span).where(new.max, LOWEST)
                rescale = Rescale.between(workgroup, op, running.max, new_max)
                running.max.set(new_max.max(running.max))
                running.sum.set(rescale.merge(running.sum, new.sum))
                for strip, acc in zip(strips, running.acc, strict=True):
                    acc.set(rescale.merge(acc, workgroup.read(new.acc, strip)))
        total = denominator(workgroup, op, sinks, head, running.max, running.sum)
        for strip, acc in zip(strips, running.acc, strict=True):
            workgroup.write(output.at(token, head), strip, acc / total)
