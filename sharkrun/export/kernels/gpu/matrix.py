"""The primitive that every GPU matmul is built on: sums[16, N] += A[16, 16] @ B[16, N].

A is weights, keys or values, and a column of B is a token or a query. The threads of a wave (a
warp) hold a fragment of each between them, as 32-bit words that are each a pair of 16-bit floats.
The primitive has three forms:

    a vendor's instruction   NVIDIA's mma.sync, or AMD's MFMA or WMMA
    its emulation            passes the same registers through shared memory, for tests on Vulkan
    plain                    FMA in f32: a thread for each row of A, and a word for each number

Any order of the summed axis (K) serves, if A and B agree. So each thread takes a contiguous run of
K, which wide loads can fetch, and feeds it to several instructions in turn. No `ldmatrix` or
shuffle is needed. `Instruction` says which thread and register hold each element.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sharkrun.export.compiler.targets import Target
from sharkrun.export.kernels.cuda import ptx
from sharkrun.export.kernels.dsl.builder import Variable
from sharkrun.export.kernels.dsl.values import F16, F32, I16, I32, Type, Value, intrinsic, vector
from sharkrun.export.kernels.gpu.workgroup import GpuWorkgroup

ROWS = 16  # Of a fragment of A.
_ROW_WORDS = 8  # One instruction's K: 16 numbers.
Words = Sequence[Value]
Sums = dict[tuple[int, int], list[Variable]]  # A thread's registers, by fragment of A and of B.
_Layout = Callable[[Any, int], tuple[Any, Any]]  # From a lane and a register, to coordinates.


@dataclass(frozen=True)
class Instruction:
    """A matrix instruction and its fragment layouts. A lane is an int or a kernel's value.

    The layouts are from NVIDIA's PTX ISA, and AMD's CDNA 3, RDNA 3 and RDNA 4 ISAs.
    """

    wave: int  # Threads.
    columns: int  # N.
    num_parts: int  # Threads that divide a row of A between them.
    part: Callable[[Any], Any]  # Which of those a lane is.
    a: _Layout  # A row, and a word along it.
    b: _Layout  # A column, and a word along it.
    c: _Layout  # A row and a column.
    f16_intrinsic: str = ""
    bf16_intrinsic: str = ""
    num_rows: int = 1  # Of A, in one thread. They alternate in its registers.

    @property
    def num_sums(self) -> int:
        """The accumulator registers of one fragment, in each thread."""
        return ROWS * self.columns // self.wave

    @property
    def num_words(self) -> int:
        """The words of one row of A or column of B, in each thread."""
        return _ROW_WORDS // self.num_parts


def _amd(
    wave: int, num_parts: int, sum_row: Callable[[Any, int], Any], f16: str, bf16: str
) -> Instruction:
    """Describes a 16x16x16 AMD instruction. They differ in which rows of the sums a lane holds."""

    def part(lane: Any) -> Any:
        return lane // 16 % num_parts

    def operand(lane: Any, register: int) -> tuple[Any, Any]:
        return lane % 16, part(lane) * (_ROW_WORDS // num_parts) + register

    return Instruction(
        wave=wave,
        columns=16,
        num_parts=num_parts,
        part=part,
        a=operand,
        b=operand,
        c=lambda lane, register: (sum_row(lane, register), lane % 16),
        f16_intrinsic=f"llvm.amdgcn.{f16}",
        bf16_intrinsic=f"llvm.amdgcn.{bf16}",
    )


_MFMA = "mfma.f32.16x16x16f16", "mfma.f32.16x16x16bf16.1k"
_WMMA = "wmma.f32.16x16x16.f16", "wmma.f32.16x16x16.bf16"
_MMA = "llvm.nvvm.mma.m16n8k16.row.col"
_MMA_RESULT = Type("!llvm.struct<(f32, f32, f32, f32)>")
INSTRUCTIONS = {
    "mma": Instruction(
        wave=32,
        columns=8,
        num_parts=4,
        part=lambda lane: lane % 4,
        a=lambda lane, register: (lane // 4 + register % 2 * 8, lane % 4 + register // 2 * 4),
        b=lambda lane, register: (lane // 4, lane % 4 + register * 4),
        c=lambda lane, register: (lane // 4 + register // 2 * 8, lane % 4 * 2 + register % 2),
        f16_intrinsic=f"{_MMA}.f32.f32",
        bf16_intrinsic=f"{_MMA}.bf16",
        num_rows=2,
    ),
    "mfma": _amd(64, 4, lambda lane, register: lane // 16 * 4 + register, *_MFMA),
    "wmma3": _amd(32, 1, lambda lane, register: lane // 16 + register * 2, *_WMMA),
    "wmma4": _amd(32, 2, lambda lane, register: lane // 16 * 8 + register, *_WMMA),
}
PLAIN = Instruction(
    wave=ROWS,
    columns=1,
    num_parts=1,
    part=lambda lane: lane * 0,  # Zero, of the same type as the lane.
    a=lambda lane, register: (lane, register),
    b=lambda lane, register: (lane * 0, register),
    c=lambda lane, register: (lane, lane * 0),
)


class Choice(NamedTuple):
    instruction: Instruction
    dtype: str  # Of its operands.


def choose(target: Target, dtype: str) -> Choice:
    """Picks a target's instruction for an A of this float type."""
    if dtype == "f32" or target.matrix_instruction is None:
        return Choice(PLAIN, "f32")
    return Choice(INSTRUCTIONS[target.matrix_instruction], dtype)


