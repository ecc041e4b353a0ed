"""Bidirectional attention on a CPU: FlashAttention in f32, with a vector's lanes along queries.

A workgroup transposes its tile of up to 48 queries, and takes the keys in spans of 64:

    1. score[key][query] = sum over d of k[key][d] * q[d][query]
    2. The online softmax turns the scores into weights, and updates each query's max and sum.
    3. acc[d][query] = acc[d][query] * rescale + sum over keys of v[key][d] * weight[key][query]

Keys and values are broadcast from where the projection left them, so they are never packed, and a
head may have any size. No step sums across lanes. The output is acc / sum, transposed back.

`common/bidirectional.py` has the tensors' layouts. The three arrays above are in scratch.
"""

from collections.abc import Iterator, Sequence

from sharkrun.export.kernels.common.bidirectional import QueryTile
from sharkrun.export.kernels.cpu.workgroup import LANES, LINE_WORDS, CpuWorkgroup
from sharkrun.export.kernels.dsl.memory import Buffer
from sharkrun.export.kernels.dsl.values import F32, Value, ceil_div
from sharkrun.export.kernels.dsl.workgroup import LOWEST
from sharkrun.export.ops import AttendBidirectional

_SPAN = 64


def attend(
    workgroup: CpuWorkgroup,
    op: AttendBidirectional,
    qkv: Buffer,
    rows: Buffer,
    bias: Buffer | None,
    out: Buffer,
) -> None:
    _Attention(workgroup, op, qkv, rows, bias).compute(out)


