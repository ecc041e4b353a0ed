"""Gives the probability of each of several labels, as the start of the reply to one prompt.

A prompt and its labels are one request, with a choice for each label, so the scheduler computes
the prompt once. Each choice is made to follow its label's tokens, and reports their
log-probabilities.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, cast

from sharkrun.engine.stream import Stream, StreamWriter
from sharkrun.errors import SharkrunError, require
from sharkrun.requests import Delta
from sharkrun.runtime.selection import Outcome, Selection
from sharkrun.scheduling import Event, LlmRequest, LlmTaskInput
from sharkrun.text.tokenizer import Tokenizer

MAX_LABELS = 1024
MAX_LABEL_LENGTH = 4096  # Characters.
_CONTEXT_TOKENS = 16  # How much of the prompt's end is tokenised again with each label.


class Classification:
    """A `Job` that scores each label's tokens after a shared prompt."""

    needs_tokens = False
    wants_logits = False
    is_backed_up = False

    def __init__(
        self, request: LlmRequest, labels: Sequence[Sequence[int]], cancel: Callable[[], None]
    ) -> None:
        self.request = request
        self.finish_reasons: list[str] = []
        self._labels = labels
        self._num_left = [len(label) for label in labels]
        self._writer = StreamWriter()
        self.stream = Stream(self._writer, cast(list[int], request.prompt), request.n, cancel)

    @property
    def is_finished(self) -> bool:
        return len(self.finish_reasons) == len(self._labels)

    def selections(self, row: LlmTaskInput) -> list[Selection]:
        label = self._labels[row.choice]
        stop = row.start_position + len(row.tokens) + 1 - len(self.request.prompt)
        # Overlap and drafts can plan past a label's end. Those results are dropped.
        indices = (min(index, len(label) - 1) for index in range(stop - row.num_logits, stop))
        return [Selection(target=label[index]) for index in indices]

    def accept(self, events: Sequence[Event], outcome: Outcome) -> list[int]:
        finished = []
        for event in events:
            if self._num_left[event.choice]:
                self._num_left[event.choice] -= 1
                token, logprob, _ = outcome.selected[event.pick]
                delta = Delta(choice=event.choice, token_id=token, text="", logprob=logprob)
                self._writer.push(delta)
                if not self._num_left[event.choice]:
                    finished.append(event.choice)
                    self.finish_reasons.append("stop")
        return finished

    def end(self, error: SharkrunError | None) -> None:
        self._writer.end(error)

    def probabilities(self) -> list[float]:
        """Waits for the request, and returns a probability for each label. They sum to 1."""
        choices = self.stream.result().choices
        logprobs = {tuple(each.token_ids): math.fsum(each.logprobs or ()) for each in choices}
        largest = max(logprobs.values())
        starts_with = {label: math.exp(logprob - largest) for label, logprob in logprobs.items()}
        # A reply that starts with "very good" also starts with "very". It counts for the longer.
        weights = dict(starts_with)
        for label, weight in starts_with.items():
            prefixes = (label[:length] for length in range(len(label) - 1, 0, -1))
            if shorter := next((each for each in prefixes if each in weights), None):
                weights[shorter] = max(weights[shorter] - weight, 0.0)
        total = math.fsum(weights.values())
        return [weight / total for weight in weights.values()]


def check_labels(labels: Any) -> None:
    holds = isinstance(labels, list | tuple) and 2 <= len(labels) <= MAX_LABELS
    holds = holds and all(isinstance(x, str) and 0 < len(x) <= MAX_LABEL_LENGTH for x in labels)
    wanted = f"2 to {MAX_LABELS} strings of 1 to {MAX_LABEL_LENGTH} characters"
    require(holds, "labels", labels, wanted)


def tokenize_labels(
    tokenizer: Tokenizer, prompt: list[int], labels: Sequence[str]
) -> tuple[list[int], list[list[int]]]:
    """Returns the tokens that all labels follow, and each label's own.

    A label is tokenised together with the end of the prompt, as the model saw text in training.
    If it merges with that end, as "yes" does with a trailing space, the end moves to the labels.
    """
    context = tokenizer.decode_whole(prompt[-_CONTEXT_TOKENS:])
    alone = tokenizer.encode_rendered(context)
    endings = []  # For each label: how many of the prompt's tokens it replaces, and with what.
    for label in labels:
        joined = tokenizer.encode_rendered(context + label)
        pairs = enumerate(zip(alone, joined, strict=False))
        common = next((at for at, (a, b) in pairs if a != b), min(len(alone), len(joined)))
        count = len(alone) - common
        # No prompt may be left, or it may be token ids that its text does not give back.
        if count >= len(prompt) or prompt[len(prompt) - count :] != alone[common:]:
            raise SharkrunError(
                f"the label {label!r:.80} makes one token with the end of the prompt: "
                "end the prompt with a newline",
                param="labels",
            )
        endings.append((count, joined[common:]))

    cut = len(prompt) - max(count for count, _ in endings)
    label_by_tokens: dict[tuple[int, ...], str] = {}
    for label, (count, ending) in zip(labels, endings, strict=True):
        require(bool(ending), "a label", label, "text that makes at least one token")
        tokens = (*prompt[cut : len(prompt) - count], *ending)
        if tokens in label_by_tokens:
            raise SharkrunError(
                f"the labels {label_by_tokens[tokens]!r:.80} and {label!r:.80} are the same "
                "tokens: keep one",
                param="labels",
            )
        label_by_tokens[tokens] = label
    return prompt[:cut], [list(tokens) for tokens in label_by_tokens]
