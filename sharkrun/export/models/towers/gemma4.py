"""Gemma 4's tower: Gemma's own layers over an image of any shape, with clipped projections."""

import functools

import torch
from torch import Tensor, nn

from sharkrun.bundle.manifest import Vision
from sharkrun.errors import require_integer
from sharkrun.export.config import Config
from sharkrun.export.models import limits
from sharkrun.export.models.towers import settings
from sharkrun.export.nn.attention import Heads
from sharkrun.export.nn.constant import Constant
from sharkrun.export.nn.context import ForwardContext
from sharkrun.export.nn.norms import QKNorm, RMSNorm, normalised
from sharkrun.export.nn.vision import (
    PatchAttention,
    PatchEmbedding,
    PatchLinear,
    PositionTable,
    Stage,
    TowerLinear,
    VisionTower,
)
from sharkrun.export.ops import Op
from sharkrun.export.per_token import per_token

_NAME = "model.vision_tower"
_NUM_TAPS = 2  # A position embedding is its column's plus its row's.
_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "rms_norm_eps": 1e-6,
    "patch_size": 16,
    "pooling_kernel_size": 3,
    "position_embedding_size": 10240,
}


def gemma4(config: Config, processor: Config) -> VisionTower:
    vision = config.section("vision_config").defaults(**_DEFAULTS)
    num_heads = vision.size("num_attention_heads", limits.MAX_HEADS)
    vision.one_of("num_key_value_heads", num_heads)
    heads = Heads(num_heads, num_heads, vision.size("head_dim", limits.MAX_HEAD_DIM))
    processor = processor.defaults(
        resample=settings.BICUBIC, do_normalize=False, image_mean=0.0, image_std=1.0
    )
    described = _describe(config, vision, processor, heads)
    width = vision.size("hidden_size", limits.MAX_WIDTH)
    name = f"{_NAME}.patch_embedder"
    table_shape = 2, described.settings["table_side"], width
    embedding = PatchEmbedding(
        PatchLinear(f"{name}.input_proj", (3 * described.patch_size**2,), width, bias=False),
        PositionTable(f"{name}.position_embedding_table", table_shape),
        _NUM_TAPS,
    )
    layers = [
        _Layer(f"{_NAME}.encoder.layers.{index}", vision, heads, described.places_width)
        for index in range(vision.size("num_hidden_layers", limits.MAX_LAYERS))
    ]
    is_bidirectional = bool(config.section("text_config").get("use_bidirectional_attention", ""))
    return VisionTower(
        described,
        [embedding, *layers, _Pooler(vision, described)],
        sees_ahead=lambda window: is_bidirectional and window > 0,
    )


