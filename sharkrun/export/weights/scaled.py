"""The formats of quantised safetensors checkpoints: FP8, MXFP4, NVFP4, AWQ, GPTQ and the like.

Those come with many block sizes and types of scale, and each is kept as it is. So a format here is
made from its parameters, and its name lists them:

    int4_g128_f16_zp      4-bit integers, with an f16 scale and a zero point for each 128 inputs
    int4_g128_f16_r4096   no zero points, and 4,096 inputs that are sorted by their groups
    int8_g4096_f32        a scale for each output: the block is as long as the matrix's inputs
    fp8_g128_f32          e4m3 floats
    nvfp4_g4096           e2m1 floats, with an e4m3 multiplier for each 16 and an f32 for the block
    mxfp4                 e2m1 floats, with a power of two for each 32

A matrix's last block may be short. `Quantised.scales` is f32 for all of these.
"""

from __future__ import annotations

import math
import re
import struct
from abc import abstractmethod
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from sharkrun.export.kernels.dsl.values import I32, Value
from sharkrun.export.weights import halves, numbers
from sharkrun.export.weights.base import CHUNK
from sharkrun.export.weights.quantise import QuantisedFormat
from sharkrun.export.weights.uniform import UniformFormat

if TYPE_CHECKING:
    from sharkrun.export.kernels.cpu.workgroup import CpuWorkgroup
    from sharkrun.export.kernels.dsl.workgroup import Workgroup
    from sharkrun.export.kernels.gpu.workgroup import GpuWorkgroup
    from sharkrun.export.weights.readers import GpuRun

_NAME = re.compile(
    r"(int4|int8|fp8|nvfp4)_g([1-9]\d{0,6})(?:_(f32|bf16|f16|e8m0))?(_zp)?(?:_r(\d{1,7}))?"
)
_SIGN = 8  # The bit of an e2m1.
_MAGNITUDES = (0, 1, 2, 3, 4, 6, 8, 12)  # Twice those of e2m1, which makes them integers.


class ScaledFormat(QuantisedFormat):
    """A format whose block size is a parameter: any multiple of 32."""

    @abstractmethod
    def with_block_size(self, size: int) -> ScaledFormat: ...

    def for_slice(self, start: int, stop: int) -> ScaledFormat | None:
        """Shortens the blocks until the slice starts at one. Their terms are then repeated."""
        size = self.block_size
        if start // size == (stop - 1) // size and start % (self.group_size or 1) == 0:
            return self.with_block_size(whole_chunks(stop - start))
        size = math.gcd(size, start)
        return None if size % CHUNK else self.with_block_size(size)


class ScaledIntegers(ScaledFormat, UniformFormat):
    """Signed integers of 4 or 8 bits. With zero points, weight = (code - zero point) * scale."""

    def __init__(self, bits: int, block_size: int, scale: str, has_zero_points: bool) -> None:
        self.name = f"int{bits}_g{block_size}_{scale}{'_zp' if has_zero_points else ''}"
        self.bits = bits
        self.block_size = block_size
        self.scale_type = scale
        self.has_offsets = self.has_zero_points = has_zero_points
        self.max_code = self.zero_point = 1 << bits - 1
        self.cpu_lane_bits = 2 * bits

    def with_block_size(self, size: int) -> ScaledIntegers:
        return ScaledIntegers(self.bits, size, self.scale_type, self.has_zero_points)


class ReorderedIntegers(ScaledIntegers):
    """For GPTQ's activation order, in which a group's inputs are scattered over the matrix's.

    They are stored side by side, and `Quantised.order` says which is which.
    """

    def __init__(self, plain: ScaledIntegers, num_inputs: int) -> None:
        super().__init__(plain.bits, plain.block_size, plain.scale_type, plain.has_zero_points)
        self.name += f"_r{num_inputs}"
        self.num_reordered = num_inputs

    def for_slice(self, start: int, stop: int) -> ScaledFormat | None:
        return self if (start, stop) == (0, self.num_reordered) else None


class Fp8(ScaledFormat):
    """e4m3 floats. A code is such a float's byte, so a CPU multiplies them as floats."""

    bits = 8
    max_code = 448
    has_integer_codes = False

    def __init__(self, block_size: int, scale: str) -> None:
        self.name = f"fp8_g{block_size}_{scale}"
        self.block_size = block_size
        self.scale_type = scale

    def with_block_size(self, size: int) -> Fp8:
        return Fp8(size, self.scale_type)

    def to_fields(self, codes: Tensor) -> Tensor:
        return codes & 0xFF

    def from_fields(self, fields: Tensor) -> Tensor:
        return fields.to(torch.int8)

    def decode(self, field: Value) -> Value:
        return numbers.signed_byte(field)

    def code_values(self, codes: Tensor) -> Tensor:
        return codes.view(torch.float8_e4m3fn).float()

    def field_value(self, workgroup: Workgroup, field: Value) -> Value:
        return numbers.widen(workgroup, field, "e4m3")

    def gpu_code_pairs(self, workgroup: GpuWorkgroup, run: GpuRun) -> halves.CodePairs | None:
        """Extends each byte's sign to 16 bits, and then does what `numbers.widen` does."""
        if workgroup.target.family != "cuda":
            return None
        extended = [halves.permute(word, 0, pick) for word in run.low for pick in (0xA280, 0xB391)]
        pairs = [halves.as_pair((word << 7) & 0xBF80BF80) for word in extended]
        return halves.CodePairs(pairs, numbers.E4M3_OVER_F16)


