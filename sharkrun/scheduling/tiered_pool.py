"""A pool of pages on the device, with a second on the host that its evictions move to."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from sharkrun.scheduling.page_pool import PagePool
from sharkrun.scheduling.tasks import Location, Stats, Transfer

Tier = Literal["device", "host"]


class PoolSize(NamedTuple):
    device: int
    host: int


_NO_OFFSET = PoolSize(0, 0)


class TieredPool:
    """Allocates and finds pages, and emits the transfers that move them between the tiers.

    Its pages are numbered from 0, except in transfers, where they start at `offset`.
    """

    def __init__(
        self,
        size: PoolSize,
        transfers: list[Transfer],
        stats: Stats,
        offset: PoolSize = _NO_OFFSET,
    ) -> None:
        self.device = PagePool(size.device)
        self.host = PagePool(size.host)
        self._pools = {"device": self.device, "host": self.host}
        self._offsets = offset._asdict()
        self._transfers = transfers
        self._stats = stats

    def location(self, tier: Tier, page: int) -> Location:
        return Location(tier, self._offsets[tier] + page)

    def is_cached(self, page_hash: bytes) -> bool:
        return page_hash in self.device.page_by_hash or page_hash in self.host.page_by_hash

    def allocate(self) -> int:
        """Takes a device page. What it had cached moves to the host, if there is room."""
        page, evicted = self.device.take()
        if evicted and self.host.num_free:
            unsaved = [each for each in evicted if each not in self.host.page_by_hash]
            if unsaved:
                self.host.release(self._copy_to_host(page, unsaved))
        return page

    def acquire(self, hits: list[bytes], to_copy: bytes | None = None) -> list[int]:
        """Returns a device page for each hit: the cached page itself, or else a copy from the host.

        With `to_copy`, one more page follows. It is always a copy, so its user may write to it.
        """
        # Retain every source first, since allocating a page can evict from the device and the host.
        sources = [self._retain(page_hash) for page_hash in hits]
        copied = self._retain(to_copy) if to_copy else None

        pages = []
        for page_hash, (tier, source) in zip(hits, sources, strict=True):
            page = source if tier == "device" else self.copy(tier, source)
            self.device.add_hash(page, page_hash)
            pages.append(page)
        if copied:
            tier, source = copied
            pages.append(self.copy(tier, source))
            self._pools[tier].release(source)
        for tier, source in reversed(sources):
            if tier == "host":
                self.host.release(source)
        return pages

    def copy(self, tier: Tier, source: int) -> int:
        """Allocates a device page, and fills it from another page."""
        page = self.allocate()
        self._transfers.append(Transfer(self.location(tier, source), self.location("device", page)))
        if tier == "host":
            self._stats.host_hit_pages += 1
        return page

    def swap_out(self, page: int, page_hash: bytes) -> int | None:
        """Holds a device page's contents on the host, and returns their page there.

        It returns None if others use the device page, or if the host is full.
        """
        if self.device.ref_counts.get(page, 0) > 1:
            return None
        if page_hash in self.host.page_by_hash:
            return self.host.retain(self.host.page_by_hash[page_hash])
        if not self.host.num_free:
            return None
        self._stats.swapped_pages += 1
        return self._copy_to_host(page, [page_hash])

    def remove_hashes(self, hashes: Iterable[bytes]) -> None:
        for page_hash in hashes:
            self.device.remove_hash(page_hash)
            self.host.remove_hash(page_hash)

    def counts(self, prefix: str = "") -> dict[str, int]:
        """Counts the pages that are in use, and those kept only for the prefix cache."""
        return {
            f"{prefix}held": len(self.device.ref_counts),
            f"{prefix}cached": self.device.num_evictable,
            f"{prefix}host_held": len(self.host.ref_counts),
            f"{prefix}host_cached": self.host.num_evictable,
        }

    def _retain(self, page_hash: bytes) -> tuple[Tier, int]:
        tier: Tier = "device" if page_hash in self.device.page_by_hash else "host"
        pool = self._pools[tier]
        return tier, pool.retain(pool.page_by_hash[page_hash])

    def _copy_to_host(self, page: int, hashes: list[bytes]) -> int:
        host_page, _ = self.host.take()
        for page_hash in hashes:
            self.host.add_hash(host_page, page_hash)
        source = self.location("device", page)
        self._transfers.append(Transfer(source, self.location("host", host_page)))
        return host_page
