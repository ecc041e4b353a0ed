"""The interface of a weight format.

A matrix is stored as tiles of `TILE` output columns (see `packing`), and a tile as i32 words.
A format decides what those words hold. It has two halves, which must agree:

    torch code, which packs tiles at export, and unpacks them as the specification of the kernels
    pieces of kernel, which the matmul and embedding kernels call to read the same words

A tile has one layout for CPUs and one for GPUs, which its `order` ("cpu" or "gpu") names. Both have
the same size and values, so a bundle can be rebuilt for another target with no loss. In the GPU
order every format starts a tile with

    [as many inputs as fill 16 bytes][column][4 words]

so that each thread loads 16 bytes of its own column, and a wave's loads are coalesced.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import Tensor

from sharkrun.export.kernels.dsl.values import INDEX, Value

if TYPE_CHECKING:
    from sharkrun.export.kernels.cpu.workgroup import CpuWorkgroup
    from sharkrun.export.kernels.dsl.memory import Buffer
    from sharkrun.export.kernels.gpu.matrix import MatrixUnit, Words
    from sharkrun.export.kernels.gpu.workgroup import GpuWorkgroup
    from sharkrun.export.weights.quantise import Quantised

TILE = 16  # Output columns in a tile.
BLOCK = 32  # Inputs in a block, unless a format says otherwise.
CHUNK = 32  # Inputs of a row that a CPU rounds together. A block is a whole number of chunks.
RUN = 16  # Consecutive inputs of one column that a GPU thread loads and unpacks together.


class Read(Protocol):
    """Emits a load of 1, 2 or 4 words on a GPU, from an index that is a multiple of that.

    Columns that are `period` apart read the same words.
    """

    def __call__(self, words: Buffer, at: Value, count: int, period: int = TILE) -> list[Value]: ...


class TileColumn(NamedTuple):
    """Where a kernel finds one output column's weights."""

    words: Buffer  # Whole tiles, one after another.
    tile: Value
    column: Value  # Within the tile.
    num_blocks: int  # In each column.


class WeightFormat(ABC):
    """How weights are stored and read. Formats of one class and name are equal."""

    name: str  # Its key in `registry`, which manifests record.
    bits: int  # For each weight, not counting scales.
    block_size: int = BLOCK  # A matrix's inputs are padded to whole blocks.
    gpu_dtype: str  # The float type in which a matrix instruction takes the weights.
    adapter_dtype: str = "f16"  # Of the LoRA matrices of a model in this format.
    # If set, a matrix has so many inputs and stores them in an order of its own: `ops.Reorder`.
    num_reordered: int = 0

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name})"

    @property
    def block_words(self) -> int:
        """The size of one block of all the columns of a tile."""
        return TILE * self.block_size * self.bits // 32

    @property
    def bits_per_weight(self) -> float:
        """Scales included."""
        return 32 * self.block_words / (TILE * self.block_size)

    def for_role(self, role: str) -> WeightFormat:
        """The format of the matrix with this role, such as "head", in a model of this format."""
        return self

    def for_new_weights(self) -> WeightFormat:
        """The format that weights are rounded to when a user asks for this one."""
        return self

    def holds(self, other: WeightFormat) -> bool:
        """Whether this format stores every weight of the other exactly."""
        return self == other

    # Torch. Tiles are [tile, column, input] before packing, and i32 [tile, word] after.

    @abstractmethod
    def stack(self, parts: Sequence[Tensor | Quantised]) -> Tensor | Quantised:
        """Joins the rows of a checkpoint's tensors, as something that `pack` can take."""

    @abstractmethod
    def pack(self, tiles: Tensor | Quantised, order: str) -> Tensor:
        """Rounds floats to this format, and lays them out. Codes are laid out as they are."""

    @abstractmethod
    def unpack(self, packed: Tensor, order: str) -> Tensor | Quantised:
        """The exact inverse of the layout. The result's `float()` dequantises it."""

    # Pieces of kernel. The CPU matmul's are in `FloatFormat` and in `readers`.

    def tile_start(self, source: TileColumn) -> Value:
        """Emits the index of the first word of the column's tile."""
        return source.tile * (source.num_blocks * self.block_words)

    @abstractmethod
    def cpu_gather(self, workgroup: CpuWorkgroup, source: TileColumn, index: Value) -> Value:
        """Emits the column's f32 weights at a vector of input indexes."""

    @property
    def gpu_field_bits(self) -> int:
        """The bits of each weight that the first part of a GPU's tile holds."""
        return self.bits

    @property
    def gpu_run_words(self) -> int:
        """How many words `gpu_load` gives."""
        return RUN * self.gpu_field_bits // 32

    def gpu_load(self, read: Read, source: TileColumn, run: Value) -> list[Value]:
        """Emits the reads of a column's `run`th run. Only this format interprets the words.

        Kernels may hold the words that `read` gives, and call this again to replay them.
        """
        num_words = RUN * self.gpu_field_bits // 32
        first_word = run * num_words  # Counted along the column.
        in_tile = first_word // 4 * (4 * TILE) + source.column * 4 + first_word % 4
        start = source.tile.to(INDEX) * (source.num_blocks * self.block_words) + in_tile.to(INDEX)
        count = min(num_words, 4)
        offsets = range(0, num_words * TILE, count * TILE)
        return [word for offset in offsets for word in read(source.words, start + offset, count)]

    @abstractmethod
    def gpu_floats(self, workgroup: GpuWorkgroup, loaded: Words) -> list[Value]:
        """Emits the `RUN` f32 weights of a loaded run."""

    def gpu_operands(self, unit: MatrixUnit, loaded: Words) -> Words:
        """Emits a loaded run as the matrix unit's operands. Override it to skip the f32 step."""
        return unit.pack(self.gpu_floats(unit.workgroup, loaded))


def as_words(tensor: Tensor, from_axis: int) -> Tensor:
    """Views a tensor's bytes as i32 words, with the axes from `from_axis` on merged into one."""
    # Flattened first: torch refuses the new type if an axis of length 1 has an odd stride.
    return tensor.flatten().view(torch.int32).view(*tensor.shape[:from_axis], -1)


def interleave(tiles: Tensor, group: int) -> Tensor:
    """[tile, column, item] to [tile, group of items, column, item in the group]."""
    return tiles.unflatten(2, (-1, group)).transpose(1, 2)


def deinterleave(stored: Tensor, group: int) -> Tensor:
    """The inverse of `interleave`, whatever the shape of each stored tile."""
    return stored.reshape(len(stored), -1, TILE, group).transpose(1, 2).flatten(2)


def gather_half(
    workgroup: CpuWorkgroup, words: Buffer, base: Value, first_word: Value, element: Value
) -> Value:
    """Emits a gather of 16-bit elements, counted from a word, into the low half of each lane."""
    word = workgroup.gather(words, base, first_word + (element >> 1))
    return word >> ((element & 1) << 4)
