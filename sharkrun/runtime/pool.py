"""How large the pool of pages may be."""

from sharkrun.errors import SharkrunError
from sharkrun.runtime.bundle import WEIGHTS
from sharkrun.runtime.device import ELEMENT_BYTES
from sharkrun.runtime.manifest import Manifest
from sharkrun.runtime.options import EngineOptions

DEFAULT_FRACTION = 0.8
CPU_CAP = 4 << 30
GPU_POOL = 1 << 30  # IREE cannot report a card's free memory.
_MIN_DISK_PAGES = 32
_MAX_PAGES = 2**31 - 1
# GPU kernels index a buffer with 32 bits, and Vulkan promises a range of only 128 MiB.
_MAX_BUFFER_BYTES = {"cuda": 2**31 - 1, "hip": 2**31 - 1, "vulkan": 2**27}


def page_bytes(manifest: Manifest) -> int:
    return sum(buffer.page_elements for buffer in manifest.cache) * ELEMENT_BYTES[manifest.kv]


def count_pages(manifest: Manifest, pages: int | None, fraction: float | None, free: int) -> int:
    """Checks the number of pages asked for, or chooses one. `free` is the host's memory."""
    family, size = manifest.target.partition(":")[0], page_bytes(manifest)
    if family == "cpu":
        room = max(free - manifest.files[WEIGHTS].size, 0)
        most, why = min(room // size, _MAX_PAGES), f"{room >> 20} MiB are free beside the weights"
        wanted = min(room * DEFAULT_FRACTION, CPU_CAP) if fraction is None else room * fraction
    elif fraction is not None:
        raise SharkrunError("a GPU's free memory is not known: size its pool with --pages")
    else:
        widest = max(buffer.page_elements for buffer in manifest.cache) * ELEMENT_BYTES[manifest.kv]
        most, why = _MAX_BUFFER_BYTES[family] // widest, f"that fills a {family} buffer"
        wanted = GPU_POOL
    if pages is None:
        pages = min(int(wanted // size), most)
        if not pages:
            raise SharkrunError(
                f"no room for a page of {size >> 10} KiB, as {why}: "
                "raise --memory-fraction, free some memory, or use smaller weights"
            )
    if pages > most:
        raise SharkrunError(f"{pages} pages do not fit: the most is {most}, as {why}")
    return pages


def count_host_pages(manifest: Manifest, options: EngineOptions, num_pages: int, free: int) -> int:
    """Swapping gets as many as the pool has, within half of the memory left, unless told."""
    size = page_bytes(manifest)
    if manifest.target.startswith("cpu"):
        free -= manifest.files[WEIGHTS].size + num_pages * size
    most = max(free, 0) // size
    if options.host_pages is None:
        return min(num_pages, most // 2) if options.preempt == "swap" else 0
    if options.host_pages > most:
        raise SharkrunError(f"{options.host_pages} host pages do not fit: there is room for {most}")
    return options.host_pages


def check_disk_cap(manifest: Manifest, max_bytes: int) -> None:
    least = _MIN_DISK_PAGES * page_bytes(manifest)
    if max_bytes < least:
        raise SharkrunError(
            f"--disk-cache-gb must hold {_MIN_DISK_PAGES} pages: give at least {least / 2**30:.2g}"
        )
