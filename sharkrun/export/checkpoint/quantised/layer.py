"""The stored tensors of one quantised linear layer, and how they make a matrix."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from sharkrun.errors import SharkrunError
from sharkrun.export.checkpoint.entries import Entry, Stored
from sharkrun.export.dtypes import FLOATS
from sharkrun.export.weights.base import CHUNK
from sharkrun.export.weights.quantise import Quantised
from sharkrun.export.weights.registry import get_format
from sharkrun.export.weights.scaled import (
    ReorderedIntegers,
    ScaledFormat,
    ScaledIntegers,
    whole_chunks,
)

ALL = 0  # As a side of a `Block`: the matrix's whole side.


class Block(NamedTuple):
    """The weights that share a scale."""

    outputs: int
    inputs: int

    def grid(self, shape: tuple[int, int]) -> tuple[int, int]:
        """The shape of a matrix's scales. The last block on each side may be short."""
        return -(-shape[0] // self.outputs), -(-shape[1] // self.inputs)


PER_TENSOR = Block(ALL, ALL)
PER_CHANNEL = Block(1, ALL)


class Layer:
    """A layer's tensors by the last part of their names. It tracks which have been taken."""

    def __init__(self, name: str, parts: Mapping[str, Stored]) -> None:
        self.name = name
        self.left = dict(parts)

    def kind_of(self, part: str) -> str | None:
        return self.left[part].kind if part in self.left else None

    def take(self, part: str, kinds: Collection[str], ndim: int | None = None) -> Stored:
        if part not in self.left:
            self.refuse(f"has no {part}")
        stored = self.left.pop(part)
        if stored.kind not in kinds:
            self.refuse(f"has {part} stored as {stored.kind}, and not as {' or '.join(kinds)}")
        if ndim not in (None, len(stored.shape)) or 0 in stored.shape:
            self.refuse(f"has {part} of shape {stored.shape}")
        return stored

    def take_shaped(self, part: str, kinds: Collection[str], *shapes: tuple[int, ...]) -> Stored:
        stored = self.take(part, kinds)
        if stored.shape not in shapes:
            self.refuse(
                f"has {part} of shape {stored.shape}, but its other tensors imply {shapes[0]}"
            )
        return stored

    def find_block(
        self, shape: tuple[int, int], scales: tuple[int, ...], allowed: Collection[Block]
    ) -> Block:
        """Says which of the blocks that the config allows gives a matrix scales of this shape."""
        grid = (*scales, 1, 1)[:2] if len(scales) <= 2 else scales
        blocks = [Block(each.outputs or shape[0], each.inputs or shape[1]) for each in allowed]
        fitting = [block for block in blocks if block.grid(shape) == grid]
        if not fitting:
            implied = " or ".join(dict.fromkeys(str(block.grid(shape)) for block in blocks))
            self.refuse(f"has scales of shape {scales}, but its config implies {implied}")
        return min(fitting, key=lambda block: -shape[1] % block.inputs)

    def refuse(self, problem: str) -> NoReturn:
        raise SharkrunError(
            f"the quantised layer {self.name} {problem}: the checkpoint is damaged, or does not "
            "match its quantization_config"
        )

    def checked(self, weights: Quantised) -> Quantised:
        """Refuses scales that give weights beyond f16, to which GPUs dequantise."""
        if not weights.largest_possible().half().isfinite():
            self.refuse("has a scale that is NaN or far too large")
        return weights


@dataclass(frozen=True)
class Coded:
    """A matrix as codes, with terms for each block. The functions read the file."""

    shape: tuple[int, int]
    block: Block
    format: ScaledFormat  # Of any block size.
    read_codes: Callable[[], Tensor]  # i8 [outputs, inputs]
    read_terms: Callable[[], Tensor]  # f32 [*grid, term]
    read_order: Callable[[], Tensor] | None = None  # Sorts the inputs by block, if they are not.

    def entry(self, layer: Layer) -> Entry:
        is_one_block = self.block.inputs >= self.shape[1]
        if self.block.inputs % CHUNK and not is_one_block:
            return self._as_floats()
        format = self._smallest_format()
        if self.read_order:
            assert isinstance(format, ScaledIntegers)
            format = ReorderedIntegers(format, self.shape[1])

        def read() -> Quantised:
            firsts = torch.arange(0, self.shape[1], format.block_size)
            terms = self._terms_by_output()[:, firsts // self.block.inputs].flatten(1)
            order = self.read_order() if self.read_order else None
            codes = self.read_codes() if order is None else self.read_codes()[:, order]
            return layer.checked(Quantised(codes, terms, format, order=order))

        return Entry(self.shape, format.name, read, format)

    def _smallest_format(self) -> ScaledFormat:
        """A short last block is padded, which may cost more than repeating the terms does."""
        inputs = self.shape[1]
        if self.block.inputs >= inputs:
            return self.format.with_block_size(whole_chunks(inputs))
        sizes = (self.block.inputs // parts for parts in (1, 2, 4))
        formats = [self.format.with_block_size(size) for size in sizes if size % CHUNK == 0]
        return min(formats, key=lambda each: -(-inputs // each.block_size) * each.block_words)

    def _terms_by_output(self) -> Tensor:
        return self.read_terms()[torch.arange(self.shape[0]) // self.block.outputs]

    def _as_floats(self) -> Entry:
        """Dequantises to the type of the scales, as the makers' libraries do."""
        kind = self.format.scale_type if self.format.scale_type in FLOATS else "bf16"

        def read() -> Tensor:
            places = self.read_order().argsort() if self.read_order else torch.arange(self.shape[1])
            groups = places // self.block.inputs
            terms = self._terms_by_output()
            values = torch.empty(self.shape, dtype=FLOATS[kind])
            pieces = (each.split(CHUNK) for each in (values, self.read_codes(), terms))
            for out, codes, own_terms in zip(*pieces, strict=True):
                scales, *zero_points = own_terms[:, groups].unbind(-1)
                out.copy_((self.format.code_values(codes) - sum(zero_points)) * scales)
            return values

        reason = f"their groups of {self.block.inputs} are not a multiple of {CHUNK}"
        return Entry(self.shape, kind, read, get_format(kind), dequantised_because=reason)


def fields_of(packed: Tensor, bits: int) -> Tensor:
    """Unpacks u8 fields of 4 or 8 bits along the last axis, from each element's lowest bits up."""
    data = packed.contiguous().flatten().view(torch.uint8).view(*packed.shape[:-1], -1)
    return data if bits == 8 else torch.stack([data & 0xF, data >> 4], -1).flatten(-2)
