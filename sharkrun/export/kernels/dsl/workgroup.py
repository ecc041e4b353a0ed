"""The lanes that work together on one point of a kernel's grid.

On a GPU a workgroup is a CUDA block, and a lane is a thread. On a CPU a workgroup is one thread,
and a lane is an element of a 16-wide vector. A kernel written against `Workgroup` serves both: a
value that differs between lanes is a scalar on a GPU and a vector on a CPU.

Loops over data are strip-mined, so that each lane takes one element of each strip:

    with workgroup.across(width) as strip:
        workgroup.write(out.row(token), strip, workgroup.read(x.row(token), strip) * 2.0)
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from sharkrun.export.kernels.dsl.builder import Variable
from sharkrun.export.kernels.dsl.dispatch import Kernel
from sharkrun.export.kernels.dsl.memory import Buffer, View
from sharkrun.export.kernels.dsl.values import (
    F16,
    F32,
    I8,
    I16,
    I32,
    INDEX,
    Operand,
    Size,
    Type,
    Value,
)

Combine = Callable[[Value, Value], Value]
LOWEST = -3e38  # Stands for minus infinity, which Vulkan need not honour.
# Adding this float rounds to an integer, which is the sum's bits less those of the float.
ROUNDER = 1.5 * 2**23
ROUNDER_BITS = 0x4B400000
_F16_SMALLEST_NORMAL = 0x400  # As bits.
_EXPONENT_REBIAS = (127 - 15) << 23  # f32's exponent bias less f16's, in an f32's exponent field.


@dataclass(frozen=True)
class Strip:
    """Consecutive elements of a longer range, one for each lane."""

    start: Value  # The index of the first lane's element.
    index: Value  # The index of each lane's element, as an i32.
    mask: Value | None  # Which lanes are inside the range. None if all of them always are.

    def keep(self, value: Value, otherwise: Operand) -> Value:
        """Returns `value` in the lanes that are inside the range, and `otherwise` in the rest."""
        return value if self.mask is None else self.mask.where(value, otherwise)


class Workgroup(ABC):
    """What kernels need of a device: loads, stores, reductions and reproducible arithmetic."""

    width: int  # The number of lanes.
    lane: Value  # i32: 0, 1, ... across the lanes. Valid once `grid` has been called.
    is_gpu: bool
    thread: Size = 0  # This thread's index. Valid once `grid` has been called.
    has_fma = True
    has_f16 = False  # Whether the device converts between f16 and f32 itself.

    search_bits = 1  # In a digit of `last_digit`.

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    @abstractmethod
    def grid(self, *counts: Size) -> list[Value]:
        """Launches a workgroup for each point of a grid, and returns this one's coordinates."""

    @abstractmethod
    def scalar_index(self, strip: Strip) -> Value:
        """Returns a scalar index in the same aligned group of 16 as this lane's element."""

    @abstractmethod
    def load(self, buffer: Buffer, base: Size, strip: Strip) -> Value:
        """Loads elements `base + strip.index`. Lanes outside the range get zero."""

    @abstractmethod
    def store(self, buffer: Buffer, base: Size, strip: Strip, value: Value) -> None:
        """Stores elements `base + strip.index`, for the lanes inside the range."""

    @abstractmethod
    def reduce(self, value: Value, combine: Combine) -> Value:
        """Combines all lanes' values into one scalar, in a fixed order. All lanes must call it."""

    @abstractmethod
    def sum_columns(self, value: Value, into: Buffer, start: Size) -> None:
        """Stores 16 sums for all lanes to read. Sum i is over lanes i, i + 16, i + 32 and so on."""

    @abstractmethod
    def parallel_for(self, count: int) -> Iterator[Value]:
        """Runs a `for` body for each index, in any order. Its writes are visible afterwards."""

    @abstractmethod
    def single_thread(self) -> AbstractContextManager[None]:
        """Runs scalar code once, after all lanes' earlier writes and before their later reads."""

    def memory_barrier(self) -> None:  # noqa: B027 (a lone thread needs none)
        """Waits for all threads, and for their writes to any memory."""

    def last_digit(self, holds: Callable[[Size], Value]) -> Value:
        """Returns the last digit for which a condition holds, if it holds for all before it."""
        return holds(1).where(self.kernel.constant(1, INDEX), 0)

    def logistic(self, numerator: Value, z: Value) -> Value:
        """Returns numerator * sigmoid(z)."""
        # Dividing last leaves no multiplication that LLVM could fuse with a later addition.
        return numerator / (1.0 + self.exp(z * -1.0))

    def read(self, row: View, strip: Strip) -> Value:
        """Loads a strip of a view with one contiguous axis. Lanes past its end get zero."""
        return self.load(row.buffer, row.contiguous_start(), strip)

    def write(self, row: View, strip: Strip, value: Value) -> None:
        """Stores a strip of a view with one contiguous axis."""
        self.store(row.buffer, row.contiguous_start(), strip, value)

    def variable(self, initial: float, element: Type = F32) -> Variable:
        """Declares a variable with a value for each lane."""
        return self.kernel.variable(initial, element * self.lane.type.lanes)

    def strip(self, start: Value, length: int) -> Strip:
        """Returns the strip of `range(length)` at `start`, which is a multiple of `width`."""
        index = self.lane + start
        return Strip(start, index, index < length if length % self.width else None)

    @contextmanager
    def across(self, length: int) -> Iterator[Strip]:
        """Loops over `range(length)`, a strip at a time."""
        with self.kernel.loop(0, length, self.width) as start:
            yield self.strip(start, length)

    def sum(self, value: Value) -> Value:
        return self.reduce(value, Value.__add__)

    def inverse_rms(self, length: int, epsilon: float, read: Callable[[Strip], Value]) -> Value:
        """Returns 1 / sqrt(mean square + epsilon). `read` must give zero outside the range."""
        squares = self.variable(0.0)
        with self.across(length) as strip:
            x = read(strip)
            squares.set(self.fma(x, x, squares))
        return 1.0 / self.fma(self.sum(squares), 1 / length, epsilon).math("sqrt")

    def fma(self, a: Value, b: Operand, c: Operand) -> Value:
        """Returns `a * b + c`. Always use it: left to itself, LLVM fuses some and not others."""
        return a.math("fma", b, c) if self.has_fma else a * b + c

    def exp(self, x: Value) -> Value:
        """Returns e**x to two units in the last place: exactly 0 below -87, and capped at e**88.

        It is written out so that every target computes it alike. With x = power * ln 2 + rest, the
        result is 2**power, built from its bits, times a Taylor series for e**rest.
        """
        clamped = x.clamp(-88.0, 88.0)
        # `to` truncates. Adding 128.5 first makes it round to nearest, for negative numbers too.
        power = (self.fma(clamped, math.log2(math.e), 128.5).to(I32) - 128).to(F32)
        # ln 2 in two parts, the first short enough for its product to be exact.
        rest = self.fma(power, -0.693359375, clamped)
        rest = self.fma(power, 0.693359375 - math.log(2), rest)
        series = self.fma(rest, 1 / math.factorial(7), 1 / math.factorial(6))
        for order in range(5, -1, -1):
            series = self.fma(series, rest, 1 / math.factorial(order))
        return (x >= -87.0).where(series * ((power.to(I32) + 127) << 23).view(F32), 0.0)

    def widen(self, stored: Value, kind: str) -> Value:
        """Converts a finite stored number to f32. A 16-bit one is an i16, or an i32's low half."""
        if kind == "f32":
            return stored
        if kind == "i8":
            return stored.to(I32).to(F32)
        if kind == "bf16":
            return (stored.to(I32) << 16).view(F32)
        if self.has_f16:
            return stored.to(I16).view(F16).to(F32)
        bits = stored.to(I32)
        half = bits & 0x7FFF  # Without the sign.
        subnormal = (half.to(F32) * 2.0**-24).view(I32)
        magnitude = (half < _F16_SMALLEST_NORMAL).where(subnormal, (half << 13) + _EXPONENT_REBIAS)
        return (magnitude | ((bits & 0x8000) << 16)).view(F32)

    def narrow(self, x: Value, kind: str) -> Value:
        """Rounds to the nearest stored number, ties to even. f16 saturates, and i8 has to fit."""
        if kind == "f32":
            return x
        if kind == "i8":
            return (x + ROUNDER).view(I32).to(I8)
        if kind == "bf16":
            bits = x.view(I32)
            return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(I16)
        x = x.clamp(-65504.0, 65504.0)
        if self.has_f16:
            return x.to(F16).view(I16)
        magnitude = x.view(I32) & 0x7FFFFFFF
        normal = (magnitude - _EXPONENT_REBIAS + 0xFFF + ((magnitude >> 13) & 1)) >> 13
        # At 0.5 an f32's last place is an f16 subnormal's, so the addition does the rounding.
        subnormal = (magnitude.view(F32) + 0.5).view(I32) - 0x3F000000
        is_subnormal = magnitude < _EXPONENT_REBIAS + (_F16_SMALLEST_NORMAL << 13)
        return (is_subnormal.where(subnormal, normal) | ((x.view(I32) >> 16) & 0x8000)).to(I16)
