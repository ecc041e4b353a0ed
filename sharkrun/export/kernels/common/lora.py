"""The LoRA kernel: y += scale * B @ (A @ x), with a different adapter for different tokens.

The host sorts a step's tokens into bands of four that use the same adapter slot. A short band
repeats a token. A workgroup takes one band and a range of one module's output columns, and does
both matmuls, which Punica and vLLM call shrink and expand:

    shrink   low_rank[token, r] = A[r, :] . x[token, :]      lanes run along 16 ranks
    expand   y[token, c] += scale * B[c, :] . low_rank[token, :]   lanes run along columns

Every token of a band gets the same arithmetic, so its bits do not depend on the others.

    A, B       [rank / 16][input][16] and [output / 16][rank][16], found through `adapter_slots`
    norm       [token][input]; a band's tokens all have the same row
    low_rank   [token of the band][rank], in workgroup memory
"""

import itertools
import operator
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial, reduce
from typing import NamedTuple

from sharkrun.bundle.signature import BAND, MAX_RANK, RANK_STEP
from sharkrun.export.kernels.common.adapter_slots import BandSlot, Stored
from sharkrun.export.kernels.dsl.memory import Buffer, View
from sharkrun.export.kernels.dsl.values import F32, INDEX, Value, ceil_div
from sharkrun.export.kernels.dsl.workgroup import Strip, Workgroup
from sharkrun.export.ops.lora import Adapt

# The most columns that one workgroup expands. Each one repeats the shrink.
_GPU_COLUMNS = 2048
_CPU_COLUMNS = 16384


class _Columns(NamedTuple):
    """The output columns that a workgroup computes."""

    part: Value  # Which module of a fused projection they are in, such as q, k or v.
    part_offset: Value  # That module's first column in the output.
    part_width: Value
    start: Value  # The range within the module.
    stop: Value


def adapt(
    workgroup: Workgroup,
    op: Adapt,
    x: Buffer,
    y: Buffer | None,
    norm: Buffer | None,
    first_entry: Value,
    bands: Buffer,
    index: Buffer,
    adapters: Buffer,
    result: Buffer | None = None,
) -> None:
    """Adds the term to `y` in place or, if there is no `y`, writes it to `result`."""
    kernel = workgroup.kernel
    out = y or result
    assert out is not None
    num_inputs = x.fixed(1)
    max_columns = _GPU_COLUMNS if workgroup.is_gpu else _CPU_COLUMNS
    num_ranges = sum(ceil_div(width, max_columns) for width in op.widths)
    range_index, band = workgroup.grid(num_ranges, bands.size(0))
    columns = _find_columns(op.widths, max_columns, range_index)
    slot = BandSlot(bands, index, adapters, band, x.size(0))
    tokens = slot.tokens
    pair = slot.pair(first_entry + columns.part, num_inputs, columns.part_width)

    # In place, a band with no adapter has nothing to do. Otherwise it has to write zeros.
    with kernel.when(pair.rank > 0) if y else nullcontext():
        low_rank = kernel.local_array(F32, token=BAND, rank=MAX_RANK)
        scales = [pair.scale] * BAND
        if norm:
            # The RMS norm's factor is one number for each token, so it is applied at the end.
            factors = inverse_rms_of(workgroup, x, tokens, op.norm_epsilon)
            scales = [pair.scale * factor for factor in factors]
        gains = norm.row(tokens[0]) if norm else None
        _shrink(workgroup, op, x, gains, tokens, adapters, pair, low_rank)

        needs_mask = any(width % workgroup.width for width in op.widths)
        with kernel.loop(columns.start, columns.stop, workgroup.width) as start:
            column = workgroup.lane + start
            strip = Strip(start, column, column < columns.part_width if needs_mask else None)
            b_start = pair.offset + pair.rank * num_inputs
            b = strip_rows(workgroup, adapters, b_start, columns.part_width, pair.rank, strip)
            terms = _expand(workgroup, op, b, pair.rank, low_rank, strip)
            rows = [out.row(token).starting_at(columns.part_offset) for token in tokens]
            olds = [workgroup.read(row, strip) if y else 0.0 for row in rows]
            for at, (row, old, term) in enumerate(zip(rows, olds, terms, strict=True)):
                # A repeated token is written once. NVIDIA's Vulkan driver would add its term again.
                differs = [tokens[at] != earlier for earlier in tokens[:at]]
                with kernel.when(reduce(operator.and_, differs)) if differs else nullcontext():
                    workgroup.write(row, strip, workgroup.fma(term, scales[at], old))


