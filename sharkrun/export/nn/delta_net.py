"""Gated DeltaNet, the linear attention of Qwen3-Next and Qwen3.5."""

import functools

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from sharkrun.export.nn.constant import Constant
from sharkrun.export.nn.context import ForwardContext
from sharkrun.export.nn.linear import Linear
from sharkrun.export.nn.norms import RMSNorm, normalised
from sharkrun.export.nn.recurrent import Convolution, RecurrentMixer
from sharkrun.export.ops import Op
from sharkrun.export.ops.recurrent import MatrixShape
from sharkrun.export.per_token import per_token

_L2_EPSILON = 1e-6


class GatedDeltaNet(RecurrentMixer):
    """One projection gives q, k and v, an output gate z, and each head's rate b and decay a.

    q, k and v go through a convolution, and then the delta rule. With `is_interleaved`, the
    checkpoint has these parts in two tensors, each of them group by group.
    """

    def __init__(
        self, name: str, norm: RMSNorm, shape: MatrixShape, taps: int, *, is_interleaved: bool
    ) -> None:
        qkv_width = 2 * shape.keys_width + shape.values_width
        super().__init__(
            Convolution(f"{name}.conv1d", qkv_width, taps, bias=False, silu=True), shape
        )
        heads = shape.num_heads
        parts = {"qkv": qkv_width, "z": shape.values_width, "b": heads, "a": heads}
        if is_interleaved:
            parts = {"qkvz": qkv_width + shape.values_width, "ba": 2 * heads}
        names = [f"{name}.in_proj_{part}" for part in parts]
        self.project = Linear("project", names, norm.size, [*parts.values()], norm=norm)
        self.regroup = _regroup(shape) if is_interleaved else None
        self.decay_rates = Constant(f"{name}.A_log", (heads,), Tensor.exp)
        self.decay_bias = Constant(f"{name}.dt_bias", (heads,))
        self.prepare = _prepare(shape)
        self.head_norm = RMSNorm(f"{name}.norm", shape.value_dim, norm.epsilon)
        self.gate = _gate(shape, norm.epsilon)
        self.out = Linear("out", [f"{name}.out_proj"], shape.values_width, [norm.size])

    def forward(self, x: Tensor, context: ForwardContext, residual: Tensor | None) -> Tensor:
        projected = self.project(x, context)
        if self.regroup:
            projected = self.regroup(projected)
        qkv = self.convolve(projected, context)
        inputs = self.prepare(qkv, projected, self.decay_rates.value, self.decay_bias.value)
        y = self.recur(inputs, context, delta_rule=True)
        y = self.gate(y, projected, self.head_norm.norm_weight("weight", y, context))
        return self.out(y, context, residual)


def _widths(shape: MatrixShape) -> list[int]:
    """Gives the widths of q, k, v, z, b and a."""
    return [*[shape.keys_width] * 2, *[shape.values_width] * 2, *[shape.num_heads] * 2]


@functools.cache
def _regroup(shape: MatrixShape) -> Op:
    widths = _widths(shape)

    def regroup(projected: Tensor) -> Tensor:
        qkvz, ba = projected.tensor_split([sum(widths[:4])])
        in_group = [width // shape.num_groups for width in widths]
        parts = qkvz.view(shape.num_groups, -1).split(in_group[:4], 1)
        parts += ba.view(shape.num_groups, -1).split(in_group[4:], 1)
        return torch.cat([part.flatten() for part in parts])

    return per_token(regroup, sum(widths), label="regroup")


@functools.cache
def _prepare(shape: MatrixShape) -> Op:
    """Gives the op that makes the input of `ops.Recur`."""
    widths = _widths(shape)

    def unit_length(x: Tensor) -> Tensor:
        heads = x.view(-1, shape.key_dim)
        return (heads * (heads.square().sum(1, keepdim=True) + _L2_EPSILON).rsqrt()).flatten()

    def prepare(qkv: Tensor, projected: Tensor, decay_rates: Tensor, decay_bias: Tensor) -> Tensor:
        q, k, v = qkv.split(widths[:3])
        *_, b, a = projected.split(widths)
        decay = (-decay_rates * softplus(a + decay_bias)).exp()
        q = unit_length(q) * shape.key_dim**-0.5
        return torch.cat([q, unit_length(k), v, decay, b.sigmoid()])

    heads = shape.num_heads
    return per_token(prepare, sum(widths[:3]), sum(widths), heads, heads, label="prepare")


@functools.cache
def _gate(shape: MatrixShape, epsilon: float) -> Op:
    widths = _widths(shape)

    def gate(y: Tensor, projected: Tensor, gains: Tensor) -> Tensor:
        z = projected.split(widths)[3]
        return (normalised(y.view(-1, shape.value_dim), epsilon) * gains).flatten() * silu(z)

    return per_token(gate, shape.values_width, sum(widths), shape.value_dim, label="gate")