class _Attention:
    """One workgroup. A `column` is the index of a vector's first query in the tile."""

    def __init__(
        self,
        workgroup: CpuWorkgroup,
        op: AttendBidirectional,
        qkv: Buffer,
        rows: Buffer,
        bias: Buffer | None,
    ) -> None:
        self.workgroup = workgroup
        self.kernel = kernel = workgroup.kernel
        self.op = op
        self.bias = bias
        # A register tile is this many keys or dimensions, by all the tile's vectors of queries.
        self.height = next(n for n in (8, 4, 2, 1) if n <= workgroup.num_accumulators)
        self.size = size = workgroup.num_accumulators // self.height * LANES
        self.tile = QueryTile(workgroup, op, qkv, rows, size)
        padded_dim = ceil_div(op.head_dim, LANES) * LANES
        self.queries = kernel.local_array(F32, dim=padded_dim, query=size)
        self.acc = kernel.local_array(F32, dim=padded_dim, query=size)
        self.scores = kernel.local_array(F32, key=_SPAN, query=size)
        self.max, self.sum, self.rescale = (kernel.local(size, F32) for _ in range(3))
        # For one span: the bias at each distance, from its last key to the tile's first query on.
        self.biases = kernel.local(_SPAN + size, F32)

    def compute(self, out: Buffer) -> None:
        kernel = self.kernel
        tile = self.tile
        with kernel.when(tile.num_queries > 0):
            self._start()
            with kernel.loop(tile.first_key, tile.stop_key, _SPAN) as span_start:
                num_keys = (tile.stop_key - span_start).min(_SPAN)
                for columns in self._each_width():
                    self._score(span_start, num_keys, columns)
                self._softmax(span_start, num_keys)
                for columns in self._each_width():
                    self._accumulate_values(span_start, num_keys, columns)
            self._finish(out)

    def _each_width(self) -> Iterator[range]:
        """Emits the body for each number of vectors that a tile may fill. One of them runs."""
        for width in range(LANES, self.size + 1, LANES):
            with self.kernel.when(ceil_div(self.tile.num_queries, LANES) == width // LANES):
                yield range(0, width, LANES)

    def _start(self) -> None:
        """Scales and transposes the queries, and clears their softmax states."""
        workgroup = self.workgroup
        zeros = self.kernel.constant(0.0, F32 * LANES)
        with self.kernel.loop(0, self.tile.num_queries, LANES) as column:
            # Above LOWEST, so that a masked score gets no weight even if a whole span is masked.
            self.max[column] = zeros + LOWEST / 2
            self.sum[column] = zeros
            with workgroup.across(self.op.head_dim) as strip:
                queries = [workgroup.read(self.tile.query(column + n), strip) for n in range(LANES)]
                for d, vector in enumerate(_transposed(queries)):
                    self.queries[strip.start + d, column] = vector * self.op.softmax_scale
                    self.acc[strip.start + d, column] = zeros

    def _score(self, span_start: Value, num_keys: Value, columns: range) -> None:
        """Step 1."""
        workgroup = self.workgroup
        with self.kernel.loop(0, num_keys, self.height) as first:
            tokens = [span_start + first + n for n in range(self.height)]
            for token in tokens:  # Tokens are too far apart for the hardware to prefetch.
                for ahead in (self.tile.key(token + self.height), self.tile.value(token)):
                    for line in range(0, self.op.head_dim, LINE_WORDS):
                        ahead.prefetch(line)
            keys = [self.tile.key(token) for token in tokens]
            dots = [[workgroup.variable(0.0) for _ in columns] for _ in keys]
            with self.kernel.loop(0, self.op.head_dim) as d:
                queries = [self.queries.load(d, column, lanes=LANES) for column in columns]
                for key, key_dots in zip(keys, dots, strict=True):
                    number = key[d]
                    for dot, query in zip(key_dots, queries, strict=True):
                        dot.set(workgroup.fma(query, number, dot))
            for n, key_dots in enumerate(dots):
                for column, dot in zip(columns, key_dots, strict=True):
                    self.scores.starting_at(first)[n, column] = dot

    def _softmax(self, span_start: Value, num_keys: Value) -> None:
        """Step 2."""
        workgroup = self.workgroup
        kernel = self.kernel
        tile = self.tile
        if self.bias:
            least = tile.first_query - (span_start + num_keys - 1)
            with kernel.loop(0, num_keys + self.size) as at:
                self.biases[at] = tile.bias_at(self.bias, least + at)
        with kernel.loop(0, tile.num_queries, LANES) as column:
            old_max = self.max.load(column, LANES)
            new_max = kernel.variable(old_max)
            with kernel.loop(0, num_keys) as key:
                score = self.scores.load(key, column, lanes=LANES)
                if self.bias:
                    score += self.biases.load(num_keys - 1 - key + column, LANES)
                if self.op.window:
                    distance = workgroup.lane + (tile.first_query + column - span_start - key)
                    score = (distance.math("absi") <= self.op.window).where(score, LOWEST)
                if self.bias or self.op.window:
                    self.scores[key, column] = score
                new_max.set(score.max(new_max))
            span_sum = workgroup.variable(0.0)
            with kernel.loop(0, num_keys) as key:
                weight = workgroup.exp(self.scores.load(key, column, lanes=LANES) - new_max)
                self.scores[key, column] = weight
                span_sum.set(span_sum + weight)
            rescale = workgroup.exp(old_max - new_max)
            self.rescale[column] = rescale
            self.max[column] = new_max
            self.sum[column] = workgroup.fma(self.sum.load(column, LANES), rescale, span_sum)

    def _accumulate_values(self, span_start: Value, num_keys: Value, columns: range) -> None:
        """Step 3."""
        kernel = self.kernel
        height = next(n for n in range(self.height, 0, -1) if self.op.head_dim % n == 0)
        first_value = self.tile.value(span_start)
        row_size = first_value.buffer.fixed(1)
        values = first_value.buffer.strided(first_value.offset, key=row_size, dim=1)
        with kernel.loop(0, self.op.head_dim, height) as first_dim:
            stored = self.acc.starting_at(first_dim)
            rescales = {column: self.rescale.load(column, LANES) for column in columns}
            acc = {
                (d, column): kernel.variable(stored.load(d, column, lanes=LANES) * rescales[column])
                for d in range(height)
                for column in columns
            }
            with kernel.loop(0, num_keys) as key:
                weights = {column: self.scores.load(key, column, lanes=LANES) for column in columns}
                for d in range(height):
                    number = values.starting_at(key, first_dim)[0, d]
                    for column, weight in weights.items():
                        acc[d, column].set(self.workgroup.fma(weight, number, acc[d, column]))
            for place, total in acc.items():
                stored[place] = total

    def _finish(self, out: Buffer) -> None:
        workgroup = self.workgroup
        with self.kernel.loop(0, self.tile.num_queries, LANES) as column:
            inverse = 1.0 / self.sum.load(column, LANES)
            with workgroup.across(self.op.head_dim) as strip:
                acc = self.acc.starting_at(strip.start, column)
                by_dim = [acc.load(d, 0, lanes=LANES) * inverse for d in range(LANES)]
                for n, vector in enumerate(_transposed(by_dim)):
                    with self.kernel.when(column + n < self.tile.num_queries):
                        workgroup.write(self.tile.output(out, column + n), strip, vector)


def _transposed(vectors: Sequence[Value]) -> Sequence[Value]:
    """Transposes 16 vectors of 16, by interleaving the first eight with the others four times."""
    half = LANES // 2
    low = [lane + offset for lane in range(half) for offset in (0, LANES)]
    high = [lane + half for lane in low]
    for _ in range(4):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [a.shuffle(lanes, b) for a, b in pairs for lanes in (low, high)]
    return vectors
