"""Reads a checkpoint as transformers saves one."""

from collections.abc import Callable, Collection, Mapping, Set
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch

from sharkrun.errors import SharkrunError, require
from sharkrun.export.checkpoint import old_tokenizers, sentence_transformers
from sharkrun.export.checkpoint.added_tokens import named_tokens, token_settings, with_added_tokens
from sharkrun.export.checkpoint.defaults import one_template
from sharkrun.export.checkpoint.entries import FLOAT_KINDS, Entry, Stored
from sharkrun.export.checkpoint.files import Files
from sharkrun.export.checkpoint.generation_config import GenerationConfig
from sharkrun.export.checkpoint.image_processor import PROCESSOR_FILES, read_image_processor
from sharkrun.export.checkpoint.precision import is_large_matrix, lossless_kind, require_finite
from sharkrun.export.checkpoint.quantised.matrices import format_notes, with_matrices
from sharkrun.export.checkpoint.quantised.schemes import split_config
from sharkrun.export.checkpoint.shards import find_weights
from sharkrun.export.checkpoint.stacked_experts import INTERLEAVED_TYPES, split_gates, unstack
from sharkrun.export.weights.formats import WeightFormat
from sharkrun.export.weights.quantise import Quantised
from sharkrun.export.weights.registry import get_format
from sharkrun.system.files import read_object, read_text

_DOWNLOAD_FIRST = [
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "modules.json",
    *PROCESSOR_FILES,
]
_TEMPLATES = [  # A later file overrules an earlier one.
    ("default", "chat_template.jinja"),
    ("default", "additional_chat_templates/default.jinja"),
    ("tool_use", "additional_chat_templates/tool_use.jinja"),
]
_MAX_TOKENIZER_BYTES = 256 << 20


class _Tokenizer(NamedTuple):
    definition: str | None  # The text of a tokenizer.json.
    notes: list[str]


