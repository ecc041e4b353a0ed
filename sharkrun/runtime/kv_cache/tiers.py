"""Carries out the scheduler's page transfers, between the device, host memory and the disk."""

import itertools
from collections.abc import Sequence
from operator import itemgetter

from sharkrun.runtime.kv_cache.device_pages import DevicePages
from sharkrun.runtime.kv_cache.disk_pages import DiskPages
from sharkrun.scheduling import Location, Transfer

_MAX_BATCH_BYTES = 64 << 20


class Tiers:
    """The three places that a page's contents can be in. The host's pages are plain bytes."""

    def __init__(self, device: DevicePages, disk: DiskPages | None) -> None:
        self.device = device
        self.disk = disk
        self._copiers = device.new_copiers()
        self._host: dict[int, bytes] = {}

    def transfer(self, transfers: Sequence[Transfer]) -> None:
        """Does the transfers in batches, with the effect of doing them in order."""
        for batch in independent_batches(transfers):
            ends = itertools.accumulate(map(self._num_bytes, batch))
            pieces = [end // _MAX_BATCH_BYTES for end in ends]
            for _, piece in itertools.groupby(zip(pieces, batch, strict=True), itemgetter(0)):
                self._transfer_batch([transfer for _, transfer in piece])

    def _num_bytes(self, transfer: Transfer) -> int:
        pages = [place.page for place in transfer if place.tier == "device"]
        return self.device.page_bytes(pages[0]) if pages else 0

    def _transfer_batch(self, batch: Sequence[Transfer]) -> None:
        writes = []
        copies = []
        # A device page and where it goes. With no page, a page on disk is only marked as used.
        outgoing: list[tuple[int | None, Location]] = []
        for source, destination in batch:
            if source.tier == "host":
                writes.append((destination.page, self._host[source.page]))
            elif destination.tier == "device":
                copies.append((source.page, destination.page))
            elif destination.tier == "host" or self._should_save(source, destination):
                outgoing.append((source.page, destination))
            else:
                outgoing.append((None, destination))

        reads = [page for page, _ in outgoing if page is not None]
        contents = iter(self.device.copy(self._copiers, writes, copies, reads))
        for page, destination in outgoing:
            if destination.tier == "host":
                self._host[destination.page] = next(contents)
            elif self.disk and page is None:
                self.disk.touch(destination.page)
            elif self.disk:
                self.disk.save(destination.page, next(contents))

    def _should_save(self, source: Location, on_disk: Location) -> bool:
        return source.tier == "device" and self.disk is not None and self.disk.wants(on_disk.page)


def independent_batches(transfers: Sequence[Transfer]) -> list[list[Transfer]]:
    """Groups transfers so that those in a batch can run in any order.

    A transfer goes in the first batch after the last write of its source, and after the last read
    or write of its destination.
    """
    batches: list[list[Transfer]] = []
    readable_from: dict[Location, int] = {}  # The index of a batch.
    writable_from: dict[Location, int] = {}
    for transfer in transfers:
        source, destination = transfer
        index = max(readable_from.get(source, 0), writable_from.get(destination, 0))
        writable_from[source] = max(writable_from.get(source, 0), index + 1)
        readable_from[destination] = index + 1
        writable_from[destination] = index + 1
        if index == len(batches):
            batches.append([])
        batches[index].append(transfer)
    return batches
