"""Reads the settings that several architectures share, as config.json spells them."""

import math
from typing import Any

from sharkrun.errors import SharkrunError
from sharkrun.export.checkpoint.gguf.metadata import Metadata
from sharkrun.export.checkpoint.gguf.names import Scope
from sharkrun.export.checkpoint.gguf.translation import Translation

Settings = dict[str, Any]

_MAX_EXPERTS = 1024
FULL = "full_attention"
SLIDING = "sliding_attention"


def sizes(file: Translation) -> Settings:
    """Reads what every model with RMS norms has."""
    keys = file.keys
    return {
        "vocab_size": keys.integer("vocab_size", file.shapes["token_embd.weight"][0]),
        "hidden_size": keys.integer("embedding_length"),
        "num_hidden_layers": file.num_layers,
        "num_attention_heads": keys.integer("attention.head_count"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "max_position_embeddings": keys.integer("context_length"),
        "tie_word_embeddings": "output.weight" not in file.shapes,
    }


def transformer(file: Translation, num_kv_heads: int | None = None) -> Settings:
    """Reads the settings of a model like Llama. `num_kv_heads` overrules the file's key."""
    keys = file.keys
    config = sizes(file) | heads(file, num_kv_heads) | rope(file)
    keys.one_of("rope.dimension_count", config["head_dim"])
    return config | {"intermediate_size": keys.integer("feed_forward_length")}


def heads(file: Translation, num_kv_heads: int | None = None) -> Settings:
    keys = file.keys
    num_heads = keys.integer("attention.head_count")
    head_dim = keys.integer("attention.key_length", keys.integer("embedding_length") // num_heads)
    keys.one_of("attention.value_length", head_dim)
    config = {
        "num_key_value_heads": num_kv_heads or keys.integer("attention.head_count_kv", num_heads),
        "head_dim": head_dim,
    }
    has_bias = file.has(r"attn_(q|k|v|qkv|output)\.bias")
    return config | ({"attention_bias": True} if has_bias else {})


def split_qkv(layer: Scope, config: Settings, queries_per_head: int = 1) -> None:
    """Splits the one tensor that the converter's --fuse-qkv makes of a layer's q, k and v."""
    queries = config["num_attention_heads"] * config["head_dim"] * queries_per_head
    keys = config["num_key_value_heads"] * config["head_dim"]
    layer.split("attn_qkv", {"attn_q": queries, "attn_k": keys, "attn_v": keys})


def hybrid_kv_heads(file: Translation) -> tuple[int, list[bool]]:
    """Gives the number of KV heads, and whether each layer has attention. The rest list 0 heads."""
    key = "attention.head_count_kv"
    num_heads = file.keys.integer("attention.head_count")
    counts = file.per_layer(key, num_heads)
    return file.keys.same_in(key, filter(None, counts), num_heads), [*map(bool, counts)]


def experts(keys: Metadata) -> tuple[int, int]:
    """Gives the number of experts, and how many each token uses. Both are 0 in a dense model."""
    return required_experts(keys) if keys.get("expert_count", 0) != 0 else (0, 0)


def required_experts(keys: Metadata) -> tuple[int, int]:
    count = keys.integer("expert_count", high=_MAX_EXPERTS)
    return count, keys.integer("expert_used_count", high=count)


def window(keys: Metadata) -> int | None:
    return keys.integer("attention.sliding_window", 0, low=0) or None


def layer_types(file: Translation, period: int) -> list[str]:
    """Lists the sliding and full layers. By default, every `period`th is full."""
    key = "attention.sliding_window_pattern"
    if isinstance(file.keys.get(key, period), list):
        return [SLIDING if slides else FULL for slides in file.per_layer(key)]
    period = file.keys.integer(key, period)
    return [SLIDING if (index + 1) % period else FULL for index in range(file.num_layers)]


def rotary_fraction(rotated: int, head_dim: int) -> float:
    """Gives the `partial_rotary_factor` for which int(head_dim * factor) is `rotated`."""
    fraction = rotated / head_dim
    return fraction if int(head_dim * fraction) == rotated else math.nextafter(fraction, math.inf)


def rope(file: Translation, truncates: bool = True) -> Settings:
    """Reads the rotary embedding. `truncates` is YaRN's setting, if the file does not give it."""
    return {
        "rope_theta": file.keys.number("rope.freq_base", 10_000),  # llama.cpp's default.
        "rope_scaling": _rope_scaling(file, truncates),
    }


def _rope_scaling(file: Translation, truncates: bool) -> Settings | None:
    keys = file.keys
    kind = keys.one_of("rope.scaling.type", "linear", "yarn", "none")
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 0))
    context = keys.integer("context_length")
    original = keys.integer("rope.scaling.original_context_length", context)
    if (factors := file.top.take_factors("rope_freqs.weight")) is not None:
        if kind != "none" and factor not in (0, 1):
            raise SharkrunError("it has both rope_freqs and rope.scaling.factor: convert it again")
        return {
            "rope_type": "longrope",
            "short_factor": factors,
            "long_factor": factors,
            "attention_factor": 1.0,
            "original_max_position_embeddings": context,
        }
    if kind != "yarn":
        is_scaled = kind == "linear" and factor not in (0, 1)
        return {"rope_type": "linear", "factor": factor} if is_scaled else None
    yarn: Settings = {
        "rope_type": kind,
        "factor": factor or 1.0,
        "original_max_position_embeddings": original,
    }
    for name in ("attn_factor", "beta_fast", "beta_slow"):
        if f"rope.scaling.yarn_{name}" in keys:
            yarn[name] = keys.number(f"rope.scaling.yarn_{name}")
    # The converter writes one key for `attn_factor`, which multiplies YaRN's gain, and for
    # `attention_factor`, which replaces it. A value that equals that gain can only be the second.
    gain = 1 + 0.1 * math.log(max(factor, 1))
    if math.isclose(yarn.get("attn_factor", 0), gain, rel_tol=1e-3):
        yarn["attention_factor"] = yarn.pop("attn_factor")
    if "attn_factor" in yarn:
        file.notes.append(
            "yarn_attn_factor is read as config.json's attn_factor. If the model's config.json "
            "has attention_factor instead, export its folder: the file does not say which"
        )
    if not keys.one_of("rope.scaling.yarn_truncate", truncates, not truncates):
        yarn["truncate"] = False
    return yarn
