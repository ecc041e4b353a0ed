"""Turns a prompt of any kind into token ids, and token ids into text."""

import operator
import reprlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from sharkrun.errors import SharkrunError, require
from sharkrun.files import MAX_CHARACTERS, is_unicode
from sharkrun.requests import Prompt
from sharkrun.text.chat import ChatTemplate


class Tokenizer:
    def __init__(
        self,
        definition: str | None,
        template: str | None,
        special_tokens: Mapping[str, str],
        vocab_size: int,
    ) -> None:
        """`definition` is a tokenizer.json. With none, prompts are token ids and text is empty."""
        self._source, self._special_tokens, self._vocab_size = template, special_tokens, vocab_size
        self._tokenizer = None
        if definition is not None:
            try:
                self._tokenizer = tokenizers.Tokenizer.from_str(definition)
            except Exception as error:  # The library raises nothing more specific.
                raise SharkrunError(f"tokenizer.json is not valid: {error}") from error
            self._tokenizer.no_truncation()
            self._tokenizer.no_padding()

    def encode(self, prompt: Prompt, raw: bool = False) -> list[int]:
        if hasattr(prompt, "tolist"):  # From numpy or torch.
            prompt = prompt.tolist()
        holds = isinstance(prompt, Sequence) and not isinstance(prompt, bytes)
        require(holds, "the prompt", prompt, "text, a list of token ids or a list of messages")
        if not prompt:
            raise SharkrunError("the prompt is empty")
        items: Sequence[Any] = prompt
        if isinstance(prompt, str):
            if raw or self._source is None:
                items = self._encode_text(prompt, add_special_tokens=True)
            else:
                items = [{"role": "user", "content": prompt}]
        if items and all(isinstance(item, Mapping) for item in items):
            # The template decides which special tokens there are, as in transformers.
            items = self._encode_text(self._template.render(items), add_special_tokens=False)
        return [self.token_id(item) for item in items]

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(token_ids)) if self._tokenizer else ""

    @cached_property
    def _template(self) -> ChatTemplate:
        if self._source is None:
            raise SharkrunError("this model has no chat template: give a prompt, not messages")
        return ChatTemplate(self._source, self._special_tokens)

    def _encode_text(self, text: str, add_special_tokens: bool) -> list[int]:
        if self._tokenizer is None:
            raise SharkrunError("this bundle has no tokenizer: give the prompt as token ids")
        if len(text) > MAX_CHARACTERS:
            raise SharkrunError(f"the prompt is over the limit of {MAX_CHARACTERS} characters")
        if not is_unicode(text):
            raise SharkrunError("the prompt is not valid UTF-8 text")
        # The batch form releases the interpreter lock, so a long prompt stalls no other stream.
        (encoding,) = self._tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        ids = list(encoding.ids)
        bos = self._tokenizer.token_to_id(self._special_tokens.get("bos_token", ""))
        return ids[1:] if add_special_tokens and ids[:2] == [bos, bos] else ids

    def token_id(self, item: Any) -> int:
        holds = hasattr(item, "__index__") and not isinstance(item, bool)
        require(holds, "a token id", item, "an integer")
        if not 0 <= item < self._vocab_size:
            raise SharkrunError(
                f"token id {reprlib.repr(item)} is outside the vocabulary "
                f"(0 to {self._vocab_size - 1})"
            )
        return operator.index(item)
