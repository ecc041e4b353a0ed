"""Functions on one token, which between them use each of the per-token compiler's paths."""

import math

import torch
from torch.nn import functional


def rms(x):
    return x * (x.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt()


def rope(qkv, gains, cos, sin):
    """A norm for each head, one rotation by halves and one by pairs, and padding."""
    q, k, v = qkv.view(-1, 24).split([5, 2, 2])
    q = rms(q) * (1 + gains)
    q = q * cos + torch.cat([-q[:, 12:], q[:, :12]], 1) * sin
    k = k * cos + torch.stack([-k[:, 1::2], k[:, ::2]], -1).flatten(1) * sin
    return torch.cat([q, k.repeat_interleave(2, 0), functional.pad(v[:, :20], (0, 4))])


def layer_norm(x, y, weight, bias):
    """The sum is both a result and an operand, and the softmax needs more than local memory."""
    total = x + y
    wide = (total.repeat(70) * 0.1).softmax(0).view(70, -1).sum(0)
    return total, functional.layer_norm(total, [300], weight, bias), wide, x


def activations(x):
    x = x * 4
    capped = 30 * (x / 30).tanh()
    smooth = [x.sigmoid(), functional.silu(x), functional.gelu(x), functional.softplus(x)]
    smooth += [functional.gelu(x, approximate="tanh"), capped, x.tanh(), (x / 8).expm1()]
    smooth += [(x.abs() + 1).log(), (x / 9).exp(), functional.elu(x), (x.abs() + 1) ** 0.3]
    return torch.stack([*smooth, x.clamp(-1, 2), torch.where(x > 1, x, x.floor()).relu()])


def grouped_routing(logits, bias):
    """DeepSeek's: the best 8 experts in the best 4 groups."""
    scores = logits.sigmoid()
    biased = (scores + bias).view(8, 32)
    groups = biased.topk(2).values.sum(1).topk(4).indices
    allowed = torch.zeros(8).scatter_(0, groups, 1.0).bool()
    choices = biased.masked_fill(~allowed[:, None], -math.inf).flatten().topk(8).indices
    weights = scores.gather(0, choices)
    return choices, weights / weights.sum() * 2.5


def movements(x):
    """Assignments through views, and layouts that no strides express."""
    y = x.clone()
    y.view(6, 10)[1::2, 2:5] *= 3
    y[:4] = torch.tensor([0.5, -1.0, 7.0, 2.0])
    skewed = y.view(6, 10).T.flatten()[7:49].view(6, 7).T
    crossed = x.view(6, 10).T.flatten() + y.view(4, 15).T.flatten()
    best = x.view(4, 15).max(1)
    rest = [x.flip(0).roll(3), x.view(6, 10) @ y[:10], x.cumsum(0), x.view(3, 4, 5).amin((0, 2))]
    return torch.cat([skewed.flatten(), crossed, best.values, *rest]), best.indices // 4, x.var()


# For each function, its arguments' widths. A list stands for one that all rows share.
PROGRAMS = {
    rope: (216, [24], 24, 24),
    layer_norm: (300, 300, [300], [300]),
    activations: (37,),
    grouped_routing: (256, [256]),
    movements: (60,),
}


def widths_of(function):
    return [each[0] if isinstance(each, list) else each for each in PROGRAMS[function]]


def arguments_for(function, num_rows):
    shapes = [each if isinstance(each, list) else [num_rows, each] for each in PROGRAMS[function]]
    return tuple(torch.randn(shape) for shape in shapes)
