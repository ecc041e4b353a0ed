"""Reads packed weights on a GPU: for the matmul, and for the embedding lookup.

A thread reads a run at a time: 16 consecutive inputs of one output column. The weight format loads
and unpacks it, and `weights.base` gives the layout. A matrix larger than a buffer may be comes as
several shards, each with a range of its tiles.

    shards   i32 [tile][word] each; output o is column o % 16 of tile o // 16
"""

import itertools
from collections.abc import Iterator, Sequence

from sharkrun.export.kernels.common.lookup import token_at
from sharkrun.export.kernels.dsl.memory import Buffer
from sharkrun.export.kernels.dsl.values import I32, INDEX, Size, Value
from sharkrun.export.kernels.gpu.matrix import MatrixUnit, Words
from sharkrun.export.kernels.gpu.slices import Slices
from sharkrun.export.kernels.gpu.workgroup import GpuWorkgroup
from sharkrun.export.ops import Embed
from sharkrun.export.weights.base import RUN, TILE, Read, TileColumn
from sharkrun.export.weights.packing import Matrix

TileOperands = list[list[Words]]  # For each tile, a run for each of a thread's columns.


class Weights:
    """A matrix in its shards."""

    def __init__(
        self,
        workgroup: GpuWorkgroup,
        matrix: Matrix,
        shards: Sequence[Buffer],
        slices: Slices | None = None,
    ) -> None:
        """A matmul gives its `slices`, which say what a thread's run is."""
        self.workgroup = workgroup
        self.matrix = matrix
        self.shards = shards
        self.is_interleaved = slices is not None and slices.is_interleaved
        self.may_overrun = slices is not None and slices.max_inputs > matrix.padded_inputs

    def shard_of(self, tile: Value) -> Iterator[tuple[Buffer, Value]]:
        """Runs a `for` body with the shard that has a tile, and the tile's index in it."""
        if len(self.shards) == 1:
            yield self.shards[0], tile
            return
        for shard, tiles in zip(self.shards, self.matrix.shards, strict=True):
            with self.workgroup.kernel.when((tile >= tiles.start) & (tile < tiles.stop)):
                yield shard, tile - tiles.start

    def read_run(self, read: Read, shard: Buffer, tile: Value, column: Value, run: Value) -> Words:
        """Gives a run, still packed. Past the end of the column it repeats the last run."""
        matrix = self.matrix
        if self.is_interleaved:
            groups = [run // 4 * 8 + word for word in range(8)]
            in_group = column * 4 + run % 4
            return [
                read(shard, self.group_start(tile, each) + in_group.to(INDEX), 1)[0]
                for each in groups
            ]
        if self.may_overrun:
            run = run.min(matrix.padded_inputs // RUN - 1)
        return matrix.format.gpu_load(read, TileColumn(shard, tile, column, matrix.num_blocks), run)

    def group_start(self, tile: Value, group: Value) -> Value:
        """Returns where a tile's 16-bit weights for 8 inputs start. Past its end, the first do."""
        if self.may_overrun:
            group = (group < self.matrix.padded_inputs // 8).where(group, 0)
        return tile.to(INDEX) * self.matrix.tile_words + group.to(INDEX) * (4 * TILE)

    def fetch(self, tile: Value, column: Value, run: Value) -> Words:
        """Loads a run's words into registers. Nothing uses them, so nothing waits for them."""
        kernel = self.workgroup.kernel
        fetched = [kernel.variable(0, I32) for _ in range(self.matrix.format.gpu_run_words)]
        unset = itertools.cycle(fetched)  # Each shard sets them all.

        def read(words: Buffer, at: Value, count: int, period: int = TILE) -> list[Value]:
            loaded = self.workgroup.load_run(words, at, count, count)
            for value in loaded:
                next(unset).set(value)
            return loaded

        for shard, in_shard in self.shard_of(tile):
            self.read_run(read, shard, in_shard, column, run)
        return fetched

    def replay(self, fetched: Words, column: Value, run: Value) -> Words:
        """Makes what `fetch` gave into the packed run."""
        unread = iter(fetched)

        def read(words: Buffer, at: Value, count: int, period: int = TILE) -> list[Value]:
            return list(itertools.islice(unread, count))

        return self.reread(read, column, run)

    def reread(self, read: Read, column: Value, run: Value) -> Words:
        """Gives a packed run from a `read` that has the words already, and ignores addresses."""
        any_tile = self.workgroup.kernel.constant(0, I32)
        return self.read_run(read, self.shards[0], any_tile, column, run)

    def operands(self, unit: MatrixUnit, runs: Sequence[Words]) -> TileOperands:
        """Unpacks the runs of a thread's columns, tile after tile."""
        operands = [self.matrix.format.gpu_operands(unit, run) for run in runs]
        per_tile = len(unit.rows)
        return [operands[at : at + per_tile] for at in range(0, len(operands), per_tile)]


class WeightPrefetcher:
    """Feeds some tiles to the matrix unit, loading each step's weights one step early."""

    def __init__(
        self,
        unit: MatrixUnit,
        weights: Weights,
        tiles: Sequence[Value],
        first_step: Value,
        num_steps: Size,
    ) -> None:
        self._unit = unit
        self._weights = weights
        # A row of the matrix unit's A is an output column.
        self._columns = [(tile, column) for tile in tiles for column in unit.rows]
        self._stop_step = first_step + num_steps
        self._runs = [
            [unit.kernel.variable(word) for word in run] for run in self._fetch(first_step)
        ]

    def take(self, step: Value) -> TileOperands:
        """Unpacks this step, and starts loading the next one."""
        runs = [
            self._weights.replay([word.now for word in run], column, self._run_of(step))
            for run, (_, column) in zip(self._runs, self._columns, strict=True)
        ]
        with self._unit.kernel.when(step + 1 < self._stop_step):
            for run, fetched in zip(self._runs, self._fetch(step + 1), strict=True):
                for word, value in zip(run, fetched, strict=True):
                    word.set(value)
        return self._weights.operands(self._unit, runs)

    def _run_of(self, step: Value) -> Value:
        return step * self._unit.instruction.num_parts + self._unit.part

    def _fetch(self, step: Value) -> list[Words]:
        return [self._weights.fetch(*each, self._run_of(step)) for each in self._columns]


def embed(
    workgroup: GpuWorkgroup, op: Embed, tokens: Buffer, previous: Buffer, *rest: Buffer
) -> None:
    """A workgroup takes one token, and its threads dequantise the runs of that token's column."""
    *shards, out = rest
    matrix = op.matrix
    weights = Weights(workgroup, matrix, shards)
    (row,) = workgroup.grid(tokens.size(0))
    token = token_at(op.matrix.outputs, tokens, previous, row)
    for run in workgroup.distribute(-(-matrix.inputs // RUN)):
        loaded = weights.replay(weights.fetch(token // TILE, token % TILE, run), token % TILE, run)
        for offset, value in enumerate(matrix.format.gpu_floats(workgroup, loaded)):
            index = (run * RUN + offset).to(INDEX)
            with workgroup.kernel.when(index < matrix.inputs):
                out.by_rows()[row, index] = value * op.scale
