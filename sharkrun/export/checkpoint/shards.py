"""Reads a folder's weight files: safetensors, or PyTorch's pickles as plain data."""

import json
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
from sharkrun.system.files import open_binary

_DAMAGED = "truncated, damaged, or a Git LFS pointer"
_DTYPES = {  # By safetensors' names, in lower case.
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f8_e4m3": torch.float8_e4m3fn,
    "f8_e8m0": torch.float8_e8m0fnu,
    "bool": torch.bool,
    "u8": torch.uint8,
    "i8": torch.int8,
    "i32": torch.int32,
    "i64": torch.int64,
}
_KINDS = {dtype: kind for kind, dtype in _DTYPES.items()}


@dataclass(frozen=True)
class Header:
    """What is known of a tensor before it is read."""

    path: Path
    shape: tuple[int, ...]
    kind: str


class FileFormat(Protocol):
    """A way of storing named tensors in a file."""

    name: str  # The file's name, in a checkpoint that is not sharded.

    def headers(self, path: Path) -> dict[str, Header]: ...

    def read(self, path: Path, name: str, index: int | None = None) -> torch.Tensor:
        """Reads a tensor, or only the part at `index` on its first axis."""


def find_weights(files: Files) -> tuple[FileFormat, dict[str, Header]]:
    """Returns the format of the weight files, and every tensor's header by name.

    Where there is an index, it alone says which tensors there are, and in which files.
    """
    file_format: FileFormat
    for file_format in (Safetensors(), Pickles()):
        index = f"{file_format.name}.index.json"
        if index in files:
            weight_map = files.settings(index).get("weight_map")
            return file_format, _sharded_headers(files, file_format, weight_map)
        if file_format.name in files:
            return file_format, file_format.headers(files.path(file_format.name))
    raise SharkrunError(
        f"{files.folder / Safetensors.name} is missing, and so are {Pickles.name} and "
        "the index of either: download the model's weights"
    )


def _sharded_headers(files: Files, file_format: FileFormat, weight_map: Any) -> dict[str, Header]:
    is_valid = isinstance(weight_map, dict) and all(
        isinstance(shard, str) and Path(shard).name == shard for shard in weight_map.values()
    )
    require(is_valid, "the index's weight_map", weight_map, "a map to files in the same folder")
    shards = sorted(set(weight_map.values()))
    for shard in shards:
        if shard not in files:
            raise SharkrunError(f"{files.folder / shard} is missing: download it again")
    found = dict(zip(shards, map(file_format.headers, files.fetch(*shards)), strict=True))
    # An index may list a tied head that was left out of its shard.
    return {name: found[shard][name] for name, shard in weight_map.items() if name in found[shard]}


class Safetensors:
    """The `FileFormat` of model.safetensors.

    The library validates a file, and the bytes are read here. It would either read a whole stack
    of experts to give one of them, or map the file, which keeps all that was read resident.
    """

    name = "model.safetensors"

    def __init__(self) -> None:
        self._tables: dict[Path, tuple[int, dict[str, Any]]] = {}  # With where their data starts.

    def headers(self, path: Path) -> dict[str, Header]:
        try:
            with safe_open(path, "pt", backend="pread") as valid, path.open("rb") as file:
                names = valid.keys()
                table = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                self._tables[path] = file.tell(), table
        except (SafetensorError, OSError) as error:
            raise SharkrunError(f"{path} is {_DAMAGED} ({error}): download it again") from error
        return {
            name: Header(path, tuple(table[name]["shape"]), table[name]["dtype"].lower())
            for name in names
        }

    def read(self, path: Path, name: str, index: int | None = None) -> torch.Tensor:
        data_start, table = self._tables[path]
        kind = table[name]["dtype"].lower()
        require(kind in _DTYPES, f"the type of {name}", kind, f"one of {', '.join(_DTYPES)}")
        shape = table[name]["shape"]
        tensor = torch.empty(shape if index is None else shape[1:], dtype=_DTYPES[kind])
        with open_binary(path) as file:
            file.seek(data_start + table[name]["data_offsets"][0] + (index or 0) * tensor.nbytes)
            if file.readinto(tensor.view(-1).view(torch.uint8).numpy().data) != tensor.nbytes:
                raise SharkrunError(f"{path} is {_DAMAGED}: download it again")
        return tensor


class Pickles:
    """The `FileFormat` of `torch.save`, loaded as weights only so that no code in it runs."""

    name = "pytorch_model.bin"

    def __init__(self) -> None:
        self._unmapped: dict[Path, dict[str, torch.Tensor]] = {}  # The last file read whole.

    def headers(self, path: Path) -> dict[str, Header]:
        return {
            name: Header(path, tuple(tensor.shape), _KINDS.get(tensor.dtype, str(tensor.dtype)))
            for name, tensor in self._tensors(path).items()
        }

    def read(self, path: Path, name: str, index: int | None = None) -> torch.Tensor:
        whole = self._tensors(path)[name].detach()
        part = whole if index is None else whole[index]
        return part.clone(memory_format=torch.contiguous_format)

    def _tensors(self, path: Path) -> dict[str, torch.Tensor]:
        if path in self._unmapped:
            return self._unmapped[path]
        if zipfile.is_zipfile(path):  # Mapped anew each time, to release the memory last read.
            return _unpickle(path, mmap=True)
        self._unmapped.clear()  # The format before PyTorch 1.6 can only be read whole.
        return self._unmapped.setdefault(path, _unpickle(path, mmap=False))


def _unpickle(path: Path, mmap: bool) -> dict[str, torch.Tensor]:
    try:
        with warnings.catch_warnings(action="ignore"):
            state = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except Exception as error:  # A damaged pickle can raise almost any type.
        named = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and named:
            raise SharkrunError(
                f"{path} would run code ({named[1]}) if loaded, and was not: "
                "use a checkpoint that holds only tensors, such as safetensors"
            ) from error
        if "not in the zipfile format" in str(error) and _starts_as_pickle(path):
            raise SharkrunError(
                f"{path} is in the format from before PyTorch 1.6, which torch {torch.__version__} "
                "does not load as weights only: export with torch 2.14, or use safetensors"
            ) from error
        raise SharkrunError(f"{path} is {_DAMAGED}: download it again") from error
    entries = state.items() if isinstance(state, dict) else ()
    tensors = {name: value for name, value in entries if isinstance(name, str) and _is_dense(value)}
    if not tensors:
        raise SharkrunError(f"{path} holds no named tensors: save the model with save_pretrained")
    return tensors


def _starts_as_pickle(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(1) == pickle.PROTO


def _is_dense(value: object) -> bool:
    """Whether this is an ordinary tensor with data: neither sparse nor on the meta device."""
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_meta
