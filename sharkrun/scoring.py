"""One window of a text being scored, inside the engine."""

import queue
from collections.abc import Callable, Iterator, Sequence

from sharkrun.errors import SharkrunError
from sharkrun.requests import Score
from sharkrun.runtime.selection import Outcome, Selection
from sharkrun.scheduling import Event, LlmRequest, LlmTaskInput


class Scoring:
    needs_tokens = False

    def __init__(self, request: LlmRequest, offset: int, wants_logits: bool) -> None:
        """`offset` is the window's place in the whole text."""
        self.request, self.wants_logits, self._offset = request, wants_logits, offset
        self._next = 1  # The first token of a window has nothing to be predicted from.
        self._chunks: queue.SimpleQueue[Score | SharkrunError | None] = queue.SimpleQueue()

    @property
    def is_finished(self) -> bool:
        return self._next == len(self.request.prompt)

    @property
    def is_backed_up(self) -> bool:
        return self.wants_logits and self._chunks.qsize() >= 2

    def selections(self, row: LlmTaskInput) -> list[Selection]:
        stop = row.start_position + len(row.tokens) + 1
        return [
            Selection(target=each) for each in self.request.prompt[stop - row.num_logits : stop]
        ]

    def accept(self, events: Sequence[Event], outcome: Outcome) -> list[int]:
        picks = slice(events[0].pick, events[-1].pick + 1)
        wanted = outcome.logits if self.wants_logits else None
        score = Score(
            start=self._offset + self._next,
            token_ids=[each.token for each in outcome.selected[picks]],
            logprobs=[each.logprob for each in outcome.selected[picks]],
            logits=None if wanted is None else wanted[picks],
        )
        self._chunks.put(score)
        self._next += len(events)
        return []

    def end(self, error: SharkrunError | None) -> None:
        self._chunks.put(error)

    def read(self, resume: Callable[[], None]) -> Iterator[Score]:
        """For the caller's thread."""
        while chunk := self._chunks.get():
            if isinstance(chunk, SharkrunError):
                raise chunk
            resume()
            yield chunk
