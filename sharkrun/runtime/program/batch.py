"""Lays a task out as the tables of `signature`, and reads the answer back."""

import itertools
import struct
from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sharkrun.bundle.manifest import Manifest, Vision
from sharkrun.bundle.signature import (
    BAND,
    Edit,
    ImageToken,
    Penalty,
    Pick,
    Picked,
    Row,
    Segment,
    State,
    mask_width,
)
from sharkrun.images.patches import Floats
from sharkrun.runtime.program.image_tables import ImageTables, split_at_images
from sharkrun.runtime.selection import EDIT, Selected, Selection
from sharkrun.scheduling import LlmTask, LlmTaskInput, PendingToken
from sharkrun.scheduling.tasks import RowState

Array = NDArray[np.int32]
_PICK = struct.Struct("<ififfQiiiii")  # The fields of `Pick`, with the key's two halves as one.
_PENALTY = struct.Struct("<fffi")
_NO_PENALTY = bytes(_PENALTY.size)
_PENALTIES = 5  # That table's place among the others.
_SIDE = 6  # That of `window_rows` or `states`.


class TableSpec(NamedTuple):
    """What a module fixes about its tables."""

    vocab_size: int  # Or the width of a pooling model's vectors.
    has_penalties: bool = True  # False in signature 1.
    has_window: bool = False
    has_state: bool = False
    pools: bool = False
    vision: Vision | None = None

    @property
    def has_side(self) -> bool:
        return self.has_window or self.has_state

    @staticmethod
    def of(manifest: Manifest) -> "TableSpec":
        return TableSpec(
            manifest.output_width,
            has_penalties=manifest.signature_version > 1,
            has_window=manifest.window > 0,
            has_state=manifest.has_state,
            pools=manifest.pooling is not None,
            vision=manifest.vision,
        )


class BatchShape(NamedTuple):
    """The sizes of a step's tables. Steps of one shape can share their command buffers."""

    num_tokens: int
    num_rows: int
    num_pages: int  # In each row's page table.
    num_picks: int
    num_edits: int = 1
    num_masks: int = 1
    num_bands: int = 0  # 0 without adapters.
    num_features: int = 1

    def tables(self, spec: TableSpec) -> list[tuple[int, ...]]:
        """Returns the shapes of the tables that the host writes, in the order of `signature`."""
        shapes = [
            (self.num_tokens,),
            (self.num_rows, Row.PAGES + self.num_pages),
            (self.num_picks, len(Pick)),
            (self.num_edits, len(Edit)),
            (self.num_masks, mask_width(spec.vocab_size)),
        ]
        if spec.has_penalties:
            shapes.append((self.num_picks, len(Penalty)))
        if spec.has_window:
            shapes.append((self.num_rows, Row.PAGES + self.num_pages))
        if spec.has_state:
            shapes.append((self.num_tokens, len(State)))
        if spec.pools:
            shapes.append((self.num_picks, len(Segment)))
        if spec.vision:
            shapes.append((self.num_tokens, len(ImageToken)))
            shapes.append((self.num_features, spec.vision.feature_width))
        return [*shapes, (self.num_bands, 1 + BAND)] if self.num_bands else shapes


