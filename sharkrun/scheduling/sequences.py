"""The state of one choice of a request, and of a task while it is being filled."""

from dataclasses import dataclass, field

from sharkrun.scheduling.tasks import LlmRequest, LlmTaskInput


@dataclass(eq=False, slots=True)
class Sequence:
    request: LlmRequest
    choice: int
    arrival: int
    tokens: list[int]
    max_length: int
    planned: int = 0
    computed: int = 0
    pages: tuple[int, ...] = ()
    epoch: int = 0  # Goes up whenever it loses its pages, which voids the rows in flight.

    def __lt__(self, other: "Sequence") -> bool:
        return self.arrival < other.arrival

    @property
    def num_unplanned(self) -> int:
        return len(self.tokens) - self.planned


@dataclass(slots=True)
class Plan:
    budget: int
    rows: list[LlmTaskInput] = field(default_factory=list)
    owners: list[tuple[Sequence, int]] = field(default_factory=list)  # With their epochs.

    def add(self, sequence: Sequence, num_tokens: int) -> None:
        start = sequence.planned
        sequence.planned += num_tokens
        self.budget -= num_tokens
        tokens = tuple(sequence.tokens[start : sequence.planned])
        task_id, num_logits = sequence.request.task_id, int(not sequence.num_unplanned)
        self.rows.append(
            LlmTaskInput(task_id, tokens, start, sequence.pages, num_logits, sequence.choice)
        )
        self.owners.append((sequence, sequence.epoch))
