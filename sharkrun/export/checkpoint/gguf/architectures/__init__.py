"""llama.cpp's architectures.

Each is a function that gives a file's config.json and renames its tensors, undoing what
convert_hf_to_gguf.py did to them. A setting that a file leaves out gets llama.cpp's default.
"""

from collections.abc import Callable

from sharkrun.export.checkpoint.gguf.architectures import (
    deepseek,
    gemma,
    gpt,
    granite,
    lfm2,
    llama,
    phi3,
    qwen,
)
from sharkrun.export.checkpoint.gguf.settings import Settings
from sharkrun.export.checkpoint.gguf.translation import Translation

# By the file's `general.architecture`.
ARCHITECTURES: dict[str, Callable[[Translation], Settings]] = {
    "llama": llama.llama,
    "mistral3": llama.mistral3,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3moe": qwen.qwen3moe,
    "qwen3next": qwen.qwen3next,
    "qwen35": qwen.qwen35,
    "qwen35moe": qwen.qwen35,
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3,
    "gemma4": gemma.gemma4,
    "phi3": phi3.phi3,
    "gpt2": gpt.gpt2,
    "gpt-oss": gpt.gpt_oss,
    "deepseek2": deepseek.deepseek2,
    "lfm2": lfm2.lfm2,
    "granite": granite.granite,
    "granitemoe": granite.granite,
    "granitehybrid": granite.granite,
}
