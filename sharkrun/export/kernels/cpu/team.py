"""A CPU's team is one thread's vector."""

from contextlib import AbstractContextManager, nullcontext

from sharkrun.export.kernels.builder import Buffer
from sharkrun.export.kernels.dispatch import Kernel
from sharkrun.export.kernels.team import Combine, Strip, Team
from sharkrun.export.kernels.values import I32, INDEX, Size, Value, concatenate, intrinsic
from sharkrun.export.targets import InstructionSet

LANES = 16


class CpuTeam(Team):
    width = LANES

    def __init__(self, name: str, isa: InstructionSet) -> None:
        super().__init__(Kernel(name))
        self.isa, self.has_fma, self.has_f16 = isa, isa.has_fma, isa.has_f16

    @property
    def num_accumulators(self) -> int:
        """How many vectors of sums fit in registers, with room left for the operands."""
        return self.isa.num_registers * 3 // 4 * self.isa.lanes // LANES

    def grid(self, *counts: Size) -> list[Value]:
        place = self.kernel.grid(*counts)
        self.lane = self.kernel.constant(range(LANES), I32 * LANES)
        return place

    def place(self, strip: Strip) -> Value:
        return strip.start

    def load(self, buffer: Buffer, base: Size, strip: Strip) -> Value:
        return buffer.load(strip.start + base, LANES, strip.mask)

    def store(self, buffer: Buffer, base: Size, strip: Strip, value: Value) -> None:
        buffer.store(strip.start + base, value, strip.mask)

    def gather(self, buffer: Buffer, base: Size, offsets: Value) -> Value:
        """Every lane's offset must be in bounds."""
        places = (offsets.lane(lane).to(INDEX) + base for lane in range(LANES))
        return concatenate([buffer[at].splat(1) for at in places])

    def scatter(self, buffer: Buffer, base: Size, stride: int, strip: Strip, value: Value) -> None:
        """Writes to elements `base + index * stride`."""
        for lane in range(LANES):
            with nullcontext() if strip.mask is None else self.kernel.when(strip.mask.lane(lane)):
                buffer[(strip.start + lane) * stride + base] = value.lane(lane)

    def reduce(self, value: Value, combine: Combine) -> Value:
        return value.reduce(combine)

    def alone(self) -> AbstractContextManager[None]:
        return nullcontext()


class PairDot:
    """Exact sums, for 16 columns, of products of pairs of i16."""

    def __init__(self, team: CpuTeam) -> None:
        self._isa, kernel = team.isa, team.kernel
        # With no instruction that adds a pair, its two products are summed apart until the end.
        lanes = LANES if self._isa.pair_dot else 2 * LANES
        self._sums = kernel.variable(0, I32 * lanes)

    def add(self, a: Value, b: Value) -> None:
        """Both are 32 i16: a pair for each column."""
        isa, sums = self._isa, self._sums
        if not isa.pair_dot:
            sums.set(sums + a.to(I32) * b.to(I32))
            return
        parts = []
        pieces = sums.split(isa.lanes), a.split(2 * isa.lanes), b.split(2 * isa.lanes)
        for total, x, y in zip(*pieces, strict=True):
            if isa.pair_dot_accumulates:
                parts.append(intrinsic(isa.pair_dot, total.type, total, x, y))
            else:
                parts.append(total + intrinsic(isa.pair_dot, total.type, x, y))
        sums.set(concatenate(parts))

    def total(self) -> Value:
        sums = self._sums
        if self._isa.pair_dot:
            return sums
        return sums.shuffle(range(0, 2 * LANES, 2)) + sums.shuffle(range(1, 2 * LANES, 2))
