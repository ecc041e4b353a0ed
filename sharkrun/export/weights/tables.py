"""Formats whose 4-bit fields index a table of unevenly spaced codes: GGUF's IQ4_NL and IQ4_XS."""

from __future__ import annotations

from typing import TYPE_CHECKING

import gguf
import torch
from torch import Tensor

from sharkrun.export.kernels.dsl.values import I32, Value
from sharkrun.export.weights import halves
from sharkrun.export.weights.quantise import QuantisedFormat, Quantiser

if TYPE_CHECKING:
    from sharkrun.export.kernels.cpu.workgroup import CpuWorkgroup
    from sharkrun.export.kernels.gpu.workgroup import GpuWorkgroup
    from sharkrun.export.weights.readers import GpuRun

CODES: tuple[int, ...] = gguf.quants.IQ4_NL.kvalues  # In ascending order.


# The codes that a search tries mapping a block's largest weight to. Past the table's end it clips.
_CANDIDATES = (-127, -136, -120, -113, -104, 113, 121)
_WEIGHTS_AT_ONCE = 1 << 17  # In that search, so that its temporaries stay in the cache.
# Midpoints between codes are multiples of a half, so this has the nearest code of each such step.
_MIDPOINTS = (torch.tensor(CODES[:-1]) + torch.tensor(CODES[1:])) / 2
_NEAREST = torch.tensor(CODES).float()[
    torch.bucketize(torch.arange(-256, 256) / 2 + 0.25, _MIDPOINTS)
]


class _TableFormat(QuantisedFormat):
    bits = 4
    max_code = 127

    def to_fields(self, codes: Tensor) -> Tensor:
        table = torch.tensor(CODES, dtype=codes.dtype, device=codes.device)
        return torch.bucketize(codes.contiguous(), table, out_int32=True)

    def from_fields(self, fields: Tensor) -> Tensor:
        return torch.tensor(CODES, dtype=torch.int32, device=fields.device)[fields]

    def decode(self, field: Value) -> Value:
        """Keeps the table in four words. The field's high bits pick one, and the rest a byte."""
        table = bytes(code % 256 for code in CODES)
        kind = I32 * field.type.lanes
        words = [
            field.code.constant(int.from_bytes(table[at : at + 4], "little"), kind)
            for at in range(0, 16, 4)
        ]
        is_odd = (field & 4) != 0
        word = (field >= 8).where(
            is_odd.where(words[3], words[2]), is_odd.where(words[1], words[0])
        )
        return (word << (24 - (field & 3) * 8)).shift_signed(24)

    def cpu_bytes(self, workgroup: CpuWorkgroup, fields: Value) -> Value:
        if not workgroup.isa.byte_lookup:
            return super().cpu_bytes(workgroup, fields)
        return workgroup.look_up([code + self.cpu_zero_point for code in CODES], fields)

    def gpu_code_pairs(self, workgroup: GpuWorkgroup, run: GpuRun) -> halves.CodePairs | None:
        """Looks four fields up in each half of the table. The half that lacks one gives zero."""
        if workgroup.target.family != "cuda":
            return None
        negated = [-code for code in CODES[:8]]
        words = []
        for word in run.low:
            fields = halves.permute(word, 0, 0x3120)  # Each half now has four consecutive inputs.
            flipped = fields ^ 0x88888888
            for shift in (0, 16):
                positive = halves.look_up(workgroup, CODES[8:], flipped >> shift)
                negative = halves.look_up(workgroup, negated, fields >> shift)
                words.append(positive + 0x80808080 - negative)
        return halves.from_bytes(workgroup, words, workgroup.kernel.constant(0x80, I32))


class IQ4NL(_TableFormat, Quantiser):
    """Its codes are densest near zero, as weights are."""

    name = "iq4_nl"
    needs_calibration = True

    def nearest_codes(self, scaled: Tensor) -> Tensor:
        steps = scaled.mul_(2).add_(256).clamp_(0, len(_NEAREST) - 1).int()
        return _NEAREST.to(scaled.device).index_select(0, steps.flatten()).view(scaled.shape)

    def find_scales(self, blocks: Tensor) -> Tensor:
        return self.find_weighted_scales(blocks, blocks.new_ones(blocks.shape[-2:]))

    def find_weighted_scales(self, blocks: Tensor, importance: Tensor) -> Tensor:
        parts = blocks.split(max(_WEIGHTS_AT_ONCE // blocks[0].numel(), 1))
        return torch.cat([self._search(part, importance) for part in parts])

    def _search(self, blocks: Tensor, importance: Tensor) -> Tensor:
        """Tries a few roundings, fits a least-squares scale to each, and keeps the best."""
        largest = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True))
        relative = (blocks / largest).nan_to_num_(0)
        best_scale = torch.zeros_like(largest)
        best_gain = torch.zeros_like(largest)
        for candidate in _CANDIDATES:
            codes = self.nearest_codes(relative * candidate)
            weighted = codes * importance
            dot = (weighted * relative).sum(-1, keepdim=True)
            scale = dot / weighted.mul_(codes).sum(-1, keepdim=True)
            gain = scale * dot  # The squared error is the block's squared norm, less this.
            best_scale = torch.where(gain > best_gain, scale, best_scale)
            best_gain = best_gain.maximum(gain)
        return best_scale * largest


class IQ4XS(_TableFormat):
    name = "iq4_xs"
    block_size = 256
    group_size = 32
    in_half_blocks = "iq4_xs_128"


class IQ4XSIn128(IQ4XS):
    name = "iq4_xs_128"
    block_size = 128
    in_half_blocks = ""
