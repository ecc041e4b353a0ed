"""The metadata of published GGUF files gives the settings of the models that they came from."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from scripts.benchmarks.random_gguf import GPT_OSS_20B_4_LAYERS, QWEN35_0_8B
from sharkrun.export.config import Config
from sharkrun.export.models import describe
from tests.export.checkpoint.gguf_files import write_raw
from tests.export.checkpoint.test_gguf import opened

YARN = {"rope.scaling.type": "yarn", "rope.scaling.original_context_length": 4096}
DEEPSEEK_V3 = YARN | {
    "block_count": 61,
    "context_length": 163_840,
    "embedding_length": 7168,
    "feed_forward_length": 18_432,
    "attention.head_count": 128,
    "attention.head_count_kv": 1,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "attention.q_lora_rank": 1536,
    "attention.kv_lora_rank": 512,
    "attention.key_length": 576,
    "attention.value_length": 512,
    "attention.key_length_mla": 192,
    "attention.value_length_mla": 128,
    "leading_dense_block_count": 3,
    "expert_feed_forward_length": 2048,
    "expert_count": 256,
    "expert_used_count": 8,
    "expert_shared_count": 1,
    "expert_weights_scale": 2.5,
    "expert_weights_norm": True,
    "expert_gating_func": 2,
    "rope.dimension_count": 64,
    "rope.freq_base": 1e4,
    "rope.scaling.factor": 40.0,
    "rope.scaling.yarn_log_multiplier": 0.1,
}
GEMMA_4_26B = {
    "block_count": 30,
    "context_length": 262_144,
    "embedding_length": 2816,
    "feed_forward_length": 2112,
    "attention.head_count": 16,
    "attention.head_count_kv": [8, 8, 8, 8, 8, 2] * 5,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "attention.key_length": 512,
    "attention.value_length": 512,
    "attention.key_length_swa": 256,
    "attention.value_length_swa": 256,
    "attention.sliding_window": 1024,
    "attention.sliding_window_pattern": [True, True, True, True, True, False] * 5,
    "attention.shared_kv_layers": 0,
    "embedding_length_per_layer_input": 0,
    "expert_count": 128,
    "expert_used_count": 8,
    "expert_feed_forward_length": 704,
    "final_logit_softcapping": 30.0,
    "rope.dimension_count": 512,
    "rope.dimension_count_swa": 256,
    "rope.freq_base": 1e6,
    "rope.freq_base_swa": 1e4,
}
MINISTRAL_3 = YARN | {
    "block_count": 34,
    "context_length": 262_144,
    "embedding_length": 4096,
    "feed_forward_length": 14_336,
    "attention.head_count": 32,
    "attention.head_count_kv": 8,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "attention.key_length": 128,
    "attention.value_length": 128,
    "attention.temperature_scale": 0.1,
    "rope.dimension_count": 128,
    "rope.freq_base": 1e6,
    "rope.scaling.factor": 16.0,
    "rope.scaling.original_context_length": 16_384,
    "rope.scaling.yarn_beta_fast": 32.0,
    "rope.scaling.yarn_beta_slow": 1.0,
    "rope.scaling.yarn_log_multiplier": 1.0,
}
PHI_3_MINI = {
    "block_count": 32,
    "context_length": 4096,
    "embedding_length": 3072,
    "feed_forward_length": 8192,
    "attention.head_count": 32,
    "attention.head_count_kv": 32,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "rope.dimension_count": 96,
    "rope.freq_base": 1e4,
    "rope.scaling.original_context_length": 4096,
}
GEMMA_4_ROPES = {
    "full_attention": {
        "rope_type": "proportional",
        "rope_theta": 1e6,
        "partial_rotary_factor": 0.25,
    },
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
DEEPSEEK_YARN = {"rope_type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
PUBLISHED = {
    "qwen35": (
        QWEN35_0_8B.keys,
        {"partial_rotary_factor": 0.25, "linear_value_head_dim": 128, "linear_num_value_heads": 16}
        | {"layer_types": [*["linear_attention"] * 3, "full_attention"] * 6},
    ),
    "gpt-oss": (
        GPT_OSS_20B_4_LAYERS.keys,
        {"rope_scaling": DEEPSEEK_YARN | {"factor": 32, "truncate": False}}
        | {"layer_types": ["sliding_attention", "full_attention"] * 2},
    ),
    "deepseek2": (
        DEEPSEEK_V3,
        {"qk_nope_head_dim": 128, "v_head_dim": 128, "num_key_value_heads": 128}
        | {"rope_scaling": DEEPSEEK_YARN | {"mscale": 1, "mscale_all_dim": 1}},
    ),
    "gemma4": (
        GEMMA_4_26B,
        {"head_dim": 256, "global_head_dim": 512, "rope_parameters": GEMMA_4_ROPES}
        | {"num_key_value_heads": 8, "num_global_key_value_heads": 2, "attention_k_eq_v": True},
    ),
    "mistral3": (MINISTRAL_3, {"model_type": "ministral3", "head_dim": 128}),
    "phi3": (PHI_3_MINI, {"head_dim": 96, "partial_rotary_factor": 1, "sliding_window": None}),
}


@pytest.mark.parametrize("architecture", PUBLISHED)
def test_published_metadata_describes_a_model(tmp_path, architecture):
    keys, settings = PUBLISHED[architecture]
    tensors = {"token_embd.weight": np.zeros((32, 32))}
    if architecture == "gemma4":
        tensors["rope_freqs.weight"] = [1] * 64 + [1e30] * 192
    path = write_raw(
        tmp_path / "model.gguf",
        architecture,
        {f"{architecture}.{key}": value for key, value in keys.items()},
        {name: (np.float32(values), Type.F32) for name, values in tensors.items()},
    )
    config = opened(path).config
    assert {name: config[name] for name in settings} == settings
    assert len(describe(Config(config)).layers) == keys["block_count"]
