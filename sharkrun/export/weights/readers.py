"""The pieces of kernel that read quantised tiles, whose layouts `quantise` describes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sharkrun.export.kernels.dsl.values import I8, I16, I32, INDEX, Size, Value
from sharkrun.export.weights import numbers
from sharkrun.export.weights.base import CHUNK, RUN, TILE, Read, TileColumn

if TYPE_CHECKING:
    from sharkrun.export.kernels.cpu.workgroup import CpuWorkgroup
    from sharkrun.export.kernels.dsl.memory import Buffer
    from sharkrun.export.kernels.dsl.workgroup import Workgroup
    from sharkrun.export.kernels.gpu.matrix import Words
    from sharkrun.export.kernels.gpu.workgroup import GpuWorkgroup
    from sharkrun.export.weights.quantise import QuantisedFormat

QUAD = 4  # Inputs whose codes fill a word, at a byte each.
_BYTES_WORDS = TILE // 4  # A byte for each column.
_INTEGERS = {8: I8, 16: I16, 32: I32}
_ALL_BYTES = 0x01010101  # Multiplying by this copies a byte into all those of a word.
BOTH_HALVES = 0x10001  # And this copies 16 bits into both halves.


@dataclass(frozen=True)
class CodeLayout:
    """The sizes of a block's parts, in words for all of a tile's columns."""

    bits: int
    block_size: int
    group_size: int  # 0 if there are no multipliers.
    term_types: tuple[str, ...]  # As `numbers` names them.

    @property
    def num_terms(self) -> int:
        return len(self.term_types)

    @property
    def low_bits(self) -> int:
        return 8 if self.bits == 8 else 4

    @property
    def high_bits(self) -> int:
        return self.bits - self.low_bits

    @property
    def low_mask(self) -> int:
        return (1 << self.low_bits) - 1

    @property
    def high_mask(self) -> int:
        return (1 << self.high_bits) - 1

    @property
    def chunks_per_block(self) -> int:
        return self.block_size // CHUNK

    @property
    def sums_per_chunk(self) -> int:
        """How many runs of a chunk's inputs have different scales."""
        return CHUNK // (self.group_size or CHUNK)

    @property
    def term_words(self) -> int:
        return self.term_start(self.num_terms)

    @property
    def high_start(self) -> int:
        """Where a chunk's high bits start, which is after its multipliers."""
        return self.sums_per_chunk * self.num_terms * _BYTES_WORDS if self.group_size else 0

    @property
    def low_start(self) -> int:
        return self.high_start + self.high_bits * TILE

    @property
    def low_words(self) -> int:
        return self.low_bits * TILE

    @property
    def chunk_words(self) -> int:
        return self.low_start + self.low_words

    @property
    def block_words(self) -> int:
        return self.term_words + self.chunks_per_block * self.chunk_words

    @property
    def gpu_extra_words(self) -> int:
        """How many words `gpu_load_extras` gives."""
        return bool(self.high_bits) + self.num_terms * (2 if self.group_size else 1)

    def term_start(self, term: int) -> int:
        """Where in a block a term starts."""
        return sum(TILE * numbers.bits_of(kind) // 32 for kind in self.term_types[:term])

    def multiplier_start(self, group: Any, term: int) -> Any:
        """Where in a chunk one of its groups has the multipliers of a term."""
        return (group * self.num_terms + term) * _BYTES_WORDS


def field_shift(index: Any, bits: int, lane_bits: int) -> Any:
    """Gives the lowest bit of a word's `index`th field. `index` is a tensor or a kernel's value."""
    num_lanes = 32 // lane_bits
    return index % num_lanes * lane_bits + index // num_lanes * bits


def _weight(format: QuantisedFormat, workgroup: Workgroup, field: Value, terms: Words) -> Value:
    """Emits the f32 weight of a field, given its group's f32 terms."""
    code = format.field_value(workgroup, field)
    if format.has_zero_points:
        return (code - terms[1]) * terms[0]
    return workgroup.fma(code, *terms) if format.has_offsets else code * terms[0]


class CpuChunk:
    """One chunk of a tile in the CPU order. Each result is for all 16 columns."""

    def __init__(
        self,
        format: QuantisedFormat,
        workgroup: CpuWorkgroup,
        words: Buffer,
        tile_start: Value,
        index: Value,
    ) -> None:
        self._format = format
        self._layout = layout = format.layout
        self._workgroup = workgroup
        self._words = words
        self._block_start = tile_start + index // layout.chunks_per_block * layout.block_words
        in_block = index % layout.chunks_per_block * layout.chunk_words
        self.start = self._block_start + in_block + layout.term_words

    def octet(self, index: Size) -> list[Value]:
        """Emits `cpu_bytes` of 8 inputs, as two vectors of [column][4 inputs].

        With 16-bit lanes, each four come in the order 0, 2, 1, 3.
        """
        layout = self._layout
        low_start = self.start + layout.low_start
        if layout.low_bits == 8:
            quads = [self._line(low_start + (index * 2 + half) * TILE) for half in (0, 1)]
        else:
            line = self._line(low_start + index * TILE)
            quads = [each & (layout.low_mask * _ALL_BYTES) for each in (line, line >> 4)]
        if layout.high_bits:
            octets_per_line = 4 // layout.high_bits
            line = self._line(self.start + layout.high_start + index // octets_per_line * TILE)
            line >>= index % octets_per_line * (2 * layout.high_bits)
            mask = (layout.high_mask * _ALL_BYTES) << 4
            quads[0] |= (line << 4) & mask
            quads[1] |= (line << (4 - layout.high_bits)) & mask
        return [self._format.cpu_bytes(self._workgroup, quad.view(I8)) for quad in quads]

    def terms(self, group: int) -> list[Value]:
        """Emits the f32 scale of one of the chunk's groups, and its offset if it has one."""
        layout = self._layout
        terms = []
        for term, kind in enumerate(layout.term_types):
            value = self._numbers(self._block_start + layout.term_start(term), kind)
            if layout.group_size:
                at = self.start + layout.multiplier_start(group, term)
                value *= self._numbers(at, self._format.multiplier_type)
            terms.append(value)
        if self._format.has_zero_points:
            terms[1] *= terms[0] * -1.0
        return terms

    def _numbers(self, at: Value, kind: str) -> Value:
        bits = numbers.bits_of(kind)
        words = self._words.load(at, TILE * bits // 32)
        stored = words if bits == 32 else words.view(_INTEGERS[bits])
        return numbers.widen(self._workgroup, stored, kind)

    def _line(self, at: Value) -> Value:
        return self._words.load(at, TILE)


def cpu_gather(
    format: QuantisedFormat, workgroup: CpuWorkgroup, source: TileColumn, index: Value
) -> Value:
    """Emits a column's f32 weights at a vector of input indexes."""
    layout = format.layout
    base = format.tile_start(source)
    block_start = index // layout.block_size * layout.block_words
    start = block_start + layout.term_words
    start += index % layout.block_size // CHUNK * layout.chunk_words

    def plane(plane_start: int, bits: int) -> Value:
        per_word = 32 // bits
        offset = start + plane_start + index % CHUNK // per_word * TILE + source.column
        shift = field_shift(index % per_word, bits, format.cpu_lane_bits)
        return (workgroup.gather(source.words, base, offset) >> shift) & ((1 << bits) - 1)

    def number(first_word: Value, kind: str) -> Value:
        bits = numbers.bits_of(kind)
        per_word = 32 // bits
        word = workgroup.gather(source.words, base, first_word + source.column // per_word)
        return numbers.widen(workgroup, word >> (source.column % per_word * bits), kind)

    terms = []
    for term, kind in enumerate(layout.term_types):
        value = number(block_start + layout.term_start(term), kind)
        if layout.group_size:
            offset = layout.multiplier_start(index % CHUNK // layout.group_size, term)
            value *= number(start + offset, format.multiplier_type)
        terms.append(value)

    field = plane(layout.low_start, layout.low_bits)
    if layout.high_bits:
        field |= plane(layout.high_start, layout.high_bits) << layout.low_bits
    return _weight(format, workgroup, field, terms)


def gpu_load_extras(layout: CodeLayout, read: Read, source: TileColumn, run: Value) -> list[Value]:
    """Emits the loads of what a run has besides its low bits, each shifted to the lowest bits.

    Those are its block's terms, its group's multipliers, and its high bits.
    """
    column = source.column
    tile_words = source.num_blocks * layout.block_words
    extra_words = layout.term_words + layout.chunks_per_block * layout.low_start  # In each block.
    block_from_end = run // (layout.block_size // RUN) - source.num_blocks
    block_start = tile_words + block_from_end * extra_words

    def load(in_tile: Value, period: int = TILE) -> Value:
        at = source.tile.to(INDEX) * tile_words + in_tile.to(INDEX)
        return read(source.words, at, 1, period)[0]

    words = []
    for term, kind in enumerate(layout.term_types):
        bits = numbers.bits_of(kind)
        num_words = TILE * bits // 32
        word = load(block_start + layout.term_start(term) + column % num_words, num_words)
        words.append(word >> (column // num_words * bits))
    if not layout.low_start:
        return words

    in_chunk = run % (CHUNK // RUN) * RUN  # The run's first input.
    chunk = run // (CHUNK // RUN) % layout.chunks_per_block
    start = block_start + layout.term_words + chunk * layout.low_start
    for term in range(layout.num_terms if layout.group_size else 0):
        at = start + layout.multiplier_start(in_chunk // layout.group_size, term)
        words.append(load(at + column // 4) >> (column % 4 * 8))
    if layout.high_bits:
        per_word = 32 // layout.high_bits
        word = load(start + layout.high_start + in_chunk // per_word * TILE + column)
        words.append(word >> (in_chunk % per_word // 2 * layout.high_bits))
    return words


class GpuRun:
    """A run that a thread has loaded: its words of low bits, and then `gpu_load_extras`."""

    def __init__(self, layout: CodeLayout, loaded: Words) -> None:
        self._layout = layout
        self.low = loaded[: -layout.gpu_extra_words]
        self.extras = loaded[-layout.gpu_extra_words :]

    def field_pairs(self) -> list[Value]:
        """Emits words that each have two consecutive inputs' fields, one in each half."""
        layout = self._layout
        mask = layout.low_mask * BOTH_HALVES
        shifts = range(0, 16, layout.low_bits)
        pairs = [(word >> shift) & mask for word in self.low for shift in shifts]
        for index in range(len(pairs) if layout.high_bits else 0):
            high = self.extras[-1] >> (index * layout.high_bits)
            pairs[index] |= (high & (layout.high_mask * BOTH_HALVES)) << layout.low_bits
        return pairs

    def terms(self, workgroup: GpuWorkgroup, format: QuantisedFormat) -> list[Value]:
        """Emits the f32 terms of the run's group."""
        layout = self._layout
        terms = []
        for term, kind in enumerate(layout.term_types):
            value = numbers.widen(workgroup, self.extras[term], kind)
            if layout.group_size:
                multiplier = self.extras[layout.num_terms + term]
                value *= numbers.widen(workgroup, multiplier, format.multiplier_type)
            terms.append(value)
        return terms

    def floats(self, workgroup: GpuWorkgroup, format: QuantisedFormat) -> list[Value]:
        """Emits the run's f32 weights."""
        terms = self.terms(workgroup, format)
        fields = [field for pair in self.field_pairs() for field in (pair & 0xFFFF, pair >> 16)]
        return [_weight(format, workgroup, field, terms) for field in fields]
