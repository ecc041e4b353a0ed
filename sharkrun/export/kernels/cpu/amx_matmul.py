"""The matmul's inner loops on AMX: a band of rows, 16 at a time, times a pair of weight tiles.

Algorithm.

    bf16 weights        Their layout is AMX's own. Activations are rounded to bf16, and the sums
                        stay in AMX's registers. Even one row goes this way, to get the same bits.
    quantised weights   A tile is first unpacked to signed bytes in scratch. AMX sums each group
                        exactly, and vector code scales the sums. The bits are those of the
                        vector microkernel, which is faster for a few rows.

While it multiplies, it prefetches the next weights, so that reading them takes no time of its own.

Memory. A *strip* is 16 rows of the band. These are in the thread's scratch:

    activations      i32 [strip][chunk][row][word]
    their terms      f32 [strip][group][term][row]
    unpacked tile    i32 [group][four inputs][column], and f32 [group][term][column]
    sums             f32 [row of the band][tile of the pair][column]
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from sharkrun.export.kernels.common.projection import Band, Projection
from sharkrun.export.kernels.cpu import amx
from sharkrun.export.kernels.cpu.activations import (
    add_group,
    chunks_of_rows,
    round_chunks,
)
from sharkrun.export.kernels.cpu.amx import ROWS, Amx
from sharkrun.export.kernels.cpu.prefetch import Prefetcher
from sharkrun.export.kernels.cpu.workgroup import CpuWorkgroup
from sharkrun.export.kernels.dsl.builder import Variable
from sharkrun.export.kernels.dsl.values import F32, I32, Size, Value, ceil_div
from sharkrun.export.weights.base import CHUNK, TILE
from sharkrun.export.weights.floats import BFloat16
from sharkrun.export.weights.quantise import QuantisedFormat
from sharkrun.export.weights.readers import QUAD, CpuChunk

_MAX_BAND_ROWS = 128
_BAND_BYTES = 1 << 20  # Of activations, which should stay in the L2 cache.
_VECTOR_ROWS = 16  # Up to so many, the vector microkernel multiplies quantised weights faster.


class AmxMultiplier(ABC):
    """Fills `sums` for one pair of tiles after another."""

    min_rows = 1  # Shorter bands are left to a vector microkernel.

    def __init__(self, workgroup: CpuWorkgroup, job: Projection, input_bytes: int) -> None:
        self.workgroup = workgroup
        self.kernel = workgroup.kernel
        self.job = job
        self.matrix = job.matrix
        (self.weights,) = job.shards
        fitting = _BAND_BYTES // (input_bytes * self.matrix.padded_inputs) // (2 * ROWS) * 2 * ROWS
        self.band_size = min(max(fitting, 2 * ROWS), _MAX_BAND_ROWS)
        self.chunk_words = CHUNK * input_bytes // 4  # Of one row.
        self.activations = self.kernel.local_array(
            I32,
            strip=self.band_size // ROWS,
            chunk=self.matrix.num_chunks,
            row=ROWS,
            word=self.chunk_words,
        )
        self.sums = self.kernel.local_array(F32, row=self.band_size, side=2, column=TILE)

    @property
    @abstractmethod
    def depth_bytes(self) -> int:
        """How much of a row each instruction takes."""

    @abstractmethod
    def _store_chunk(self, strip: Value, row: Value, chunk: Value, x: Value) -> None:
        """Rounds a chunk of a row, and stores it."""

    @abstractmethod
    def multiply_pair(self, unit: Amx, first_tile: Value, num_strips: Value) -> None: ...

    def prepare(self, band: Band) -> None:
        """Fills the band from x, and the rest of its last strip with zeros."""
        kernel = self.kernel
        with (
            kernel.loop(0, band.num_rows) as row,
            chunks_of_rows(self.workgroup, self.job, [band.first_row + row]) as (chunk, (x,)),
        ):
            self._store_chunk(row // ROWS, row % ROWS, chunk, x)
        with (
            kernel.loop(band.num_rows, ceil_div(band.num_rows, ROWS) * ROWS) as row,
            kernel.loop(0, self.matrix.num_chunks) as chunk,
        ):
            self._store_chunk(row // ROWS, row % ROWS, chunk, kernel.constant(0.0, F32 * CHUNK))


class _BFloat16Multiplier(AmxMultiplier):
    depth_bytes = amx.ROW_BYTES

    def __init__(self, workgroup: CpuWorkgroup, job: Projection) -> None:
        super().__init__(workgroup, job, input_bytes=2)

    def _store_chunk(self, strip: Value, row: Value, chunk: Value, x: Value) -> None:
        self.activations[strip, chunk, row, 0] = self.workgroup.to_bf16(x).view(I32)

    def multiply_pair(self, unit: Amx, first_tile: Value, num_strips: Value) -> None:
        tile_words = self.matrix.tile_words
        num_steps = ceil_div(num_strips, 2) * self.matrix.num_chunks
        ahead = [
            Prefetcher(
                self.kernel,
                self.weights,
                (first_tile + 2 + side) * tile_words,
                tile_words,
                num_steps,
            )
            for side in (0, 1)
        ]
        with self.kernel.loop(0, num_strips // 2 * 2, 2) as strip:
            self._multiply_strips(unit, first_tile, [strip, strip + 1], ahead)
        with self.kernel.when(num_strips % 2 == 1):
            self._multiply_strips(unit, first_tile, [num_strips - 1], ahead)

    def _multiply_strips(
        self, unit: Amx, first_tile: Value, strips: list[Value], ahead: list[Prefetcher]
    ) -> None:
        num_chunks = self.matrix.num_chunks
        weights = self.weights.shaped(tile=None, chunk=num_chunks, pair=CHUNK // 2, column=TILE)
        registers = amx.SUMS[: 2 * len(strips)]
        for register in registers:
            unit.zero(register)
        with self.kernel.loop(0, num_chunks) as chunk:
            for register in registers:
                index, side = divmod(register, 2)
                if side == 0:
                    unit.load(amx.A[index], self.activations.at(strips[index], chunk))
                if index == 0:
                    unit.load(amx.B[side], weights.at(first_tile + side, chunk))
                unit.multiply_bf16(register, amx.A[index], amx.B[side])
            for each in ahead:
                each.step()
        for register in registers:
            index, side = divmod(register, 2)
            start = self.sums.address(strips[index] * ROWS, side)
            unit.store(register, self.sums.buffer.strided(start, row=2 * TILE, column=1))


class _IntegerMultiplier(AmxMultiplier):
    min_rows = _VECTOR_ROWS + 1

    def __init__(self, workgroup: CpuWorkgroup, job: Projection, format: QuantisedFormat) -> None:
        super().__init__(workgroup, job, input_bytes=1)
        self.format = format
        self.layout = layout = format.layout
        self.num_groups = self.matrix.num_chunks * layout.sums_per_chunk
        array = self.kernel.local_array
        terms = {"group": self.num_groups, "term": layout.num_terms}
        self.row_terms = array(F32, strip=self.band_size // ROWS, **terms, row=ROWS)
        self.weight_terms = array(F32, **terms, column=TILE)
        self.codes = array(I32, group=self.num_groups, quad=self.depth_bytes // QUAD, column=TILE)
        self.group_sums = array(I32, register=len(amx.SUMS), row=ROWS, column=TILE)

    @property
    def depth_bytes(self) -> int:
        return CHUNK // self.layout.sums_per_chunk

    def _store_chunk(self, strip: Value, row: Value, chunk: Value, x: Value) -> None:
        (words,), scale, sums = round_chunks(self.workgroup, self.format, [x])
        self.activations[strip, chunk, row, 0] = words
        for index, total in enumerate(sums):
            terms = self.row_terms.at(strip, chunk * len(sums) + index)
            terms[0, row] = scale
            if self.format.has_offsets:
                terms[1, row] = total.to(F32) * scale

    def multiply_pair(self, unit: Amx, first_tile: Value, num_strips: Value) -> None:
        tile_words = self.matrix.tile_words
        with self.kernel.loop(0, 2) as side:
            start = (first_tile + side) * tile_words
            self._unpack(start)
            num_steps = num_strips * self.num_groups
            ahead = Prefetcher(self.kernel, self.weights, start + tile_words, tile_words, num_steps)
            with self.kernel.loop(0, num_strips) as strip:
                for row, total in enumerate(self._multiply_strip(unit, strip, ahead)):
                    self.sums.starting_at(strip * ROWS, side)[row, 0, 0] = total

    def _unpack(self, tile_start: Value) -> None:
        sums_per_chunk = self.layout.sums_per_chunk
        with self.kernel.loop(0, self.matrix.num_chunks) as index:
            chunk = CpuChunk(self.format, self.workgroup, self.weights, tile_start, index)
            codes = self.codes.at(index * sums_per_chunk)  # Its quads run on into the next group.
            quads = [quad for octet in range(CHUNK // QUAD // 2) for quad in chunk.octet(octet)]
            for at, quad in enumerate(quads):
                codes[at, 0] = (quad - self.format.cpu_zero_point).view(I32)
            for group in range(sums_per_chunk):
                for term, value in enumerate(chunk.terms(group)):
                    self.weight_terms[index * sums_per_chunk + group, term, 0] = value

    def _multiply_strip(self, unit: Amx, strip: Value, ahead: Prefetcher) -> Sequence[Value]:
        """Multiplies group by group, in a pipeline that hides AMX's latency.

        Step n multiplies group n, loads the operands of n + 1, stores the sums of n - 2, and
        scales those of n - 4.
        """
        totals = [self.workgroup.variable(0.0) for _ in range(ROWS)]
        depth = len(amx.SUMS)

        def step(number: int, base: Size = 0) -> None:
            """Emits step `base + number`. `base` is a multiple of the depth."""
            register = number % depth
            if 0 <= number < self.num_groups:
                unit.multiply_bytes(register, amx.A[register % 2], amx.B[register % 2])
            if number + 1 < self.num_groups:
                self._load_group(unit, (number + 1) % depth, strip, base + (number + 1))
                ahead.step()
            if 0 <= number - 2 < self.num_groups:
                stored = (number - 2) % depth
                unit.store(stored, self.group_sums.at(stored))
            if number >= depth:
                self._scale_group(totals, register, strip, base + (number - depth))

        steady_end = max((self.num_groups - 1) // depth * depth, depth)
        for number in range(-1, depth):
            step(number)
        if steady_end > depth:
            with self.kernel.loop(0, steady_end - depth, depth) as base:
                for number in range(depth, 2 * depth):
                    step(number, base)
        for number in range(steady_end, self.num_groups + depth):
            step(number)
        return totals

    def _load_group(self, unit: Amx, register: int, strip: Value, group: Size) -> None:
        sums_per_chunk = self.layout.sums_per_chunk
        rows = self.activations.at(strip, group // sums_per_chunk)
        first_word = register % sums_per_chunk * (self.depth_bytes // 4)
        unit.load(amx.A[register % 2], rows.starting_at(0, first_word))
        unit.load(amx.B[register % 2], self.codes.at(group))
        unit.zero(register)

    def _scale_group(
        self, totals: list[Variable], register: int, strip: Value, group: Size
    ) -> None:
        terms = range(self.layout.num_terms)
        weight_terms = [self.weight_terms.load(group, term, 0, lanes=TILE) for term in terms]
        strip_terms = self.row_terms.at(strip, group)
        for row, total in enumerate(totals):
            sums = self.group_sums.load(register, row, 0, lanes=TILE)
            row_terms = [strip_terms[term, row] for term in terms]
            add_group(self.workgroup, total, sums, 0, weight_terms, row_terms)


def multiplier_for(workgroup: CpuWorkgroup, job: Projection) -> AmxMultiplier | None:
    """Gives the AMX loop for a job, if the CPU has AMX and AMX takes such weights."""
    format = job.matrix.format
    if not workgroup.isa.has_amx:
        return None
    if isinstance(format, QuantisedFormat) and format.has_integer_codes:
        return _IntegerMultiplier(workgroup, job, format)
    return _BFloat16Multiplier(workgroup, job) if isinstance(format, BFloat16) else None
