"""Saves pages to the disk cache and loads them back, in the background."""

import hashlib
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from sharkrun.bundle.files import VMFB
from sharkrun.bundle.manifest import Manifest
from sharkrun.errors import SharkrunError
from sharkrun.runtime.kv_cache.device_pages import DevicePages
from sharkrun.runtime.kv_cache.disk import DiskCache
from sharkrun.scheduling import Load, Transfer
from sharkrun.system.held_file import HeldFile
from sharkrun.system.serial_executor import SerialExecutor

_MAX_UNWRITTEN_BYTES = 256 << 20  # Past it, pages are not saved: a slow disk never blocks a step.
_MAX_WAITING_JOBS = 1 << 16


class DiskTier(NamedTuple):
    cache: DiskCache
    weights_hash: bytes
    max_load_seconds: float  # A load then ends early, and the rest of its pages are computed.


def hash_weights(weights: HeldFile, manifest: Manifest, cache: DiskCache) -> bytes:
    """Hashes the weights, which may not be the manifest's. The cache remembers it for the file."""
    stamp = weights.stamp
    version = manifest.bundle_id, stamp.inode, stamp.modified_ns, stamp.changed_ns
    key = hashlib.sha256(repr(version).encode()).digest()
    digest = cache.read(key, 32)
    if digest is None:
        digest = bytes.fromhex(weights.hash())
        if weights.may_have_changed:
            raise SharkrunError(f"{weights.path} changed while it was being read: start again")
        cache.write(key, digest)
    weights.expect(digest.hex())
    return digest


class DiskPages:
    """One bundle's pages in a `DiskCache`. One thread reads them, and another writes."""

    def __init__(
        self, tier: DiskTier, manifest: Manifest, identity: str, pages: DevicePages
    ) -> None:
        """`identity` describes the device, whose arithmetic may differ from another's."""
        self._cache = tier.cache
        self._max_load_seconds = tier.max_load_seconds
        self._pages = pages
        self._copiers = pages.new_copiers()  # The reader's.
        # The VMFB stands for the kernels, and for the cache's type and layout.
        described = manifest.files[VMFB].sha256, identity
        self._namespace = tier.weights_hash + repr(described).encode()
        self._unwritten: dict[bytes, bytes] = {}  # By key. Loads find these too.
        self._queued_bytes = 0  # Since the start, like the next. One thread adds to each.
        self._written_bytes = 0
        self._reader = SerialExecutor("sharkrun-disk-read")
        self._writer = SerialExecutor("sharkrun-disk-write")

    def wants(self, page_hash: bytes) -> bool:
        """Says whether to `save` a page: not if it is already queued, or too much else is."""
        has_room = self._queued_bytes - self._written_bytes < _MAX_UNWRITTEN_BYTES
        return has_room and self._key(page_hash) not in self._unwritten

    def save(self, page_hash: bytes, data: bytes) -> None:
        key = self._key(page_hash)
        self._unwritten[key] = data
        self._queued_bytes += len(data)
        self._writer.submit(partial(self._write, key))

    def touch(self, page_hash: bytes) -> None:
        """Marks a page as just used."""
        if self._writer.num_waiting < _MAX_WAITING_JOBS:
            self._writer.submit(lambda: self._cache.touch(self._key(page_hash)))

    def start_load(self, load: Load, done: Callable[[Load, int], None]) -> None:
        """Queues a load. The reader's thread calls `done` with the number of pages found."""
        self._reader.submit(partial(self._load, load, done))

    def wait_for_loads(self) -> None:
        self._reader.submit(lambda: None).result()

    def close(self) -> None:
        """Waits for the reads and writes that are queued."""
        self._reader.close()
        self._writer.close()

    def _key(self, page_hash: bytes) -> bytes:
        return hashlib.sha256(self._namespace + page_hash).digest()

    def _write(self, key: bytes) -> None:
        self._cache.write(key, self._unwritten[key])
        self._written_bytes += len(self._unwritten.pop(key))

    def _load(self, load: Load, done: Callable[[Load, int], None]) -> None:
        # The load holds its pages, so no step that runs meanwhile touches them.
        count = 0
        deadline = time.monotonic() + self._max_load_seconds
        try:
            if load.last_only:
                for number in range(len(load.transfers), 0, -1):
                    if self._read(load.transfers[number - 1]):
                        count = number
                    if count or time.monotonic() > deadline:
                        break
            else:
                for transfer in load.transfers:
                    if not self._read(transfer):
                        break
                    count += 1
                    if time.monotonic() > deadline:
                        break
        finally:
            done(load, count)

    def _read(self, transfer: Transfer) -> bool:
        """Reads one page to the device. False, with the page untouched, if it is not there."""
        key = self._key(transfer.source.page)
        page = transfer.destination.page
        data = self._unwritten.get(key) or self._cache.read(key, self._pages.page_bytes(page))
        if data is not None:
            self._pages.copy(self._copiers, writes=[(page, data)])
        return data is not None
