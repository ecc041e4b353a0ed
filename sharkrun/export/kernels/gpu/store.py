"""RoPE and the KV cache write on a GPU.

The grid is (part of a token's row, token), with a thread for each pair of dimensions of each head.
A thread loads its pair, and then does what its head calls for. A query is rotated and goes to
`out`. A key is rotated, rounded and cached. A value is rounded and cached.

    qkv               [token][query heads, key heads, value heads][dim]
    out               [token][head][dim]
    a page's keys     [slot][dim]
    a page's values   [dim][slot]
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from sharkrun.export.kernels.common.paged import cache_scale, locate
from sharkrun.export.kernels.common.rope import Segment, rotate, segments
from sharkrun.export.kernels.dsl.memory import Buffer, View
from sharkrun.export.kernels.dsl.values import INDEX, Value, ceil_div
from sharkrun.export.kernels.gpu.workgroup import GpuWorkgroup
from sharkrun.export.ops import RotateAndStore, Shapes, Stage

THREADS = 128


@dataclass(frozen=True)
class Store(Stage):
    """The cache write of a `RotateAndStore`, for an attention kernel that rotates its queries."""

    op: RotateAndStore
    passes_on = 1  # The index of the cache.
    num_results = 0

    def results(self, *arguments: Any) -> Shapes:
        return []


def rotate_and_store(
    workgroup: GpuWorkgroup,
    op: RotateAndStore,
    qkv: Buffer,
    cache: Buffer,
    rows: Buffer,
    layer: Value,
    angles: Buffer | None,
    out: Buffer | None = None,
) -> None:
    """With no `out`, it leaves the queries alone."""
    kernel = workgroup.kernel
    paging = op.paging
    head_dim = paging.head_dim
    first_key_head = op.num_heads
    first_value_head = first_key_head + paging.num_kv_heads
    num_pairs = qkv.fixed(1) // 2

    first_pair = 0 if out else op.num_heads * head_dim // 2

    num_parts = ceil_div(num_pairs - first_pair, workgroup.width)
    part, token = workgroup.early_grid(num_parts, qkv.size(0))
    workgroup.start_next_kernel()
    source = qkv.shaped(token=None, head=qkv.fixed(1) // head_dim, dim=head_dim)
    sequence = locate(workgroup, op, token, cache, rows, layer)
    workgroup.wait_for_inputs()
    thread = part * workgroup.width + workgroup.lane + first_pair
    head = (thread // (head_dim // 2)).to(INDEX)
    pair_in_head = (thread % (head_dim // 2)).to(INDEX)

    def load_pair(segment: Segment, pair: Value) -> list[Value]:
        """Loads a pair of this thread's head, and rotates it unless the head is a value."""
        dims = (pair + segment.start, pair + (segment.start + segment.half))
        low, high = (source[token, head, d] for d in dims)
        if not segment.angles:
            return [low, high]
        cos, sin = segment.cos_and_sin(sequence.position)
        new_low, new_high = rotate(workgroup, low, high, cos[pair], sin[pair])
        is_value = head >= first_value_head
        return [is_value.where(low, new_low), is_value.where(high, new_high)]

    def rounded(numbers: list[Value], scales: Callable[[], View]) -> list[Value]:
        """Rounds a pair of a key or a value. Each of its threads finds the head's scale itself."""
        if paging.is_quantised:
            largest = kernel.variable(0.0)
            for segment in segments(head_dim, angles):
                with kernel.loop(0, segment.half) as pair:
                    for number in load_pair(segment, pair):
                        largest.set(number.math("absf").max(largest))
            scale = cache_scale(largest)
            with kernel.when(pair_in_head == 0):
                scales()[0] = scale
            numbers = [number / scale for number in numbers]
        return [workgroup.narrow(number, paging.element) for number in numbers]

    for segment in segments(head_dim, angles):
        pair = pair_in_head - segment.start // 2
        with kernel.when((thread < num_pairs) & (pair >= 0) & (pair < segment.half)):
            dims = (pair + segment.start, pair + (segment.start + segment.half))
            numbers = load_pair(segment, pair)
            if out:
                output = out.shaped(token=None, head=op.num_heads, dim=head_dim)
                with kernel.when(head < first_key_head):
                    for d, query in zip(dims, numbers, strict=True):
                        output[token, head, d] = query
            with kernel.when((head >= first_key_head) & (head < first_value_head)):
                place = head - first_key_head, sequence.position
                keys = sequence.keys(*place)
                stored = rounded(numbers, partial(sequence.key_scales, *place))
                for d, key in zip(dims, stored, strict=True):
                    keys[0, d] = key
            if paging.is_latent:
                continue
            with kernel.when(head >= first_value_head):
                place = head - first_value_head, sequence.position
                values = sequence.values(*place)
                stored = rounded(numbers, partial(sequence.value_scales, *place))
                for d, value in zip(dims, stored, strict=True):
                    values[d, 0] = value
