"""Turns a request's sampling settings into a `Selection` for each position."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from sharkrun.requests import Sampling
from sharkrun.runtime.selection import EDIT, Penalties, Selection, draw_key, pack_biases

# The bias of a token that may not be sampled. It is finite, so that a grammar which
# allows only such tokens can still be followed.
_SUPPRESSED = -1e9


class Sampler:
    """Holds what a request's choices share. Its cost for a position does not depend on length."""

    def __init__(
        self, sampling: Sampling, model_defaults: Mapping[str, Any], prompt: Sequence[int]
    ) -> None:
        def setting(name: str, neutral: float) -> Any:
            given = getattr(sampling, name)
            return model_defaults.get(name, neutral) if given is None else given

        self._prompt = prompt
        self._seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
        self._num_top = sampling.logprobs or 0
        self._filters: tuple[float, int, float, float] = (
            setting("temperature", 0.0),
            setting("top_k", 0),
            setting("top_p", 1.0),
            setting("min_p", 0.0),
        )
        penalties = Penalties(
            setting("repetition_penalty", 1.0),
            sampling.presence_penalty,
            sampling.frequency_penalty,
            len(prompt),
        )
        self.penalties = penalties if penalties.have_effect else None
        suppressed = dict.fromkeys(model_defaults.get("suppress_tokens", ()), _SUPPRESSED)
        at_first = dict.fromkeys(model_defaults.get("begin_suppress_tokens", ()), _SUPPRESSED)
        lone_stops = [stop[0] for stop in sampling.stop_sequences if len(stop) == 1]
        stops = [*model_defaults.get("stop_tokens", ()), *lone_stops] if sampling.min_tokens else []
        self._early_biases = dict.fromkeys(stops, _SUPPRESSED)
        # `min_tokens` depends on the position alone, so overlap and drafts need no special care.
        self._first_stop_position = len(prompt) + sampling.min_tokens
        self.biases = {**sampling.logit_bias, **suppressed}
        self._edits = pack_biases(self.biases)
        early = self.biases | self._early_biases
        self._early_edits = pack_biases(early) if stops else self._edits
        self._first_edits = pack_biases(early | at_first) if at_first else self._early_edits

    def score(self, position: int) -> Selection:
        """Asks for the log-probability of one of the prompt's tokens."""
        return Selection(num_top=self._num_top, target=self._prompt[position])

    def sample(self, choice: int, position: int, mask: bytes | None) -> Selection:
        key = draw_key(self._seed, choice, position)
        if position == len(self._prompt):
            edits = self._first_edits
        elif position < self._first_stop_position:
            edits = self._early_edits
        else:
            edits = self._edits
        return Selection(*self._filters, key, self._num_top, None, edits, mask, self.penalties)

    def apply_min_tokens(self, edits: bytes, position: int) -> bytes:
        """Suppresses the stop tokens in edits that were made elsewhere, if it is too early."""
        if position >= self._first_stop_position:
            return edits
        others = [each for each in EDIT.iter_unpack(edits) if each[0] not in self._early_biases]
        return b"".join(EDIT.pack(*each) for each in others) + pack_biases(self._early_biases)
