"""Gemma 4's attention: a layer that normalises its values too, and one that reads another's pages.

Neither scales its scores.
"""

import functools

import torch
from torch import Tensor

from sharkrun.export import ops
from sharkrun.export.nn.attention import Heads, PagedMixer
from sharkrun.export.nn.context import ForwardContext
from sharkrun.export.nn.linear import Linear
from sharkrun.export.nn.norms import QKNorm, RMSNorm, normalised
from sharkrun.export.nn.rotary import Rope
from sharkrun.export.per_token import per_token
from sharkrun.scheduling.cache_specs import SHARED, CacheSpec


class NormalisedAttention(PagedMixer):
    """With `keys_as_values`, it has no `v_proj`, and its values come from the keys' projection."""

    def __init__(
        self,
        name: str,
        norm: RMSNorm,
        heads: Heads,
        rope: Rope,
        *,
        window: int,
        bias: bool,
        keys_as_values: bool,
    ) -> None:
        super().__init__(heads, window, scale=1.0)
        self.rope = rope
        names = [f"{name}.{each}_proj" for each in ("qk" if keys_as_values else "qkv")]
        q_size = heads.num_heads * heads.head_dim
        widths = (q_size, *[heads.num_kv_heads * heads.head_dim] * (len(names) - 1))
        self.qkv = Linear("qkv", names, norm.size, widths, norm=norm, bias=bias)
        norms = (RMSNorm(f"{name}.{each}_norm", heads.head_dim, norm.epsilon) for each in "qk")
        self.head_norm = QKNorm(next(norms), next(norms))
        self.normalise = _normalise(widths, heads.head_dim, norm.epsilon)
        self.out = Linear("out", [f"{name}.o_proj"], q_size, [norm.size], bias=bias)

    def forward(self, x: Tensor, context: ForwardContext, residual: Tensor | None) -> Tensor:
        qkv = self.normalise(self.qkv(x, context), self.head_norm.norm_weight("weight", x, context))
        return self.out(self.attend(qkv, context), context, residual)


class SharedAttention(PagedMixer):
    """Has only queries. It attends to the pages of `source`, which is in layer `source_index`."""

    def __init__(
        self, name: str, norm: RMSNorm, source: PagedMixer, source_index: int, *, bias: bool
    ) -> None:
        heads = Heads(source.num_heads, source.num_kv_heads, source.head_dim)
        super().__init__(heads, source.window, source.scale)
        self.rope = source.rope
        self.source_index = source_index
        size = heads.num_heads * heads.head_dim
        self.qkv = Linear("qkv", [f"{name}.q_proj"], norm.size, [size], norm=norm, bias=bias)
        self.head_norm = RMSNorm(f"{name}.q_norm", heads.head_dim, norm.epsilon)
        self.rotate = _normalise_and_rotate(heads, norm.epsilon)
        self.out = Linear("out", [f"{name}.o_proj"], size, [norm.size], bias=bias)

    @property
    def cache_spec(self) -> CacheSpec:
        return CacheSpec(SHARED, source=self.source_index)

    def forward(self, x: Tensor, context: ForwardContext, residual: Tensor | None) -> Tensor:
        assert self.rope is not None
        angles = ops.AtPositions()(x, context.rows, context.rotary.table(self.rope))
        gains = self.head_norm.norm_weight("weight", x, context)
        queries = self.rotate(self.qkv(x, context), gains, angles)
        return self.out(self.attend_to_cache(queries, context), context, residual)


@functools.cache
def _normalise(widths: tuple[int, ...], head_dim: int, epsilon: float) -> ops.Op:
    def normalise(projected: Tensor, gains: Tensor) -> Tensor:
        parts = [normalised(each.view(-1, head_dim), epsilon) for each in projected.split(widths)]
        q_gains, k_gains = gains.chunk(2)
        return torch.cat([parts[0] * q_gains, parts[1] * k_gains, parts[-1]])

    return per_token(normalise, sum(widths), 2 * head_dim, label="norm")


@functools.cache
def _normalise_and_rotate(heads: Heads, epsilon: float) -> ops.Op:
    def rotate(q: Tensor, gains: Tensor, angles: Tensor) -> Tensor:
        low, high = (normalised(q.view(heads.num_heads, -1), epsilon) * gains).chunk(2, 1)
        cos, sin = angles.chunk(2)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], 1)

    dim = heads.head_dim
    return per_token(rotate, heads.num_heads * dim, dim, dim, label="rotate")
