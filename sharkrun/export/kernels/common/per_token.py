"""The kernel of a per-token program: a workgroup runs all its loops, for one row.

Nothing about the batch enters a row's arithmetic, so its bits cannot depend on the batch.

A CPU runs vectors along one axis of each loop nest, and plain loops over the others. A GPU spreads
a nest's points over its threads. When it reduces, several threads share each sum, and a second
stage adds their parts in order. It has a barrier wherever a loop reads what another thread wrote.

    arguments          [row][width], or [width]
    results            [row][width]
    scratch            the workgroup's own memory, and [row][width] for what does not fit there
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import NamedTuple

from sharkrun.export.kernels.common.elementary import functions
from sharkrun.export.kernels.cpu.workgroup import LANES, CpuWorkgroup
from sharkrun.export.kernels.dsl.memory import Buffer
from sharkrun.export.kernels.dsl.values import F32, I32, INDEX, Size, Value
from sharkrun.export.kernels.dsl.workgroup import LOWEST, Combine, Strip, Workgroup
from sharkrun.export.kernels.gpu.workgroup import GpuWorkgroup, fold
from sharkrun.export.ops.per_token import Call, Element, Index, Loop, PerToken

# Floats of scratch in a workgroup's own memory. Vulkan promises only 16 KB, reductions included.
_CPU_LOCAL_SIZE = 16384
_GPU_LOCAL_SIZE = 3072
_MAX_THREADS_PER_SUM = 16  # Where a loop has several sums.
# How each reduction combines two values, and the value that it starts from.
_REDUCTIONS: dict[str, tuple[Combine, float]] = {
    "sum": (Value.__add__, 0.0),
    "amax": (Value.max, LOWEST),
}

_Point = Mapping[int, Value]  # The coordinates along some of a nest's axes.


class _Memory(NamedTuple):
    """Where this row's part of one of the program's buffers is."""

    buffer: Buffer
    start: Size


def run(workgroup: Workgroup, op: PerToken, *tensors: Buffer) -> None:
    memories = _lay_out(workgroup, op, tensors)
    unsynchronised: set[int] = set()  # The buffers written since the last barrier.
    for loop in op.loops:
        touched = {each.buffer for each in loop.body if isinstance(each, Element)}
        if loop.overwrites:
            touched.add(loop.target.buffer)
        if touched & unsynchronised:
            workgroup.memory_barrier()
            unsynchronised.clear()
        unsynchronised.add(loop.target.buffer)
        if isinstance(workgroup, CpuWorkgroup):
            _CpuNest(workgroup, loop, memories).emit()
        else:
            assert isinstance(workgroup, GpuWorkgroup)
            _GpuNest(workgroup, loop, memories).emit()


def _lay_out(workgroup: Workgroup, op: PerToken, tensors: Sequence[Buffer]) -> list[_Memory]:
    """Allocates the scratch, launches the grid, and finds this row in each buffer."""
    kernel = workgroup.kernel
    capacity = _GPU_LOCAL_SIZE if workgroup.is_gpu else _CPU_LOCAL_SIZE
    totals = {True: 0, False: 0}  # By whether the memory is local.
    places = []
    for size in op.scratch:
        is_local = totals[True] + size <= capacity
        places.append((is_local, totals[is_local]))
        totals[is_local] += size + -size % LANES
    num_rows = tensors[0].size(0)
    spilled = kernel.scratch((num_rows, totals[False]), "f32") if totals[False] else None
    local = kernel.local(totals[True], F32) if totals[True] else None
    (row,) = workgroup.grid(num_rows)
    memories = [_Memory(x, row * x.fixed(1) if len(x.shape) == 2 else 0) for x in tensors]
    for is_local, start in places:
        buffer = local if is_local else spilled
        assert buffer is not None
        memories.append(_Memory(buffer, start if is_local else row * totals[False] + start))
    return memories


class _Nest:
    """Emits one loop nest, with scalar loads and stores."""

    def __init__(self, workgroup: Workgroup, loop: Loop, memories: list[_Memory]) -> None:
        self.kernel = workgroup.kernel
        self.loop = loop
        self.memories = memories
        self.functions = functions(workgroup)
        self.reduced = loop.reduced_axes
        self.kept = [axis for axis in range(len(loop.shape)) if axis not in self.reduced]

    def offset(self, index: Index, point: _Point) -> Value:
        """Evaluates an index as an i32. Axes that the point lacks count as 0."""
        total = self.kernel.constant(index.offset, I32)
        for axis, coordinate in point.items():
            if index.strides[axis]:
                total += coordinate.to(I32) * index.strides[axis]
        return total

    def locate(self, element: Element, point: _Point) -> tuple[Buffer, Value]:
        buffer, start = self.memories[element.buffer]
        return buffer, self.offset(element.index, point).to(INDEX) + start

    def read(self, source: Element | Index, point: _Point) -> Value:
        if isinstance(source, Index):
            return self.offset(source, point).to(F32)
        buffer, address = self.locate(source, point)
        return buffer[address].to(F32)

    def write(self, value: Value, point: _Point) -> None:
        buffer, address = self.locate(self.loop.target, point)
        buffer[address] = value.to(buffer.element)

    def evaluate(
        self, read: Callable[[Element | Index], Value | None], known: Mapping[int, Value]
    ) -> dict[int, Value]:
        """Adds to `known` the entries of the body that need only what `read` can give."""
        values = dict(known)
        for number, entry in enumerate(self.loop.body):
            if number in values:
                continue
            if isinstance(entry, Call):
                if all(operand in values for operand in entry.operands):
                    operands = [values[operand] for operand in entry.operands]
                    values[number] = self.functions[entry.function](*operands)
            elif not isinstance(entry, Element | Index):
                values[number] = self.kernel.constant(entry, F32)
            elif (value := read(entry)) is not None:
                values[number] = value
        return values

    def value_at(self, point: _Point) -> Value:
        return self.evaluate(lambda source: self.read(source, point), {})[len(self.loop.body) - 1]


class _CpuNest(_Nest):
    def __init__(self, workgroup: CpuWorkgroup, loop: Loop, memories: list[_Memory]) -> None:
        super().__init__(workgroup, loop, memories)
        self.workgroup = workgroup
        self.axis = min(range(len(loop.shape)), key=self._cost, default=-1)  # That of the vectors.

    def _cost(self, axis: int) -> float:
        """Estimates the instructions for each point, if vectors run along this axis."""
        elements = [x for x in (*self.loop.body, self.loop.target) if isinstance(x, Element)]
        num_strided = sum(each.index.strides[axis] not in (0, 1) for each in elements)
        size = self.loop.shape[axis]
        for_strips = math.ceil(size / LANES) * (len(self.loop.body) + 2 * LANES * num_strided)
        return (for_strips + (LANES if axis in self.reduced else 1)) / size

    def emit(self) -> None:
        if not self.loop.shape:
            self.write(self.value_at({}), {})
            return
        with self._loops(self.kept, {}) as point:
            if not self.loop.reduction:
                invariant = self._invariant(point)
                with self._strips() as strip:
                    self._store(self._vector(point, strip, invariant), point, strip)
            elif self.axis in self.reduced:
                self._reduce_along_vectors(point, *_REDUCTIONS[self.loop.reduction])
            else:
                self._reduce_across_vectors(point, *_REDUCTIONS[self.loop.reduction])

    def _reduce_along_vectors(self, point: _Point, combine: Combine, initial: float) -> None:
        total = self.workgroup.variable(initial)
        with self._loops(self.reduced, point) as inner:
            invariant = self._invariant(inner)
            with self._strips() as strip:
                value = strip.keep(self._vector(inner, strip, invariant), initial)
                total.set(combine(value, total))
        self.write(total.reduce(combine), point)

    def _reduce_across_vectors(self, point: _Point, combine: Combine, initial: float) -> None:
        with self._strips() as strip:
            total = self.workgroup.variable(initial)
            with self._loops(self.reduced, point) as inner:
                total.set(combine(self._vector(inner, strip, {}), total))
            self._store(total, point, strip)

    @contextmanager
    def _loops(self, axes: Sequence[int], outer: _Point) -> Iterator[_Point]:
        """Loops over these axes, except that of the vectors."""
        point = dict(outer)
        with ExitStack() as stack:
            for axis in axes:
                if axis != self.axis:
                    point[axis] = stack.enter_context(self.kernel.loop(0, self.loop.shape[axis]))
            yield point

    @contextmanager
    def _strips(self) -> Iterator[Strip]:
        with self.workgroup.across(self.loop.shape[self.axis]) as strip:
            yield strip

    def _stride(self, source: Element | Index) -> int:
        return (source if isinstance(source, Index) else source.index).strides[self.axis]

    def _invariant(self, point: _Point) -> dict[int, Value]:
        """Computes what is the same in every lane and strip, once."""
        return self.evaluate(lambda x: None if self._stride(x) else self.read(x, point), {})

    def _vector(self, point: _Point, strip: Strip, known: Mapping[int, Value]) -> Value:
        def read(source: Element | Index) -> Value:
            stride = self._stride(source)
            if not stride:
                return self.read(source, point)
            if isinstance(source, Index):
                return (strip.index * stride + self.offset(source, point)).to(F32)
            buffer, address = self.locate(source, point)
            if stride == 1:
                return self.workgroup.load(buffer, address, strip).to(F32)
            offsets = strip.keep(strip.index, 0) * stride
            return self.workgroup.gather(buffer, address, offsets).to(F32)

        value = self.evaluate(read, known)[len(self.loop.body) - 1]
        return self.kernel.coerce(value, F32 * LANES)

    def _store(self, value: Value, point: _Point, strip: Strip) -> None:
        buffer, address = self.locate(self.loop.target, point)
        stride = self._stride(self.loop.target)
        if stride == 1:
            self.workgroup.store(buffer, address, strip, value.to(buffer.element))
        else:
            self.workgroup.scatter(buffer, address, stride, strip, value.to(buffer.element))


class _GpuNest(_Nest):
    def __init__(self, workgroup: GpuWorkgroup, loop: Loop, memories: list[_Memory]) -> None:
        super().__init__(workgroup, loop, memories)
        self.workgroup = workgroup
        self.num_results = math.prod(loop.shape[axis] for axis in self.kept)
        self.num_terms = math.prod(loop.shape[axis] for axis in self.reduced)

    def emit(self) -> None:
        if not self.loop.reduction:
            with self._each(self.num_results) as result:
                point = self._point(self.kept, result)
                self.write(self.value_at(point), point)
            return
        combine, initial = _REDUCTIONS[self.loop.reduction]
        workgroup = self.workgroup
        num_parts = min(workgroup.width // self.num_results, _MAX_THREADS_PER_SUM, self.num_terms)
        if self.num_results == 1 and self.num_terms > _MAX_THREADS_PER_SUM:
            part = self._part({}, workgroup.thread, workgroup.width, combine, initial)
            total = workgroup.reduce(part, combine)
            with self._each(1):
                self.write(total, {})
        elif self.num_results == 1 or num_parts <= 1:
            with self._each(self.num_results) as result:
                point = self._point(self.kept, result)
                self.write(self._part(point, 0, 1, combine, initial), point)
        else:
            self._reduce_in_parts(num_parts, combine, initial)

    def _reduce_in_parts(self, num_parts: int, combine: Combine, initial: float) -> None:
        parts = self.workgroup.exchange(self.workgroup.width, F32)
        with self._each(self.num_results * num_parts) as thread:
            point = self._point(self.kept, thread // num_parts)
            first = (thread % num_parts).to(INDEX)
            parts[thread] = self._part(point, first, num_parts, combine, initial)
        self.workgroup.barrier()
        with self._each(self.num_results) as result:
            own = [parts[result * num_parts + part] for part in range(num_parts)]
            self.write(fold(own, combine), self._point(self.kept, result))
        self.workgroup.barrier()

    def _part(
        self, point: _Point, first: Size, step: int, combine: Combine, initial: float
    ) -> Value:
        """Combines every `step`th term of one result."""
        total = self.kernel.variable(initial)
        with self.kernel.loop(first, self.num_terms, step) as term:
            inner = {**point, **self._point(self.reduced, term.to(I32))}
            total.set(combine(self.value_at(inner), total))
        return total.now

    @contextmanager
    def _each(self, count: int) -> Iterator[Value]:
        """Shares `range(count)` between the threads."""
        with self.workgroup.across(count) as strip:  # noqa: SIM117 (the mask comes from the strip)
            with nullcontext() if strip.mask is None else self.kernel.when(strip.mask):
                yield strip.index

    def _point(self, axes: Sequence[int], flat: Value) -> _Point:
        point = {}
        for axis in reversed(axes[1:]):
            point[axis] = flat % self.loop.shape[axis]
            flat //= self.loop.shape[axis]
        return point | dict.fromkeys(axes[:1], flat)
