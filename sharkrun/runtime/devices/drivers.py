"""Creates IREE's drivers, and loads the vendor's library that each one needs.

IREE opens `libcuda.so` and `libamdhip64.so`. Those names belong to development packages: many
machines have only the versioned library, and the CUDA toolkit's `libcuda.so` is a stub. So we first
load an alias: an empty library that has IREE's name as its SONAME, and depends on the real one.
The loader then answers IREE with the alias, and finds each symbol in the dependency. The one
exception is CUDA's `cuGetProcAddress`, for which see `cuda_graphs`.
"""

import ctypes
import functools
import os
import struct
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import iree.runtime as iree

from sharkrun.runtime.devices import cuda, cuda_graphs
from sharkrun.system import cpu
from sharkrun.system.descriptors import memory_file

# For each driver, the name that IREE opens, and the libraries that may serve, the best first.
_LIBRARIES = {
    "cuda": ("libcuda.so", [cuda.LIBRARY]),
    "hip": ("libamdhip64.so", ["libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6"]),
}
_ELF_MACHINES = {"x86_64": 62, "aarch64": 183}
_ELF_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_DYNAMIC_ENTRY = struct.Struct("<QQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_GLOBAL_FUNCTION = 0x12
_SHN_ABS = 0xFFF1
_ET_DYN = 3
_PT_LOAD = 1
_PT_DYNAMIC = 2
_PT_GNU_STACK = 0x6474E551
_READ_WRITE = 6
_DT_NULL = 0
_DT_NEEDED = 1
_DT_HASH = 4
_DT_STRTAB = 5
_DT_SYMTAB = 6
_DT_STRSZ = 10
_DT_SYMENT = 11
_DT_SONAME = 14


class NotInstalledError(RuntimeError):
    """The machine has no such driver, as opposed to one that fails."""


def open_driver(name: str) -> iree.HalDriver:
    """Creates a new driver. It fails with the exceptions that IREE's own errors become."""
    if name not in iree.query_available_drivers():
        raise NotInstalledError(f"this build of IREE has no {name} driver")
    user_chose_library = name == "hip" and os.environ.get("IREE_HIP_DYLIB_PATH")
    if name in _LIBRARIES and sys.platform == "linux" and not user_chose_library:
        _load_library(name)
    if name == "cuda":
        iree.flags.parse_flags("--cuda_use_streams=false")  # See `Device.binding_capacity`.
    return iree._binding.create_hal_driver(name)  # noqa: SLF001, RUF100 (`get_driver` caches)


@functools.cache
def _load_library(driver: str) -> None:
    wanted, candidates = _LIBRARIES[driver]
    for library in candidates:
        try:
            loaded = ctypes.CDLL(library)
        except OSError as error:
            # If the error names another file, the library is there and lacks a dependency.
            if not str(error).startswith(f"{library}: cannot open shared object file"):
                raise RuntimeError(f"cannot load {library}: {error}") from error
            continue
        if library != wanted:
            replaced = {}
            if driver == "cuda" and hasattr(loaded, "cuGetProcAddress"):  # Else IREE refuses it.
                replaced["cuGetProcAddress"] = cuda_graphs.get_proc_address()
            with suppress(OSError):  # With no /proc, say. IREE then looks for its own name.
                _load_from_memory(alias_library(wanted, library, cpu.architecture(), replaced))
        return
    raise NotInstalledError(f"{candidates[0]} is not on the library path")


def _load_from_memory(library: bytes) -> None:
    descriptor = memory_file("sharkrun-driver-alias")
    # The file stays open: the loader would take a later file with the same number for this one.
    os.write(descriptor, library)
    ctypes.CDLL(f"/proc/self/fd/{descriptor}")


def alias_library(
    name: str, dependency: str, architecture: str, functions: Mapping[str, Any] | None = None
) -> bytes:
    """Builds a 64-bit ELF library with this SONAME, one dependency, and no code.

    Its only symbols are the absolute addresses of these C functions of this process. It is one
    segment: the headers, the symbols, a hash table, the strings, the dynamic section.
    """
    num_segments = 3
    symbols = bytes(_SYMBOL.size)  # The first is null.
    strings = f"\0{name}\0{dependency}\0".encode()
    for symbol, function in (functions or {}).items():
        address = ctypes.cast(function, ctypes.c_void_p).value
        symbols += _SYMBOL.pack(len(strings), _GLOBAL_FUNCTION, 0, _SHN_ABS, address, 0)
        strings += f"{symbol}\0".encode()
    # There is one bucket. It starts at the last symbol, and each symbol leads to the one before.
    count = len(symbols) // _SYMBOL.size
    hashes = struct.pack(f"<{3 + count}I", 1, count, count - 1, 0, *range(count - 1))
    strings += bytes(-(len(hashes) + len(strings)) % 8)
    symbols_at = _ELF_HEADER.size + num_segments * _SEGMENT.size
    hashes_at = symbols_at + len(symbols)
    strings_at = hashes_at + len(hashes)
    dynamic_at = strings_at + len(strings)
    entries = {
        _DT_SONAME: 1,
        _DT_NEEDED: len(name) + 2,
        _DT_SYMTAB: symbols_at,
        _DT_SYMENT: _SYMBOL.size,
        _DT_HASH: hashes_at,
        _DT_STRTAB: strings_at,
        _DT_STRSZ: len(strings),
        _DT_NULL: 0,
    }
    dynamic = b"".join(_DYNAMIC_ENTRY.pack(*entry) for entry in entries.items())
    segments = [
        _segment(_PT_LOAD, 0, dynamic_at + len(dynamic), alignment=1 << 16),  # Any page size.
        _segment(_PT_DYNAMIC, dynamic_at, len(dynamic), alignment=8),
        _segment(_PT_GNU_STACK, 0, 0, alignment=16),  # Or it would ask for an executable stack.
    ]
    header = _elf_header(architecture, num_segments)
    return b"".join([header, *segments, symbols, hashes, strings, dynamic])


def _elf_header(architecture: str, num_segments: int) -> bytes:
    return _ELF_HEADER.pack(
        b"\x7fELF\2\1\1",  # 64 bits, little-endian, version 1.
        _ET_DYN,
        _ELF_MACHINES[architecture],
        1,  # The version again.
        0,  # No entry point.
        _ELF_HEADER.size,  # The segments' headers follow this one.
        0,  # No section table.
        0,  # No flags.
        _ELF_HEADER.size,
        _SEGMENT.size,
        num_segments,
        *(0, 0, 0),  # The section table's entry size, length and names.
    )


def _segment(kind: int, start: int, size: int, alignment: int) -> bytes:
    """Packs a program header, whose place and size are the same in the file and in memory."""
    return _SEGMENT.pack(kind, _READ_WRITE, start, start, start, size, size, alignment)
