"""Turns a prompt of any kind into token ids, and token ids into text."""

import json
import operator
import reprlib
import threading
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import tokenizers

from sharkrun.errors import PromptTooLong, SharkrunError, Unsupported, require
from sharkrun.images.parts import pictures_in
from sharkrun.images.prompts import ImagePrompt, ImageReader
from sharkrun.requests import Prompt
from sharkrun.system.cancellation import checkpoint
from sharkrun.system.files import MAX_CHARACTERS
from sharkrun.text.chat import ChatTemplate, Rewrite
from sharkrun.text.formats import END_THINK, THINK
from sharkrun.text.length import check_characters, join_if_it_may_fit
from sharkrun.text.messages import Message
from sharkrun.text.reply import Reasoning, reasoning_after
from sharkrun.text.streaming import Spelling
from sharkrun.text.surrogates import replace_surrogates

if TYPE_CHECKING:
    from sharkrun.text.grammar import Vocabulary
    from sharkrun.text.inference import Findings

_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")  # Text, even where they are special.
# Tokenising takes over a hundred bytes a character, so only a few long texts are done at once.
_LONG_LENGTH = 1 << 16
_MAX_LONG_TEXTS = 2
_ENDING_LENGTH = 32  # The tokens at the end of a prompt that may hold a reasoning tag.


