"""The job that generates text: it asks for each choice's tokens, and makes deltas of them."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from sharkrun.engine.host_penalties import HostPenalties
from sharkrun.engine.sampler import Sampler
from sharkrun.engine.scoring import prompt_delta
from sharkrun.engine.stream import Stream, StreamWriter
from sharkrun.errors import SharkrunError
from sharkrun.requests import Delta, Sampling
from sharkrun.runtime.selection import Outcome, Selected, Selection
from sharkrun.scheduling import Event, LlmRequest, LlmTaskInput
from sharkrun.text.reply import Reasoning
from sharkrun.text.stops import Stops, TextStream
from sharkrun.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from sharkrun.text.grammar import Constraint

# A front end's request pauses when this many deltas, and a few for each choice, are left unread.
MAX_BACKLOG = 512
_BACKLOG_FOR_A_CHOICE = 4


class _Choice(NamedTuple):
    """The state of one unfinished choice."""

    text: TextStream
    host_penalties: HostPenalties | None
    constraint: "Constraint | None"


class Generation:
    """A `Job` that samples tokens for each of a request's choices, and streams their text."""

    wants_logits = False

    def __init__(
        self,
        request: LlmRequest,
        sampling: Sampling,
        model_defaults: Mapping[str, Any],
        tokenizer: Tokenizer,
        cancel: Callable[[], None],
        constraint: "Constraint | None" = None,
        reasoning: Reasoning = "none",
        has_history: bool = False,
    ) -> None:
        """`has_history` says that the bundle keeps sequences' tokens, and so applies penalties."""
        self.request = request
        self._writer = StreamWriter()
        self.stream = Stream(self._writer, cast(list[int], request.prompt), request.n, cancel)
        self._logprobs = sampling.logprobs
        self._sampler = Sampler(sampling, model_defaults, request.prompt)
        host_penalties = None
        if (penalties := self._sampler.penalties) and not has_history:
            host_penalties = HostPenalties(penalties, self._sampler.biases, request.prompt)
        # Both depend on the latest token, so such a row cannot be packed before it is back.
        self.needs_tokens = bool(constraint or host_penalties)
        self.finish_reasons: list[str] = []
        stops = Stops(tokenizer, sampling, reasoning)
        self._open = {
            choice: _Choice(
                TextStream(stops, request.prompt),
                host_penalties.copy() if host_penalties else None,
                constraint.copy() if constraint else None,
            )
            for choice in request.choices
        }
        for choice, tokens in (request.resumed or {}).items():
            for token in tokens:  # Replayed to rebuild the state. Their text was sent already.
                self._add(choice, token, None)

    @property
    def is_finished(self) -> bool:
        return not self._open

    @property
    def is_backed_up(self) -> bool:
        return self._writer.is_backed_up

    def pace_by_reader(self, resume: Callable[[], None]) -> None:
        """Makes the job back up when its reader drains too slowly. The reader calls `resume`."""
        weight = 1 + (self._logprobs or 0) // 3  # Three alternatives weigh as much as a delta.
        limit = MAX_BACKLOG // weight + _BACKLOG_FOR_A_CHOICE * self.request.n
        self._writer.limit_backlog(limit, resume)

    def selections(self, row: LlmTaskInput) -> list[Selection]:
        """Says how to select a token from each of a row's logits.

        A row has several if it scores the prompt, or if it carries a draft. A draft's are each
        sampled as if the draft tokens before it had been generated.
        """
        _, host_penalties, constraint = self._open[row.choice]
        stop = row.start_position + len(row.tokens) + 1  # Logits predict the next position.
        first = stop - row.num_logits
        first_sampled = min(max(first, len(self.request.prompt)), stop)
        selections = [self._sampler.score(position) for position in range(first, first_sampled)]
        if first_sampled == stop:
            return selections

        draft = cast(Sequence[int], row.tokens[first_sampled - row.start_position :])
        masks = constraint.masks_along(draft) if constraint else [None] * (len(draft) + 1)
        sampled = [
            self._sampler.sample(row.choice, position, mask)
            for position, mask in enumerate(masks, first_sampled)
        ]
        if host_penalties:
            for index, edits in enumerate(host_penalties.edits_along(draft)):
                edits = self._sampler.apply_min_tokens(edits, first_sampled + index)
                sampled[index] = sampled[index]._replace(edits=edits, penalties=None)
        return selections + sampled

    def accept(self, events: Sequence[Event], outcome: Outcome) -> list[int]:
        """Delivers a step's tokens, and returns the choices that have finished."""
        writer = self._writer
        writer.check_backlog()  # First, so that one large step does not count against the reader.
        writer.cached_tokens = events[0].cached_tokens
        for event in events:
            selected = outcome.selected[event.pick]
            if event.is_prompt:
                writer.push(prompt_delta(selected))
            elif event.choice in self._open:  # A stop string can end it in the middle of a draft.
                writer.push(self.advance(event, selected))
        return [event.choice for event in events if event.choice not in self._open]

    def advance(self, event: Event, selected: Selected) -> Delta:
        """Adds one token to its choice, and returns the delta for it."""
        new, reason = self._add(event.choice, event.token, event.finish_reason)
        if reason:
            self.finish_reasons.append(reason)
            del self._open[event.choice]
        return Delta(
            choice=event.choice,
            token_id=event.token,
            text=new,
            finish_reason=reason,
            logprob=None if self._logprobs is None else selected.logprob,
            top_logprobs=selected.top or None,
        )

    def end(self, error: SharkrunError | None) -> None:
        self._writer.end(error)

    def _add(self, choice: int, token: int, reason: str | None) -> tuple[str, str | None]:
        """Returns the text that a token adds, and why the choice ends here if it does."""
        text, host_penalties, constraint = self._open[choice]
        if host_penalties:
            host_penalties.add(token)
        is_end = reason == "stop"
        if constraint and token in constraint.stop_tokens:  # Even with `ignore_eos`.
            reason = "stop"
            is_end = True
        elif constraint:
            constraint.add(token)
            constraint.check("the output cannot be held to its grammar")
            reason = "stop" if constraint.is_complete else reason
        new = text.add(token, is_end, is_last=bool(reason))
        return new, "stop" if text.is_stopped else reason
