"""Qwen2 and Qwen3, and the hybrids of attention and Gated DeltaNet: Qwen3-Next and Qwen3.5."""

from functools import partial

from sharkrun.export.checkpoint.gguf import names, settings, views
from sharkrun.export.checkpoint.gguf.metadata import Metadata
from sharkrun.export.checkpoint.gguf.names import Scope
from sharkrun.export.checkpoint.gguf.settings import Settings
from sharkrun.export.checkpoint.gguf.translation import Translation

_HYBRID_NORMS = names.HEAD_NORMS | {
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
}


def qwen2(file: Translation) -> Settings:
    config = _transformer(file, names.mlp())
    config.pop("attention_bias", None)  # Qwen2 always has biases, and no such setting.
    return config | {"model_type": "qwen2"}


def qwen3(file: Translation) -> Settings:
    return _transformer(file, names.mlp() | names.HEAD_NORMS) | {"model_type": "qwen3"}


def qwen3moe(file: Translation) -> Settings:
    keys = file.keys
    config = _transformer(file, names.HEAD_NORMS | {"ffn_gate_inp": "mlp.gate"})
    num_experts, top_k = settings.required_experts(keys)
    for layer in file.layers():
        layer.experts("mlp.experts", num_experts)
    default_size = config["intermediate_size"] // top_k
    return config | {
        "model_type": "qwen3_moe",
        "num_experts": num_experts,
        "num_experts_per_tok": top_k,
        "moe_intermediate_size": keys.integer("expert_feed_forward_length", default_size),
        "norm_topk_prob": keys.one_of("expert_weights_norm", True, False),
    }


def qwen3next(file: Translation) -> Settings:
    """Qwen3-Next, as the Qwen3.5 that computes the same.

    The two differ only in how they store DeltaNet's inputs. The file has Qwen3.5's separate
    matrices, often in different types, which joining would round again.
    """
    config = _hybrid(file)
    num_groups = config["linear_num_key_heads"]
    per_group = config["linear_num_value_heads"] // num_groups
    for layer in file.layers():
        if "ssm_in.weight" in layer:  # Early files keep in_proj_qkvz as it was.
            key_size = config["linear_key_head_dim"]
            value_size = config["linear_value_head_dim"] * per_group
            sizes = (key_size, key_size, value_size, value_size)
            _ungroup(layer, "ssm_in", num_groups, sizes, "in_proj_qkv", "in_proj_z")
        if "ssm_ba.weight" in layer:
            _ungroup(layer, "ssm_ba", num_groups, (per_group, per_group), "in_proj_b", "in_proj_a")
        _delta_net(layer, config, is_tiled=False)
    return config


def qwen35(file: Translation) -> Settings:
    """Qwen3.5, dense or with experts."""
    config = _hybrid(file)
    # Images have several positions. For text they are all equal, so the sections have no effect.
    file.keys.get("rope.dimension_sections", [])
    is_tiled = config["linear_num_value_heads"] != config["linear_num_key_heads"]
    for layer in file.layers():
        _delta_net(layer, config, is_tiled)
    return config


def _transformer(file: Translation, modules: dict[str, str]) -> Settings:
    config = settings.transformer(file)
    file.top.rename(names.EMBEDDING | names.FINAL_NORM | names.HEAD)
    for layer in file.layers():
        settings.split_qkv(layer, config)
        layer.rename(names.ATTENTION | names.NORMS | modules)
    return config


def _hybrid(file: Translation) -> Settings:
    """Reads a hybrid's settings, and renames all its tensors but DeltaNet's."""
    keys = file.keys
    config = settings.sizes(file) | settings.heads(file) | settings.rope(file)
    rotated = keys.integer("rope.dimension_count", config["head_dim"])
    config["partial_rotary_factor"] = settings.rotary_fraction(rotated, config["head_dim"])
    config |= _delta_net_sizes(keys)
    period = keys.integer("full_attention_interval", 4)
    is_recurrent = [(index + 1) % period for index in range(file.num_layers)]
    if "attention.recurrent_layers" in keys:
        is_recurrent = file.per_layer("attention.recurrent_layers")
    config["layer_types"] = ["linear_attention" if each else settings.FULL for each in is_recurrent]
    config |= _feed_forward_sizes(keys)

    file.top.rename(names.EMBEDDING | names.HEAD)
    file.top.rename(names.FINAL_NORM, views.less_one)
    for layer, layer_type in zip(file.layers(), config["layer_types"], strict=True):
        layer.rename(_HYBRID_NORMS, views.less_one)
        if layer_type == settings.FULL:
            settings.split_qkv(layer, config, queries_per_head=2)  # Each has a gate beside it.
            layer.rename(names.ATTENTION)
        if "num_experts" in config:
            layer.rename({"ffn_gate_inp": "mlp.gate"} | names.mlp("mlp.shared_expert", "_shexp"))
            layer.rename({"ffn_gate_inp_shexp": "mlp.shared_expert_gate"}, views.as_row)
            layer.experts("mlp.experts", config["num_experts"])
        else:
            layer.rename(names.mlp())
    return config


