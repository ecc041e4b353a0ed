"""A Hugging Face checkpoint: JSON and safetensors files, none of which is ever executed."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from huggingface_hub import errors as hub_errors
from safetensors import SafetensorError, safe_open

from sharkrun.errors import SharkrunError, require
from sharkrun.files import read_object, read_text
from sharkrun.requests import Sampling

_SETTINGS = ["config.json", "generation_config.json", "model.safetensors.index.json"]
_TEXT = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]
_KINDS = {"F32": "f32", "F16": "f16", "BF16": "bf16"}
_MAX_TOKENIZER_BYTES = 256 << 20


class Folder:
    def __init__(
        self, model: str, revision: str | None, check_config: Callable[[dict[str, Any]], object]
    ) -> None:
        """`check_config` gets to refuse the model before its weights are downloaded."""
        is_local = Path(model).exists()
        if Path(model).is_file():
            raise SharkrunError(f"{model} is a file: name the checkpoint's folder, or a bundle")
        self.folder = Path(model) if is_local else _download(model, revision, _SETTINGS + _TEXT)
        self.config = read_object(self.folder / "config.json")
        check_config(self.config)
        shards = self._shard_names()
        if not is_local:
            _download(model, revision, shards)
        self._headers: dict[str, tuple[Path, tuple[int, ...], str]] = {}
        for path in (self.folder / shard for shard in shards):
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    view = file.get_slice(name)
                    self._headers[name] = path, tuple(view.get_shape()), view.get_dtype()

        # As in transformers, a stored head that differs from the embedding overrules the config.
        pair = "lm_head.weight", "model.embed_tokens.weight"
        if self.config.get("tie_word_embeddings") and self._headers.keys() >= set(pair):
            self.config["tie_word_embeddings"] = torch.equal(*map(self.tensor, pair))

    @property
    def names(self) -> Collection[str]:
        return self._headers.keys()

    def notes(self, weights: str) -> list[str]:
        return []

    def native_kind(self) -> str:
        """The matrices' precision, or f32 if they differ."""
        kinds = {kind for _, shape, kind in self._headers.values() if len(shape) == 2}
        return _KINDS.get(kinds.pop(), "f32") if len(kinds) == 1 else "f32"

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self._headers:
            raise SharkrunError(f"the checkpoint has no tensor {name}")
        _, stored, kind = self._headers[name]
        if kind not in _KINDS:
            raise SharkrunError(f"{name} is stored as {kind}: use an f32, f16 or bf16 checkpoint")
        if stored != shape:
            raise SharkrunError(f"{name} has shape {stored}, but config.json implies {shape}")

    def tensor(self, name: str) -> torch.Tensor:
        with _open(self._headers[name][0]) as file:
            tensor: torch.Tensor = file.get_tensor(name)
        if not all(extreme.isfinite() for extreme in tensor.aminmax()):
            raise SharkrunError(f"{name} holds NaN or infinity: the checkpoint is damaged")
        return tensor

    def tokenizer(self) -> str | None:
        path = self.folder / "tokenizer.json"
        if not path.is_file():
            return None
        size = path.stat().st_size
        require(
            size <= _MAX_TOKENIZER_BYTES, str(path), size, f"under {_MAX_TOKENIZER_BYTES} bytes"
        )
        return read_text(path, _MAX_TOKENIZER_BYTES)

    def chat_template(self) -> str | None:
        if (self.folder / "chat_template.jinja").exists():
            return read_text(self.folder / "chat_template.jinja")
        template = self._optional("tokenizer_config.json").get("chat_template")
        if isinstance(template, list) and all(isinstance(each, dict) for each in template):
            template = {each.get("name"): each.get("template") for each in template}.get("default")
        require(isinstance(template, str | None), "chat_template", template, "text")
        return template or None

    def special_tokens(self) -> dict[str, str]:
        given = self._optional("special_tokens_map.json") | self._optional("tokenizer_config.json")
        named = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in given.items()
            if name.endswith("_token")
        }
        return {name: token for name, token in named.items() if isinstance(token, str)}

    def stop_tokens(self) -> set[int]:
        found = set()
        for settings in (self.config, self._optional("generation_config.json")):
            given = settings.get("eos_token_id")
            tokens = [] if given is None else given if isinstance(given, list) else [given]
            require(all(type(each) is int for each in tokens), "eos_token_id", given, "token ids")
            found.update(tokens)
        return found

    def sampling(self) -> dict[str, Any]:
        """The defaults that the model's authors gave. The filters count only if they sample."""
        given = self._optional("generation_config.json")
        names, defaults = ["repetition_penalty"], {}
        if given.get("do_sample"):
            names += ["temperature", "top_k", "top_p", "min_p"]
            defaults["temperature"] = 1.0
        defaults |= {name: given[name] for name in names if given.get(name) is not None}
        try:
            Sampling(**defaults)  # type: ignore[arg-type]
        except SharkrunError as error:
            raise SharkrunError(f"generation_config.json: {error}") from error
        return defaults

    def _optional(self, name: str) -> dict[str, Any]:
        return read_object(self.folder / name) if (self.folder / name).exists() else {}

    def _shard_names(self) -> list[str]:
        index = self._optional("model.safetensors.index.json")
        if not index:
            return ["model.safetensors"]
        shards = index.get("weight_map")
        names = list(shards.values()) if isinstance(shards, dict) else [None]
        holds = all(isinstance(name, str) and Path(name).name == name for name in names)
        require(holds, "the index's weight_map", shards, "a map to files in the same folder")
        return sorted(set(map(str, names)))


def _open(path: Path) -> Any:
    if not path.is_file():
        raise SharkrunError(f"{path} is missing: sharkrun reads weights from safetensors files")
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        cause = "truncated, damaged, or a Git LFS pointer"
        raise SharkrunError(f"{path} is {cause} ({error}): download it again") from error


def _download(model: str, revision: str | None, names: list[str]) -> Path:
    try:
        return Path(
            huggingface_hub.snapshot_download(model, revision=revision, allow_patterns=names)
        )
    except hub_errors.HFValidationError as error:
        raise SharkrunError(f"{model} is neither a folder nor a Hugging Face id") from error
    except Exception as error:  # The hub client passes on its HTTP library's own errors too.
        cause = str(error).strip().partition("\n")[0]
        raise SharkrunError(
            f"{model} is not a folder, and cannot be downloaded from Hugging Face ({cause}): "
            "check its spelling, your access to it, and the network"
        ) from error
