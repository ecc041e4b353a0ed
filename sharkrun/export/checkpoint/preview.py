"""Reads what a checkpoint says of itself, without downloading its weights."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from sharkrun.errors import SharkrunError
from sharkrun.export.checkpoint import is_hub_gguf, split_hub_gguf
from sharkrun.export.checkpoint.files import Files, has_weights, refuse_revision
from sharkrun.export.checkpoint.gguf.container import read_header
from sharkrun.export.checkpoint.hub import Repository
from sharkrun.export.checkpoint.image_processor import PROCESSOR_FILES, read_image_processor
from sharkrun.export.checkpoint.quantised.schemes import split_config
from sharkrun.export.checkpoint.sentence_transformers import may_pool, with_pooling
from sharkrun.export.gguf_parts import part_names
from sharkrun.export.weights.formats import WeightFormat
from sharkrun.export.weights.registry import get_format
from sharkrun.system.files import read_object

_CONFIGS = ("config.json", "hf_quant_config.json", "modules.json")
_DTYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "f32"}
_NEVER_QUANTISED = ("head", "embedding", "router")  # Roles. Quantisers leave these by default.
_HEADER_BYTES = (1 << 20, 16 << 20, 64 << 20, 256 << 20)  # How much of a GGUF file is tried.
_MAX_ROPE_BYTES = 1 << 20


class PublishedConfig:
    """The config.json of a folder or of a model on the hub."""

    def __init__(self, model: str, revision: str | None) -> None:
        if Path(model).is_dir():
            refuse_revision(model, revision)
            folder = Path(model)
        else:
            names = (*_CONFIGS, *PROCESSOR_FILES)
            folder = Repository(model).open(revision, names, partial(_has, _CONFIGS[:1]))
        self._folder = folder
        if not _has(_CONFIGS[:1], folder):
            raise SharkrunError(
                f"{model} has no config.json: if it has GGUF files, name one as {model}/FILE.gguf"
            )
        self.config, self._scheme = split_config(*map(self._read, _CONFIGS[:2]))
        if may_pool(self.config, _has(_CONFIGS[2:], folder)):
            self.config = with_pooling(self.config, Files(model, revision, _CONFIGS))

    def image_processor(self) -> dict[str, Any]:
        return read_image_processor(self._read)

    def _read(self, name: str) -> dict[str, Any]:
        return read_object(self._folder / name) if _has([name], self._folder) else {}

    @property
    def dtype(self) -> str:
        """The format of the weights that are not quantised."""
        for settings in (self.config, self.config.get("text_config")):
            for key in ("dtype", "torch_dtype"):
                if isinstance(settings, dict) and str(settings.get(key)) in _DTYPES:
                    return _DTYPES[settings[key]]
        return "bf16" if self._scheme else "f32"  # Only old checkpoints do not say.

    def expected_format(self, tensor: str, role: str, inputs: int) -> WeightFormat | None:
        """Predicts `Checkpoint.own_format`."""
        if not self._scheme:
            return None
        layer = tensor.removesuffix(".weight")
        format = None if role in _NEVER_QUANTISED else self._scheme.expected.format(layer, inputs)
        return format or get_format(self.dtype)


def is_config_only(model: str) -> bool:
    """Whether this is a folder without weights, or a model on the hub that is not a GGUF file."""
    path = Path(model)
    return not has_weights(path) if path.is_dir() else not (path.exists() or is_hub_gguf(model))


def needs_download(model: str, revision: str | None) -> bool:
    """Whether this is a model on the hub whose weights are not in the cache."""
    if Path(model).exists():
        return False
    if not is_hub_gguf(model):
        return not Repository(model).is_cached(revision, _CONFIGS[:1], has_weights)
    repository, name = split_hub_gguf(model)
    names = part_names(name)
    return not Repository(repository).is_cached(revision, names, partial(_has, names))


@contextmanager
def headers_of(model: str, revision: str | None) -> Iterator[tuple[str, str | None]]:
    """Yields a model and a revision that open without a download.

    A GGUF file on the hub is stood in for by a sparse file, whose weights read as zeros.
    """
    if not needs_download(model, revision):
        yield model, revision
        return
    repository, name = split_hub_gguf(model)
    with tempfile.TemporaryDirectory(prefix="sharkrun-") as folder:
        for part in part_names(name):
            _copy_header(Repository(repository), revision, part, Path(folder, Path(part).name))
        yield str(Path(folder, Path(name).name)), None


def _has(names: list[str] | tuple[str, ...], folder: Path) -> bool:
    return all((folder / name).is_file() for name in names)


def _copy_header(repository: Repository, revision: str | None, name: str, path: Path) -> None:
    with path.open("wb") as file:

        def copy(start: int, count: int) -> int:
            data, size = repository.read(revision, name, start, count)
            file.seek(start)
            file.write(data)
            file.truncate(size)
            return size

        num_copied = 0
        for stop in _HEADER_BYTES:
            size = copy(num_copied, stop - num_copied)
            num_copied = stop
            try:
                _, tensors = read_header(path, num_present=stop)
                break
            except EOFError:
                continue
            except SharkrunError as error:
                raise SharkrunError(f"{name}: {error}") from error
        else:
            raise SharkrunError(f"{name} is damaged: its header is over {num_copied} bytes")
        for tensor in tensors.values():
            # The config is worked out from these tensors' values.
            if tensor.name.startswith("rope_") and size > num_copied:
                copy(tensor.offset, min(tensor.num_bytes, _MAX_ROPE_BYTES))