class MatrixUnit:
    """One thread's share of the primitive, for an A of type `dtype`. Make it after `grid`."""

    def __init__(self, workgroup: GpuWorkgroup, dtype: str) -> None:
        self.workgroup = workgroup
        self.kernel = workgroup.kernel
        instruction, operand_dtype = choose(workgroup.target, dtype)
        self.instruction = instruction
        self.kind = operand_dtype
        self.per_word = 1 if operand_dtype == "f32" else 2  # Operands.
        self.needs_scaling = operand_dtype == "f16"  # The other types have the range of f32.
        self.num_waves = workgroup.width // instruction.wave
        self.wave = workgroup.lane // instruction.wave
        self._lane = lane = workgroup.lane % instruction.wave

        # What this thread holds of a fragment: a part of K, for some rows of A and a column of B.
        self.part = instruction.part(lane)
        self.rows = [instruction.a(lane, register)[0] for register in range(instruction.num_rows)]
        self.column = instruction.b(lane, 0)[0]
        # The row and the column of each of its sums.
        self.places = [instruction.c(lane, register) for register in range(instruction.num_sums)]

        if instruction is not PLAIN and not workgroup.target.is_spirv:
            self.kernel.subgroup_size = instruction.wave
        self._shared_words = functools.cache(lambda size: self.kernel.local(size, I32))

    def zeros(self, num_a: int, num_b: int) -> Sums:
        """Declares the accumulators for this many fragments of A and of B."""
        pairs = itertools.product(range(num_a), range(num_b))
        return {pair: [self.kernel.variable(0.0) for _ in self.places] for pair in pairs}

    def pack(self, numbers: Sequence[Value]) -> list[Value]:
        """Rounds f32 values to operands. f16 saturates, so see `outliers` for activations."""
        workgroup = self.workgroup
        if self.kind == "f32":
            return [number.view(I32) for number in numbers]
        if self.kind == "bf16" and workgroup.target.family == "cuda":
            halves = zip(numbers[::2], numbers[1::2], strict=True)
            return [ptx.round_pair(low, high, "bf16") for low, high in halves]
        if workgroup.has_f16:
            pairs = (vector(numbers[at : at + 2]) for at in range(0, len(numbers), 2))
            return [workgroup.narrow(pair, self.kind).view(I32).lane(0) for pair in pairs]
        return join_halves([workgroup.narrow(number, self.kind) for number in numbers])

    def operands(self, words: Words, dtype: str) -> Words:
        """Converts words of stored floats to operands."""
        return words if dtype == self.kind else self.pack(floats(self.workgroup, words, dtype))

    def multiply(self, a: Sequence[Sequence[Words]], b: Sequence[Words], sums: Sums) -> None:
        """Adds each fragment of A times each fragment of B to `sums`.

        `a` is [fragment][this thread's row][word along K], and `b` is [fragment][word along K].
        The whole workgroup must call it together.
        """
        if self.instruction is PLAIN:
            for (i, j), (total,) in sums.items():
                for x, y in zip(a[i][0], b[j], strict=True):
                    total.set(self.workgroup.fma(x.view(F32), y.view(F32), total))
            return
        size = self.instruction.num_words
        for at in range(0, len(b[0]), size):
            a_registers = [[row[at + word] for word in range(size) for row in rows] for rows in a]
            b_registers = [run[at : at + size] for run in b]
            if self.workgroup.target.is_spirv:
                self._emulate(a_registers, b_registers, sums)
                continue
            for (i, j), totals in sums.items():
                results = self._issue(a_registers[i], b_registers[j], totals)
                for total, result in zip(totals, results, strict=True):
                    total.set(result)

    def _issue(self, a: Words, b: Words, c: Sequence[Value]) -> list[Value]:
        """Emits one instruction. LLVM's intrinsics take bf16 operands as integers."""
        kernel = self.kernel
        is_bf16 = self.kind == "bf16"
        name = self.instruction.bf16_intrinsic if is_bf16 else self.instruction.f16_intrinsic
        if name.startswith(_MMA):
            words = [word if is_bf16 else word.splat(1).view(F16) for word in (*a, *b)]
            result = intrinsic(name, _MMA_RESULT, *words, *c)
            return [
                kernel.emit(F32, f"llvm.extractvalue {result}[{index}] : {result.type}")
                for index in range(4)
            ]
        operands = [vector(words).view(I16 if is_bf16 else F16) for words in (a, b)]
        operands.append(vector(c))
        if "mfma" in name:
            operands += [kernel.constant(0, I32)] * 3  # cbsz, abid and blgp: no broadcasting.
        return intrinsic(name, F32 * len(c), *operands).elements()

    def _emulate(self, a: Sequence[Words], b: Sequence[Words], sums: Sums) -> None:
        """Does what `_issue` would, for every pair of fragments, through shared memory.

        That is [wave][line][word], where the lines are all the rows of A, then the columns of B.
        """
        workgroup = self.workgroup
        instruction = self.instruction
        num_lines = ROWS * len(a) + instruction.columns * len(b)
        memory = self._shared_words(self.num_waves * num_lines * _ROW_WORDS)
        shared = memory.shaped(line=None, word=_ROW_WORDS)
        a_lines = [self.wave * num_lines + ROWS * i for i in range(len(a))]
        b_lines = [a_lines[-1] + (ROWS + instruction.columns * j) for j in range(len(b))]

        def scatter(first_lines: list[Value], fragments: Sequence[Words], layout: _Layout) -> None:
            for first_line, registers in zip(first_lines, fragments, strict=True):
                for register, value in enumerate(registers):
                    line, word = layout(self._lane, register)
                    shared[first_line + line, word] = value

        workgroup.barrier()
        scatter(a_lines, a, instruction.a)
        scatter(b_lines, b, instruction.b)
        workgroup.barrier()
        with self.kernel.loop(0, _ROW_WORDS) as word:

            @functools.cache
            def pair(first_line: Value, line: Value) -> list[Value]:
                return floats(workgroup, [shared[first_line + line, word.to(I32)]], self.kind)

            for (i, j), totals in sums.items():
                for total, (row, column) in zip(totals, self.places, strict=True):
                    for x, y in zip(pair(a_lines[i], row), pair(b_lines[j], column), strict=True):
                        total.set(workgroup.fma(x, y, total))


