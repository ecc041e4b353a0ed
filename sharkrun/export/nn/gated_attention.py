"""Attention whose output a sigmoid gate multiplies, as in Qwen3-Next and Qwen3.5."""

import functools

import torch
from torch import Tensor

from sharkrun.export.nn.attention import Heads, PagedMixer
from sharkrun.export.nn.context import ForwardContext
from sharkrun.export.nn.linear import Linear
from sharkrun.export.nn.norms import Norm, QKNorm, normalised
from sharkrun.export.nn.rotary import Rope
from sharkrun.export.ops import Op
from sharkrun.export.per_token import per_token


class GatedAttention(PagedMixer):
    """`q_proj` gives each head's query, and then its gate."""

    def __init__(
        self, name: str, norm: Norm, heads: Heads, rope: Rope, qk_norm: QKNorm, *, bias: bool
    ) -> None:
        super().__init__(heads)
        self.rope = rope
        names = [f"{name}.{each}_proj" for each in "qkv"]
        self.qkv = Linear("qkv", names, norm.size, _widths(heads), norm=norm, bias=bias)
        self.head_norm = qk_norm
        self.normalise = _normalise(heads, qk_norm.epsilon)
        self.normalise_and_rotate = _normalise(heads, qk_norm.epsilon, rope.rotary_dim)
        self.gate = _gate(heads)
        q_size = heads.num_heads * heads.head_dim
        self.out = Linear("out", [f"{name}.o_proj"], q_size, [norm.size], bias=bias)

    def forward(self, x: Tensor, context: ForwardContext, residual: Tensor | None) -> Tensor:
        projected = self.qkv(x, context)
        gains = self.head_norm.norm_weight("weight", x, context)
        if context.token_angles is None:
            qkv = self.normalise(projected, gains)
        else:
            qkv = self.normalise_and_rotate(projected, gains, context.token_angles)
        return self.out(self.gate(self.attend(qkv, context), projected), context, residual)


def _widths(heads: Heads) -> list[int]:
    kv_size = heads.num_kv_heads * heads.head_dim
    return [2 * heads.num_heads * heads.head_dim, kv_size, kv_size]


@functools.cache
def _normalise(heads: Heads, epsilon: float, rotary_dim: int = 0) -> Op:
    """Gives the op that normalises queries and keys, and leaves out the gates.

    With a `rotary_dim`, it also takes the token's cosines and sines, and rotates by them.
    """

    def rotated(x: Tensor, angles: Tensor) -> Tensor:
        cos, sin = angles.chunk(2)
        low, high = x[:, :rotary_dim].chunk(2, 1)
        rest = [x[:, rotary_dim:]] if rotary_dim < heads.head_dim else []
        return torch.cat([low * cos - high * sin, high * cos + low * sin, *rest], 1)

    def normalise(projected: Tensor, gains: Tensor, angles: Tensor | None = None) -> Tensor:
        gated, k, v = projected.split(_widths(heads))
        q_gains, k_gains = gains.chunk(2)
        q = normalised(gated.view(-1, 2, heads.head_dim)[:, 0], epsilon) * q_gains
        k = normalised(k.view(-1, heads.head_dim), epsilon) * k_gains
        if angles is not None:
            q, k = rotated(q, angles), rotated(k, angles)
        return torch.cat([q.flatten(), k.flatten(), v])

    widths = sum(_widths(heads)), 2 * heads.head_dim, *([rotary_dim] if rotary_dim else [])
    return per_token(normalise, *widths, label="norm")


@functools.cache
def _gate(heads: Heads) -> Op:
    widths = _widths(heads)

    def gate(y: Tensor, projected: Tensor) -> Tensor:
        gates = projected[: widths[0]].view(-1, 2, heads.head_dim)[:, 1]
        return y.view(-1, heads.head_dim) * gates.sigmoid()

    return per_token(gate, widths[0] // 2, sum(widths), label="gate")
