"""Bidirectional attention on a GPU: FlashAttention over keys and values that are in no cache.

A workgroup of 128 threads keeps a tile of up to 32 queries in shared memory, and takes the keys in
spans of 128:

    1. scores[key, query] = K @ Q                             a matmul
    2. The online softmax turns the scores into probs         a thread for each query and 16 keys
    3. acc[dim, query] = acc * rescale + V.T @ probs          a matmul

Keys and values are the A operand of `gpu/matrix.py`, and are rounded on their way to registers.
The output is acc / sum. `common/bidirectional.py` has the tensors' layouts.

    shared      queries, probs    `Panel`s
                scores            [key][query]      f32, padded against bank conflicts
                per chunk         [chunk][query]    each 16 keys' max, and at the end their sum
                max, rescale      [query]
    registers   acc, and a running sum for each chunk and query
"""

import math

from sharkrun.export.kernels.common.bidirectional import QueryTile
from sharkrun.export.kernels.dsl.memory import Buffer, View
from sharkrun.export.kernels.dsl.values import F32, INDEX, Value, ceil_div
from sharkrun.export.kernels.dsl.workgroup import LOWEST
from sharkrun.export.kernels.gpu.matrix import ROWS, MatrixUnit, Panel, Words, choose
from sharkrun.export.kernels.gpu.workgroup import GpuWorkgroup, fold
from sharkrun.export.ops import AttendBidirectional

THREADS = 128
_SPAN = 128
_CHUNK = 16  # How many keys one thread takes in the softmax.
_NUM_CHUNKS = _SPAN // _CHUNK


