"""Keeps adapters in host memory, and copies those that a step uses into slots on the device."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from sharkrun.bundle.files import Bundle
from sharkrun.errors import SharkrunError
from sharkrun.runtime.devices.copies import Copier
from sharkrun.runtime.devices.device import ELEMENT_BYTES, Device, DeviceArray
from sharkrun.runtime.devices.gpu_memory import MemoryBudget
from sharkrun.runtime.lora.layout import AdapterShard
from sharkrun.runtime.lora.peft import Adapter, BundleTooOld, read_adapter
from sharkrun.runtime.options import EngineOptions


def read_adapters(bundle: Bundle, options: EngineOptions) -> dict[str, Adapter]:
    """Reads the adapters that the options list, by their names."""
    if options.lora and bundle.manifest.pooling:
        raise SharkrunError("an embedder or a reranker takes no adapters: merge one in, and export")
    if options.lora and not bundle.manifest.adaptable:
        raise SharkrunError(
            f"{bundle.path} is older than adapters: rebuild it with `{bundle.rebuild_command}`"
        )
    adapters = {}
    for name, folder in options.lora.items():
        try:
            adapters[name] = read_adapter(Path(folder), bundle.manifest)
        except BundleTooOld as error:
            raise SharkrunError(
                f"adapter {name!r}: {error}, which {bundle.path} is too old for: "
                f"rebuild it with `{bundle.rebuild_command}`"
            ) from error
        except SharkrunError as error:
            raise SharkrunError(f"adapter {name!r}: {error}") from error
    return adapters


class _SlotSize(NamedTuple):
    """The bytes of a slot's two parts, as in `AdapterShard`."""

    entries: int
    matrices: int

    @staticmethod
    def of(shard: AdapterShard) -> "_SlotSize":
        return _SlotSize(shard.entries.nbytes, shard.matrices.nbytes)


class AdapterSlots:
    """A least-recently-used cache of adapters on the devices. Any slot fits the largest adapter.

    Adapters are known by their digests. Call `assign` and then `fill` for each task, in order.
    """

    def __init__(
        self,
        devices: Sequence[Device],
        adapters: Iterable[Adapter],
        max_slots: int,
        element: str,
        memories: Sequence[MemoryBudget],
    ) -> None:
        self._adapters = {each.digest: each for each in adapters}
        self._copiers = [Copier(device) for device in devices]
        self._sizes = [  # Of a slot, on each device.
            _SlotSize.of(max(shards, key=lambda shard: shard.matrices.size))
            for shards in zip(*(each.shards for each in self.adapters), strict=True)
        ]
        self._num_slots = min(len(self._adapters), max_slots)
        self._max_slots = max_slots
        self._check_fit(memories)
        self.buffers: list[DeviceArray] = []  # Each device's entries, and then its matrices.
        for device, size in zip(devices, self._sizes, strict=True):
            for num_bytes, kind in ((size.entries, "i32"), (size.matrices, element)):
                shape = self._num_slots, num_bytes // ELEMENT_BYTES[kind]
                self.buffers.append(device.allocate(shape, kind))
        self._assigned: OrderedDict[str, int] = OrderedDict()  # Least recently used first.
        self._contents: list[str | None] = [None] * self._num_slots

    @property
    def adapters(self) -> list[Adapter]:
        return list(self._adapters.values())

    def try_to_add(self, adapter: Adapter) -> bool:
        """Adds an adapter, unless it needs more slots than these, or larger ones."""
        pairs = zip(adapter.shards, self._sizes, strict=True)
        if any(shard.matrices.nbytes > size.matrices for shard, size in pairs):
            return False
        if self._num_slots < min(len(self._adapters) + 1, self._max_slots):
            return False
        self._adapters[adapter.digest] = adapter
        return True

    def remove(self, digest: str) -> None:
        """Frees an adapter's host memory. Its slot stays until it is the least recently used."""
        del self._adapters[digest]

    def assign(self, digests: Iterable[str]) -> dict[str, int]:
        """Chooses a slot for each adapter. One that has a slot keeps it."""
        wanted = dict.fromkeys(digests)
        for digest in wanted:  # These first, so that none of them is evicted below.
            if digest in self._assigned:
                self._assigned.move_to_end(digest)
        for digest in wanted:
            if digest not in self._assigned:
                slot = len(self._assigned)
                if slot == self._num_slots:
                    _, slot = self._assigned.popitem(last=False)
                self._assigned[digest] = slot
        return {digest: self._assigned[digest] for digest in wanted}

    def are_filled(self, slots: dict[str, int]) -> bool:
        return all(self._contents[slot] == digest for digest, slot in slots.items())

    def fill(self, slots: dict[str, int]) -> None:
        """Copies in the adapters that are not yet in their slots. No step may be in flight."""
        for digest, slot in slots.items():
            if self._contents[slot] == digest:
                continue
            for device, shard in enumerate(self._adapters[digest].shards):
                buffers = self.buffers[2 * device : 2 * device + 2]
                writes = [
                    ((buffer, slot * size, array.nbytes), array)
                    for buffer, size, array in zip(buffers, self._sizes[device], shard, strict=True)
                ]
                self._copiers[device].copy(writes)
            self._contents[slot] = digest

    def subtract_from(self, memory: MemoryBudget) -> MemoryBudget:
        """Returns what the slots leave of a memory."""
        return memory._replace(free=memory.free - self._num_slots * self._slot_bytes(memory))

    def _check_fit(self, memories: Sequence[MemoryBudget]) -> None:
        widest = max(size.matrices for size in self._sizes)
        most = min(
            min(memory.free // self._slot_bytes(memory), memory.max_buffer // widest)
            for memory in memories
        )
        if self._num_slots > most:
            remedy = f"give a --max-adapters of {most} at most" if most else "use a smaller one"
            raise SharkrunError(
                f"{self._num_slots} adapters of {widest >> 20} MiB do not fit the device: {remedy}"
            )

    def _slot_bytes(self, memory: MemoryBudget) -> int:
        return sum(sum(size) for device, size in enumerate(self._sizes) if device in memory.devices)
