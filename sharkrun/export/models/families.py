"""The registry of model families. docs/adding-a-model.md shows how to add one."""

from collections.abc import Callable

from sharkrun.export.config import Config
from sharkrun.export.models import (
    deepseek,
    gemma2,
    gemma3,
    gemma4,
    gpt2,
    gpt_oss,
    granite,
    lfm2,
    llama,
    ministral3,
    mistral,
    phi3,
    qwen,
    qwen3_next,
)
from sharkrun.export.models.towers import PROCESSOR_KEY
from sharkrun.export.nn.decoder import CausalLM

# By the `model_type` in config.json.
FAMILIES: dict[str, Callable[[Config], CausalLM]] = {
    "llama": llama.llama,
    "mistral": mistral.mistral,
    "ministral": mistral.mistral,
    "ministral3": ministral3.ministral3,
    "mixtral": mistral.mixtral,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_next": qwen3_next.qwen3_next,
    "qwen3_5_text": qwen3_next.qwen3_5_text,
    "qwen3_5_moe_text": qwen3_next.qwen3_5_moe_text,
    "phi3": phi3.phi3,
    "gemma2": gemma2.gemma2,
    "gemma3_text": gemma3.gemma3_text,
    "gemma4_text": gemma4.Gemma4,
    "gemma4_unified_text": gemma4.gemma4_unified_text,
    "gpt2": gpt2.GPT2,
    "gpt_oss": gpt_oss.gpt_oss,
    "deepseek_v3": deepseek.deepseek_v3,
    "glm4_moe_lite": deepseek.glm4_moe_lite,
    "lfm2": lfm2.lfm2,
    "granitemoehybrid": granite.granitemoehybrid,
}
# Multimodal types, each with the text type that its config may leave out, and whether it ties the
# head to the embedding if the config does not say.
_WRAPPERS = {
    "gemma3": ("gemma3_text", True),
    "gemma4": ("gemma4_text", True),
    "gemma4_unified": ("gemma4_unified_text", True),
    "qwen3_5": ("qwen3_5_text", False),
    "qwen3_5_moe": ("qwen3_5_moe_text", False),
    "idefics3": ("llama", False),
    "smolvlm": ("llama", False),
    "lfm2_vl": ("lfm2", True),
    "mistral3": ("mistral", True),
}


def native_model(model_type: str, config: Config) -> CausalLM:
    config.one_of("is_causal", True)
    if not model_type.startswith("gemma4"):
        config.refuse("per_layer_config")
    return FAMILIES[model_type](config)


def _text_part(config: Config) -> CausalLM:
    """The text model of a checkpoint that also sees or hears."""
    usual_type, is_tied = _WRAPPERS[config.get("model_type")]
    text = config.section("text_config")
    text_type = text.one_of("model_type", usual_type, *sorted(FAMILIES.keys() - _WRAPPERS.keys()))
    is_tied = config.flag("tie_word_embeddings", is_tied or text.flag("tie_word_embeddings"))
    is_tied = config.flag("tie_embedding", is_tied)  # LFM2's name for it.
    if usual_type == "llama":  # SmolVLM's configs leave out what equals transformers' defaults.
        text = text.defaults(num_attention_heads=32, max_position_embeddings=2048)
    if PROCESSOR_KEY not in config.settings:
        config.notes.append("Only the text model is exported")
    return native_model(text_type, text.changed(tie_word_embeddings=is_tied, tie_embedding=None))


FAMILIES |= dict.fromkeys(_WRAPPERS, _text_part)
CAUSAL_CLASSES = ("ForCausalLM", "GPT2LMHeadModel", "ForConditionalGeneration")