def _describe(config: Config, vision: Config, processor: Config, heads: Heads) -> Vision:
    patch_size = vision.size("patch_size", settings.MAX_PATCH_SIZE)
    merge = vision.size("pooling_kernel_size", settings.MAX_MERGE_SIZE)
    processor.one_of("patch_size", patch_size)
    processor.one_of("pooling_kernel_size", merge)
    table_side = vision.size("position_embedding_size", limits.MAX_WIDTH)
    max_tokens = processor.size("max_soft_tokens", table_side // merge, 280)
    settings.require_few_patches(max_tokens * merge**2)
    pixels = settings.pixel_settings(processor)
    own = {
        # The tower itself then maps 0 to 1 onto -1 to 1.
        "scale": [2 * each for each in pixels["scale"]],
        "offset": [2 * each - 1 for each in pixels["offset"]],
        "channels_last": True,
        "positions": "by_axis",
        "table_side": table_side,
        "frequencies": settings.axial_frequencies(vision, heads.head_dim, 100.0),
        "opening": settings.token_id(config, "boi", 255999),
        "closing": settings.token_id(config, "eoi", 258882),
    }
    padding = config.section("text_config").get("pad_token_id", 0)
    require_integer("config.json's pad_token_id", padding, 0, limits.MAX_VOCAB)
    return Vision(
        family="gemma4",
        token=settings.token_id(config, "image", 258880),
        stand_in=padding,
        patch_size=patch_size,
        merge_size=merge,
        max_tokens=max_tokens,
        places_width=2 * _NUM_TAPS + heads.head_dim,
        feature_width=settings.text_width(config),
        settings=pixels | own,
    )


class _Clip(nn.Module):
    """Clamps to the bounds that the checkpoint has for a projection's input or output."""

    def __init__(self, name: str, width: int) -> None:
        super().__init__()
        self.low = Constant(f"{name}_min", (), Tensor.nan_to_num)
        self.high = Constant(f"{name}_max", (), Tensor.nan_to_num)
        self.clip = _clip(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.clip(x, self.low.value, self.high.value)


class _ClippedLinear(nn.Module):
    def __init__(self, name: str, inputs: int, outputs: int, is_clipped: bool) -> None:
        super().__init__()
        self.before = _Clip(f"{name}.input", inputs) if is_clipped else nn.Identity()
        self.linear = TowerLinear([f"{name}.linear"], inputs, [outputs], bias=False)
        self.after = _Clip(f"{name}.output", outputs) if is_clipped else nn.Identity()

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self.after(self.linear(self.before(x), context))


class _Layer(Stage):
    """Each projection has bounds of its own, so none is fused with another."""

    def __init__(self, name: str, vision: Config, heads: Heads, places_width: int) -> None:
        width = vision.size("hidden_size", limits.MAX_WIDTH)
        super().__init__(width)
        inner = vision.size("intermediate_size", limits.MAX_WIDTH)
        size = heads.num_heads * heads.head_dim
        epsilon = vision.positive("rms_norm_eps")
        linear = functools.partial(_ClippedLinear, is_clipped=vision.flag("use_clipped_linears"))
        self.norms = nn.ModuleList(
            RMSNorm(f"{name}.{each}_layernorm", width, epsilon)
            for each in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        attention = f"{name}.self_attn"
        self.qkv = nn.ModuleList(linear(f"{attention}.{each}_proj", width, size) for each in "qkv")
        norms = (RMSNorm(f"{attention}.{each}_norm", heads.head_dim, epsilon) for each in "qk")
        self.head_norm = QKNorm(next(norms), next(norms))
        self.prepare = _normalise_and_rotate(heads, epsilon, places_width)
        self.attend = PatchAttention(heads, scale=1.0)
        self.out = linear(f"{attention}.o_proj", size, width)
        self.gate = linear(f"{name}.mlp.gate_proj", width, inner)
        self.up = linear(f"{name}.mlp.up_proj", width, inner)
        vision.one_of("hidden_activation", "gelu_pytorch_tanh")
        self.activate = _activate(inner)
        self.down = linear(f"{name}.mlp.down_proj", inner, width)

    def forward(self, x: Tensor, places: Tensor, context: ForwardContext) -> Tensor:
        before_attention, after_attention, before_mlp, after_mlp = self.norms
        y = before_attention(x, context)
        q, k, v = (projection(y, context) for projection in self.qkv)
        gains = self.head_norm.norm_weight("weight", x, context)
        y = self.attend(self.prepare(q, k, v, gains, places), context)
        x = after_attention(self.out(y, context), context, x)
        y = before_mlp(x, context)
        y = self.down(self.activate(self.gate(y, context), self.up(y, context)), context)
        return after_mlp(y, context, x)


class _Pooler(Stage):
    """Averages each token's patches, standardises and normalises the result, and projects it."""

    def __init__(self, vision: Config, described: Vision) -> None:
        width = vision.size("hidden_size", limits.MAX_WIDTH)
        super().__init__(described.merge_size**2 * width, described.merge_size**2)
        names = ("std_bias", "std_scale") if vision.flag("standardize") else ()
        self.standard = nn.ModuleList(Constant(f"{_NAME}.{name}", (width,)) for name in names)

        def pool(patches: Tensor, *standard: Tensor) -> Tensor:
            x = patches.view(-1, width).mean(0) * width**0.5
            if standard:
                x = (x - standard[0]) * standard[1]
            return normalised(x, vision.positive("rms_norm_eps"))

        self.pool = per_token(pool, self.width, *[width] * len(names), label="pool")
        projection = ["model.embed_vision.embedding_projection"]
        self.project = TowerLinear(projection, width, [described.feature_width], bias=False)

    def forward(self, x: Tensor, places: Tensor, context: ForwardContext) -> Tensor:
        standard = (each.get_buffer("value") for each in self.standard)
        return self.project(self.pool(x, *standard), context)


@functools.cache
def _clip(width: int) -> Op:
    return per_token(lambda x, low, high: x.maximum(low).minimum(high), width, 1, 1, label="clip")


@functools.cache
def _activate(width: int) -> Op:
    def activate(gate: Tensor, up: Tensor) -> Tensor:
        return nn.functional.gelu(gate, approximate="tanh") * up

    return per_token(activate, width, width, label="gate")


@functools.cache
def _normalise_and_rotate(heads: Heads, epsilon: float, places_width: int) -> Op:
    """The first half of a head turns with the patch's column, and the second with its row."""

    def prepare(q: Tensor, k: Tensor, v: Tensor, gains: Tensor, place: Tensor) -> Tensor:
        row_cos, column_cos, row_sin, column_sin = place[2 * _NUM_TAPS :].chunk(4)

        def rotated(x: Tensor, own_gains: Tensor) -> Tensor:
            a, b, c, d = (normalised(x.view(-1, heads.head_dim), epsilon) * own_gains).chunk(4, 1)
            by_column = [a * column_cos - b * column_sin, b * column_cos + a * column_sin]
            by_row = [c * row_cos - d * row_sin, d * row_cos + c * row_sin]
            return torch.cat(by_column + by_row, 1)

        q_gains, k_gains = gains.chunk(2)
        values = normalised(v.view(-1, heads.head_dim), epsilon)
        return torch.cat([rotated(q, q_gains), rotated(k, k_gains), values])

    size = heads.num_heads * heads.head_dim
    return per_token(prepare, size, size, size, 2 * heads.head_dim, places_width, label="rotate")
