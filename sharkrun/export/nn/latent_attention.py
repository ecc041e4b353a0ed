"""DeepSeek's multi-head latent attention (MLA), with only the latent cached.

A token's keys and values for all heads are projections of one latent vector. Here those projections
are absorbed: a head's key matrix multiplies its query, and its value matrix its output. Attention
then has one KV head, [the rotary key, the latent], which serves as both key and value.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sharkrun.export.nn.attention import Heads, PagedMixer
from sharkrun.export.nn.context import ForwardContext
from sharkrun.export.nn.experts import GroupedProjection
from sharkrun.export.nn.linear import Linear
from sharkrun.export.nn.norms import Norm, RMSNorm, normalised
from sharkrun.export.nn.rotary import Rope
from sharkrun.export.nn.weighted import WeightSource
from sharkrun.export.ops import Op
from sharkrun.export.ops.heads import ByHead, ByToken
from sharkrun.export.per_token import per_token
from sharkrun.export.weights.floats import BFloat16
from sharkrun.export.weights.formats import WeightFormat
from sharkrun.export.weights.quantise import Quantised, QuantisedFormat, Quantiser
from sharkrun.scheduling.cache_specs import FULL, CacheSpec

_EPSILON = 1e-6  # Of the two inner norms, whatever the config gives for the others.


class LatentShape(NamedTuple):
    num_heads: int
    q_rank: int  # 0 if queries have one projection, and not two.
    kv_rank: int  # The size of the latent.
    nope_dim: int  # The part of a head's query that is not rotated.
    rope_dim: int
    value_dim: int
    is_interleaved: bool  # A rotated pair is two neighbours, and not one from each half.


class LatentAttention(PagedMixer):
    """With `is_split`, the checkpoint has a key matrix and a value matrix for each head."""

    def __init__(
        self, name: str, norm: Norm, shape: LatentShape, rope: Rope, scale: float, *, is_split: bool
    ) -> None:
        num_heads, q_rank, kv_rank, nope_dim, rope_dim, value_dim, _ = shape
        super().__init__(Heads(num_heads, 1, rope_dim + kv_rank), scale=scale)
        self.rope = rope
        self.shape = shape
        q_size = num_heads * (nope_dim + rope_dim)
        self.q = nn.ModuleList()
        if q_rank:
            q_norm = RMSNorm(f"{name}.q_a_layernorm", q_rank, _EPSILON)
            self.q.append(Linear("qkv", [f"{name}.q_a_proj"], norm.size, [q_rank], norm=norm))
            self.q.append(Linear("qkv", [f"{name}.q_b_proj"], q_rank, [q_size], norm=q_norm))
        else:
            self.q.append(Linear("qkv", [f"{name}.q_proj"], norm.size, [q_size], norm=norm))
        kv_names = [f"{name}.kv_a_proj_with_mqa"]
        self.kv = Linear("qkv", kv_names, norm.size, [self.head_dim], norm=norm)
        self.latent_norm = RMSNorm(f"{name}.kv_a_layernorm", kv_rank, _EPSILON)
        self.assemble = _assemble(shape)

        kind = _HeadProjection if is_split else _AbsorbedProjection
        self.absorb_keys = kind(name, "k", shape, nope_dim, kv_rank)
        self.absorb_values = kind(name, "v", shape, kv_rank, value_dim)
        self.out = Linear("out", [f"{name}.o_proj"], num_heads * value_dim, [norm.size])

    @property
    def cache_spec(self) -> CacheSpec:
        return CacheSpec(FULL, 1, self.head_dim, is_latent=True)

    def forward(self, x: Tensor, context: ForwardContext, residual: Tensor | None) -> Tensor:
        q = x
        for projection in self.q:
            q = projection(q, context)  # At last [tokens, heads * (nope_dim + rope_dim)].
        absorbed = self.absorb_keys.by_head(q, first_column=0)
        gains = self.latent_norm.norm_weight("weight", x, context)
        y = self.attend(self.assemble(absorbed, q, self.kv(x, context), gains), context)
        y = self.absorb_values.by_head(y, first_column=self.shape.rope_dim)
        return self.out(y, context, residual)


@functools.cache
def _assemble(shape: LatentShape) -> Op:
    """Gives the op that lays out every head's query and then the key, with rotated parts first."""
    num_heads, _, kv_rank, nope_dim, rope_dim, _, is_interleaved = shape

    def in_halves(x: Tensor) -> list[Tensor]:
        return [x[..., 0::2], x[..., 1::2]] if is_interleaved else [x]

    def assemble(absorbed: Tensor, q: Tensor, kv: Tensor, gains: Tensor) -> Tensor:
        q_rope = q.view(num_heads, -1)[:, nope_dim:]
        queries = torch.cat([*in_halves(q_rope), absorbed.view(num_heads, -1)], 1)
        latent, k_rope = kv.split([kv_rank, rope_dim])
        latent = normalised(latent, _EPSILON) * gains
        return torch.cat([queries.flatten(), *in_halves(k_rope), latent])

    widths = num_heads * kv_rank, num_heads * (nope_dim + rope_dim), kv_rank + rope_dim, kv_rank
    return per_token(assemble, *widths, label="assemble")


