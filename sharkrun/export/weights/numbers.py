"""The number types in which a quantised format stores its scales, offsets and multipliers.

f32, bf16, f16   IEEE floats
e4m3             the 8-bit float of FP8 and of NVFP4's scales, with no infinities
e8m0             a power of two, stored as an f32's exponent field, so that 0 stands for zero
i8               a signed byte
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from sharkrun.export.dtypes import FLOATS
from sharkrun.export.kernels.dsl.values import F32, I8, I32, Value

if TYPE_CHECKING:
    from sharkrun.export.kernels.dsl.workgroup import Workgroup

DTYPES = FLOATS | {"e4m3": torch.float8_e4m3fn, "e8m0": torch.uint8, "i8": torch.int8}
# An e4m3's sign, and its other bits just below an f16's top exponent bit, make an f16 this many
# times smaller. That holds for subnormals too.
E4M3_OVER_F16 = 256.0
_MANTISSA_BITS = 23  # Of an f32.


def bits_of(kind: str) -> int:
    return 8 * DTYPES[kind].itemsize


def encode(values: Tensor, kind: str) -> Tensor:
    """Converts floats that the type holds exactly to its bits, in a dtype of the same size."""
    if kind == "e8m0":
        values = values.float().view(torch.int32) >> _MANTISSA_BITS
    return values.to(DTYPES[kind])


def decode(stored: Tensor, kind: str) -> Tensor:
    """Gives the f32 values of a contiguous tensor's bytes."""
    values = stored.view(DTYPES[kind])
    if kind == "e8m0":
        return (values.int() << _MANTISSA_BITS).view(torch.float32)
    return values.float()


def widen(workgroup: Workgroup, stored: Value, kind: str) -> Value:
    """Emits `decode`, for integers that have the number in their low bits."""
    if kind == "f32":
        return stored.view(F32)
    if kind == "e8m0":
        return ((stored.to(I32) & 0xFF) << _MANTISSA_BITS).view(F32)
    if kind == "i8":
        return signed_byte(stored).to(F32)
    if kind == "e4m3":
        return workgroup.widen((signed_byte(stored) << 7) & 0xBF80, "f16") * E4M3_OVER_F16
    return workgroup.widen(stored, kind)


def signed_byte(stored: Value) -> Value:
    """Emits the lowest byte of each lane as an i32."""
    return stored.to(I32) if stored.type.bits == I8.bits else (stored << 24).shift_signed(24)
