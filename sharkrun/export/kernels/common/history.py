"""The tokens of every sequence, kept on the device for penalties, and the counting of them.

    history   [page][slot]   the token whose keys and values are in that slot of the KV cache

The history is paged as the KV cache is, and moves with it. So a prefix hit, a fork, a swap or a
rejected draft needs nothing more, and the host sends nothing that grows with a sequence.

`store_tokens` has a workgroup for each of the step's tokens. `count_tokens` is part of a CPU's
sampling: it walks one sequence's page table, and leaves a mark for each token of the vocabulary.
"""

from sharkrun.bundle.signature import Row
from sharkrun.export.kernels.common.lookup import token_at
from sharkrun.export.kernels.common.paged import position_of, row_of
from sharkrun.export.kernels.common.scores import Scores
from sharkrun.export.kernels.dsl.memory import Buffer
from sharkrun.export.kernels.dsl.values import INDEX, Value
from sharkrun.export.kernels.dsl.workgroup import Workgroup
from sharkrun.export.ops import StoreTokens

SEEN = 0.5  # The mark of a token that is in the sequence. Each time it was generated adds 1.


class History:
    """One sequence's tokens, up to and including a token of the step. Indexes are clamped."""

    def __init__(self, workgroup: Workgroup, history: Buffer, rows: Buffer, token: Value) -> None:
        row = row_of(workgroup, rows, token)
        self._history = history
        self._page_size = history.fixed(1)
        self._page_table = rows.by_rows().at(row).starting_at(Row.PAGES)
        num_slots = (rows.size(1) - Row.PAGES) * self._page_size
        self.last = position_of(rows, row, token).clamp(0, num_slots - 1).to(INDEX)

    def __getitem__(self, position: Value) -> Value:
        return self._history.by_rows()[self._slot(position)]

    def __setitem__(self, position: Value, token: Value) -> None:
        self._history.by_rows()[self._slot(position)] = token

    def _slot(self, position: Value) -> tuple[Value, Value]:
        page = self._page_table[position // self._page_size]
        return page.clamp(0, self._history.size(0) - 1).to(INDEX), position % self._page_size


def store_tokens(
    workgroup: Workgroup,
    op: StoreTokens,
    tokens: Buffer,
    history: Buffer,
    rows: Buffer,
    previous: Buffer,
) -> None:
    (token,) = workgroup.grid(tokens.size(0))
    sequence = History(workgroup, history, rows, token)
    with workgroup.single_thread():
        sequence[sequence.last] = token_at(op.vocab_size, tokens, previous, token)


def count_tokens(marks: Scores, sequence: History, first_counted: Value) -> None:
    """Fills a row with marks: 0, or `SEEN` plus the token's count from position `first_counted`."""
    workgroup = marks.workgroup
    kernel = workgroup.kernel
    stop = sequence.last + 1
    with workgroup.across(marks.size) as strip:
        marks.store(strip, workgroup.variable(0.0))
    with kernel.loop(0, stop) as position:
        marks.view[sequence[position].clamp(0, marks.size - 1)] = SEEN
    with kernel.loop(first_counted.clamp(0, stop).to(INDEX), stop) as position:
        token = sequence[position].clamp(0, marks.size - 1).to(INDEX)
        marks.view[token] = marks.view[token] + 1.0