class Folder:
    """The `Checkpoint` of a folder with a config.json, on this machine or on the hub."""

    def __init__(
        self, model: str, revision: str | None, check_config: Callable[[dict[str, Any]], object]
    ) -> None:
        self._files = Files(model, revision, _DOWNLOAD_FIRST)
        if "config.json" not in self._files and (found := self._files.ending(".gguf")):
            raise SharkrunError(f"{model} has GGUF files: name one, such as {model}/{found[0]}")
        self.config, self._scheme = split_config(
            read_object(self._files.path("config.json")),
            self._files.settings("hf_quant_config.json"),
        )
        self.config = sentence_transformers.with_pooling(self.config, self._files)
        check_config(self.config)
        self._entries = self._find_entries() | self._find_dense_entries()

    def _find_entries(self) -> dict[str, Entry]:
        file_format, headers = find_weights(self._files)

        def read(name: str, index: int | None = None) -> torch.Tensor:
            return file_format.read(headers[name].path, name, index)

        stored = {
            name: Stored(header.shape, header.kind, partial(read, name))
            for name, header in headers.items()
        }
        unstacked = unstack(stored, read)
        if self._scheme:
            entries = with_matrices(unstacked, self._scheme)
        else:
            entries = {name: tensor.entry() for name, tensor in unstacked.items()}
        stacks = {
            name: replace(tensor.entry(), is_listed=False)
            for name, tensor in stored.items()
            if name not in unstacked
        }
        return split_gates(entries, self.config.get("model_type") in INTERLEAVED_TYPES) | stacks

    def _find_dense_entries(self) -> dict[str, Entry]:
        """Finds the tensors of sentence-transformers' Dense modules, named with their folders."""
        entries = {}
        for folder, file_format in sentence_transformers.dense_files(self.config, self._files):
            path = self._files.path(f"{folder}/{file_format.name}")
            for name, header in file_format.headers(path).items():
                read = partial(file_format.read, path, name)
                entries[f"{folder}/{name}"] = Stored(header.shape, header.kind, read).entry()
        return entries

    @cached_property
    def names(self) -> Collection[str]:
        return dict.fromkeys(name for name, each in self._entries.items() if each.is_listed).keys()

    def native_kind(self) -> str:
        return lossless_kind(
            entry.kind
            for name, entry in self._entries.items()
            if entry.kind in FLOAT_KINDS and not entry.format and is_large_matrix(name, entry.shape)
        )

    def own_format(self, name: str) -> WeightFormat | None:
        if not self._scheme or not (entry := self._entries.get(name)):
            return None
        return get_format(entry.kind) if entry.kind in FLOAT_KINDS else entry.format

    def format_notes(self, stored_as: Mapping[str, WeightFormat], cut: Set[str]) -> list[str]:
        if not self._scheme:
            return []
        used = (name for name in stored_as if name in self._entries)
        return format_notes(self._scheme, ((self._entries[name], stored_as[name]) for name in used))

    def notes(self) -> list[str]:
        context = self.config.get("max_position_embeddings")
        return self._tokenizer.notes + self._generation_config.notes(context)

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        entry = self._entry(name)
        if entry.kind not in FLOAT_KINDS and not entry.format:
            raise SharkrunError(
                f"{name} is stored as {entry.kind}, which config.json's quantization_config does "
                "not explain: use an f32, f16 or bf16 checkpoint"
            )
        if entry.shape != shape:
            raise SharkrunError(f"{name} has shape {entry.shape}, but config.json implies {shape}")

    def tensor(self, name: str) -> torch.Tensor | Quantised:
        tensor = self._entry(name).read()
        return require_finite(name, tensor) if isinstance(tensor, torch.Tensor) else tensor

    def _entry(self, name: str) -> Entry:
        if name not in self._entries:
            raise SharkrunError(f"the checkpoint has no tensor {name}")
        if problem := self._entries[name].problem:
            raise SharkrunError(problem)
        return self._entries[name]

    def tokenizer(self) -> str | None:
        definition = self._tokenizer.definition
        return definition and sentence_transformers.with_lower_case(definition, self._files)

    def chat_template(self) -> str | None:
        """Looks in the template files, then in the tokenizer's settings, then the processor's."""
        files = self._files
        named = {name: read_text(files.path(file)) for name, file in _TEMPLATES if file in files}
        if named:
            return one_template(named)
        for file in ("tokenizer_config.json", "chat_template.json", "processor_config.json"):
            if given := files.settings(file).get("chat_template"):
                if isinstance(given, list) and all(isinstance(each, dict) for each in given):
                    given = {str(each.get("name")): each.get("template") for each in given}
                return one_template(given if isinstance(given, dict) else {"default": given})
        return None

    def response_template(self) -> Any:
        return self._files.settings("tokenizer_config.json").get("response_template")

    def image_processor(self) -> dict[str, Any]:
        return read_image_processor(self._files.settings)

    def special_tokens(self) -> dict[str, str]:
        named = named_tokens(token_settings(self._files))
        return {name: token.content for name, token in named.items()}

    def stop_tokens(self) -> set[int]:
        found = set()
        generation = self._files.settings("generation_config.json")
        for settings in (self.config, self.config.get("text_config"), generation):
            given = settings.get("eos_token_id") if isinstance(settings, dict) else None
            if given is None:
                continue
            tokens = given if isinstance(given, list) else [given]
            require(all(type(each) is int for each in tokens), "eos_token_id", given, "token ids")
            found.update(tokens)
        return found

    def sampling(self) -> dict[str, Any]:
        return self._generation_config.sampling(self.stop_tokens())

    @cached_property
    def _generation_config(self) -> GenerationConfig:
        """As in transformers, config.json has these settings if there is no file for them."""
        file = "generation_config.json"
        if file in self._files:
            return GenerationConfig(file, self._files.settings(file))
        return GenerationConfig("config.json", self.config)

    @cached_property
    def _tokenizer(self) -> _Tokenizer:
        """The tokenizer. One that cannot be converted is only a note: token ids still work."""
        if "tokenizer.json" in self._files:
            path = self._files.path("tokenizer.json")
            size = path.stat().st_size
            limit = _MAX_TOKENIZER_BYTES
            require(size <= limit, str(path), size, f"under {limit} bytes")
            return _Tokenizer(*with_added_tokens(read_text(path, limit), self._files))
        try:
            converted = old_tokenizers.convert(self._files, self.config, self.special_tokens())
        except SharkrunError as error:
            advice = "write a tokenizer.json with transformers' AutoTokenizer and save_pretrained"
            return _Tokenizer(None, [f"The tokenizer cannot be converted ({error}): {advice}"])
        return _Tokenizer(converted, notes=[])
