"""Kernels that gather rows for an image's patches and tokens.

A workgroup takes one row of the output: it reads the indexes, clamps them, and combines the rows
that they name with its lanes along the columns. All tensors are [row][column].
"""

from sharkrun.bundle.signature import ImageToken
from sharkrun.export.kernels.dsl.memory import Buffer, View
from sharkrun.export.kernels.dsl.values import F32, I32, INDEX, Value
from sharkrun.export.kernels.dsl.workgroup import Workgroup
from sharkrun.export.ops.images import AddRows, AtAxes, InsertFeatures


def add_rows(
    workgroup: Workgroup, op: AddRows, x: Buffer, places: Buffer, table: Buffer, out: Buffer
) -> None:
    (patch,) = workgroup.grid(x.size(0))
    place = places.row(patch.min(places.size(0) - 1))
    taps = [
        (_row(table, place[tap].to(I32)), place[op.num_taps + tap]) for tap in range(op.num_taps)
    ]
    with workgroup.across(x.fixed(1)) as strip:
        total = workgroup.read(x.row(patch), strip)
        for row, weight in taps:
            total = workgroup.fma(workgroup.read(row, strip), weight, total)
        workgroup.write(out.row(patch), strip, total)


def insert_features(
    workgroup: Workgroup,
    op: InsertFeatures,
    x: Buffer,
    image_tokens: Buffer,
    features: Buffer,
    out: Buffer,
) -> None:
    (token,) = workgroup.grid(x.size(0))
    index = image_tokens.by_rows()[token.min(image_tokens.size(0) - 1), ImageToken.FEATURE]
    row = _row(features, index)
    with workgroup.across(x.fixed(1)) as strip:
        feature = workgroup.read(row, strip).view(F32)
        chosen = (index < 0).where(workgroup.read(x.row(token), strip), feature)
        workgroup.write(out.row(token), strip, chosen)


def at_axes(
    workgroup: Workgroup, op: AtAxes, image_tokens: Buffer, table: Buffer, out: Buffer
) -> None:
    (token,) = workgroup.grid(image_tokens.size(0))
    axes = ImageToken.TIME, ImageToken.ROW, ImageToken.COLUMN
    rows = [_row(table, image_tokens.by_rows()[token, axis]) for axis in axes]
    with workgroup.across(table.fixed(1)) as strip:
        pair = strip.index % (table.fixed(1) // 2)
        by_time, by_row, by_column = (workgroup.read(row, strip) for row in rows)
        is_row = (pair % 3 == 1) & (pair < 3 * op.row_pairs)
        is_column = (pair % 3 == 2) & (pair < 3 * op.column_pairs)
        chosen = is_row.where(by_row, is_column.where(by_column, by_time))
        workgroup.write(out.row(token), strip, chosen)


def _row(table: Buffer, index: Value) -> View:
    return table.row(index.clamp(0, table.size(0) - 1).to(INDEX))
