"""An IREE device, its queue, and the arrays on it."""

import ctypes
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import iree.runtime as iree
import numpy as np
from numpy.typing import NDArray

from sharkrun.bundle.signature import WORKER_MEMORY
from sharkrun.errors import SharkrunError
from sharkrun.runtime.devices import cuda, drivers, faults, llvmpipe
from sharkrun.system import host
from sharkrun.system.iree_errors import IREE_ERRORS, reason
from sharkrun.system.threads import not_preempting

MAX_THREADS = 256  # IREE's limit.
CPU_DRIVERS = ("local-task", "local-sync")
ELEMENT_BYTES = {"f32": 4, "f16": 2, "bf16": 2, "i32": 4, "i8": 1}
_ELEMENT_TYPES = {
    "f32": iree.HalElementType.FLOAT_32,
    "f16": iree.HalElementType.FLOAT_16,
    "bf16": iree.HalElementType.BFLOAT_16,
    "i32": iree.HalElementType.INT_32,
    "i8": iree.HalElementType.INT_8,
}
# Cached, or reading it back would be slow.
_STAGING = iree.MemoryType.HOST_LOCAL | iree.MemoryType.HOST_CACHED | iree.MemoryType.DEVICE_VISIBLE


class DeviceArray:
    """A buffer with a shape, which keeps its device alive."""

    def __init__(self, view: iree.HalBufferView, device: "Device") -> None:
        self.view = view
        self.device = device

    def __del__(self) -> None:
        self.device.bind()
        del self.view  # First: IREE crashes if a buffer is freed after its device.

    def start(self, shape: Sequence[int]) -> "DeviceArray":
        """Returns a view of its first elements, in another shape."""
        view = iree.HalBufferView(self.view.get_buffer(), shape, self.view.element_type)
        return DeviceArray(view, self.device)

    def mapped(self) -> NDArray[np.uint8]:
        """Maps an array that is in host memory. Keep the array while its bytes are in use."""
        return self.view.map().asarray([self.view.byte_length], np.dtype(np.uint8))