class Batch:
    """A task's rows, with a selection for each of the logits that they want, in order."""

    def __init__(
        self,
        task: LlmTask,
        selections: Sequence[Selection],
        spec: TableSpec,
        slots: Mapping[str, int] | None = None,
        page_multiple: int = 1,
        splits_rows: bool = False,
        features: Mapping[bytes, Floats] | None = None,
    ) -> None:
        """The page table is padded to `page_multiple`, and edits and masks to a power of two.

        With `splits_rows`, each token gets a row of its own. `features` are given for `prefill`.
        """
        vision = spec.vision
        self._images = None
        if vision and (features is not None or vision.has_axes):
            self._images = ImageTables(task, vision, features or {})
        self._horizons: list[int] = []
        if vision and vision.is_bidirectional and features is not None:
            task, self._horizons = split_at_images(task)
        self._states = _states_table(task) if spec.has_state else None
        task = _one_token_rows(task) if splits_rows else task
        rows = task.rows
        # This runs for every step, so it works on whole columns where it can.
        _, row_tokens, self._starts, self._pages, num_logits, *_ = zip(*rows, strict=True)
        self._window_pages = task.window_pages or self._pages
        self._tokens = [
            -1 - token.index if isinstance(token, PendingToken) else token
            for token in itertools.chain.from_iterable(row_tokens)
        ]
        if vision and self._images:
            for run in self._images.runs:
                self._tokens[run] = [vision.stand_in] * (run.stop - run.start)
        stops = list(itertools.accumulate(map(len, row_tokens)))
        self._offsets = [0, *stops[:-1]]
        sources = _logit_sources(stops, num_logits)
        self._first_edits: dict[bytes, int] = {}  # Where each distinct run of edits starts.
        self._num_edits = 0
        self._masks: list[bytes] = []
        self._mask_bytes = 4 * mask_width(spec.vocab_size)
        self._spec = spec
        self._penalties = b"".join(
            [
                _PENALTY.pack(*each.penalties) if each.penalties else _NO_PENALTY
                for each in selections
            ]
        )
        self._picks = self._pack_picks(sources, selections)
        self._segments = [each.segments for each in selections] if spec.pools else []
        self._bands = _lora_bands(rows, slots) if slots else []
        width = max(map(len, self._pages)) + bool(self._horizons)
        self.shape = BatchShape(
            num_tokens=len(self._tokens),
            num_rows=len(rows),
            num_pages=width + -width % page_multiple,
            num_picks=len(selections) or 1,
            num_edits=_next_power_of_two(self._num_edits),
            num_masks=_next_power_of_two(len(self._masks)),
            num_bands=len(self._bands),
            num_features=_next_power_of_two(self._images.num_features if self._images else 0),
        )

    def arrays(self) -> list[Array]:
        """Returns the tables, each in an array of its own."""
        arrays = [np.zeros(shape, np.int32) for shape in self.shape.tables(self._spec)]
        self.write(Tables(arrays, self._spec))
        return arrays

    def write(self, tables: "Tables") -> None:
        """Fills tables of its own shape. Their padding keeps whatever it held: none is used."""
        tables.tokens[:] = array("i", self._tokens)
        tables.rows.write(self._offsets, self._starts, self._pages)
        if tables.window_rows:
            tables.window_rows.write(self._offsets, self._starts, self._window_pages)
        if self._horizons:
            for rows in filter(None, (tables.rows, tables.window_rows)):
                rows.write_horizons(self._horizons)
        if self._images:
            self._images.write(*tables.arrays[_SIDE + self._spec.has_side :][:2])
        if self._states is not None:
            tables.arrays[_SIDE][:] = self._states
        tables.picks[:] = self._picks
        for table, records in ((tables.edits, self._first_edits), (tables.masks, self._masks)):
            if records:
                data = b"".join(records)
                table[: len(data)] = data
        if self._spec.has_penalties:
            tables.arrays[_PENALTIES].data.cast("B")[:] = self._penalties or _NO_PENALTY
        if self._segments:
            tables.arrays[-1][:] = self._segments
        if self._bands:
            tables.arrays[-1][:] = self._bands

    def _pack_picks(self, sources: Sequence[int], selections: Sequence[Selection]) -> bytes:
        """Packs the table of picks, and collects the edits and masks that they refer to.

        No table may be empty, so with no selection there is one pick of zeros, which goes unused.
        """
        picks = []
        masks = self._masks
        for source, selection in zip(sources, selections, strict=True):
            temperature, top_k, top_p, min_p, key, num_top, target, edits, mask, _, _ = selection
            picks.append(
                _PICK.pack(
                    source,
                    min(1 / temperature, 1e30) if temperature else 0.0,
                    top_k,
                    top_p,
                    min_p,
                    key,
                    -1 if target is None else target,
                    num_top,
                    self._place_edits(edits) if edits else 0,
                    len(edits) // EDIT.size,
                    -1 if mask is None else len(masks),
                )
            )
            if mask is not None:
                masks.append(mask[: self._mask_bytes].ljust(self._mask_bytes, b"\0"))
        return b"".join(picks) or bytes(_PICK.size)

    def _place_edits(self, edits: bytes) -> int:
        """Returns where these edits start in the table, and adds them to it if they are new."""
        if edits not in self._first_edits:
            self._first_edits[edits] = self._num_edits
            self._num_edits += len(edits) // EDIT.size
        return self._first_edits[edits]


