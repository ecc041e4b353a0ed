"""Kernels that gather rows by index.

A workgroup takes one row of the output: it reads the index, clamps it, and copies the row with its
lanes along the columns. The f32 tensors are all [row][column].
"""

from sharkrun.bundle.signature import Pick, Picked
from sharkrun.export.kernels.common.paged import position_of, row_of
from sharkrun.export.kernels.dsl.memory import Buffer, View
from sharkrun.export.kernels.dsl.values import INDEX, Value
from sharkrun.export.kernels.dsl.workgroup import Workgroup
from sharkrun.export.ops import AddPositions, AtPositions, Concatenate, Take


def token_at(vocab_size: int, tokens: Buffer, previous: Buffer, row: Value) -> Value:
    """Returns the token to embed. -1 - p stands for the one that the last step sampled in row p."""
    given = tokens[row]
    previous_row = (-1 - given).clamp(0, previous.size(0) - 1)
    is_pending = given < 0
    token = is_pending.where(previous.by_rows()[previous_row, Picked.TOKEN], given)
    return token.clamp(0, vocab_size - 1)


def take(workgroup: Workgroup, op: Take, x: Buffer, picks: Buffer, out: Buffer) -> None:
    """Copies the rows of `x` whose logits are wanted."""
    (row,) = workgroup.grid(picks.size(0))
    source = picks.by_rows()[row, Pick.SOURCE].clamp(0, x.size(0) - 1).to(INDEX)
    with workgroup.across(x.fixed(1)) as strip:
        workgroup.write(out.row(row), strip, workgroup.read(x.row(source), strip))


def add_positions(
    workgroup: Workgroup, op: AddPositions, x: Buffer, rows: Buffer, table: Buffer, out: Buffer
) -> None:
    """Adds row `position` of a learned table to each token."""
    (token,) = workgroup.grid(x.size(0))
    entry = _entry_for(workgroup, token, rows, table)
    with workgroup.across(x.fixed(1)) as strip:
        total = workgroup.read(x.row(token), strip) + workgroup.read(entry, strip)
        workgroup.write(out.row(token), strip, total)


def at_positions(
    workgroup: Workgroup, op: AtPositions, x: Buffer, rows: Buffer, table: Buffer, out: Buffer
) -> None:
    """Copies row `position` of a table for each token."""
    (token,) = workgroup.grid(x.size(0))
    entry = _entry_for(workgroup, token, rows, table)
    with workgroup.across(table.fixed(1)) as strip:
        workgroup.write(out.row(token), strip, workgroup.read(entry, strip))


def _entry_for(workgroup: Workgroup, token: Value, rows: Buffer, table: Buffer) -> View:
    position = position_of(rows, row_of(workgroup, rows, token), token)
    return table.row(position.clamp(0, table.fixed(0) - 1).to(INDEX))


def concatenate(workgroup: Workgroup, op: Concatenate, *buffers: Buffer) -> None:
    *parts, out = buffers
    (row,) = workgroup.grid(parts[0].size(0))
    start = 0
    for part in parts:
        with workgroup.across(part.fixed(1)) as strip:
            x = workgroup.read(part.row(row), strip)
            workgroup.write(out.row(row).starting_at(start), strip, x)
        start += part.fixed(1)
