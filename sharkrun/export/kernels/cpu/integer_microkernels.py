"""The CPU matmul's inner loops for quantised weights, whose activations are rounded to integers.

Algorithm. Each group of inputs is summed exactly (`dots`), then scaled and added to an f32 total
(`activations.add_group`). There are two loop orders, which give the same bits:

    output-stationary   A few rows' totals stay in registers while the weights pass. The weights
                        are unpacked again for each few rows.
    weight-stationary   A group of both tiles of a pair is unpacked once, and stays in registers
                        while all the band's rows pass. The totals are in memory. It needs
                        AVX-512's 32 registers.

Memory. A band's prepared rows are in the thread's scratch. The weight-stationary loop stores its
codes as [chunk][row], so that it reads in order too.

    codes          i32 [row][chunk][octet][word]
    terms          f32 [chunk][group][term][row]
    initial sums   i32 [chunk][group][row]
"""

import itertools
from collections.abc import Sequence

from sharkrun.export.kernels.common.projection import Band, Projection
from sharkrun.export.kernels.cpu.activations import (
    add_group,
    chunks_of_rows,
    round_chunks,
    sums_start,
)
from sharkrun.export.kernels.cpu.dots import Dots, dots_for
from sharkrun.export.kernels.cpu.microkernels import Microkernel, RegisterTile
from sharkrun.export.kernels.cpu.prefetch import Prefetcher
from sharkrun.export.kernels.cpu.workgroup import LANES, LINE_WORDS, CpuWorkgroup
from sharkrun.export.kernels.dsl.memory import View
from sharkrun.export.kernels.dsl.values import F32, I32, Size, Value, ceil_div
from sharkrun.export.weights.base import CHUNK, TILE
from sharkrun.export.weights.quantise import QuantisedFormat
from sharkrun.export.weights.readers import CpuChunk

_OCTET = 8  # Inputs in each step of the integer loop.
_PASSING_ROWS = (2, 1)  # At a time. With more, stationary weights are spilled from their registers.


