"""Lets each kernel of a CUDA graph start before the one ahead of it has ended.

CUDA calls this programmatic dependent launch. The later kernel starts loading its weights, and then
waits in `griddepcontrol.wait` for the earlier one's results. It is asked for on the graph's edges.

IREE builds a graph and instantiates it without showing it to us. So `drivers` hands IREE the
`cuGetProcAddress` below, whose `cuGraphInstantiate` changes the edges first.
"""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from sharkrun.runtime.devices.cuda import LIBRARY

# Types and values from cuda.h, at the version of the API that IREE asks for: 11.3.
_GetProcAddress = CFUNCTYPE(c_int, c_char_p, POINTER(c_void_p), c_int, c_uint64)
_Instantiate = CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p, c_void_p, c_size_t)
_KERNEL_NODE = 0
_PROGRAMMATIC_EDGE = bytes([1, 0, 1, 0, 0, 0, 0, 0])  # A CUgraphEdgeData: its ports, and its type.

_is_overlapping = ContextVar("is_overlapping", default=False)


def can_overlap(vmfb: bytes) -> bool:
    """Says whether every kernel of a VMFB waits by itself for the one before it."""
    _, *kernels = vmfb.split(b".visible .entry ")
    return bool(kernels) and all(b"griddepcontrol.wait;" in kernel for kernel in kernels)


@contextmanager
def overlapping_kernels() -> Iterator[None]:
    """Applies to the graphs whose command buffers this thread ends in the `with` body."""
    token = _is_overlapping.set(True)
    try:
        yield
    finally:
        _is_overlapping.reset(token)


@functools.cache
def get_proc_address() -> Any:
    """Returns the C function that stands in for the driver's `cuGetProcAddress`."""
    driver = ctypes.CDLL(LIBRARY)
    original = _GetProcAddress(("cuGetProcAddress", driver))
    has_edge_types = hasattr(driver, "cuGraphAddDependencies_v2")  # From CUDA 12.3 on.

    def look_up(name: bytes, address: Any, version: int, flags: int) -> int:
        status: int = original(name, address, version, flags)
        if name == b"cuGetProcAddress":  # IREE looks this up too, and uses that from then on.
            address[0] = ctypes.cast(get_proc_address(), c_void_p)
        if name == b"cuGraphInstantiate" and has_edge_types and not status:
            address[0] = ctypes.cast(_wrap_instantiate(address[0]), c_void_p)
        return status

    return _GetProcAddress(look_up)


@functools.cache  # This also keeps the C function alive.
def _wrap_instantiate(address: int) -> Any:
    driver = ctypes.PyDLL(LIBRARY)  # The calls are too quick to drop the GIL for.
    original = _Instantiate(address)

    def instantiate(result: int, graph: int, *rest: int) -> int:
        status = _retype_edges(driver, c_void_p(graph)) if _is_overlapping.get() else 0
        return status or original(result, graph, *rest)

    return _Instantiate(instantiate)


def _retype_edges(driver: ctypes.CDLL, graph: c_void_p) -> int:
    """Makes each edge between two kernels a programmatic one. Returns CUDA's status."""
    count = c_size_t()
    driver.cuGraphGetEdges(graph, None, None, byref(count))
    if not count.value:  # The driver refuses empty arrays.
        return 0
    sources = (c_void_p * count.value)()
    targets = (c_void_p * count.value)()
    if status := driver.cuGraphGetEdges(graph, sources, targets, byref(count)):
        return int(status)

    @functools.cache
    def is_kernel(node: int) -> bool:
        kind = c_int(-1)
        driver.cuGraphNodeGetType(c_void_p(node), byref(kind))
        return kind.value == _KERNEL_NODE

    edges = [edge for edge in zip(sources, targets, strict=True) if all(map(is_kernel, edge))]
    if not edges:
        return 0
    ends = [(c_void_p * len(edges))(*nodes) for nodes in zip(*edges, strict=True)]
    count = c_size_t(len(edges))
    if status := driver.cuGraphRemoveDependencies(graph, *ends, count):
        return int(status)
    return int(
        driver.cuGraphAddDependencies_v2(graph, *ends, _PROGRAMMATIC_EDGE * len(edges), count)
    )
