"""Decode's paged attention on NVIDIA's tensor cores, with RoPE and the cache write, in one kernel.

This is Flash-Decoding. A workgroup takes one span for one token, and up to 16 heads of one KV head.

    1. It starts copying the span's keys and values, before the QKV projection has ended.
    2. It rotates its queries. If the span has tokens of this step, it rounds their keys and values
       into its copy. Only a token's own workgroup writes them to the cache, so none waits for
       another.
    3. Its warps compute the span's state (see `spans`, and `warps.ByPosition`).
    4. It writes that state. The last of the token's workgroups to do so merges them (see
       `states`).

Where the op has no rotation to do, `qkv` holds queries alone, and the cache is up to date.
"""

from dataclasses import dataclass
from typing import Any

from sharkrun.bundle.signature import MAX_TOKENS, SPAN
from sharkrun.export.kernels.common.paged import first_visible, locate
from sharkrun.export.kernels.common.rope import rotate, segments
from sharkrun.export.kernels.common.spans import num_spans
from sharkrun.export.kernels.cuda import ptx, states
from sharkrun.export.kernels.cuda.spans import Span, Visible
from sharkrun.export.kernels.cuda.warps import ByPosition
from sharkrun.export.kernels.dsl.memory import Buffer, View
from sharkrun.export.kernels.dsl.values import I32, INDEX, Value, ceil_div
from sharkrun.export.kernels.gpu.matrix import ROWS
from sharkrun.export.kernels.gpu.workgroup import GpuWorkgroup
from sharkrun.export.ops import Attend, Shapes, Stage


@dataclass(frozen=True)
class DecodeAttention(Stage):
    op: Attend
    stores: bool  # Whether it does the work of `RotateAndStore` first.
    passes_on = 1  # The index of the cache.

    def results(self, *arguments: Any) -> Shapes:
        return self.op.results(*arguments)


