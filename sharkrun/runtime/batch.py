"""Lays a task out as the arrays of `signature`, and reads the answer back."""

import itertools
import struct
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from sharkrun.runtime.selection import Selected, Selection
from sharkrun.runtime.signature import BAND, Edit, Pick, Picked, Row, mask_width
from sharkrun.scheduling import Earlier, LlmTaskInput

Array = NDArray[np.int32]
_PICK, _EDIT = struct.Struct("<ififfQiiiii"), struct.Struct("<iff")


def singly(rows: Sequence[LlmTaskInput]) -> tuple[LlmTaskInput, ...]:
    """The same work as rows of one token. A step writes all its keys before it reads any."""
    return tuple(
        row._replace(
            tokens=(token,),
            start_position=row.start_position + index,
            num_logits=int(index >= len(row.tokens) - row.num_logits),
        )
        for row in rows
        for index, token in enumerate(row.tokens)
    )


def pack(
    given: Sequence[LlmTaskInput], selections: Sequence[Selection], vocab_size: int
) -> list[Array]:
    """Tokens, rows, picks, edits and masks. `selections` follow the rows' logits in order."""
    tokens: list[int] = []
    sources: list[int] = []
    width = Row.PAGES + max(len(row.pages) for row in given)
    rows = np.zeros((len(given), width), np.int32)
    for into, row in zip(rows, given, strict=True):
        into[Row.OFFSET], into[Row.START] = len(tokens), row.start_position
        into[Row.PAGES : Row.PAGES + len(row.pages)] = row.pages
        tokens += [-1 - each.index if isinstance(each, Earlier) else each for each in row.tokens]
        sources += range(len(tokens) - row.num_logits, len(tokens))

    picks: list[bytes] = []
    edits: list[bytes] = []
    masks: list[bytes] = []
    for source, each in zip(sources, selections, strict=True):
        coldness = min(1 / each.temperature, 1e30) if each.temperature else 0.0
        draw = coldness, each.top_k, each.top_p, each.min_p, each.key
        target = -1 if each.target is None else each.target
        changes = len(edits), len(each.edits), -1 if each.mask is None else len(masks)
        picks.append(_PICK.pack(source, *draw, target, each.num_top, *changes))
        edits += [_EDIT.pack(token, *edit) for token, edit in each.edits.items()]
        if each.mask is not None:
            size = 4 * mask_width(vocab_size)
            masks.append(each.mask[:size].ljust(size, b"\0"))
    tables = (picks, len(Pick)), (edits, len(Edit)), (masks, mask_width(vocab_size))
    return [np.array(tokens, np.int32), rows, *(_table(*each) for each in tables)]


def bands(rows: Sequence[LlmTaskInput], slots: Mapping[str, int]) -> Array:
    by_slot: dict[int, list[int]] = defaultdict(list)
    numbers = itertools.count()
    for row in rows:
        slot = -1 if row.adapter is None else slots[row.adapter]
        by_slot[slot] += itertools.islice(numbers, len(row.tokens))
    table = [
        [slot, *tokens[at : at + BAND], *[tokens[at]] * (at + BAND - len(tokens))]
        for slot, tokens in by_slot.items()
        for at in range(0, len(tokens), BAND)
    ]
    return np.array(table, np.int32)


def _table(records: list[bytes], width: int) -> Array:
    """An empty table gets one row of zeros, which is harmless and unused."""
    return np.frombuffer(b"".join(records) or bytes(4 * width), np.int32).reshape(-1, width)


def unpack(picked: Array, selections: Sequence[Selection], vocab_size: int) -> list[Selected]:
    results = []
    rows = picked.tolist(), picked.view(np.float32).tolist()
    for selection, integers, reals in zip(selections, *rows, strict=False):
        top = [
            (integers[Picked.TOP_TOKENS + rank], reals[Picked.TOP_LOGPROBS + rank])
            for rank in range(min(selection.num_top, vocab_size))
        ]
        results.append(Selected(integers[Picked.TOKEN], reals[Picked.LOGPROB], top))
    return results
