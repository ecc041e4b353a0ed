"""The kernels of recurrent layers: a short convolution, and linear attention's matrix state.

In both, a lane owns some columns of the state, and needs no other lane's. A workgroup takes one
sequence's tokens in order, so the bits do not depend on where a step starts. It reads the state
from the sequence's slot, and writes it back there and to any slots that `states` names.

    convolve   The grid is (channels, row). A lane keeps its channel's last inputs in registers.
    recur      The grid is (block of a head's columns, row). A GPU's thread keeps its column in
               registers. A CPU updates the block in place, in its L1 cache.

    cache      f32 [slot][layer][the layer's state]; `ops.recurrent` lays out each op's part
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

from sharkrun.bundle.signature import Row, State
from sharkrun.export.kernels.dsl.memory import Buffer, View
from sharkrun.export.kernels.dsl.values import INDEX, Size, Value, ceil_div
from sharkrun.export.kernels.dsl.workgroup import Strip, Workgroup
from sharkrun.export.ops.recurrent import Convolve, Recur, StateOp

_CPU_STRIPS = 4  # In a workgroup of `convolve`.
_NUM_CHAINS = 2  # Independent sums down a column, to hide the latency of a multiply-add.


class _Run:
    """One sequence's tokens in the step, and its slots. Every index from a table is clamped."""

    def __init__(
        self, op: StateOp, cache: Buffer, rows: Buffer, states: Buffer, layer: Value, row: Value
    ) -> None:
        self._op = op
        self._cache = cache
        self._states = states.by_rows()
        self._layer = layer
        num_tokens = states.size(0)
        self.first = rows.row(row)[Row.OFFSET].clamp(0, num_tokens - 1).to(INDEX)
        length = self._states[self.first, State.LENGTH].clamp(0, num_tokens - self.first)
        self.stop = self.first + length.to(INDEX)
        self.is_new = rows.row(row)[Row.START] == 0
        self.start = self.start_in(self._states[self.first, State.SLOT])

    def start_in(self, slot: Value) -> Value:
        """Returns where the op's part of a slot starts."""
        layout = self._op.layout
        slot = slot.clamp(0, self._cache.size(0) - 1).to(INDEX)
        return slot * layout.page_elements + self._layer * layout.size + self._op.start

    def save_slot(self, token: Value) -> Value:
        return self._states[token, State.SAVE]


def convolve(
    workgroup: Workgroup,
    op: Convolve,
    x: Buffer,
    cache: Buffer,
    rows: Buffer,
    states: Buffer,
    layer: Value,
    weight: Buffer,
    bias: Buffer | None,
    out: Buffer,
) -> None:
    kernel = workgroup.kernel
    num_strips = 1 if workgroup.is_gpu else _CPU_STRIPS
    width = num_strips * workgroup.width
    part, row = workgroup.grid(ceil_div(op.channels, width), rows.size(0))
    run = _Run(op, cache, rows, states, layer, row)
    strips = []
    for offset in range(0, width, workgroup.width):
        start = part * width + offset
        index = workgroup.lane + start
        strips.append(Strip(start, index, index < op.channels if op.channels % width else None))

    def state_at(start: Value) -> View:
        return cache.shaped(start, tap=op.taps - 1, channel=op.channels)

    with kernel.when(run.first < run.stop):
        earlier = {}  # By strip and tap.
        for key in itertools.product(range(num_strips), range(op.taps - 1)):
            stored = workgroup.read(state_at(run.start).at(key[1]), strips[key[0]])
            earlier[key] = kernel.variable(run.is_new.where(0.0, stored))

        def save(start: Value) -> None:
            for (number, tap), value in earlier.items():
                workgroup.write(state_at(start).at(tap), strips[number], value)

        with kernel.loop(run.first, run.stop) as token:
            for number, strip in enumerate(strips):
                inputs = [earlier[number, tap].now for tap in range(op.taps - 1)]
                inputs.append(workgroup.read(x.row(token).starting_at(op.first_column), strip))
                y = workgroup.load(bias, 0, strip) if bias else workgroup.variable(0.0).now
                for tap, value in enumerate(inputs):
                    y = workgroup.fma(value, workgroup.read(weight.row(tap), strip), y)
                if op.silu:
                    y /= 1.0 + workgroup.exp(y * -1.0)
                workgroup.write(out.row(token), strip, y)
                for tap, value in enumerate(inputs[1:]):
                    earlier[number, tap].set(value)
            with kernel.when(run.save_slot(token) >= 0):
                save(run.start_in(run.save_slot(token)))
        save(run.start)


