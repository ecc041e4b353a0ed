"""The rows of a task while it is being filled, and what `commit` needs to know of them."""

import functools
from collections import abc
from dataclasses import dataclass, field

from sharkrun.scheduling.sequences import Sequence
from sharkrun.scheduling.tasks import EncoderStage, ImageSpan, LlmTaskInput, PendingToken, RowState

# A named tuple's own constructor is written in Python, and takes twice as long.
_new_tuple = tuple.__new__


@functools.cache
def _pending(logit_index: int) -> tuple[PendingToken]:
    return (PendingToken(logit_index),)


@dataclass(slots=True)
class Plan:
    task_number: int
    rows: list[LlmTaskInput] = field(default_factory=list)
    owners: list[Sequence] = field(default_factory=list)  # Each row's.
    epochs: list[int] = field(default_factory=list)  # Each owner's, when its row was added.
    # The cache fills one of these for each row, if the model has such layers.
    window_pages: list[abc.Sequence[int]] = field(default_factory=list)
    states: list[RowState] = field(default_factory=list)
    encoder_stages: list[EncoderStage] = field(default_factory=list)
    images: list[tuple[ImageSpan, ...]] = field(default_factory=list)  # For each row, or none.
    dropped_images: list[bytes] = field(default_factory=list)
    encoder_cost: int = 0  # In tokens.
    num_tokens: int = 0
    num_logits: int = 0
    num_prefill_tokens: int = 0
    num_drafted: int = 0
    num_attended: int = 0  # The sum of every token's position.

    def add_chunk(self, sequence: Sequence, count: int) -> None:
        """Adds a row with the next `count` tokens of a prompt."""
        start = sequence.planned
        stop = start + count
        first_logit = sequence.first_logit
        num_logits = count if first_logit <= start else max(stop - first_logit, 0)
        request = sequence.request
        row = LlmTaskInput(
            request.task_id,
            tuple(sequence.tokens[start:stop]),
            start,
            sequence.pages,
            num_logits,
            sequence.choice,
            request.adapter,
        )
        self.rows.append(row)
        self.owners.append(sequence)
        self.epochs.append(sequence.epoch)

        sequence.planned = stop
        sequence.pending_task = self.task_number
        sequence.pending_logit_index = self.num_logits + num_logits - 1
        sequence.group.usage.num_tokens += count
        self.num_tokens += count
        self.num_logits += num_logits
        self.num_attended += count * (start + stop) // 2

    def add_decodes(self, sequences: list[Sequence]) -> None:
        """Adds a row of one token for each sequence. Most of a plan's time is spent here."""
        rows = self.rows
        epochs = self.epochs
        task_number = self.task_number
        num_attended = 0
        for logit_index, sequence in enumerate(sequences, self.num_logits):
            position = sequence.planned
            tokens: tuple[int | PendingToken]
            if position < sequence.length:
                tokens = (sequence.tokens.output[-1],)
            else:  # The task before this one is still sampling it.
                tokens = _pending(sequence.pending_logit_index)
            request = sequence.request
            pages = sequence.pages
            row = request.task_id, tokens, position, pages, 1, sequence.choice, request.adapter
            rows.append(_new_tuple(LlmTaskInput, row))
            epochs.append(sequence.epoch)
            sequence.planned = position + 1
            sequence.pending_task = task_number
            sequence.pending_logit_index = logit_index
            sequence.group.usage.num_tokens += 1
            num_attended += position
        self.owners += sequences
        self.num_tokens += len(sequences)
        self.num_logits += len(sequences)
        self.num_attended += num_attended

    def add_draft(self, sequence: Sequence, draft: tuple[int, ...]) -> None:
        """Appends a draft to the last row, which is this sequence's."""
        row = self.rows[-1]
        count = len(draft)
        self.rows[-1] = row._replace(
            tokens=row.tokens + draft, pages=sequence.pages, num_logits=row.num_logits + count
        )
        sequence.planned += count
        sequence.pending_task = None  # Which token comes next is unknown until `commit`.
        self.num_tokens += count
        self.num_logits += count
        self.num_drafted += count
        self.num_attended += count * sequence.planned
