"""A workgroup on a GPU: a CUDA block, whose lanes are its threads.

A reduction has two stages. First, neighbouring threads combine their values with shuffles: 32 of
them on CUDA and HIP, and 8 on `vulkan:subgroup`. With no shuffles, every thread stores its value in
shared memory, and 16 threads each combine every 16th. Then every thread combines the first stage's
results, from shared memory. Neither the code nor the order depends on the card's subgroup size.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from sharkrun.export.compiler.targets import Target
from sharkrun.export.kernels.cuda import ptx
from sharkrun.export.kernels.dsl.dispatch import Kernel
from sharkrun.export.kernels.dsl.memory import Buffer, View
from sharkrun.export.kernels.dsl.values import (
    F32,
    I8,
    I32,
    INDEX,
    Operand,
    Size,
    Type,
    Value,
    intrinsic,
)
from sharkrun.export.kernels.dsl.workgroup import ROUNDER, Combine, Strip, Workgroup

_NUM_PARTIALS = 16  # The results of a reduction's first stage.
_LLVM_POINTER = Type("!llvm.ptr<3>")
# For each of `atomic`'s operations, the names that `llvm.atomicrmw` and `memref.atomic_rmw` use.
_ATOMICS = {
    "add": ("add", "addi"),
    "or": ("_or", "ori"),
    "max": ("max", "maxs"),
}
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
        self.has_f16 = not target.is_spirv
        if target.family == "cuda":
            self.search_bits = ptx.WARP.bit_length() - 1
            # The second number of `__launch_bounds__`. Without it, ptxas delays loads to save
            # registers, for an occupancy that these kernels never reach.
            self.kernel.attributes.append(f"nvvm.minctasm = {max(256 // threads, 1)} : i32")
        # Reductions of one size and type reuse the same shared memory.
        self.exchange = functools.cache(self.kernel.local)
        self._scan_memory = functools.cache(self.kernel.local)

    def grid(self, *counts: Size) -> list[Value]:
        coordinates = self.early_grid(*counts)
        self.wait_for_inputs()
        return coordinates

    def early_grid(self, *counts: Size) -> list[Value]:
        """Like `grid`, for a kernel that calls `wait_for_inputs` itself.

        Until then, earlier kernels may still be running. So it may write only shared memory, and
        may use only what no kernel of this step writes: weights, tables and earlier tokens' pages.
        """
        coordinates = self.kernel.grid(*counts)
        self.thread = self.kernel.emit(INDEX, "gpu.thread_id x")
        self.lane = self.thread.to(I32)
        return coordinates

    def limit_registers(self, num_resident: int) -> None:
        """On CUDA, leaves registers for so many workgroups to share an SM."""
        self.kernel.attributes = [
            f"nvvm.minctasm = {num_resident} : i32" if each.startswith("nvvm.minctasm") else each
            for each in self.kernel.attributes
        ]

    def unrolling(self, count: int) -> int:
        """Returns `count`, or 1 where a driver compiles the kernel and can unroll it itself."""
        return 1 if self.target.is_spirv else count

    def wait_for_inputs(self) -> None:
        """On Hopper, waits for the kernels before this one to end, and lets the next one start."""
        if self.target.is_hopper:
            ptx.inline(self.kernel, "griddepcontrol.wait;")
        self.start_next_kernel()

    def start_next_kernel(self) -> None:
        """A brief kernel calls this before it waits, so that the next one loads weights sooner."""
        if self.target.is_hopper:
            ptx.inline(self.kernel, "griddepcontrol.launch_dependents;")

    def wave_barrier(self) -> None:
        """Orders a wave's own accesses to shared memory. All the waves must call it together."""
        if self.target.has_cuda_tensor_cores:
            ptx.warp_barrier(self.kernel)
        else:
            self.barrier()

    def last_digit(self, holds: Callable[[Size], Value]) -> Value:
        """On CUDA, each lane of a warp tries one digit."""
        if self.target.family != "cuda":
            return super().last_digit(holds)
        return (ptx.count_true(holds(self.thread % ptx.WARP)) - 1).max(0).to(INDEX)

    def logistic(self, numerator: Value, z: Value) -> Value:
        if self.target.family != "cuda":
            return super().logistic(numerator, z)
        return ptx.divide(numerator, 1.0 + ptx.exp2(z * -math.log2(math.e)))

    def narrow(self, x: Value, kind: str) -> Value:
        if kind == "i8" and self.target.family == "cuda":
            # ptxas compiles a byte store from a float's register as a conversion of its value.
            return ((x + ROUNDER) - ROUNDER).to(I32).to(I8)
        return super().narrow(x, kind)

    @property
    def num_partials(self) -> int:
        """How many sums `partial_sums` leaves of each value."""
        size = self.target.shuffle_width
        return self.width // size if size else _NUM_PARTIALS

    def partial_sums(self, values: Sequence[Value], outputs: Sequence[View]) -> None:
        """Does a reduction's first stage for each value. All may read them after a barrier."""
        size = self.target.shuffle_width
        if not size:
            for value, output in zip(values, outputs, strict=True):
                self.sum_columns(value, output.buffer, output.contiguous_start())
            return
        sums = [self._butterfly(value, Value.__add__) for value in values]
        with self.kernel.when(self.lane % size == 0):
            for total, output in zip(sums, outputs, strict=True):
                output[self.lane // size] = total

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

    @contextmanager
    def share(self, start: Size, stop: Value) -> Iterator[Value]:
        """Shares `range(start, stop)` between the threads, which all leave the loop together."""
        with self.kernel.loop(start, stop, self.width) as first:
            item = first + self.thread
            with self.kernel.when(item < stop):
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
        size = self.target.shuffle_width
        if not size:
            partials = self.exchange(_NUM_PARTIALS, value.type)
            self._reduce_columns(value, combine, partials, 0)
            return fold([partials[at] for at in range(_NUM_PARTIALS)], combine)
        value = self._butterfly(value, combine)
        count = self.width // size
        partials = self.exchange(count, value.type)
        self.barrier()
        with self.kernel.when(self.lane % size == 0):
            partials[self.lane // size] = value
        self.barrier()
        if count <= size:
            return fold([partials[at] for at in range(count)], combine)
        column = [partials[self.lane % size + at] for at in range(0, count, size)]
        return self._butterfly(fold(column, combine), combine)

    def _butterfly(self, value: Value, combine: Combine) -> Value:
        """Combines the values of each `shuffle_width` threads, and gives them all the result."""
        for bit in range(self.target.shuffle_width.bit_length() - 1):
            other = self.shuffle_xor(value, 1 << bit)
            if self.target.is_spirv:  # Its last stage is a butterfly, so NaN must not split them.
                is_upper = (self.lane & 1 << bit) > 0
                value, other = is_upper.where(other, value), is_upper.where(value, other)
            value = combine(value, other)
        return value

    def shuffle_xor(self, value: Value, mask: int) -> Value:
        """Returns the 32-bit value of thread `lane ^ mask`, for a mask below `shuffle_width`."""
        offset = self.kernel.constant(mask, I32)
        if self.target.is_spirv:
            shuffle = f"spirv.GroupNonUniformShuffleXor <Subgroup> {value}, {offset}"
            return self.kernel.emit(value.type, f"{shuffle} : {value.type}, i32")
        width = self.kernel.constant(self.target.shuffle_width, I32)
        result = self.kernel.fresh(value.type)
        shuffle = f"gpu.shuffle xor {value}, {offset}, {width} : {value.type}"
        self.kernel.lines.append(f"{result}, {result}_is_valid = {shuffle}")
        return result

    def sum_above(self, value: Value) -> Value:
        """Returns the sum of the higher threads' values, in a fixed order. All must call it."""
        size = _NUM_PARTIALS
        values = self._scan_memory(self.width, value.type)
        totals = self._scan_memory(self.width // size, value.type)
        group = self.lane // size

        def after(own: Value, terms: Sequence[Value]) -> Value:
            return fold([(own < at).where(x, 0) for at, x in enumerate(terms)], Value.__add__)

        values[self.lane] = value
        self.barrier()
        within = after(self.lane % size, [values[group * size + at] for at in range(size)])
        with self.kernel.when(self.lane % size == 0):
            totals[group] = within + value
        self.barrier()
        return after(group, [totals[at] for at in range(self.width // size)]) + within

    def atomic(self, operation: str, shared: Buffer, index: Value, operand: Operand) -> Value:
        """Updates an i32 in shared memory with one of `_ATOMICS`, and returns its old value.

        A loop around it must run as often on every thread, as `share` does: llvmpipe takes each
        atomic for a barrier.
        """
        kernel = self.kernel
        operand = kernel.coerce(operand, I32)
        for_llvm, for_spirv = _ATOMICS[operation]
        if self.target.is_spirv:
            at = f"{shared.name}[{index.to(INDEX)}] : (i32, {shared.memref}) -> i32"
            return kernel.emit(I32, f"memref.atomic_rmw {for_spirv} {operand}, {at}")
        # Through LLVM, `memref.atomic_rmw` would also order all other memory, with a fence.
        base = f"memref.extract_aligned_pointer_as_index {shared.name} : {shared.memref} -> index"
        address = kernel.emit(INDEX, base).to(I32) + index * 4
        pointer = kernel.emit(_LLVM_POINTER, f"llvm.inttoptr {address} : i32 to {_LLVM_POINTER}")
        scope = "block" if self.target.family == "cuda" else "workgroup"
        update = f'{for_llvm} {pointer}, {operand} syncscope("{scope}") monotonic'
        return kernel.emit(I32, f"llvm.atomicrmw {update} : {_LLVM_POINTER}, i32")

    def widen(self, stored: Value, kind: str) -> Value:
        if kind != "f16" or not (self.target.is_spirv and self.target.shuffle_width):
            return super().widen(stored, kind)
        # Its counterpart is not used to narrow, as a driver may round that in any direction.
        unpack = f"spirv.GL.UnpackHalf2x16 {stored.to(I32)} : i32 -> {F32 * 2}"
        return self.kernel.emit(F32 * 2, unpack).lane(0)

    def larger(self, a: Value, b: Operand) -> Value:
        """Returns `a.max(b)` in one instruction, for floats of which `b` is not NaN."""
        if self.target.is_spirv:
            return a.max(b)
        return self.kernel.emit(F32, f"arith.maxnumf {a}, {self.kernel.coerce(b, F32)} : f32")

    def fast_exp(self, x: Value) -> Value:
        """Returns e**x for x <= 0. Unlike `exp`, its last bits differ between targets."""
        if self.target.family != "cuda":
            return self.exp(x)
        return intrinsic("llvm.nvvm.ex2.approx.ftz", F32, x * math.log2(math.e))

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
