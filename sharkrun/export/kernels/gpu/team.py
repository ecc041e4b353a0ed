"""A GPU's team is a workgroup's threads."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from sharkrun.export.kernels.builder import Buffer
from sharkrun.export.kernels.dispatch import Kernel
from sharkrun.export.kernels.team import Combine, Strip, Team
from sharkrun.export.kernels.values import I32, INDEX, Size, Type, Value

THREADS = 128  # The most that every Vulkan device allows.


class GpuTeam(Team):
    width = THREADS

    def __init__(self, name: str) -> None:
        super().__init__(Kernel(name, THREADS))
        self._exchange: dict[Type, Buffer] = {}

    def grid(self, *counts: Size) -> list[Value]:
        place = self.kernel.grid(*counts)
        self.thread = self.kernel.emit(INDEX, "gpu.thread_id x")
        self.lane = self.thread.to(I32)
        return place

    def barrier(self) -> None:
        self.kernel.lines.append("gpu.barrier")

    def place(self, strip: Strip) -> Value:
        return strip.start + self.thread

    def load(self, buffer: Buffer, base: Size, strip: Strip) -> Value:
        return strip.keep(buffer[strip.keep(self.place(strip), 0) + base], 0)

    def store(self, buffer: Buffer, base: Size, strip: Strip, value: Value) -> None:
        self.scatter(buffer, base, 1, strip, value)

    def gather(self, buffer: Buffer, base: Size, offsets: Value) -> Value:
        return buffer[offsets.to(INDEX) + base]

    def scatter(self, buffer: Buffer, base: Size, stride: int, strip: Strip, value: Value) -> None:
        with nullcontext() if strip.mask is None else self.kernel.when(strip.mask):
            buffer[self.place(strip) * stride + base] = value

    def reduce(self, value: Value, combine: Combine) -> Value:
        if value.type not in self._exchange:
            self._exchange[value.type] = self.kernel.local(THREADS, value.type)
        shared, half = self._exchange[value.type], THREADS // 2
        self.barrier()
        shared[self.thread] = value
        while half:
            self.barrier()
            with self.kernel.when(self.thread < half):
                shared[self.thread] = combine(shared[self.thread], shared[self.thread + half])
            half //= 2
        self.barrier()
        return shared[0]

    @contextmanager
    def alone(self) -> Iterator[None]:
        self.barrier()
        with self.kernel.when(self.thread.equals(0)):
            yield
        self.barrier()
