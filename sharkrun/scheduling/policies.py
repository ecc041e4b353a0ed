"""Policies: pure functions that rank sequences and size the prompts' share of a step."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from sharkrun.scheduling.costs import CostModel
from sharkrun.scheduling.tasks import LlmRequest


class Progress(Protocol):
    """What a policy may read of a sequence."""

    @property
    def request(self) -> LlmRequest: ...
    @property
    def planned(self) -> int: ...
    @property
    def num_unplanned(self) -> int: ...
    @property
    def num_generated(self) -> int: ...
    @property
    def is_seated(self) -> bool: ...


@dataclass(frozen=True)
class Step:
    now: float
    token_budget: int
    decodes: Sequence[Progress]  # Ready for a token.
    prompts: Sequence[Progress]  # Seated, and being chunked.
    costs: CostModel


@runtime_checkable
class Policy(Protocol):
    def rank(self, sequence: Progress, user_tokens: int, step: Step) -> Any:
        """The lowest is seated and chunked first. Equals go in order, and share a step evenly.

        The line is not sorted afresh, so a waiting sequence's rank may only worsen with time.
        """

    def prompt_budget(self, step: Step) -> int:
        """How many tokens the prompts may take. The decodes get what they leave."""


class DecodeFirst:
    """Running streams never stall behind a prompt."""

    def rank(self, sequence: Progress, user_tokens: int, step: Step) -> Any:
        return 0

    def prompt_budget(self, step: Step) -> int:
        return step.token_budget - len(step.decodes)


class PrefillFirst(DecodeFirst):
    """First tokens come soonest, and running streams wait."""

    def prompt_budget(self, step: Step) -> int:
        return step.token_budget


@dataclass(frozen=True)
class Deadline:
    """By priority, then fairly between users, then by slack before the first token is due."""

    round_tokens: int = 4096  # How far one user may get ahead of another.
    margin: float = 0.8  # The share of a stream's `tbt_ms` that a step is planned to take.

    def rank(self, sequence: Progress, user_tokens: int, step: Step) -> Any:
        request, turn = sequence.request, user_tokens // self.round_tokens
        if request.ttft_ms is not None and not sequence.num_generated:
            due = request.arrival + request.ttft_ms / 1e3
            # One that can no longer make it should not make others late as well.
            if step.now + _seconds(step, sequence.planned, sequence.num_unplanned) <= due:
                return request.priority, turn, 0, due - _seconds(step, 0, len(request.prompt))
        return request.priority, turn, 1, 0

    def prompt_budget(self, step: Step) -> int:
        room, num_decodes = step.token_budget - len(step.decodes), len(step.decodes)
        gaps = {sequence.request.tbt_ms for sequence in step.decodes} if step.prompts else set()
        if not any(gaps):
            return room
        attended = sum(sequence.planned for sequence in step.decodes)
        depth = max(sequence.planned for sequence in step.prompts)

        def seconds(chunk: int) -> float:
            return step.costs.seconds(num_decodes + chunk, attended + chunk * (depth + chunk // 2))

        # A gap that no chunk could keep to is no reason to hold the prompts up.
        limits = [gap * self.margin / 1e3 for gap in gaps if gap]
        limit = min((each for each in limits if each >= seconds(1)), default=float("inf"))
        return bisect.bisect_right(range(1, room + 1), limit, key=seconds)


def _seconds(step: Step, start: int, count: int) -> float:
    return step.costs.seconds(count, count * (start + count // 2))


POLICIES: dict[str, Policy] = {
    "decode-first": DecodeFirst(),
    "prefill-first": PrefillFirst(),
    "deadline": Deadline(),
}
