"""The stored form of a weight matrix, the same on every target.

A matrix [outputs, inputs] is padded with zeros and cut into tiles of 16 output columns, each
contiguous, so that a thread streams a tile from start to end. It is held as i32 words.

    f32, f16, bf16   [tile][input][column]
    q8               [tile][block of 32 inputs][16 f16 scales, then [pair of inputs][column][2] i8]

Tiles come in pairs. In a gated matrix a pair is the gate and the up tile of the same columns.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from sharkrun.errors import SharkrunError

TILE = 16
BLOCK = 32
SCALE_WORDS = TILE // 2
FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_BLOCK_WORDS = {"f32": 512, "f16": 256, "bf16": 256, "q8": SCALE_WORDS + 128}
_TILES_AT_ONCE = 64  # Bounds the temporaries of packing a large matrix.


@dataclass(frozen=True)
class Matrix:
    outputs: int
    inputs: int
    kind: str  # f32, f16, bf16 or q8
    gated: bool = False  # Holds two matrices of this size.

    @property
    def num_tiles(self) -> int:
        return 2 * -(-self.outputs // (TILE if self.gated else 2 * TILE))

    @property
    def num_blocks(self) -> int:
        return -(-self.inputs // BLOCK)

    @property
    def block_words(self) -> int:
        return _BLOCK_WORDS[self.kind]

    @property
    def tile_words(self) -> int:
        return self.num_blocks * self.block_words

    def pack(self, weight: Tensor) -> Tensor:
        """[outputs, inputs], or the gate stacked on the up matrix, to [tiles, words]."""
        parts = weight.reshape(-1, self.outputs, self.inputs)
        columns, inputs = self.num_tiles * TILE // len(parts), self.num_blocks * BLOCK
        if (columns, inputs) != (self.outputs, self.inputs):
            parts = pad(parts, (0, inputs - self.inputs, 0, columns - self.outputs))
        tiles = parts.unflatten(1, (-1, TILE)).transpose(0, 1).flatten(0, 1)
        packed = torch.empty(self.num_tiles, self.tile_words, dtype=torch.int32)
        for some, into in zip(*(t.split(_TILES_AT_ONCE) for t in (tiles, packed)), strict=True):
            into.copy_(self._encode(some).view(torch.int32))
        return packed

    def unpack(self, packed: Tensor) -> Tensor:
        """The f32 matrix that `packed` stands for, in the shape that `pack` takes."""
        if self.kind == "q8":
            blocks = packed.unflatten(1, (self.num_blocks, -1))
            scales = blocks[..., :SCALE_WORDS].view(torch.float16).float()
            codes = blocks[..., SCALE_WORDS:].view(torch.int8).unflatten(2, (-1, TILE, 2))
            tiles = (codes * scales[:, :, None, :, None]).permute(0, 3, 1, 2, 4).flatten(2)
        else:
            tiles = packed.view(FLOATS[self.kind]).float().unflatten(1, (-1, TILE)).transpose(1, 2)
        parts = tiles.unflatten(0, (-1, 1 + self.gated)).transpose(0, 1).flatten(1, 2)
        return parts[:, : self.outputs, : self.inputs].flatten(0, 1)

    def _encode(self, tiles: Tensor) -> Tensor:
        if self.kind != "q8":
            return tiles.transpose(1, 2).to(FLOATS[self.kind]).flatten(1).contiguous()
        blocks = tiles.float().unflatten(2, (-1, BLOCK))  # [tile, column, block, input]
        scales = (blocks.abs().amax(-1) / 127).half()
        if scales.isinf().any():
            raise SharkrunError("a weight is too large for q8's f16 scales: use --weights native")
        codes = (blocks / scales[..., None]).nan_to_num(0).round().clamp(-127, 127).to(torch.int8)
        codes = codes.unflatten(3, (-1, 2)).permute(0, 2, 3, 1, 4).flatten(2)
        scales = scales.transpose(1, 2).flatten().view(torch.int8).view(*codes.shape[:2], -1)
        return torch.cat([scales, codes], 2).flatten(1)
