"""The kernels at the two ends of an encoder. Lanes run along the columns.

A sequence's tokens are pooled in order, so its bits do not depend on the batch.
"""

from sharkrun.bundle.signature import Segment
from sharkrun.export.kernels.common.bidirectional import sequence_bounds
from sharkrun.export.kernels.common.paged import row_of
from sharkrun.export.kernels.dsl.memory import Buffer
from sharkrun.export.kernels.dsl.values import F32, I32, INDEX, Value
from sharkrun.export.kernels.dsl.workgroup import LOWEST, Strip, Workgroup
from sharkrun.export.ops import AddPositionsAndTypes, Pool


def add_positions_and_types(
    workgroup: Workgroup,
    op: AddPositionsAndTypes,
    x: Buffer,
    tokens: Buffer,
    rows: Buffer,
    segments: Buffer,
    positions: Buffer,
    types: Buffer | None,
    out: Buffer,
) -> None:
    """A workgroup takes one token."""
    kernel = workgroup.kernel
    (token,) = workgroup.grid(x.size(0))
    row = row_of(workgroup, rows, token)
    start, _ = sequence_bounds(rows, row, x.size(0))
    position = token - start
    if op.pad_token is not None:
        counted = kernel.variable(op.pad_token + 1, INDEX)
        with kernel.loop(start, token) as earlier:
            counted.set((tokens[earlier] == op.pad_token).where(counted, counted + 1))
        position = (tokens[token] == op.pad_token).where(op.pad_token, counted)
    terms = [positions.row(position.clamp(0, positions.fixed(0) - 1))]
    if types:
        second = _field(segments, row, Segment.SECOND)
        is_second = (second > 0) & (token - start >= second)
        terms.append(types.row(is_second.where(min(types.fixed(0) - 1, 1), token * 0)))
    with workgroup.across(x.fixed(1)) as strip:
        first, *others = (workgroup.read(term, strip) for term in terms)
        workgroup.write(
            out.row(token), strip, workgroup.read(x.row(token), strip) + sum(others, first)
        )


def pool(
    workgroup: Workgroup, op: Pool, x: Buffer, rows: Buffer, segments: Buffer, out: Buffer
) -> None:
    """A workgroup takes one sequence."""
    kernel = workgroup.kernel
    width = x.fixed(1)
    (row,) = workgroup.grid(rows.size(0))
    start, stop = sequence_bounds(rows, row, x.size(0))
    first = start + _field(segments, row, Segment.FIRST_POOLED).clamp(0, stop - start - 1)

    def reduce(mode: str, strip: Strip) -> Value:
        if mode in ("cls", "lasttoken"):
            return workgroup.read(x.row(first if mode == "cls" else stop - 1), strip)
        total = workgroup.variable(LOWEST if mode == "max" else 0.0)
        weights = kernel.variable(0.0)
        with kernel.loop(first, stop) as token:
            value = workgroup.read(x.row(token), strip)
            weight = (token - start + 1).to(I32).to(F32) if mode == "weightedmean" else 1.0
            total.set(total.max(value) if mode == "max" else workgroup.fma(value, weight, total))
            weights.set(weights + weight)
        if mode == "max":
            return total
        return total / (weights.math("sqrt") if mode == "mean_sqrt_len_tokens" else weights)

    for index, mode in enumerate(op.modes):
        with workgroup.across(width) as strip:
            workgroup.write(out.row(row).starting_at(index * width), strip, reduce(mode, strip))


def _field(segments: Buffer, row: Value, field: Segment) -> Value:
    return segments.by_rows()[row.min(segments.size(0) - 1), field].to(INDEX)
