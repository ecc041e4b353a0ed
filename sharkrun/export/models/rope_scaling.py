"""Reads a config's rotary embedding, with any scaling for long contexts.

The formulas are those of transformers' `modeling_rope_utils`, in f32 as there. A `period` is the
number of positions in which a pair of dimensions turns by one radian: 1 / its frequency.
"""

import math
from typing import Any

import torch
from torch import Tensor

from sharkrun.errors import require, require_known
from sharkrun.export.config import Config
from sharkrun.export.nn.rotary import Rope

_ORIGINAL_CONTEXT = "original_max_position_embeddings"
_COMMON_KEYS = ("type", "rope_type", "rope_theta", "partial_rotary_factor", _ORIGINAL_CONTEXT)
# These types have optional settings, so an unknown one could change the numbers unnoticed.
_KNOWN_KEYS = {
    "yarn": (
        *_COMMON_KEYS,
        *("factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
        *("truncate", "finetuned", "attn_factor", "extrapolation_factor"),
    ),
    "longrope": (*_COMMON_KEYS, "factor", "attention_factor", "short_factor", "long_factor"),
}


def rope_section(config: Config) -> dict[str, Any]:
    """Gives `rope_scaling` or `rope_parameters`, with the older key `type` as `rope_type`."""
    given = config.get("rope_scaling", {}) or config.get("rope_parameters", {})
    require(isinstance(given, dict), "config.json's rope settings", given, "an object")
    return Config({"rope_type": given.get("type")} | Config(given).settings).settings


def read_rope(config: Config, head_dim: int, allow_partial: bool = False) -> Rope:
    """With `allow_partial`, `partial_rotary_factor` may leave the end of each head unrotated."""
    section = rope_section(config)
    rope = Config(config.settings | {"rope_type": None} | section, config.notes)
    rope_type = rope.one_of(
        "rope_type", "default", "linear", "llama3", "yarn", "longrope", "proportional"
    )
    if rope_type in _KNOWN_KEYS:
        require_known(f"{rope_type} setting", section, list(_KNOWN_KEYS[rope_type]))
    rope.one_of("rope_interleaved", False)
    if rope_type == "proportional":
        return _proportional(rope, head_dim)
    if not allow_partial:
        rope.one_of("partial_rotary_factor", 1)
    dim = int(head_dim * rope.positive("partial_rotary_factor", 1))
    is_valid = dim % 2 == 0 and 0 < dim <= head_dim
    require(is_valid, "config.json's head_dim times partial_rotary_factor", dim, "even")

    periods = rope.positive("rope_theta") ** (torch.arange(0, dim, 2).float() / dim)
    if rope_type == "default":
        return Rope(1.0 / periods)
    if rope_type == "linear":
        return Rope(1.0 / periods / rope.positive("factor"))
    # For this one setting, the top level of the config overrides the section.
    fallback = section.get(_ORIGINAL_CONTEXT, config.settings.get("max_position_embeddings"))
    original_context = config.positive(_ORIGINAL_CONTEXT, fallback)
    scale = {"llama3": _llama3, "yarn": _yarn, "longrope": _longrope}[rope_type]
    return scale(rope, periods, original_context)


def _proportional(rope: Config, head_dim: int) -> Rope:
    """Pairs dimensions across the whole head, and leaves the slowest pairs unrotated."""
    share = rope.positive("partial_rotary_factor", 1)
    require(share <= 1, "config.json's partial_rotary_factor", share, "at most 1")
    periods = rope.positive("rope_theta") ** (torch.arange(0, head_dim, 2).float() / head_dim)
    frequencies = 1.0 / periods / rope.positive("factor", 1)
    frequencies[int(share * head_dim // 2) :] = 0
    return Rope(frequencies)


def _llama3(rope: Config, periods: Tensor, original_context: float) -> Rope:
    """Slows the low frequencies: those that make few full turns in the original context."""
    base = 1.0 / periods
    low = rope.positive("low_freq_factor")
    high = rope.positive("high_freq_factor")
    slowed = base / rope.positive("factor")
    turns = original_context / (2 * math.pi / base)
    smooth = (turns - low) / (high - low)
    between = (1 - smooth) * slowed + smooth * base
    return Rope(torch.where(turns <= low, slowed, torch.where(turns >= high, base, between)))


def _yarn(rope: Config, periods: Tensor, original_context: float) -> Rope:
    """Slows the low frequencies along a linear ramp over their indices, and scales attention."""
    factor = _factor(rope, original_context)
    rope.one_of("extrapolation_factor", 1)
    theta = rope.positive("rope_theta")
    require(theta > 1, "config.json's rope_theta", theta, "above 1")

    def index_with(turns: float) -> float:
        """Gives the index of the frequency that turns so often in the original context."""
        return len(periods) * math.log(original_context / (turns * 2 * math.pi)) / math.log(theta)

    def mscale(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    low = index_with(rope.positive("beta_fast", 32))
    high = index_with(rope.positive("beta_slow", 1))
    if rope.one_of("truncate", True, False):
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, 2 * len(periods) - 1)
    ramp = ((torch.arange(len(periods)).float() - low) / (high - low or 1e-3)).clamp(0, 1)
    unscaled = 1 - ramp

    default = mscale(1)
    if rope.get("mscale", 0) and rope.get("mscale_all_dim", 0):
        default = mscale(rope.positive("mscale")) / mscale(rope.positive("mscale_all_dim"))
    if rope.positive("attn_factor", 1) != 1:
        default *= rope.positive("attn_factor")
        rope.notes.append("attn_factor scales YaRN's gain, as in vLLM. transformers ignores it")
    return Rope(
        1.0 / (factor * periods) * (1 - unscaled) + 1.0 / periods * unscaled,
        rope.positive("attention_factor", default),
        scaled_context=int(factor * original_context),
    )


def _longrope(rope: Config, periods: Tensor, original_context: float) -> Rope:
    """Slows each frequency by a factor of its own: one for short contexts, and one for long."""

    def frequencies(name: str) -> Tensor:
        factors = rope.get(name)
        is_valid = (
            isinstance(factors, list)
            and len(factors) == len(periods)
            and all(type(each) in (int, float) and 0 < each < 1e30 for each in factors)
        )
        require(is_valid, f"config.json's {name}", factors, f"{len(periods)} positive numbers")
        return 1.0 / (torch.tensor(factors, dtype=torch.float32) * periods)

    factor = max(_factor(rope, original_context), 1)
    default = math.sqrt(1 + math.log(factor) / math.log(max(original_context, 2)))
    short = frequencies("short_factor")
    long = frequencies("long_factor")
    attention_factor = rope.positive("attention_factor", default)
    if short.equal(long):
        return Rope(short, attention_factor)
    return Rope(short, attention_factor, short_context=int(original_context), long_frequencies=long)


def _factor(rope: Config, original_context: float) -> float:
    """Gives how many times longer the context is than the original one."""
    context = rope.positive("max_position_embeddings", original_context)
    return rope.positive("factor", context / original_context)
