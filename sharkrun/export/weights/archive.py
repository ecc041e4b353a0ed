"""IREE parameter archives, as laid out in iree/schemas/parameter_archive.h, version 0.

IREE's own writer needs every tensor at once. This one holds a piece of a tensor at a time.
"""

import struct
from collections.abc import Iterable, Mapping
from pathlib import Path

import iree.runtime as iree
import torch

from sharkrun.export.weights.mapping import map_file

# Magic, version, header size, next header, flags, entry count, then three (offset, size) segments.
_HEADER = struct.Struct("<4sHH3QQ6Q")
# Entry size, type, flags, name range, metadata range, alignment, data range.
_ENTRY = struct.Struct("<QIQ4QQ2Q")
_DATA_ENTRY = 2  # The type of an entry whose bytes are in the file.
_ENTRY_ALIGNMENT = 16
_DATA_ALIGNMENT = 64
_FILE_ALIGNMENT = 4096


def write_archive(path: Path, sizes: Mapping[str, int], contents: Iterable[memoryview]) -> None:
    """Writes the header, entry table and names, and then the tensors.

    `contents` has all their bytes in order, in pieces that may start and end anywhere.
    """
    entries = b""
    names = b""
    storage_size = 0
    for key, size in sizes.items():
        name_range = len(names), len(key.encode())
        data_range = storage_size, size
        entry = _ENTRY.pack(
            _ENTRY.size, _DATA_ENTRY, 0, *name_range, 0, 0, _DATA_ALIGNMENT, *data_range
        )
        entries += entry.ljust(_aligned(_ENTRY.size, _ENTRY_ALIGNMENT), b"\0")
        names += key.encode()
        storage_size = _aligned(storage_size + size, _DATA_ALIGNMENT)
    entries_at = _aligned(_HEADER.size, _ENTRY_ALIGNMENT)
    names_at = entries_at + len(entries)
    storage_at = _aligned(names_at + len(names), _FILE_ALIGNMENT)
    segments = entries_at, len(entries), names_at, len(names), storage_at, storage_size
    header = _HEADER.pack(b"IRPA", 0, 0, _HEADER.size, 0, 0, len(sizes), *segments)

    with path.open("wb") as file:
        file.write((header.ljust(entries_at, b"\0") + entries + names).ljust(storage_at, b"\0"))
        pieces = filter(None, contents)
        piece = memoryview(b"")
        for key, size in sizes.items():
            missing = size
            while missing:
                piece = piece or next(pieces, piece)
                if not piece:
                    raise ValueError(f"{key} does not have the {size} bytes that were declared")
                written = file.write(piece[:missing])
                missing -= written
                piece = piece[written:]
            file.write(bytes(-size % _DATA_ALIGNMENT))
        if piece or any(pieces):
            raise ValueError("the tensors have more bytes than were declared")
        file.write(bytes(-file.tell() % _FILE_ALIGNMENT))


def mapped(path: Path, writable: bool = False) -> dict[str, torch.Tensor]:
    """Views each entry's bytes in place. What is written to `writable` ones goes to the file."""
    index = iree.ParameterIndex()
    index.load(str(path))  # It maps the file too, and reads only the table of entries.
    whole = map_file(path, writable)
    return {key: whole[entry.file_storage[1] :][: entry.length] for key, entry in index.items()}


def _aligned(offset: int, alignment: int) -> int:
    return offset + -offset % alignment
