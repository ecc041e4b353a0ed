"""Files that are mapped into memory, whose pages can be given back after use."""

import mmap
import warnings
import weakref
from pathlib import Path

import torch

_NEIGHBOURHOOD = 2 << 20  # Bytes.
# The address of each file that is mapped.
_mappings: weakref.WeakKeyDictionary[mmap.mmap, int] = weakref.WeakKeyDictionary()


def map_file(path: Path, writable: bool) -> torch.Tensor:
    """Views a file's bytes. If it is `writable`, what is written to them goes to the file."""
    with path.open("r+b" if writable else "rb") as file:
        access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
        mapping = mmap.mmap(file.fileno(), 0, access=access)
    with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors.
        whole = torch.frombuffer(mapping, dtype=torch.uint8)
    _mappings[mapping] = whole.data_ptr()
    return whole


def release(tensor: torch.Tensor) -> None:
    """Gives back the memory of a contiguous tensor that views a mapped file, and of no other.

    The tensor stays valid: its pages are read again if they are used again.
    """
    for mapping, address in list(_mappings.items()):
        offset = tensor.data_ptr() - address
        if 0 <= offset < len(mapping):
            # Linux maps a page's neighbours with it, also those that were released before.
            start = max(offset - _NEIGHBOURHOOD, 0) // mmap.PAGESIZE * mmap.PAGESIZE
            length = offset - start + tensor.nbytes + _NEIGHBOURHOOD
            mapping.madvise(mmap.MADV_DONTNEED, start, length)
