"""The contents of pages on the device, in host memory and on disk, and moving them."""

import hashlib
from collections.abc import Callable
from functools import partial

from sharkrun.runtime.bundle import VMFB, WEIGHTS, Bundle, record, sibling
from sharkrun.runtime.device import ELEMENT_BYTES, Device
from sharkrun.runtime.disk import DiskCache
from sharkrun.runtime.worker import Worker
from sharkrun.scheduling import Load, Transfer

_MAX_UNWRITTEN_BYTES = 256 << 20  # Past it, pages are not saved: a slow disk never blocks a step.
_MAX_WAITING_JOBS = 1 << 16


class DevicePages:
    def __init__(self, device: Device, bundle: Bundle, num_pages: int) -> None:
        self._device, kind, buffers = device, bundle.manifest.kv, bundle.manifest.cache
        self.buffers = [device.allocate((num_pages, each.page_elements), kind) for each in buffers]
        self._sizes = [each.page_elements * ELEMENT_BYTES[kind] for each in buffers]
        self.page_bytes = sum(self._sizes)

    def read(self, page: int) -> bytes:
        parts = zip(self.buffers, self._sizes, strict=True)
        return self._device.read([(buffer, page * size, size) for buffer, size in parts])

    def write(self, page: int, data: bytes) -> None:
        parts = zip(self.buffers, self._sizes, strict=True)
        self._device.write([(buffer, page * size, size) for buffer, size in parts], data)


class DiskPages:
    """Reads and writes on threads of its own."""

    def __init__(
        self, cache: DiskCache, bundle: Bundle, device: Device, pages: DevicePages
    ) -> None:
        self._cache, self._pages = cache, pages
        # The VMFB stands for the kernels, and for the cache's type and layout.
        described = bundle.manifest.files[VMFB].sha256, device.names
        self._namespace = self._hash_weights(bundle) + repr(described).encode()
        self._unwritten: dict[bytes, bytes] = {}
        self._reader, self._writer = Worker("sharkrun-disk-read"), Worker("sharkrun-disk-write")

    def save(self, page: int, key: bytes) -> None:
        key, size = self._key(key), self._pages.page_bytes
        if key not in self._unwritten and len(self._unwritten) * size < _MAX_UNWRITTEN_BYTES:
            self._unwritten[key] = self._pages.read(page)
            self._writer.submit(partial(self._write, key))

    def touch(self, key: bytes) -> None:
        if self._writer.num_waiting < _MAX_WAITING_JOBS:
            self._writer.submit(lambda: self._cache.touch(self._key(key)))

    def start(self, load: Load, done: Callable[[Load, int], None]) -> None:
        self._reader.submit(partial(self._load, load, done))

    def close(self) -> None:
        self._reader.close()
        self._writer.close()

    def _key(self, key: bytes) -> bytes:
        return hashlib.sha256(self._namespace + key).digest()

    def _write(self, key: bytes) -> None:
        self._cache.write(key, self._unwritten[key])
        del self._unwritten[key]

    def _load(self, load: Load, done: Callable[[Load, int], None]) -> None:
        """The load holds its pages, so no step that runs meanwhile touches them."""
        count = 0
        try:
            for source, destination in load.transfers:
                key = self._key(source.page)
                data = self._unwritten.get(key) or self._cache.read(key, self._pages.page_bytes)
                if data is None:
                    break
                self._pages.write(destination.page, data)
                count += 1
        finally:
            done(load, count)

    def _hash_weights(self, bundle: Bundle) -> bytes:
        """Of the file as it is now, whatever the manifest says; remembered until it changes."""
        path = sibling(bundle.path, WEIGHTS)
        now = path.stat()
        identity = bundle.manifest.bundle_id, now.st_ino, now.st_mtime_ns, now.st_ctime_ns
        key = hashlib.sha256(repr(identity).encode()).digest()
        digest = self._cache.read(key, 32)
        if digest is None:
            digest = bytes.fromhex(record(path).sha256)
            self._cache.write(key, digest)
        return digest


class Tiers:
    def __init__(self, device: DevicePages, disk: DiskPages | None) -> None:
        self.device, self.disk = device, disk
        self._host: dict[int, bytes] = {}

    def transfer(self, transfer: Transfer) -> None:
        source, destination = transfer
        if destination.tier == "disk":
            assert self.disk
            if source == destination:
                self.disk.touch(destination.page)
            else:
                self.disk.save(source.page, destination.page)
        elif destination.tier == "host":
            self._host[destination.page] = self.device.read(source.page)
        elif source.tier == "host":
            self.device.write(destination.page, self._host[source.page])
        else:
            self.device.write(destination.page, self.device.read(source.page))
