"""The stored form of a weight matrix.

A matrix [outputs, inputs] is padded with zeros and cut into tiles of 16 output columns. Each tile
is a contiguous run of i32 words, so that a kernel streams it from start to end, and the matrix's
format decides what the words hold. Tiles come in pairs. In a gated matrix, a pair is the gate's
tile and the up matrix's tile for the same columns.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from sharkrun.export.weights.base import CHUNK, TILE, WeightFormat
from sharkrun.export.weights.mapping import release
from sharkrun.export.weights.quantise import Quantised
from sharkrun.export.weights.registry import get_format

_TILES_AT_ONCE = 64  # Bounds the size of temporaries.
_PIECE_WEIGHTS = 1 << 22  # And so does this, where a matrix is packed in pieces.
_Rows = TypeVar("_Rows", Tensor, Tensor | Quantised)


@dataclass(frozen=True)
class Matrix:
    """The shape and layout of a packed matrix. It does not hold the weights."""

    outputs: int
    inputs: int
    format: WeightFormat  # The constructor also takes a format's name.
    gated: bool = False  # Holds two matrices of this size: the gate and the up matrix.
    order: str = "cpu"  # Or "gpu": the layout within a tile.
    max_bytes: int = 0  # If set, the tiles are stored in several shards of at most this size.
    count: int = 1  # Of experts. Each is a matrix as above, and their tiles follow each other.

    def __post_init__(self) -> None:
        if isinstance(self.format, str):
            object.__setattr__(self, "format", get_format(self.format))

    @property
    def num_pairs(self) -> int:
        """The pairs of tiles in one expert's matrix."""
        outputs_per_pair = TILE if self.gated else 2 * TILE
        return -(-self.outputs // outputs_per_pair)

    @property
    def num_tiles(self) -> int:
        return 2 * self.num_pairs

    @property
    def num_blocks(self) -> int:
        return -(-self.inputs // self.format.block_size)

    @property
    def num_chunks(self) -> int:
        return self.padded_inputs // CHUNK

    @property
    def padded_inputs(self) -> int:
        return self.num_blocks * self.format.block_size

    @property
    def tile_words(self) -> int:
        return self.num_blocks * self.format.block_words

    @property
    def shards(self) -> list[range]:
        """The tiles in each shard, which has whole pairs."""
        total = self.count * self.num_tiles
        pair_bytes = 2 * 4 * self.tile_words
        step = 2 * (self.max_bytes // pair_bytes) or total
        return [range(first, min(first + step, total)) for first in range(0, total, step)]

    def stack(self, parts: Sequence[Tensor | Quantised]) -> Tensor | Quantised:
        """Joins the rows of a checkpoint's tensors, for `pack`."""
        return self.format.stack(parts)

    def pack(self, weight: Tensor | Quantised) -> Tensor:
        """Packs [outputs, inputs], or the gate stacked on the up matrix, as [tiles, words]."""
        values = weight if isinstance(weight, Tensor) else weight.codes
        packed = values.new_empty(self.num_tiles, self.tile_words, dtype=torch.int32)
        for out, tiles in zip(packed.split(_TILES_AT_ONCE), self._chunks(weight), strict=True):
            out.copy_(self.format.pack(tiles, self.order))
        return packed

    def pack_in_pieces(self, parts: Sequence[Tensor | Quantised]) -> Iterator[Tensor]:
        """Yields the tiles of `pack(stack(parts))` a few at a time, and copies no part whole."""
        step = max(_PIECE_WEIGHTS // self.inputs // (2 * TILE), 1) * 2 * TILE
        for start in range(0, self.outputs, step):
            piece = replace(self, outputs=min(step, self.outputs - start))
            starts = (start, self.outputs + start) if self.gated else (start,)
            rows = [each for first in starts for each in _rows(parts, first, piece.outputs)]
            yield piece.pack(piece.stack(rows))

    def reorder(self, packed: Tensor, order: str) -> Tensor:
        """Repacks tiles that are stored in another order, keeping their values exactly."""
        if order == self.order:
            return packed
        chunks = (self.format.unpack(chunk, order) for chunk in packed.split(_TILES_AT_ONCE))
        return torch.cat([self.format.pack(tiles, self.order) for tiles in chunks])

    def multiply(self, x: Tensor, *shards: Tensor, expert: int = 0) -> Tensor:
        """Maps [rows, inputs] to [rows, outputs], or to the gate's outputs and then the up's."""
        # Small results that were allocated between the temporaries would keep those from being
        # reused, and the heap would grow to the size of the matrix in f32.
        y = x.new_empty(len(x), self.num_tiles * TILE)
        for index, out in enumerate(y.split(_TILES_AT_ONCE * TILE, 1)):
            first = expert * self.num_tiles + index * _TILES_AT_ONCE
            tiles = _rows(shards, first, out.shape[1] // TILE)
            out.copy_(linear(x, self._dequantise(tiles).flatten(0, 1)))
        num_matrices = 2 if self.gated else 1
        y = y.unflatten(1, (-1, num_matrices, TILE)).transpose(1, 2).flatten(2)
        return y[..., : self.outputs].flatten(1)

    def look_up(self, columns: Tensor, *shards: Tensor) -> Tensor:
        """Gives the f32 weights of these outputs, of a matrix that is not gated."""
        values = []
        for some in columns.split(_TILES_AT_ONCE):
            tiles = [each for tile in (some // TILE).tolist() for each in _rows(shards, tile, 1)]
            values.append(self._dequantise(tiles)[torch.arange(len(some)), some % TILE])
        return torch.cat(values)

    def _chunks(self, weight: Tensor | Quantised) -> Iterator[Tensor | Quantised]:
        """Cuts a matrix into tiles, and yields a few at a time."""
        if isinstance(weight, Tensor):
            yield from self._tiles(weight, self.padded_inputs).split(_TILES_AT_ONCE)
            return
        tiles = weight.padded().map(lambda each: self._tiles(each, each.shape[1]))
        for first in range(0, self.num_tiles, _TILES_AT_ONCE):
            yield tiles.map(itemgetter(slice(first, first + _TILES_AT_ONCE)))

    def _tiles(self, rows: Tensor, width: int) -> Tensor:
        """Pads [outputs, n] to [tile, column, width], alternating a gated matrix's two halves."""
        matrices = rows.unflatten(0, (-1, self.outputs))
        columns = self.num_tiles * TILE // len(matrices)
        if (columns, width) != matrices.shape[1:]:
            matrices = pad(matrices, (0, width - matrices.shape[2], 0, columns - self.outputs))
        return matrices.unflatten(1, (-1, TILE)).transpose(0, 1).flatten(0, 1)

    def _dequantise(self, packed: Sequence[Tensor]) -> Tensor:
        """Runs of [tile, word] to f32 [tile, column, input], without the padding inputs.

        Those that are mapped from a file leave memory again, so a model of any size can be run.
        """
        tiles = self.format.unpack(torch.cat([*packed]), self.order)
        for each in packed:
            release(each)
        return tiles.float()[..., : self.inputs].contiguous()


def _rows(parts: Sequence[_Rows], first: int, count: int) -> list[_Rows]:
    """Gives views of some rows of the tensor that the parts would make, if they were joined."""
    views = []
    for part in parts:
        rows = slice(max(first, 0), max(first + count, 0))
        if range(part.shape[0])[rows]:
            views.append(part[rows] if isinstance(part, Tensor) else part.map(itemgetter(rows)))
        first -= part.shape[0]
    return views