class OutputStationaryMicrokernel(Microkernel):
    rounded_together: tuple[int, ...] = (1,)  # Rows at a time, most first.

    def __init__(
        self, workgroup: CpuWorkgroup, job: Projection, format: QuantisedFormat, max_rows: int
    ) -> None:
        # The integer sums need registers too: twice as many where no instruction adds products.
        available = workgroup.num_accumulators * 2 // (3 if workgroup.isa.quad_dot else 6)
        super().__init__(workgroup, job, max(available, 1), max_rows)
        self.format = format
        self.layout = layout = format.layout
        self.start = sums_start(workgroup, format)
        self.octets_per_group = CHUNK // _OCTET // layout.sums_per_chunk
        self._ahead: Prefetcher | None = None
        octet_words = _OCTET * dots_for(workgroup.isa, format).activation.bits // 32
        array = self.kernel.local_array
        chunks = {"row": self.band_size, "chunk": self.matrix.num_chunks}
        self.codes = array(I32, **chunks, octet=CHUNK // _OCTET, word=octet_words)
        groups = {"chunk": self.matrix.num_chunks, "group": layout.sums_per_chunk}
        self.terms = array(F32, **groups, term=layout.num_terms, row=self.band_size)
        self.initial_sums = array(I32, **groups, row=self.band_size)

    def tiles_at_once(self, num_rows: int) -> int:
        # Zen, with its narrower registers, reads one tile faster than two neighbours. Floats cannot
        # afford that: with so few chains of sums, FMA would stall.
        return super().tiles_at_once(num_rows) if self.workgroup.isa.lanes == LANES else 1

    def prepare(self, band: Band) -> None:
        workgroup = self.workgroup
        # Starting a sum at -zero_point * sum(activations) lets the weights stay unsigned.
        zero_point = 0 if workgroup.isa.dots_are_signed else self.format.cpu_zero_point
        for row, height in self.workgroup.strips_of_rows(band.num_rows, self.rounded_together):
            sources = [band.first_row + row + offset for offset in range(height)]
            with chunks_of_rows(workgroup, self.job, sources) as (chunk, values):
                for source in sources if height > 1 else ():  # The next rows.
                    for line in range(0, CHUNK, LINE_WORDS):
                        ahead = self.job.x.by_rows().starting_at(source, chunk * CHUNK)
                        ahead.prefetch(height, line)
                words, scales, sums = round_chunks(workgroup, self.format, values)
                for offset, own in enumerate(words):
                    self.codes.starting_at(row, chunk)[offset, 0, 0, 0] = own
                for group, totals in enumerate(sums):
                    self.initial_sums[chunk, group, row] = self.start - totals * zero_point
                    self.terms[chunk, group, 0, row] = scales
                    if self.format.has_offsets:
                        self.terms[chunk, group, 1, row] = totals.to(F32) * scales

    def multiply_pair(self, first_tile: Value, num_rows: Value, sums: View) -> None:
        if self.workgroup.isa.lanes == LANES:
            tile_words = self.matrix.tile_words
            num_steps = num_rows // self.heights[0] * self.matrix.num_chunks
            start = (first_tile + 2) * tile_words
            self._ahead = Prefetcher(self.kernel, self.weights, start, 2 * tile_words, num_steps)
        super().multiply_pair(first_tile, num_rows, sums)

    def multiply(
        self, first_row: Value, num_rows: int, tiles: list[Value], are_distant: bool
    ) -> RegisterTile:
        totals = self._zeros(num_rows, len(tiles))
        with self.kernel.loop(0, self.matrix.num_chunks) as index:
            chunks = self._chunks(tiles, index)
            if self._ahead and num_rows == self.heights[0]:
                self._ahead.step()
            else:
                self._prefetch(chunks, index, are_distant)
            for group in range(self.layout.sums_per_chunk):
                dots = self._start_dots(first_row, num_rows, len(tiles), index, group)
                first = group * self.octets_per_group
                with self.kernel.loop(first, first + self.octets_per_group) as octet:
                    weights = [chunk.octet(octet) for chunk in chunks]
                    dots.add(weights, self._octets(first_row, num_rows, index, octet))
                weight_terms = [chunk.terms(group) for chunk in chunks]
                self._add_group(totals, dots, weight_terms, first_row, index, group)
        return totals

    def _chunks(self, tiles: Sequence[Value], index: Value) -> list[CpuChunk]:
        starts = [tile * self.matrix.tile_words for tile in tiles]
        return [CpuChunk(self.format, self.workgroup, self.weights, at, index) for at in starts]

    def _prefetch(self, chunks: list[CpuChunk], index: Value, are_distant: bool) -> None:
        """Prefetches a chunk's worth of each tile, some way ahead of these chunks."""
        mean_words = ceil_div(self.layout.block_words, self.layout.chunks_per_block)
        distance = self._prefetch_distance(index * mean_words, len(chunks), are_distant)
        level = self.workgroup.isa.prefetch_level if are_distant else 1
        for offset, chunk in itertools.product(range(0, mean_words, LINE_WORDS), chunks):
            self.weights.prefetch(chunk.start + distance + offset, level)

    def _start_dots(
        self, first_row: Value, num_rows: int, num_tiles: int, index: Value, group: int
    ) -> Dots:
        initial_sums = self.initial_sums.at(index, group).starting_at(first_row)
        initials = [initial_sums[row] for row in range(num_rows)]
        kind = dots_for(self.workgroup.isa, self.format, num_rows)
        return kind(self.workgroup, self.format, initials, num_tiles)

    def _octets(self, first_row: Value, num_rows: int, index: Value, octet: Size) -> list[View]:
        """Gives each row's words for one octet of a chunk."""
        codes = self.codes.starting_at(first_row, index, octet)
        return [codes.at(row, 0, 0) for row in range(num_rows)]

    def _add_group(
        self,
        totals: RegisterTile,
        dots: Dots,
        weight_terms: list[list[Value]],
        first_row: Value,
        index: Value,
        group: int,
    ) -> None:
        terms = self.terms.at(index, group).starting_at(0, first_row)
        for row, row_totals in enumerate(totals):
            row_terms = [terms[term, row] for term in range(self.layout.num_terms)]
            for tile, total in enumerate(row_totals):
                sums = dots.total(row, tile)
                add_group(self.workgroup, total, sums, self.start, weight_terms[tile], row_terms)


class WeightStationaryMicrokernel(OutputStationaryMicrokernel):
    """Multiplies pairs with stationary weights. A single row's streams still use `multiply`."""

    rounded_together = (8, 1)

    def prepare(self, band: Band) -> None:
        size = self.codes.strides["chunk"]
        strides = self.codes.strides | {"row": size, "chunk": band.num_rows * size}
        self.codes = self.codes.buffer.strided(**strides)
        self._band = band
        super().prepare(band)

    def multiply_pair(self, first_tile: Value, num_rows: Value, sums: View) -> None:
        with self.kernel.loop(0, num_rows) as row:
            for side in (0, 1):
                sums[row, side, 0] = self.kernel.constant(0.0, F32 * TILE)
        with self.kernel.loop(0, self.matrix.num_chunks) as index:
            chunks = self._chunks([first_tile, first_tile + 1], index)
            self._prefetch(chunks, index, are_distant=False)
            self._prefetch_outputs(first_tile, index)
            for group in range(self.layout.sums_per_chunk):
                self._pass_rows(chunks, index, group, num_rows, sums)

    def _prefetch_outputs(self, first_tile: Value, index: Value) -> None:
        """Asks for one chunk's share of the lines that the pair's epilogue reads and writes.

        Rows are too far apart for the hardware to do it.
        """
        band = self._band
        num_lines = 1 if self.matrix.gated else 2
        column = (first_tile - band.first_tile) // 2 * (num_lines * TILE)
        with self.kernel.loop(index, band.num_rows, self.matrix.num_chunks) as row:
            start = (band.first_row + row) * self.matrix.outputs + column
            for buffer in filter(None, (self.job.out, self.job.residual)):
                for line in range(num_lines):
                    buffer.prefetch(start + line * TILE, level=2)

    def _pass_rows(
        self, chunks: list[CpuChunk], index: Value, group: int, num_rows: Value, sums: View
    ) -> None:
        """Unpacks one group of the pair, and adds its products to every row's sums."""
        first = group * self.octets_per_group
        octets = range(first, first + self.octets_per_group)
        weights = {octet: [chunk.octet(octet) for chunk in chunks] for octet in octets}
        weight_terms = [chunk.terms(group) for chunk in chunks]
        for first_row, height in self.workgroup.strips_of_rows(num_rows, _PASSING_ROWS):
            dots = self._start_dots(first_row, height, len(chunks), index, group)
            for octet in octets:
                dots.add(weights[octet], self._octets(first_row, height, index, octet))

            stored = [sums.starting_at(first_row).at(row) for row in range(height)]
            totals = [
                [self.kernel.variable(row.load(side, 0, lanes=TILE)) for side in (0, 1)]
                for row in stored
            ]
            self._add_group(totals, dots, weight_terms, first_row, index, group)
            for row, row_totals in zip(stored, totals, strict=True):
                for side, total in enumerate(row_totals):
                    row[side, 0] = total
