"""Ends a choice's text before a stop string, or before a stop sequence of tokens.

A token passes through three filters, each of which holds back what might be the start of a stop:

1. Stop sequences of tokens.
2. Stop strings that hold a special token or a reasoning tag. These apply to the whole reply.
3. All other stop strings. These apply to the answer, and not to the reasoning before it.

A special token has no text in the output. For the second filter it is written as a marker: a lone
surrogate, which decoded text never contains.
"""

import bisect
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

from sharkrun.requests import Sampling
from sharkrun.text.formats import END_THINK, THINK
from sharkrun.text.reply import Reasoning
from sharkrun.text.streaming import Detokenizer
from sharkrun.text.tokenizer import Tokenizer

_SURROGATE = re.compile("[\ud800-\udfff]")
_MARKERS = range(0xD800, 0xE000)
_MAX_SPACE_BEFORE_THINK = 2  # Characters. Some models write a newline before they reason.
_CONTEXT_LENGTH = 8  # The prompt's last tokens, which the first new ones are decoded after.
Symbols = TypeVar("Symbols", str, tuple[int, ...])


class _SortedStrings(NamedTuple):
    anywhere: list[str]
    in_answer: list[str]
    markers: dict[int, str]  # By token.


class Stops:
    """A request's stops, prepared once for all its choices."""

    def __init__(self, tokenizer: Tokenizer, sampling: Sampling, reasoning: Reasoning) -> None:
        self.tokenizer = tokenizer
        self.reasoning = reasoning  # Where the reply starts.
        self.min_tokens = sampling.min_tokens  # A stop that ends within these does not apply.
        self.sequences = sorted(sampling.stop_sequences)
        self.tags = (THINK, END_THINK)
        self.strings = _SortedStrings([], [], {})
        if sampling.stop:  # Only then is the chat template probed.
            self.tags = tokenizer.reasoning_tags
            self.strings = _sort_strings(tuple(sampling.stop), tokenizer.hidden_tokens, self.tags)
        self.is_empty = not sampling.stop and not self.sequences


class TextStream:
    """One choice's text, which ends before the first of its stops."""

    def __init__(self, stops: Stops, prompt: Sequence[int]) -> None:
        tokenizer = stops.tokenizer
        self._stops = stops
        context = tokenizer.without_special(prompt[-_CONTEXT_LENGTH:])
        self._detokenizer = Detokenizer(tokenizer.decode, context, tokenizer.spelling)
        self._held: tuple[int, ...] = ()  # Tokens that might be the start of a stop sequence.
        self._anywhere = _StringFilter(stops.strings.anywhere)
        self._answer_strings = _StringFilter(stops.strings.in_answer)
        self._in_answer = _AnswerFilter(stops, self._answer_strings)
        self._num_tokens = 0
        self.is_stopped = False

    def add(self, token: int, is_end: bool, is_last: bool) -> str:
        """Returns the text that a token adds. `is_end` marks an end token, which has no text."""
        if self._stops.is_empty and not is_last:
            return self._detokenizer.add(token)
        self._num_tokens += 1
        may_stop = self._num_tokens > self._stops.min_tokens
        self._anywhere.may_stop = may_stop
        self._answer_strings.may_stop = may_stop
        sequences = self._stops.sequences
        tokens = (*self._held, token)
        hits = [len(stop) for stop in sequences if may_stop and tokens[-len(stop) :] == stop]
        is_last = is_last or bool(hits)
        cut = len(tokens) - max(hits, default=1 if is_end else 0)
        if not is_last:
            cut = _possible_start(tokens, sequences)
        self._held = tokens[cut:]
        markers = self._stops.strings.markers
        text = "".join(self._detokenizer.add(each) + markers.get(each, "") for each in tokens[:cut])
        if is_last:
            text += self._detokenizer.flush()
        text = self._anywhere.add(text, is_last)
        if markers:
            text = _SURROGATE.sub("", text)
        text = self._in_answer.add(text, is_last or self._anywhere.is_stopped)
        self.is_stopped = bool(hits) or self._anywhere.is_stopped or self._in_answer.is_stopped
        return text


