"""Lays an image out as the arguments of the tower's stages. `bundle.signature` describes them.

The patches that merge into one token are consecutive, and tokens come row by row. Attention does
not depend on that order, and merging is then only another view of the same memory.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from sharkrun.bundle.manifest import Vision

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]
# For each patch, some rows of the table of position embeddings, and the weight of each.
Taps = tuple[Integers, Floats]


def patches(vision: Vision, pixels: NDArray[np.uint8]) -> Floats:
    """Returns the first stage's input, from [height, width, channel]."""
    size = vision.patch_size
    merge = vision.merge_size
    rows, columns = (side // (size * merge) for side in pixels.shape[:2])
    whole = pixels[: rows * merge * size, : columns * merge * size]
    grid = whole.reshape(rows, merge, size, columns, merge, size, 3)
    by_patch = grid.transpose(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3, size * size)
    scale, offset = (np.array(vision.settings[name], np.float32) for name in ("scale", "offset"))
    values = by_patch * scale[:, None] + offset[:, None]
    if vision.settings.get("channels_last"):
        values = values.transpose(0, 2, 1)
    if (num_frames := vision.settings.get("frames", 1)) > 1:  # A still is a clip of like frames.
        values = np.repeat(values, num_frames, axis=1)
    return np.ascontiguousarray(values, np.float32).reshape(len(values), -1)


def places(vision: Vision, height: int, width: int) -> Floats:
    """Returns `places` for an image of so many pixels."""
    merge = vision.merge_size
    counts = [side // (vision.patch_size * merge) for side in (height, width)]
    token_row, token_column, row, column = np.indices((*counts, merge, merge)).reshape(4, -1)
    row += token_row * merge
    column += token_column * merge
    columns: list[Integers | Floats] = [*_TAPS[vision.settings["positions"]](vision, row, column)]
    if frequencies := vision.settings.get("frequencies"):
        along = np.stack([row, column], 1).astype(np.float32)
        angles = (along[..., None] * np.array(frequencies, np.float32)).reshape(len(row), -1)
        columns += [np.cos(angles), np.sin(angles)]
    return np.concatenate(columns, 1, dtype=np.float32)


def _from_grid(vision: Vision, row: Integers, column: Integers) -> Taps:
    """The table has a vector for each patch of a square."""
    lines = np.array(vision.settings["lines"])  # The table's row or column for each of the image's.
    index = lines[row] * len(lines) + lines[column]
    return index[:, None], np.ones((len(row), 1), np.float32)


def _interpolated(vision: Vision, row: Integers, column: Integers) -> Taps:
    """The table is a square, which is stretched over the image with its corners aligned."""
    side = vision.settings["table_side"]

    def neighbours(index: Integers) -> Taps:
        source = index.astype(np.float32) * (side - 1) / np.float32(max(index.max(), 1))
        before = np.floor(source)
        lines = np.minimum(before.astype(np.int64)[:, None] + [0, 1], side - 1)
        return lines, np.stack([1 - (source - before), source - before], 1)

    rows, row_weights = neighbours(row)
    columns, column_weights = neighbours(column)
    index = rows[:, :, None] * side + columns[:, None]
    weights = row_weights[:, :, None] * column_weights[:, None]
    return index.reshape(-1, 4), weights.reshape(-1, 4)


def _by_axis(vision: Vision, row: Integers, column: Integers) -> Taps:
    """The table has a vector for each column, and then one for each row."""
    index = np.stack([column, vision.settings["table_side"] + row], 1)
    return index, np.ones(index.shape, np.float32)


_TAPS: dict[str, Callable[[Vision, Integers, Integers], Taps]] = {
    "grid": _from_grid,
    "interpolated": _interpolated,
    "by_axis": _by_axis,
}
