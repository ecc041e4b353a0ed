"""Paged attention on a CPU: causal, with grouped queries and an optional sliding window.

A workgroup, which on a CPU is one thread, takes a group of query heads that share a KV head, so
each key and value is loaded once for all of them. It works through the sequence in spans of 128
positions. For each span, token and head it computes a softmax state:

    1. score[p] = q . k[p]                                  vector lanes run along positions
    2. max = the largest visible score
       weight[p] = exp((score[p] - max) / sqrt(head_dim))   0 where p is masked
       sum = the sum of the weights
    3. acc = the sum of weight[p] * v[p]                    vector lanes run along dimensions

There are two kernels. `attend`, for prefill, takes a tile of tokens, so that a span is read from
memory once for all of them. It merges the spans' states in order with the online softmax, and
writes acc / sum. `spans`, for decode, shares one token's spans between threads and writes their
states, which `common/spans.py` then merges with the same arithmetic. Nothing depends on the other
tokens of the call, so a token gets the same bits in any batch.

Memory:

    q, out            [token][head][dim]    f32
    pages             see `pages`
    scores            [head][position]      scratch for one span; step 2 overwrites it with weights
    a state           [acc ..., max, sum]   head_dim + 2 floats
"""

import math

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
    Spans,
    StoredSoftmaxState,
    capped,
    denominator,
    num_spans,
    span_states,
    state_size,
)
from sharkrun.export.kernels.cpu.pages import LINE_BYTES, KeyRun, SpanPrefetcher, ValueRun, page_run
from sharkrun.export.kernels.cpu.workgroup import LANES, CpuWorkgroup
from sharkrun.export.kernels.dsl.memory import Buffer, View
from sharkrun.export.kernels.dsl.values import F32, INDEX, Value
from sharkrun.export.kernels.dsl.workgroup import LOWEST
from sharkrun.export.ops import Attend

