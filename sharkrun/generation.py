"""One request inside the engine: how its tokens are selected, and how they become deltas."""

import secrets
from collections.abc import Mapping
from typing import Any

from sharkrun.requests import Delta, Sampling
from sharkrun.runtime.selection import Selected, Selection, draw_key
from sharkrun.scheduling import Event, LlmRequest, LlmTaskInput
from sharkrun.stream import Stream
from sharkrun.text.streaming import Detokenizer, StopStrings
from sharkrun.text.tokenizer import Tokenizer

_NEUTRAL = {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}


class Generation:
    def __init__(
        self,
        request: LlmRequest,
        sampling: Sampling,
        model_defaults: Mapping[str, Any],
        tokenizer: Tokenizer,
        stream: Stream,
    ) -> None:
        self.request, self.stream, self._logprobs = request, stream, sampling.logprobs
        self._seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
        self._filters: dict[str, Any] = {
            name: model_defaults.get(name, neutral) if value is None else value
            for name, neutral in _NEUTRAL.items()
            for value in [getattr(sampling, name)]
        }
        self._open = {
            choice: (Detokenizer(tokenizer.decode, request.prompt), StopStrings(sampling.stop))
            for choice in range(sampling.n)
        }

    @property
    def is_finished(self) -> bool:
        return not self._open

    def selection(self, row: LlmTaskInput) -> Selection:
        key = draw_key(self._seed, row.choice, row.start_position + len(row.tokens))
        return Selection(**self._filters, key=key, num_top=self._logprobs or 0)

    def advance(self, event: Event, selected: Selected) -> Delta:
        detokenizer, stops = self._open[event.choice]
        reason = event.finish_reason
        text = "" if reason == "stop" else detokenizer.add(event.token)
        text = stops.add(text + detokenizer.flush() if reason else text, is_last=bool(reason))
        reason = "stop" if stops.found else reason
        if reason:
            del self._open[event.choice]
        return Delta(
            choice=event.choice,
            token_id=event.token,
            text=text,
            finish_reason=reason,
            logprob=None if self._logprobs is None else selected.logprob,
            top_logprobs=selected.top or None,
        )
