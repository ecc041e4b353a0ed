"""Bidirectional attention on a CPU: FlashAttention, with a vector's lanes along queries.

A workgroup transposes its tile of up to 48 queries, and takes the keys in spans of 64:

    1. score[key][query] = sum over d of k[key][d] * q[d][query]
    2. The online softmax turns the scores into weights, and updates each query's max and sum.
    3. acc[d][query] = acc[d][query] * rescale + sum over keys of v[key][d] * weight[key][query]

In f32, keys and values are broadcast from where the projection left them, so they are never packed.
No step sums across lanes, and a head may have any size. The output is acc / sum, transposed back.

A bf16 dot product takes two terms of a sum at once. For it, the operands are rounded and packed as
words: two dimensions to a word in step 1, and two keys in step 3.

`common/bidirectional.py` has the tensors' layouts. The three arrays above are in scratch.
"""

import math
from collections.abc import Iterator, Sequence

from sharkrun.export.compiler.targets import InstructionSet
from sharkrun.export.kernels.common.bidirectional import QueryTile
from sharkrun.export.kernels.common.elementary import exp2
from sharkrun.export.kernels.cpu.workgroup import LANES, LINE_WORDS, CpuWorkgroup
from sharkrun.export.kernels.dsl.builder import Variable
from sharkrun.export.kernels.dsl.memory import Buffer, View
from sharkrun.export.kernels.dsl.values import (
    BF16,
    F32,
    I32,
    Value,
    ceil_div,
    concatenate,
    intrinsic,
)
from sharkrun.export.kernels.dsl.workgroup import LOWEST, Strip
from sharkrun.export.ops import AttendBidirectional

_SPAN = 64
_LEAST_EXPONENT = -125.0


def rounds_to_bf16(isa: InstructionSet, op: AttendBidirectional) -> bool:
    """Beside AMX it stays f32, since only Zen has been timed with the bf16 dot product."""
    return op.operands != "f32" and bool(isa.bf16_dot) and not isa.has_amx


def attend(
    workgroup: CpuWorkgroup,
    op: AttendBidirectional,
    qkv: Buffer,
    rows: Buffer,
    bias: Buffer | None,
    out: Buffer,
) -> None:
    kind = _BFloat16Attention if rounds_to_bf16(workgroup.isa, op) else _Attention
    kind(workgroup, op, qkv, rows, bias).compute(out)


