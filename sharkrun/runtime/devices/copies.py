"""Copies to, from and within a device's memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sharkrun.runtime.devices.device import Device, DeviceArray

Span = tuple[DeviceArray, int, int]  # An array, and an offset and a length in it, in bytes.
Bytes = NDArray[np.uint8]
_MIN_BYTES = 1 << 12


class Copier:
    """Copies through a pinned buffer that it keeps, and grows. It is for one thread at a time."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._staging: DeviceArray | None = None

    def copy(
        self,
        writes: Sequence[tuple[Span, Any]] = (),
        copies: Sequence[tuple[Span, Span]] = (),
        reads: Sequence[Span] = (),
    ) -> list[Bytes]:
        """Writes to the device, copies within it and reads from it, and waits for all that.

        They run in any order, so none may touch what another writes, nor what a step in flight
        uses. On a GPU they are one submission. What was read is valid until the next call.
        """
        if self._device.is_cpu:
            for span, data in writes:
                _mapped(*span)[:] = np.frombuffer(data, np.uint8)
            for source, destination in copies:
                _mapped(*destination)[:] = _mapped(*source)
            return [_mapped(*span) for span in reads]
        destinations = [span for span, _ in writes]
        outgoing, incoming = self._stage(destinations, reads)
        for staged, (_, data) in zip(outgoing, writes, strict=True):
            _mapped(*staged)[:] = np.frombuffer(data, np.uint8)
        pairs = [*zip(outgoing, destinations, strict=True), *copies]
        pairs += zip(reads, incoming, strict=True)
        if pairs:
            self._submit(pairs)
        return [_mapped(*span) for span in incoming]

    def download(self, array: DeviceArray, dtype: Any) -> NDArray[Any]:
        (whole,) = self.copy(reads=[(array, 0, array.view.byte_length)])
        return whole.view(dtype).reshape(array.view.shape).copy()

    def _stage(self, *groups: Sequence[Span]) -> list[list[Span]]:
        """Gives each span a place of the same size in the pinned buffer."""
        needed = sum(size for group in groups for _, _, size in group)
        if self._staging is None or self._staging.view.byte_length < needed:
            self._staging = self._device.allocate_staging(with_headroom(needed))
        staged: list[list[Span]] = [[] for _ in groups]
        offset = 0
        for group, into in zip(groups, staged, strict=True):
            for _, _, size in group:
                into.append((self._staging, offset, size))
                offset += size
        return staged

    def _submit(self, pairs: Sequence[tuple[Span, Span]]) -> None:
        hal = self._device.hal
        commands = self._device.new_copies()
        for (source, start, size), (destination, offset, _) in pairs:
            commands.copy(
                source.view.get_buffer(), destination.view.get_buffer(), start, offset, size
            )
        commands.end()
        semaphore = hal.create_semaphore(0)
        hal.queue_execute(commands, [], [(semaphore, 1)])
        semaphore.wait(1)


def with_headroom(size: int) -> int:
    """Rounds up the size of a buffer that grows, so that it seldom has to."""
    return max(1 << (size - 1).bit_length(), _MIN_BYTES)


def _mapped(array: DeviceArray, offset: int, size: int) -> Bytes:
    return array.mapped()[offset : offset + size]
