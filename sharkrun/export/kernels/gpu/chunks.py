"""A chunk of one row of logits, as one workgroup holds it.

A row is cut into chunks of 4,096 tokens, whatever the number of rows. A thread holds 16 of them,
as runs of four that it loads at once, or singly if the vocabulary is not a multiple of four.

A greedy row needs no more. Any other copies the chunk to shared memory, and works on it in loops.
Penalties and edits name their tokens in any order, so each of a row's workgroups reads them all.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from sharkrun.bundle.signature import Edit, Penalty, Pick
from sharkrun.export.kernels.common import selection
from sharkrun.export.kernels.common.history import History
from sharkrun.export.kernels.common.scores import Best
from sharkrun.export.kernels.dsl.memory import Buffer
from sharkrun.export.kernels.dsl.values import F32, I32, INDEX, Value, ceil_div
from sharkrun.export.kernels.dsl.workgroup import LOWEST
from sharkrun.export.kernels.gpu.workgroup import GpuWorkgroup, fold

CHUNK = 4096
NO_TOKEN = 2**31 - 1
TAKEN = -3.2e38  # A score below LOWEST, for an entry that is out of the running.


class Tables(NamedTuple):
    """The arguments of `ops.Select`."""

    logits: Buffer
    history: Buffer
    rows: Buffer
    picks: Buffer
    edits: Buffer
    masks: Buffer
    penalties: Buffer


def num_chunks(vocab_size: int) -> int:
    return ceil_div(vocab_size, CHUNK)


def highest(workgroup: GpuWorkgroup, scores: Sequence[Value]) -> Value:
    """Returns the highest of all the threads' scores."""
    return workgroup.reduce(fold(scores, workgroup.larger), workgroup.larger)


def best(workgroup: GpuWorkgroup, scores: Sequence[Value], tokens: Sequence[Value]) -> Best:
    """Returns the highest of all the threads' scores, and the first token that has it."""
    top = highest(workgroup, scores)
    tied = [(s == top).where(token, NO_TOKEN) for s, token in zip(scores, tokens, strict=True)]
    return Best(top, workgroup.reduce(fold(tied, Value.min), Value.min))


@contextmanager
def ranked(
    workgroup: GpuWorkgroup, scores: Sequence[Value], tokens: Sequence[Value], count: Value
) -> Iterator[tuple[Value, Best]]:
    """Loops over the `count` highest scores, in order. Yields a rank and the entry that has it."""
    kernel = workgroup.kernel
    left = [kernel.variable(score) for score in scores]
    with kernel.loop(0, count.to(INDEX)) as rank:
        found = best(workgroup, left, tokens)
        for score, token in zip(left, tokens, strict=True):
            score.set((token == found.column).where(TAKEN, score))
        yield rank.to(I32), found