_MAX_HEADS = 8  # In one workgroup.
_TILE_TOKENS = 32  # In one workgroup of prefill.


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
    """The prefill kernel. The grid is (tile of tokens, group of heads)."""
    kernel = workgroup.kernel
    num_heads = _heads_per_workgroup(workgroup, op)
    index, head_group = workgroup.grid(
        num_tiles(q, rows, _TILE_TOKENS, 1), op.num_heads // num_heads
    )
    row, *tile = find_tile(workgroup, q, rows, index, _TILE_TOKENS, 1)
    first_token, num_tokens = (each.to(INDEX) for each in tile)
    first_head = head_group * num_heads
    state = {"head": num_heads, "state": state_size(op)}
    new_states = kernel.local_array(F32, **state)
    running_states = kernel.local_array(F32, token=_TILE_TOKENS, **state)

    def position_of(token: Value) -> Value:
        return cache_position(op, rows, row, first_token + token)

    def sequence_of(token: Value) -> PagedSequence:
        last = last_visible(op, rows, row, position_of(token))
        return PagedSequence(op, cache, rows, layer, row, last)

    with kernel.when(num_tokens > 0):
        with kernel.loop(0, num_tokens) as token, kernel.loop(0, num_heads) as head:
            _clear(workgroup, op, running_states.at(token, head))

        whole = sequence_of(num_tokens - 1)
        earliest = first_visible(cache_position(op, rows, row, first_token), op.window)
        with kernel.loop(earliest // SPAN * SPAN, whole.position + 1, SPAN) as span_start:
            kv_head = first_head // op.group_size
            ahead = SpanPrefetcher(workgroup, whole, kv_head, span_start + SPAN, num_tokens)
            with kernel.loop(0, num_tokens) as token:
                ahead.step()
                sequence = sequence_of(token)
                first = first_visible(position_of(token), op.window)
                has_begun = first < span_start + SPAN
                with kernel.when(has_begun & (span_start <= sequence.position)):
                    heads = _HeadGroup(workgroup, op, q, sequence, first_token + token, first_head)
                    heads.attend_to_span(span_start, first, new_states)
                    with kernel.loop(0, num_heads) as head:
                        _merge(workgroup, op, running_states.at(token, head), new_states.at(head))

        output = out.shaped(token=None, head=op.num_heads, dim=op.paging.head_dim)
        with kernel.loop(0, num_tokens) as token, kernel.loop(0, num_heads) as head:
            running = StoredSoftmaxState(op, running_states.at(token, head))
            total = denominator(workgroup, op, sinks, first_head + head, running.max, running.sum)
            with workgroup.across(op.paging.head_dim) as strip:
                result = workgroup.read(running.acc, strip) / total
                workgroup.write(output.at(first_token + token, first_head + head), strip, result)


def _clear(workgroup: CpuWorkgroup, op: Attend, memory: View) -> None:
    state = StoredSoftmaxState(op, memory)
    state.max = LOWEST
    state.sum = 0.0
    with workgroup.across(op.paging.head_dim) as strip:
        workgroup.write(state.acc, strip, workgroup.kernel.constant(0.0, F32 * LANES))


def _merge(workgroup: CpuWorkgroup, op: Attend, running_memory: View, new_memory: View) -> None:
    running = StoredSoftmaxState(op, running_memory)
    new = StoredSoftmaxState(op, new_memory)
    rescale = Rescale.between(workgroup, op, running.max, new.max)
    running.max = new.max.max(running.max)
    running.sum = rescale.merge(running.sum, new.sum)
    with workgroup.across(op.paging.head_dim) as strip:
        merged = rescale.merge(workgroup.read(running.acc, strip), workgroup.read(new.acc, strip))
        workgroup.write(running.acc, strip, merged)


def spans(
    workgroup: CpuWorkgroup,
    stage: Spans,
    q: Buffer,
    cache: Buffer,
    rows: Buffer,
    layer: Value,
    out: Buffer,
) -> None:
    """The first decode kernel. The grid is (split of the sequence, group of heads, token).

    A split is a run of consecutive spans, so that a thread goes on to read what it has prefetched.
    """
    kernel = workgroup.kernel
    op = stage.op
    num_heads = _heads_per_workgroup(workgroup, op)
    count = num_splits(workgroup, op, rows)
    split, head_group, token = workgroup.grid(count, op.num_heads // num_heads, q.size(0))
    sequence = locate(workgroup, op, token, cache, rows, layer)
    first_head = head_group * num_heads
    heads = _HeadGroup(workgroup, op, q, sequence, token, first_head)
    with kernel.loop(*spans_of_split(op, sequence, split, count)) as span:
        states = span_states(op, out, token, span).starting_at(first_head)
        heads.attend_to_span(span * SPAN, first_visible(sequence.position, op.window), states)


def num_splits(workgroup: CpuWorkgroup, op: Attend, rows: Buffer) -> Value:
    return workgroup.kernel.num_workers().min(num_spans(op, rows))


def spans_of_split(
    op: Attend, sequence: PagedSequence, split: Value, count: Value
) -> tuple[Value, Value]:
    """Returns the start and the stop of one split's share of the spans that a token sees."""
    first_span = first_visible(sequence.position, op.window) // SPAN
    num_visible = sequence.position // SPAN + 1 - first_span
    start = first_span + split * num_visible // count
    stop = first_span + (split + 1) * num_visible // count
    return start, stop


def _heads_per_workgroup(workgroup: CpuWorkgroup, op: Attend) -> int:
    """Returns the largest even share of a KV head's query heads whose sums fit in registers."""
    limit = min(workgroup.num_accumulators, _MAX_HEADS)
    return max(count for count in range(1, limit + 1) if op.group_size % count == 0)


class _HeadGroup:
    """The query heads that one workgroup computes for one token.

    Python's `for` loops here are unrolled, and `kernel.loop` is a loop in the kernel. The two
    matmuls use vectors as wide as one register. With wider ones they would run out of registers.
    """

    def __init__(
        self,
        workgroup: CpuWorkgroup,
        op: Attend,
        q: Buffer,
        sequence: PagedSequence,
        token: Value,
        first_head: Value,
    ) -> None:
        self.workgroup = workgroup
        self.kernel = workgroup.kernel
        self.op = op
        self.sequence = sequence
        self.num_heads = _heads_per_workgroup(workgroup, op)
        all_queries = q.shaped(token=None, head=op.num_heads, dim=op.paging.head_dim)
        self.queries = all_queries.at(token).starting_at(first_head)  # [head, dim]
        self.kv_head = first_head // op.group_size
        self.scores = self.kernel.local_array(F32, head=self.num_heads, position=SPAN)

        self.page_run = page_run(sequence)
        # Prefill prefetches once for all the tokens of its tile.
        self.prefetches = op.one_token_rows
        self.register_lanes = workgroup.isa.lanes
        # How many sums each head keeps in registers: scores in step 1, and dimensions in step 3.
        fitting = (n for n in (1, 2, 4) if n * self.num_heads <= workgroup.num_accumulators)
        self.tile_width = max(fitting) * LANES

    def attend_to_span(self, span_start: Value, first: Value, states: View) -> None:
        """Computes each head's softmax state for one span, into `states`, a [head, state] view.

        The token sees its sequence from position `first` to the end.
        """
        # The token sees the span's positions from `start` up to but not including `stop`.
        start = first.max(span_start)
        stop = (self.sequence.position + 1).min(span_start + SPAN)
        self._score(span_start, stop)
        self._softmax(start - span_start, stop - span_start, states)
        self._accumulate_values(span_start, start, stop, states)

    def _score(self, span_start: Value, stop: Value) -> None:
        """Step 1: fills `scores` with q . k, for `tile_width` positions at a time."""
        workgroup = self.workgroup
        kernel = self.kernel
        sequence = self.sequence
        heads = range(self.num_heads)
        offsets = range(0, self.tile_width, self.register_lanes)  # Of each register in the tile.
        with kernel.loop(span_start, stop, self.tile_width) as position:
            run = KeyRun(workgroup, sequence, self.kv_head, position, self.tile_width)
            value_runs = [
                sequence.values(self.kv_head, position + offset)
                for offset in range(0, self.tile_width, LANES)
                if self.prefetches and not self.op.paging.is_latent
            ]
            dots = {
                (head, offset): kernel.variable(0.0, F32 * self.register_lanes)
                for head in heads
                for offset in offsets
            }
            with kernel.loop(0, self.op.paging.head_dim) as d:
                # Over this loop, the prefetches cover the values that step 3 will read.
                for values in value_runs:
                    workgroup.prefetch(sequence.cache, values.offset + d * LANES)
                queries = [self.queries[head, d] for head in heads]
                for offset in offsets:
                    keys = run.load(d, offset, self.register_lanes)
                    for head in heads:
                        dot = dots[head, offset]
                        dot.set(workgroup.fma(keys, queries[head], dot))
            tile_scores = self.scores.starting_at(0, position - span_start)
            for (head, offset), dot in dots.items():
                tile_scores[head, offset] = run.scaled(dot, offset)

    def _softmax(self, start: Value, stop: Value, states: View) -> None:
        """Step 2: turns `scores` into weights, and stores each head's `max` and `sum`.

        `start` and `stop` count from the start of the span.
        """
        workgroup = self.workgroup
        kernel = self.kernel
        with kernel.loop(0, self.num_heads) as head:
            scores = self.scores.at(head)
            lane_max = workgroup.variable(LOWEST)
            lane_sum = workgroup.variable(0.0)
            with kernel.loop(0, stop, LANES) as offset:
                # An unwritten slot may hold anything, even NaN. So a masked score is replaced:
                # adding minus infinity would not do.
                position = workgroup.lane + offset
                is_visible = (position >= start) & (position < stop)
                score = capped(workgroup, self.op, scores.load(offset, lanes=LANES))
                masked = is_visible.where(score, LOWEST)
                scores[offset] = masked
                lane_max.set(masked.max(lane_max))
            span_max = lane_max.reduce(Value.max)
            with kernel.loop(scores.address(0), scores.address(stop), LANES) as address:
                shifted = scores.buffer.load(address, LANES) - span_max
                weights = workgroup.exp(shifted * self.op.softmax_scale)
                scores.buffer[address] = weights
                lane_sum.set(lane_sum + weights)
            span_sum = workgroup.sum(lane_sum)
            state = StoredSoftmaxState(self.op, states.at(head))
            state.max = span_max
            state.sum = span_sum

    def _accumulate_values(
        self, span_start: Value, start: Value, stop: Value, states: View
    ) -> None:
        """Step 3: stores each head's `acc`, for up to `tile_width` dimensions at a time.

        It reads only the visible positions, since even a weight of 0 would pass on a NaN.
        """
        workgroup = self.workgroup
        kernel = self.kernel
        sequence = self.sequence
        head_dim = self.op.paging.head_dim
        page_run = self.page_run
        heads = range(self.num_heads)
        lanes = math.gcd(head_dim, self.register_lanes)
        dims_per_pass = self.tile_width // self.register_lanes * lanes
        for first_dim in range(0, head_dim, dims_per_pass):
            dims = range(first_dim, min(first_dim + dims_per_pass, head_dim), lanes)
            acc = {(head, d): kernel.variable(0.0, F32 * lanes) for head in heads for d in dims}
            with kernel.loop(start // page_run * page_run, stop, page_run) as run_start:
                values = ValueRun(workgroup, sequence, self.kv_head, run_start)
                values.prepare(dims)
                next_span_keys = sequence.keys(self.kv_head, run_start + SPAN)
                first_slot = run_start.max(start) - run_start
                with kernel.loop(first_slot, (stop - run_start).min(page_run)) as slot:
                    position = run_start - span_start + slot
                    weights = [self.scores[head, position] for head in heads]
                    for d in dims:
                        # Prefetch the next span's keys, at the pace at which values are read.
                        if self.prefetches and d * self.op.paging.element_bytes % LINE_BYTES == 0:
                            ahead = next_span_keys.offset + slot * head_dim + d
                            workgroup.prefetch(sequence.cache, ahead)
                        value = values.load(slot, d, lanes)
                        for head in heads:
                            acc[head, d].set(workgroup.fma(value, weights[head], acc[head, d]))
            for (head, d), total in acc.items():
                StoredSoftmaxState(self.op, states.at(head)).acc[d] = total