class _RowsTable:
    """The host memory of `rows`, or of `window_rows`."""

    def __init__(self, table: Array) -> None:
        self._table = table
        self._offsets = table[:, Row.OFFSET].data
        self._starts = table[:, Row.START].data
        self.written: Sequence[Sequence[int]] = ()  # The page tables that the memory holds.

    def write(
        self, offsets: Sequence[int], starts: Sequence[int], pages: Sequence[Sequence[int]]
    ) -> None:
        """Writes the rows, but not a page table that is the very object written there last time.

        So a page table must be replaced when it changes, and never changed in place.
        """
        self._offsets[:] = array("i", offsets)
        self._starts[:] = array("i", starts)
        for index, (new, old) in enumerate(itertools.zip_longest(pages, self.written)):
            if new is not old:
                self._table[index, Row.PAGES : Row.PAGES + len(new)] = new
        self.written = pages

    def write_horizons(self, horizons: Sequence[int]) -> None:
        """Fills the last column, which no page table reaches."""
        self._table[:, -1] = horizons


class Tables:
    """The host memory that batches of one shape are written to."""

    def __init__(self, arrays: Sequence[Array], spec: TableSpec) -> None:
        self.arrays = arrays
        tokens, rows, picks, edits, masks, *_ = arrays
        self.tokens = tokens.data
        self.rows = _RowsTable(rows)
        self.window_rows = _RowsTable(arrays[_SIDE]) if spec.has_window else None
        self.picks, self.edits, self.masks = (each.data.cast("B") for each in (picks, edits, masks))

    def invalidate(self) -> None:
        """Notes that something else has been written to the memory."""
        self.rows.written = ()
        if self.window_rows:
            self.window_rows.written = ()


def _one_token_rows(task: LlmTask) -> LlmTask:
    """Splits rows into single tokens. That is safe: a step writes all its keys, then reads any."""
    rows = [
        row._replace(
            tokens=(token,),
            start_position=row.start_position + index,
            num_logits=1 if index >= len(row.tokens) - row.num_logits else 0,
        )
        for row in task.rows
        for index, token in enumerate(row.tokens)
    ]
    tables = zip(task.rows, task.window_pages, strict=False)
    window_pages = [table for row, table in tables for _ in row.tokens]
    return LlmTask(tuple(rows), window_pages=tuple(window_pages))


def _states_table(task: LlmTask) -> Array:
    states = task.states or [RowState(slot) for slot in range(len(task.rows))]
    lengths = [len(row.tokens) for row in task.rows]
    *offsets, num_tokens = itertools.accumulate(lengths, initial=0)
    table = np.zeros((num_tokens, len(State)), np.int32)
    table[:, State.SLOT] = np.repeat([state.slot for state in states], lengths)
    table[offsets, State.LENGTH] = lengths
    table[:, State.SAVE] = -1
    for offset, state in zip(offsets, states, strict=True):
        for index, slot in state.saves:
            table[offset + index, State.SAVE] = slot
    return table


def unpack(picked: Array, selections: Sequence[Selection], vocab_size: int) -> list[Selected]:
    """Reads the module's `picked` result, whose float fields hold f32 bits."""
    floats = picked.view(np.float32)
    tokens = picked[:, Picked.TOKEN].tolist()
    logprobs = floats[:, Picked.LOGPROB].tolist()
    results = []
    for index, selection in enumerate(selections):
        top = []
        if selection.num_top:
            count = min(selection.num_top, vocab_size)
            top_tokens = picked[index, Picked.TOP_TOKENS :][:count].tolist()
            top_logprobs = floats[index, Picked.TOP_LOGPROBS :][:count].tolist()
            top = list(zip(top_tokens, top_logprobs, strict=True))
        results.append(Selected(tokens[index], logprobs[index], top))
    return results


def _logit_sources(stops: Sequence[int], num_logits: Sequence[int]) -> Sequence[int]:
    """Returns the indexes of the tokens whose logits are wanted: the last few of each row."""
    if stops[-1] == sum(num_logits):
        return range(stops[-1])
    runs = (range(stop - count, stop) for stop, count in zip(stops, num_logits, strict=True))
    return list(itertools.chain.from_iterable(runs))


def _lora_bands(rows: Sequence[LlmTaskInput], slots: Mapping[str, int]) -> list[list[int]]:
    """Groups the tokens' indexes by adapter slot, `BAND` at a time, each band after its slot."""
    by_slot: dict[int, list[int]] = defaultdict(list)
    indexes = itertools.count()
    for row in rows:
        slot = -1 if row.adapter is None else slots[row.adapter]
        by_slot[slot] += itertools.islice(indexes, len(row.tokens))
    bands = []
    for slot, tokens in by_slot.items():
        for start in range(0, len(tokens), BAND):
            band = tokens[start : start + BAND]
            padding = band[:1] * (BAND - len(band))  # A short band repeats a token.
            bands.append([slot, *band, *padding])
    return bands


def _next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length() if count else 1
