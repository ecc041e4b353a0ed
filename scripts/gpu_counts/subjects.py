"""The models that are counted, and how each is compiled."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from scripts.gpu_check import pieces
from scripts.gpu_check.shapes import PAGE_SIZE, REAL, Shape
from sharkrun.bundle.signature import ENTRY_POINTS
from sharkrun.export.compiler.compile import compile_module
from sharkrun.export.compiler.program import EntryPoint
from sharkrun.export.compiler.target_names import parse_target
from sharkrun.export.compiler.trace import trace
from sharkrun.export.config import Config
from sharkrun.export.kernels.dsl.dispatch import TensorType
from sharkrun.export.models import build_model
from sharkrun.export.nn.experts import MixtureOfExperts
from sharkrun.export.nn.exported import ExportedModel
from sharkrun.export.nn.settings import ExportSettings

# Each has the card that it is loaded on. Of those that run sm_80, 8.6 has the least shared memory.
TARGETS = {"cuda:sm_80": "8.6", "cuda:sm_90a": "9.0"}
WEIGHTS = {"bf16": "bf16", "q8": "q8", "q4": "iq4_nl"}  # The format that `--weights` gives.
MAX_CONTEXT = 4096
# A second layer shows where the first one ends.
DENSE = {
    name: replace(next(each for each in REAL if each.name.startswith(name)), layers=2)
    for name in ("llama-3.2-1b", "llama-3.1-8b")
}
EXPERTS = "qwen3-30b-a3b"  # Only its experts' two projections are run.
NUM_EXPERTS = 128
EXPERTS_A_TOKEN = 8
_EXPERTS_SHAPE = Shape(
    EXPERTS, "", layers=1, hidden=2048, inner=768, heads=32, kv_heads=4, vocab=64
)
_EXPERTS_CONFIG = {
    "model_type": "qwen3_moe",
    "moe_intermediate_size": _EXPERTS_SHAPE.inner,
    "num_experts": NUM_EXPERTS,
    "num_experts_per_tok": EXPERTS_A_TOKEN,
}


@dataclass(frozen=True)
class Subject:
    name: str  # One of DENSE, or EXPERTS.
    weights: str
    target: str

    def __str__(self) -> str:
        return f"{self.name}-{self.weights}-{self.target.removeprefix('cuda:')}"

    @property
    def has_experts(self) -> bool:
        return self.name == EXPERTS

    @property
    def shape(self) -> Shape:
        return _EXPERTS_SHAPE if self.has_experts else DENSE[self.name]

    def model(self) -> ExportedModel:
        config = self.shape.config | {"max_position_embeddings": MAX_CONTEXT}
        config |= _EXPERTS_CONFIG if self.has_experts else {}
        target = parse_target(self.target)
        settings = ExportSettings(target, WEIGHTS[self.weights], "f16", PAGE_SIZE, MAX_CONTEXT)
        return build_model(Config(config), settings)

    def compile(self, vmfb: Path) -> None:
        """Writes the VMFB, and beside it the sizes that `worker` needs."""
        model = self.model()
        if self.has_experts:
            inputs = [
                TensorType((None, self.shape.hidden), "f32"),
                TensorType((NUM_EXPERTS, 2), "i32"),
            ]
            entries = {name: EntryPoint(_run_experts, inputs, name) for name in ENTRY_POINTS}
        else:
            every = pieces.all_entry_points(self.shape, model)
            entries = {name: every[name] for name in (*ENTRY_POINTS, "select")}
        target = model.settings.target
        sizes = {
            "weights": {
                name: buffer.nbytes
                for buffers, _ in model.stored_weights()
                for name, buffer in buffers.items()
            },
            "pages": [each.layout.page_elements for each in model.devices[0].cache_buffers],
            "page_size": PAGE_SIZE,
            "hidden": self.shape.hidden,
            "vocab": self.shape.vocab,
        }
        vmfb.with_suffix(".json").write_text(json.dumps(sizes))
        vmfb.write_bytes(compile_module(trace(model, entries, target, "sharkrun"), target))


def _run_experts(model: ExportedModel, tensors: list[Tensor]) -> Tensor:
    by_expert, groups = tensors
    (layer,) = (each for each in model.modules() if isinstance(each, MixtureOfExperts))
    return layer.down(layer.gate_up(by_expert, groups), groups)


def all_subjects() -> list[Subject]:
    return [
        Subject(name, weights, target)
        for target in TARGETS
        for name in (*DENSE, EXPERTS)
        for weights in WEIGHTS
    ]
