"""The memory and cores that this process may use, inside a container too."""

import ctypes
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

# For cgroup versions 2 and 1: the limit, the usage, and the part of it that can be dropped.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def free_memory(root: Path = Path("/")) -> int:
    """Returns the bytes that are available, within the cgroups' limits."""
    free = psutil.virtual_memory().available
    for group in _cgroups(root, "memory"):
        for limit_file, usage_file, droppable in _MEMORY_FILES:
            limit = _read(group / limit_file)
            usage = _read(group / usage_file)
            if limit.isdigit() and usage.isdigit():
                stats = dict(row.split() for row in _read(group / "memory.stat").splitlines())
                free = min(free, int(limit) - int(usage) + int(stats.get(droppable, 0)))
    return max(free, 0)


def release_freed_memory() -> None:
    """Has glibc give the system the memory that this process has freed. It otherwise keeps much."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))


def num_cores(root: Path = Path("/")) -> int:
    """Counts the physical cores, within the affinity mask and the cgroups' quotas."""
    cores = num_allowed_cores(root) or psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    for group in _cgroups(root, "cpu"):
        version_1 = [_read(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        quota, period = _read(group / "cpu.max").split() or version_1
        if quota.isdigit():
            cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def num_allowed_cores(root: Path = Path("/")) -> int | None:
    """Counts the physical cores that have a thread in the affinity mask, if Linux lists them."""
    if not hasattr(os, "sched_getaffinity"):
        return None
    cpus = root / "sys/devices/system/cpu"
    cores = {_read(cpus / f"cpu{n}/topology/thread_siblings_list") for n in os.sched_getaffinity(0)}
    return None if "" in cores else len(cores)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yields this process's cgroup and its ancestors, since any of them may hold the limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / each for each in (own, *own.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