def attend(
    workgroup: GpuWorkgroup,
    op: AttendBidirectional,
    qkv: Buffer,
    rows: Buffer,
    bias: Buffer | None,
    out: Buffer,
) -> None:
    instruction, operands = choose(workgroup.target, op.operands)
    # Shared memory holds this many queries of up to 128 dimensions, and half as many of twice that.
    size = (16 if operands == "f32" else 32) >> ((op.head_dim - 1) // 128).bit_length()
    size = max(size, instruction.columns)
    tile = QueryTile(workgroup, op, qkv, rows, size)
    with workgroup.kernel.when(tile.num_queries > 0):
        _Attention(workgroup, op, tile, size, bias).compute(out)


class _Attention:
    """One workgroup. A `query` counts from the start of the tile."""

    def __init__(
        self,
        workgroup: GpuWorkgroup,
        op: AttendBidirectional,
        tile: QueryTile,
        size: int,
        bias: Buffer | None,
    ) -> None:
        self.workgroup = workgroup
        self.kernel = kernel = workgroup.kernel
        self.op = op
        self.tile = tile
        self.size = size
        self.bias = bias
        self.unit = unit = MatrixUnit(workgroup, op.operands)
        instruction = unit.instruction
        # A step of a matmul covers `step` of the summed axis, of which a thread loads `run`.
        self.run = max(8, instruction.num_words * unit.per_word)
        self.step = self.run * instruction.num_parts
        self.padded_dim = ceil_div(op.head_dim, self.step) * self.step

        # Where each fragment starts. The waves take turns at keys and at dimensions.
        all_rows = unit.num_waves * ROWS
        self.query_fragments = range(0, size, instruction.columns)
        self.key_fragments = [unit.wave * ROWS + at for at in range(0, _SPAN, all_rows)]
        self.dim_fragments = [unit.wave * ROWS + at for at in range(0, op.head_dim, all_rows)]

        self.queries = Panel(unit, size, self.padded_dim)
        self.probs = Panel(unit, size, _SPAN)
        bank_padding = 8 if instruction.columns == 8 else 1
        self.scores = kernel.local_array(F32, key=_SPAN, query=size + bank_padding)
        self.per_chunk = kernel.local_array(F32, chunk=_NUM_CHUNKS, query=size)
        self.max = kernel.local(size, F32)
        self.rescale = kernel.local(size, F32)
        self.acc = unit.zeros(len(self.dim_fragments), len(self.query_fragments))
        # An item is one chunk of one query. A thread has a sum for each of its items.
        self.num_items = _NUM_CHUNKS * size
        self.sums = [kernel.variable(0.0) for _ in range(ceil_div(self.num_items, THREADS))]

    def compute(self, out: Buffer) -> None:
        workgroup = self.workgroup
        self._start()
        workgroup.barrier()
        with self.kernel.loop(self.tile.first_key, self.tile.stop_key, _SPAN) as span_start:
            self._score(span_start)
            workgroup.barrier()
            self._softmax()
            workgroup.barrier()
            self._accumulate_values(span_start)
        self._finish(out)

    def _start(self) -> None:
        runs_per_query = self.padded_dim // self.run
        for item in self.workgroup.distribute(self.size * runs_per_query):
            query = item // runs_per_query
            first_dim = item % runs_per_query * self.run
            words = self._load_dims(self.tile.query(query.to(INDEX)), first_dim)
            self.queries.write(query, first_dim, words)
        for query in self.workgroup.distribute(self.size):
            # Above LOWEST, so that a masked score gets no weight even if a whole span is masked.
            self.max[query] = LOWEST / 2

    def _score(self, span_start: Value) -> None:
        """Step 1. It also scales the scores, and applies the bias and the mask."""
        unit = self.unit
        tile = self.tile
        keys = [
            [tile.key(span_start + (first + row).to(INDEX)) for row in unit.rows]
            for first in self.key_fragments
        ]
        dots = unit.zeros(len(self.key_fragments), len(self.query_fragments))
        with self.kernel.loop(0, self.padded_dim, self.step) as step_start:
            d = step_start + unit.part * self.run
            a = [[self._load_dims(key, d) for key in fragment] for fragment in keys]
            unit.multiply(a, self._load_b(self.queries, d), dots)
        for (i, j), registers in dots.items():
            for dot, (row, column) in zip(registers, unit.places, strict=True):
                key = self.key_fragments[i] + row
                query = column + self.query_fragments[j]
                distance = query - key + (tile.first_query - span_start)
                bias = tile.bias_at(self.bias, distance) if self.bias else 0.0
                score = self.workgroup.fma(dot, self.op.softmax_scale, bias)
                is_visible = key < tile.stop_key - span_start
                if self.op.window:
                    is_visible &= (distance <= self.op.window) & (distance >= -self.op.window)
                self.scores[key, query] = is_visible.where(score, LOWEST)

    def _softmax(self) -> None:
        """Step 2: fills `probs` and `rescale`, and updates the running max and sums."""
        workgroup = self.workgroup
        for item in workgroup.distribute(self.num_items):
            self.per_chunk.buffer[item] = fold(self._scores_of(item), Value.max)
        workgroup.barrier()
        for query in workgroup.distribute(self.size):
            old_max = self.max[query]
            new_max = fold([*self._all_chunks(query), old_max], Value.max)
            self.max[query] = new_max
            self.rescale[query] = workgroup.exp(old_max - new_max)
        workgroup.barrier()
        for index, item in enumerate(workgroup.distribute(self.num_items)):
            query = item % self.size
            new_max = self.max[query]
            probs = [workgroup.exp(score - new_max) for score in self._scores_of(item)]
            total = self.sums[index]
            total.set(workgroup.fma(total, self.rescale[query], fold(probs, Value.__add__)))
            self.probs.write(query, item // self.size * _CHUNK, self.unit.pack(probs))

    def _accumulate_values(self, span_start: Value) -> None:
        """Step 3. Past the last key, probs of 0 meet that key's value again."""
        unit = self.unit
        for (_, j), registers in self.acc.items():
            for acc, (_, column) in zip(registers, unit.places, strict=True):
                acc.set(acc * self.rescale[column + self.query_fragments[j]])
        num_keys = (self.tile.stop_key - span_start).min(_SPAN)
        with self.kernel.loop(0, num_keys, self.step) as step_start:
            first_key = step_start + unit.part * self.run
            start = span_start + first_key.to(INDEX)
            values = [self.tile.value(start + n) for n in range(self.run)]
            a = [
                [self._load_values(values, first + row) for row in unit.rows]
                for first in self.dim_fragments
            ]
            unit.multiply(a, self._load_b(self.probs, first_key), self.acc)

    def _finish(self, out: Buffer) -> None:
        workgroup = self.workgroup
        for index, item in enumerate(workgroup.distribute(self.num_items)):
            self.per_chunk.buffer[item] = self.sums[index]
        workgroup.barrier()
        totals = self.max  # Its memory is free by now.
        for query in workgroup.distribute(self.size):
            totals[query] = fold(self._all_chunks(query), Value.__add__)
        workgroup.barrier()
        for (i, j), registers in self.acc.items():
            for acc, (row, column) in zip(registers, self.unit.places, strict=True):
                d = self.dim_fragments[i] + row
                query = column + self.query_fragments[j]
                with self.kernel.when((query < self.tile.num_queries) & (d < self.op.head_dim)):
                    self.tile.output(out, query.to(INDEX))[d] = acc / totals[query]

    def _scores_of(self, item: Value) -> list[Value]:
        chunk = self.scores.starting_at(item // self.size * _CHUNK, item % self.size)
        return [chunk[key, 0] for key in range(_CHUNK)]

    def _all_chunks(self, query: Value) -> list[Value]:
        return [self.per_chunk[chunk, query] for chunk in range(_NUM_CHUNKS)]

    def _load_dims(self, head: View, first_dim: Value) -> Words:
        """Loads and rounds a run of a query's or a key's dimensions, with zeros past its end."""
        head_dim = self.op.head_dim
        lanes = math.gcd(head_dim, 4)
        numbers = []
        for offset in range(0, self.run, lanes):
            d = first_dim + offset
            address = head.address(d.min(head_dim - lanes))
            loaded = self.workgroup.load_run(head.buffer, address, lanes, lanes)
            if head_dim < self.padded_dim:
                loaded = [(d < head_dim).where(number, 0.0) for number in loaded]
            numbers += loaded
        return self.unit.pack(numbers)

    def _load_values(self, values: list[View], d: Value) -> Words:
        """Loads and rounds one dimension of a run of values."""
        d = d.min(self.op.head_dim - 1)
        return self.unit.pack([value[d] for value in values])

    def _load_b(self, panel: Panel, start: Value) -> list[Words]:
        columns = (self.unit.column + first for first in self.query_fragments)
        return [panel.read(column, start, self.run) for column in columns]
