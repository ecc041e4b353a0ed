"""Prefill's paged attention on NVIDIA's tensor cores: FlashAttention-2, a span at a time.

A workgroup takes a tile of up to 64 queries of one sequence and one KV head: see `warps`. A
query is one head of one token. Queries are numbered token by token and then head by head, so the
heads that share keys fill a tile together. `spans` has the arithmetic and the memory layout.

Keys and values each have one buffer. The next span's keys are copied during this span's softmax,
and its values during its own scores. So a tile with a single token, which is bound by memory, has
a copy in flight at all times.

If the tiles are too few to fill the card, the launch is split. Each workgroup then takes one span
and writes its states, and a second kernel merges them: see `states`.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from sharkrun.bundle.signature import SPAN
from sharkrun.export.kernels.common.paged import (
    PagedSequence,
    cache_position,
    find_tile,
    first_visible,
    last_visible,
    num_tiles,
    row_of,
)
from sharkrun.export.kernels.common.spans import SoftmaxState, num_spans
from sharkrun.export.kernels.cuda import ptx, states
from sharkrun.export.kernels.cuda.spans import (
    SPANS_IN_A_TABLE,
    Query,
    Softmax,
    Span,
    Visible,
)
from sharkrun.export.kernels.cuda.warps import ByPosition, ByQuery
from sharkrun.export.kernels.dsl.memory import Buffer
from sharkrun.export.kernels.dsl.values import F32, I32, INDEX, Size, Value, ceil_div, vector
from sharkrun.export.kernels.gpu.slices import ENOUGH_WORKGROUPS
from sharkrun.export.kernels.gpu.workgroup import GpuWorkgroup
from sharkrun.export.ops import Attend, Shapes, Stage

MERGE_THREADS = 64
_FRAGMENTS_AT_ONCE = 4  # Of a span's `acc`, which is in registers beside the running one.
_MAX_STATES = 4608  # Tokens times spans, in a split launch: 256 tokens at a depth of 2,048.


@dataclass(frozen=True)
class TileAttention(Stage):
    """Gives the output and the spans' states, and writes one of them, as `_is_split` says.

    It takes the arguments of `StoreAndAttend`, and rotates the queries, but stores nothing.
    """

    op: Attend
    passes_on = 1  # The index of the cache.
    num_results = 2

    def results(self, *arguments: Any) -> Shapes:
        return [*self.op.results(*arguments), ((_MAX_STATES, states.span_words(self.op)), "f32")]


@dataclass(frozen=True)
class MergeSpans(Stage):
    """Fills in the output of a `TileAttention`, if that has written the states."""

    op: Attend
    passes_on = 0
    num_results = 0

    def results(self, *arguments: Any) -> Shapes:
        return []


def _is_split(op: Attend, num_tokens: Value, rows: Buffer) -> Value:
    fewest_tiles = ceil_div(num_tokens * op.group_size, ByQuery.capacity(op)).max(rows.size(0))
    is_idle = fewest_tiles * op.paging.num_kv_heads < 2 * ENOUGH_WORKGROUPS
    count = num_spans(op, rows)
    return is_idle & (count > 1) & (num_tokens * count <= _MAX_STATES)


def _visible(op: Attend, rows: Buffer, row: Value, token: Value) -> Visible:
    position = cache_position(op, rows, row, token).to(I32)
    return Visible(first_visible(position, op.window), last_visible(op, rows, row, position))


def attend(
    workgroup: GpuWorkgroup,
    stage: TileAttention,
    qkv: Buffer,
    cache: Buffer,
    rows: Buffer,
    layer: Value,
    angles: Buffer | None,
    sinks: Buffer | None,
    out: Buffer,
    span_states: Buffer,
) -> None:
    """The grid is (KV head, tile, span if it is split)."""
    kernel = workgroup.kernel
    op = stage.op
    head_dim = op.paging.head_dim
    workgroup.limit_registers(3 if head_dim <= 64 else 2)
    tile_size = ByQuery.capacity(op)
    count = num_tiles(qkv, rows, tile_size, op.group_size)
    is_split = _is_split(op, qkv.size(0), rows)
    max_spans = num_spans(op, rows)
    kv_head, launch_order, own_span = workgroup.early_grid(
        op.paging.num_kv_heads, count, is_split.where(max_spans, 1)
    )
    # Later tokens have longer contexts, so they start first.
    index = count - 1 - launch_order
    row, first_query, num_queries = find_tile(workgroup, qkv, rows, index, tile_size, op.group_size)

    def token_and_head(query: Value) -> tuple[Value, Value]:
        number = first_query + query.min(num_queries - 1).max(0)
        token = (number // op.group_size).to(INDEX)
        return token, kv_head * op.group_size + (number % op.group_size).to(INDEX)

    def visible(query: Value) -> Visible:
        return _visible(op, rows, row, token_and_head(query)[0])

    first = visible(kernel.constant(0, I32))
    last = visible(num_queries - 1)
    start = first.first.to(INDEX) // SPAN * SPAN
    stop = last.last.to(INDEX) + 1
    start = is_split.where(start.max(own_span * SPAN), start)
    stop = is_split.where(stop.min((own_span + 1) * SPAN), stop)
    workgroup.wait_for_inputs()

    with kernel.when((num_queries > 0) & (start < stop)):
        sequence = PagedSequence(op, cache, rows, layer, row, last.last.to(INDEX))
        is_few = num_queries <= ByPosition.capacity(op)
        # Only a tile of one token is likely to be the only reader of its pages.
        policy = is_few.where(ptx.cache_policy(kernel), ptx.cache_policy(kernel, "evict_normal"))
        span = Span(workgroup, op, sequence, kv_head, first.first, policy)
        walk = _Walk(span, start, stop)

        heads = qkv.shaped(token=None, head=qkv.fixed(1) // head_dim, dim=head_dim)
        stored = states.States(workgroup, op, span_states, max_spans)
        pairs = kernel.view(out, F32 * 2).shaped(token=None, head=op.num_heads, pair=head_dim // 2)

        def compute(warps: ByQuery | ByPosition) -> None:
            queries = [
                span.load_query(heads.at(token, head), angles, cache_position(op, rows, row, token))
                for token, head in map(token_and_head, warps.queries)
            ]
            seen_by_all = Visible(last.first, first.last)
            running = walk.run(warps, queries, list(map(visible, warps.queries)), seen_by_all)
            for query, state in zip(warps.queries, running, strict=True):
                # Otherwise the addresses would be computed before the loop, and spilled.
                query = ptx.from_lane(query, span.lane)
                token, head = token_and_head(query)
                with kernel.when((query < num_queries) & (is_split == 0)):
                    output = states.normalised(workgroup, op, sinks, head, state)
                    own = pairs.at(token, head).starting_at(span.unit.part)
                    for at, d in enumerate(warps.dims):
                        own[d // 2] = vector(output[2 * at :][:2])
                with kernel.when((query < num_queries) & is_split):
                    stored.write(
                        stored.start_of(token, own_span, head),
                        warps.dims,
                        state.acc,
                        state.max,
                        state.sum,
                    )

        with kernel.when(is_few):
            compute(ByPosition(span))
        with kernel.when(is_few == 0):
            compute(ByQuery(span, num_queries))


def merge_spans(
    workgroup: GpuWorkgroup,
    stage: MergeSpans,
    out: Buffer,
    span_states: Buffer,
    rows: Buffer,
    sinks: Buffer | None,
) -> None:
    """The grid is (part of the outputs, token). If nothing was split, it does nothing."""
    kernel = workgroup.kernel
    op = stage.op
    num_items = out.fixed(1) // states.DIMS_PER_THREAD
    is_split = _is_split(op, out.size(0), rows)
    one = kernel.constant(1, INDEX)
    part, token = workgroup.early_grid(
        is_split.where(ceil_div(num_items, workgroup.width), one), is_split.where(out.size(0), one)
    )
    workgroup.start_next_kernel()
    first, last = _visible(op, rows, row_of(workgroup, rows, token), token)
    workgroup.wait_for_inputs()
    item = part * workgroup.width + workgroup.lane
    with kernel.when(is_split & (item < num_items)):
        stored = states.States(workgroup, op, span_states, num_spans(op, rows))
        stored.merge(token, item, first.to(INDEX), last.to(INDEX), sinks, out)


class _Walk:
    """The loop over the spans from `start` to `stop`. Making it starts the first copies."""

    def __init__(self, span: Span, start: Value, stop: Value) -> None:
        self.span = span
        self.kernel = kernel = span.kernel
        self.start = start
        self.stop = stop
        self._page_table = kernel.variable(span.load_pages(start))
        pages = span.pages(self._page_table, kernel.constant(0, I32))
        for copy in (span.copy_keys, span.copy_values):
            copy(start, pages)
            ptx.commit_copies(kernel)

    def run(
        self,
        warps: ByQuery | ByPosition,
        queries: list[Query],
        visible: list[Visible],
        seen_by_all: Visible,
    ) -> list[SoftmaxState]:
        """Gives the states of this lane's queries."""
        span = self.span
        kernel = self.kernel
        warps.hold(queries)
        running = [
            SoftmaxState(span.workgroup, [kernel.variable(0.0) for _ in range(2 * len(warps.dims))])
            for _ in queries
        ]
        with kernel.loop(self.start, self.stop, SPAN) as start:
            following = start + SPAN
            pages = self._pages(following)
            self._wait()
            warps.score()
            with self._refill(following):
                span.copy_keys(following, pages)

            self._wait()
            with warps.working():
                scores = warps.scores()
                for own, query in zip(scores, queries, strict=True):
                    span.cap(own, query)
                with kernel.when((seen_by_all.first > start) | (seen_by_all.last < following - 1)):
                    for own, limits in zip(scores, visible, strict=True):
                        span.mask(own, start, limits)
                self._merge(running, list(map(span.softmax, scores, queries)), warps.dims)
            with self._refill(following):
                span.copy_values(following, pages)
        return running

    def _pages(self, start: Value) -> list[Value]:
        index = ((start - self.start) // SPAN % SPANS_IN_A_TABLE).to(I32)
        with self.kernel.when(index == 0):
            self._page_table.set(self.span.load_pages(start))
        return self.span.pages(self._page_table, index)

    def _wait(self) -> None:
        """Waits for the older of the two groups of copies."""
        ptx.wait_for_copies(self.kernel, 1)
        self.span.workgroup.barrier()

    @contextmanager
    def _refill(self, start: Value) -> Iterator[None]:
        """Makes a group of the copies in the `with` body, which is empty after the last span."""
        self.span.workgroup.barrier()
        with self.kernel.when(start < self.stop):
            yield
        ptx.commit_copies(self.kernel)

    def _merge(self, running: list[SoftmaxState], new: list[Softmax], dims: Sequence[Size]) -> None:
        span = self.span
        rescales = [
            states.absorb(span.workgroup, span.op, state, each.max, each.sum)
            for state, each in zip(running, new, strict=True)
        ]
        for first in range(0, len(dims), _FRAGMENTS_AT_ONCE):
            with self._apart() if span.head_dim > 64 else nullcontext():
                weighed = span.weigh_values(new, dims[first : first + _FRAGMENTS_AT_ONCE])
                for state, rescale, new_acc in zip(running, rescales, weighed, strict=True):
                    for acc, value in zip(state.acc[2 * first :], new_acc, strict=False):
                        acc.set(rescale.merge(acc, value))

    def _apart(self) -> AbstractContextManager[None]:
        """A branch that is always taken. It stops ptxas hoisting loads until registers spill."""
        return self.kernel.when(ptx.from_lane(self.span.lane, self.span.lane) >= 0)
