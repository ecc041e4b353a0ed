"""Lays out what a step needs to know of its rows' images: see `ImageToken` in the signature."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from sharkrun.bundle.manifest import Vision
from sharkrun.bundle.signature import ImageToken
from sharkrun.images.patches import Floats
from sharkrun.scheduling import LlmTask, LlmTaskInput
from sharkrun.scheduling.tasks import ImageSpan


def has_image_tokens(task: LlmTask) -> bool:
    pairs = zip(task.rows, task.images, strict=False)
    return any(spans and spans[-1].stop > row.start_position for row, spans in pairs)


class ImageTables:
    """The tables `image_tokens` and `features` of one task."""

    def __init__(self, task: LlmTask, vision: Vision, features: Mapping[bytes, Floats]) -> None:
        lengths = [len(row.tokens) for row in task.rows]
        *offsets, num_tokens = itertools.accumulate(lengths, initial=0)
        self.tokens = np.full((num_tokens, len(ImageToken)), -1, np.int32)
        self.runs: list[slice] = []  # Of the step's tokens, where they stand for images.
        self.num_features = 0
        self._features: list[Floats] = []
        if vision.has_axes:
            leads = [row.start_position - at for row, at in zip(task.rows, offsets, strict=True)]
            positions = np.arange(num_tokens) + np.repeat(leads, lengths)
            self.tokens[:, ImageToken.TIME :] = positions[:, None]
        for row, offset, spans in zip(task.rows, offsets, task.images, strict=False):
            for span in spans:
                self._add(row, offset, span, features)
                if vision.has_axes:
                    _place(self.tokens[offset : offset + len(row.tokens)], row.start_position, span)

    def write(self, tokens: NDArray[np.int32], features: NDArray[np.int32]) -> None:
        tokens[:] = self.tokens
        if self._features:
            np.concatenate(self._features, out=features[: self.num_features].view(np.float32))

    def _add(
        self, row: LlmTaskInput, offset: int, span: ImageSpan, features: Mapping[bytes, Floats]
    ) -> None:
        start = max(span.start, row.start_position)
        count = min(span.stop, row.start_position + len(row.tokens)) - start
        if count > 0:
            first = offset + start - row.start_position
            self.runs.append(slice(first, first + count))
            self.tokens[self.runs[-1], ImageToken.FEATURE] = self.num_features + np.arange(count)
            self._features.append(features[span.key][start - span.start :][:count])
            self.num_features += count


def _place(tokens: NDArray[np.int32], start: int, span: ImageSpan) -> None:
    """Sets the rotary positions of a row's tokens, from an image's first to the row's last."""
    first = max(span.start, start)
    index = np.arange(first, start + len(tokens)) - span.start  # Within the image.
    inside = np.stack([0 * index, *np.divmod(index, span.columns)], 1) + span.start - span.lag
    after = (index + span.start - span.lag_after)[:, None]
    positions = np.where(index[:, None] < span.length, inside, after)
    tokens[first - start :, ImageToken.TIME :] = positions


def split_at_images(task: LlmTask) -> tuple[LlmTask, list[int]]:
    """Gives each image's tokens a row of their own, and returns how far ahead each row sees."""
    rows: list[LlmTaskInput] = []
    window_pages: list[Sequence[int]] = []
    horizons = []
    for index, row in enumerate(task.rows):
        spans = task.images[index] if task.images else ()
        start = row.start_position
        stop = start + len(row.tokens)
        ends = {span.stop for span in spans}
        cuts = sorted(at for at in ends | {span.start for span in spans} if start < at < stop)
        for first, end in itertools.pairwise([start, *cuts, stop]):
            num_logits = min(max(row.num_logits - (stop - end), 0), end - first)
            tokens = row.tokens[first - start : end - start]
            rows.append(row._replace(tokens=tokens, start_position=first, num_logits=num_logits))
            window_pages += task.window_pages[index : index + 1]
            horizons.append(end - 1 if end in ends else 0)
    return replace(task, rows=tuple(rows), window_pages=tuple(window_pages), images=()), horizons
