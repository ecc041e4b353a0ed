"""LFM2's mixer: a short convolution over tokens, with a gate before it and another after."""

from torch import Tensor

from sharkrun.export.nn.context import ForwardContext
from sharkrun.export.nn.linear import Linear
from sharkrun.export.nn.norms import Norm
from sharkrun.export.nn.recurrent import Convolution, RecurrentMixer
from sharkrun.export.per_token import per_token


class ShortConvolution(RecurrentMixer):
    """out(C * convolve(B * x)), where one projection gives B, C and x."""

    def __init__(self, name: str, norm: Norm, taps: int, *, bias: bool) -> None:
        size = norm.size
        super().__init__(Convolution(f"{name}.conv", size, taps, bias=bias, silu=False))
        self.project = Linear(
            "project", [f"{name}.in_proj"], size, [3 * size], norm=norm, bias=bias
        )
        self.out = Linear("out", [f"{name}.out_proj"], size, [size], bias=bias)
        self.gate_input = per_token(_gate_input, 3 * size, label="gate")
        self.gate_output = per_token(_gate_output, size, 3 * size, label="gate")

    def forward(self, x: Tensor, context: ForwardContext, residual: Tensor | None) -> Tensor:
        projected = self.project(x, context)
        y = self.convolve(self.gate_input(projected), context)
        return self.out(self.gate_output(y, projected), context, residual)


def _gate_input(projected: Tensor) -> Tensor:
    b, _, x = projected.chunk(3)
    return b * x


def _gate_output(y: Tensor, projected: Tensor) -> Tensor:
    _, c, _ = projected.chunk(3)
    return c * y