class _Attention:
    """One workgroup. A `column` is the index of a vector's first query in the tile."""

    word = F32
    terms_per_word = 1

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
        self.head_words = ceil_div(op.head_dim, self.terms_per_word)
        self.padded_words = ceil_div(self.head_words, LANES) * LANES
        self.queries = kernel.local_array(self.word, word=self.padded_words, query=size)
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
                weights = self._weights(num_keys)
                values = self._values(span_start, num_keys)
                num_words = ceil_div(num_keys, self.terms_per_word)
                for columns in self._each_width():
                    self._accumulate(weights, values, num_words, columns)
            self._finish(out)

    def _each_width(self) -> Iterator[range]:
        """Emits the body for each number of vectors that a tile may fill. One of them runs."""
        for width in range(LANES, self.size + 1, LANES):
            with self.kernel.when(ceil_div(self.tile.num_queries, LANES) == width // LANES):
                yield range(0, width, LANES)

    def _start(self) -> None:
        """Scales and transposes the queries, and clears their softmax states."""
        zeros = self.kernel.constant(0.0, F32 * LANES)
        with self.kernel.loop(0, self.tile.num_queries, LANES) as column:
            # Above LOWEST, so that a masked score gets no weight even if a whole span is masked.
            self.max[column] = zeros + LOWEST / 2
            self.sum[column] = zeros
            with self.kernel.loop(0, self.op.head_dim) as d:
                self.acc[d, column] = zeros
            with self.kernel.loop(0, self.padded_words, LANES) as first:
                queries = [self._query(self.tile.query(column + n), first) for n in range(LANES)]
                for offset, vector in enumerate(_transposed(queries)):
                    self.queries[first + offset, column] = vector

    def _query(self, query: View, first_word: Value) -> Value:
        """Reads and scales a vector of a query's words."""
        vectors = []
        for strip in self._strips(first_word):
            query.prefetch(strip.start + self.op.head_dim)  # This thread may take the next head.
            vectors.append(self.workgroup.read(query, strip) * self.op.softmax_scale)
        return self._as_words(vectors)

    def _strips(self, first_word: Value) -> Iterator[Strip]:
        """Yields the strips of a head's dimensions that make a vector of words."""
        head_dim = self.op.head_dim
        for offset in range(0, self.terms_per_word * LANES, LANES):
            start = first_word * self.terms_per_word + offset
            index = self.workgroup.lane + start
            is_padded = head_dim != self.padded_words * self.terms_per_word
            yield Strip(start, index, index < head_dim if is_padded else None)

    def _as_words(self, vectors: list[Value]) -> Value:
        return vectors[0]

    def _keys(self, tokens: list[Value]) -> list[View]:
        """Gives each token's key, as words."""
        return [self.tile.key(token) for token in tokens]

    def _weights(self, num_keys: Value) -> View:
        """Gives the span's weights, as [word][query]."""
        return self.scores

    def _values(self, span_start: Value, num_keys: Value) -> View:
        """Gives the span's values, as [word][dim]."""
        first = self.tile.value(span_start)
        return first.buffer.strided(first.offset, key=first.buffer.fixed(1), dim=1)

    def _add_products(self, total: Variable, words: Value, word: Value) -> None:
        total.set(self.workgroup.fma(words, word, total))

    def _score(self, span_start: Value, num_keys: Value, columns: range) -> None:
        """Step 1."""
        workgroup = self.workgroup
        with self.kernel.loop(0, num_keys, self.height) as first:
            tokens = [span_start + first + n for n in range(self.height)]
            for token in tokens:  # Tokens are too far apart for the hardware to prefetch.
                for ahead in (self.tile.key(token + self.height), self.tile.value(token)):
                    for line in range(0, self.op.head_dim, LINE_WORDS):
                        ahead.prefetch(line)
            keys = self._keys(tokens)
            dots = [[workgroup.variable(0.0) for _ in columns] for _ in keys]
            with self.kernel.loop(0, self.head_words) as at:
                queries = [self.queries.load(at, column, lanes=LANES) for column in columns]
                for key, key_dots in zip(keys, dots, strict=True):
                    word = key[at]
                    for dot, query in zip(key_dots, queries, strict=True):
                        self._add_products(dot, query, word)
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
                weight = self._weight(self.scores.load(key, column, lanes=LANES) - new_max)
                self.scores[key, column] = weight
                span_sum.set(span_sum + weight)
            rescale = self._weight(old_max - new_max)
            self.rescale[column] = rescale
            self.max[column] = new_max
            self.sum[column] = workgroup.fma(self.sum.load(column, LANES), rescale, span_sum)

    def _weight(self, below_max: Value) -> Value:
        """Returns e**below_max. That is exactly 0 for a masked score."""
        exponent = below_max * math.log2(math.e)
        return (exponent >= _LEAST_EXPONENT).where(exp2(self.workgroup, exponent), 0.0)

    def _accumulate(self, weights: View, values: View, num_words: Value, columns: range) -> None:
        """Step 3."""
        kernel = self.kernel
        height = next(n for n in range(self.height, 0, -1) if self.op.head_dim % n == 0)
        with kernel.loop(0, self.op.head_dim, height) as first_dim:
            stored = self.acc.starting_at(first_dim)
            rescales = {column: self.rescale.load(column, LANES) for column in columns}
            acc = {
                (d, column): kernel.variable(stored.load(d, column, lanes=LANES) * rescales[column])
                for d in range(height)
                for column in columns
            }
            with kernel.loop(0, num_words) as at:
                vectors = {column: weights.load(at, column, lanes=LANES) for column in columns}
                for d in range(height):
                    word = values.starting_at(at, first_dim)[0, d]
                    for column, vector in vectors.items():
                        self._add_products(acc[d, column], vector, word)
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


class _BFloat16Attention(_Attention):
    word = I32
    terms_per_word = 2

    def __init__(
        self,
        workgroup: CpuWorkgroup,
        op: AttendBidirectional,
        qkv: Buffer,
        rows: Buffer,
        bias: Buffer | None,
    ) -> None:
        super().__init__(workgroup, op, qkv, rows, bias)
        array = self.kernel.local_array
        self.keys = array(I32, key=self.height, word=self.padded_words)
        self.weights = array(I32, word=_SPAN // 2, query=self.size)
        self.values = array(I32, word=_SPAN // 2, dim=2 * self.padded_words)

    def _as_words(self, vectors: list[Value]) -> Value:
        return self.workgroup.to_bf16(concatenate(vectors)).view(I32)

    def _keys(self, tokens: list[Value]) -> list[View]:
        with self.kernel.loop(0, self.padded_words, LANES) as first:
            for n, key in enumerate(super()._keys(tokens)):
                vectors = [self.workgroup.read(key, strip) for strip in self._strips(first)]
                self.keys[n, first] = self._as_words(vectors)
        return [self.keys.at(n) for n in range(len(tokens))]

    def _weights(self, num_keys: Value) -> View:
        with self.kernel.loop(0, self.tile.num_queries, LANES) as column:
            with self.kernel.when(num_keys % 2 == 1):
                self.scores[num_keys, column] = self.kernel.constant(0.0, F32 * LANES)
            with self.kernel.loop(0, ceil_div(num_keys, 2)) as at:
                pair = [self.scores.load(at * 2 + n, column, lanes=LANES) for n in (0, 1)]
                self.weights[at, column] = self._paired(pair)
        return self.weights

    def _values(self, span_start: Value, num_keys: Value) -> View:
        workgroup = self.workgroup
        with self.kernel.loop(0, ceil_div(num_keys, 2)) as at:
            pair = [self.tile.value(span_start + at * 2 + n) for n in (0, 1)]
            with workgroup.across(self.op.head_dim) as strip:
                vectors = [workgroup.read(value, strip) for value in pair]
                self.values[at, strip.start] = self._paired(vectors)
        return self.values

    def _paired(self, vectors: list[Value]) -> Value:
        """Makes a word of two vectors' numbers in each lane."""
        lanes = [lane + offset for lane in range(LANES) for offset in (0, LANES)]
        return self.workgroup.to_bf16(concatenate(vectors)).shuffle(lanes).view(I32)

    def _add_products(self, total: Variable, words: Value, word: Value) -> None:
        operands = words.view(BF16), word.splat(LANES).view(BF16)
        total.set(intrinsic(self.workgroup.isa.bf16_dot, total.type, total, *operands))


def _transposed(vectors: Sequence[Value]) -> Sequence[Value]:
    """Transposes 16 vectors of 16, by interleaving the first eight with the others four times."""
    half = LANES // 2
    low = [lane + offset for lane in range(half) for offset in (0, LANES)]
    high = [lane + half for lane in low]
    for _ in range(4):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [a.shuffle(lanes, b) for a, b in pairs for lanes in (low, high)]
    return vectors