class Tokenizer:
    """A model's tokenizer, with its chat template and the vocabulary that grammars need."""

    def __init__(
        self,
        definition: str | None,
        template: str | None,
        special_tokens: Mapping[str, str],
        vocab_size: int,
        stop_tokens: Sequence[int] = (),
        tool_format: str | None = None,
        response_template: Mapping[str, Any] | None = None,
        images: ImageReader | None = None,
    ) -> None:
        """`definition` is a tokenizer.json. With none, prompts are token ids and text is empty."""
        self.template = template
        self._tool_format = tool_format
        self._response_template = response_template
        self._images = images
        self._special_tokens = special_tokens
        self._vocab_size = vocab_size
        self.stop_tokens = [token for token in stop_tokens if 0 <= token < vocab_size]
        self._tokenizer = None
        self._special: dict[
            int, str
        ] = {}  # `decode` leaves out those that mark nothing in a reply.
        self._spellings: dict[int, Spelling | None] = {}
        self._long_texts = threading.Semaphore(_MAX_LONG_TEXTS)
        self._vocabulary_lock = threading.Lock()
        if definition is not None:
            try:
                self._tokenizer = tokenizers.Tokenizer.from_str(definition)
            except Exception as error:  # The library raises nothing more specific.
                raise SharkrunError(f"tokenizer.json is not valid: {error}") from error
            self._tokenizer.no_truncation()
            self._tokenizer.no_padding()
            added = self._tokenizer.get_added_tokens_decoder().items()
            special = {number: token.content for number, token in added if token.special}
            self._special = {number: text for number, text in special.items() if text not in _TAGS}

    @property
    def findings(self) -> "Findings":
        """How the model writes replies. The first use probes the chat template."""
        return self._template.findings

    @cached_property
    def _usable_findings(self) -> "Findings | None":
        try:
            return self.findings
        except SharkrunError:  # There is no valid template, which a raw prompt does not need.
            return None

    @property
    def knows_reasoning(self) -> bool:
        return bool(self._usable_findings and self._usable_findings.knows_reasoning)

    @property
    def reasoning_tags(self) -> tuple[str, str]:
        found = self._usable_findings
        return found.reply.reasoning if found else (THINK, END_THINK)

    @cached_property
    def hidden_tokens(self) -> frozenset[tuple[int, str]]:
        """The id and the text of each token that `decode` leaves out."""
        return frozenset(item for item in self._special.items() if self._is_hidden(item[0]))

    def _is_hidden(self, token: int) -> bool:
        if token not in self._special:
            return False
        return token in self.stop_tokens or self._special[token] not in self._markup

    @cached_property
    def _markup(self) -> str:
        return self._usable_findings.reply.markup() if self._usable_findings else ""

    def without_special(self, token_ids: Sequence[int]) -> list[int]:
        return [token for token in token_ids if token not in self._special]

    def encode(
        self, prompt: Prompt, raw: bool = False, capacity: int = MAX_CHARACTERS
    ) -> list[int]:
        """Tokenises any prompt. One well over `capacity` tokens is refused, and not all read."""
        if isinstance(prompt, ImagePrompt):  # It was made here.
            return prompt
        if hasattr(prompt, "tolist"):  # From numpy or torch.
            prompt = prompt.tolist()
        holds = isinstance(prompt, Sequence) and not isinstance(prompt, bytes)
        require(holds, "the prompt", prompt, "text, a list of token ids or a list of messages")
        if not prompt:
            raise SharkrunError("the prompt is empty")
        items: Sequence[Any] = prompt
        if isinstance(prompt, str):
            if raw or self.template is None:
                return self.encode_text(prompt, True, capacity)
            check_characters(len(prompt), capacity)
            items = [{"role": "user", "content": prompt}]
        # A near miss is left to the scheduler, which says whether the context or the pool is short.
        if not isinstance(items[0], Mapping) and len(items) > 2 * capacity:
            raise PromptTooLong(
                f"the prompt has {len(items)} tokens, but there is room for only "
                f"{capacity} tokens: shorten it"
            )
        if all(isinstance(item, Mapping) for item in items):
            return self.encode_chat(self.render(items, {}, capacity), items, capacity)
        return [self.token_id(item) for item in items]

    def reasoning_after(self, prompt: Prompt, raw: bool, tokens: Sequence[int]) -> Reasoning:
        """Says how the reply starts, given what `encode` made. Only a chat has reasoning."""
        if isinstance(prompt, str):
            is_chat = not raw and self.template is not None
        else:
            is_chat = isinstance(prompt[0], Mapping)
        return reasoning_after(self.decode_whole(tokens[-_ENDING_LENGTH:])) if is_chat else "none"

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
        capacity: int,
        *,
        continues: bool = False,
        rewrite: Rewrite = list,
    ) -> str:
        """Runs `ChatTemplate.render`, and stops it once its text is well over `capacity` tokens."""
        if len(messages) > capacity:
            raise PromptTooLong(
                f"there are {len(messages)} messages, but there is room for only "
                f"{capacity} tokens: send fewer"
            )
        if pictures := pictures_in(messages):
            self._image_reader().check(len(pictures))
        join = partial(join_if_it_may_fit, capacity=capacity, count_tokens=self._count_tokens)
        return self._template.render(
            messages, variables, continues=continues, rewrite=rewrite, join=join
        )

    def encode_chat(
        self, text: str, messages: Sequence[Mapping[str, Any]], capacity: int
    ) -> list[int]:
        """Tokenises what `render` gave for these messages, and reads any pictures in them."""
        if not (pictures := pictures_in(messages)):
            return self.encode_rendered(text)
        return self._image_reader().encode(
            text, pictures, capacity, lambda token: self.decode_whole([token]), self.encode_rendered
        )

    def _image_reader(self) -> ImageReader:
        if self._images is None:
            raise Unsupported("images are not supported: a message's content must be text parts")
        return self._images

    def encode_rendered(self, text: str) -> list[int]:
        """Tokenises what `render` gave. The template has written any special tokens itself."""
        return self._encode(text, False)

    def encode_text(self, text: str, add_special_tokens: bool, capacity: int) -> list[int]:
        text = join_if_it_may_fit([text], capacity, self._count_tokens)
        return self._encode(text, add_special_tokens)

    def encode_each(self, texts: Sequence[str]) -> list[list[int]]:
        """Tokenises texts whose lengths the caller has limited, and adds no special tokens."""
        checkpoint()
        valid = [replace_surrogates(text) for text in texts]
        return [
            each.ids for each in self._library.encode_batch_fast(valid, add_special_tokens=False)
        ]

    def encode_sample(self, num_texts: int) -> tokenizers.Encoding:
        """Encodes one short text or a pair, to show the special tokens around them."""
        return self._library.encode("a", "a" if num_texts == 2 else None)

    def render_as_given(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        return self._template.render_as_given(messages, variables)

    @property
    def has_definition(self) -> bool:
        return self._tokenizer is not None

    @property
    def _library(self) -> tokenizers.Tokenizer:
        if self._tokenizer is None:
            raise SharkrunError("this bundle has no tokenizer: give the prompt as token ids")
        return self._tokenizer

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        ids = self._encoding(text, add_special_tokens).ids
        self.token_id(max(ids, default=0))
        bos = self.find(self._special_tokens.get("bos_token", ""))
        if add_special_tokens and ids[:2] == [bos, bos]:  # The text had a BOS of its own.
            return ids[1:]
        return ids

    def _count_tokens(self, text: str) -> int:
        return len(self._encoding(text, False))

    def _encoding(self, text: str, add_special_tokens: bool) -> tokenizers.Encoding:
        with self._long_texts if len(text) > _LONG_LENGTH else nullcontext():
            checkpoint()
            # The batch form releases the interpreter lock, so a long prompt stalls no stream.
            (encoding,) = self._library.encode_batch_fast(
                [replace_surrogates(text)], add_special_tokens=add_special_tokens
            )
        return encoding

    def decode(self, token_ids: Sequence[int]) -> str:
        """Returns the text of tokens, without the special ones that mark nothing in a reply."""
        shown = [token for token in token_ids if not self._is_hidden(token)]
        return self._tokenizer.decode(shown, False) if self._tokenizer else ""

    def spelling(self, token: int) -> Spelling | None:
        """Returns a token's text, or None if that is partial or depends on its neighbours."""
        if token not in self._spellings:
            self._spellings[token] = self._find_spelling(token)
        return self._spellings[token]

    def _find_spelling(self, token: int) -> Spelling | None:
        if self._is_hidden(token) or not self._tokenizer or not self._tokenizer.id_to_token(token):
            return Spelling("", "")
        alone = self.decode([token])
        if not alone or "\ufffd" in alone or not self._decodes_token_by_token:
            return None
        return Spelling(self.decode([token, token]).removeprefix(alone), alone)

    @cached_property
    def _decodes_token_by_token(self) -> bool:
        """Whether tokens decode independently, as in byte-level and SentencePiece tokenizers."""
        decoder = self._tokenizer and self._tokenizer.decoder
        described = json.loads(decoder.__getstate__()) if decoder else {"type": None}
        return all(
            step["type"] in ("ByteLevel", "ByteFallback", "Fuse", "Metaspace")
            or (step["type"] == "Replace" and len(step["pattern"].get("String", "")) == 1)
            or (step["type"] == "Strip" and step["start"] <= 1 and not step["stop"])
            for step in described.get("decoders", [described])
        )

    def decode_whole(self, token_ids: Sequence[int]) -> str:
        """Returns the text of tokens, with the special ones."""
        return self._tokenizer.decode_batch([token_ids], False)[0] if self._tokenizer else ""

    def spell(self, token: int) -> bytes:
        """Returns a token's own bytes, which may be part of a character."""
        with self._vocabulary_lock:
            vocabulary = self._vocabulary
        if isinstance(vocabulary, str):
            return self.decode_whole([token]).encode()
        return vocabulary.spell(token)

    def find(self, text: str) -> int | None:
        """Returns the token whose text is exactly this, if there is one."""
        return self._tokenizer.token_to_id(text) if self._tokenizer else None

    def close(self) -> None:
        if vocabulary := self._built_vocabulary():
            vocabulary.close()

    def stop_checkers(self) -> None:
        """Ends the processes that check grammars, until the next grammar comes."""
        if vocabulary := self._built_vocabulary():
            vocabulary.stop_checkers()

    def _built_vocabulary(self) -> "Vocabulary | None":
        vocabulary = vars(self).get("_vocabulary")
        return None if isinstance(vocabulary, str) else vocabulary

    @property
    def vocabulary(self) -> "Vocabulary":
        with self._vocabulary_lock:  # Requests that arrive together must share one.
            vocabulary = self._vocabulary
        if isinstance(vocabulary, str):
            raise SharkrunError(f"this model cannot be held to a grammar: {vocabulary}")
        return vocabulary

    @cached_property
    def _vocabulary(self) -> "Vocabulary | str":
        """The vocabulary for grammars, or the reason why there can be none."""
        from sharkrun.text.grammar import Vocabulary  # Only here: most runs have no grammar.

        if self._tokenizer is None:
            return "its bundle has no tokenizer"
        size = max(self._vocab_size, self._tokenizer.get_vocab_size())
        text_tokens = self._tokenizer.get_added_tokens_decoder().keys() - self._special.keys()
        try:
            return Vocabulary(self._tokenizer.to_str(), size, self.stop_tokens, text_tokens)
        except ValueError as error:
            return " ".join(str(error).split())[:300]

    @cached_property
    def _template(self) -> ChatTemplate:
        if self.template is None:
            raise SharkrunError("this model has no chat template: give a prompt, not messages")
        return ChatTemplate(
            self.template,
            self._special_tokens,
            lambda text: self.find(text) is not None,
            self._tool_format,
            self._response_template,
        )

    def token_id(self, item: Any) -> int:
        """Checks that something is the id of a token, and returns it as an int."""
        holds = hasattr(item, "__index__") and not isinstance(item, bool)
        require(holds, "a token id", item, "an integer")
        if not 0 <= item < self._vocab_size:
            raise SharkrunError(
                f"token id {reprlib.repr(item)} is outside the vocabulary "
                f"(0 to {self._vocab_size - 1})"
            )
        return operator.index(item)
