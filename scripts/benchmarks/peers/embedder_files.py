"""Converts an embedder for ONNX Runtime and for OpenVINO, once, in the cache folder."""

import json
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from scripts.benchmarks.models import CACHE, checkpoint

_INPUTS = ["input_ids", "attention_mask"]


def onnx_files(model: str, weights: str) -> list[Path]:
    """Returns the model as exported, and as ONNX Runtime's optimiser for transformers fuses it."""
    plain = _once(model, "plain.onnx", lambda path: _export_onnx(model, path))
    files = [plain, _once(model, "fused.onnx", lambda path: _fuse(model, plain, path))]
    if weights != "q8":
        return files
    return [_once(model, f"q8-{each.name}", _dynamic_quantiser(each)) for each in files]


def openvino_file(model: str, weights: str, samples: Sequence[str]) -> Path:
    """At q8, weights and activations are quantised by NNCF, which is calibrated on `samples`."""
    import openvino as ov

    def convert(path: Path) -> None:
        module, example = _torch_module(model)
        converted = ov.convert_model(module, example_input=example, input=[[-1, -1]] * 2)
        for port, name in zip(converted.inputs, _INPUTS, strict=True):
            port.get_tensor().set_names({name})
        ov.save_model(converted, path, compress_to_fp16=False)

    def quantise(path: Path) -> None:
        import nncf
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(path.with_name("tokenizer.json")))
        tokenizer.no_padding()
        rows = [np.array([each.ids]) for each in tokenizer.encode_batch(samples)]
        data = [dict(zip(_INPUTS, (ids, np.ones_like(ids)), strict=True)) for ids in rows]
        quantised = nncf.quantize(
            ov.Core().read_model(plain),
            nncf.Dataset(data),
            model_type=nncf.ModelType.TRANSFORMER,
            subset_size=len(data),
        )
        ov.save_model(quantised, path, compress_to_fp16=False)

    plain = _once(model, "plain.xml", convert)
    return _once(model, "q8.xml", quantise) if weights == "q8" else plain


def _once(model: str, name: str, write: Callable[[Path], object]) -> Path:
    path = CACHE / Path(model).name / name
    done = path.with_name(f"{name}.done")
    if not done.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(checkpoint(model) / "tokenizer.json", path.with_name("tokenizer.json"))
        write(path)
        done.touch()
    return path


def _torch_module(model: str, attention: str = "") -> tuple[Any, tuple[Any, Any]]:
    """Returns a module from ids and a mask to hidden states, and padded inputs to trace it with."""
    import torch
    from transformers import AutoModel

    class Encoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            folder = checkpoint(model)
            self.model = AutoModel.from_pretrained(folder, attn_implementation=attention or None)

        def forward(self, input_ids: Any, attention_mask: Any) -> Any:
            return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]

    mask = (torch.arange(7) < torch.tensor([[7], [4]])).long()
    return Encoder().eval(), (mask + 100, mask)


def _export_onnx(model: str, path: Path) -> None:
    import torch

    module, example = _torch_module(model, "eager")
    axes = {name: {0: "batch", 1: "position"} for name in _INPUTS}
    torch.onnx.export(module, example, path, input_names=_INPUTS, dynamic_axes=axes, dynamo=False)


def _fuse(model: str, plain: Path, path: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    config = json.loads((checkpoint(model) / "config.json").read_text())
    sizes = config["num_attention_heads"], config["hidden_size"]
    optimize_model(str(plain), "bert", *sizes).save_model_to_file(str(path))


def _dynamic_quantiser(source: Path) -> Callable[[Path], None]:
    def quantise(path: Path) -> None:
        import onnx
        from onnxruntime.quantization import quantize_dynamic

        options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantize_dynamic(source, path, per_channel=True, extra_options=options)

    return quantise
