"""One span of attention on NVIDIA's tensor cores, which prefill and decode share.

It is a step of FlashAttention-2. `cp.async` brings a span's keys and values to shared memory. A
warp has 16 queries as the A operand, and computes their softmax state (see `common/spans.py`):

    scores = Q @ K.T    probs = exp((scores - max) * scale)    acc = probs @ V

The scores stay in registers, where they already have the layout of the next A. Lane i holds queries
i // 4 and i // 4 + 8, and two of every 8 positions or dimensions of each. So four lanes share a
query, and reduce its max and sum with shuffles.

Shared memory, in quads of 8 numbers. The swizzles keep `ldmatrix` free of bank conflicts. Padding
would too, but a copy that splits a line of 128 bytes reads its sectors twice.

    keys     [position][quad of dimensions ^ position % 8]
    values   [block of 16 positions][dimension][quad of positions ^ dimension // 4 % 2]
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from sharkrun.bundle.signature import SPAN
from sharkrun.export.compiler.targets import Target
from sharkrun.export.kernels.common.paged import PagedSequence
from sharkrun.export.kernels.common.rope import rotate, segments
from sharkrun.export.kernels.common.spans import capped
from sharkrun.export.kernels.cuda import ptx
from sharkrun.export.kernels.cuda.ptx import QUAD_BYTES, WARP
from sharkrun.export.kernels.dsl.builder import Variable
from sharkrun.export.kernels.dsl.memory import Buffer, View
from sharkrun.export.kernels.dsl.values import I32, INDEX, Size, Value, ceil_div
from sharkrun.export.kernels.dsl.workgroup import LOWEST, Combine
from sharkrun.export.kernels.gpu import outliers
from sharkrun.export.kernels.gpu.matrix import MatrixUnit, Words
from sharkrun.export.kernels.gpu.workgroup import GpuWorkgroup, fold
from sharkrun.export.ops import Attend

THREADS = 128
NUM_WARPS = THREADS // WARP
_LINE_BYTES = 8 * QUAD_BYTES
_BLOCK = 16  # Positions that a warp copies together. They are on one page.
SPANS_IN_A_TABLE = WARP * NUM_WARPS * _BLOCK // SPAN


def suits(op: Attend, target: Target) -> bool:
    paging = op.paging
    max_head_dim = 256 if target.is_hopper else 128  # For a span to fit in shared memory.
    return (
        target.has_cuda_tensor_cores
        and paging.kind in ("f16", "bf16")
        and not paging.is_latent
        and paging.head_dim % 16 == 0
        and paging.head_dim <= max_head_dim
        and paging.page_size % _BLOCK == 0
    )


def can_rotate(rotary_dim: int) -> bool:
    """Says whether a lane that has one dimension of a rotated pair has the other too."""
    return rotary_dim % 16 == 0


class Query(NamedTuple):
    """A lane's share of one query."""

    words: Words  # Its operands: one for each 8 dimensions.
    scale: Value | None  # What they were divided by: see `gpu/outliers.py`.


class Visible(NamedTuple):
    """The first and the last position that a query sees, as i32."""

    first: Value
    last: Value


class Softmax(NamedTuple):
    """A query's state for one span, before the values."""

    max: Value
    sum: Value
    probs: Words  # This lane's operands: one for each 8 positions.