def inverse_rms_of(
    workgroup: Workgroup, x: Buffer, tokens: Sequence[Value], epsilon: float
) -> list[Value]:
    """Returns the RMS norm's factor for each of these rows of `x`."""
    readers = (partial(workgroup.read, x.row(token)) for token in tokens)
    return [workgroup.inverse_rms(x.fixed(1), epsilon, read) for read in readers]


def strip_rows(
    workgroup: Workgroup,
    adapters: Buffer,
    offset: Value,
    num_rows: Value | int,
    num_columns: Value | int,
    strip: Strip,
) -> View:
    """Returns a [column, row] view of a stored matrix, valid for reading this strip of its rows."""
    # Row r of column c is at (tile * num_columns + c) * 16 + r % 16, where tile = r // 16.
    # Reading a strip adds r, which is tile * 16 + r % 16: hence `num_columns - 1`.
    tile = workgroup.scalar_index(strip).min(num_rows - 1) // RANK_STEP
    return adapters.strided(offset + tile * (num_columns - 1) * RANK_STEP, column=RANK_STEP, row=1)


def _shrink(
    workgroup: Workgroup,
    op: Adapt,
    x: Buffer,
    gains: View | None,
    tokens: list[Value],
    adapters: Buffer,
    pair: Stored,
    low_rank: View,
) -> None:
    """Fills `low_rank` with A @ (x * gains), 16 ranks at a time."""
    num_inputs = x.fixed(1)
    with workgroup.kernel.loop(0, pair.rank, RANK_STEP) as first_rank:
        sums = [workgroup.variable(0.0) for _ in tokens]
        # Lanes run along the flat [input][16], so lane i always has rank `first_rank + i % 16`.
        with workgroup.across(num_inputs * RANK_STEP) as strip:
            column = (workgroup.scalar_index(strip) // RANK_STEP).min(num_inputs - 1)
            stored = workgroup.load(adapters, pair.offset + first_rank * num_inputs, strip)
            weight = workgroup.widen(stored, op.kind)
            if gains:
                weight *= gains[column]
            for total, token in zip(sums, tokens, strict=True):
                total.set(workgroup.fma(weight, x.by_rows()[token, column], total))
        for row, total in enumerate(sums):
            workgroup.sum_columns(total, low_rank.buffer, low_rank.address(row, first_rank))


def _expand(
    workgroup: Workgroup, op: Adapt, b: View, rank: Value, low_rank: View, strip: Strip
) -> list[Value]:
    """Returns a strip of B @ low_rank for each token of the band."""
    sums = [workgroup.variable(0.0) for _ in range(BAND)]
    with workgroup.kernel.loop(0, rank) as r:
        weight = workgroup.widen(workgroup.read(b.at(r), strip), op.kind)
        for row, total in enumerate(sums):
            total.set(workgroup.fma(weight, low_rank[row, r], total))
    return [total.now for total in sums]


def _find_columns(widths: Sequence[int], max_columns: int, range_index: Value) -> _Columns:
    """Cuts each part into ranges of up to `max_columns`, and returns the range with this index."""
    counts = [ceil_div(width, max_columns) for width in widths[:-1]]
    first_ranges = list(itertools.accumulate(counts, initial=0))

    def of_part(numbers: Sequence[int]) -> Value:
        """Picks the number for the range's part, by a chain of selects."""
        found = range_index.code.constant(numbers[0], INDEX)
        for first_range, number in zip(first_ranges[1:], numbers[1:], strict=True):
            found = (range_index >= first_range).where(number, found)
        return found

    width = of_part(widths)
    start = (range_index - of_part(first_ranges)) * max_columns
    return _Columns(
        part=of_part(range(len(widths))),
        part_offset=of_part(list(itertools.accumulate(widths[:-1], initial=0))),
        part_width=width,
        start=start,
        stop=(start + max_columns).min(width),
    )
