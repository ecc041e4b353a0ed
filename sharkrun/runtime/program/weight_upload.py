"""Uploads a bundle's weights to its GPUs as the VMFB asks for them.

IREE's own loader pins a fresh buffer for each tensor. This one has two for each GPU, and fills
one while the other is being copied.
"""

import struct
from collections.abc import Iterable, Iterator
from typing import Any

import iree.runtime as iree
import numpy as np

from sharkrun.errors import SharkrunError
from sharkrun.runtime.devices.device import Device
from sharkrun.runtime.program.hal import Hal

STAGING_BYTES = 32 << 20
_NAME = struct.Struct("<II")  # An offset and a length in the names' text.
_SPAN = struct.Struct("<QQQ")  # An offset in the tensor, an offset in the target, and a length.


class WeightUploader:
    """Stands in for IREE's `io_parameters` module while a VMFB loads."""

    def __init__(self, hal: Hal, parameters: iree.ParameterIndex) -> None:
        self._hal = hal
        self._tensors = dict(parameters.items())
        total = sum(entry.length for entry in self._tensors.values())
        self._staging_bytes = min(STAGING_BYTES, total + -total % 4)
        self._staging: dict[Device, _Staging] = {}

    def gather(self, *arguments: Any) -> None:
        """IREE's `io_parameters.gather`: copies parts of named tensors into one device buffer."""
        device_reference, _, wait, signal, _, target, *tables = arguments
        buffer = target.deref(iree.HalBuffer)
        writes = ((data, buffer, offset) for data, offset in self._parts(*tables))
        self._upload(self._hal.owner(device_reference), wait, signal, writes)

    def load(self, *arguments: Any) -> iree.VmRef:
        """IREE's `io_parameters.load`: gives each tensor a buffer of its own, and lists them.

        The compiler uses it for a tensor that shares its allocation with no other.
        """
        device_reference, _, wait, signal, _, _, memory_type, usage, *tables = arguments
        device = self._hal.owner(device_reference)
        writes = [
            (data, device.hal.allocator.allocate_buffer(memory_type, usage, len(data)), 0)
            for data, _ in self._parts(*tables)
        ]
        self._upload(device, wait, signal, writes)
        buffers = iree.VmVariantList(len(writes))
        for _, buffer, _ in writes:
            buffers.push_ref(buffer)
        return buffers.ref

    def _upload(
        self,
        device: Device,
        wait: iree.VmRef,
        signal: iree.VmRef,
        writes: Iterable[tuple[memoryview, iree.HalBuffer, int]],
    ) -> None:
        if device not in self._staging:
            self._staging[device] = _Staging(device, self._staging_bytes)
        staging = self._staging[device]
        if fence := wait.deref(iree.HalFence, True):
            fence.wait()
        for data, buffer, offset in writes:
            staging.write(data, buffer, offset)
        staging.flush()
        device.wait(device.num_submitted)
        signal.deref(iree.HalFence).signal()

    def _parts(self, *tables: iree.VmRef) -> Iterator[tuple[memoryview, int]]:
        """Yields each part's bytes, and their offset in the target."""
        names, text, spans = (bytes(table.deref(iree.VmBuffer)) for table in tables)
        for (first, size), span in zip(
            _NAME.iter_unpack(names), _SPAN.iter_unpack(spans), strict=True
        ):
            name = text[first : first + size].decode()
            start, offset, length = span
            entry = self._tensors.get(name)
            if entry is None or entry.length < start + length:
                raise SharkrunError(f"the weights lack {name!r}: export the model again")
            yield memoryview(entry.file_view)[start : start + length], offset


class _Staging:
    """One GPU's two pinned buffers."""

    def __init__(self, device: Device, size: int) -> None:
        self._device = device
        self._size = size
        self._buffers = [device.allocate_staging(size) for _ in range(2)]  # The first is filling.
        self._num_filled = 0
        # Each is a target, an offset in the first buffer, an offset in the target, and a length.
        self._copies: list[tuple[iree.HalBuffer, int, int, int]] = []

    def write(self, data: memoryview, target: iree.HalBuffer, offset: int) -> None:
        while data:
            start = self._num_filled
            piece = np.frombuffer(data[: self._size - start], np.uint8)
            self._buffers[0].mapped()[start : start + len(piece)] = piece
            self._copies.append((target, start, offset, len(piece)))
            self._num_filled += len(piece)
            if self._num_filled == self._size:
                self.flush()
            data = data[len(piece) :]
            offset += len(piece)

    def flush(self) -> None:
        """Starts to copy the first buffer, and waits until the other is free to take its place."""
        if not self._copies:
            return
        commands = self._device.new_copies()
        for target, start, offset, length in self._copies:
            commands.copy(self._buffers[0].view.get_buffer(), target, start, offset, length)
        commands.end()
        number = self._device.submit(commands)
        self._device.wait(number - 1)
        self._buffers.reverse()
        self._copies.clear()
        self._num_filled = 0