class Device:
    """A CPU or a GPU. Its submissions run in order, and are numbered from 1."""

    _has_any_failed = False  # In this process.

    def __init__(self, uri: str, threads: int | None = None, scratch: int = WORKER_MEMORY) -> None:
        driver = uri.partition(":")[0]
        self.is_cpu = driver in CPU_DRIVERS
        iree.flags.parse_flags(*cpu_flags(threads, scratch))
        try:
            # A driver of its own, since a cached one keeps the threads that it was made with.
            iree_driver = drivers.open_driver(driver)
            names = (each["name"] for each in iree_driver.query_available_devices())
            has_llvmpipe = any("llvmpipe" in name for name in names)
            with llvmpipe.deprioritize_spinning_threads() if has_llvmpipe else nullcontext():
                hal = iree_driver.create_device_by_uri(uri)
        except IREE_ERRORS as error:
            raise SharkrunError(f"cannot open device {uri!r}: {reason(error)}") from error
        # IREE crashes unless these are freed from last to first, which is how a tuple does it.
        self._handles = iree_driver, hal, hal.create_semaphore(0)
        self.uri = uri
        self.driver = driver
        self.num_submitted = 0
        # IREE sets CUDA's context only on the thread that opens the device, and others need it too.
        self.bind: Callable[[], object] = (
            cuda.context_setter() if driver == "cuda" else lambda: None
        )

    def __del__(self) -> None:
        """Leaks every GPU once one has failed.

        Freeing that one would hang, as IREE joined its threads. Its peers may have work that waits
        for it, and the error's traceback leaves their buffers to be collected in any order.
        """
        if not hasattr(self, "bind"):  # It was never opened.
            return
        if self._has_failed() or (self._has_any_failed and not self.is_cpu):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._handles))
            iree._binding.disable_leak_checker()  # noqa: SLF001, RUF100 (not re-exported)

    @property
    def hal(self) -> iree.HalDevice:
        """IREE's device, made ready for use on the calling thread."""
        self.bind()
        return self._handles[1]

    @property
    def semaphore(self) -> iree.HalSemaphore:
        """The timeline semaphore, which reaches each submission's number when that ends."""
        return self._handles[2]

    def binding_capacity(self, as_graph: bool) -> int:
        """Returns the capacity to create a command buffer with.

        On CUDA, one with no room for indirect bindings is a graph, which is slow to build and quick
        to replay. Any other is issued to the stream, command by command.
        """
        return int(self.driver == "cuda" and not as_graph)

    def new_copies(self) -> iree.HalCommandBuffer:
        """Creates a command buffer for copies that are submitted once."""
        return iree.HalCommandBuffer(self.hal, self.binding_capacity(as_graph=False))

    def submit(
        self, commands: iree.HalCommandBuffer, after: Sequence[tuple["Device", int]] = ()
    ) -> int:
        """Queues the commands behind earlier ones, and returns the submission's number.

        They also wait for the submissions in `after`. It is for one thread at a time.
        """
        _, hal, semaphore = self._handles
        waits = [(device.semaphore, number) for device, number in after]
        # CUDA's one stream is in order by itself. With a wait, IREE may keep the commands from the
        # driver until the submission before them has ended.
        if self.driver != "cuda":
            waits.append((semaphore, self.num_submitted))
        hal.queue_execute(commands, waits, [(semaphore, self.num_submitted + 1)])
        self.num_submitted += 1
        return self.num_submitted

    def wait(self, number: int) -> None:
        """Returns when that submission has ended."""
        # IREE's waiter spins until the worker that woke it has finished signalling. If it takes
        # that worker's core, it spins for a whole time slice.
        with not_preempting() if self.is_cpu else nullcontext():
            self.semaphore.wait(number)

    def fault(self) -> str | None:
        """Asks the vendor's driver why a GPU has failed. IREE reports only ABORTED."""
        self.bind()
        fault = faults.pending(self.driver)
        if fault:
            Device._has_any_failed = True
        return fault

    def _has_failed(self) -> bool:
        try:
            self.semaphore.query()
        except IREE_ERRORS:
            return True
        return self.fault() is not None

    def allocate(self, shape: Sequence[int], element: str) -> DeviceArray:
        """Allocates uninitialised device memory. On a CPU it costs nothing until it is touched."""
        size = math.prod(shape) * ELEMENT_BYTES[element]
        buffer = self.hal.allocator.allocate_buffer(
            iree.MemoryType.DEVICE_LOCAL, iree.BufferUsage.DEFAULT, size
        )
        return DeviceArray(iree.HalBufferView(buffer, list(shape), _ELEMENT_TYPES[element]), self)

    def upload(self, array: NDArray[Any], element: str = "i32") -> DeviceArray:
        view = self.hal.allocator.allocate_buffer_copy(
            iree.MemoryType.DEVICE_LOCAL,
            iree.BufferUsage.DEFAULT,
            self.hal,
            array,
            _ELEMENT_TYPES[element],
        )
        assert isinstance(view, iree.HalBufferView)
        return DeviceArray(view, self)

    def allocate_staging(self, size: int) -> DeviceArray:
        """Allocates pinned host memory that a GPU can copy to and from."""
        usage = iree.BufferUsage.TRANSFER | iree.BufferUsage.MAPPING
        buffer = self.hal.allocator.allocate_buffer(_STAGING, usage, size)
        return DeviceArray(iree.HalBufferView(buffer, [size // 4], _ELEMENT_TYPES["i32"]), self)

    def allocate_shared(self, size: int) -> DeviceArray:
        """Allocates pinned host memory that the kernels of every GPU can read."""
        buffer = self.hal.allocator.allocate_buffer(_STAGING, iree.BufferUsage.DEFAULT, size)
        return DeviceArray(iree.HalBufferView(buffer, [size // 4], _ELEMENT_TYPES["i32"]), self)


def default_threads() -> int:
    return min(host.num_cores(), MAX_THREADS)


def cpu_flags(threads: int | None, scratch: int = WORKER_MEMORY) -> list[str]:
    """Returns IREE's flags for a CPU device with so many threads, and bytes of scratch for each.

    Threads that take every allowed core are pinned, one to each. Fewer are left to the system,
    since other processes may be choosing among the same cores.
    """
    count = threads or default_threads()
    is_pinned = count == host.num_allowed_cores()
    return [
        f"--task_worker_local_memory={scratch}",
        f"--task_topology_group_count={0 if is_pinned else count}",
        f"--task_topology_max_group_count={count}",
        "--task_topology_nodes=all",  # One pool of threads, whatever NUMA nodes they are on.
    ]