class Span:
    """The shared memory for one span of a KV head, and the arithmetic on it.

    `earliest` is the first position that any of the workgroup's queries sees. `policy` is the L2
    cache's, for the copies.
    """

    def __init__(
        self,
        workgroup: GpuWorkgroup,
        op: Attend,
        sequence: PagedSequence,
        kv_head: Value,
        earliest: Value,
        policy: Value,
    ) -> None:
        self._copy = partial(ptx.copy_async, policy=policy)
        self.workgroup = workgroup
        self.kernel = workgroup.kernel
        self.unit = MatrixUnit(workgroup, op.paging.kind)
        self.op = op
        self.head_dim = head_dim = op.paging.head_dim
        self.sequence = sequence
        self.kv_head = kv_head
        self.earliest = earliest.to(I32)
        self.lane = workgroup.lane % WARP
        self._key_bytes = ceil_div(head_dim, 64) * _LINE_BYTES
        self._block_value_bytes = _BLOCK * head_dim * 2
        keys_size = SPAN * self._key_bytes
        self._keys = ptx.shared_memory(self.kernel, keys_size + SPAN * head_dim * 2)
        self._values = self._keys + keys_size
        per_warp = SPAN // NUM_WARPS
        self._blocks = [self.unit.wave * per_warp + at for at in range(0, per_warp, _BLOCK)]

    def key_address(self, slot: Value, d: Value) -> Value:
        return self._keys + slot * self._key_bytes + ((d * 2) ^ (slot % 8 * QUAD_BYTES))

    def value_address(self, slot: Value, d: Value) -> Value:
        in_dim = (slot % _BLOCK * 2) ^ (d // 4 % 2 * QUAD_BYTES)
        return self._values + slot // _BLOCK * self._block_value_bytes + d * (_BLOCK * 2) + in_dim

    # Copies, which the caller commits and waits for.

    def load_pages(self, start: Value) -> Value:
        """Loads the pages that this warp copies from, one in each lane, for several spans.

        A load waits behind all the copies in flight, so it is best done seldom.
        """
        count = len(self._blocks)
        offset = self.lane // count * SPAN + self.lane % count * _BLOCK + self._blocks[0]
        return self.sequence.page_of(start + offset.to(INDEX))

    def pages(self, table: Value, index: Value) -> list[Value]:
        """Picks the pages of one of the spans that `load_pages` has loaded."""
        count = len(self._blocks)
        return [ptx.from_lane(table, index * count + block) for block in range(count)]

    def copy_keys(self, start: Value, pages: Sequence[Value]) -> None:
        """Keys outside the sequence may be anything, since their scores are replaced."""
        num_quads = self.head_dim // 8
        # The swizzle repeats after so many positions, which saves registers for addresses.
        period = _BLOCK if 8 * num_quads % WARP else 8
        for index, (block, page) in enumerate(zip(self._blocks, pages, strict=True)):
            position = start + block.to(INDEX)
            keys = self.sequence.keys(self.kv_head, position, page)
            source = ptx.address_of(keys.buffer, keys.offset + self.lane.to(INDEX) * 8)
            is_seen = self._num_seen(position.to(I32), _BLOCK) > 0
            size = is_seen.where(self.kernel.constant(QUAD_BYTES, I32), 0)
            for first in range(0, _BLOCK * num_quads, WARP):
                repeats, rest = divmod(first, period * num_quads)
                quad = self.lane + rest
                place = self.key_address(self._blocks[0] + quad // num_quads, quad % num_quads * 8)
                offset = (index * _BLOCK + repeats * period) * self._key_bytes
                self._copy(place, source + first * QUAD_BYTES, offset=offset, num_read=size)

    def copy_values(self, start: Value, pages: Sequence[Value]) -> None:
        """Values outside the sequence become zeros: even a weight of 0 would pass on a NaN."""
        place = self.value_address(self._blocks[0] + self.lane % 2 * 8, self.lane // 2)
        for index, (block, page) in enumerate(zip(self._blocks, pages, strict=True)):
            position = start + (block + self.lane % 2 * 8).to(INDEX)
            values = self.sequence.values(self.kv_head, position, page)
            source = ptx.address_of(values.buffer, values.address(self.lane // 2))
            size = self._num_seen(position.to(I32), 8) * 2
            for d in range(0, self.head_dim, WARP // 2):
                offset = index * self._block_value_bytes + d * _BLOCK * 2
                own = source + d * self.op.paging.page_size * 2
                self._copy(place, own, offset=offset, num_read=size)

    def _num_seen(self, position: Value, count: int) -> Value:
        """Counts how many of these positions to read: none if all are before the window."""
        written = (self.sequence.position.to(I32) + 1 - position).clamp(0, count)
        return (position + count > self.earliest).where(written, 0)

    # Arithmetic. A list has an item for each of the lane's queries: one or two.

    def load_query(self, head: View, angles: Buffer | None, position: Value) -> Query:
        """Rotates and rounds this lane's two of every 8 dimensions."""
        workgroup = self.workgroup
        own = (self.unit.part * 2).to(INDEX)

        def read(row: View, start: int, count: int) -> list[Value]:
            firsts = [row.address(own + d) for d in range(start, start + count, 8)]
            return [each for at in firsts for each in workgroup.load_run(row.buffer, at, 2, 2)]

        values: list[Value] = []
        for segment in segments(self.head_dim, angles):
            start, half, table = segment
            if table is None:
                values += read(head, start, 2 * half)
                continue
            cos, sin = (read(each, 0, half) for each in segment.cos_and_sin(position))
            operands = zip(read(head, 0, half), read(head, half, half), cos, sin, strict=True)
            low, high = zip(*(rotate(workgroup, *each) for each in operands), strict=True)
            values += [*low, *high]
        if not self.unit.needs_scaling:
            return Query(self.unit.pack(values), None)
        scale = outliers.scale_for(self._reduce(outliers.largest_magnitude(values), Value.max))
        return Query(self.unit.pack(outliers.scale_down(values, scale)), scale)

    def scores(
        self, queries: Callable[[int], Sequence[Words]], first_slot: Size, count: int
    ) -> list[list[Variable]]:
        """Gives each query's scores, at this lane's two of every 8 of these positions.

        `queries(d)` gives each query's two words for the 16 dimensions from d on.
        """
        lane = self.lane
        sums = self.unit.zeros(1, count // 8)
        for d in range(0, self.head_dim, 16):
            own = self.key_address(lane // 16 * 8 + lane % 8, lane // 8 % 2 * 8 + d)
            own += first_slot * self._key_bytes
            b: list[Words] = []
            for slot in range(0, count, 16):
                words = ptx.load_matrices(own + slot * self._key_bytes)
                b += [words[:2], words[2:]]
            a = queries(d)
            self.unit.multiply(self._as_a(a), b, sums)
        return self._by_query(sums.values(), len(a))

    def mask(self, scores: list[Variable], start: Value, visible: Visible) -> None:
        """Replaces the scores that a query does not see. Adding minus infinity would keep a NaN."""
        own_start = start.to(I32) + self.unit.part * 2
        first, last = (position - own_start for position in visible)
        for index, score in enumerate(scores):
            slot = index // 2 * 8 + index % 2
            is_visible = (last >= slot) & (first <= slot) if self.op.window else last >= slot
            score.set(is_visible.where(score, LOWEST))

    def cap(self, scores: list[Variable], query: Query) -> None:
        """Applies any soft cap, before the mask."""
        for score in scores if self.op.softcap else ():
            whole = score if query.scale is None else score * query.scale
            score.set(capped(self.workgroup, self.op, whole))

    def softmax(self, scores: Sequence[Value], query: Query) -> Softmax:
        larger = self.workgroup.larger
        largest = self._reduce(fold(scores, larger), larger)
        # If the query sees none of the span, its probs must be 0, not exp(LOWEST - LOWEST).
        subtracted = larger(largest, LOWEST / 2)
        factor = self.kernel.constant(self.op.softmax_scale * math.log2(math.e), largest.type)
        if query.scale is not None and not self.op.softcap:
            factor *= query.scale
            largest = (largest * query.scale).max(LOWEST)
        probs = [ptx.exp2((score - subtracted) * factor) for score in scores]
        pairs = zip(probs[::2], probs[1::2], strict=True)
        words = [ptx.round_pair(low, high, self.unit.kind) for low, high in pairs]
        return Softmax(largest, self._reduce(fold(probs, Value.__add__), Value.__add__), words)

    def weigh_values(
        self, states: Sequence[Softmax], first_dims: Sequence[Size]
    ) -> list[list[Variable]]:
        """Gives each query's `acc`, at this lane's two of the 8 dimensions from each of these."""
        sums = self.unit.zeros(1, len(first_dims))
        own = self.value_address(self.lane // 8 * 8, self.lane % 8)
        for quad in range(0, SPAN // 8, 4):
            start = own + quad // 2 * self._block_value_bytes
            b = [ptx.load_matrices(start + d * (_BLOCK * 2)) for d in first_dims]
            self.unit.multiply(
                self._as_a([each.probs[quad : quad + 4] for each in states]), b, sums
            )
        return self._by_query(sums.values(), len(states))

    def _as_a(self, queries: Sequence[Words]) -> list[list[Words]]:
        """Makes a fragment of A. If there is only one query, the other is zeros."""
        zeros = [self.kernel.constant(0, I32)] * len(queries[0])
        return [[*queries, zeros][:2]]

    def _by_query(self, fragments: Iterable[list[Variable]], count: int) -> list[list[Variable]]:
        fragments = list(fragments)
        return [[each for sums in fragments for each in sums[2 * n :][:2]] for n in range(count)]

    def _reduce(self, value: Value, combine: Combine) -> Value:
        """Combines the values of the four lanes that share a query."""
        for mask in (1, 2):
            value = combine(value, self.workgroup.shuffle_xor(value, mask))
        return value