class _StringFilter:
    """Holds back text that might be the start of a stop string, and cuts at the first one."""

    def __init__(self, sorted_stops: Sequence[str]) -> None:
        self._stops = sorted_stops
        self._held = ""
        self.may_stop = True
        self.is_stopped = False

    def add(self, text: str, is_last: bool) -> str:
        if not self._stops:
            return text
        first_end = len(self._held) + 1  # What is held has been searched already.
        text = self._held + text
        found = ((text.find(stop, max(first_end - len(stop), 0)), stop) for stop in self._stops)
        # The stop that ends first wins, so the result does not depend on how text was split.
        if self.may_stop and (hits := [(at + len(stop), at) for at, stop in found if at >= 0]):
            self.is_stopped = True
            return text[: min(hits)[1]]
        cut = len(text) if is_last else _possible_start(text, self._stops)
        self._held = text[cut:]
        return text[:cut]


class _AnswerFilter:
    """Lets reasoning pass, and filters the answer. It divides them where `ReplyParser` does."""

    def __init__(self, stops: Stops, strings: _StringFilter) -> None:
        self._filter = strings
        self._reasoning = stops.reasoning if stops.strings.in_answer else "none"
        self._opening, self._closing = stops.tags
        may_reason = self._reasoning != "none" and stops.tokenizer.knows_reasoning
        self._max_space = _MAX_SPACE_BEFORE_THINK if may_reason else 0
        self._held = ""  # The start of the reply, while it might yet open reasoning.
        self._tail = ""  # The end of the reasoning so far, where its closing tag may have begun.
        self._skips_space = False  # The whitespace after reasoning is not part of the answer.

    @property
    def is_stopped(self) -> bool:
        return self._filter.is_stopped

    def add(self, text: str, is_last: bool) -> str:
        if self._reasoning == "possible":
            return self._add_at_start(text, is_last)
        if self._reasoning == "open":
            return self._add_in_reasoning(text, is_last)
        answer = text.lstrip() if self._skips_space else text
        self._skips_space = self._skips_space and not answer
        return text[: len(text) - len(answer)] + self._filter.add(answer, is_last)

    def _add_at_start(self, text: str, is_last: bool) -> str:
        text = self._held + text
        start = text.lstrip()
        if start.startswith(self._opening):
            self._reasoning = "open"
            return self._filter.add("", is_last=True) + self.add(text, is_last)
        if is_last or not self._opening.startswith(start):
            self._reasoning = "none"
            return self.add(text, is_last)
        space = text[: len(text) - len(start)]
        if len(space) <= self._max_space:
            self._held = text
            return ""
        self._held = start
        return self._filter.add(space, is_last=False)

    def _add_in_reasoning(self, text: str, is_last: bool) -> str:
        before, is_closed, after = (self._tail + text).partition(self._closing)
        if not is_closed:
            self._tail = before[1 - len(self._closing) :]
            return text
        self._reasoning = "none"
        self._skips_space = True
        return text[: len(text) - len(after)] + self.add(after, is_last)


def _possible_start(symbols: Symbols, sorted_stops: Sequence[Symbols]) -> int:
    """Returns the first index from which the rest is the start of a stop, or else the length."""
    for at in range(len(symbols)):
        rest = symbols[at:]
        index = bisect.bisect_left(sorted_stops, rest)
        if index < len(sorted_stops) and sorted_stops[index][: len(rest)] == rest:
            return at
    return len(symbols)


@lru_cache(maxsize=4)  # A request's prompts all have the same stops.
def _sort_strings(
    stops: tuple[str, ...], hidden: frozenset[tuple[int, str]], tags: tuple[str, str]
) -> _SortedStrings:
    """Divides stop strings between the two filters. One with a lone surrogate never matches."""
    possible = {stop for stop in stops if not _SURROGATE.search(stop)}
    joined = "\0".join(possible)
    named = sorted((-len(text), text, token) for token, text in hidden if text in joined)
    markers = {}
    marked = {stop: stop for stop in possible}
    for (_, text, token), code in zip(named, _MARKERS, strict=False):  # The longest text first.
        markers[token] = chr(code)
        marked = {stop: each.replace(text, chr(code)) for stop, each in marked.items()}
    anywhere = {stop for stop in possible if any(tag in stop for tag in tags)}
    in_answer = possible - anywhere  # A model may also spell a special token out, as text.
    anywhere |= set(marked.values()) - possible
    return _SortedStrings(sorted(anywhere), sorted(in_answer), markers)
