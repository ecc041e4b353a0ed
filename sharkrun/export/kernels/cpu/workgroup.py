"""A workgroup on a CPU: one thread, whose lanes are a vector of 16.

The width is 16 whatever the registers hold, so every instruction set adds in the same order. LLVM
splits a vector over as many registers as it needs. There are no other threads to wait for.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

from sharkrun.export.compiler.targets import InstructionSet
from sharkrun.export.kernels.dsl.dispatch import Kernel
from sharkrun.export.kernels.dsl.memory import Buffer
from sharkrun.export.kernels.dsl.values import (
    BF16,
    I8,
    I16,
    I32,
    INDEX,
    Size,
    Value,
    concatenate,
    intrinsic,
)
from sharkrun.export.kernels.dsl.workgroup import Combine, Strip, Workgroup

LANES = 16
LINE_WORDS = 16  # In a cache line.


class CpuWorkgroup(Workgroup):
    width = LANES
    is_gpu = False

    def __init__(self, name: str, isa: InstructionSet) -> None:
        super().__init__(Kernel(name))
        self.isa = isa
        self.has_fma = isa.has_fma
        self.has_f16 = isa.has_f16

    @property
    def num_accumulators(self) -> int:
        """How many 16-lane sums fit in registers, with a quarter left for the operands."""
        return self.isa.num_registers * 3 // 4 * self.isa.lanes // LANES

    def grid(self, *counts: Size) -> list[Value]:
        coordinates = self.kernel.grid(*counts)
        self.lane = self.kernel.constant(range(LANES), I32 * LANES)
        return coordinates

    def strips_of_rows(
        self, num_rows: Value, heights: Sequence[int]
    ) -> Iterator[tuple[Value, int]]:
        """Emits a loop over the rows for each height, and yields its first row and that height."""
        done = self.kernel.constant(0, INDEX)
        for height in heights:
            stop = num_rows - (num_rows - done) % height
            with self.kernel.loop(done, stop, height) as first_row:
                yield first_row, height
            done = stop

    def scalar_index(self, strip: Strip) -> Value:
        return strip.start

    def load(self, buffer: Buffer, base: Size, strip: Strip) -> Value:
        return buffer.load(strip.start + base, LANES, strip.mask)

    def store(self, buffer: Buffer, base: Size, strip: Strip, value: Value) -> None:
        buffer.store(strip.start + base, value, strip.mask)

    def gather(self, buffer: Buffer, base: Size, offsets: Value) -> Value:
        """Loads elements `base + offsets`. Every lane's offset must be in bounds."""
        addresses = (offsets.lane(lane).to(INDEX) + base for lane in range(LANES))
        return concatenate([buffer[address].splat(1) for address in addresses])

    def scatter(self, buffer: Buffer, base: Size, stride: Size, strip: Strip, value: Value) -> None:
        """Stores elements `base + strip.index * stride`, for the lanes inside the range."""
        for lane in range(LANES):
            with nullcontext() if strip.mask is None else self.kernel.when(strip.mask.lane(lane)):
                buffer[(strip.start + lane) * stride + base] = value.lane(lane)

    def prefetch(self, buffer: Buffer, index: Size) -> None:
        """Asks for a line that will soon be read, in the way that this CPU streams fastest."""
        buffer.prefetch(index, self.isa.prefetch_level)

    def look_up(self, table: Sequence[int], indexes: Value) -> Value:
        """Replaces each byte, from 0 to 15, with that entry of a table of 16 bytes."""
        register = I8 * (4 * self.isa.lanes)
        entries = self.kernel.constant([*table] * (register.lanes // 16), register)
        parts = indexes.split(register.lanes)
        return concatenate([intrinsic(self.isa.byte_lookup, register, entries, x) for x in parts])

    def to_bf16(self, x: Value) -> Value:
        """Rounds 32 floats to bf16 in one instruction, which needs `isa.bf16_dot`."""
        low, high = x.split(LANES)
        name = "llvm.x86.avx512bf16.cvtne2ps2bf16.512"
        return intrinsic(name, BF16 * (2 * LANES), high, low).view(I16)

    def reduce(self, value: Value, combine: Combine) -> Value:
        return value.reduce(combine)

    def sum_columns(self, value: Value, into: Buffer, start: Size) -> None:
        into[start] = value

    def parallel_for(self, count: int) -> Iterator[Value]:
        with self.kernel.loop(0, count) as index:
            yield index

    def single_thread(self) -> AbstractContextManager[None]:
        return nullcontext()
