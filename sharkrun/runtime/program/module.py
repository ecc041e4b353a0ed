"""A VMFB loaded on its devices, whose functions can be run at once or recorded to run later.

A VMFB reaches a device only through the functions that it imports from IREE's `hal` module. Loading
points a few of those imports at `_Imports`, which passes each call on unless a recording is open.
"""

import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import iree.runtime as iree

from sharkrun.bundle.signature import PARAMETER_SCOPE
from sharkrun.errors import SharkrunError
from sharkrun.runtime.devices import cuda_graphs
from sharkrun.runtime.devices.device import Device, DeviceArray
from sharkrun.runtime.program.hal import Hal, invoke
from sharkrun.runtime.program.recording import Recorder, Submission
from sharkrun.runtime.program.weight_upload import WeightUploader
from sharkrun.system.iree_errors import IREE_ERRORS

_OWN_MODULE = "own"  # As long as "hal", so that renaming an import moves nothing in the file.
# Each import that is taken over, with its calling convention and the `Recorder` method for it.
# In a convention, r is a reference, i an i32 and I an i64, and the results follow the underscore.
# Those with no method are only there to bind the device's context first.
_IMPORTS = {
    "allocator.allocate": ("0rIiiI_r", None),
    "executable.create": ("0rIrrr_r", None),
    "command_buffer.create": ("0riiIi_r", "create_commands"),
    "command_buffer.copy_buffer": ("0riirIrIII_v", "copy"),
    "command_buffer.finalize": ("0r_v", "finalize"),
    "device.queue.alloca": ("0rIrrIiiII_r", "allocate"),
    "device.queue.dealloca": ("0rIrrrI_v", "release"),
    "device.queue.barrier": ("0rIrrI_v", "barrier"),
    "device.queue.copy": ("0rIrrrIrIII_v", "queue_copy"),
    "device.queue.fill": ("0rIrrrIIIiI_v", "queue_fill"),
    "device.queue.execute": ("0rIrrrI_v", "execute"),
}
# IREE uses this for work whose shapes are all static. Python cannot take it over: it is variadic.
_INDIRECT_EXECUTE = "hal.device.queue.execute.indirect"
_GATHER_CONVENTION = "0rIrrrrrrr_v"
_LOAD_CONVENTION = "0rIrrrIiirrr_r"


