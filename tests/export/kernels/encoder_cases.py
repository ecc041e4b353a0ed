"""More cases for `cases`: the ops of encoders."""

import itertools
from dataclasses import replace

import torch

from sharkrun.export import ops
from sharkrun.export.ops.pooling import POOLING_MODES
from tests.export.kernels.cases import Case, i32, projection

LENGTHS = (3, 150, 1, 17, 33)  # The second has several spans and tiles on every target.


def sequences(lengths):
    return i32([[offset, 0] for offset in itertools.accumulate(lengths[:-1], initial=0)])


def bidirectional(*shape, reach=0, **settings):
    """Attention over all the sequences, and then over the last two alone."""
    op = ops.AttendBidirectional(*shape, **settings)
    qkv = torch.randn(sum(LENGTHS), (op.num_heads + 2 * op.num_kv_heads) * op.head_dim)
    bias = torch.randn(op.num_heads, 2 * reach + 1) * 2 if reach else None
    calls = [(qkv[-sum(each) :], sequences(each), bias) for each in (LENGTHS, LENGTHS[-2:])]
    return Case(op, calls, {0: 1, 1: 2})


def encoder_cases(order):
    x = torch.randn(13, 139)
    rows = sequences([4, 1, 8])
    segments = i32([[2, 1], [0, 3], [0, 0]])
    tables = torch.randn(12, 139), torch.randn(2, 139)
    positions = x, torch.randint(4, [13], dtype=torch.int32), rows, segments, *tables
    made = {
        "pool": Case(ops.Pool(POOLING_MODES), [(x, rows, segments)], {0: 1, 1: 2, 2: 1}),
        "positions_and_types": Case(
            ops.AddPositionsAndTypes(pad_token=1), [positions], {0: 1, 1: 1, 2: 2, 3: 1}
        ),
        "bidirectional_bias": bidirectional(1, 1, 72, reach=20, scale=0.2),
        "bidirectional_window": bidirectional(2, 1, 134, window=9, operands="bf16"),
        "bidirectional_f16": bidirectional(2, 2, 32, operands="f16"),
        "project_f32_gelu": projection(order, "f32", 37, 3, False, "gelu", "bias residual"),
    }
    if order == "gpu":
        made["hadamard"] = Case(ops.Hadamard(), [(torch.randn(3, 288),)], {0: 1})
    else:
        made["bidirectional_odd"] = bidirectional(2, 2, 37, reach=5, operands="f16")
        plain = projection(order, "q8", 37, 64, extras="bias")
        made["project_q8_rotated"] = replace(plain, op=replace(plain.op, rotates=True))
    return made