class _Fp4(ScaledFormat):
    """A field is an e2m1 float, and its code is twice its value. So scales are halved."""

    bits = 4
    max_code = 12

    # The magnitudes lie on three straight lines, which is faster in torch than a table.

    def to_fields(self, codes: Tensor) -> Tensor:
        magnitudes = codes.abs()
        index = magnitudes.minimum((magnitudes + 4) >> 1).minimum((magnitudes + 16) >> 2)
        return index | ((codes >> 4) & _SIGN)

    def from_fields(self, fields: Tensor) -> Tensor:
        fields = fields.to(torch.int8)
        index = fields & (_SIGN - 1)
        return index.maximum(index * 2 - 4).maximum(index * 4 - 16) * (1 - (fields >> 3) * 2)

    def decode(self, field: Value) -> Value:
        nibbles = sum(each << 4 * index for index, each in enumerate(_MAGNITUDES))
        table = field.code.constant(nibbles, I32 * field.type.lanes)
        magnitude = (table >> ((field & (_SIGN - 1)) << 2)) & 0xF
        return (field >= _SIGN).where(0 - magnitude, magnitude)

    def cpu_bytes(self, workgroup: CpuWorkgroup, fields: Value) -> Value:
        if not workgroup.isa.byte_lookup:
            return super().cpu_bytes(workgroup, fields)
        codes = [sign * each for sign in (1, -1) for each in _MAGNITUDES]
        return workgroup.look_up([code + self.cpu_zero_point for code in codes], fields)

    def gpu_code_pairs(self, workgroup: GpuWorkgroup, run: GpuRun) -> halves.CodePairs | None:
        """Looks up the high byte of each magnitude's f16, whose low byte is zero."""
        if workgroup.target.family != "cuda":
            return None
        divisor = 8
        table = [struct.pack("<e", each / divisor)[1] for each in _MAGNITUDES]
        pairs: list[Value] = []
        for word in run.low:
            indexes = word & 0x77777777
            even, odd = (halves.look_up(workgroup, table, indexes >> shift) for shift in (0, 16))
            # Inputs 0, 4, 1 and 5 are in the low nibbles of the word, and the others in the high.
            quads = [
                halves.and_or(workgroup, signs, 0x80808080, halves.permute(even, odd, pick))
                for signs, pick in ((word << 4, 0x6420), (word, 0x7531))
            ]
            words = [halves.permute(quad, 0, 0x2404) for quad in quads]
            words += [quad & 0xFF00FF00 for quad in quads]
            pairs += map(halves.as_pair, words)
        return halves.CodePairs(pairs, divisor)


class MXFP4(_Fp4):
    """The Open Compute Project's MXFP4. From e2m1 `fields` and their blocks' exponent bytes:

    Quantised(MXFP4().from_fields(fields), MXFP4.scales(exponents), MXFP4())
    """

    name = "mxfp4"
    scale_type = "e8m0"

    def with_block_size(self, size: int) -> MXFP4:
        assert size == self.block_size
        return self

    @staticmethod
    def scales(exponents: Tensor) -> Tensor:
        """Halves 2 ** (byte - 127). The byte 255 gives NaN, and those under 2 give zero."""
        halved = numbers.decode(exponents.clamp(min=1) - 1, "e8m0")
        return halved.masked_fill_(exponents == 255, torch.nan)


class NVFP4(_Fp4):
    """NVIDIA's NVFP4. Every block has half of the scale that the checkpoint has for the matrix."""

    group_size = 16
    scale_type = "f32"
    multiplier_type = "e4m3"

    def __init__(self, block_size: int) -> None:
        self.name = f"nvfp4_g{block_size}"
        self.block_size = block_size

    def with_block_size(self, size: int) -> NVFP4:
        return NVFP4(size)


def whole_chunks(num_inputs: int) -> int:
    """The smallest block size that holds so many inputs."""
    return num_inputs + -num_inputs % CHUNK


def parse(name: str) -> ScaledFormat | None:
    """Gives the format that has this name, if the name lists parameters."""
    if not (found := _NAME.fullmatch(name)):
        return None
    element, scale = found[1], found[3] or "f32"
    size = whole_chunks(int(found[2]))
    format: ScaledFormat
    if element == "nvfp4":
        format = NVFP4(size)
    elif element == "fp8":
        format = Fp8(size, scale)
    else:
        format = ScaledIntegers(int(element[-1]), size, scale, has_zero_points=bool(found[4]))
        if found[5]:
            format = ReorderedIntegers(format, int(found[5]))
    return format if format.name == name else None
