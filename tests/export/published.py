"""Published models' configs, in their own spelling, with a few layers and a small vocabulary.

Heads, states, windows and the numbers of experts are as published. A comment marks any other cut.
"""

VOCAB_SIZE = 1024
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"

_QWEN_HYBRID = {
    "hidden_act": "silu",
    "head_dim": 256,
    "num_key_value_heads": 2,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-6,
    "num_hidden_layers": 2,
    "layer_types": [LINEAR, FULL],
    "mlp_only_layers": [],
}
_QWEN3_5 = _QWEN_HYBRID | {
    "attn_output_gate": True,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10_000_000,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}
_GEMMA4 = {
    "model_type": "gemma4_text",
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_activation": "gelu_pytorch_tanh",
    "final_logit_softcapping": 30.0,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "tie_word_embeddings": True,
    "max_position_embeddings": 131072,
    "rope_parameters": {
        FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
        SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    },
}
_LATENT = {
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "first_k_dense_replace": 1,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "topk_method": "noaux_tc",
    "num_nextn_predict_layers": 1,
    "num_hidden_layers": 2,
}

# The text model's settings, and the type of any multimodal wrapper around it.
CONFIGS = {
    "Qwen3.5-0.8B": (
        _QWEN3_5
        | {"model_type": "qwen3_5_text", "hidden_size": 1024, "intermediate_size": 3584}
        | {"num_attention_heads": 8, "linear_num_value_heads": 16, "tie_word_embeddings": True},
        "qwen3_5",
    ),
    "Qwen3.5-35B-A3B": (
        _QWEN3_5
        | {"model_type": "qwen3_5_moe_text", "hidden_size": 2048, "num_attention_heads": 16}
        | {"linear_num_value_heads": 32, "num_experts": 256, "num_experts_per_tok": 8}
        | {"shared_expert_intermediate_size": 512, "moe_intermediate_size": 32},  # Cut from 512.
        "qwen3_5_moe",
    ),
    "Qwen3-Next-80B-A3B": (
        _QWEN_HYBRID
        | {"model_type": "qwen3_next", "hidden_size": 2048, "intermediate_size": 5120}
        | {"num_attention_heads": 16, "linear_num_value_heads": 32, "rope_theta": 10_000_000}
        | {"partial_rotary_factor": 0.25, "num_experts": 512, "num_experts_per_tok": 10}
        | {"shared_expert_intermediate_size": 512, "moe_intermediate_size": 16},  # Cut from 512.
        None,
    ),
    "gemma-2-2b": (
        {"model_type": "gemma2", "hidden_size": 2304, "intermediate_size": 9216, "head_dim": 256}
        | {"num_attention_heads": 8, "num_key_value_heads": 4, "num_hidden_layers": 2}
        | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0, "rope_theta": 1e4}
        | {"query_pre_attn_scalar": 256, "sliding_window": 4096, "max_position_embeddings": 8192},
        None,
    ),
    "gemma-4-E2B": (
        _GEMMA4
        | {"hidden_size": 1536, "intermediate_size": 6144, "use_double_wide_mlp": True}
        | {"num_attention_heads": 8, "num_key_value_heads": 1, "sliding_window": 512}
        | {"hidden_size_per_layer_input": 256, "num_hidden_layers": 4, "num_kv_shared_layers": 2}
        | {"layer_types": [SLIDING, FULL] * 2, "num_global_key_value_heads": None},
        "gemma4",
    ),
    "gemma-4-26B-A4B": (
        _GEMMA4
        | {"hidden_size": 2816, "intermediate_size": 2112, "hidden_size_per_layer_input": 0}
        | {"num_attention_heads": 16, "num_key_value_heads": 8, "sliding_window": 1024}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "num_hidden_layers": 2}
        | {"layer_types": [SLIDING, FULL], "use_bidirectional_attention": "vision"}
        | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8}
        | {"moe_intermediate_size": 32},  # Cut from 704.
        "gemma4",
    ),
    "gpt-oss-20b": (
        {"model_type": "gpt_oss", "hidden_size": 2880, "head_dim": 64, "num_hidden_layers": 2}
        | {"num_attention_heads": 64, "num_key_value_heads": 8, "sliding_window": 128}
        | {"num_local_experts": 32, "num_experts_per_tok": 4, "experts_per_token": 4}
        | {"swiglu_limit": 7.0, "attention_bias": True, "rms_norm_eps": 1e-5}
        | {"max_position_embeddings": 131072, "rope_theta": 150000}
        | {
            "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "truncate": False}
            | {"beta_fast": 32.0, "beta_slow": 1.0, "original_max_position_embeddings": 4096}
        }
        | {"intermediate_size": 96},  # Cut from 2880.
        None,
    ),
    "GLM-4.7-Flash": (
        _LATENT
        | {"model_type": "glm4_moe_lite", "hidden_size": 2048, "intermediate_size": 10240}
        | {"num_attention_heads": 20, "num_key_value_heads": 20, "q_lora_rank": 768}
        | {"qk_nope_head_dim": 192, "v_head_dim": 256, "partial_rotary_factor": 1.0}
        | {"n_routed_experts": 64, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1}
        | {"routed_scaling_factor": 1.8, "rope_theta": 1_000_000, "rms_norm_eps": 1e-5}
        | {"max_position_embeddings": 202752, "moe_intermediate_size": 64},  # Cut from 1536.
        None,
    ),
    "DeepSeek-V3": (
        _LATENT
        | {"model_type": "deepseek_v3", "scoring_func": "sigmoid", "moe_layer_freq": 1}
        | {"num_attention_heads": 128, "num_key_value_heads": 128, "q_lora_rank": 1536}
        | {"qk_nope_head_dim": 128, "v_head_dim": 128, "routed_scaling_factor": 2.5}
        | {"n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4}
        | {"max_position_embeddings": 163840, "rope_theta": 10000}
        | {
            "rope_scaling": {"type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0}
            | {"beta_fast": 32, "beta_slow": 1, "original_max_position_embeddings": 4096}
        }
        # Cut from 7168, 18432 and 2048.
        | {"hidden_size": 512, "intermediate_size": 1024, "moe_intermediate_size": 64},
        None,
    ),
    "LFM2-350M": (
        {"model_type": "lfm2", "hidden_size": 1024, "block_ff_dim": 6656, "conv_L_cache": 3}
        | {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0, "conv_bias": False}
        | {"block_multiple_of": 256, "num_attention_heads": 16, "num_key_value_heads": 8}
        | {"num_hidden_layers": 3, "full_attn_idxs": [2], "norm_eps": 1e-5, "rope_theta": 1e6}
        | {"max_position_embeddings": 128000},
        None,
    ),
    "granite-4.0-h-tiny": (
        {"model_type": "granitemoehybrid", "hidden_size": 1536, "shared_intermediate_size": 1024}
        | {"num_attention_heads": 12, "num_key_value_heads": 4, "num_hidden_layers": 2}
        | {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope"}
        | {"mamba_n_heads": 48, "mamba_d_head": 64, "mamba_d_state": 128, "mamba_n_groups": 1}
        | {"mamba_expand": 2, "mamba_d_conv": 4, "mamba_conv_bias": True, "rope_theta": 10000}
        | {"embedding_multiplier": 12, "attention_multiplier": 0.0078125, "logits_scaling": 6}
        | {"residual_multiplier": 0.22, "tie_word_embeddings": True, "rms_norm_eps": 1e-5}
        | {"max_position_embeddings": 131072, "num_local_experts": 64, "num_experts_per_tok": 6}
        | {"intermediate_size": 64},  # Cut from 512.
        None,
    ),
    "Ministral-3-3B": (
        {"model_type": "ministral3", "hidden_size": 3072, "intermediate_size": 9216}
        | {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
        | {"num_hidden_layers": 1, "max_position_embeddings": 262144, "sliding_window": None}
        | {"tie_word_embeddings": True, "rms_norm_eps": 1e-5}
        | {
            "rope_parameters": {"rope_type": "yarn", "type": "yarn", "rope_theta": 1e6}
            | {"factor": 16.0, "beta_fast": 32.0, "beta_slow": 1.0, "llama_4_scaling_beta": 0.1}
            | {"mscale": 1.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": 16384}
        },
        "mistral3",
    ),
}