def attend(
    workgroup: GpuWorkgroup,
    stage: DecodeAttention,
    qkv: Buffer,
    cache: Buffer,
    rows: Buffer,
    layer: Value,
    angles: Buffer | None,
    sinks: Buffer | None,
    out: Buffer,
) -> None:
    """The grid is (span, KV head and tile of its heads, token)."""
    kernel = workgroup.kernel
    op = stage.op
    head_dim = op.paging.head_dim
    tiles_per_kv_head = ceil_div(op.group_size, ROWS)
    tiles_per_token = op.paging.num_kv_heads * tiles_per_kv_head
    max_spans = num_spans(op, rows)
    scratch = kernel.scratch((qkv.size(0), max_spans, states.span_words(op)), "f32")
    workgroup.limit_registers(4 if head_dim <= 128 else 1)
    index, tile, token = workgroup.early_grid(max_spans, tiles_per_token, qkv.size(0))
    if not stage.stores:
        workgroup.wait_for_inputs()
    sequence = locate(workgroup, op, token, cache, rows, layer)
    earliest = first_visible(sequence.position, op.window)
    first_span = earliest // SPAN
    last_span = sequence.position // SPAN

    with kernel.when((index >= first_span) & (index <= last_span)):
        kv_head = tile // tiles_per_kv_head
        heads_before = tile % tiles_per_kv_head * ROWS
        first_head = kv_head * op.group_size + heads_before
        num_heads = (op.group_size - heads_before.to(I32)).min(ROWS)
        start = index * SPAN
        span = Span(workgroup, op, sequence, kv_head, earliest, ptx.cache_policy(kernel))
        pages = span.pages(span.load_pages(start), kernel.constant(0, I32))
        new_tokens = _NewTokens(span, rows, layer, qkv.size(0), start) if stage.stores else None
        span.copy_keys(start, pages)
        span.copy_values(start, pages)
        ptx.commit_copies(kernel)
        if new_tokens:
            workgroup.wait_for_inputs()

        heads = qkv.shaped(token=None, head=qkv.fixed(1) // head_dim, dim=head_dim)
        warps = ByPosition(span)
        queries = [
            span.load_query(
                heads.at(token, first_head + each.min(num_heads - 1)), angles, sequence.position
            )
            for each in warps.queries
        ]
        ptx.wait_for_copies(kernel, 0)
        workgroup.barrier()
        if new_tokens:
            new_tokens.store(heads, angles, token, writes_cache=heads_before == 0)

        stored = states.States(workgroup, op, scratch, max_spans)
        warps.hold(queries)
        warps.score()
        workgroup.barrier()
        softmaxes = []
        for scores, query in zip(warps.scores(), queries, strict=True):
            span.cap(scores, query)
            span.mask(scores, start, Visible(span.earliest, sequence.position.to(I32)))
            softmaxes.append(span.softmax(scores, query))
        weighed = span.weigh_values(softmaxes, warps.dims)
        for head, softmax, acc in zip(warps.queries, softmaxes, weighed, strict=True):
            with kernel.when(head < num_heads):
                place = stored.start_of(token, index, first_head + head)
                stored.write(place, warps.dims, acc, softmax.max, softmax.sum)

        is_last = kernel.local(1, I32)
        workgroup.barrier()
        with kernel.when(workgroup.lane == 0):
            counter = token.min(MAX_TOKENS - 1) * tiles_per_token + tile
            arrival = ptx.count_arrival(
                MAX_TOKENS * tiles_per_token, counter, last_span - first_span + 1
            )
            is_last[0] = arrival.where(kernel.constant(1, I32), 0)
        workgroup.barrier()
        with kernel.when(is_last[0] > 0):
            per_head = head_dim // states.DIMS_PER_THREAD
            for item in workgroup.distribute(min(op.group_size, ROWS) * per_head):
                with kernel.when(item < num_heads * per_head):
                    item += first_head * per_head
                    stored.merge(token, item, earliest, sequence.position, sinks, out)


class _NewTokens:
    """The tokens of this step that are in a workgroup's span, up to its own token.

    A sequence may have several, each in a row of its own. A row is of this sequence if it has the
    same page for its position. Finding them reads only the page tables.
    """

    def __init__(
        self, span: Span, rows: Buffer, layer: Value, num_tokens: Value, start: Value
    ) -> None:
        workgroup = span.workgroup
        kernel = span.kernel
        sequence = span.sequence
        self._span = span
        self._start = start
        self._token_by_slot = kernel.local(SPAN, I32)
        self._token_by_slot[workgroup.lane] = -1
        workgroup.barrier()
        first_slot = kernel.variable(SPAN, I32)
        with kernel.loop(workgroup.thread, num_tokens, workgroup.width) as token:
            other = locate(workgroup, span.op, token, sequence.cache, rows, layer)
            slot = (other.position - start).to(I32)
            is_here = (slot >= 0) & (slot < SPAN) & (other.position <= sequence.position)
            with kernel.when(
                is_here & (other.page_of(other.position) == sequence.page_of(other.position))
            ):
                workgroup.atomic("max", self._token_by_slot, slot, token)
                first_slot.set(slot.min(first_slot))
        self._first_slot = workgroup.reduce(first_slot, Value.min).to(INDEX)

    def store(
        self, heads: View, angles: Buffer | None, own_token: Value, writes_cache: Value
    ) -> None:
        """Rounds their keys and values into the span. A thread takes a pair of dimensions."""
        span = self._span
        workgroup = span.workgroup
        kernel = span.kernel
        sequence = span.sequence
        op = span.op
        key_head = span.kv_head + op.num_heads
        value_head = key_head + op.paging.num_kv_heads
        stop_slot = (sequence.position + 1 - self._start).min(SPAN)
        with kernel.loop(self._first_slot, stop_slot) as slot:
            token = self._token_by_slot[slot].to(INDEX)
            position = self._start + slot
            for segment in segments(span.head_dim, angles):
                pair = workgroup.lane - segment.start // 2
                with kernel.when((token >= 0) & (pair >= 0) & (pair < segment.half)):
                    dims = pair + segment.start, pair + (segment.start + segment.half)
                    low, high = (heads[token, key_head, d] for d in dims)
                    values = [heads[token, value_head, d] for d in dims]
                    cached_keys = sequence.keys(span.kv_head, position)
                    cached_values = sequence.values(span.kv_head, position)
                    if segment.angles:
                        cos, sin = segment.cos_and_sin(position)
                        low, high = rotate(workgroup, low, high, cos[pair], sin[pair])
                    for d, *numbers in zip(dims, (low, high), values, strict=True):
                        key, value = (workgroup.narrow(x, op.paging.element) for x in numbers)
                        ptx.store_shared(span.key_address(slot.to(I32), d), key)
                        ptx.store_shared(span.value_address(slot.to(I32), d), value)
                        with kernel.when(writes_cache & (token == own_token)):
                            cached_keys[0, d] = key
                            cached_values[d, 0] = value
        workgroup.barrier()
