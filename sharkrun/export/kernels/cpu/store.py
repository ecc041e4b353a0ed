"""RoPE and the KV cache write on a CPU.

A workgroup takes a few consecutive tokens, one after another. Its vector lanes run along a head's
pairs of dimensions. Rotated queries go to `out`. Rotated keys and unrotated values are rounded, and
go to the token's slot.

    qkv               [token][query heads, key heads, value heads][dim]
    out               [token][head][dim]
    a page's keys     [dim][slot]    so a key is scattered, an element at a time
    a page's values   [slot][dim]
"""

from functools import reduce
from typing import NamedTuple

from sharkrun.export.kernels.common.paged import PagedSequence, cache_scale, locate
from sharkrun.export.kernels.common.rope import Segment, rotate, segments
from sharkrun.export.kernels.cpu.workgroup import LANES, CpuWorkgroup
from sharkrun.export.kernels.dsl.memory import Buffer, View
from sharkrun.export.kernels.dsl.values import INDEX, Value, ceil_div
from sharkrun.export.kernels.dsl.workgroup import Strip
from sharkrun.export.ops import RotateAndStore

# Neighbouring tokens' keys share cache lines, so one thread should write them.
_PREFILL_TOKENS = 16
_DECODE_TOKENS = 2  # These are on different pages, so more threads can share them.


def rotate_and_store(
    workgroup: CpuWorkgroup,
    op: RotateAndStore,
    qkv: Buffer,
    cache: Buffer,
    rows: Buffer,
    layer: Value,
    angles: Buffer | None,
    out: Buffer,
) -> None:
    kernel = workgroup.kernel
    head_dim = op.paging.head_dim
    num_kv_heads = op.paging.num_kv_heads
    run_length = _DECODE_TOKENS if op.one_token_rows else _PREFILL_TOKENS
    (index,) = workgroup.grid(ceil_div(qkv.size(0), run_length))
    source = qkv.shaped(token=None, head=qkv.fixed(1) // head_dim, dim=head_dim)
    output = out.shaped(token=None, head=op.num_heads, dim=head_dim)
    start = index * run_length
    with kernel.loop(start, (start + run_length).min(qkv.size(0))) as token:
        sequence = locate(workgroup, op, token, cache, rows, layer)
        parts = segments(head_dim, angles)
        heads = source.at(token)
        with kernel.loop(0, op.num_heads) as head:
            for piece in _pieces(workgroup, parts, heads.at(head), sequence.position):
                query = output.at(token, head).starting_at(piece.first_dim)
                workgroup.write(query, piece.strip, piece.numbers)
        with kernel.loop(0, num_kv_heads) as kv_head:
            key = heads.at(kv_head + op.num_heads)
            pieces = _pieces(workgroup, parts, key, sequence.position)
            _store_key(workgroup, sequence, kv_head, pieces)
            if not op.paging.is_latent:
                value = heads.at(kv_head + (op.num_heads + num_kv_heads))
                pieces = _pieces(workgroup, segments(head_dim, None), value, sequence.position)
                _store_value(workgroup, sequence, kv_head, pieces)


class _Piece(NamedTuple):
    """A vector of a head's dimensions, at `strip` counted from `first_dim`."""

    first_dim: int
    strip: Strip
    numbers: Value


def _pieces(
    workgroup: CpuWorkgroup, parts: list[Segment], head: View, position: Value
) -> list[_Piece]:
    """Loads a head, and rotates those of its segments that have angles."""
    pieces = []
    for segment in parts:
        halves = (segment.start, segment.start + segment.half)  # The first dimension of each.
        for start in range(0, segment.half, LANES):
            strip = workgroup.strip(workgroup.kernel.constant(start, INDEX), segment.half)
            low, high = (workgroup.read(head.starting_at(first), strip) for first in halves)
            if segment.angles:
                cos, sin = (workgroup.read(each, strip) for each in segment.cos_and_sin(position))
                low, high = rotate(workgroup, low, high, cos, sin)
            pieces += [_Piece(halves[0], strip, low), _Piece(halves[1], strip, high)]
    return pieces


def _store_key(
    workgroup: CpuWorkgroup, sequence: PagedSequence, kv_head: Value, key: list[_Piece]
) -> None:
    if sequence.paging.is_quantised:
        key = _scaled(key, sequence.key_scales(kv_head, sequence.position))
    keys = sequence.keys(kv_head, sequence.position)
    for first_dim, strip, numbers in key:
        stored = workgroup.narrow(numbers, sequence.paging.element)
        workgroup.scatter(keys.buffer, keys.address(first_dim), keys.strides["dim"], strip, stored)


def _store_value(
    workgroup: CpuWorkgroup, sequence: PagedSequence, kv_head: Value, value: list[_Piece]
) -> None:
    if sequence.paging.is_quantised:
        value = _scaled(value, sequence.value_scales(kv_head, sequence.position))
    values = sequence.values(kv_head, sequence.position).at(0)
    for first_dim, strip, numbers in value:
        stored = workgroup.narrow(numbers, sequence.paging.element)
        workgroup.write(values.starting_at(first_dim), strip, stored)


def _scaled(head: list[_Piece], scales: View) -> list[_Piece]:
    """Stores a head's scale, and divides the head by it."""
    largest = reduce(Value.max, (piece.numbers.math("absf") for piece in head))
    scale = cache_scale(largest.reduce(Value.max))
    scales[0] = scale
    return [piece._replace(numbers=piece.numbers / scale) for piece in head]
