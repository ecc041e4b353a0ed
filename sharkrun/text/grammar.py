"""Constrains output to a grammar, with llguidance's masks over the vocabulary."""

from __future__ import annotations

import copy
import re
import threading
import time
from collections import OrderedDict
from collections.abc import Collection, Sequence

import llguidance

from sharkrun.errors import SharkrunError
from sharkrun.requests import Sampling
from sharkrun.system.cancellation import checkpoint
from sharkrun.text.grammar_sandbox import GrammarSandbox
from sharkrun.text.grammar_tokens import GrammarTokens
from sharkrun.text.lark import answer_rule
from sharkrun.text.surrogates import replace_surrogates

# A grammar is tried briefly first, and only then waits with the slow ones. Both are CPU time.
_QUICK_SECONDS = 0.1
MAX_COMPILE_SECONDS = 3
_MAX_RECENT = 16  # Compiled grammars that are kept.
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
# Other requests wait for masks, so a request has only so much CPU time for them.
_MAX_BUDGET_SECONDS = 1.0
_SECONDS_A_STEP = 0.05
_SECONDS_A_TOKEN = 0.001
# Rules that llguidance cannot roll back.
_IRREVERSIBLE = re.compile(r"[\[,]\s*(stop|max_tokens)\s*=")


class Vocabulary:
    """The tokens as llguidance sees them: as bytes."""

    def __init__(
        self, definition: str, size: int, stop_tokens: Sequence[int], text_tokens: Collection[int]
    ) -> None:
        self._stop_tokens = stop_tokens
        self._tokens = GrammarTokens(definition, size, stop_tokens, text_tokens)
        arguments = (definition, size, list(stop_tokens) or None)
        self._sandboxes = [
            GrammarSandbox(arguments, seconds) for seconds in (_QUICK_SECONDS, MAX_COMPILE_SECONDS)
        ]
        self._recent = OrderedDict[str, Constraint]()  # By grammar. None of them ever advances.
        self._recent_lock = threading.Lock()

    def spell(self, token: int) -> bytes:
        return self._tokens.spell(token)

    def is_special(self, token: int) -> bool:
        """Whether a grammar can keep a token apart from its text, by naming its id."""
        return self._tokens.is_special(token)

    def compile(self, sampling: Sampling) -> Constraint:
        """Compiles a request's constraint, or reuses a recent one. It does not hold the GIL."""
        lark = replace_surrogates(sampling.grammar or f"start: {answer_rule(sampling)}")
        compiled = self._recall(lark) or self._compile(lark, str(sampling.constraint))
        return compiled.for_new_request()

    def close(self) -> None:
        for sandbox in self._sandboxes:
            sandbox.close()

    def stop_checkers(self) -> None:
        for sandbox in self._sandboxes:
            sandbox.stop_checker()

    def _compile(self, lark: str, param: str) -> Constraint:
        problem = f"the {param} cannot be used"
        grammar = llguidance.LLMatcher.grammar_from_lark(lark)
        for sandbox in self._sandboxes:
            with sandbox.turn():
                if constraint := self._recall(lark):  # Another request has just compiled it.
                    return constraint
                if not sandbox.compiles_in_time(grammar, param):
                    continue
                checkpoint()
                tokens = self._tokens.for_grammar(lark)
                matcher = llguidance.LLMatcher(tokens, grammar, log_level=0, limits=_LIMITS)
                constraint = Constraint(matcher, self._stop_tokens, not _IRREVERSIBLE.search(lark))
                constraint.check(problem, param)
                self._remember(lark, constraint)
                return constraint
        raise SharkrunError(
            f"{problem}: it takes over {MAX_COMPILE_SECONDS} s to compile", param=param
        )

    def _recall(self, lark: str) -> Constraint | None:
        with self._recent_lock:
            if lark in self._recent:
                self._recent.move_to_end(lark)
            return self._recent.get(lark)

    def _remember(self, lark: str, constraint: Constraint) -> None:
        with self._recent_lock:
            self._recent[lark] = constraint
            if len(self._recent) > _MAX_RECENT:
                self._recent.popitem(last=False)


