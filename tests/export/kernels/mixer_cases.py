"""More cases for `cases`: recurrent layers, the variants of attention, and experts with biases."""

from dataclasses import replace

import torch

from sharkrun.export import ops
from sharkrun.export.ops import experts, heads
from tests.export.kernels.cases import RAGGED, Case, i32, mixture, paged

LAYOUT = ops.StateLayout(num_layers=2, size=1700)
STATE_AXES = {0: 1, 1: 1, 2: 2, 3: 1}


def state_tables():
    """Three runs: a new one, one that saves two states, and one that is split into rows."""
    rows = i32([[0, 0, 0], [4, 9, 0], [9, 3, 0], [10, 4, 0]])
    states = [[slot, 0, -1] for slot in [5] * 4 + [0] * 5 + [2] * 2]
    states[0][1], states[4][1], states[9][1] = 4, 5, 2
    states[4][2], states[8][2] = 1, 4
    cache = torch.randn(6, LAYOUT.page_elements)
    cache[5] = torch.nan
    return cache, rows, i32(states), 1


def convolution(channels, taps, silu):
    bias = torch.randn(channels) if silu else None
    call = torch.randn(11, 150), *state_tables(), torch.randn(taps, channels), bias
    return Case(ops.Convolve(LAYOUT, 7, channels, taps, silu, first_column=5), [call], STATE_AXES)


def recurrence(*settings):
    op = ops.Recur(LAYOUT, 9, *settings)
    x = torch.randn(11, sum(op.widths)) / 2
    x[:, -2 * op.num_heads :].uniform_()
    return Case(op, [(x, *state_tables())], STATE_AXES)


def attention(paging, num_heads, has_sinks=False, **settings):
    """Attention whose pages before the window hold NaN, as released ones may."""
    op = ops.Attend(paging, num_heads, False, **settings)
    cache, rows, count = paged(paging, RAGGED, written=True)
    for _, start, *pages in rows.tolist() if op.window else ():
        cache.view(torch.int8)[pages[: max(start + 1 - op.window, 0) // paging.page_size]] = -1
    sinks = torch.randn(num_heads) * 3 if has_sinks else None
    call = torch.randn(count, num_heads * paging.head_dim) * 3, cache, rows, 1, sinks
    return Case(op, [call], {0: 1, 1: 1, 2: 2})


def latent_store(paging):
    cache, rows, count = paged(paging, RAGGED, written=False)
    angles = torch.rand(301, 4) * 7
    table = torch.cat([angles.cos(), angles.sin()], 1)
    call = torch.randn(count, 4 * paging.head_dim), cache, rows, 1, table
    return Case(ops.RotateAndStore(paging, 3, False), [call], {0: 1, 1: 1, 2: 2})


def biased_experts(order):
    case = mixture(order, "f32", gated=True)
    bias = torch.randn(5 * 2 * 37) * 5  # Large enough to be clamped.
    calls = [(x, norm, bias, *rest) for x, norm, _, *rest in case.calls]
    return replace(case, op=replace(case.op, activation="clamped_swiglu"), calls=calls)


def mixer_cases(order):
    latent = ops.Paging(2, 1, 40, 16, "f16", order, is_latent=True)
    windowed = ops.Paging(2, 2, 8, 3, "f16", order)
    x = torch.randn(5, 75)
    many_choices = torch.randint(512, (40, 3), dtype=torch.int32)
    return {
        "state_convolve": convolution(139, 4, silu=True),
        "state_convolve_plain": convolution(64, 3, silu=False),
        "state_delta_rule": recurrence(2, 1, 6, 128, True),
        "state_mamba": recurrence(6, 2, 5, 20, False),
        "latent_store": latent_store(latent),
        "attend_latent": attention(latent, 3, scale=0.11),
        "attend_latent_q8": attention(replace(latent, kind="q8", page_size=4), 3),
        "attend_sinks_and_cap": attention(windowed, 4, True, window=37, softcap=4.0),
        "project_biased_experts": biased_experts(order),
        "heads_apart": Case(heads.ByHead(3, 4, 19), [(x,)], {0: 1}, 0),
        "heads_together": Case(heads.ByToken(3), [(torch.randn(15, 19), x)], {0: 1, 1: 1}, 0),
        "heads_multiply": Case(heads.MultiplyByHead(), [(x[:, :25], x, 2)], {0: 1, 1: 1}, 0),
        "group_seven": Case(experts.Group(7), [(many_choices % 7,)], {0: 1}, 0),
        "group_many": Case(experts.Group(512), [(many_choices,)], {0: 1}, 0),
    }
