"""A workgroup on a GPU: a CUDA block, whose lanes are its threads.

A reduction goes through shared memory, in two stages with a barrier after each. Every thread stores
its value, and 16 threads each combine every 16th of them. Then every thread combines those 16. It
uses no warp shuffle, so neither the code nor the order depends on the subgroup size.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from sharkrun.export.compiler.targets import Target
from sharkrun.export.kernels.dsl.dispatch import Kernel
from sharkrun.export.kernels.dsl.memory import Buffer
from sharkrun.export.kernels.dsl.values import I32, INDEX, Size, Value
from sharkrun.export.kernels.dsl.workgroup import Combine, Strip, Workgroup

_NUM_PARTIALS = 16  # The results of a reduction's first stage.
# On Vulkan, `gpu.barrier` orders workgroup memory alone.
_SPIRV_FULL_BARRIER = (
    "spirv.ControlBarrier <Workgroup>, <Workgroup>, <AcquireRelease|UniformMemory|WorkgroupMemory>"
)


class GpuWorkgroup(Workgroup):
    is_gpu = True

    def __init__(self, name: str, target: Target, threads: int) -> None:
        super().__init__(Kernel(name, threads))
        self.target = target
        self.width = threads
        self.num_threads = threads
        self.has_f16 = not target.is_spirv
        if target.family == "cuda":
            # The second number of `__launch_bounds__`. Without it, ptxas delays loads to save
            # registers, for an occupancy that these kernels never reach.
            self.kernel.attributes.append(f"nvvm.minctasm = {max(256 // threads, 1)} : i32")
        # Reductions of one size and type reuse the same shared memory.
        self.exchange = functools.cache(self.kernel.local)

    def grid(self, *counts: Size) -> list[Value]:
        coordinates = self.kernel.grid(*counts)
        self.thread = self.kernel.emit(INDEX, "gpu.thread_id x")
        self.lane = self.thread.to(I32)
        return coordinates

    def barrier(self) -> None:
        """Waits for all threads and their writes to shared memory, like `__syncthreads`."""
        self.kernel.lines.append("gpu.barrier")

    def distribute(self, count: int) -> Iterator[Value]:
        """Shares `range(count)` between the threads, in an unrolled loop with no barrier.

        Thread t gets items t, t + width and so on, as i32. The `for` body runs only for items
        that exist.
        """
        for first in range(0, count, self.width):
            item = self.lane + first
            with self.kernel.when(item < count) if first + self.width > count else nullcontext():
                yield item

    def scalar_index(self, strip: Strip) -> Value:
        return strip.index.to(INDEX)

    def load(self, buffer: Buffer, base: Size, strip: Strip) -> Value:
        # A lane outside the range reads element 0 and drops it, which avoids a branch.
        return strip.keep(buffer[strip.keep(self.scalar_index(strip), 0) + base], 0)

    def store(self, buffer: Buffer, base: Size, strip: Strip, value: Value) -> None:
        with nullcontext() if strip.mask is None else self.kernel.when(strip.mask):
            buffer[self.scalar_index(strip) + base] = value

    def load_run(self, buffer: Buffer, start: Size, count: int, lanes: int) -> list[Value]:
        """Loads `count` 32-bit elements, `lanes` at a time. `start` is a multiple of `lanes`."""
        if lanes == 1:
            return [buffer[start + at] for at in range(count)]
        wide = self.kernel.view(buffer, buffer.element * lanes)
        first = start // lanes
        return [each for at in range(count // lanes) for each in wide[first + at].elements()]

    def parallel_for(self, count: int) -> Iterator[Value]:
        yield from (item.to(INDEX) for item in self.distribute(count))
        self.barrier()

    def reduce(self, value: Value, combine: Combine) -> Value:
        partials = self.exchange(_NUM_PARTIALS, value.type)
        self._reduce_columns(value, combine, partials, 0)
        return fold([partials[at] for at in range(_NUM_PARTIALS)], combine)

    def sum_columns(self, value: Value, into: Buffer, start: Size) -> None:
        self._reduce_columns(value, Value.__add__, into, start)

    def _reduce_columns(self, value: Value, combine: Combine, into: Buffer, start: Size) -> None:
        """The first stage of a reduction."""
        per_thread = self.exchange(self.width, value.type)
        per_thread[self.lane] = value
        self.barrier()
        for lane in self.distribute(_NUM_PARTIALS):
            column = [per_thread[lane + at] for at in range(0, self.width, _NUM_PARTIALS)]
            into[lane + start] = fold(column, combine)
        self.barrier()

    def memory_barrier(self) -> None:
        self.kernel.lines.append(_SPIRV_FULL_BARRIER if self.target.is_spirv else "gpu.barrier")

    @contextmanager
    def single_thread(self) -> Iterator[None]:
        self.memory_barrier()
        with self.kernel.when(self.lane == 0):
            yield
        self.memory_barrier()


def fold(values: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """Combines one thread's values as a balanced tree."""
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return combine(fold(values[:half], combine), fold(values[half:], combine))
