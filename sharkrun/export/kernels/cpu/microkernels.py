"""The inner loops of the CPU matmul: a few rows times a few weight tiles, summed in registers.

Algorithm. A vector holds one sum for each of a tile's 16 output columns. Each step loads a vector
of weights, broadcasts an activation, and accumulates, so no sum is ever reduced across lanes.

    float weights       FMA in f32, input by input
    FP8 weights         The same, once each is widened to f32 and multiplied by its scale
    bf16 weights        Where the CPU has a bf16 dot product, activations are rounded to bf16 for it
    quantised weights   See `integer_microkernels`

Memory. A band's prepared rows are in the thread's scratch:

    float weights       f32 [row][input]
    bf16 dot product    i32 [row][pair of inputs]
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from sharkrun.bundle.signature import WORKER_MEMORY
from sharkrun.export.kernels.common.projection import Band, Projection
from sharkrun.export.kernels.cpu.activations import chunks_of_rows
from sharkrun.export.kernels.cpu.workgroup import LANES, LINE_WORDS, CpuWorkgroup
from sharkrun.export.kernels.dsl.builder import Variable
from sharkrun.export.kernels.dsl.memory import View
from sharkrun.export.kernels.dsl.values import BF16, F32, I16, I32, INDEX, Value, intrinsic
from sharkrun.export.weights.base import CHUNK, TILE
from sharkrun.export.weights.floats import FloatFormat
from sharkrun.export.weights.numbers import E4M3_OVER_F16
from sharkrun.export.weights.quantise import QuantisedFormat
from sharkrun.export.weights.readers import QUAD, CpuChunk

_TILE_PREFETCH = 1024  # Words ahead, divided between neighbouring tiles that are read together.

RegisterTile = list[list[Variable]]  # [row][tile], each a vector of 16 f32 sums.


class Microkernel(ABC):
    def __init__(
        self, workgroup: CpuWorkgroup, job: Projection, num_accumulators: int, max_rows: int
    ) -> None:
        """`num_accumulators` is how many vectors of sums the inner loop keeps in registers."""
        self.workgroup = workgroup
        self.kernel = workgroup.kernel
        self.job = job
        self.matrix = job.matrix
        (self.weights,) = job.shards  # A CPU's buffers have no limit of size.
        self.num_accumulators = num_accumulators
        # The row counts of the register tiles that get generated, tallest first.
        tallest = min(
            num_accumulators if num_accumulators <= 6 else num_accumulators // 2, max_rows
        )
        self.heights = [tallest, *(height for height in (8, 4, 2, 1) if height < tallest)]
        row_bytes = 4 * self.matrix.padded_inputs
        self.band_size = min(WORKER_MEMORY // 2 // row_bytes, max_rows)

    @abstractmethod
    def prepare(self, band: Band) -> None:
        """Fills the band from its rows of x."""

    @abstractmethod
    def multiply(
        self, first_row: Value, num_rows: int, tiles: list[Value], are_distant: bool
    ) -> RegisterTile:
        """Multiplies rows of the band by whole tiles, which are neighbours or else far apart."""

    def multiply_pair(self, first_tile: Value, num_rows: Value, sums: View) -> None:
        """Fills `sums`, [row, side, column], for a whole band: tall register tiles go first."""
        for first_row, height in self.workgroup.strips_of_rows(num_rows, self.heights):
            num_tiles = self.tiles_at_once(height)
            with self.kernel.loop(0, 2, num_tiles) as side:
                tiles = [first_tile + side + offset for offset in range(num_tiles)]
                totals = self.multiply(first_row, height, tiles, are_distant=False)
                for row, row_totals in enumerate(totals):
                    for offset, total in enumerate(row_totals):
                        sums.starting_at(first_row + row, side)[0, offset, 0] = total

    def tiles_at_once(self, num_rows: int) -> int:
        """How many tiles of a pair to multiply this many rows by together."""
        return 2 if 2 * num_rows <= self.num_accumulators else 1

    def _prefetch_distance(self, offset: Value, num_tiles: int, are_distant: bool) -> Value:
        """How far ahead of this offset in a tile to prefetch.

        Past a tile's end lies its neighbour, so skip the neighbours that are being read already.
        """
        if are_distant:
            return self.kernel.constant(self.workgroup.isa.stream_prefetch, INDEX)
        tile_words = self.matrix.tile_words
        near = self.kernel.constant(_TILE_PREFETCH // num_tiles, INDEX)
        return (offset + near < tile_words).where(near, near + (num_tiles - 1) * tile_words)

    def _zeros(self, num_rows: int, num_tiles: int) -> RegisterTile:
        return [[self.workgroup.variable(0.0) for _ in range(num_tiles)] for _ in range(num_rows)]


class _FloatRowsMicrokernel(Microkernel):
    """Keeps the band's rows as f32."""

    def __init__(
        self, workgroup: CpuWorkgroup, job: Projection, num_accumulators: int, max_rows: int
    ) -> None:
        super().__init__(workgroup, job, num_accumulators, max_rows)
        width = self.matrix.padded_inputs
        self.activations = self.kernel.local_array(F32, row=self.band_size, input=width)

    def prepare(self, band: Band) -> None:
        with (
            self.kernel.loop(0, band.num_rows) as row,
            chunks_of_rows(self.workgroup, self.job, [band.first_row + row]) as (chunk, (x,)),
        ):
            self.activations[row, chunk * CHUNK] = x


