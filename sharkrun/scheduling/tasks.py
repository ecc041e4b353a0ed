"""The frozen values that go into and come out of the scheduler."""

from collections.abc import Hashable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class LlmRequest:
    task_id: Hashable
    prompt: Sequence[int]
    _: KW_ONLY
    max_tokens: int | None = None
    stop_tokens: frozenset[int] = frozenset()
    n: int = 1


class LlmTaskInput(NamedTuple):
    """One row of work: tokens to compute, from a position on, in these pages."""

    task_id: Hashable
    tokens: tuple[int, ...]
    start_position: int
    pages: tuple[int, ...]  # All the sequence's, from position 0.
    num_logits: int = 0  # For that many of the last tokens.
    choice: int = 0


@dataclass(frozen=True, eq=False)
class LlmTask:
    """One call of the model. False when there is nothing to do."""

    rows: tuple[LlmTaskInput, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.rows)

    @property
    def entry_point(self) -> str:
        return "decode" if all(len(row.tokens) == 1 for row in self.rows) else "prefill"


class Event(NamedTuple):
    """A token that a choice has gained, out of the result of row number `row`."""

    task_id: Hashable
    choice: int
    token: int
    finish_reason: str | None
    row: int
