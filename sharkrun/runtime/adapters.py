"""The loaded adapters, and the device's slots that they take turns in."""

from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path

from sharkrun.errors import SharkrunError
from sharkrun.runtime.bundle import Bundle
from sharkrun.runtime.card_memory import Room
from sharkrun.runtime.device import Device, DeviceArray
from sharkrun.runtime.mover import Mover
from sharkrun.runtime.options import EngineOptions
from sharkrun.runtime.peft import Adapter, read_adapter


def read_adapters(bundle: Bundle, options: EngineOptions) -> dict[str, Adapter]:
    if not bundle.manifest.adaptable:
        raise SharkrunError(
            f"{bundle.path} is older than adapters: rebuild it with `{bundle.rebuild_command}`"
        )
    adapters = {}
    for name, folder in options.lora.items():
        try:
            adapters[name] = read_adapter(Path(folder), bundle.manifest)
        except SharkrunError as error:
            raise SharkrunError(f"adapter {name!r}: {error}") from error
    return adapters


class Slots:
    """`assign` and `fill` are each called once for a task, and in the order of the tasks."""

    def __init__(
        self, device: Device, adapters: Iterable[Adapter], limit: int, kind: str, room: Room
    ) -> None:
        self._adapters, self._mover = {each.digest: each for each in adapters}, Mover(device)
        largest = max(self._adapters.values(), key=lambda each: each.matrices.size)
        self._sizes, count = (largest.entries.nbytes, largest.matrices.nbytes), len(self._adapters)
        count, most = min(count, limit), min(room.free, room.max_buffer) // self._sizes[1]
        if count > most:
            raise SharkrunError(
                f"{count} adapters of {self._sizes[1] >> 20} MiB do not fit the device: "
                f"give a --max-adapters of {most} at most"
            )
        self.num_bytes = count * sum(self._sizes)
        self.buffers: list[DeviceArray] = [
            device.allocate((count, largest.entries.size), "i32"),
            device.allocate((count, largest.matrices.size), kind),
        ]
        self._assigned: OrderedDict[str, int] = OrderedDict()  # Least recently used first.
        self._filled: list[str | None] = [None] * count

    def assign(self, digests: Iterable[str]) -> dict[str, int]:
        wanted, assigned = dict.fromkeys(digests), self._assigned
        for digest in [each for each in wanted if each in assigned]:
            assigned.move_to_end(digest)
        for digest in [each for each in wanted if each not in assigned]:
            is_full = len(assigned) == len(self._filled)
            slot = assigned.popitem(last=False)[1] if is_full else len(assigned)
            assigned[digest] = slot
        return {digest: assigned[digest] for digest in wanted}

    def fill(self, slots: dict[str, int]) -> None:
        for digest, slot in slots.items():
            if self._filled[slot] != digest:
                parts = zip(self.buffers, self._sizes, self._adapters[digest][1:], strict=True)
                self._mover.move([((b, slot * size, data.nbytes), data) for b, size, data in parts])
                self._filled[slot] = digest