class FloatMicrokernel(_FloatRowsMicrokernel):
    def __init__(
        self, workgroup: CpuWorkgroup, job: Projection, format: FloatFormat, max_rows: int
    ) -> None:
        super().__init__(workgroup, job, workgroup.num_accumulators, max_rows)
        self.format = format

    def multiply(
        self, first_row: Value, num_rows: int, tiles: list[Value], are_distant: bool
    ) -> RegisterTile:
        workgroup = self.workgroup
        input_words = self.format.input_words
        sums = self._zeros(num_rows, len(tiles))
        # Two inputs at a time: that is a whole cache line of 16-bit weights.
        with self.kernel.loop(0, self.matrix.padded_inputs, 2) as even:
            distance = self._prefetch_distance(even * input_words, len(tiles), are_distant)
            for step in (0, 1):
                weights = []
                for tile in tiles:
                    at = tile * self.matrix.tile_words + (even + step) * input_words
                    if step * input_words % LINE_WORDS == 0:
                        self.workgroup.prefetch(self.weights, at + distance)
                    weights.append(self.format.cpu_load(workgroup, self.weights, at, step == 1))
                for row, row_sums in enumerate(sums):
                    x = self.activations.starting_at(first_row + row, even)[0, step]
                    for weight, total in zip(weights, row_sums, strict=True):
                        total.set(workgroup.fma(weight, x, total))
        return sums


class Fp8Microkernel(_FloatRowsMicrokernel):
    def __init__(
        self, workgroup: CpuWorkgroup, job: Projection, format: QuantisedFormat, max_rows: int
    ) -> None:
        # Widening the weights takes registers.
        super().__init__(workgroup, job, max(workgroup.num_accumulators * 2 // 3, 1), max_rows)
        self.format = format

    def multiply(
        self, first_row: Value, num_rows: int, tiles: list[Value], are_distant: bool
    ) -> RegisterTile:
        workgroup = self.workgroup
        sums = self._zeros(num_rows, len(tiles))
        starts = [tile * self.matrix.tile_words for tile in tiles]
        with self.kernel.loop(0, self.matrix.num_chunks) as index:
            chunks = [CpuChunk(self.format, workgroup, self.weights, at, index) for at in starts]
            scales = [chunk.terms(0)[0] * E4M3_OVER_F16 for chunk in chunks]
            distance = self._prefetch_distance(chunks[0].start - starts[0], len(tiles), are_distant)
            with self.kernel.loop(0, CHUNK // QUAD) as quad:
                rows = self.activations.starting_at(first_row, index * CHUNK + quad * QUAD)
                for tile, (chunk, scale) in enumerate(zip(chunks, scales, strict=True)):
                    at = chunk.start + quad * TILE
                    workgroup.prefetch(self.weights, at + distance)
                    for offset, value in self._widened(self.weights.load(at, TILE)):
                        weight = value * scale
                        for row, row_sums in enumerate(sums):
                            total = row_sums[tile]
                            total.set(workgroup.fma(weight, rows[row, offset], total))
        return sums

    def _widened(self, line: Value) -> Iterator[tuple[int, Value]]:
        """Takes [column][4 inputs], and yields each input's place and f32 values, by way of f16."""
        pairs = line.view(I16)
        for byte, leading in enumerate((pairs << 8, pairs)):
            values = self.workgroup.widen(leading.shift_signed(1) & 0xBF80, "f16")
            for half in (0, 1):
                yield 2 * half + byte, values.shuffle(range(half, 2 * TILE, 2))


class BFloat16Microkernel(Microkernel):
    def __init__(self, workgroup: CpuWorkgroup, job: Projection, max_rows: int) -> None:
        super().__init__(workgroup, job, workgroup.num_accumulators, max_rows)
        self.num_pairs = self.matrix.padded_inputs // 2
        self.activations = self.kernel.local_array(I32, row=self.band_size, pair=self.num_pairs)

    def prepare(self, band: Band) -> None:
        with (
            self.kernel.loop(0, band.num_rows) as row,
            chunks_of_rows(self.workgroup, self.job, [band.first_row + row]) as (chunk, (x,)),
        ):
            self.activations[row, chunk * (CHUNK // 2)] = self.workgroup.to_bf16(x).view(I32)

    def multiply(
        self, first_row: Value, num_rows: int, tiles: list[Value], are_distant: bool
    ) -> RegisterTile:
        sums = self._zeros(num_rows, len(tiles))
        with self.kernel.loop(0, self.num_pairs) as pair:
            distance = self._prefetch_distance(pair * TILE, len(tiles), are_distant)
            weights = []
            for tile in tiles:
                at = tile * self.matrix.tile_words + pair * TILE
                self.workgroup.prefetch(self.weights, at + distance)
                weights.append(self.weights.load(at, TILE).view(BF16))
            for row, row_sums in enumerate(sums):
                x = self.activations.starting_at(first_row, pair)[row, 0].splat(LANES).view(BF16)
                for weight, total in zip(weights, row_sums, strict=True):
                    total.set(intrinsic(self.workgroup.isa.bf16_dot, total.type, total, weight, x))
        return sums
