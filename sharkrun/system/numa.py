"""Spreads the memory that worker threads touch over the NUMA nodes of the allowed cores.

Any worker may read any weight, so no node is the right home for one. Interleaved pages use every
node's bandwidth. See set_mempolicy(2): a policy belongs to a thread, and new threads inherit it.
"""

import ctypes
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from sharkrun.system import cpu

_SET_POLICY_CALL = {"x86_64": 238, "aarch64": 237}
_GET_POLICY_CALL = {"x86_64": 239, "aarch64": 236}
_DEFAULT = 0
_INTERLEAVE = 3
_MASK_BITS = 1024  # Linux's limit on the number of nodes.


def allowed_nodes(root: Path = Path("/")) -> set[int]:
    """Returns the nodes that have a core in the affinity mask, if Linux lists them."""
    if not hasattr(os, "sched_getaffinity"):
        return set()
    cpus = root / "sys/devices/system/cpu"
    links = (link for n in os.sched_getaffinity(0) for link in cpus.glob(f"cpu{n}/node[0-9]*"))
    return {int(link.name.removeprefix("node")) for link in links}


@contextmanager
def interleaving(nodes: Collection[int]) -> Iterator[None]:
    """Threads that start in the `with` body interleave their new pages, if there are several nodes.

    It changes nothing if the user has set a policy, as with numactl, or if a container forbids it.
    """
    is_changed = len(nodes) > 1 and _has_default_policy() and _set_policy(_INTERLEAVE, nodes)
    try:
        yield
    finally:
        if is_changed:
            _set_policy(_DEFAULT, ())


def _has_default_policy() -> bool:
    mode = ctypes.c_int()
    is_known = _call(_GET_POLICY_CALL, ctypes.addressof(mode), 0, 0, 0, 0)
    return is_known and mode.value == _DEFAULT


def _set_policy(mode: int, nodes: Collection[int]) -> bool:
    bits = sum(1 << node for node in nodes).to_bytes(_MASK_BITS // 8, "little")
    mask = ctypes.create_string_buffer(bits)
    # Linux reads one bit fewer than it is told.
    return _call(_SET_POLICY_CALL, mode, ctypes.addressof(mask), _MASK_BITS + 1)


def _call(numbers: dict[str, int], *arguments: int) -> bool:
    """Makes a system call that libc does not wrap, and returns whether it succeeded."""
    number = numbers[cpu.architecture()]
    return ctypes.CDLL(None).syscall(*map(ctypes.c_long, (number, *arguments))) == 0
