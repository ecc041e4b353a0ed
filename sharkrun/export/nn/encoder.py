"""The layers of encoders, in which a token sees its whole sequence and nothing is cached."""

from torch import Tensor, cat, nn

from sharkrun.export import ops
from sharkrun.export.nn.attention import Attention, Heads
from sharkrun.export.nn.context import ForwardContext
from sharkrun.export.nn.decoder import DecoderLayer, Mixer, Sublayer
from sharkrun.export.nn.linear import Linear
from sharkrun.export.nn.norms import LayerNorm, QKNorm
from sharkrun.export.nn.rotary import Rope
from sharkrun.export.nn.settings import ExportSettings
from sharkrun.export.nn.weighted import Weighted, WeightSource
from sharkrun.export.per_token import per_token
from sharkrun.scheduling.cache_specs import NONE, CacheSpec


class BidirectionalAttention(Mixer, Weighted):
    """Attention between two projections. With a `window`, a token sees so many on each side.

    `bias` has the shape and the source of a table for `ops.AttendBidirectional`.
    """

    def __init__(
        self,
        qkv: Linear,
        out: Linear,
        heads: Heads,
        *,
        rope: Rope | None = None,
        window: int = 0,
        qk_norm: QKNorm | None = None,
        bias: tuple[tuple[int, int], WeightSource] | None = None,
    ) -> None:
        super().__init__()
        self.qkv = qkv
        self.head_norm = qk_norm
        self.out = out
        self.heads = heads
        self.rope = rope
        self.window = window
        self._bias = bias
        self._rotate = _rotation(heads) if rope else None

    @classmethod
    def like(cls, causal: Attention, window: int) -> "BidirectionalAttention":
        """Takes the projections, the norms and the rotation of a causal mixer."""
        assert not (causal.scale or causal.softcap)
        heads = Heads(causal.num_heads, causal.num_kv_heads, causal.head_dim)
        return cls(
            causal.qkv, causal.out, heads, rope=causal.rope, window=window, qk_norm=causal.head_norm
        )

    @property
    def cache_spec(self) -> CacheSpec:
        return CacheSpec(NONE)

    @property
    def products_per_position(self) -> int:
        return 2 * self.heads.num_heads * self.heads.head_dim

    def create_weights(self, settings: ExportSettings) -> None:
        # A GPU rounds keys and values as it would for a cache of floats.
        operands = settings.kv if settings.kv in ("f32", "bf16") else "f16"
        self._attend = ops.AttendBidirectional(*self.heads, self.window, operands=operands)
        if self._bias:
            self.add_weight("relative_bias", *self._bias)

    def forward(self, x: Tensor, context: ForwardContext, residual: Tensor | None) -> Tensor:
        qkv = self.qkv(x, context)
        if self.head_norm is not None:
            qkv = self.head_norm(qkv, context, self.heads.num_heads, self.heads.num_kv_heads)
        if self.rope and self._rotate:
            angles = ops.AtPositions()(x, context.rows, context.rotary.table(self.rope))
            qkv = self._rotate(qkv, angles)
        attended = self._attend(qkv, context.rows, getattr(self, "relative_bias", None))
        return self.out(attended, context, residual)


def _rotation(heads: Heads) -> ops.PerToken:
    """Gives the op that applies RoPE to the queries and keys of a fused QKV row."""
    rotated_width = (heads.num_heads + heads.num_kv_heads) * heads.head_dim

    def rotate(qkv: Tensor, angles: Tensor) -> Tensor:
        cos, sin = angles.chunk(2)
        low, high = qkv[:rotated_width].view(-1, heads.head_dim).chunk(2, 1)
        rotated = cat([low * cos - high * sin, high * cos + low * sin], 1)
        return cat([rotated.flatten(), qkv[rotated_width:]])

    width = rotated_width + heads.num_kv_heads * heads.head_dim
    return per_token(rotate, width, heads.head_dim, label="rotate")


class FeedForward(Sublayer):
    """down(activation(up(x))), with biases and no norm."""

    def __init__(self, up: str, down: str, hidden_size: int, size: int, activation: str) -> None:
        super().__init__()
        self.gate_up = Linear(
            "gate_up", [up], hidden_size, [size], bias=True, activation=activation
        )
        self.down = Linear("down", [down], size, [hidden_size], bias=True)

    def forward(self, x: Tensor, context: ForwardContext, residual: Tensor | None) -> Tensor:
        return self.down(self.gate_up(x, context), context, residual)


class PostNormLayer(DecoderLayer):
    """BERT's layer, which normalises the residual stream after each half."""

    def __init__(self, mixer: Mixer, feed_forward: Sublayer, norms: list[LayerNorm]) -> None:
        super().__init__(mixer, feed_forward)
        self.norms = nn.ModuleList(norms)

    def add_mixer(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self.norms[0](super().add_mixer(x, context), context)

    def add_feed_forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self.norms[1](super().add_feed_forward(x, context), context)


class UnbiasedLayerNorm(LayerNorm):
    def create_weights(self, settings: ExportSettings) -> None:
        shape = (self.size,)
        self.add_weight("weight", shape, WeightSource({f"{self.name}.weight": shape}, Tensor.float))

    def forward(self, x: Tensor, context: ForwardContext, residual: Tensor | None = None) -> Tensor:
        weight = self.norm_weight("weight", x, context)
        return ops.Norm(self.epsilon, self.size, centres=True)(x, weight, None, residual)


class PositionsAndTypes(Weighted):
    """Adds BERT's learned embeddings, which are under `name`. `num_types` may be 0."""

    positions: Tensor

    def __init__(
        self, name: str, hidden_size: int, num_positions: int, num_types: int, pad_token: int | None
    ) -> None:
        super().__init__()
        self._tables = {"positions": (f"{name}.position_embeddings.weight", num_positions)}
        if num_types:
            self._tables["types"] = f"{name}.token_type_embeddings.weight", num_types
        self._hidden_size = hidden_size
        self._op = ops.AddPositionsAndTypes(pad_token)

    def create_weights(self, settings: ExportSettings) -> None:
        for name, (tensor, num_rows) in self._tables.items():
            shape = num_rows, self._hidden_size
            self.add_weight(name, shape, WeightSource({tensor: shape}, Tensor.float))

    def forward(self, x: Tensor, tokens: Tensor, context: ForwardContext) -> Tensor:
        tables = self.positions, getattr(self, "types", None)
        return self._op(x, tokens, context.rows, context.segments, *tables)