class Chunk:
    """This thread's `logits`, and all the chunk's `words` in shared memory.

    Logits past the row's end, and NaN, are LOWEST.
    """

    def __init__(self, workgroup: GpuWorkgroup, tables: Tables, row: Value, index: Value) -> None:
        self._workgroup = workgroup
        self._tables = tables
        self._row = row
        self._vocab_size = vocab_size = tables.logits.fixed(1)
        self._run = run = 1 if vocab_size % 4 else 4
        self.first = index.to(I32) * CHUNK
        self._offsets: list[int] = []  # From the thread's first place.
        self.logits: list[Value] = []
        for offset in range(0, min(CHUNK, vocab_size), workgroup.width * run):
            self._offsets += range(offset, offset + run)
            self.logits += self._load(self.first + workgroup.lane * run + offset, run)
        self.words = workgroup.kernel.local(len(self.logits) * workgroup.width, I32)
        penalty = tables.penalties.row(row.min(tables.penalties.size(0) - 1))
        self._penalty = {field: penalty[field] for field in Penalty}

    def _load(self, token: Value, count: int) -> list[Value]:
        workgroup = self._workgroup
        start = self._row * self._vocab_size + token.min(self._vocab_size - count).to(INDEX)
        loaded = workgroup.load_run(self._tables.logits, start, count, count)
        exists = token < self._vocab_size
        return [exists.where(workgroup.larger(logit, LOWEST), LOWEST) for logit in loaded]

    @property
    def tokens(self) -> list[Value]:
        """Those of `logits`. They are computed where they are used, which saves registers."""
        first = self.first + self._workgroup.lane * self._run
        return [first + offset for offset in self._offsets]

    def argmax(self) -> Best:
        """Returns `best` of `logits`. Only a thread that has the highest looks for its token."""
        workgroup = self._workgroup
        own = fold(self.logits, workgroup.larger)
        top = workgroup.reduce(own, workgroup.larger)
        token = workgroup.kernel.variable(NO_TOKEN, I32)
        with workgroup.kernel.when(own == top):
            for logit, candidate in reversed(list(zip(self.logits, self.tokens, strict=True))):
                token.set((logit == top).where(candidate, token))
        return Best(top, workgroup.reduce(token, Value.min))

    @contextmanager
    def across(self) -> Iterator[list[Value]]:
        """Loops over this thread's places in `words`, in ascending order, a few at a time."""
        workgroup = self._workgroup
        count = math.gcd(len(self.logits), workgroup.unrolling(4))
        size = (self._vocab_size - self.first).min(CHUNK).to(INDEX)
        with workgroup.kernel.loop(0, size, count * workgroup.width) as start:
            yield [workgroup.lane + start + at * workgroup.width for at in range(count)]

    def best(self, score: Callable[[Value, Value], Value]) -> Best:
        """Returns `best` of `score(logit, token)`, for the logits in `words`."""
        kernel = self._workgroup.kernel
        top = kernel.variable(TAKEN)
        winner = kernel.variable(NO_TOKEN, I32)
        with self.across() as places:
            for place in places:
                own = score(self.words[place].view(F32), self.first + place)
                winner.set((own > top).where(self.first + place, winner))
                top.set(own.max(top))
        return best(self._workgroup, [top], [winner])

    def is_adjusted(self, parameters: selection.Parameters) -> Value:
        """Returns whether the row has penalties, edits or a mask."""
        has_penalty = self._penalty[Penalty.PROMPT_LENGTH] > 0
        return has_penalty | (parameters[Pick.NUM_EDITS] > 0) | (parameters[Pick.MASK] >= 0)

    def adjust(self, parameters: selection.Parameters) -> None:
        """Fills `words` with the bits of the logits after penalties, edits and the mask."""
        workgroup = self._workgroup
        kernel = workgroup.kernel
        prompt_length = self._penalty[Penalty.PROMPT_LENGTH]
        with kernel.when(prompt_length <= 0):
            for logit, token in zip(self.logits, self.tokens, strict=True):
                self.words[token - self.first] = logit.view(I32)
            workgroup.barrier()
        with kernel.when(prompt_length > 0):
            self._penalise(parameters[Pick.SOURCE].max(0).to(INDEX), prompt_length)
        self._edit(parameters)
        with kernel.when(parameters[Pick.MASK] >= 0):
            self._mask(parameters[Pick.MASK])

    def _replace(self, place: Value, old: Value, new: Value) -> None:
        """A forbidden token stays forbidden."""
        self.words[place] = (old > LOWEST).where(new.max(LOWEST), LOWEST).view(I32)

    def _place(self, token: Value) -> tuple[Value, Value]:
        """Returns a token's place, and whether that is in this chunk."""
        place = token.clamp(0, self._vocab_size - 1) - self.first
        return place, (place >= 0) & (place < CHUNK)

    def _penalise(self, source: Value, prompt_length: Value) -> None:
        """A mark is twice the times that a token was generated, plus 1 if it is in the prompt."""
        workgroup = self._workgroup
        kernel = workgroup.kernel
        sequence = History(workgroup, self._tables.history, self._tables.rows, source)
        with self.across() as places:
            for place in places:
                self.words[place] = 0
        workgroup.barrier()
        with workgroup.share(0, sequence.last + 1) as position:
            place, is_own = self._place(sequence[position])
            with kernel.when(is_own & (position < prompt_length)):
                workgroup.atomic("or", self.words, place, 1)
            with kernel.when(is_own & (position >= prompt_length)):
                workgroup.atomic("add", self.words, place, 2)
        workgroup.barrier()
        with self.across() as places:
            for place in places:
                (logit,) = self._load(self.first + place, 1)
                mark = self.words[place]
                seen = selection.penalise(workgroup, logit, (mark >> 1).to(F32), self._penalty)
                self._replace(place, logit, (mark > 0).where(seen, logit))

    def _edit(self, parameters: selection.Parameters) -> None:
        """Every thread reads all the edits, and applies those of its own places."""
        workgroup = self._workgroup
        edits = self._tables.edits
        with workgroup.kernel.loop(*selection.edit_range(parameters, edits)) as index:
            place, is_own = self._place(edits.row(index)[Edit.TOKEN])
            with workgroup.kernel.when(is_own & (place % workgroup.width == workgroup.lane)):
                logit = self.words[place].view(F32)
                self._replace(place, logit, selection.edit(logit, edits.row(index)))

    def _mask(self, index: Value) -> None:
        masks = self._tables.masks
        mask = masks.row(index.min(masks.size(0) - 1).to(INDEX))
        with self.across() as places:
            for place in places:
                word = mask[(self.first + place).min(self._vocab_size - 1) // 32]
                is_allowed = ((word >> (place & 31)) & 1) > 0
                self.words[place] = is_allowed.where(self.words[place].view(F32), LOWEST).view(I32)