class _TimeBudget:
    """The CPU time left for a request's masks, shared by its choices. Progress refills it."""

    def __init__(self) -> None:
        self.seconds = _MAX_BUDGET_SECONDS
        self._num_steps = 0

    def spend(self, seconds: float, length: int) -> None:
        earned = _SECONDS_A_TOKEN
        if length > self._num_steps:  # The first choice to reach this length.
            earned += _SECONDS_A_STEP
            self._num_steps = length
        self.seconds = min(self.seconds + earned - seconds, _MAX_BUDGET_SECONDS)


class Constraint:
    """One choice's place in a grammar. `mask` has a bit for each token that may come next."""

    def __init__(
        self, matcher: llguidance.LLMatcher, stop_tokens: Sequence[int], can_roll_back: bool
    ) -> None:
        self.stop_tokens = stop_tokens
        self._can_roll_back = can_roll_back
        self._matcher = matcher
        self.budget = _TimeBudget()
        self._length = 0
        self.is_borrowed = False  # Whether the matcher is still that of the original.
        self.mask = self._next_mask()

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def copy(self) -> Constraint:
        """Returns a copy that shares the matcher, which can be megabytes, until its first `add`.

        The original must not advance before the copy has.
        """
        other = copy.copy(self)
        other.is_borrowed = True
        return other

    def for_new_request(self) -> Constraint:
        """Returns a copy with an allowance of time of its own."""
        other = self.copy()
        other.budget = _TimeBudget()
        return other

    def add(self, token: int) -> None:
        """Advances past a token, and computes the next mask."""
        start = time.thread_time()
        self._length += 1
        if self.budget.seconds < 0:
            return
        if self.is_borrowed:
            self._matcher = self._matcher.deep_copy()
            self.is_borrowed = False
        self._matcher.consume_token(token)
        self.mask = self._next_mask()
        self.budget.spend(time.thread_time() - start, self._length)

    def masks_along(self, draft: Sequence[int]) -> list[bytes | None]:
        """Returns the mask before each token of a draft and after the last, and does not advance.

        A token that is forbidden or final ends the draft, so the masks after it are never used.
        """
        ahead = self.copy()
        # A copy of the matcher would cost as much as the text so far. A rollback does not.
        is_in_place = self._can_roll_back and not self.is_borrowed
        ahead.is_borrowed = not is_in_place
        masks = [self.mask]
        for token in draft:
            if not ahead.can_continue_with(token):
                break
            ahead.add(token)
            masks.append(ahead.mask)
        if is_in_place:
            self._matcher.rollback(len(masks) - 1)
        return masks + masks[-1:] * (1 + len(draft) - len(masks))

    def can_continue_with(self, token: int) -> bool:
        if self.mask is None or self.is_complete or self.budget.seconds < 0:
            return False
        return token not in self.stop_tokens and bool(self.mask[token // 8] & 1 << token % 8)

    def check(self, problem: str, param: str | None = None) -> None:
        """Raises `problem`, with its cause, if the grammar has failed or is too slow."""
        if self.budget.seconds < 0:
            raise SharkrunError(f"{problem}: it is too slow: simplify it, or ask for fewer choices")
        if self._matcher.is_error():
            first, *rest = self._matcher.get_error().strip().split("\n")
            causes = [line.removeprefix("error:") for line in rest if line.startswith("error:")]
            raise SharkrunError(f"{problem}: {first[:300]}{''.join(causes)[:200]}", param=param)

    def _next_mask(self) -> bytes | None:
        if self.is_complete and not self._matcher.is_accepting():
            return None
        mask = bytearray(self._matcher.compute_bitmask())
        if not self._matcher.is_accepting():  # A stop token may also be ordinary text.
            for token in self.stop_tokens:
                mask[token // 8] &= ~(1 << token % 8)
        return bytes(mask)
