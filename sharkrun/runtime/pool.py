"""How large the pool of pages and a step may be."""

from sharkrun.errors import SharkrunError
from sharkrun.runtime.bundle import WEIGHTS
from sharkrun.runtime.card_memory import Room
from sharkrun.runtime.device import ELEMENT_BYTES
from sharkrun.runtime.manifest import Manifest
from sharkrun.runtime.options import EngineOptions

DEFAULT_FRACTION = 0.8
HOST_CAP = 4 << 30
_HOST_BUDGET, _CARD_BUDGET = 256, 2048
_MIN_DISK_PAGES = 32
_MAX_PAGES = 2**31 - 1


def page_bytes(manifest: Manifest) -> int:
    return sum(buffer.page_elements for buffer in manifest.cache) * ELEMENT_BYTES[manifest.kv]


def token_budget(manifest: Manifest, asked: int | None, room: Room) -> int:
    """Every token of a step may want its logits, which have to fit one buffer."""
    row = 4 * manifest.vocab_size
    if asked is None:
        affordable = max(_beside_weights(manifest, room) // (16 * row), _HOST_BUDGET)
        return min(
            _HOST_BUDGET if room.is_host else _CARD_BUDGET, affordable, room.max_buffer // row
        )
    if asked * row > room.max_buffer:
        raise SharkrunError(
            f"this device allows a --token-budget of {room.max_buffer // row} at most"
        )
    return asked


def count_pages(manifest: Manifest, options: EngineOptions, room: Room) -> int:
    """Checks the number of pages asked for, or chooses one."""
    pages, fraction, size = options.pages, options.memory_fraction, page_bytes(manifest)
    left = _beside_weights(manifest, room)
    if not room.is_host:  # The logits, and selection's copy of them, dwarf the other activations.
        left = max(
            left - 8 * manifest.vocab_size * token_budget(manifest, options.token_budget, room), 0
        )
    most, why = min(left // size, _MAX_PAGES), f"{left >> 20} MiB are free beside the model"
    widest = max(buffer.page_elements for buffer in manifest.cache) * ELEMENT_BYTES[manifest.kv]
    if room.max_buffer // widest < most:
        most, why = (
            room.max_buffer // widest,
            "that fills the device's largest buffer in each layer",
        )
    if pages is None:
        wanted = left * (DEFAULT_FRACTION if fraction is None else fraction)
        is_capped = fraction is None and room.is_host
        pages = min(int(min(wanted, HOST_CAP) if is_capped else wanted) // size, most)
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
    most = max(free, 0) // page_bytes(manifest)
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


def _beside_weights(manifest: Manifest, room: Room) -> int:
    weights = manifest.files[WEIGHTS].size
    if weights > room.free:
        raise SharkrunError(
            f"the weights take {weights >> 20} MiB, and the device has {room.free >> 20} MiB free: "
            "free some memory, or export with smaller --weights"
        )
    return room.free - weights
