"""Sends only what is new in each row's page table, so a step's size does not grow with its depth.

Both ends keep recent tables in numbered slots, and the sender decides what each slot holds. A
sequence starts from its own last table. A new one starts from the row before it, which may be
another choice of the same request.
"""

import bisect
from array import array
from collections import OrderedDict
from collections.abc import Hashable, Sequence

from sharkrun.scheduling import LlmTaskInput

# A slot whose table is unchanged. Or a slot to fill: with so many pages of a slot, and then these.
TableUpdate = int | tuple[int, int, int, bytes]


class TableSender:
    def __init__(self, num_slots: int) -> None:
        self._num_slots = num_slots
        # By task id and choice: a slot and its table. Least recently used first.
        self._sent: OrderedDict[Hashable, tuple[int, Sequence[int]]] = OrderedDict()

    def updates(
        self, rows: Sequence[LlmTaskInput], tables: Sequence[Sequence[int]]
    ) -> list[TableUpdate]:
        """Encodes a table for each row. With no tables, there are no updates."""
        updates: list[TableUpdate] = []
        previous: tuple[int, Sequence[int]] = (0, ())
        for row, table in zip(rows, tables, strict=False):
            key = row.task_id, row.choice
            own = self._sent.pop(key, None)
            slot = own[0] if own else self._take_slot()
            base_slot, base = own or previous
            if own and base is table:  # A table is replaced, and never changed in place.
                updates.append(slot)
            else:
                num_kept = _shared_length(base, table)
                rest = array("i", table[num_kept:]).tobytes()
                updates.append((slot, base_slot, num_kept, rest))
            previous = slot, table
            self._sent[key] = previous
        return updates

    def _take_slot(self) -> int:
        if len(self._sent) < self._num_slots:
            return len(self._sent)
        _, (slot, _) = self._sent.popitem(last=False)
        return slot


class TableReceiver:
    def __init__(self) -> None:
        self._tables = {0: array("i")}  # By slot.

    def apply(self, update: TableUpdate) -> Sequence[int]:
        """Returns a row's table. An unchanged one is the same object, so it is not packed again."""
        if isinstance(update, int):
            return self._tables[update]
        slot, base_slot, num_kept, rest = update
        table = self._tables[base_slot][:num_kept]
        table.frombytes(rest)
        self._tables[slot] = table
        return table


def _shared_length(old: Sequence[int], new: Sequence[int]) -> int:
    """Counts the pages that two tables start with. It compares slices, which is done in C."""
    most = min(len(old), len(new))
    if old[:most] == new[:most]:
        return most
    return bisect.bisect_left(range(1, most), True, key=lambda size: old[:size] != new[:size])
