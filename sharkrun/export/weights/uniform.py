"""Formats of evenly spaced codes. Each has the values of the GGUF type that it is named after.

All but q8 only keep the weights of a GGUF file or of an older bundle. `--weights q4` rounds floats
to `tables.IQ4NL`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from sharkrun.export.kernels.dsl.values import I32, Value
from sharkrun.export.weights import halves
from sharkrun.export.weights.base import WeightFormat
from sharkrun.export.weights.numbers import signed_byte
from sharkrun.export.weights.quantise import QuantisedFormat, Quantiser
from sharkrun.export.weights.readers import GpuRun
from sharkrun.export.weights.tables import IQ4NL

if TYPE_CHECKING:
    from sharkrun.export.kernels.cpu.workgroup import CpuWorkgroup
    from sharkrun.export.kernels.gpu.workgroup import GpuWorkgroup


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

    def gpu_code_pairs(self, workgroup: GpuWorkgroup, run: GpuRun) -> halves.CodePairs:
        zero = workgroup.kernel.constant(self.zero_point, I32)
        if self.has_zero_points:
            zero += signed_byte(run.extras[1])
        log_divisor = 0 if self.scale_type == "f16" else self.max_code.bit_length() - 1
        if self.bits == 8:
            return halves.from_bytes(workgroup, run.low, zero, log_divisor)
        high_bits = run.extras[-1]
        return halves.from_nibbles(workgroup, self.layout, run.low, high_bits, zero, log_divisor)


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