class Module:
    """A VMFB and its parameters, loaded on a device and on any others that it was compiled for."""

    def __init__(
        self, device: Device, vmfb: bytes, parameters: iree.ParameterIndex, *peers: Device
    ) -> None:
        self.devices = [device, *peers]
        instance = iree.VmInstance()
        self.hal = Hal(instance, self.devices)
        self._imports = _Imports(self.hal)
        self._can_record = _flatbuffers_string(_INDIRECT_EXECUTE) not in vmfb
        self._kernels_overlap = device.driver == "cuda" and cuda_graphs.can_overlap(vmfb)
        self._module = iree.VmModule.copy_buffer(instance, _redirect_imports(vmfb))
        redirected = {
            name: (convention, partial(_Imports.call, name=name, method=method))
            for name, (convention, method) in _IMPORTS.items()
        }
        modules = [self.hal.module, _python_module(_OWN_MODULE, self._imports, redirected)]
        if device.is_cpu:  # IREE maps the file, and copies nothing.
            provider = parameters.create_provider(scope=PARAMETER_SCOPE)
            modules.append(iree.create_io_parameters_module(instance, provider))
        else:
            self._imports.uploader = WeightUploader(self.hal, parameters)
            uploads = {
                "gather": (_GATHER_CONVENTION, _Imports.gather),
                "load": (_LOAD_CONVENTION, _Imports.load),
            }
            modules.append(_python_module("io_parameters", self._imports, uploads))
        try:
            self._context = self._call_vm(iree.VmContext, instance, [*modules, self._module])
        finally:
            self._imports.uploader = None

    def __del__(self) -> None:
        self.devices[0].bind()
        vars(self).pop("_context", None)  # First: it holds buffers of the devices.

    def call(
        self, name: str, arguments: Sequence[DeviceArray], num_results: int
    ) -> list[DeviceArray]:
        """Runs a function to its end, and returns its first results."""
        return self._invoke(name, [argument.view.ref for argument in arguments], num_results)

    def record(
        self, recorder: Recorder, name: str, arguments: Sequence[DeviceArray], num_results: int
    ) -> list[DeviceArray]:
        """Gives the function's work to the recorder. Its results are filled when that is run."""
        if not self._can_record:
            raise SharkrunError(
                "the VMFB has indirect command buffers, which cannot be recorded: "
                "compile it with --iree-hal-indirect-command-buffers=false"
            )
        wait = iree.HalFence(0)
        signal = iree.HalFence.create_at(self.devices[0].hal.create_semaphore(0), 1)
        references = [*(argument.view.ref for argument in arguments), wait.ref, signal.ref]
        self._imports.recorder = recorder
        try:
            return self._invoke(f"{name}$async", references, num_results)
        finally:
            self._imports.recorder = None

    def finish(self, recorder: Recorder) -> list[Submission]:
        """Ends a recording of this module's functions."""
        with cuda_graphs.overlapping_kernels() if self._kernels_overlap else nullcontext():
            return recorder.finish()

    def _invoke(self, name: str, references: list[Any], num_results: int) -> list[DeviceArray]:
        function = self._module.lookup_function(name)
        if function is None:
            raise SharkrunError(f"the VMFB has no function {name!r}")
        self.devices[0].bind()
        results = self._call_vm(invoke, self._context, function, references)
        views = (results.get_as_object(index, iree.HalBufferView) for index in range(num_results))
        return [DeviceArray(view, self.devices[0]) for view in views]

    def _call_vm(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls into the VM. If one of our imports fails there, its own exception comes out."""
        try:
            return function(*arguments)
        except IREE_ERRORS:
            if self._imports.error:
                raise self._imports.take_error() from None
            raise


class _Imports:
    """Receives the VMFB's redirected calls, for the recorder, the uploader or IREE itself."""

    def __init__(self, hal: Hal) -> None:
        self._hal = hal
        self.recorder: Recorder | None = None
        self.uploader: WeightUploader | None = None
        self.error: Exception | None = None  # The VM would replace it with one of its own.

    def take_error(self) -> Exception:
        error = self.error
        assert error
        self.error = None
        return error

    def call(self, *arguments: Any, name: str, method: str | None) -> Any:
        if self.recorder and method:
            return self._noting_errors(getattr(self.recorder, method), *arguments)
        # IREE's CUDA driver allocates and loads kernels in whatever context the thread has.
        if method is None:
            self._hal.owner(arguments[0]).bind()
        if method == "create_commands":  # It runs only once.
            *settings, capacity = arguments
            least = self._hal.owner(arguments[0]).binding_capacity(as_graph=False)
            arguments = (*settings, max(capacity, least))
        return self._noting_errors(self._hal.call, name, *arguments)

    def gather(self, *arguments: Any) -> None:
        assert self.uploader
        self._noting_errors(self.uploader.gather, *arguments)

    def load(self, *arguments: Any) -> iree.VmRef:
        assert self.uploader
        return self._noting_errors(self.uploader.load, *arguments)

    def _noting_errors(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            self.error = error
            raise


def _python_module(
    name: str, state: _Imports, functions: Mapping[str, tuple[str, Callable[..., Any]]]
) -> iree.VmModule:
    """Makes a VM module of Python functions, which each get `state` as their first argument."""
    interface = iree.PyModuleInterface(name, lambda _: state)
    for function_name, (convention, function) in functions.items():
        interface.export(function_name, convention, function)
    return interface.create()


def _redirect_imports(vmfb: bytes) -> bytes:
    """Renames the imports that we take over, in place."""
    for name in _IMPORTS:
        old = _flatbuffers_string(f"hal.{name}")
        new = _flatbuffers_string(f"{_OWN_MODULE}.{name}")
        vmfb = vmfb.replace(old, new)
    return vmfb


def _flatbuffers_string(text: str) -> bytes:
    """Encodes a name as a VMFB holds it: its length, its text and a zero."""
    return struct.pack("<I", len(text)) + text.encode() + b"\0"
