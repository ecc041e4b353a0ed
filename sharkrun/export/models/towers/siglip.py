"""The SigLIP tower, with SmolVLM's pixel shuffle or with Gemma 3's average pooling."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from sharkrun.bundle.manifest import Vision
from sharkrun.errors import require
from sharkrun.export.config import Config
from sharkrun.export.models import limits
from sharkrun.export.models.towers import settings
from sharkrun.export.nn.norms import LayerNorm, OffsetRMSNorm
from sharkrun.export.nn.vision import (
    Merger,
    PatchEmbedding,
    PatchLinear,
    PositionTable,
    Stage,
    TowerLinear,
    TransformerLayer,
    VisionTower,
)

_DEFAULTS = {"intermediate_size": 3072, "num_hidden_layers": 12, "image_size": 224}


def idefics3(config: Config, processor: Config) -> VisionTower:
    vision = config.section("vision_config")
    vision = vision.defaults(**_DEFAULTS, hidden_size=1152, num_attention_heads=16, patch_size=32)
    processor = processor.defaults(
        resample=settings.LANCZOS, size={"longest_edge": 1456}, max_image_size={"longest_edge": 364}
    )
    side, num_lines = _sizes(vision)
    processor.section("max_image_size").one_of("longest_edge", side)
    merge = config.size("scale_factor", settings.MAX_MERGE_SIZE, 2)
    # transformers finds each patch's line of the table in f32, which may round it to a neighbour's.
    with torch.device("cpu"):
        edges = torch.arange(1 / num_lines, 1.0, 1 / num_lines)
        fractions = torch.arange(num_lines).float() * (1 / torch.tensor(num_lines))
    own = {
        "lines": torch.bucketize(fractions, edges, right=True).tolist(),
        "longest_side": processor.section("size").size("longest_edge", settings.MAX_SIDE),
        "splits": processor.flag("do_image_splitting", True),
    }
    token = settings.token_id(config, "image", 128257)
    described = _describe("idefics3", config, vision, processor, token, merge, own)
    processor.one_of("image_seq_len", described.max_tokens)

    width = vision.size("hidden_size", limits.MAX_WIDTH)
    names = ["model.connector.modality_projection.proj"]
    project = TowerLinear(names, merge**2 * width, [described.feature_width], bias=False)
    merger = Merger(width, merge**2, [project], averages=False)
    return VisionTower(described, [*_stages("model.vision_model", vision), merger])


class _Gemma3Projection(TowerLinear):
    is_transposed = True

    def tensors_of(self, names: Sequence[str]) -> dict[str, tuple[int, ...]]:
        """Its name ends in `_weight`."""
        shapes = super().tensors_of(names).values()
        return {f"{name}_weight": shape for name, shape in zip(names, shapes, strict=True)}


def gemma3(config: Config, processor: Config) -> VisionTower:
    vision = config.section("vision_config")
    vision = vision.defaults(**_DEFAULTS, hidden_size=768, num_attention_heads=12, patch_size=16)
    processor = processor.defaults(resample=settings.BILINEAR, size={"height": 224, "width": 224})
    processor.refuse("do_pan_and_scan")
    side, num_lines = _sizes(vision)
    for name in ("height", "width"):
        processor.section("size").one_of(name, side)
    num_tokens = config.size("mm_tokens_per_image", num_lines**2, 256)
    merge = num_lines // math.isqrt(num_tokens)
    own = {
        "lines": list(range(num_lines)),
        "opening": settings.token_id(config, "boi", 255999),
        "closing": settings.token_id(config, "eoi", 256000),
    }
    token = settings.token_id(config, "image", 262144)
    described = _describe("gemma3", config, vision, processor, token, merge, own)
    config.one_of("mm_tokens_per_image", described.max_tokens)

    name = "model.multi_modal_projector"
    width = vision.size("hidden_size", limits.MAX_WIDTH)
    norm = OffsetRMSNorm(f"{name}.mm_soft_emb_norm", width, vision.positive("layer_norm_eps", 1e-6))
    project = _Gemma3Projection(
        [f"{name}.mm_input_projection"], width, [described.feature_width], norm=norm, bias=False
    )
    stages = _stages("model.vision_tower.vision_model", vision)
    merger = Merger(width, merge**2, [project], averages=True)
    return VisionTower(described, [*stages, merger], sees_ahead=lambda window: True)


def _sizes(vision: Config) -> tuple[int, int]:
    """Gives the side of an image, in pixels and in patches."""
    side = vision.size("image_size", settings.MAX_SIDE)
    num_lines = side // vision.size("patch_size", settings.MAX_PATCH_SIZE)
    settings.require_few_patches(num_lines**2)
    return side, num_lines


def _describe(
    family: str,
    config: Config,
    vision: Config,
    processor: Config,
    token: int,
    merge: int,
    own_settings: dict[str, Any],
) -> Vision:
    side, num_lines = _sizes(vision)
    wanted = f"a multiple of {merge} patches"
    require(num_lines % merge == 0, "the vision tower's image_size", side, wanted)
    common = settings.pixel_settings(processor) | {"positions": "grid", "side": side}
    return Vision(
        family=family,
        token=token,
        stand_in=token,
        patch_size=vision.get("patch_size"),
        merge_size=merge,
        max_tokens=(num_lines // merge) ** 2,
        places_width=2,
        feature_width=settings.text_width(config),
        settings=common | own_settings,
    )


def _stages(name: str, vision: Config) -> list[Stage]:
    vision.one_of("num_channels", 3)
    width = vision.size("hidden_size", limits.MAX_WIDTH)
    inner = vision.size("intermediate_size", limits.MAX_WIDTH)
    num_layers = vision.size("num_hidden_layers", limits.MAX_LAYERS)
    heads = settings.read_heads(vision, "num_attention_heads")
    activation = settings.read_activation(vision, "hidden_act")
    patch_size = vision.get("patch_size")
    _, num_lines = _sizes(vision)

    def norm(name: str) -> LayerNorm:
        return LayerNorm(name, width, vision.positive("layer_norm_eps", 1e-6))

    def layer(index: int) -> TransformerLayer:
        own = f"{name}.encoder.layers.{index}"
        qkv = [f"{own}.self_attn.{each}_proj" for each in "qkv"]
        up = [f"{own}.mlp.fc1"]
        projections = [
            TowerLinear(qkv, width, [width] * 3, norm=norm(f"{own}.layer_norm1")),
            TowerLinear([f"{own}.self_attn.out_proj"], width, [width]),
            TowerLinear(up, width, [inner], norm=norm(f"{own}.layer_norm2"), activation=activation),
            TowerLinear([f"{own}.mlp.fc2"], inner, [width]),
        ]
        final_norm = norm(f"{name}.post_layernorm") if index == num_layers - 1 else None
        return TransformerLayer(heads, projections, final_norm=final_norm)

    embedding = PatchEmbedding(
        PatchLinear(f"{name}.embeddings.patch_embedding", (3, patch_size, patch_size), width),
        PositionTable(f"{name}.embeddings.position_embedding.weight", (num_lines**2, width)),
        num_taps=1,
    )
    return [embedding, *map(layer, range(num_layers))]
