"""Spans' softmax states in global memory, for the NVIDIA kernels that split a sequence by span.

    states   f32 [token][span][head][acc ..., max, sum, and two words that keep it aligned]

They are merged in order, with the arithmetic of the kernel that walks the spans itself.
"""

import math
from collections.abc import Sequence

from sharkrun.bundle.signature import SPAN
from sharkrun.export.kernels.common.spans import Rescale, SoftmaxState, denominator
from sharkrun.export.kernels.cuda import ptx
from sharkrun.export.kernels.dsl.memory import Buffer
from sharkrun.export.kernels.dsl.values import F32, INDEX, Size, Value, vector
from sharkrun.export.kernels.dsl.workgroup import LOWEST
from sharkrun.export.kernels.gpu.workgroup import GpuWorkgroup
from sharkrun.export.ops import Attend

DIMS_PER_THREAD = 4  # In a merge.
_SPANS_AT_ONCE = 8  # Whose states are loaded together.


def span_words(op: Attend) -> int:
    """Returns the size of the states of one token and one span."""
    return op.num_heads * (op.paging.head_dim + 4)


def absorb(
    workgroup: GpuWorkgroup, op: Attend, running: SoftmaxState, new_max: Value, new_sum: Value
) -> Rescale:
    """Merges a span's max and sum into a running state, and returns the factors for its `acc`."""
    common_max = workgroup.larger(running.max, new_max)
    scale = op.softmax_scale * math.log2(math.e)
    old, new = (ptx.exp2((each - common_max) * scale) for each in (running.max, new_max))
    factors = Rescale(workgroup, old, new)
    running.max.set(common_max)
    running.sum.set(factors.merge(running.sum, new_sum))
    return factors


def normalised(
    workgroup: GpuWorkgroup, op: Attend, sinks: Buffer | None, head: Value, state: SoftmaxState
) -> list[Value]:
    """Gives the output for the `acc` of a state that has absorbed every span."""
    inverse = 1.0 / denominator(workgroup, op, sinks, head, state.max, state.sum)
    return [acc * inverse for acc in state.acc]


class States:
    def __init__(
        self, workgroup: GpuWorkgroup, op: Attend, buffer: Buffer, num_spans: Value
    ) -> None:
        self._workgroup = workgroup
        self._op = op
        self._buffer = buffer
        self._num_spans = num_spans
        self._pairs = workgroup.kernel.view(buffer, F32 * 2)

    def start_of(self, token: Value, span: Value, head: Value) -> Value:
        in_span = head.to(INDEX) * (self._op.paging.head_dim + 4)
        return (token * self._num_spans + span) * span_words(self._op) + in_span

    def write(
        self, start: Value, dims: Sequence[Size], acc: Sequence[Value], max: Value, sum: Value
    ) -> None:
        """Writes a lane's share of a state: two of the 8 dimensions from each of `dims` on."""
        part = self._workgroup.lane % 4
        pairs = self._pairs.strided(start // 2, pair=1)
        for index, d in enumerate(dims):
            pairs[part + d // 2] = vector(acc[2 * index :][:2])
        with self._workgroup.kernel.when(part == 0):
            pairs[self._op.paging.head_dim // 2] = vector([max, sum])

    def merge(
        self,
        token: Value,
        item: Value,
        first: Value,
        last: Value,
        sinks: Buffer | None,
        out: Buffer,
    ) -> None:
        """Writes some of a token's outputs, which `item` numbers. It sees `first` to `last`."""
        workgroup = self._workgroup
        kernel = workgroup.kernel
        head_dim = self._op.paging.head_dim
        item = item.to(INDEX)
        head = item * DIMS_PER_THREAD // head_dim
        d = item * DIMS_PER_THREAD % head_dim
        last_span = last // SPAN
        running = SoftmaxState(workgroup, [kernel.variable(0.0) for _ in range(DIMS_PER_THREAD)])
        with kernel.loop(first // SPAN, last_span + 1, _SPANS_AT_ONCE) as first_span:
            for span in (first_span + n for n in range(_SPANS_AT_ONCE)):
                # Steps past the end read the last span again, with a factor of 0.
                start = self.start_of(token, span.min(last_span), head)
                new_acc = workgroup.load_run(self._buffer, start + d, 4, 4)
                new_max, new_sum = workgroup.load_run(self._buffer, start + head_dim, 2, 2)
                new_max = (span <= last_span).where(new_max, LOWEST)
                factors = absorb(workgroup, self._op, running, new_max, new_sum)
                for acc, new in zip(running.acc, new_acc, strict=True):
                    acc.set(factors.merge(acc, new))
        quads = kernel.view(out, F32 * 4).shaped(token=None, item=out.fixed(1) // 4)
        quads[token, item] = vector(normalised(workgroup, self._op, sinks, head, running))
