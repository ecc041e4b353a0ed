"""The models that the check runs, with seeded random weights."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sharkrun.export.compiler.targets import Target
from sharkrun.export.config import Config
from sharkrun.export.models import build_model
from sharkrun.export.nn.exported import ExportedModel
from sharkrun.export.nn.settings import ExportSettings
from sharkrun.export.nn.weighted import WeightSource

PAGE_SIZE = 16


@dataclass(frozen=True)
class Shape:
    name: str
    weights: str
    layers: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    vocab: int
    prompt: int = 2048  # Tokens in the timed prefill.
    depth: int = 512  # Tokens before each timed decode.
    batches: tuple[int, ...] = (1, 16, 64, 128)

    @property
    def head_dim(self) -> int:
        return self.hidden // self.heads

    @property
    def config(self) -> dict[str, Any]:
        return {
            "model_type": "llama",
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.inner,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "vocab_size": self.vocab,
            "max_position_embeddings": self.prompt,
            "rope_theta": 5e5,
        }

    def model(self, target: Target) -> ExportedModel:
        settings = ExportSettings(target, self.weights, "f16", PAGE_SIZE, self.prompt)
        return build_model(Config(self.config), settings)


# With these sizes several projections are alike, and are compiled once.
TINY = Shape("tiny", "bf16", 2, 64, 64, 4, 2, 128, prompt=160, depth=20, batches=(1,))
_LLAMA_3 = partial(Shape, heads=32, kv_heads=8, vocab=128_256)
REAL = [
    _LLAMA_3("llama-3.2-1b-bf16", "bf16", layers=16, hidden=2048, inner=8192),
    _LLAMA_3("llama-3.1-8b-bf16", "bf16", layers=32, hidden=4096, inner=14336),
    _LLAMA_3("llama-3.1-8b-q8", "q8", layers=32, hidden=4096, inner=14336),
    _LLAMA_3("llama-3.1-8b-q4", "iq4_nl", layers=32, hidden=4096, inner=14336),
]
# Between them, these have each kind of mixer and of feed-forward.
FAMILIES = ("gemma4_text", "gpt_oss", "qwen3_5_moe_text", "deepseek_v3", "lfm2", "granitemoehybrid")


def random_tensor(source: WeightSource, device: str) -> Tensor:
    """Makes a weight from random tensors, scaled so that activations stay near 1."""
    if not source.tensors:
        return source.convert().to(device)
    parts = [torch.randn(shape, device=device) for shape in source.tensors.values()]
    scaled = [part / part.shape[1] ** 0.5 if part.ndim == 2 else part / 8 + 1 for part in parts]
    return source.convert(torch.cat(scaled))
