"""Rotary position embeddings: from a config to a table of angles."""

import math

import torch

from sharkrun.errors import require
from sharkrun.export.config import Config


def frequencies(config: Config, head_dim: int) -> torch.Tensor:
    """In f32, like transformers, whose rounding at long positions models have been used with."""
    nested = config.get("rope_scaling", {}) or config.get("rope_parameters", {})
    require(isinstance(nested, dict), "config.json's rope settings", nested, "an object")
    rope = Config(config.settings | {"rope_type": nested.get("type")} | Config(nested).settings)
    kind = rope.one_of("rope_type", "default", "linear", "llama3")
    rope.one_of("partial_rotary_factor", 1)
    rope.one_of("rope_interleaved", False)
    base = 1.0 / rope.positive("rope_theta") ** (torch.arange(0, head_dim, 2).float() / head_dim)
    if kind == "default":
        return base
    slowed = base / rope.positive("factor")
    if kind == "linear":
        return slowed
    # Llama 3 slows only the waves that turn few times in the context it was first trained on.
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    turns = rope.positive("original_max_position_embeddings") / (2 * math.pi / base)
    share = (turns - low) / (high - low)
    between = (1 - share) * slowed + share * base
    return torch.where(turns <= low, slowed, torch.where(turns >= high, base, between))


def angles(frequencies: torch.Tensor, max_context: int) -> torch.Tensor:
    turned = torch.outer(torch.arange(max_context).float(), frequencies)
    return torch.cat([turned.cos(), turned.sin()], dim=1)