class _HeadProjection(GroupedProjection):
    """A matrix for each head, multiplied as experts are. `part` is "k" or "v"."""

    def __init__(self, name: str, part: str, shape: LatentShape, inputs: int, outputs: int) -> None:
        super().__init__("absorb", [f"{name}.{part}_b_proj.{{expert}}"], inputs, [outputs])
        self.num_experts = self.experts_per_token = shape.num_heads
        self.inputs = inputs

    def by_head(self, x: Tensor, first_column: int) -> Tensor:
        """Multiplies each head of `x`, from one of its columns on, by its own matrix."""
        heads, groups = ByHead(self.num_experts, first_column, self.inputs)(x)
        return ByToken(self.num_experts)(self(heads, groups), x)


class _AbsorbedProjection(_HeadProjection):
    """The same, with its matrices cut from `kv_b_proj`: [head][key, then value][latent]."""

    def __init__(self, name: str, part: str, shape: LatentShape, inputs: int, outputs: int) -> None:
        super().__init__(name, part, shape, inputs, outputs)
        self._name = f"{name}.kv_b_proj.weight"
        self._shape = shape
        self._is_keys = part == "k"

    def tensors_of(self, names: Sequence[str]) -> dict[str, tuple[int, ...]]:
        shape = self._shape
        return {self._name: (shape.num_heads * (shape.nope_dim + shape.value_dim), shape.kv_rank)}

    def usable_format(self, format: WeightFormat) -> WeightFormat:
        """Transposing breaks up a checkpoint's blocks, so its own format cannot be kept."""
        is_kept = isinstance(format, QuantisedFormat) and not isinstance(format, Quantiser)
        return BFloat16() if is_kept else format

    def add_matrix(self, name: str, source: WeightSource) -> list[str]:
        return super().add_matrix(name, _CutSource(**vars(source), cut=self._cut))

    def _cut(self, whole: Tensor) -> Tensor:
        keys, values = whole.unflatten(0, (self.num_experts, -1)).tensor_split(
            [self._shape.nope_dim], 1
        )
        return keys.mT if self._is_keys else values


@dataclass(frozen=True, kw_only=True)
class _CutSource(WeightSource):
    """The recipe for matrices that `cut` makes from one tensor."""

    cut: Callable[[Tensor], Tensor]

    def make(self, read: Callable[[str], Tensor | Quantised]) -> Any:
        (name,) = self.tensors
        matrices = {str(n): each for n, each in enumerate(self.cut(read(name).float()))}
        shapes = {key: tuple(matrix.shape) for key, matrix in matrices.items()}
        return WeightSource(shapes, self.convert, self.matrix).make(matrices.__getitem__)