def _delta_net_sizes(keys: Metadata) -> Settings:
    num_value_heads = keys.integer("ssm.time_step_rank")
    return {
        "linear_conv_kernel_dim": keys.integer("ssm.conv_kernel"),
        "linear_num_key_heads": keys.integer("ssm.group_count", high=num_value_heads),
        "linear_key_head_dim": keys.integer("ssm.state_size"),
        "linear_num_value_heads": num_value_heads,
        "linear_value_head_dim": keys.integer("ssm.inner_size", low=num_value_heads)
        // num_value_heads,
    }


def _feed_forward_sizes(keys: Metadata) -> Settings:
    num_experts, top_k = settings.experts(keys)
    if not num_experts:
        size = keys.integer("feed_forward_length")
        return {"model_type": "qwen3_5_text", "intermediate_size": size}
    shared_size = keys.integer("feed_forward_length", 0, low=0)
    return {
        "model_type": "qwen3_5_moe_text",
        "num_experts": num_experts,
        "num_experts_per_tok": top_k,
        "moe_intermediate_size": keys.integer("expert_feed_forward_length"),
        "shared_expert_intermediate_size": keys.integer(
            "expert_shared_feed_forward_length", shared_size
        ),
    }


def _ungroup(
    layer: Scope, fused: str, num_groups: int, sizes: tuple[int, ...], first: str, last: str
) -> None:
    """Cuts a matrix whose rows are grouped by key head in two, before each group's last part."""
    view = layer.take(f"{fused}.weight")
    for name, parts in ((first, slice(-1)), (last, slice(-1, None))):
        layer.add(f"linear_attn.{name}.weight", views.gather_parts(view, num_groups, sizes, parts))


def _delta_net(layer: Scope, config: Settings, is_tiled: bool) -> None:
    """Renames a DeltaNet layer.

    Hugging Face orders value heads as [key head, copy]. If `is_tiled`, the file has them as
    [copy, key head].
    """
    num_key_heads = config["linear_num_key_heads"]
    num_heads = config["linear_num_value_heads"]
    head_dim = config["linear_value_head_dim"]
    before_values = 2 * num_key_heads * config["linear_key_head_dim"]
    tiling = (num_heads // num_key_heads, num_key_heads)

    def by_head(size: int, start: int = 0) -> list[views.Undo]:
        return [partial(views.swap_rows, sizes=(*tiling, size), start=start)] if is_tiled else []

    values = num_heads * head_dim
    layer.split("attn_qkv_gate", {"attn_qkv": before_values + values, "attn_gate": values})
    layer.split("ssm_beta_alpha", {"ssm_beta": num_heads, "ssm_alpha": num_heads})
    columns = [partial(views.swap_columns, sizes=(*tiling, head_dim))] if is_tiled else []
    for old, new, undo in (
        ("attn_qkv", "in_proj_qkv", by_head(head_dim, before_values)),
        ("attn_gate", "in_proj_z", by_head(head_dim)),
        ("ssm_beta", "in_proj_b", by_head(1)),
        ("ssm_alpha", "in_proj_a", by_head(1)),
        ("ssm_conv1d", "conv1d", [*by_head(head_dim, before_values), views.as_convolution]),
        ("ssm_dt.bias", "dt_bias", by_head(1)),
        ("ssm_a", "A_log", [*by_head(1), views.log_of_negated]),
        ("ssm_norm", "norm", []),
        ("ssm_out", "out_proj", columns),
    ):
        layer.rename({old: f"linear_attn.{new}"}, *undo)
