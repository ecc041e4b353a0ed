"""The layout of a GGUF file: metadata, a table of tensors, then their bytes.

The `gguf` package's own reader makes arrays for every string, which for Llama 3's vocabulary
takes many seconds and half a gigabyte. It also believes any count that a file states.
"""

import math
import os
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from sharkrun.errors import SharkrunError
from sharkrun.system.files import open_binary

MAGIC = b"GGUF"
_STRUCT_CODES: dict[int, str] = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.BOOL: "?",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT64: "d",
}
_MAX_ENTRIES = 1 << 16  # Of metadata, and of tensors.
_MAX_ITEMS = 1 << 23  # In all the arrays together.
_MAX_HEADER_BYTES = 256 << 20


@dataclass(frozen=True)
class Stored:
    """A tensor's entry in the file's table."""

    name: str
    shape: tuple[int, ...]  # Outermost first, as in torch.
    type: GGMLQuantizationType
    path: Path  # The file, or the part of a split model, that holds it.
    offset: int

    @property
    def num_bytes(self) -> int:
        block_size, block_bytes = GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // block_size * block_bytes

    def rows(self, start: int, stop: int) -> "Stored":
        """Gives a range of its first axis."""
        if len(self.shape) == 1 and GGML_QUANT_SIZES[self.type][0] > 1:
            raise self.misfit()
        before = replace(self, shape=(start, *self.shape[1:]))
        shape = (stop - start, *self.shape[1:])
        return replace(self, shape=shape, offset=self.offset + before.num_bytes)

    def unstack(self, count: int) -> list["Stored"]:
        """Gives the vectors or matrices of a stack that should have `count` of them."""
        if len(self.shape) < 2 or self.shape[0] != count:
            raise self.misfit()
        size = self.num_bytes // count
        offsets = range(self.offset, self.offset + self.num_bytes, size)
        return [replace(self, shape=self.shape[1:], offset=offset) for offset in offsets]

    def misfit(self) -> SharkrunError:
        return SharkrunError(
            f"{self.name[:100]!r} has shape {self.shape}, which does not fit the file's metadata: "
            "convert the model again"
        )


def read_header(
    path: Path, num_present: float = math.inf
) -> tuple[dict[str, Any], dict[str, Stored]]:
    """Reads the metadata and the table of tensors, and checks that they lie within the file.

    If only the first `num_present` bytes have been downloaded, a longer header raises `EOFError`.
    """
    with open_binary(path) as stream:
        if stream.read(4) != MAGIC:
            raise SharkrunError("it is not GGUF, and may be a Git LFS pointer: download it again")
        reader = _Reader(stream, num_present)
        if (version := reader.number("I")) not in (2, 3):
            is_big_endian = version != 0 and version & 0xFFFF == 0
            what = "big-endian" if is_big_endian else f"of version {version}"
            raise SharkrunError(f"it is {what}: use a little-endian file of GGUF version 2 or 3")
        num_tensors = reader.count("Q", _MAX_ENTRIES, "entries")
        num_keys = reader.count("Q", _MAX_ENTRIES, "entries")
        pairs = [(reader.string(), reader.value(reader.number("I"))) for _ in range(num_keys)]
        table = [reader.tensor(path) for _ in range(num_tensors)]
    metadata = dict(pairs)
    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise _damaged("general.alignment is not a power of two")
    padding = -reader.at % alignment
    start = end = reader.at + padding
    tensors = {name: replace(each, offset=start + each.offset) for name, each in table}
    if len(metadata) < num_keys or len(tensors) < num_tensors:
        raise _damaged("it has two entries of one name")
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].offset):
        if tensor.offset < end or tensor.offset % alignment:
            raise _damaged(f"{name[:100]!r} is out of place")
        end = tensor.offset + tensor.num_bytes
    if tensors and end > reader.size:
        raise SharkrunError(f"it is truncated, at {reader.size} bytes of {end}: download it again")
    return metadata, tensors


class _Reader:
    """Reads a header's fields in order, and refuses counts and sizes beyond the limits."""

    def __init__(self, stream: BinaryIO, num_present: float) -> None:
        self._num_present = num_present
        self._stream = stream
        self._items_left = _MAX_ITEMS
        self.at = stream.tell()
        self.size = os.fstat(stream.fileno()).st_size

    def take(self, count: int) -> bytes:
        self.at += count
        if self.at > self.size:
            raise SharkrunError("it is truncated or damaged in its header: download it again")
        if self.at > _MAX_HEADER_BYTES:
            raise _damaged(f"its header is over {_MAX_HEADER_BYTES} bytes")
        if self.at > self._num_present:
            raise EOFError
        return self._stream.read(count)

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def count(self, code: str, limit: int, what: str) -> int:
        if (count := self.number(code)) > limit:
            raise _damaged(f"it claims {count} {what}, over the limit of {limit}")
        return count

    def string(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="backslashreplace")

    def value(self, value_type: int) -> Any:
        if value_type != GGUFValueType.ARRAY:
            return self._values(value_type, 1)[0]
        item_type = self.number("I")
        count = self.count("Q", self._items_left, "items in an array")
        self._items_left -= count
        return self._values(item_type, count)

    def _values(self, value_type: int, count: int) -> list[Any]:
        if value_type == GGUFValueType.STRING:
            return [self.string() for _ in range(count)]
        if value_type not in _STRUCT_CODES:
            raise _damaged(f"its metadata has a value of type {value_type}")
        layout = struct.Struct(f"<{count}{_STRUCT_CODES[value_type]}")
        return list(layout.unpack(self.take(layout.size)))

    def tensor(self, path: Path) -> tuple[str, Stored]:
        name = self.string()
        rank = self.count("I", 4, "dimensions")
        innermost_first = [self.number("Q") for _ in range(rank)]
        shape = tuple(reversed(innermost_first))
        type_id = self.number("I")
        offset = self.number("Q")
        if type_id not in GGML_QUANT_SIZES:
            raise SharkrunError(
                f"{name[:100]!r} has the unknown type {type_id}: use a Q8_0, Q4_0 or K-quant file"
            )
        if not shape or 0 in shape or shape[-1] % GGML_QUANT_SIZES[type_id][0]:
            raise _damaged(f"{name[:100]!r} has the shape {shape}")
        return name, Stored(name, shape, GGMLQuantizationType(type_id), path, offset)


def _damaged(symptom: str) -> SharkrunError:
    return SharkrunError(f"it is damaged ({symptom}): download it again")
