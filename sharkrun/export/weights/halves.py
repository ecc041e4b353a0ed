"""Dequantises weights on a GPU two at a time, in f16, with no conversion from integers.

A format turns a run's fields into pairs of f16 that are exactly its codes, over a power of two. One
multiplication, or an FMA if there is an offset, then gives two weights.

An unsigned field becomes a float by being ORed into the last places of a power of two: the f16
`1024 + field` has the bits `0x6400 | field`. Subtracting `1024 + zero point` leaves the code.

A scale that is not stored as an f16 is rounded to one, and a small one would lose bits as a
subnormal. So such a format's codes are divided down to about 1, and its scale is multiplied up.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from sharkrun.export.kernels.dsl.values import F16, I32, Operand, Value, intrinsic, vector
from sharkrun.export.weights.readers import BOTH_HALVES, CodeLayout

if TYPE_CHECKING:
    from sharkrun.export.kernels.gpu.matrix import Words
    from sharkrun.export.kernels.gpu.workgroup import GpuWorkgroup

_F16_1024 = 0x6400  # The bits of 1024, at which the last place of an f16 is 1.
_MANTISSA_BITS = 10
_ALL_BYTES = 0x01010101
_AND_OR = 0xEA  # The truth table of (a & b) | c.


class CodePairs(NamedTuple):
    """A run's codes, less any zero point. Consecutive inputs share a pair."""

    pairs: list[Value]
    divisor: float  # What they have been divided by.


def scaled(codes: CodePairs, scale: Value, offset: Value | None) -> list[Value]:
    """Emits the words of a run's weights, given its f32 terms."""
    scales = _rounded(scale if codes.divisor == 1 else scale * codes.divisor)
    if offset is None:
        weights = [pair * scales for pair in codes.pairs]
    else:
        offsets = _rounded(offset)
        # Not `math.fma`, which IREE widens to f32.
        weights = [intrinsic("llvm.fma", F16 * 2, pair, scales, offsets) for pair in codes.pairs]
    return [pair.view(I32).lane(0) for pair in weights]


def _rounded(term: Value) -> Value:
    return vector([term, term]).to(F16)


def as_pair(word: Value) -> Value:
    return word.splat(1).view(F16)


def permute(low: Operand, high: Operand, selector: Operand) -> Value:
    """Emits CUDA's `prmt`, in which each of the selector's low four nibbles picks one of 8 bytes.

    If a nibble's top bit is set, the picked byte's own top bit fills the result's byte.
    """
    code = next(each.code for each in (low, high, selector) if isinstance(each, Value))
    operands = (code.coerce(each, I32) for each in (low, high, selector))
    return intrinsic("llvm.nvvm.prmt", I32, *operands)


def look_up(workgroup: GpuWorkgroup, table: Sequence[int], selector: Value) -> Value:
    """Looks four nibbles up in 8 bytes below 128. A nibble of 8 or more gives zero."""
    low, high = (int.from_bytes(bytes(table[at : at + 4]), "little") for at in (0, 4))
    # This is `low`. If ptxas knew that, it would move it into a register anew for every use.
    held = permute(low, low, (workgroup.lane & 4) | 0x3210)
    return permute(held, high, selector)


def and_or(workgroup: GpuWorkgroup, word: Value, mask: int, other: Operand) -> Value:
    """Emits `(word & mask) | other` as one instruction. With two constants, ptxas would use two."""
    if workgroup.target.family != "cuda":
        return (word & mask) | other
    operands = ", ".join(str(word.code.coerce(each, I32)) for each in (word, mask, other))
    text = f'"lop3.b32 $0, $1, $2, $3, {_AND_OR};", "=r,r,r,r"'
    return word.code.emit(I32, f"llvm.inline_asm {text} {operands} : (i32, i32, i32) -> i32")


def _power(log_divisor: int, lowest_bit: int = 0) -> int:
    """Gives the bits of the f16 in whose mantissa `lowest_bit` is worth 2 ** -log_divisor."""
    return _F16_1024 - ((log_divisor + lowest_bit) << _MANTISSA_BITS)


def from_bytes(
    workgroup: GpuWorkgroup, words: Words, zero: Value, log_divisor: int = 0
) -> CodePairs:
    """Emits unsigned bytes less `zero`. A word has its inputs in the order 0, 2, 1, 3."""
    power = _power(log_divisor)
    if workgroup.target.family == "cuda":
        high_bytes = (power >> 8) * _ALL_BYTES
        biased = [permute(word, high_bytes, pick) for word in words for pick in (0x4240, 0x4341)]
    else:
        lowest = [word >> shift for word in words for shift in (0, 8)]
        biased = [and_or(workgroup, word, 0x00FF00FF, power * BOTH_HALVES) for word in lowest]
    bias = as_pair((zero + power) * BOTH_HALVES)
    return CodePairs([as_pair(word) - bias for word in biased], 2**log_divisor)


def from_nibbles(
    workgroup: GpuWorkgroup,
    layout: CodeLayout,
    words: Words,
    high_bits: Value,
    zero: Value,
    log_divisor: int,
) -> CodePairs:
    """Emits fields of 4 to 6 bits, less `zero`. Only the longer ones use `high_bits`.

    Every other pair stays four bits up, under a smaller power of two, which saves its shift.
    """
    powers = {bit: _power(log_divisor, bit) * BOTH_HALVES for bit in (0, 4)}
    biases = {bit: as_pair(zero * (BOTH_HALVES << bit) + power) for bit, power in powers.items()}
    pairs = []
    for index in range(4 * len(words)):
        bit = index % 2 * 4
        above: Operand = powers[bit]
        if layout.high_bits:
            shift = index * layout.high_bits - (bit + 4)
            moved = high_bits >> shift if shift >= 0 else high_bits << -shift
            above = and_or(workgroup, moved, layout.high_mask * BOTH_HALVES << bit + 4, above)
        word = words[index // 4] >> index % 4 // 2 * 8
        pairs.append(as_pair(and_or(workgroup, word, 0x000F000F << bit, above)) - biases[bit])
    return CodePairs(pairs, 2**log_divisor)
