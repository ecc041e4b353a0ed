"""Mamba-2, a selective state-space mixer. It is linear attention with C as q and B as k."""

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


class Mamba2(RecurrentMixer):
    """One projection gives a gate z, then x, B and C for the convolution, then the steps dt."""

    def __init__(
        self,
        name: str,
        norm: RMSNorm,
        shape: MatrixShape,
        taps: int,
        *,
        convolution_bias: bool,
        projection_bias: bool,
    ) -> None:
        inner_size, channels, heads = widths = _widths(shape)
        convolution = Convolution(
            f"{name}.conv1d", channels, taps, bias=convolution_bias, silu=True
        )
        super().__init__(convolution, shape)
        self.inner_size = inner_size
        self.project = Linear(
            "project",
            [f"{name}.in_proj"],
            norm.size,
            [sum(widths)],
            norm=norm,
            bias=projection_bias,
        )
        self.decay_rates = Constant(f"{name}.A_log", (heads,), Tensor.exp)
        self.step_bias = Constant(f"{name}.dt_bias", (heads,))
        self.skip = Constant(f"{name}.D", (heads,))
        self.prepare = _prepare(shape)
        self.output_norm = RMSNorm(f"{name}.norm", inner_size, norm.epsilon)
        self.gate = _gate(shape, norm.epsilon)
        self.out = Linear(
            "out", [f"{name}.out_proj"], inner_size, [norm.size], bias=projection_bias
        )

    def forward(self, x: Tensor, context: ForwardContext, residual: Tensor | None) -> Tensor:
        projected = self.project(x, context)
        xbc = self.convolve(projected, context, first_column=self.inner_size)
        inputs = self.prepare(xbc, projected, self.decay_rates.value, self.step_bias.value)
        y = self.recur(inputs, context, delta_rule=False)
        gains = self.output_norm.norm_weight("weight", y, context)
        return self.out(self.gate(y, xbc, projected, self.skip.value, gains), context, residual)


def _widths(shape: MatrixShape) -> list[int]:
    """Gives the widths of z, of x, B and C together, and of dt."""
    return [shape.values_width, shape.values_width + 2 * shape.keys_width, shape.num_heads]


@functools.cache
def _prepare(shape: MatrixShape) -> Op:
    """Gives the op that makes the input of `ops.Recur`."""
    inner_size, channels, heads = widths = _widths(shape)

    def prepare(xbc: Tensor, projected: Tensor, decay_rates: Tensor, step_bias: Tensor) -> Tensor:
        x, b, c = xbc.split([inner_size, shape.keys_width, shape.keys_width])
        step = softplus(projected[-heads:] + step_bias)
        return torch.cat([c, b, x, (-decay_rates * step).exp(), step])

    return per_token(prepare, channels, sum(widths), heads, heads, label="prepare")


@functools.cache
def _gate(shape: MatrixShape, epsilon: float) -> Op:
    size, channels, heads = widths = _widths(shape)

    def gate(y: Tensor, xbc: Tensor, projected: Tensor, skip: Tensor, gains: Tensor) -> Tensor:
        y = y + (xbc[:size].view(heads, -1) * skip[:, None]).flatten()
        y = y * silu(projected[:size])
        return normalised(y.view(shape.num_groups, -1), epsilon).flatten() * gains

    return per_token(gate, size, channels, sum(widths), heads, size, label="gate")
