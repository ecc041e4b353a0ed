"""The formats that store plain floats: f32, f16 and bf16.

A tile in the CPU order is [input][column], so one vector load gives an input's weight in all 16
columns. bf16 is [pair of inputs][column] words instead: a shift widens the low half of each word,
and a mask the high half, with no shuffle. `base` describes the GPU order.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from sharkrun.export.dtypes import FLOATS
from sharkrun.export.kernels.dsl.values import F32, I16, Value
from sharkrun.export.kernels.gpu.matrix import floats
from sharkrun.export.weights.base import (
    TILE,
    TileColumn,
    WeightFormat,
    as_words,
    deinterleave,
    gather_half,
    interleave,
)
from sharkrun.export.weights.quantise import Quantised, as_tensor

if TYPE_CHECKING:
    from sharkrun.export.kernels.cpu.workgroup import CpuWorkgroup
    from sharkrun.export.kernels.dsl.memory import Buffer
    from sharkrun.export.kernels.gpu.matrix import MatrixUnit, Words
    from sharkrun.export.kernels.gpu.workgroup import GpuWorkgroup


class FloatFormat(WeightFormat):
    """Floats of the type `gpu_dtype`, which a CPU widens to f32 and multiplies with FMA."""

    cpu_group: int = 1  # Inputs of a column that lie side by side in the CPU order.

    def stack(self, parts: Sequence[Tensor | Quantised]) -> Tensor:
        tensors = [as_tensor(part) for part in parts]
        return torch.cat(tensors) if len(tensors) > 1 else tensors[0]

    def pack(self, tiles: Tensor | Quantised, order: str) -> Tensor:
        rounded = as_tensor(tiles).to(FLOATS[self.gpu_dtype])
        return as_words(interleave(rounded, self._group(order)), 1)

    def unpack(self, packed: Tensor, order: str) -> Tensor:
        return deinterleave(packed.view(FLOATS[self.gpu_dtype]), self._group(order))

    def _group(self, order: str) -> int:
        return self.cpu_group if order == "cpu" else 128 // self.bits

    @property
    def input_words(self) -> int:
        """The size of one input's weights in all the columns of a tile."""
        return TILE * self.bits // 32

    @abstractmethod
    def cpu_load(self, workgroup: CpuWorkgroup, words: Buffer, at: Value, is_odd: bool) -> Value:
        """Emits one input's f32 weights in a tile's 16 columns.

        `at` is the tile's start plus `input_words` for each earlier input.
        """

    def gpu_floats(self, workgroup: GpuWorkgroup, loaded: Words) -> list[Value]:
        return floats(workgroup, loaded, self.gpu_dtype)

    def gpu_operands(self, unit: MatrixUnit, loaded: Words) -> Words:
        return unit.operands(loaded, self.gpu_dtype)


class Float32(FloatFormat):
    name = "f32"
    bits = 32
    gpu_dtype = "f32"
    adapter_dtype = "f32"

    def holds(self, other: WeightFormat) -> bool:
        return True

    def cpu_load(self, workgroup: CpuWorkgroup, words: Buffer, at: Value, is_odd: bool) -> Value:
        return words.load(at, self.input_words).view(F32)

    def cpu_gather(self, workgroup: CpuWorkgroup, source: TileColumn, index: Value) -> Value:
        base = self.tile_start(source)
        return workgroup.gather(source.words, base, index * TILE + source.column).view(F32)


class Float16(FloatFormat):
    name = "f16"
    bits = 16
    gpu_dtype = "f16"

    def cpu_load(self, workgroup: CpuWorkgroup, words: Buffer, at: Value, is_odd: bool) -> Value:
        return workgroup.widen(words.load(at, self.input_words).view(I16), "f16")

    def cpu_gather(self, workgroup: CpuWorkgroup, source: TileColumn, index: Value) -> Value:
        base = self.tile_start(source)
        half = gather_half(workgroup, source.words, base, index * self.input_words, source.column)
        return workgroup.widen(half, "f16")


class BFloat16(FloatFormat):
    name = "bf16"
    bits = 16
    gpu_dtype = "bf16"
    cpu_group = 2

    def cpu_load(self, workgroup: CpuWorkgroup, words: Buffer, at: Value, is_odd: bool) -> Value:
        if is_odd:
            pairs = words.load(at - self.input_words, TILE)
            return (pairs & -0x10000).view(F32)
        return (words.load(at, TILE) << 16).view(F32)

    def cpu_gather(self, workgroup: CpuWorkgroup, source: TileColumn, index: Value) -> Value:
        base = self.tile_start(source)
        pair = index // 2 * TILE + source.column
        return workgroup.widen(gather_half(workgroup, source.words, base, pair, index & 1), "bf16")
