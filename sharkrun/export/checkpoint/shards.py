"""The weight files of a folder: safetensors, or PyTorch's pickles read as plain data."""

import pickle
import re
import warnings
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open

from sharkrun.errors import SharkrunError, require
from sharkrun.export.checkpoint.files import Files

_DAMAGED = "truncated, damaged, or a Git LFS pointer"
_KINDS = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}


@dataclass(frozen=True)
class Header:
    path: Path
    shape: tuple[int, ...]
    kind: str


class Format(Protocol):
    name: str  # Of the single file.

    def headers(self, path: Path) -> dict[str, Header]: ...

    def read(self, path: Path, name: str) -> torch.Tensor: ...


def find_weights(files: Files) -> tuple[Format, dict[str, Header]]:
    """Where there is an index, it alone says which tensors there are, and in which files."""
    form: Format
    for form in (Safetensors(), Pickles()):
        if (index := f"{form.name}.index.json") in files:
            return form, _indexed(files, form, files.settings(index).get("weight_map"))
        if form.name in files:
            return form, form.headers(files.path(form.name))
    raise SharkrunError(
        f"{files.folder / Safetensors.name} is missing, and so are {Pickles.name} and "
        "the index of either: download the model's weights"
    )


def _indexed(files: Files, form: Format, places: Any) -> dict[str, Header]:
    names = list(places.values()) if isinstance(places, dict) else [None]
    holds = all(isinstance(name, str) and Path(name).name == name for name in names)
    require(holds, "the index's weight_map", places, "a map to files in the same folder")
    shards = sorted(set(places.values()))
    for shard in shards:
        if shard not in files:
            raise SharkrunError(f"{files.folder / shard} is missing: download it again")
    found = dict(zip(shards, map(form.headers, files.fetch(*shards)), strict=True))
    # An index may list a tied head that was left out of its shard.
    return {name: found[shard][name] for name, shard in places.items() if name in found[shard]}


class Safetensors:
    name = "model.safetensors"

    def headers(self, path: Path) -> dict[str, Header]:
        with self._open(path) as file:
            views = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (no dict)
            return {
                name: Header(path, tuple(view.get_shape()), view.get_dtype().lower())
                for name, view in views.items()
            }

    def read(self, path: Path, name: str) -> torch.Tensor:
        with self._open(path) as file:
            return file.get_tensor(name)

    def _open(self, path: Path) -> Any:
        try:  # Linux may refuse torch's writable mapping of a file that is larger than memory.
            return safe_open(path, "pt", backend="pread")
        except (SafetensorError, OSError) as error:
            raise SharkrunError(f"{path} is {_DAMAGED} ({error}): download it again") from error


class Pickles:
    name = "pytorch_model.bin"

    def __init__(self) -> None:
        self._unmapped: dict[Path, dict[str, torch.Tensor]] = {}  # At most one.

    def headers(self, path: Path) -> dict[str, Header]:
        return {
            name: Header(path, tuple(tensor.shape), _KINDS.get(tensor.dtype, str(tensor.dtype)))
            for name, tensor in self._tensors(path).items()
        }

    def read(self, path: Path, name: str) -> torch.Tensor:
        return self._tensors(path)[name].detach().clone(memory_format=torch.contiguous_format)

    def _tensors(self, path: Path) -> dict[str, torch.Tensor]:
        if path in self._unmapped:
            return self._unmapped[path]
        if zipfile.is_zipfile(path):  # Mapped anew each time, so that pages once read are let go.
            return _unpickle(path, mmap=True)
        self._unmapped.clear()  # The format before PyTorch 1.6 can only be read whole.
        return self._unmapped.setdefault(path, _unpickle(path, mmap=False))


def _unpickle(path: Path, mmap: bool) -> dict[str, torch.Tensor]:
    try:
        with warnings.catch_warnings(action="ignore"):
            state = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except Exception as error:  # Bad bytes raise whatever the opcodes that they spell do.
        named = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and named:
            raise SharkrunError(
                f"{path} would run code ({named[1]}) if loaded, and was not: "
                "use a checkpoint that holds only tensors, such as safetensors"
            ) from error
        raise SharkrunError(f"{path} is {_DAMAGED}: download it again") from error
    tensors = {
        name: value
        for name, value in (state.items() if isinstance(state, dict) else ())
        if isinstance(name, str) and isinstance(value, torch.Tensor)
        if value.layout == torch.strided and not value.is_meta
    }
    if not tensors:
        raise SharkrunError(f"{path} holds no named tensors: save the model with save_pretrained")
    return tensors
