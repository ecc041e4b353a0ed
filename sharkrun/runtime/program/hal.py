"""Calls the functions of IREE's `hal` module, for what its Python bindings do not offer."""

from collections.abc import Sequence
from typing import Any

import iree.runtime as iree

from sharkrun.runtime.devices.device import Device, DeviceArray

# Values from IREE's hal/command_buffer.h.
_REUSABLE = 0
_TRANSFER_AND_DISPATCH = 0b11
_ANY_QUEUE = -1
_EARLIER_STAGES = 0b11100  # Dispatch, transfer and retire.
_LATER_STAGES = 0b01101  # Issue, dispatch and transfer.


def invoke(context: iree.VmContext, function: iree.VmFunction, arguments: Sequence[Any]) -> Any:
    """Calls a VM function on integers and references, and returns a `VmVariantList`."""
    inputs = iree.VmVariantList(len(arguments))
    for argument in arguments:
        if isinstance(argument, int):
            inputs.push_int(argument)
        else:
            inputs.push_ref(argument)
    results = iree.VmVariantList(1)
    context.invoke(function, inputs, results)
    return results


class Hal:
    """IREE's hardware abstraction layer, as a VM module, for these devices."""

    def __init__(self, instance: iree.VmInstance, devices: Sequence[Device]) -> None:
        self.devices = devices
        self.module = iree.create_hal_module(instance, devices=[each.hal for each in devices])
        self._context = iree.VmContext(instance, [self.module])
        self._references = [self.call("devices.get", number) for number in range(len(devices))]
        self._allocators = [self.call("device.allocator", each) for each in self._references]

    def __del__(self) -> None:
        self.devices[0].bind()
        for name in ("_allocators", "_references", "_context", "module"):
            vars(self).pop(name, None)  # First: IREE crashes if they outlive the devices.

    def call(self, name: str, *arguments: Any) -> Any:
        """Calls a function, and returns the reference that it gives, if it gives one."""
        results = invoke(self._context, self.module.lookup_function(name), arguments)
        return results.get_as_ref(0) if len(results) else None

    def owner(self, reference: iree.VmRef) -> Device:
        """Returns the device that a reference to a device or to an allocator stands for."""
        known = [*self._references, *self._allocators]
        return self.devices[known.index(reference) % len(self.devices)]

    def new_commands(self, device: Device, as_graph: bool) -> iree.HalCommandBuffer:
        """Creates a command buffer that may be submitted many times."""
        device.bind()
        reference = self._references[self.devices.index(device)]
        settings = _REUSABLE, _TRANSFER_AND_DISPATCH, _ANY_QUEUE, device.binding_capacity(as_graph)
        return self.call("command_buffer.create", reference, *settings).deref(iree.HalCommandBuffer)

    def barrier(self, commands: iree.HalCommandBuffer) -> None:
        """Records a barrier: later commands start when the earlier ones have ended.

        Never record two in a row. In a CUDA graph, the second would cut off all that came before.
        """
        name = "command_buffer.execution_barrier"
        self.call(name, commands.ref, _EARLIER_STAGES, _LATER_STAGES, 0)

    def subspan(self, array: DeviceArray, offset: int, size: int) -> DeviceArray:
        """Returns a view of `size` bytes of an array."""
        span = self.call("buffer.subspan", array.view.get_buffer().ref, offset, size)
        view = iree.HalBufferView(span.deref(iree.HalBuffer), [size // 4], array.view.element_type)
        return DeviceArray(view, array.device)
