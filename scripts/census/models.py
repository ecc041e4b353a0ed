"""A small random model for any of transformers' causal model types.

The sizes are small, and so is anything that starts at some length, such as a window. Each kind of
layer in the type's default config is kept.
"""

import itertools
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

TYPES = sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCAB_SIZE = 512
WINDOW = 11
_NUM_LAYERS = 4
_MAX_PARAMETERS = 40_000_000

# For each value, the settings that get it if the type has them.
_VALUES: list[tuple[Any, str]] = [
    (VOCAB_SIZE, "vocab_size vocab_size_per_layer_input"),
    (128, "max_position_embeddings mamba_d_ssm"),
    (96, "intermediate_size ffn_dim ffn_hidden_size intermediate_size_mlp decoder_ffn_dim dff"),
    (64, "hidden_size n_embd d_model word_embed_proj_dim embedding_size embed_dim"),
    (32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
    (32, "expert_ffn_hidden_size global_head_dim"),
    (16, "head_dim kv_lora_rank q_lora_rank v_head_dim hidden_size_per_layer_input kv_channels"),
    (16, "linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim"),
    (WINDOW, "sliding_window attention_chunk_size index_topk window_size"),
    (8, "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_d_state"),
    (8, "mamba_chunk_size mamba_num_heads"),
    (_NUM_LAYERS, "num_hidden_layers n_layer num_layers decoder_layers"),
    (4, "num_attention_heads n_head num_heads decoder_attention_heads linear_num_value_heads"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_key_value_heads num_experts_per_tok linear_num_key_heads eos_token_id"),
    (2, "max_window_layers moe_topk moe_k"),
    (1, "n_group topk_group first_k_dense_replace bos_token_id n_groups depth"),
    (0, "pad_token_id"),
    (True, "use_sliding_window is_decoder"),
]
_SMALL = {name: value for value, names in _VALUES for name in names.split()}

# What some types need besides, to be valid or to show a mechanism that their default lacks.
_SETTINGS: dict[str, dict[str, Any]] = {
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [2, 3, 3],
            }
        }
    },
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": {"num_kv_shared_layers": 2, "activation_sparsity_pattern": [0.95, 0.0] * 2},
    "gemma4_text": {"num_kv_shared_layers": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "inkling2_loop_text": {"unpadded_vocab_size": VOCAB_SIZE},
    "inkling2_text": {"unpadded_vocab_size": VOCAB_SIZE},
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8, "zero_expert_num": 2},
    "mamba2": {"num_heads": 8},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def small_config(model_type: str, **settings: Any) -> Any:
    default = transformers.AutoConfig.for_model(model_type)
    return type(default)(**_shrunk(default) | settings)


def _shrunk(default: Any) -> dict[str, Any]:
    known = {*default.to_dict(), *default.attribute_map}
    settings = {name: value for name, value in _SMALL.items() if name in known}
    if "kv_lora_rank" in known:  # Latent attention has a key and a value for every head.
        settings["num_key_value_heads"] = 4
        settings.pop("head_dim", None)
    for name in ("layer_types", "mlp_layer_types"):
        kinds = list(dict.fromkeys(vars(default).get(name) or []))
        if len(kinds) > 1:
            settings[name] = list(itertools.islice(itertools.cycle(kinds), _NUM_LAYERS))
    for name in default.sub_configs:
        if (part := getattr(default, name, None)) is not None:
            settings[name] = type(part)(**_shrunk(part))
    return settings | _SETTINGS.get(default.model_type, {})


def small_model(model_type: str, **settings: Any) -> Any:
    config = small_config(model_type, **settings)
    auto_class: Any = transformers.AutoModelForCausalLM
    if (
        model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        and config.sub_configs
    ):
        # As it is published: with its vision model.
        auto_class = transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        if auto_class.from_config(config).num_parameters() > _MAX_PARAMETERS:
            raise ValueError("these settings do not make it small")
    torch.manual_seed(0)
    model = auto_class.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    # Norms and biases start as ones and zeros, which would hide their misuse.
    for tensor in dict.fromkeys(model.state_dict(keep_vars=True).values()):
        if tensor.is_floating_point():
            tensor.data += 0.08 * torch.randn_like(tensor)
    return model
