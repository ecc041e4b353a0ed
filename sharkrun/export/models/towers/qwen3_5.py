"""Qwen3.5's tower: an image of any size, with rotary embeddings along its two axes."""

import math

import torch
from torch import Tensor

from sharkrun.bundle.manifest import Vision
from sharkrun.bundle.signature import MAX_PATCHES
from sharkrun.errors import require
from sharkrun.export.config import Config
from sharkrun.export.models import limits
from sharkrun.export.models.rope_scaling import rope_section
from sharkrun.export.models.towers import settings
from sharkrun.export.nn.attention import Heads
from sharkrun.export.nn.norms import LayerNorm
from sharkrun.export.nn.vision import (
    Merger,
    PatchEmbedding,
    PatchLinear,
    PositionTable,
    TowerLinear,
    TransformerLayer,
    VisionTower,
)
from sharkrun.export.ops import Op
from sharkrun.export.per_token import per_token

_NAME = "model.visual"
_NUM_TAPS = 4  # A position embedding is interpolated between the table's four nearest.
_EPSILON = 1e-6
_DEFAULTS = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "out_hidden_size": 3584,
    "num_position_embeddings": 2304,
}
_PROCESSOR_DEFAULTS = {
    "resample": settings.BICUBIC,
    "size": {"shortest_edge": 3136, "longest_edge": 1_003_520},
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}


def qwen3_5(config: Config, processor: Config) -> VisionTower:
    vision = config.section("vision_config").defaults(**_DEFAULTS)
    vision.one_of("in_channels", 3)
    vision.refuse("deepstack_visual_indexes")
    heads = settings.read_heads(vision, "num_heads")
    described = _describe(config, vision, processor.defaults(**_PROCESSOR_DEFAULTS), heads)
    width = vision.size("hidden_size", limits.MAX_WIDTH)
    inner = vision.size("intermediate_size", limits.MAX_WIDTH)
    depth = vision.size("depth", limits.MAX_LAYERS)
    activation = settings.read_activation(vision, "hidden_act")
    rotate = _rotate(heads, described.places_width)

    def norm(name: str) -> LayerNorm:
        return LayerNorm(name, width, _EPSILON)

    def layer(index: int) -> TransformerLayer:
        own = f"{_NAME}.blocks.{index}"
        up = [f"{own}.mlp.linear_fc1"]
        projections = [
            TowerLinear([f"{own}.attn.qkv"], width, [width] * 3, norm=norm(f"{own}.norm1")),
            TowerLinear([f"{own}.attn.proj"], width, [width]),
            TowerLinear(up, width, [inner], norm=norm(f"{own}.norm2"), activation=activation),
            TowerLinear([f"{own}.mlp.linear_fc2"], inner, [width]),
        ]
        final_norm = norm(f"{_NAME}.merger.norm") if index == depth - 1 else None
        return TransformerLayer(heads, projections, rotate, final_norm)

    kernel = 3, described.settings["frames"], described.patch_size, described.patch_size
    embedding = PatchEmbedding(
        PatchLinear(f"{_NAME}.patch_embed.proj", kernel, width),
        PositionTable(f"{_NAME}.pos_embed.weight", (vision.get("num_position_embeddings"), width)),
        _NUM_TAPS,
    )
    joined = described.merge_size**2 * width
    projections = [
        TowerLinear([f"{_NAME}.merger.linear_fc1"], joined, [joined], activation="gelu"),
        TowerLinear([f"{_NAME}.merger.linear_fc2"], joined, [described.feature_width]),
    ]
    merger = Merger(width, described.merge_size**2, projections, averages=False)
    stages = [embedding, *map(layer, range(depth)), merger]
    return VisionTower(described, stages, axis_pairs=_axis_pairs(config.section("text_config")))


def _describe(config: Config, vision: Config, processor: Config, heads: Heads) -> Vision:
    patch_size = vision.size("patch_size", settings.MAX_PATCH_SIZE)
    merge = vision.size("spatial_merge_size", settings.MAX_MERGE_SIZE)
    num_frames = vision.size("temporal_patch_size", 8)
    processor.one_of("patch_size", patch_size)
    processor.one_of("merge_size", merge)
    processor.one_of("temporal_patch_size", num_frames)
    vision.one_of("out_hidden_size", settings.text_width(config))

    size = processor.section("size")
    token_pixels = (patch_size * merge) ** 2
    limit = MAX_PATCHES // merge**2 * token_pixels
    most = processor.size("max_pixels", 2**40, size.settings.get("longest_edge"))
    if most > limit:
        config.notes.append(f"Pictures are scaled down to {limit} pixels at most, and not {most}")
    most = max(min(most, limit), token_pixels)
    least = processor.size("min_pixels", most, size.settings.get("shortest_edge"))
    own = {
        "positions": "interpolated",
        "table_side": math.isqrt(vision.size("num_position_embeddings", 1 << 20)),
        "frequencies": settings.axial_frequencies(vision, heads.head_dim, 1e4),
        "frames": num_frames,
        "min_pixels": least,
        "max_pixels": most,
    }
    token = settings.token_id(config, "image", 248056)
    return Vision(
        family="qwen3_5",
        token=token,
        stand_in=token,
        patch_size=patch_size,
        merge_size=merge,
        # Rounding a small picture's sides up can take it past the greatest area.
        max_tokens=min(4 * most, limit) // token_pixels,
        places_width=2 * _NUM_TAPS + heads.head_dim,
        feature_width=settings.text_width(config),
        settings=settings.pixel_settings(processor) | own,
    )


def _axis_pairs(text: Config) -> tuple[int, int]:
    rope = Config(rope_section(text))
    rope.one_of("mrope_interleaved", True)
    pairs = rope.get("mrope_section", [11, 11, 10])
    are_counts = isinstance(pairs, list) and all(type(each) is int and each >= 0 for each in pairs)
    require(are_counts and len(pairs) == 3, "config.json's mrope_section", pairs, "three counts")
    return min(pairs[1], limits.MAX_HEAD_DIM), min(pairs[2], limits.MAX_HEAD_DIM)


def _rotate(heads: Heads, places_width: int) -> Op:
    width = heads.num_heads * heads.head_dim

    def rotate(qkv: Tensor, place: Tensor) -> Tensor:
        cos, sin = place[2 * _NUM_TAPS :].chunk(2)
        low, high = qkv[: 2 * width].view(-1, heads.head_dim).chunk(2, 1)
        rotated = torch.cat([low * cos - high * sin, high * cos + low * sin], 1)
        return torch.cat([rotated.flatten(), qkv[2 * width :]])

    return per_token(rotate, 3 * width, places_width, label="rotate")
