"""Formats of evenly spaced codes. Each has the values of the GGUF type that it is named after.

All but q8 only keep the weights of a GGUF file or of an older bundle. `--weights q4` rounds floats
to `tables.IQ4NL`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from sharkrun.export.kernels.dsl.values import F16, F32, I32, Value
from sharkrun.export.kernels.gpu.matrix import floats
from sharkrun.export.weights.base import WeightFormat
from sharkrun.export.weights.numbers import signed_byte
from sharkrun.export.weights.quantise import QuantisedFormat, Quantiser
from sharkrun.export.weights.readers import BOTH_HALVES, GpuRun
from sharkrun.export.weights.tables import IQ4NL

if TYPE_CHECKING:
    from sharkrun.export.kernels.cpu.workgroup import CpuWorkgroup
    from sharkrun.export.kernels.gpu.matrix import MatrixUnit, Words

_F16_1024 = 0x6400  # The bits of 1024, at which the last place of an f16 is 1.


class UniformFormat(QuantisedFormat):
    """A field is its code plus `zero_point`, which makes it unsigned."""

    zero_point: int = 0

    def to_fields(self, codes: Tensor) -> Tensor:
        return codes + self.zero_point

    def from_fields(self, fields: Tensor) -> Tensor:
        return fields - self.zero_point

    def decode(self, field: Value) -> Value:
        return field - self.zero_point

    @property
    def cpu_zero_point(self) -> int:
        return self.zero_point

    @property
    def cpu_max_byte(self) -> int:
        return (1 << self.bits) - 1

    def cpu_bytes(self, workgroup: CpuWorkgroup, fields: Value) -> Value:
        return fields

    def gpu_operands(self, unit: MatrixUnit, loaded: Words) -> Words:
        """Dequantises two weights at a time in f16, with no conversion from integers.

        A field ORed into the bits of 1024 makes the f16 `1024 + field`, so subtracting
        `1024 + zero_point` leaves the code. This needs an f16 scale, and no offset.
        """
        is_simple = self.layout.term_types in (("f16",), ("f16", "i8")) and not self.group_size
        if unit.kind == "f32" or not is_simple:
            return super().gpu_operands(unit, loaded)
        workgroup = unit.workgroup
        run = GpuRun(self.layout, loaded)
        pairs = [pair | (_F16_1024 * BOTH_HALVES) for pair in run.field_pairs()]
        scale_bits = run.extras[0] & 0xFFFF
        zero = unit.kernel.constant(self.zero_point, I32)
        if self.has_zero_points:
            zero += signed_byte(run.extras[1])
        if not workgroup.has_f16:
            scale = workgroup.widen(scale_bits, "f16")
            bias = (zero + 1024).to(F32)
            biased = floats(workgroup, pairs, "f16")
            return unit.pack([(each - bias) * scale for each in biased])
        bias_word = (zero + _F16_1024) * BOTH_HALVES
        scale_pair = scale_bits * BOTH_HALVES
        bias, scale, *biased = (word.splat(1).view(F16) for word in (bias_word, scale_pair, *pairs))
        return [((pair - bias) * scale).view(I32).lane(0) for pair in biased]


class Q8(UniformFormat, Quantiser):
    """Codes from -127 to 127, as in Q8_0."""

    name = "q8"
    bits = 8
    max_code = 127
    zero_point = 128
    cpu_lane_bits = 16

    def holds(self, other: WeightFormat) -> bool:
        if not isinstance(other, QuantisedFormat) or other.num_reordered:
            return False
        has_same_terms = other.layout.term_types == self.layout.term_types
        return other.block_size == self.block_size and has_same_terms and other.has_integer_codes

    def find_scales(self, blocks: Tensor) -> Tensor:
        return blocks.abs().amax(-1, keepdim=True) / 127

    def nearest_codes(self, scaled: Tensor) -> Tensor:
        return scaled.round_().clamp_(-127, 127)


class Q4(UniformFormat, Quantiser):
    """Codes from -8 to 7, as in Q4_0."""

    name = "q4"
    bits = 4
    max_code = 8
    zero_point = 8

    def for_role(self, role: str) -> WeightFormat:
        # Four bits in the head cost more quality than anywhere else.
        return Q8() if role == "head" else self

    def for_new_weights(self) -> WeightFormat:
        return IQ4NL()  # It has the same size, and less error.

    def find_scales(self, blocks: Tensor) -> Tensor:
        return blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -8

    def nearest_codes(self, scaled: Tensor) -> Tensor:
        return scaled.round_().clamp_(-8, 7)


class Q5(UniformFormat):
    name = "q5_0"
    bits = 5
    max_code = zero_point = 16


class Q4WithOffsets(UniformFormat):
    name = "q4_1"
    bits = 4
    max_code = 15
    has_offsets = True


class Q5WithOffsets(UniformFormat):
    name = "q5_1"
    bits = 5
    max_code = 31
    has_offsets = True


class Q4K(Q4WithOffsets):
    name = "q4_k"
    block_size = 256
    group_size = 32
    in_half_blocks = "q4_k_128"


class Q4KIn128(Q4K):
    name = "q4_k_128"
    block_size = 128
    in_half_blocks = ""


class Q5K(Q5WithOffsets):
    name = "q5_k"
    block_size = 256
    group_size = 32
    in_half_blocks = "q5_k_128"


class Q5KIn128(Q5K):
    name = "q5_k_128"
    block_size = 128
    in_half_blocks = ""


class Q6K(UniformFormat):
    name = "q6_k"
    bits = 6
    max_code = zero_point = 32
    block_size = 256
    group_size = 16
    in_half_blocks = "q6_k_128"


class Q6KIn128(Q6K):
    name = "q6_k_128"
    block_size = 128
    in_half_blocks = ""