def recur(
    workgroup: Workgroup,
    op: Recur,
    x: Buffer,
    cache: Buffer,
    rows: Buffer,
    states: Buffer,
    layer: Value,
    out: Buffer,
) -> None:
    kernel = workgroup.kernel
    blocks_per_head = op.value_dim // op.block_columns
    number, row = workgroup.grid(op.num_heads * blocks_per_head, rows.size(0))
    run = _Run(op, cache, rows, states, layer, row)
    head = number // blocks_per_head
    group = head // (op.num_heads // op.num_groups)
    q_start, k_start, v_start, decay_start, rate_start = itertools.accumulate([0, *op.widths[:-1]])

    with kernel.when(run.first < run.stop):
        kind = _BlockInRegisters if workgroup.is_gpu else _Block
        block = kind(workgroup, op, cache, run, number)
        with kernel.loop(run.first, run.stop) as token:
            inputs = x.row(token)
            q = inputs.starting_at(group * op.key_dim + q_start)
            k = inputs.starting_at(group * op.key_dim + k_start)
            v = inputs.starting_at(number * op.block_columns + v_start)
            decay = inputs[head + decay_start]
            changes = [workgroup.read(v, strip) for strip in block.strips]
            if op.delta_rule:
                recalled = block.multiply(k)
                pairs = zip(recalled, changes, strict=True)
                changes = [workgroup.fma(old, decay * -1.0, new) for old, new in pairs]
            changes = [change * inputs[head + rate_start] for change in changes]
            results = block.multiply(q, update=(decay, k, changes))
            output = out.row(token).starting_at(number * op.block_columns)
            for strip, result in zip(block.strips, results, strict=True):
                workgroup.write(output, strip, result)
            with kernel.when(run.save_slot(token) >= 0):
                block.save(run.start_in(run.save_slot(token)))
        block.finish()


class _Block:
    """Some columns of a head's matrix, which stay in the sequence's slot."""

    def __init__(
        self, workgroup: Workgroup, op: Recur, cache: Buffer, run: _Run, number: Value
    ) -> None:
        self.workgroup = workgroup
        self.kernel = workgroup.kernel
        self.op = op
        self.run = run
        self._cache = cache
        self._number = number
        self.strips = [
            workgroup.strip(self.kernel.constant(start, INDEX), op.block_columns)
            for start in range(0, op.block_columns, workgroup.width)
        ]
        self.begin()

    def in_slot(self, start: Value) -> View:
        """Returns the block's place in a slot, as [key, column]."""
        op = self.op
        blocks = self._cache.shaped(start, block=None, key=op.key_dim, column=op.block_columns)
        return blocks.at(self._number)

    def begin(self) -> None:
        with self.kernel.when(self.run.is_new), self.kernel.loop(0, self.op.key_dim) as key:
            for index in range(len(self.strips)):
                self.set(key, index, self.workgroup.variable(0.0))

    def finish(self) -> None:
        """Leaves the block in the sequence's slot."""

    def get(self, key: Size, index: int) -> Value:
        return self.workgroup.read(self.in_slot(self.run.start).at(key), self.strips[index])

    def set(self, key: Size, index: int, value: Value) -> None:
        self.workgroup.write(self.in_slot(self.run.start).at(key), self.strips[index], value)

    @contextmanager
    def keys(self) -> Iterator[list[Size]]:
        """Loops over the rows, and yields those of one iteration."""
        step = 1 if self.op.key_dim % _NUM_CHAINS else _NUM_CHAINS
        with self.kernel.loop(0, self.op.key_dim, step) as first:
            yield [first + offset for offset in range(step)]

    def multiply(
        self, vector: View, update: tuple[Value, View, list[Value]] | None = None
    ) -> list[Value]:
        """Returns vector @ S. An `update` first makes S = decay * S + outer(k, changes)."""
        workgroup = self.workgroup
        sums = [[workgroup.variable(0.0) for _ in range(_NUM_CHAINS)] for _ in self.strips]
        with self.keys() as keys:
            for turn, key in enumerate(keys):
                factor = vector[key]
                k = update[1][key] if update else None
                for index, chains in enumerate(sums):
                    element = self.get(key, index)
                    if update and k is not None:
                        decay, _, changes = update
                        element = workgroup.fma(changes[index], k, element * decay)
                        self.set(key, index, element)
                    chain = chains[turn % _NUM_CHAINS]
                    chain.set(workgroup.fma(element, factor, chain))
        return [sum(chains[1:], chains[0].now) for chains in sums]

    def save(self, start: Value) -> None:
        """Copies the block to a slot."""
        with self.keys() as keys:
            for key, (index, strip) in itertools.product(keys, enumerate(self.strips)):
                self.workgroup.write(self.in_slot(start).at(key), strip, self.get(key, index))


class _BlockInRegisters(_Block):
    """A block of which each thread holds one column from the run's start to its end."""

    def begin(self) -> None:
        stored = [_Block.get(self, key, 0) for key in range(self.op.key_dim)]
        self._column = [self.kernel.variable(self.run.is_new.where(0.0, each)) for each in stored]

    def finish(self) -> None:
        self.save(self.run.start)

    def get(self, key: Size, index: int) -> Value:
        assert isinstance(key, int)
        return self._column[key].now

    def set(self, key: Size, index: int, value: Value) -> None:
        assert isinstance(key, int)
        self._column[key].set(value)

    @contextmanager
    def keys(self) -> Iterator[list[Size]]:
        yield list(range(self.op.key_dim))
