"""Paged attention that computes what `attention` does, with its operands in bf16.

Algorithm. A query is one head of one token. A workgroup takes a tile of queries of one sequence and
one KV head, numbered token by token and then head by head. For each span of 128 positions, it first
converts the keys and values to the layout of `bf16_products`, once for the whole tile. Then, for
each *strip* of 16 queries:

    1. scores[query, position] = Q @ K
    2. max = the largest visible score
       probs = exp((scores - max) / sqrt(head_dim))         0 where the position is masked
       sum = the sum of the probs
    3. acc[query, dim] = probs @ V

`attend`, for prefill, merges the spans' states in order. `spans`, for decode, writes them for
`common/spans.py` to merge. A row of a product depends on no other, so a token gets the same bits
in any tile.

Memory, in the thread's scratch. A *chunk* is 32 of the summed axis, and a word is two bf16.

    queries   i32 [strip][chunk][query][word]
    keys      i32 [16 positions][chunk][word][position]
    values    i32 [16 dimensions][chunk][word][dimension]
    scores    f32 [query][position]            for one strip
    probs     i32 [chunk][query][word]         for one strip
    acc       f32 [query][dimension]           for one strip, and a running one for the tile
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

from sharkrun.bundle.signature import SPAN
from sharkrun.export.compiler.targets import InstructionSet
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
    Spans,
    StoredSoftmaxState,
    capped,
    denominator,
    span_states,
)
from sharkrun.export.kernels.cpu.amx import ROWS
from sharkrun.export.kernels.cpu.attention import num_splits, spans_of_split
from sharkrun.export.kernels.cpu.bf16_products import Products, products
from sharkrun.export.kernels.cpu.pages import KeyRun, ValueRun, page_run
from sharkrun.export.kernels.cpu.workgroup import LANES, CpuWorkgroup
from sharkrun.export.kernels.dsl.memory import Buffer, View
from sharkrun.export.kernels.dsl.values import (
    F32,
    I16,
    I32,
    INDEX,
    Size,
    Value,
    ceil_div,
    concatenate,
    intrinsic,
)
from sharkrun.export.kernels.dsl.workgroup import LOWEST
from sharkrun.export.ops import Attend

_TILE_QUERIES = 256  # Enough to make converting a span a small part of the work.
_CHUNK = 32
_PREFETCH_POSITIONS = 32  # How far ahead of those that are being converted.
# 2**x from 0 to 1, with a relative error under 1e-4. The highest power comes first.
_EXP2_POLYNOMIAL = (0.0770670, 0.2276449, 0.6951168, 1.0)
_ROUND_DOWN = 9  # For vreduceps, with no exception for a loss of precision.
_CURRENT_ROUNDING = 4


def suits(isa: InstructionSet, op: Attend) -> bool:
    """Whether an op runs in bf16. An f32 cache asks for more precision than that."""
    return bool(isa.bf16_dot) and op.paging.kind != "f32"


def attend(
    workgroup: CpuWorkgroup,
    op: Attend,
    q: Buffer,
    cache: Buffer,
    rows: Buffer,
    layer: Value,
    sinks: Buffer | None,
    out: Buffer,
) -> None:
    """The prefill kernel. The grid is (tile, KV head)."""
    kernel = workgroup.kernel
    count = num_tiles(q, rows, _TILE_QUERIES, op.group_size)
    index, kv_head = workgroup.grid(count, op.paging.num_kv_heads)
    row, first_query, num_queries = find_tile(
        workgroup, q, rows, index, _TILE_QUERIES, op.group_size
    )
    with kernel.when(num_queries > 0), products(workgroup) as unit:
        last_position = cache_position(
            op, rows, row, (first_query + num_queries - 1) // op.group_size
        )
        end = last_visible(op, rows, row, last_position)
        sequence = PagedSequence(op, cache, rows, layer, row, end)
        queries = first_query.to(INDEX), num_queries.to(INDEX), last_position
        tile = _QueryTile(workgroup, op, unit, sequence, kv_head, _TILE_QUERIES, *queries)
        tile.last_seen = partial(last_visible, op, rows, row)
        tile.load_queries(q)
        running = _RunningStates(tile)
        with kernel.loop(tile.earliest // SPAN * SPAN, end + 1, SPAN) as span_start:
            tile.convert_span(span_start)
            with (
                kernel.loop(0, tile.num_queries, ROWS) as first,
                kernel.when(tile.strip_sees(first, span_start)),
            ):
                tile.attend_to_span(first, span_start)
                running.merge(first)
        running.write(out, sinks)


def spans(
    workgroup: CpuWorkgroup,
    stage: Spans,
    q: Buffer,
    cache: Buffer,
    rows: Buffer,
    layer: Value,
    out: Buffer,
) -> None:
    """The first decode kernel. The grid is (split of the sequence, KV head, token)."""
    kernel = workgroup.kernel
    op = stage.op
    count = num_splits(workgroup, op, rows)
    split, kv_head, token = workgroup.grid(count, op.paging.num_kv_heads, q.size(0))
    sequence = locate(workgroup, op, token, cache, rows, layer)
    start, stop = spans_of_split(op, sequence, split, count)
    num_rows = min(op.group_size, ROWS)
    with kernel.when(start < stop), products(workgroup, num_rows) as unit:
        size = ceil_div(op.group_size, ROWS) * ROWS
        queries = token * op.group_size, kernel.constant(op.group_size, INDEX), sequence.position
        tile = _QueryTile(workgroup, op, unit, sequence, kv_head, size, *queries)
        tile.load_queries(q)
        with kernel.loop(start, stop) as span:
            states = span_states(op, out, token, span).starting_at(kv_head * op.group_size)
            with kernel.loop(0, op.group_size, ROWS) as first:
                tile.attend_while_converting(first, span * SPAN)
                with kernel.loop(0, tile.strip_size(first)) as query:
                    state = StoredSoftmaxState(op, states.at(first + query))
                    state.max = tile.max[query]
                    state.sum = tile.sum[query]
                    with workgroup.across(op.paging.head_dim) as strip:
                        workgroup.write(state.acc, strip, workgroup.read(tile.acc.at(query), strip))


class _QueryTile:
    """Consecutive queries of one sequence and one KV head, and their scratch memory.

    A `query` or `first` argument counts from the start of the tile. `attend_to_span` leaves one
    strip's state in `max`, `sum` and `acc`.
    """

    def __init__(
        self,
        workgroup: CpuWorkgroup,
        op: Attend,
        unit: Products,
        sequence: PagedSequence,
        kv_head: Value,
        size: int,
        first_query: Value,
        num_queries: Value,
        last_position: Value,
    ) -> None:
        self.workgroup = workgroup
        self.kernel = kernel = workgroup.kernel
        self.op = op
        self.unit = unit
        self.sequence = sequence  # It ends at the last position that the tile sees.
        self.last_position = last_position  # Of the tile's last token.
        # From a query's position to the last that it sees.
        self.last_seen: Callable[[Value], Value] = lambda position: position
        self.kv_head = kv_head
        self.size = size
        self.first_query = first_query
        self.num_queries = num_queries
        self.earliest = first_visible(self._position(kernel.constant(0, INDEX)), op.window)

        self.head_dim = op.paging.head_dim
        self.dim_chunks = ceil_div(self.head_dim, _CHUNK)
        self.dim_groups = ceil_div(self.head_dim, LANES)
        array = kernel.local_array
        a_shape = {"query": ROWS, "word": LANES}
        b_shape = {"word": ROWS, "column": LANES}
        self.queries = array(I32, strip=size // ROWS, chunk=self.dim_chunks, **a_shape)
        self.keys = array(I32, group=SPAN // LANES, chunk=self.dim_chunks, **b_shape)
        self.values = array(I32, group=self.dim_groups, chunk=SPAN // _CHUNK, **b_shape)
        self.scores = array(F32, query=ROWS, position=SPAN)
        self.probs = array(I32, chunk=SPAN // _CHUNK, **a_shape)
        self.acc = array(F32, query=ROWS, dim=self.dim_groups * LANES)
        self.max = kernel.local(ROWS, F32)
        self.sum = kernel.local(ROWS, F32)

    def token_and_head(self, query: Value) -> Value:
        """Returns `token * num_heads + head` for a query."""
        group_size = self.op.group_size
        number = self.first_query + query
        first_head = number // group_size * self.op.num_heads + self.kv_head * group_size
        return first_head + number % group_size

    def strip_size(self, first: Value) -> Value:
        """Counts a strip's real queries. Its other rows hold anything, and are never read."""
        return (self.num_queries - first).min(ROWS)

    def strip_sees(self, first: Value, span_start: Value) -> Value:
        """Whether any of a strip's queries sees any of a span."""
        earliest = first_visible(self._position(first), self.op.window)
        latest = self.last_seen(self._position(first + self.strip_size(first) - 1))
        return (span_start <= latest) & (span_start + SPAN > earliest)

    def load_queries(self, q: Buffer) -> None:
        workgroup = self.workgroup
        source = q.shaped(token_and_head=None, dim=self.head_dim)
        with self.kernel.loop(0, self.num_queries) as query:
            row = source.at(self.token_and_head(query))
            for chunk in range(self.dim_chunks):
                halves = []
                for d in (chunk * _CHUNK, chunk * _CHUNK + LANES):
                    mask = workgroup.lane < self.head_dim - d if d + LANES > self.head_dim else None
                    halves.append(row.load(d, lanes=LANES, mask=mask))
                words = workgroup.to_bf16(concatenate(halves)).view(I32)
                self.queries[query // ROWS, chunk, query % ROWS, 0] = words

    def convert_span(self, span_start: Value) -> None:
        """Fills `keys` and `values`."""
        with self.kernel.loop(0, SPAN // LANES) as group:
            self._convert_keys(span_start + group * LANES, self.keys.at(group))
        with self.kernel.loop(0, SPAN // _CHUNK) as chunk:
            values = self.values.starting_at(0, chunk)
            self._convert_values(span_start + chunk * _CHUNK, range(self.dim_groups), values)

    def attend_to_span(self, first: Value, span_start: Value) -> None:
        """Computes the softmax state of the strip that starts at query `first`."""
        queries = self.queries.at(first // ROWS)
        count = self.strip_size(first)
        self.unit.multiply(queries, self.keys, self.scores, count, SPAN // LANES, self.dim_chunks)
        self._softmax_of_strip(first, span_start)
        self.unit.multiply(
            self.probs, self.values, self.acc, count, self.dim_groups, SPAN // _CHUNK
        )

    def attend_while_converting(self, first: Value, span_start: Value) -> None:
        """Does what the two methods above do, and multiplies each piece as soon as it is converted.

        That suits decode, which is bound by memory: the pieces stay in the L1 cache, and reading
        never pauses for long.
        """
        unit = self.unit
        queries = self.queries.at(first // ROWS)
        # Later scores are masked, and later values would add zeros.
        length = (self.sequence.position + 1 - span_start).min(SPAN)
        with self.kernel.loop(0, ceil_div(length, LANES)) as group:
            keys = self.keys.starting_at(group % 2)
            self._convert_keys(span_start + group * LANES, keys.at(0))
            scores = self.scores.starting_at(0, group * LANES)
            unit.multiply(queries, keys, scores, self.strip_size(first), 1, self.dim_chunks)
        self._softmax_of_strip(first, span_start)
        for groups in unit.passes(self.dim_groups):
            with (
                unit.summing(groups, self.acc) as add,
                self.kernel.loop(0, ceil_div(length, _CHUNK)) as chunk,
            ):
                values = self.values.starting_at(0, chunk % 2)
                self._convert_values(span_start + chunk * _CHUNK, groups, values)
                add(self.probs.at(chunk), values)

    def _softmax_of_strip(self, first: Value, span_start: Value) -> None:
        if self.op.softcap:
            with self.kernel.loop(0, self.strip_size(first) * SPAN, LANES) as at:
                scores = self.scores.buffer
                scores[at] = capped(self.workgroup, self.op, scores.load(at, LANES))
        self._mask(first, span_start)
        with self.kernel.loop(0, self.strip_size(first)) as query:
            self._softmax(query)

    def _position(self, query: Value) -> Value:
        """Returns the position of a query's token in its sequence."""
        last_token = (self.first_query + self.num_queries - 1) // self.op.group_size
        token = (self.first_query + query) // self.op.group_size
        return (self.last_position - (last_token - token)).max(0)

    def _paired(self, even: Value, odd: Value) -> Value:
        """Rounds two vectors to bf16, and makes a word of each lane's two."""
        in_turn = [half * LANES + lane for lane in range(LANES) for half in (0, 1)]
        return self.workgroup.to_bf16(concatenate([even, odd])).shuffle(in_turn).view(I32)

    def _convert_keys(self, start: Value, keys: View) -> None:
        """Converts 16 positions' keys. The words of `keys` run on from chunk to chunk."""
        run = KeyRun(self.workgroup, self.sequence, self.kv_head, start, LANES)
        later = KeyRun(
            self.workgroup, self.sequence, self.kv_head, start + _PREFETCH_POSITIONS, LANES
        )
        with self.kernel.loop(0, self.head_dim // 2) as word:
            later.prefetch(word * 2)
            pair = (run.scaled(run.load(word * 2 + odd, 0, LANES), 0) for odd in (0, 1))
            keys[0, word, 0] = self._paired(*pair)
        with self.kernel.loop(self.head_dim // 2, self.dim_chunks * ROWS) as word:
            keys[0, word, 0] = self.kernel.constant(0, I32 * LANES)

    def _convert_values(self, start: Value, groups: Sequence[int], values: View) -> None:
        """Converts some dimensions of a chunk of positions, with zeros where no query sees them.

        The zeros matter: even a weight of 0 would pass on a NaN from an unwritten slot.
        """
        workgroup = self.workgroup
        sequence = self.sequence
        dims = [group * LANES for group in groups]
        run_length = max(page_run(sequence), 2)
        with self.kernel.loop(0, _CHUNK, run_length) as offset:
            run_start = start + offset
            run = ValueRun(workgroup, sequence, self.kv_head, run_start)
            run.prepare(dims)
            later = ValueRun(workgroup, sequence, self.kv_head, run_start + _PREFETCH_POSITIONS)

            def load(run: ValueRun, slot: Size, position: Value) -> list[Value]:
                is_seen = (position >= self.earliest) & (position <= sequence.position)
                kept = is_seen.where(self.kernel.constant(-1, I32), 0)  # A mask avoids a branch.
                return [(run.load(slot, d, LANES).view(I32) & kept).view(F32) for d in dims]

            with self.kernel.loop(0, run_length, 2) as slot:
                later.prefetch(slot, dims)
                later.prefetch(slot + 1, dims)
                position = run_start + slot
                even = load(run, slot, position)
                if page_run(sequence) > 1:
                    odd = load(run, slot + 1, position + 1)
                else:
                    next_page = ValueRun(workgroup, sequence, self.kv_head, position + 1)
                    next_page.prepare(dims)
                    odd = load(next_page, 0, position + 1)
                for group, *pair in zip(groups, even, odd, strict=True):
                    values[group, 0, (offset + slot) // 2, 0] = self._paired(*pair)

    def _mask(self, first: Value, span_start: Value) -> None:
        """Replaces the scores that a query does not see. They may hold anything, even NaN."""
        kernel = self.kernel
        count = self.strip_size(first)
        latest_start = first_visible(self._position(first + count - 1), self.op.window)
        is_cut = (self._position(first) < span_start + (SPAN - 1)) | (latest_start > span_start)
        with kernel.when(is_cut), kernel.loop(0, count) as query:
            own = self._position(first + query)
            earliest = first_visible(own, self.op.window)
            last = self.last_seen(own)
            with kernel.loop(0, SPAN, LANES) as offset:
                position = self.workgroup.lane + (span_start + offset)
                scores = self.scores.load(query, offset, lanes=LANES)
                is_visible = (position >= earliest) & (position <= last)
                self.scores[query, offset] = is_visible.where(scores, LOWEST)

    def _softmax(self, query: Value) -> None:
        """Step 2, for one query of the strip."""
        scores = [self.scores.load(query, at, lanes=LANES) for at in range(0, SPAN, LANES)]
        span_max = reduce(Value.max, scores).reduce(Value.max)
        # If the query sees none of the span, its probs must be 0, not exp(LOWEST - LOWEST).
        shift = span_max.max(LOWEST / 2)
        factor = self.op.softmax_scale * math.log2(math.e)
        probs = [self._exp2((each - shift) * factor) for each in scores]
        for chunk in range(SPAN // _CHUNK):
            rounded = self.workgroup.to_bf16(concatenate(probs[2 * chunk : 2 * chunk + 2]))
            self.probs[chunk, query, 0] = rounded.view(I32)
        self.max[query] = span_max
        self.sum[query] = self.workgroup.sum(reduce(Value.__add__, probs))

    def _exp2(self, x: Value) -> Value:
        """Returns 2**x, as precisely as a bf16 needs: a polynomial of the fraction, scaled."""
        constant = self.kernel.constant
        unmasked = x, constant(-1, I16), constant(_CURRENT_ROUNDING, I32)
        name = "llvm.x86.avx512.mask.reduce.ps.512"
        fraction = intrinsic(name, x.type, x, constant(_ROUND_DOWN, I32), *unmasked)
        power = constant(_EXP2_POLYNOMIAL[0], x.type)
        for coefficient in _EXP2_POLYNOMIAL[1:]:
            power = self.workgroup.fma(power, fraction, coefficient)
        return intrinsic("llvm.x86.avx512.mask.scalef.ps.512", x.type, power, x, *unmasked)


class _RunningStates:
    """The softmax states of a tile's queries, over the spans so far."""

    def __init__(self, tile: _QueryTile) -> None:
        self.tile = tile
        kernel = tile.kernel
        self.dims = range(0, tile.head_dim, LANES)
        self.max = kernel.local(tile.size, F32)
        self.sum = kernel.local(tile.size, F32)
        self.acc = kernel.local_array(F32, query=tile.size, dim=tile.dim_groups * LANES)
        self.factors = kernel.local_array(F32, kind=2, query=ROWS)
        zeros = kernel.constant(0.0, F32 * LANES)
        with kernel.loop(0, tile.num_queries, ROWS) as first:
            self.max[first] = kernel.constant(LOWEST, zeros.type)
            self.sum[first] = zeros
        with kernel.loop(0, tile.num_queries) as query:
            for d in self.dims:
                self.acc[query, d] = zeros

    def merge(self, first: Value) -> None:
        """Merges in the strip that the tile has just computed. A lane takes a query's factors."""
        tile = self.tile
        running_max = self.max.load(first, ROWS)
        new_max = tile.max.load(0, ROWS)
        rescale = Rescale.between(tile.workgroup, tile.op, running_max, new_max)
        self.max[first] = new_max.max(running_max)
        self.sum[first] = rescale.merge(self.sum.load(first, ROWS), tile.sum.load(0, ROWS))
        self.factors[0, 0] = rescale.running
        self.factors[1, 0] = rescale.new
        with tile.kernel.loop(0, tile.strip_size(first)) as query:
            own = Rescale(tile.workgroup, self.factors[0, query], self.factors[1, query])
            acc = self.acc.at(first + query)
            for d in self.dims:
                acc[d] = own.merge(acc.load(d, lanes=LANES), tile.acc.load(query, d, lanes=LANES))

    def write(self, out: Buffer, sinks: Buffer | None) -> None:
        tile = self.tile
        workgroup = tile.workgroup
        output = out.shaped(token_and_head=None, dim=tile.head_dim)
        with tile.kernel.loop(0, tile.num_queries) as query:
            index = tile.token_and_head(query)
            head = index % tile.op.num_heads
            total = denominator(workgroup, tile.op, sinks, head, self.max[query], self.sum[query])
            with workgroup.across(tile.head_dim) as strip:
                result = workgroup.read(self.acc.at(query), strip) / total
                workgroup.write(output.at(index), strip, result)
