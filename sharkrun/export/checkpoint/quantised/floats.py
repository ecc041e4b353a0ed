"""Reads layers of 8-bit and 4-bit floats. Two 4-bit floats share a byte, the first in its low half.

FP8     weight e4m3, and weight_scale or weight_scale_inv. Both multiply, despite the name
MXFP4   weight_blocks and weight_scales (gpt-oss), or weight_packed and weight_scale
NVFP4   weight, weight_scale and weight_scale_2, which multiplies (ModelOpt), or
        weight_packed, weight_scale and weight_global_scale, which divides (compressed-tensors)
"""

from collections.abc import Collection

import torch
from torch import Tensor
from torch.nn.functional import pad

from sharkrun.export.checkpoint.entries import FLOAT_KINDS, Entry, Stored
from sharkrun.export.checkpoint.quantised.layer import Block, Coded, Layer, fields_of
from sharkrun.export.weights import numbers
from sharkrun.export.weights.base import CHUNK
from sharkrun.export.weights.quantise import Quantised
from sharkrun.export.weights.scaled import MXFP4, NVFP4, Fp8, whole_chunks

_EXPONENT_KINDS = ("u8", "f8_e8m0")  # A scale of either is 2 ** (byte - 127).
_FP8_NAN = 0x7F
_FP8_NEGATIVE_NAN = 0xFF


def fp8(layer: Layer, blocks: Collection[Block]) -> Entry:
    weight = layer.take("weight", ["f8_e4m3"], ndim=2)
    scale_name = "weight_scale_inv" if layer.kind_of("weight_scale_inv") else "weight_scale"
    scales = layer.take(scale_name, FLOAT_KINDS + _EXPONENT_KINDS)
    scale_type = "e8m0" if scales.kind in _EXPONENT_KINDS else scales.kind
    shape = weight.shape[0], weight.shape[1]
    block = layer.find_block(shape, scales.shape, blocks)
    _take_null_zero_point(layer)

    def read_codes() -> Tensor:
        codes = weight.read().view(torch.int8)
        if codes.max() == _FP8_NAN or codes.view(torch.uint8).max() == _FP8_NEGATIVE_NAN:
            layer.refuse("holds NaN")
        return codes

    def read_terms() -> Tensor:
        return numbers.decode(scales.read().flatten(), scale_type).view(*block.grid(shape), 1)

    return Coded(shape, block, Fp8(CHUNK, scale_type), read_codes, read_terms).entry(layer)


def mxfp4_blocks(layer: Layer) -> Entry:
    """Reads gpt-oss's form, in which a row is cut into blocks of 16 bytes."""
    packed = layer.take("weight_blocks", ["u8"], ndim=3)
    if packed.shape[2] != MXFP4.block_size // 2:
        layer.refuse(f"has blocks of {packed.shape[2]} bytes, and MXFP4 has 16")
    exponents = layer.take_shaped("weight_scales", _EXPONENT_KINDS, packed.shape[:2])
    return _mxfp4(layer, packed, exponents)


def mxfp4_rows(layer: Layer) -> Entry:
    packed = layer.take("weight_packed", ["u8"], ndim=2)
    grid = _fp4_grid(layer, packed, MXFP4.block_size)
    return _mxfp4(layer, packed, layer.take_shaped("weight_scale", _EXPONENT_KINDS, grid))


def _mxfp4(layer: Layer, packed: Stored, exponents: Stored) -> Entry:
    format = MXFP4()

    def read() -> Quantised:
        codes = format.from_fields(fields_of(packed.read().flatten(1), 4))
        scales = format.scales(exponents.read().view(torch.uint8))
        return layer.checked(Quantised(codes, scales, format))

    shape = exponents.shape[0], exponents.shape[1] * format.block_size
    return Entry(shape, format.name, read, format)


def nvfp4(layer: Layer) -> Entry:
    is_divided = layer.kind_of("weight_packed") is not None
    packed = layer.take("weight_packed" if is_divided else "weight", ["u8"], ndim=2)
    grid = _fp4_grid(layer, packed, NVFP4.group_size)
    multipliers = layer.take_shaped("weight_scale", ["f8_e4m3"], grid)
    global_name = "weight_global_scale" if is_divided else "weight_scale_2"
    global_scale = layer.take_shaped(global_name, FLOAT_KINDS, (), (1,), (1, 1))
    outputs, inputs = packed.shape[0], 2 * packed.shape[1]
    format = NVFP4(whole_chunks(inputs))

    def read() -> Quantised:
        codes = format.from_fields(fields_of(packed.read(), 4))
        scale = global_scale.read().float().view(1, 1)
        halved = (1 / scale if is_divided else scale) / 2
        missing = (format.block_size - inputs) // format.group_size
        padded = pad(multipliers.read().view(torch.int8), (0, missing))
        return layer.checked(Quantised(codes, halved.repeat(outputs, 1), format, padded))

    return Entry((outputs, inputs), format.name, read, format)


def _fp4_grid(layer: Layer, packed: Stored, group_size: int) -> tuple[int, int]:
    num_groups, rest = divmod(2 * packed.shape[1], group_size)
    if rest:
        layer.refuse(f"has {2 * packed.shape[1]} inputs, which are not groups of {group_size}")
    _take_null_zero_point(layer)
    return packed.shape[0], num_groups


def _take_null_zero_point(layer: Layer) -> None:
    """Early versions of compressed-tensors saved zeros for a symmetric layer."""
    if layer.kind_of("weight_zero_point"):
        zero_points = layer.take("weight_zero_point", ["f8_e4m3", "i8"])
        if zero_points.read().float().any():
            layer.refuse("has zero points for weights that are floats")
