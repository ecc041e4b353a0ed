"""The registry of model families. docs/adding-a-model.md shows how to add one."""

from collections.abc import Callable

from sharkrun.export.config import Config
from sharkrun.export.models import gemma3, gpt2, llama, mistral, phi3, qwen
from sharkrun.export.nn.decoder import CausalLM

# By the `model_type` in config.json.
FAMILIES: dict[str, Callable[[Config], CausalLM]] = {
    "llama": llama.llama,
    "mistral": mistral.mistral,
    "ministral": mistral.mistral,
    "mixtral": mistral.mixtral,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_moe": qwen.qwen3_moe,
    "phi3": phi3.phi3,
    "gemma3_text": gemma3.gemma3_text,
    "gemma3": gemma3.gemma3,
    "gpt2": gpt2.GPT2,
}
CAUSAL_CLASSES = ("ForCausalLM", "GPT2LMHeadModel", "ForConditionalGeneration")
