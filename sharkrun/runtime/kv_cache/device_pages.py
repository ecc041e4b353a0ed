"""The KV cache's buffers on the devices, and copying whole pages of them."""

from collections.abc import Sequence
from typing import NamedTuple

from sharkrun.bundle.manifest import Manifest
from sharkrun.runtime.devices.copies import Bytes, Copier, Span
from sharkrun.runtime.devices.device import ELEMENT_BYTES, Device, DeviceArray
from sharkrun.scheduling.cache_specs import FULL


class _Part(NamedTuple):
    """A buffer, and the bytes of a page on the host that are its row."""

    buffer: DeviceArray
    device: int
    start: int
    stop: int


class DevicePages:
    """The pools of pages. A page is the same row of each of its pool's buffers, on any device.

    The full pool's pages come first, and those of the side pool, of window pages or state slots,
    are numbered after them. On the host, a page is its rows one after another.
    """

    def __init__(
        self, devices: Sequence[Device], manifest: Manifest, num_pages: int, num_side: int
    ) -> None:
        self._devices = devices
        self._num_pages = num_pages
        self.buffers: list[DeviceArray] = []
        self._full: list[_Part] = []
        self._side: list[_Part] = []
        for each in manifest.paged_buffers:
            parts, num_rows = (
                (self._full, num_pages) if each.pool == FULL else (self._side, num_side)
            )
            buffer = devices[each.device].allocate((num_rows, each.page_elements), each.element)
            self.buffers.append(buffer)
            start = parts[-1].stop if parts else 0
            size = each.page_elements * ELEMENT_BYTES[each.element]
            parts.append(_Part(buffer, each.device, start, start + size))

    def page_bytes(self, page: int) -> int:
        return self._parts(page)[-1].stop

    def new_copiers(self) -> list[Copier]:
        """Makes a copier for each device. Every thread that calls `copy` needs its own."""
        return [Copier(device) for device in self._devices]

    def copy(
        self,
        copiers: Sequence[Copier],
        writes: Sequence[tuple[int, bytes]] = (),
        copies: Sequence[tuple[int, int]] = (),
        reads: Sequence[int] = (),
    ) -> list[bytes]:
        """Writes, copies and reads whole pages, in any order. Returns the pages that were read."""
        rows: dict[tuple[int, int], Bytes] = {}  # By page, and by where the row starts in it.
        for device, copier in enumerate(copiers):
            row_writes = [
                (self._row(page, part), memoryview(data)[part.start : part.stop])
                for page, data in writes
                for part in self._parts_on(device, page)
            ]
            row_copies = [
                (self._row(source, part), self._row(destination, part))
                for source, destination in copies
                for part in self._parts_on(device, source)
            ]
            wanted = [(page, part) for page in reads for part in self._parts_on(device, page)]
            row_reads = [self._row(page, part) for page, part in wanted]
            contents = copier.copy(row_writes, row_copies, row_reads)
            for (page, part), data in zip(wanted, contents, strict=True):
                rows[page, part.start] = data
        return [
            b"".join(rows[page, part.start].data for part in self._parts(page)) for page in reads
        ]

    def _parts(self, page: int) -> list[_Part]:
        return self._full if page < self._num_pages else self._side

    def _parts_on(self, device: int, page: int) -> list[_Part]:
        return [part for part in self._parts(page) if part.device == device]

    def _row(self, page: int, part: _Part) -> Span:
        row = page if page < self._num_pages else page - self._num_pages
        size = part.stop - part.start
        return part.buffer, row * size, size