class Panel:
    """Columns of B in shared memory, as [quad along K][column]. A quad is 16 bytes of operands.

    `depth`, `start` and `length` count operands along K, and are whole quads.
    """

    def __init__(self, unit: MatrixUnit, num_columns: int, depth: int) -> None:
        self._per_quad = 4 * unit.per_word
        padded_columns = num_columns + 1  # Avoids bank conflicts.
        memory = unit.kernel.local(depth // self._per_quad * padded_columns, I32 * 4)
        self._quads = memory.shaped(quad=None, column=padded_columns)

    def read(self, column: Value, start: Value, length: int) -> Words:
        quads = self._quads.starting_at(start // self._per_quad, column)
        words = []
        for index in range(length // self._per_quad):
            words += quads[index, 0].elements()
        return words

    def write(self, column: Value, start: Value, words: Words) -> None:
        quads = self._quads.starting_at(start // self._per_quad, column)
        for index in range(len(words) // 4):
            quads[index, 0] = vector(words[4 * index : 4 * index + 4])


def floats(workgroup: GpuWorkgroup, words: Words, dtype: str) -> list[Value]:
    """Widens words of stored floats to f32 values."""
    if dtype == "f32":
        return [word.view(F32) for word in words]
    return [workgroup.widen(half, dtype) for word in words for half in (word, word >> 16)]


def join_halves(halves: Sequence[Value]) -> list[Value]:
    """Packs 16-bit values two to a word, with the first of each pair in the low half."""
    pairs = zip(halves[::2], halves[1::2], strict=True)
    return [(low.to(I32) & 0xFFFF) | (high.to(I32) << 16) for low, high in pairs]
