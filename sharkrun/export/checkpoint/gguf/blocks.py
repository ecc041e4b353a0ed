"""Decodes the bytes of a GGUF tensor: to floats, or to codes if a weight format holds them.

A quantised type stores blocks one after another. ggml-common.h, in llama.cpp, declares each block's
fields. Here a block is a row of bytes, and each type has a function that cuts it into those fields.
"""

from collections.abc import Callable
from typing import NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from sharkrun.export.weights import floats, scaled, tables, uniform
from sharkrun.export.weights.base import WeightFormat
from sharkrun.export.weights.quantise import Quantised, QuantisedFormat

FLOAT_DTYPES = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
_FLOAT_FORMATS = {
    Type.F32: floats.Float32(),
    Type.F16: floats.Float16(),
    Type.BF16: floats.BFloat16(),
}


class _Blocks(NamedTuple):
    """The parts of `Quantised`, with a row for each block."""

    fields: Tensor
    terms: Tensor
    multipliers: Tensor | None = None


def _halves(data: Tensor) -> Tensor:
    return data.contiguous().view(torch.float16)


def _spread(data: Tensor, bits: int, stride: int) -> Tensor:
    """Unpacks fields of which each byte holds several, `stride` apart, from its lowest bits up."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    return ((data.unflatten(1, (-1, 1, stride)) >> shifts) & ((1 << bits) - 1)).flatten(1)


def _eight_bits(data: Tensor) -> _Blocks:
    return _Blocks(data[:, 2:] ^ 0x80, _halves(data[:, :2]))


def _four_bits(data: Tensor) -> _Blocks:
    return _Blocks(_spread(data[:, -16:], 4, 16), _halves(data[:, :-16]))


def _five_bits(data: Tensor) -> _Blocks:
    terms, high, low = data.tensor_split([-20, -16], 1)
    return _Blocks(_spread(low, 4, 16) | _spread(high, 1, 1) << 4, _halves(terms))


def _k_with_offsets(data: Tensor) -> _Blocks:
    """Q4_K and Q5_K. Their offsets are subtracted, and their multipliers have six bits."""
    terms, packed, high, low = data.tensor_split([4, 16, -128], 1)
    fields = _spread(low, 4, 32)
    if high.numel():
        fields |= _spread(high, 1, 32) << 4
    # Eight bytes have the multipliers of groups 0 to 3, and above them the high bits of the rest.
    early = packed[:, :8].unflatten(1, (2, 4))
    late = _spread(packed[:, 8:], 4, 4).unflatten(1, (2, 4)) | early >> 6 << 4
    multipliers = torch.cat([early & 63, late], 2).mT.flatten(1)
    return _Blocks(fields, _halves(terms) * torch.tensor([1, -1]), multipliers.view(torch.int8))


def _q6_k(data: Tensor) -> _Blocks:
    low, high, multipliers, scale = data.split([128, 64, 16, 2], 1)
    fields = _spread(low, 4, 64) | _spread(high, 2, 32) << 4
    return _Blocks(fields, _halves(scale), multipliers.view(torch.int8))


def _iq4_xs(data: Tensor) -> _Blocks:
    scale, high, low, fields = data.split([2, 2, 4, 128], 1)
    multipliers = (_spread(low, 4, 1) | _spread(high, 2, 1) << 4).view(torch.int8) - 32
    return _Blocks(_spread(fields, 4, 16), _halves(scale), multipliers)


def _mxfp4(data: Tensor) -> _Blocks:
    return _Blocks(_spread(data[:, 1:], 4, 16), scaled.MXFP4.scales(data[:, :1]))


_KEPT: dict[Type, tuple[QuantisedFormat, Callable[[Tensor], _Blocks]]] = {
    Type.Q8_0: (uniform.Q8(), _eight_bits),
    Type.Q4_0: (uniform.Q4(), _four_bits),
    Type.Q4_1: (uniform.Q4WithOffsets(), _four_bits),
    Type.Q5_0: (uniform.Q5(), _five_bits),
    Type.Q5_1: (uniform.Q5WithOffsets(), _five_bits),
    Type.Q4_K: (uniform.Q4K(), _k_with_offsets),
    Type.Q5_K: (uniform.Q5K(), _k_with_offsets),
    Type.Q6_K: (uniform.Q6K(), _q6_k),
    Type.IQ4_NL: (tables.IQ4NL(), _four_bits),
    Type.IQ4_XS: (tables.IQ4XS(), _iq4_xs),
    Type.MXFP4: (scaled.MXFP4(), _mxfp4),
}


def exact_format(ggml_type: Type) -> WeightFormat:
    """The smallest weight format that holds a type's values exactly."""
    if ggml_type in _KEPT:
        return _KEPT[ggml_type][0]
    return _FLOAT_FORMATS.get(ggml_type, floats.Float32())


def own_format(ggml_type: Type) -> WeightFormat:
    """The format for a matrix of this type: its own, or else q8, which loses next to nothing."""
    is_kept = ggml_type in _KEPT or ggml_type in _FLOAT_FORMATS
    return exact_format(ggml_type) if is_kept else uniform.Q8()


def bits_per_weight(ggml_type: Type) -> float:
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    return 8 * block_bytes / block_size


def is_readable(ggml_type: Type) -> bool:
    """Whether the `gguf` package can dequantise a type."""
    _, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    try:
        gguf.dequantize(np.zeros((1, block_bytes), np.uint8), ggml_type)
    except NotImplementedError:
        return False
    return True


def decode(rows: Tensor, ggml_type: Type) -> Tensor | Quantised:
    """Decodes u8 [outputs, bytes] to [outputs, inputs]."""
    if ggml_type in FLOAT_DTYPES:
        return rows.view(FLOAT_DTYPES[ggml_type])
    if ggml_type in _KEPT:
        format, cut = _KEPT[ggml_type]
        _, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
        return _codes(format, cut(rows.view(-1, block_bytes)), len(rows))
    with np.errstate(all="ignore"):  # The caller refuses what is not finite.
        return torch.from_numpy(gguf.dequantize(rows.numpy(), ggml_type))


def _codes(format: QuantisedFormat, blocks: _Blocks, num_rows: int) -> Quantised:
    codes = format.from_fields(blocks.fields.int()).to(torch.int8)
    by_block = Quantised(codes, blocks.terms, format, blocks.multipliers)
    return by_block.map(lambda each: each.reshape(num_rows, -1))
