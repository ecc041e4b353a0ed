"""What quantised formats share: weight = code * scale, plus an offset in some formats.

A code is a small signed integer. It is stored as an unsigned field of `bits` bits, and each format
says how the two correspond. Each block of a column has a scale, and perhaps an offset or a zero
point: these are its *terms*. In GGUF's K-quants and in NVFP4 a block is cut into groups, each of
which multiplies every term by a one-byte number of its own.

Fields of 5 or 6 bits are stored in two planes: their low 4 bits, and their high bits. A *chunk* is
32 inputs, and a *line* is a word for each of a tile's 16 columns. A tile's layout is

    cpu   [block][terms, then [chunk][multipliers, lines of high bits, lines of low bits]]
    gpu   the low bits, as `base` describes, then [block][terms, then [chunk][multipliers, lines]]

    terms         [term][column]; on a GPU, a term of n words has column c in word c % n
    multipliers   [group][term][column]

A word of a plane is cut into lanes: of 16 bits on a GPU, and of `cpu_lane_bits` on a CPU.
Consecutive inputs go to consecutive lanes, so one shift and one mask give the fields of
neighbouring inputs. With 4-bit fields in 16-bit lanes, from the lowest bits up:

    | 0 2 4 6 | 1 3 5 7 |

`readers` has the pieces of kernel that read these layouts.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import pad

from sharkrun.errors import SharkrunError
from sharkrun.export.kernels.dsl.values import F32, I8, I32, Value
from sharkrun.export.weights import halves, numbers, readers
from sharkrun.export.weights.base import (
    BLOCK,
    CHUNK,
    Read,
    TileColumn,
    WeightFormat,
    as_words,
    deinterleave,
    interleave,
)
from sharkrun.export.weights.readers import CodeLayout
from sharkrun.export.weights.registry import get_format

if TYPE_CHECKING:
    from sharkrun.export.kernels.cpu.workgroup import CpuWorkgroup
    from sharkrun.export.kernels.dsl.workgroup import Workgroup
    from sharkrun.export.kernels.gpu.matrix import MatrixUnit, Words
    from sharkrun.export.kernels.gpu.workgroup import GpuWorkgroup

__all__ = ["BLOCK", "Quantised", "QuantisedFormat", "Quantiser", "as_tensor"]


@dataclass(frozen=True)
class Quantised:
    """Weights as the codes and terms of a format, before they are packed."""

    codes: Tensor  # i8 [..., inputs]. The last block may be short.
    # [..., blocks * terms]: each block's scale, and then its offset or zero point. They are floats
    # that the format's types hold exactly.
    scales: Tensor
    format: QuantisedFormat
    multipliers: Tensor | None = None  # Bytes, as i8 [..., groups * terms], for whole blocks.
    order: Tensor | None = None  # The input that each column of codes is, if the format reorders.

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def group_terms(self) -> Tensor:
        """Gives f32 [..., group, term], where a block with no multipliers is one group."""
        layout = self.format.layout
        terms = self.scales.float().unflatten(-1, (-1, layout.num_terms))
        if self.multipliers is None:
            return terms
        multipliers = numbers.decode(self.multipliers, self.format.multiplier_type)
        shape = (terms.shape[-2], -1, layout.num_terms)
        return (terms[..., None, :] * multipliers.unflatten(-1, shape)).flatten(-3, -2)

    def float(self) -> Tensor:
        """Dequantises them."""
        terms = self.group_terms()
        codes = self.format.code_values(self.padded().codes).unflatten(-1, (terms.shape[-2], -1))
        if self.format.has_zero_points:
            values = (codes - terms[..., 1:]).mul_(terms[..., :1])
        elif self.format.has_offsets:
            values = (codes * terms[..., :1]).add_(terms[..., 1:])
        else:
            values = codes * terms[..., :1]
        values = values.flatten(-2)[..., : self.shape[-1]]
        return values if self.order is None else values[..., self.order.argsort()]

    def padded(self) -> Quantised:
        """Fills a short last block with zero codes."""
        missing = -self.shape[-1] % self.format.block_size
        return replace(self, codes=pad(self.codes, (0, missing))) if missing else self

    def largest_possible(self) -> Tensor:
        """Gives a bound on the weights' magnitudes, from the terms alone."""
        largest = self.group_terms().abs().flatten(0, -2).amax(0)
        if self.format.has_zero_points:
            return largest[0] * (self.format.max_code + largest[1])
        return largest[0] * self.format.max_code + largest[1:].sum()

    def map(self, change: Callable[[Tensor], Tensor]) -> Quantised:
        """Applies a function to each of its tensors that has an axis of outputs."""
        multipliers = None if self.multipliers is None else change(self.multipliers)
        return replace(
            self, codes=change(self.codes), scales=change(self.scales), multipliers=multipliers
        )

    def __getitem__(self, cut: slice | Tensor | tuple[slice | Tensor, slice]) -> Tensor | Quantised:
        """Some rows, or rows and columns, of a matrix: as floats, if no format holds the codes."""
        rows, columns = cut if isinstance(cut, tuple) else (cut, slice(None))
        kept = self.map(lambda each: each[rows])
        start, stop, step = columns.indices(self.shape[1])
        format = self.format.for_slice(start, stop) if step == 1 else None
        if format is None:
            return kept.float()[:, columns]
        firsts = torch.arange(start, stop, format.block_size)  # The new blocks' first inputs.
        terms = kept.scales.unflatten(1, (-1, format.layout.num_terms))
        scales = terms[:, firsts // self.format.block_size].flatten(1)
        multipliers = kept.multipliers
        if multipliers is not None:
            first = start // format.group_size * format.layout.num_terms
            count = scales.shape[1] * format.block_size // format.group_size
            multipliers = multipliers[:, first : first + count]
            multipliers = pad(multipliers, (0, count - multipliers.shape[1]))
        return Quantised(kept.codes[:, start:stop], scales, format, multipliers, self.order)


def as_tensor(weights: Tensor | Quantised) -> Tensor:
    """Dequantises codes, and leaves floats in the type that they have."""
    return weights if isinstance(weights, Tensor) else weights.float()


class QuantisedFormat(WeightFormat):
    """Codes and terms. A CPU rounds activations to integers too, and sums each group exactly.

    A new format defines the abstract methods. The rest then work, and may be overridden for speed.
    Such a format stores codes that a checkpoint brings. One that rounds floats is a `Quantiser`.
    """

    max_code: int  # The largest magnitude of a code.
    has_integer_codes = True  # If not, a CPU multiplies in floats.
    has_offsets: bool = False
    has_zero_points = False  # Then the second term is a code, and the offset is -code * scale.
    scale_type = "f16"  # As `numbers` names it. An offset has the same type.
    multiplier_type = "i8"
    in_half_blocks = ""  # Names a format that is the same but for blocks of half the size.
    group_size: int = 0  # If set, to 16 or 32, so many inputs share multipliers.
    cpu_lane_bits: int = 8
    gpu_dtype = "f16"

    @abstractmethod
    def to_fields(self, codes: Tensor) -> Tensor:
        """i32 codes to the unsigned fields that are stored."""

    @abstractmethod
    def from_fields(self, fields: Tensor) -> Tensor:
        """The inverse of `to_fields`."""

    @abstractmethod
    def decode(self, field: Value) -> Value:
        """Emits `from_fields`, for a scalar or a vector of i32."""

    def code_values(self, codes: Tensor) -> Tensor:
        """The numbers that i8 codes stand for."""
        return codes

    def field_value(self, workgroup: Workgroup, field: Value) -> Value:
        """Emits the f32 that a field stands for."""
        return self.decode(field).to(F32)

    def for_slice(self, start: int, stop: int) -> QuantisedFormat | None:
        """The format that holds this range of a matrix's inputs exactly, if there is one."""
        if start % self.block_size == 0 and stop % self.block_size == 0:
            return self
        halved = get_format(self.in_half_blocks) if self.in_half_blocks else None
        return halved.for_slice(start, stop) if isinstance(halved, QuantisedFormat) else None

    @property
    def layout(self) -> CodeLayout:
        types = [self.scale_type]
        if self.has_offsets:
            types.append("i8" if self.has_zero_points else self.scale_type)
        return CodeLayout(self.bits, self.block_size, self.group_size, tuple(types))

    @property
    def block_words(self) -> int:
        return self.layout.block_words

    @property
    def gpu_field_bits(self) -> int:
        return self.layout.low_bits

    # Torch.

    def quantise(self, weights: Tensor) -> Quantised:
        raise TypeError(f"{self.name} keeps a checkpoint's codes, and cannot round floats")

    def stack(self, parts: Sequence[Tensor | Quantised]) -> Tensor | Quantised:
        """Joins rows. Codes that this format holds are kept, and not rounded a second time."""
        kept = [part if self._keeps(part) else as_tensor(part) for part in parts]
        tensors = [part for part in kept if isinstance(part, Tensor)]
        if len(tensors) == len(kept):  # `pack` will quantise them, a few tiles at a time.
            return torch.cat(tensors) if len(tensors) > 1 else tensors[0]
        if len(kept) == 1 and isinstance(kept[0], Quantised):
            return replace(kept[0], format=self)
        coded = [self.quantise(part) if isinstance(part, Tensor) else part for part in kept]
        codes = torch.cat([part.codes for part in coded])
        scales = torch.cat([part.scales for part in coded])
        multipliers = [part.multipliers for part in coded if part.multipliers is not None]
        return Quantised(codes, scales, self, torch.cat(multipliers) if multipliers else None)

    def _keeps(self, part: Tensor | Quantised) -> bool:
        return isinstance(part, Quantised) and self.holds(part.format)

    def pack(self, tiles: Tensor | Quantised, order: str) -> Tensor:
        if isinstance(tiles, Tensor):
            tiles = self.quantise(tiles)
        layout = self.layout
        fields = self.to_fields(tiles.codes.int())
        low = self._pack_plane(fields & layout.low_mask, layout.low_bits, order)

        # Each of these is in the order of the chunks.
        parts = [] if tiles.multipliers is None else [tiles.multipliers.mT]
        if layout.high_bits:
            parts.append(self._pack_plane(fields >> layout.low_bits, layout.high_bits, order).mT)
        if order == "cpu":
            parts.append(low.mT)
        blocks = self._pack_terms(tiles.scales, order)
        if parts:
            num_chunks = fields.shape[2] // CHUNK
            chunks = [as_words(part, 1).unflatten(1, (num_chunks, -1)) for part in parts]
            blocks = torch.cat([blocks, torch.cat(chunks, 2).view(*blocks.shape[:2], -1)], 2)
        if order == "cpu":
            return blocks.flatten(1)
        return torch.cat([interleave(low, 4).flatten(1), blocks.flatten(1)], 1)

    def unpack(self, packed: Tensor, order: str) -> Quantised:
        layout = self.layout
        num_blocks = packed.shape[1] // self.block_words
        num_chunks = num_blocks * layout.chunks_per_block
        first_part, rest = packed.tensor_split(
            [num_chunks * layout.low_words * (order == "gpu")], 1
        )
        terms, chunks = rest.unflatten(1, (num_blocks, -1)).tensor_split([layout.term_words], 2)
        chunks = chunks.reshape(len(packed), num_chunks, chunks.shape[2] // layout.chunks_per_block)
        multipliers, high, low = chunks.tensor_split([layout.high_start, layout.low_start], 2)

        low = deinterleave(first_part, 4) if order == "gpu" else deinterleave(low, 1)
        fields = self._unpack_plane(low, layout.low_bits, order)
        if layout.high_bits:
            high_bits = self._unpack_plane(deinterleave(high, 1), layout.high_bits, order)
            fields |= high_bits << layout.low_bits
        return Quantised(
            self.from_fields(fields).to(torch.int8),
            self._unpack_terms(terms, order),
            self,
            deinterleave(multipliers.contiguous().view(torch.int8), 1) if self.group_size else None,
        )

    def _pack_terms(self, scales: Tensor, order: str) -> Tensor:
        """[tile, column, block and term] to [tile, block, word]."""
        types = self.layout.term_types
        words = []
        for term, kind in enumerate(types):
            stored = numbers.encode(scales[..., term :: len(types)].mT, kind)
            if order == "gpu":
                stored = stored.unflatten(2, (32 // numbers.bits_of(kind), -1)).mT
            words.append(as_words(stored.contiguous(), 2))
        return torch.cat(words, 2)

    def _unpack_terms(self, words: Tensor, order: str) -> Tensor:
        layout = self.layout
        terms = []
        for term, kind in enumerate(layout.term_types):
            own = words[..., layout.term_start(term) : layout.term_start(term + 1)]
            values = numbers.decode(own.flatten().contiguous(), kind).view(*own.shape, -1)
            terms.append((values.mT if order == "gpu" else values).flatten(2).mT)
        return torch.stack(terms, -1).flatten(2)

    def _pack_plane(self, fields: Tensor, bits: int, order: str) -> Tensor:
        """[tile, column, input] to [tile, column, word]."""
        shifts = self._shifts(bits, order, fields.device)
        return (fields.unflatten(2, (-1, len(shifts))) << shifts).sum(-1, dtype=torch.int32)

    def _unpack_plane(self, words: Tensor, bits: int, order: str) -> Tensor:
        shifted = words[..., None] >> self._shifts(bits, order, words.device)
        return (shifted & ((1 << bits) - 1)).flatten(2)

    def _shifts(self, bits: int, order: str, device: torch.device) -> Tensor:
        index = torch.arange(32 // bits, dtype=torch.int32, device=device)
        return readers.field_shift(index, bits, self.cpu_lane_bits if order == "cpu" else 16)

    # Pieces of CPU kernel.

    @property
    def cpu_zero_point(self) -> int:
        """What `cpu_bytes` adds to each code, to make it unsigned."""
        return self.max_code

    @property
    def cpu_max_byte(self) -> int:
        """The largest result of `cpu_bytes`. Small ones are faster on some CPUs."""
        return self.cpu_zero_point + self.max_code

    def cpu_bytes(self, workgroup: CpuWorkgroup, fields: Value) -> Value:
        """Emits a vector of fields, each in a byte, as their codes plus `cpu_zero_point`."""
        return (self.decode(fields.to(I32) & 0xFF) + self.cpu_zero_point).to(I8)

    def cpu_gather(self, workgroup: CpuWorkgroup, source: TileColumn, index: Value) -> Value:
        return readers.cpu_gather(self, workgroup, source, index)

    # Pieces of GPU kernel.

    @property
    def gpu_run_words(self) -> int:
        return super().gpu_run_words + self.layout.gpu_extra_words

    def gpu_load(self, read: Read, source: TileColumn, run: Value) -> list[Value]:
        low_bits = super().gpu_load(read, source, run)
        return [*low_bits, *readers.gpu_load_extras(self.layout, read, source, run)]

    def gpu_floats(self, workgroup: GpuWorkgroup, loaded: Words) -> list[Value]:
        return readers.GpuRun(self.layout, loaded).floats(workgroup, self)

    def gpu_code_pairs(
        self, workgroup: GpuWorkgroup, run: readers.GpuRun
    ) -> halves.CodePairs | None:
        """Emits a run's codes as f16, if the format has a short way to on this target."""
        return None

    def gpu_operands(self, unit: MatrixUnit, loaded: Words) -> Words:
        workgroup = unit.workgroup
        run = readers.GpuRun(self.layout, loaded)
        has_halves = unit.kind == "f16" and workgroup.has_f16
        codes = self.gpu_code_pairs(workgroup, run) if has_halves else None
        if codes is None:
            return super().gpu_operands(unit, loaded)
        scale, *others = run.terms(workgroup, self)
        offset = others[0] if others and not self.has_zero_points else None
        return halves.scaled(codes, scale, offset)


class Quantiser(QuantisedFormat):
    """A format that can round floats. It has a scale for each block, and no other term."""

    needs_calibration: bool = False  # Whether export guides its rounding with a text.

    @abstractmethod
    def find_scales(self, blocks: Tensor) -> Tensor:
        """f32 [..., block_size] to each block's scale, [..., 1]."""

    @abstractmethod
    def nearest_codes(self, scaled: Tensor) -> Tensor:
        """Rounds weights that have been divided by their scales. It may work in place."""

    def find_weighted_scales(self, blocks: Tensor, importance: Tensor) -> Tensor:
        """`find_scales`, given what each input's squared error costs, [blocks, block_size]."""
        return self.find_scales(blocks)

    def stored_scales(self, scales: Tensor) -> Tensor:
        """Rounds scales to f16, or refuses them."""
        scales = scales.half()
        # GPUs dequantise to f16, which has to hold the largest weight.
        if (scales * self.max_code).isinf().any():
            raise SharkrunError(f"a weight is too large for {self.name}: use --weights native")
        return scales

    def quantise(self, weights: Tensor) -> Quantised:
        """Rounds floats, in blocks along their last axis."""
        blocks = weights.float().unflatten(-1, (-1, self.block_size))
        scales = self.stored_scales(self.find_scales(blocks))
        codes = self.nearest_codes((blocks / scales).nan_to_num_(0))
        return Quantised(codes.to(torch.int8).flatten(-2), scales.squeeze(-1), self)
