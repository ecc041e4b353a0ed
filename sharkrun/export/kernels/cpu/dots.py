"""Exact integer dot products: some rows of activations, times the 16 columns of a tile.

Weights come as unsigned bytes, [column][4 inputs], and activations as bytes or as i16. Each class
here uses one kind of instruction:

    ByteDots      vpdpbusd or sdot: four products are added to an i32
    RowPairDots   smmla: the same, for two rows and eight inputs at once
    NarrowDots    vpmaddubsw, or plain multiplies: products are added in i16, and widened later
    WordDots      vpmaddwd, or plain multiplies, with i16 activations

All give the same integers. A vector of 16 columns is split over as many registers as it needs.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from sharkrun.export.compiler.targets import InstructionSet
from sharkrun.export.kernels.cpu.workgroup import LANES, CpuWorkgroup
from sharkrun.export.kernels.dsl.memory import View
from sharkrun.export.kernels.dsl.values import I8, I16, I32, Type, Value, concatenate, intrinsic
from sharkrun.export.weights.quantise import QuantisedFormat

_MAX_NARROW_BYTE = 63  # With larger weights, the products of an octet overflow an i16.
_MAX_DEFERRED_BYTE = 15  # Up to this, those of a whole chunk fit.


class Dots(ABC):
    """The sums of some rows and tiles. Each row's start at its own initial value."""

    activation: Type = I8
    input_order = (0, 1, 2, 3)  # The order in which it meets each column's four bytes.

    def __init__(
        self,
        workgroup: CpuWorkgroup,
        format: QuantisedFormat,
        initials: Sequence[Value],
        num_tiles: int,
    ) -> None:
        self._isa = workgroup.isa
        self._kernel = workgroup.kernel
        self._format = format
        self._places = [(row, tile) for row in range(len(initials)) for tile in range(num_tiles)]
        self._initials = [each.splat(LANES) for each in initials]
        self._start()

    @abstractmethod
    def _start(self) -> None:
        """Declares the accumulators."""

    @abstractmethod
    def add(self, octets: Sequence[Sequence[Value]], rows: Sequence[View]) -> None:
        """Adds the products of eight inputs: each tile's `octet`, and each row's next words."""

    @abstractmethod
    def total(self, row: int, tile: int) -> Value:
        """Gives 16 sums, as i32."""

    def _weights(self, quad: Value) -> Value:
        return quad - self._format.cpu_zero_point if self._isa.dots_are_signed else quad

    def _apply(self, name: str, element: Type, *operands: Value) -> Value:
        """Applies an intrinsic to each register's share of the operands."""
        num_registers = LANES // self._isa.lanes
        result = element * (self._isa.lanes * 32 // element.bits)
        registers = [each.split(each.type.lanes // num_registers) for each in operands]
        return concatenate(
            [intrinsic(name, result, *each) for each in zip(*registers, strict=True)]
        )


class ByteDots(Dots):
    def _start(self) -> None:
        variable = self._kernel.variable
        self._sums = {(row, tile): variable(self._initials[row]) for row, tile in self._places}

    def add(self, octets: Sequence[Sequence[Value]], rows: Sequence[View]) -> None:
        for half in (0, 1):
            weights = [self._weights(octet[half]) for octet in octets]
            for row, words in enumerate(rows):
                x = words[half].splat(LANES).view(I8)
                for tile, quad in enumerate(weights):
                    sums = self._sums[row, tile]
                    sums.set(self._apply(self._isa.quad_dot, I32, sums, quad, x))

    def total(self, row: int, tile: int) -> Value:
        return self._sums[row, tile]


class RowPairDots(Dots):
    """For an even number of rows. A register holds the sums of two rows and two columns."""

    def _start(self) -> None:
        self._sums = {
            (row, tile): [self._kernel.variable(0, I32 * 4) for _ in range(LANES // 2)]
            for row, tile in self._places
            if row % 2 == 0
        }

    def add(self, octets: Sequence[Sequence[Value]], rows: Sequence[View]) -> None:
        by_column = [half * LANES + column for column in range(LANES) for half in (0, 1)]
        columns = []
        for octet in octets:
            first, second = (self._weights(quad).view(I32) for quad in octet)
            columns.append(first.shuffle(by_column, second).view(I8).split(16))
        for (row, tile), registers in self._sums.items():
            x = concatenate([words.load(0, lanes=2) for words in rows[row : row + 2]]).view(I8)
            for sums, pair in zip(registers, columns[tile], strict=True):
                sums.set(intrinsic(self._isa.row_pair_dot, sums.type, sums, x, pair))

    def total(self, row: int, tile: int) -> Value:
        own = [column // 2 * 4 + row % 2 * 2 + column % 2 for column in range(LANES)]
        return concatenate(self._sums[row // 2 * 2, tile]).shuffle(own) + self._initials[row]


class NarrowDots(Dots):
    def _start(self) -> None:
        variable = self._kernel.variable
        self._narrow_type = I16 * (LANES * (2 if self._isa.quad_dot else 4))
        self._is_deferred = self._format.cpu_max_byte <= _MAX_DEFERRED_BYTE
        self._sums = {
            (row, tile): variable(0, self._narrow_type)
            if self._is_deferred
            else variable(self._initials[row])
            for row, tile in self._places
        }

    def add(self, octets: Sequence[Sequence[Value]], rows: Sequence[View]) -> None:
        for row, words in enumerate(rows):
            low, high = (words[half].splat(LANES).view(I8) for half in (0, 1))
            for tile, (first, second) in enumerate(octets):
                products = self._multiply(first, low) + self._multiply(second, high)
                sums = self._sums[row, tile]
                sums.set(sums + (products if self._is_deferred else self._widen(products)))

    def total(self, row: int, tile: int) -> Value:
        sums = self._sums[row, tile]
        return self._widen(sums) + self._initials[row] if self._is_deferred else sums

    def _multiply(self, quad: Value, x: Value) -> Value:
        if self._isa.quad_dot:
            return self._apply(self._isa.quad_dot, I16, quad, x)
        return quad.to(I16) * x.to(I16)

    def _widen(self, narrow: Value) -> Value:
        if not self._isa.pair_dot:
            return _add_neighbours(narrow.to(I32))
        ones = self._kernel.constant(1, narrow.type)  # A dot product with ones widens and adds.
        return self._apply(self._isa.pair_dot, I32, narrow, ones)


class WordDots(Dots):
    activation = I16
    input_order = (0, 2, 1, 3)  # The low bytes of two i16, and then their high bytes.

    def _start(self) -> None:
        variable = self._kernel.variable
        # Without an instruction, a pair's two products are summed apart until the end.
        self._sums = {
            (row, tile): variable(self._initials[row])
            if self._isa.pair_dot
            else variable(0, I32 * (2 * LANES))
            for row, tile in self._places
        }

    def add(self, octets: Sequence[Sequence[Value]], rows: Sequence[View]) -> None:
        for word in range(4):
            lanes = [octet[word // 2].view(I16) for octet in octets]
            weights = [each >> 8 if word % 2 else each & 0xFF for each in lanes]
            for row, words in enumerate(rows):
                x = words[word].splat(LANES).view(I16)
                for tile, pair in enumerate(weights):
                    sums = self._sums[row, tile]
                    if self._isa.pair_dot:
                        sums.set(
                            self._in_order(sums + self._apply(self._isa.pair_dot, I32, pair, x))
                        )
                    else:
                        sums.set(sums + pair.to(I32) * x.to(I32))

    def total(self, row: int, tile: int) -> Value:
        sums = self._sums[row, tile]
        return sums if self._isa.pair_dot else _add_neighbours(sums) + self._initials[row]

    def _in_order(self, sums: Value) -> Value:
        """Passes sums through empty x86 assembly, so that LLVM cannot regroup their additions.

        It would add several products to each other first, and run out of registers.
        """
        registers = sums.split(self._isa.lanes)
        kind = registers[0].type
        calls = (f'llvm.inline_asm "", "=v,0" {each} : ({kind}) -> {kind}' for each in registers)
        return concatenate([self._kernel.emit(kind, call) for call in calls])


def dots_for(isa: InstructionSet, format: QuantisedFormat, num_rows: int = 1) -> type[Dots]:
    """Chooses the fastest kind. Its activations do not depend on the number of rows."""
    if isa.dots_accumulate:
        return RowPairDots if isa.row_pair_dot and num_rows % 2 == 0 else ByteDots
    return NarrowDots if format.cpu_max_byte <= _MAX_NARROW_BYTE else WordDots


def _add_neighbours(sums: Value) -> Value:
    """Adds neighbouring lanes until one is left for each column."""
    while (lanes := sums.type.lanes) > LANES:
        sums = sums.shuffle(range(0, lanes, 2)) + sums.shuffle(range(1, lanes, 2))
    return sums
