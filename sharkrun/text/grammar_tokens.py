"""The vocabulary as llguidance sees it: the bytes of each token, and which tokens no text matches.

llguidance can read a tokenizer.json itself, but two things then go wrong. It takes every added
token of the form `<...>` for a special one, so no text matches it. And where a grammar leaves no
choice, it forces the tokenizer's own tokens for that text, even if they spell something else, as
a special token or a normaliser makes them do.
"""

import re
import threading
from collections.abc import Collection, Sequence

import llguidance

# In Lark: a string, a comment, a regex, or the `<` that starts a token's name or id.
_LEXEME = re.compile(r'"(?:\\.|[^"\\])*"?|(?:#|//).*|/(?:\\.|[^/\\])*/?|<')


class GrammarTokens:
    """Gives each grammar its tokenizer. `text_tokens` are added tokens that a reply shows."""

    def __init__(
        self, definition: str, size: int, stop_tokens: Sequence[int], text_tokens: Collection[int]
    ) -> None:
        self._stop_tokens = list(stop_tokens) or None
        self._own = llguidance.LLTokenizer(definition, size, self._stop_tokens, slices=[])
        self._tags = frozenset(filter(self.is_special, text_tokens)) - {*self._own.eos_tokens}
        self._by_text_tags: dict[frozenset[int], llguidance.LLTokenizer] = {}
        self._lock = threading.Lock()

    def spell(self, token: int) -> bytes:
        return self._own.decode_bytes([token])

    def is_special(self, token: int) -> bool:
        """Whether a grammar that names tokens has to name this one too, since no text matches."""
        return self._own.is_special_token(token)

    def for_grammar(self, lark: str) -> llguidance.LLTokenizer:
        """A tag such as `<think>` is text, unless the grammar names tokens and so sets it apart."""
        names_tokens = any(each[0] == "<" for each in _LEXEME.finditer(lark))
        text_tags = frozenset() if names_tokens else self._tags
        with self._lock:
            if text_tags not in self._by_text_tags:
                wrapper = llguidance.TokenizerWrapper(_ExactTokenizer(self._own, text_tags))
                tokenizer = llguidance.LLTokenizer(wrapper, eos_token=self._own.eos_tokens)
                del wrapper.tokens  # llguidance has made its own copy.
                self._by_text_tags[text_tags] = tokenizer
            return self._by_text_tags[text_tags]


class _ExactTokenizer:
    """What `llguidance.TokenizerWrapper` wraps. Its tokens always spell the text it was given."""

    bos_token_id = None

    def __init__(self, own: llguidance.LLTokenizer, text_tags: frozenset[int]) -> None:
        self._own = own
        self._text_tags = text_tags
        self.eos_token_id = own.eos_token

    @property
    def tokens(self) -> list[bytes]:
        return [self._own.decode_bytes([token]) for token in range(self._own.vocab_size)]

    @property
    def special_token_ids(self) -> list[int]:
        return [*filter(self._is_special, range(self._own.vocab_size))]

    def __call__(self, text: bytes) -> list[int]:
        tokens = self._own.tokenize_bytes(text)
        if self._own.decode_bytes(tokens) == text and not any(map(self._is_special, tokens)):
            return tokens
        return self._own.greedy_tokenize(text.decode())

    def _is_special(self, token: int) -> bool:
        return token not in self._text_tags and self._own.is_special_token(token)
