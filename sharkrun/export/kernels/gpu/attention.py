"""Paged attention on a GPU: causal, with grouped queries and an optional sliding window.

This is FlashAttention over a paged cache. A workgroup (a CUDA block) has 128 threads, and takes a
tile of up to 32 queries of one sequence and one KV head. A query is one head of one token. Queries
are numbered token by token and then head by head, so the heads that share keys fill a tile
together. The workgroup loads its queries into shared memory once, and then takes the sequence in
spans of 128 positions. For each span and query it computes a softmax state:

    1. scores[position, query] = K @ Q                  a matmul
    2. max = the largest visible score                  a thread for each query and 16 positions
       probs = exp((scores - max) / sqrt(head_dim))     0 where the position is masked
       sum = the sum of the probs
    3. acc[dim, query] = V.T @ probs                    a matmul

Both matmuls are the transposes of the usual ones. Keys and values are the A operand, which goes
straight from the cache to registers, and queries are the columns of B. So decode, with its few
queries, wastes little of an instruction. `gpu/matrix.py` hides which instruction that is. It tells
each thread which rows of A to load (`unit.rows`), which column of B (`unit.column`), which part of
the summed axis (`unit.part`), and which elements of the result it holds (`unit.places`). A fragment
is what one instruction takes: 16 rows of A, or 1, 8 or 16 columns of B.

There are two kernels. `attend`, for prefill, merges the spans' states in order with the online
softmax, and writes acc / sum. `spans`, for decode, gives each span its own workgroup and writes its
state, which `common/spans.py` then merges with the same arithmetic. A query's result does not
depend on the rest of its tile, so a token gets the same bits in any batch.

Memory:

    global      q, out            [token][head][dim]    f32
                a page's keys     [slot][dim]           the summed axis is contiguous in both,
                a page's values   [dim][slot]           so that a thread loads 16 bytes at once
    shared      queries, probs    `Panel`s              rounded to the instruction's operand type
                scores            [position][query]     f32, padded against bank conflicts
                chunk max, sum    [chunk][query]        for each chunk of 16 positions
    registers   acc                                     spread over all threads
                running max, sum                        thread i has those of query i
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from sharkrun.bundle.signature import SPAN
from sharkrun.export.kernels.common.paged import (
    PagedSequence,
    cache_position,
    find_tile,
    first_visible,
    last_visible,
    locate,
    num_tiles,
)
from sharkrun.export.kernels.common.spans import (
    Rescale,
    SoftmaxState,
    Spans,
    StoredSoftmaxState,
    capped,
    denominator,
    num_spans,
    span_states,
)
from sharkrun.export.kernels.dsl.builder import Variable
from sharkrun.export.kernels.dsl.memory import Buffer, View
from sharkrun.export.kernels.dsl.values import F32, I32, INDEX, Value, ceil_div
from sharkrun.export.kernels.dsl.workgroup import LOWEST
from sharkrun.export.kernels.gpu import outliers
from sharkrun.export.kernels.gpu.matrix import ROWS, MatrixUnit, Panel, Words, choose
from sharkrun.export.kernels.gpu.pages import PageReader, operand_type
from sharkrun.export.kernels.gpu.workgroup import GpuWorkgroup, fold
from sharkrun.export.ops import Attend

THREADS = SPAN
_CHUNK = 16  # How many positions one thread takes in the softmax.
_NUM_CHUNKS = SPAN // _CHUNK
_QUERY_SLICE = 8  # How many dimensions of a query one thread loads.


def attend(
    workgroup: GpuWorkgroup,
    op: Attend,
    q: Buffer,
    cache: Buffer,
    rows: Buffer,
    layer: Value,
    sinks: Buffer | None,
    out: Buffer,
) -> None:
    """The prefill kernel. The grid is (KV head, tile)."""
    kernel = workgroup.kernel
    head_dim = op.paging.head_dim
    tile_size = _max_tile_size(workgroup, op)
    count = num_tiles(q, rows, tile_size, op.group_size)
    kv_head, launch_order = workgroup.grid(op.paging.num_kv_heads, count)
    # Later tokens have longer contexts, so they start first.
    index = count - 1 - launch_order
    row, first_query, num_queries = find_tile(workgroup, q, rows, index, tile_size, op.group_size)

    with kernel.when(num_queries > 0):
        last_token = (first_query + num_queries - 1) // op.group_size
        last_position = cache_position(op, rows, row, last_token)
        end = last_visible(op, rows, row, last_position)
        sequence = PagedSequence(op, cache, rows, layer, row, end)
        queries = first_query, num_queries, last_position
        tile = _QueryTile(workgroup, op, sequence, kv_head, tile_size, *queries)
        tile.last_seen = partial(last_visible, op, rows, row)
        tile.load_queries(q)

        # A query's `max` and `sum` are in one thread, but its `acc` is in many. So that thread
        # passes the rescale factors, and at the end the sum, to the others through shared memory.
        exchange = kernel.local_array(F32, factor=2, query=tile_size)
        running_factors = exchange.at(0)
        new_factors = exchange.at(1)
        running = SoftmaxState(workgroup, [kernel.variable(0.0) for _ in tile.acc_elements()])
        with kernel.loop(tile.earliest // SPAN * SPAN, end + 1, SPAN) as span_start:
            new_acc = tile.attend_to_span(span_start)
            # This is no loop: a tile has at most 128 queries, and thread i takes query i.
            for query in workgroup.distribute(tile_size):
                new_sum = tile.span_sum(query)
                new_max = tile.span_max(query)
                rescale = Rescale.between(workgroup, op, running.max, new_max)
                running_factors[query] = rescale.running
                new_factors[query] = rescale.new
                running.max.set(new_max.max(running.max))
                running.sum.set(rescale.merge(running.sum, new_sum))
            workgroup.barrier()
            for (_, query), acc, new in zip(tile.acc_elements(), running.acc, new_acc, strict=True):
                rescale = Rescale(workgroup, running_factors[query], new_factors[query])
                acc.set(rescale.merge(acc, new))

        workgroup.barrier()
        sums = exchange.at(0)
        for query in workgroup.distribute(tile_size):
            head = tile.token_and_head(query) % op.num_heads
            sums[query] = denominator(workgroup, op, sinks, head, running.max, running.sum)
        workgroup.barrier()
        output = out.shaped(token_and_head=None, dim=head_dim)
        for (d, query), acc in zip(tile.acc_elements(), running.acc, strict=True):
            with kernel.when((query < num_queries) & (d < head_dim)):
                output[tile.token_and_head(query), d] = acc / sums[query]


def spans(
    workgroup: GpuWorkgroup,
    stage: Spans,
    q: Buffer,
    cache: Buffer,
    rows: Buffer,
    layer: Value,
    out: Buffer,
) -> None:
    """The first decode kernel. The grid is (span, KV head and tile, token)."""
    kernel = workgroup.kernel
    op = stage.op
    instruction, _ = choose(workgroup.target, operand_type(op.paging))
    padded_group_size = ceil_div(op.group_size, instruction.columns) * instruction.columns
    tile_size = min(padded_group_size, _max_tile_size(workgroup, op))
    tiles_per_kv_head = ceil_div(op.group_size, tile_size)
    tiles_per_token = op.paging.num_kv_heads * tiles_per_kv_head
    span, tile_index, token = workgroup.grid(num_spans(op, rows), tiles_per_token, q.size(0))
    sequence = locate(workgroup, op, token, cache, rows, layer)

    first_span = first_visible(sequence.position, op.window) // SPAN
    with kernel.when((span * SPAN <= sequence.position) & (span >= first_span)):
        kv_head = tile_index // tiles_per_kv_head
        heads_before = (tile_index % tiles_per_kv_head * tile_size).to(I32)
        num_queries = (op.group_size - heads_before).min(tile_size)
        first_query = token * op.group_size + heads_before
        queries = first_query, num_queries, sequence.position
        tile = _QueryTile(workgroup, op, sequence, kv_head, tile_size, *queries)
        tile.load_queries(q)
        span_acc = tile.attend_to_span(span * SPAN)

        def state_of(query: Value) -> StoredSoftmaxState:
            head = tile.token_and_head(query) - token * op.num_heads
            return StoredSoftmaxState(op, span_states(op, out, token, span).at(head))

        for (d, query), acc in zip(tile.acc_elements(), span_acc, strict=True):
            with kernel.when((query < num_queries) & (d < op.paging.head_dim)):
                state_of(query).acc[d] = acc
        query = workgroup.lane
        with kernel.when(query < num_queries):
            span_sum = tile.span_sum(query)
            span_max = tile.span_max(query)
            state = state_of(query)
            state.max = span_max
            state.sum = span_sum


def _max_tile_size(workgroup: GpuWorkgroup, op: Attend) -> int:
    """Returns how many queries fit in registers and in shared memory.

    The budget is 48 KiB with a matrix instruction, and 32 KiB with plain f32 arithmetic.
    """
    instruction, operand_kind = choose(workgroup.target, operand_type(op.paging))
    size = 16 if operand_kind == "f32" else 32
    # That is for heads of up to 128 dimensions. Each doubling beyond them halves the tile.
    doublings = ((op.paging.head_dim - 1) // 128).bit_length()
    return max(size >> doublings, instruction.columns)


class _AccElement(NamedTuple):
    """Which element of acc[dim, query] a register holds."""

    dim: Value
    query: Value


class _QueryTile:
    """Consecutive queries of one sequence and one KV head, and their shared memory.

    A `query` argument counts from the start of the tile. Those from `num_queries` up to `size` are
    padding, and repeat the last real one.
    """

    def __init__(
        self,
        workgroup: GpuWorkgroup,
        op: Attend,
        sequence: PagedSequence,
        kv_head: Value,
        size: int,
        first_query: Value,
        num_queries: Value,
        last_position: Value,
    ) -> None:
        kernel = workgroup.kernel
        unit = MatrixUnit(workgroup, operand_type(op.paging))
        instruction = unit.instruction
        self.workgroup = workgroup
        self.kernel = kernel
        self.unit = unit
        self.op = op
        self.head_dim = op.paging.head_dim
        self.sequence = sequence  # It ends at the last position that the tile sees.
        self.last_position = last_position  # Of the tile's last token.
        # From a query's position to the last that it sees.
        self.last_seen: Callable[[Value], Value] = lambda position: position
        self.kv_head = kv_head
        self.size = size
        self.first_query = first_query
        self.num_queries = num_queries

        # Each step of a matmul's loop covers `k_step` of the summed axis, of which a thread loads
        # `k_per_thread` consecutive elements.
        self.k_per_thread = max(8, instruction.num_words * unit.per_word)
        self.k_step = self.k_per_thread * instruction.num_parts
        self.padded_dim = ceil_div(self.head_dim, self.k_step) * self.k_step
        is_padded = self.head_dim != self.padded_dim
        self.pages = PageReader(unit, sequence, kv_head, self.k_per_thread, is_padded)
        self.earliest = first_visible(self.position(kernel.constant(0, I32)), op.window).to(INDEX)

        # Where each fragment starts. The waves (CUDA's warps) take turns at the rows of A, which
        # are positions in step 1 and dimensions in step 3. Every wave takes all the queries.
        all_rows = unit.num_waves * ROWS
        self.query_fragments = range(0, size, instruction.columns)
        self.dim_fragments = [unit.wave * ROWS + at for at in range(0, self.head_dim, all_rows)]
        self.position_fragments = [unit.wave * ROWS + at for at in range(0, SPAN, all_rows)]

        self.queries = Panel(unit, size, self.padded_dim)
        self.probs = Panel(unit, size, SPAN)
        bank_padding = 8 if instruction.columns == 8 else 1
        self.scores = kernel.local_array(F32, position=SPAN, query=size + bank_padding)
        self.chunk_max = kernel.local_array(F32, chunk=_NUM_CHUNKS, query=size)
        self.chunk_sum = kernel.local_array(F32, chunk=_NUM_CHUNKS, query=size)
        # A query that would overflow f16 operands is divided by a scale, and its scores are
        # multiplied by it. The scale is 1 for any other query: see `gpu/outliers.py`.
        self.query_scales = kernel.local(size, F32) if unit.needs_scaling else None

    def token_and_head(self, query: Value) -> Value:
        """Returns `token * num_heads + head` for a query."""
        group_size = self.op.group_size
        number = self.first_query + query.min(self.num_queries - 1)
        token = (number // group_size).to(INDEX)
        head_in_group = (number % group_size).to(INDEX)
        return token * self.op.num_heads + self.kv_head * group_size + head_in_group

    def position(self, query: Value) -> Value:
        """Returns the position of a query's token in its sequence."""
        last_token = (self.first_query + (self.num_queries - 1)) // self.op.group_size
        token = (self.first_query + query.min(self.num_queries - 1)) // self.op.group_size
        return (self.last_position - (last_token - token)).max(0)

    def acc_elements(self) -> list[_AccElement]:
        """Lists the elements of `acc` that this thread holds, in the order of its registers."""
        return [
            _AccElement(first_dim + d, query + first_query)
            for first_dim in self.dim_fragments
            for first_query in self.query_fragments
            for d, query in self.unit.places
        ]

    def load_queries(self, q: Buffer) -> None:
        """Rounds the queries to operands, and stores them in shared memory."""
        num_slices = self.padded_dim // _QUERY_SLICE
        if self.query_scales:
            self._find_query_scales(q, self.query_scales)
        for item in self.workgroup.distribute(self.size * num_slices):
            query = item // num_slices
            first_dim = item % num_slices * _QUERY_SLICE
            values = self._load_query_slice(q, query, first_dim)
            if self.query_scales:
                values = outliers.scale_down(values, self.query_scales[query])
            self.queries.write(query, first_dim, self.unit.pack(values))
        self.workgroup.barrier()

    def attend_to_span(self, span_start: Value) -> list[Variable]:
        """Computes a span's state. Returns `acc`; `span_max` and `span_sum` then give the rest."""
        self._score(span_start)
        self.workgroup.barrier()
        self._softmax(span_start.to(I32))
        self.workgroup.barrier()
        return self._accumulate_values(span_start)

    def span_max(self, query: Value) -> Value:
        return fold(self._all_chunks(self.chunk_max, query), Value.max)

    def span_sum(self, query: Value) -> Value:
        return fold(self._all_chunks(self.chunk_sum, query), Value.__add__)

    def _score(self, span_start: Value) -> None:
        """Step 1: scores[position, query] = K @ Q."""
        unit = self.unit
        keys = [
            [self.pages.key(span_start + (first + row).to(INDEX)) for row in unit.rows]
            for first in self.position_fragments
        ]
        sums = unit.zeros(len(self.position_fragments), len(self.query_fragments))
        with self.kernel.loop(0, self.padded_dim, self.k_step) as step_start:
            d = step_start + unit.part * self.k_per_thread
            a = [[self.pages.load_key(key, d) for key in fragment] for fragment in keys]
            unit.multiply(a, self._load_b(self.queries, d), sums)
        for (i, j), registers in sums.items():
            for score, (row, column) in zip(registers, unit.places, strict=True):
                position = self.position_fragments[i] + row
                self.scores.starting_at(position, column)[0, self.query_fragments[j]] = score

    def _softmax(self, span_start: Value) -> None:
        """Step 2: fills `probs`, and each chunk's max and sum."""
        workgroup = self.workgroup
        # An item is one chunk of one query. Its number is also its flat index in [chunk][query].
        num_items = _NUM_CHUNKS * self.size
        for item in workgroup.distribute(num_items):
            scores = self._masked_scores(span_start, item % self.size, item // self.size)
            self.chunk_max.buffer[item] = fold(scores, Value.max)
        workgroup.barrier()
        for item in workgroup.distribute(num_items):
            query = item % self.size
            chunk = item // self.size
            # If the query sees none of the span, its probs must be 0, not exp(LOWEST - LOWEST).
            span_max = self.span_max(query).max(LOWEST / 2)
            probs = [
                workgroup.exp((score - span_max) * self.op.softmax_scale)
                for score in self._masked_scores(span_start, query, chunk)
            ]
            self.chunk_sum.buffer[item] = fold(probs, Value.__add__)
            self.probs.write(query, chunk * _CHUNK, self.unit.pack(probs))

    def _masked_scores(self, span_start: Value, query: Value, chunk: Value) -> list[Value]:
        """Reads a chunk of a query's scores, with the causal mask and the window applied.

        An unwritten slot may hold anything, even NaN. So a masked score is replaced: adding minus
        infinity would not do.
        """
        chunk_start = chunk * _CHUNK
        position = self.position(query)
        # The first and last positions that the query sees, counted from the start of the chunk.
        first = first_visible(position, self.op.window) - span_start - chunk_start
        last = self.last_seen(position) - span_start - chunk_start
        scores = [self.scores[chunk_start + at, query] for at in range(_CHUNK)]
        if self.query_scales:
            scale = self.query_scales[query]
            scores = [score * scale for score in scores]
        scores = [capped(self.workgroup, self.op, score) for score in scores]
        return [
            ((first <= at) & (last >= at)).where(score, LOWEST) for at, score in enumerate(scores)
        ]

    def _accumulate_values(self, span_start: Value) -> list[Variable]:
        """Step 3: acc[dim, query] = V.T @ probs."""
        unit = self.unit
        sums = unit.zeros(len(self.dim_fragments), len(self.query_fragments))
        earliest = self.earliest if self.op.window else None
        with self.kernel.loop(0, SPAN, self.k_step) as step_start:
            offset = step_start + unit.part * self.k_per_thread
            position = span_start + offset.to(INDEX)
            a = [
                [self.pages.load_values(first + row, position, earliest) for row in unit.rows]
                for first in self.dim_fragments
            ]
            unit.multiply(a, self._load_b(self.probs, offset), sums)
        return [register for registers in sums.values() for register in registers]

    def _all_chunks(self, per_chunk: View, query: Value) -> list[Value]:
        return [per_chunk[chunk, query] for chunk in range(_NUM_CHUNKS)]

    def _find_query_scales(self, q: Buffer, scales: Buffer) -> None:
        """Stores each query's scale in shared memory, from its largest magnitude."""
        workgroup = self.workgroup
        num_slices = self.padded_dim // _QUERY_SLICE
        magnitudes = self.kernel.local_array(I32, slice=num_slices, query=self.size)
        for item in workgroup.distribute(num_slices * self.size):
            query = item // num_slices
            part = item % num_slices
            values = self._load_query_slice(q, query, part * _QUERY_SLICE)
            magnitudes[part, query] = outliers.largest_magnitude(values)
        workgroup.barrier()
        for query in workgroup.distribute(self.size):
            largest = fold([magnitudes[part, query] for part in range(num_slices)], Value.max)
            scales[query] = outliers.scale_for(largest)
        workgroup.barrier()

    def _load_query_slice(self, q: Buffer, query: Value, first_dim: Value) -> list[Value]:
        """Loads `_QUERY_SLICE` dimensions of a query, with zeros past its end."""
        queries = q.shaped(token_and_head=None, dim=self.head_dim)
        lanes = math.gcd(self.head_dim, 4)
        values = []
        for offset in range(0, _QUERY_SLICE, lanes):
            d = first_dim + offset
            address = queries.address(self.token_and_head(query), d.min(self.head_dim - lanes))
            loaded = self.workgroup.load_run(q, address, lanes, lanes)
            values += [(d < self.head_dim).where(value, 0.0) for value in loaded]
        return values

    def _load_b(self, panel: Panel, k: Value) -> list[Words]:
        """Reads this thread's part of each fragment of B, from `k` on along the summed axis."""
        columns = (self.unit.column + first for first in self.query_fragments)
        return [panel.read(column, k, self.k_per_thread) for column in columns]
