"""Causal grouped-query attention over the paged KV cache."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from sharkrun.errors import SharkrunError
from sharkrun.export import ops
from sharkrun.export.nn.context import ForwardContext
from sharkrun.export.nn.decoder import Mixer
from sharkrun.export.nn.linear import Linear
from sharkrun.export.nn.norms import Norm, QKNorm
from sharkrun.export.nn.rotary import Rope
from sharkrun.scheduling.cache_specs import FULL, WINDOW, CacheSpec


class Heads(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_dim: int


class PagedMixer(Mixer):
    """A mixer that attends to pages.

    With a `window`, a token sees only that many positions, its own included. `ops.Attend`
    describes `scale` and `softcap`.
    """

    def __init__(
        self, heads: Heads, window: int = 0, scale: float = 0.0, softcap: float = 0.0
    ) -> None:
        super().__init__()
        self.num_heads, self.num_kv_heads, self.head_dim = heads
        if self.num_heads % self.num_kv_heads:
            raise SharkrunError(
                f"{self.num_heads} heads cannot share {self.num_kv_heads} KV heads evenly"
            )
        self.window = window
        self.scale = scale
        self.softcap = softcap
        self.sees_ahead = False  # Within an image. `ExportedModel` sets it.

    @property
    def cache_spec(self) -> CacheSpec:
        kind = WINDOW if self.window else FULL
        return CacheSpec(kind, self.num_kv_heads, self.head_dim, self.window)

    @property
    def products_per_position(self) -> int:
        return 2 * self.num_heads * self.head_dim  # For the score, and for the value.

    def attend(self, qkv: Tensor, context: ForwardContext, sinks: Tensor | None = None) -> Tensor:
        """Rotates queries and keys, caches the new keys and values, and attends to the cache."""
        paging, rows, buffer, layer = self._pages(context)
        is_rotated = context.token_angles is not None  # The mixer has done it itself.
        angles = context.rotary.table(self.rope) if self.rope and not is_rotated else None
        both = ops.StoreAndAttend(self._attend_op(paging, context))
        output, context.cache[buffer] = both(qkv, context.cache[buffer], rows, layer, angles, sinks)
        return output

    def attend_to_cache(
        self, queries: Tensor, context: ForwardContext, sinks: Tensor | None = None
    ) -> Tensor:
        """Gives [tokens, heads * head_dim], for queries that have been rotated."""
        paging, rows, buffer, layer = self._pages(context)
        attend = self._attend_op(paging, context)
        output, context.cache[buffer] = attend(queries, context.cache[buffer], rows, layer, sinks)
        return output

    def _attend_op(self, paging: ops.Paging, context: ForwardContext) -> ops.Attend:
        sees_ahead = self.sees_ahead and context.images is not None
        settings = self.window, self.scale, self.softcap, sees_ahead
        return ops.Attend(paging, self.num_heads, context.one_token_rows, *settings)

    def _pages(self, context: ForwardContext) -> tuple[ops.Paging, Tensor | None, int, int]:
        """Gives its location, with the page tables of its pool."""
        paging, pool, buffer, layer = self.cache_location
        assert isinstance(paging, ops.Paging)
        return paging, context.pool_table if pool == WINDOW else context.rows, buffer, layer


class Attention(PagedMixer):
    """Attention whose projections are under `name` in the checkpoint.

    `norm` is applied to its input, and gives the hidden size. `qkv_names` has three names, or one
    for a fused tensor.
    """

    def __init__(
        self,
        name: str,
        norm: Norm,
        heads: Heads,
        *,
        rope: Rope | None,
        window: int = 0,
        scale: float = 0.0,
        softcap: float = 0.0,
        qk_norm: QKNorm | None = None,
        qkv_bias: bool = False,
        out_bias: bool = False,
        qkv_names: Sequence[str] = ("q_proj", "k_proj", "v_proj"),
        out_name: str = "o_proj",
        linear: type[Linear] = Linear,
    ) -> None:
        super().__init__(heads, window, scale, softcap)
        self.rope = rope
        hidden_size = norm.size
        q_size = self.num_heads * self.head_dim
        kv_size = self.num_kv_heads * self.head_dim
        self.qkv = linear(
            "qkv",
            [f"{name}.{each}" for each in qkv_names],
            hidden_size,
            [q_size, kv_size, kv_size],
            norm=norm,
            bias=qkv_bias,
        )
        self.head_norm = qk_norm
        self.out = linear("out", [f"{name}.{out_name}"], q_size, [hidden_size], bias=out_bias)

    def forward(self, x: Tensor, context: ForwardContext, residual: Tensor | None) -> Tensor:
        qkv = self.qkv(x, context)  # [tokens, (heads + 2 * KV heads) * head_dim]
        if self.head_norm is not None:
            qkv = self.head_norm(qkv, context, self.num_heads, self.num_kv_heads)
        return self.out(self.attend(qkv, context), context, residual)
