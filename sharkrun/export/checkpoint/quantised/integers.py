"""Reads layers of integers, for which weight = (field - zero point) * scale.

Fields and zero points are unsigned, and are packed into i32 words from the lowest bits up:

                         fields                    zero points               scales
    GPTQ                 [packed inputs][output]   [group][packed outputs]   [group][output]
    AWQ                  [input][packed outputs]   the same                  the same
    compressed-tensors   [output][packed inputs]   [packed outputs][group]   [output][group]

compressed-tensors may instead have a signed byte for each weight and zero point. Codes here are
always signed: both are less half of their range.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from sharkrun.export.checkpoint.entries import FLOAT_KINDS, Entry, Stored
from sharkrun.export.checkpoint.quantised.layer import Block, Coded, Layer, fields_of
from sharkrun.export.weights.base import CHUNK
from sharkrun.export.weights.scaled import ScaledIntegers

_INDEX_KINDS = ("i32", "i64")
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # Which field of a word each of its eight outputs is.


@dataclass(frozen=True)
class IntegerSettings:
    """What a config allows its layers. Each layer's own tensors say which of these it has."""

    bits: Collection[int]
    blocks: Collection[Block]
    symmetries: Collection[bool]


def awq(layer: Layer, blocks: Collection[Block]) -> Entry:
    packed = layer.take("qweight", ["i32"], ndim=2)
    shape = 8 * packed.shape[1], packed.shape[0]
    scales = layer.take("scales", FLOAT_KINDS, ndim=2)
    block = layer.find_block(shape, scales.shape[::-1], blocks)
    zeros = layer.take_shaped("qzeros", ["i32"], (scales.shape[0], packed.shape[1]))

    def unpacked(stored: Stored) -> Tensor:
        fields = fields_of(stored.read(), 4).unflatten(1, (-1, 8))[..., _AWQ_PLACES]
        return _signed(fields.flatten(1), 4).T.contiguous()

    format = ScaledIntegers(4, CHUNK, scales.kind, has_zero_points=True)
    coded = Coded(
        shape,
        block,
        format,
        lambda: unpacked(packed),
        lambda: _terms(scales.read().T, unpacked(zeros)),
    )
    return coded.entry(layer)


def gptq(layer: Layer, settings: IntegerSettings, is_v1: bool) -> Entry:
    packed = layer.take("qweight", ["i32"], ndim=2)
    scales = layer.take("scales", FLOAT_KINDS, ndim=2)
    outputs = packed.shape[1]
    bits_by_shape = {(scales.shape[0], outputs * each // 32): each for each in settings.bits}
    zeros = layer.take_shaped("qzeros", ["i32"], *bits_by_shape)
    bits = bits_by_shape[zeros.shape[0], zeros.shape[1]]
    if outputs * bits % 32:
        layer.refuse(f"has {outputs} outputs, whose zero points do not fill whole words")
    shape = outputs, packed.shape[0] * 32 // bits
    block = layer.find_block(shape, scales.shape[::-1], settings.blocks)
    is_symmetric = all(settings.symmetries)

    def read_codes() -> Tensor:
        return _signed(fields_of(packed.read().T, bits), bits)

    def read_terms() -> Tensor:
        words = zeros.read()
        if is_v1:  # One was subtracted from every field of the word at once, with borrowing.
            words += sum(1 << shift for shift in range(0, 32, bits))
        zero_points = _signed(fields_of(words, bits), bits).T
        if is_symmetric and zero_points.any():
            layer.refuse("has zero points off the middle, against its sym and checkpoint_format")
        return _terms(scales.read().T, None if is_symmetric else zero_points)

    format = ScaledIntegers(bits, CHUNK, scales.kind, has_zero_points=not is_symmetric)
    read_order = _take_order(layer, "g_idx", shape, block)
    return Coded(shape, block, format, read_codes, read_terms, read_order).entry(layer)


def compressed(layer: Layer, settings: IntegerSettings) -> Entry:
    """Reads compressed-tensors' pack-quantized and int-quantized layers."""
    is_packed = layer.kind_of("weight_packed") is not None
    shape, bits, read_codes = _take_words(layer, settings) if is_packed else _take_bytes(layer)
    scales = layer.take("weight_scale", FLOAT_KINDS)
    block = layer.find_block(shape, scales.shape, settings.blocks)
    grid = block.grid(shape)
    zeros = None
    if layer.kind_of("weight_zero_point") == "i32":
        zeros = layer.take_shaped("weight_zero_point", ["i32"], (-(-grid[0] * bits // 32), grid[1]))
    elif layer.kind_of("weight_zero_point") or not any(settings.symmetries):
        zeros = layer.take_shaped("weight_zero_point", ["i8"], scales.shape)
    is_symmetric = zeros is None or all(settings.symmetries)

    def read_terms() -> Tensor:
        zero_points = None if zeros is None else zeros.read()
        if zero_points is not None and zero_points.dtype == torch.int32:
            zero_points = _signed(fields_of(zero_points.T, bits), bits).T[: grid[0]]
        if is_symmetric and zero_points is not None and zero_points.any():
            layer.refuse("has zero points, but is said to be symmetric")
        return _terms(scales.read().view(grid), None if is_symmetric else zero_points)

    format = ScaledIntegers(bits, CHUNK, scales.kind, has_zero_points=not is_symmetric)
    read_order = _take_order(layer, "weight_g_idx", shape, block)
    return Coded(shape, block, format, read_codes, read_terms, read_order).entry(layer)


_Codes = tuple[tuple[int, int], int, Callable[[], Tensor]]  # Their shape, their bits, and a reader.


def _take_words(layer: Layer, settings: IntegerSettings) -> _Codes:
    outputs, inputs = layer.take_shaped("weight_shape", _INDEX_KINDS, (2,)).read().tolist()
    bits_by_shape = {(outputs, -(-inputs * each // 32)): each for each in settings.bits}
    packed = layer.take_shaped("weight_packed", ["i32"], *bits_by_shape)
    bits = bits_by_shape[packed.shape[0], packed.shape[1]]

    def read_codes() -> Tensor:
        return _signed(fields_of(packed.read(), bits)[:, :inputs], bits)

    return (outputs, inputs), bits, read_codes


def _take_bytes(layer: Layer) -> _Codes:
    weight = layer.take("weight", ["i8"], ndim=2)
    return (weight.shape[0], weight.shape[1]), 8, weight.read


def _take_order(
    layer: Layer, part: str, shape: tuple[int, int], block: Block
) -> Callable[[], Tensor] | None:
    """Gives a reader of the inputs sorted by group, unless they are in that order already."""
    if not layer.kind_of(part):
        return None
    stored = layer.take_shaped(part, _INDEX_KINDS, (shape[1],))
    groups = stored.read().long()
    in_order = torch.arange(shape[1]) // block.inputs
    is_unset = bool((groups == -1).all())  # As compressed-tensors creates it.
    if is_unset or torch.equal(groups, in_order):
        return None
    if not torch.equal(groups.sort().values, in_order):
        layer.refuse(f"has a {part} that does not put {block.inputs} inputs in each group")
    return lambda: stored.read().argsort(stable=True)


def _signed(fields: Tensor, bits: int) -> Tensor:
    return (fields - (1 << bits - 1)).view(torch.int8)


def _terms(scales: Tensor, zero_points: Tensor | None) -> Tensor:
    terms = [scales] if zero_points is None else [scales, zero_points.reshape(scales.shape)]
    return torch.stack([each.float() for each in terms], -1)
