"""Brings a warp's weights through shared memory with `cp.async`, several steps ahead.

Loads into registers cannot run that far ahead: registers are few, and any move of one waits for its
load. Each warp has its own ring of slots, and a slot holds one step, in any format. The format's
`gpu_load` is emitted twice: once with each read turned into a copy, and once with it turned into a
load from the slot.

Eight neighbouring lanes copy eight neighbouring columns, which are contiguous in global memory. So
a lane seldom reads what it copied itself.

    slot   [tile][half][read][part of the step][column ^ 2 * part]    in pieces of that read's size
"""

from collections.abc import Callable, Sequence

from sharkrun.export.kernels.cuda import ptx
from sharkrun.export.kernels.cuda.ptx import QUAD_BYTES, WARP
from sharkrun.export.kernels.dsl.memory import Buffer
from sharkrun.export.kernels.dsl.values import I32, INDEX, Value
from sharkrun.export.kernels.gpu.matrix import MatrixUnit, Words
from sharkrun.export.kernels.gpu.weights import TileOperands, Weights
from sharkrun.export.weights.base import RUN, TILE, WeightFormat

_HALF = TILE // 2  # Columns.


def slot_bytes(format: WeightFormat, num_tiles: int) -> int:
    """A lane has a run of two columns in each tile."""
    return num_tiles * 2 * format.gpu_run_words * 4 * WARP


class WeightSlots:
    """Copies steps of some tiles to slots, and reads them. The caller waits in between."""

    def __init__(self, unit: MatrixUnit, weights: Weights, tiles: Sequence[Value]) -> None:
        self.kernel = unit.kernel
        self._unit = unit
        self._weights = weights
        self._tiles = tiles
        self.size = slot_bytes(weights.matrix.format, len(tiles))
        self._tile_bytes = self.size // len(tiles)
        self._lane = unit.workgroup.lane % WARP

    def copy(self, step: Value, slot: Value) -> None:
        """Starts copying a step."""
        copy_tile = self._copy_floats if self._weights.is_interleaved else self._copy_runs
        for index, tile in enumerate(self._tiles):
            for shard, in_shard in self._weights.shard_of(tile):
                copy_tile(shard, in_shard, step, slot + index * self._tile_bytes)

    def operands(self, step: Value, slot: Value) -> TileOperands:
        starts = [slot + index * self._tile_bytes for index in range(len(self._tiles))]
        if self._weights.is_interleaved:
            return [self._load_floats(start) for start in starts]
        runs = [self._load_run(step, start, half) for start in starts for half in (0, 1)]
        return self._weights.operands(self._unit, runs)

    def _start_copy(
        self, first_input: Value, to: Value, words: Buffer, at: Value, count: int
    ) -> None:
        """Inputs past the matrix's end are not read, and become zeros."""
        num_read = None
        if self._weights.may_overrun:
            size = self.kernel.constant(4 * count, I32)
            num_read = (first_input < self._weights.matrix.padded_inputs).where(size, 0)
        policy = ptx.cache_policy(self.kernel)
        ptx.copy_async(to, ptx.address_of(words, at), 4 * count, num_read=num_read, policy=policy)

    # 16-bit floats are copied as they lie. Each 16 inputs are then one instruction's A.

    def _copy_floats(self, shard: Buffer, tile: Value, step: Value, start: Value) -> None:
        for index in range(4):
            group = step * 8 + 2 * index
            at = self._weights.group_start(tile, group) + self._lane.to(INDEX) * 4
            self._start_copy(group * 8, self._own_quad(start, index), shard, at, 4)

    def _load_floats(self, start: Value) -> list[Words]:
        quads = [self._own_quad(start, index) for index in range(4)]
        words = [word for address in quads for word in ptx.load_matrices(address)]
        return [words[::2], words[1::2]]

    def _own_quad(self, start: Value, index: int) -> Value:
        return start + (self._lane + index * WARP) * QUAD_BYTES

    # Other formats are copied run by run. A lane has a run in each half of a tile's columns.

    def _copy_runs(self, shard: Buffer, tile: Value, step: Value, start: Value) -> None:
        column = self._lane % _HALF
        part = self._lane // _HALF
        run = step * 4 + part

        def copy_half(half: int) -> None:
            places = self._places(start, half, column, part)

            def read(words: Buffer, at: Value, count: int, period: int = TILE) -> list[Value]:
                place = places(count, period)
                if half == 0 or period > _HALF:
                    self._start_copy(run * RUN, place, words, at, count)
                return [self.kernel.constant(0, I32)] * count

            self._weights.read_run(read, shard, tile, column + half * _HALF, run)

        copy_half(0)
        copy_half(1)

    def _load_run(self, step: Value, start: Value, half: int) -> Words:
        unit = self._unit
        places = self._places(start, half, unit.column, unit.part)

        def read(words: Buffer, at: Value, count: int, period: int = TILE) -> list[Value]:
            if count == 1:
                return [ptx.load_shared(places(count, period), I32)]
            return ptx.load_shared(places(count, period), I32 * count).elements()

        return self._weights.reread(read, unit.column + half * _HALF, step * 4 + unit.part)

    def _places(
        self, start: Value, half: int, column: Value, part: Value
    ) -> Callable[[int, int], Value]:
        """Gives the address of each read of a run in turn. Halves share words that both read."""
        index = part * _HALF + (column ^ part * 2)  # The swizzle avoids bank conflicts.
        num_words = 0  # Of each lane, so far.

        def next_place(count: int, period: int) -> Value:
            nonlocal num_words
            half_start = half * self._tile_bytes // 2 if period > _HALF else 0
            place = start + index * (4 * count) + (half_start + num_words * 4 * WARP)
            num_words += count
            return place

        return next_place


class WeightRing:
    """Does the job of `WeightPrefetcher`, with `depth` slots from the address `memory` on."""

    def __init__(
        self,
        slots: WeightSlots,
        memory: Value,
        depth: int,
        first_step: Value,
        num_steps: int,
    ) -> None:
        self._slots = slots
        self._memory = memory
        self._size = size = slots.size
        self._depth = depth
        self._first_step = first_step
        self._num_steps = num_steps
        kernel = slots.kernel
        with kernel.loop(0, depth) as index:
            slots.copy(first_step + index, memory + index.to(I32) * size)
            ptx.commit_copies(kernel)

    def take(self, step: Value) -> TileOperands:
        kernel = self._slots.kernel
        index = step - self._first_step
        slot = self._memory + index % self._depth * self._size
        ptx.wait_for_copies(kernel, self._depth - 1)
        ptx.warp_barrier(kernel)
        operands = self._slots.operands(step, slot)
        if self._depth < self._num_steps:
            ptx.warp_barrier(kernel)
            with kernel.when(index + self._depth < self._num_steps):
                self._slots.copy(step + self._depth, slot)
        ptx.commit_copies(kernel)
        return operands
