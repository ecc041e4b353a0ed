"""A GGUF file as a checkpoint."""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Set
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from gguf import GGMLQuantizationType as Type

from sharkrun.errors import SharkrunError
from sharkrun.export.checkpoint.defaults import check_sampling, one_template
from sharkrun.export.checkpoint.gguf import blocks, views
from sharkrun.export.checkpoint.gguf.architectures import ARCHITECTURES
from sharkrun.export.checkpoint.gguf.container import Stored
from sharkrun.export.checkpoint.gguf.metadata import Metadata
from sharkrun.export.checkpoint.gguf.split import read_model
from sharkrun.export.checkpoint.gguf.text import Text
from sharkrun.export.checkpoint.gguf.translation import Translation
from sharkrun.export.checkpoint.gguf.views import View
from sharkrun.export.checkpoint.precision import is_large_matrix, lossless_kind
from sharkrun.export.weights.formats import WeightFormat
from sharkrun.export.weights.quantise import Quantised

_SAMPLING_KEYS = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p"}
_ALWAYS_FLOATS = re.compile("ffn_gate_inp|position_embd")  # llama.cpp never narrows these.
_TABLES = re.compile(r"(output|token_embd|per_layer_token_embd)\.weight")
_NOTED_GROWTH = 0.05
_UNSUPPORTED_SAMPLERS = ("mirostat", "xtc_probability")


class Gguf:
    """Implements `Checkpoint`, with Hugging Face's config and tensor names."""

    def __init__(self, path: Path, check_config: Callable[[dict[str, Any]], object]) -> None:
        self._path = path
        try:
            self._values, tensors = read_model(path)
            architecture = _architecture(self._values)
            _check_types(tensors)
            file = Translation(Metadata(self._values, f"{architecture}."), tensors)
            self.config = ARCHITECTURES[architecture](file)
            self._tensors = file.finish(self.config)
            self._notes = file.notes
            check_config(self.config)
            self._text = Text(self._values)
        except SharkrunError as error:
            raise SharkrunError(f"{path}: {error}") from error

    @property
    def names(self) -> Collection[str]:
        return self._tensors.keys()

    def native_kind(self) -> str:
        """Names the format that most of the weights keep, the head's and the embedding's aside."""
        if self._is_all_floats:
            return lossless_kind(view.exact_format.name for view in self._matrices.values())
        counts: Counter[str] = Counter()
        for view in self._matrices.values():
            is_table = _TABLES.fullmatch(view.source.name)
            counts[view.own_format.name] += 1 if is_table else math.prod(view.shape)
        return counts.most_common(1)[0][0]

    def own_format(self, name: str) -> WeightFormat | None:
        if self._is_all_floats or name not in self._tensors:
            return None
        return self._tensors[name].own_format

    def format_notes(self, stored_as: Mapping[str, WeightFormat], cut: Set[str]) -> list[str]:
        conversions: Counter[tuple[Type, WeightFormat, bool]] = Counter()
        for name, view in self._matrices.items():
            if name in stored_as:
                is_exact = name not in cut and stored_as[name].holds(view.exact_format)
                conversions[view.source.type, stored_as[name], is_exact] += 1
        notes = []
        for (ggml_type, format, is_exact), count in conversions.most_common():
            how = "kept exactly in" if is_exact else "rounded again to"
            noun = "matrix is" if count == 1 else "matrices are"
            growth = format.bits_per_weight / blocks.bits_per_weight(ggml_type)
            size = f", at {growth:.2f} times the size" if abs(growth - 1) > _NOTED_GROWTH else ""
            notes.append(f"{count} {ggml_type.name} {noun} {how} {format.name}{size}")
        return notes

    def notes(self) -> list[str]:
        """Says which of the file's settings are lost."""
        notes = [*self._notes]
        values = self._values
        if values.get("tokenizer.ggml.model") == "gpt2" and "tokenizer.ggml.pre" not in values:
            notes.append(
                "The file names no pre-tokenizer, so its tokens may be wrong: convert it again"
            )
        keys = [f"general.sampling.{name}" for name in _UNSUPPORTED_SAMPLERS]
        return notes + [
            f"{key} is ignored: sharkrun has no such sampler" for key in keys if values.get(key)
        ]

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self._tensors:
            raise SharkrunError(f"{self._path} has no tensor for {name}: convert the model again")
        if (stored := self._tensors[name].shape) != shape:
            raise SharkrunError(f"{name} has shape {stored}, but the metadata implies {shape}")

    def tensor(self, name: str) -> torch.Tensor | Quantised:
        return views.finite(name, self._tensors[name])

    def tokenizer(self) -> str | None:
        return self._text.definition

    def image_processor(self) -> dict[str, Any]:
        """A GGUF model's vision tower is in a file of its own, which is not read."""
        return {}

    def chat_template(self) -> str | None:
        default = self._values.get("tokenizer.chat_template")
        tool_use = self._values.get("tokenizer.chat_template.tool_use")
        return one_template({"default": default, "tool_use": tool_use})

    def response_template(self) -> None:
        return None  # The format has no key for one.

    def special_tokens(self) -> dict[str, str]:
        return self._text.special_tokens()

    def stop_tokens(self) -> set[int]:
        return self._text.stop_tokens()

    def sampling(self) -> dict[str, Any]:
        keys = Metadata(self._values, "general.sampling.")
        defaults = {name: keys.number(key) for key, name in _SAMPLING_KEYS.items() if key in keys}
        if "top_k" in keys:
            defaults["top_k"] = keys.get("top_k")
        if defaults:
            defaults.setdefault("temperature", 1.0)
        if "penalty_repeat" in keys:
            defaults["repetition_penalty"] = keys.number("penalty_repeat")
        check_sampling("general.sampling", defaults)
        tokenizer_keys = Metadata(self._values, "tokenizer.ggml.")
        if "suppress_tokens" in tokenizer_keys:
            defaults["suppress_tokens"] = tokenizer_keys.array("suppress_tokens", (int,))
        return defaults

    @cached_property
    def _matrices(self) -> dict[str, View]:
        return {
            name: view
            for name, view in self._tensors.items()
            if is_large_matrix(name, view.shape) and not _ALWAYS_FLOATS.search(view.source.name)
        }

    @cached_property
    def _is_all_floats(self) -> bool:
        return all(view.source.type in blocks.FLOAT_DTYPES for view in self._matrices.values())


def _architecture(values: Mapping[str, Any]) -> str:
    """Gives llama.cpp's name for the family. Refuses all but a model of a known one."""
    if values.get("general.type") == "adapter" or "adapter.type" in values:
        raise SharkrunError("it is a LoRA adapter: export its model, and give --lora a PEFT folder")
    Metadata(values, "prism.hadamard.").refuse_unread({})  # Weights that were rotated.
    general = Metadata(values, "general.")
    general.get("architecture")  # Refuses a file without one, where `one_of` would default.
    return general.one_of("architecture", *ARCHITECTURES)


def _check_types(tensors: dict[str, Stored]) -> None:
    example_of_type = {stored.type: name for name, stored in tensors.items()}
    for ggml_type, name in example_of_type.items():
        if not blocks.is_readable(ggml_type):
            raise SharkrunError(
                f"{name[:100]!r} is {ggml_type.name}: use a Q8_0, Q4_0 or K-quant file"
            )
