"""Turns texts into the inputs of an embedder or a reranker, as sentence-transformers does.

A prompt goes before the text or the query. Then either the tokenizer adds its special tokens, or
the chat template frames the input. Truncation cuts the end of the text, and keeps what follows it.
"""

import copy
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from sharkrun.bundle.manifest import Pooling
from sharkrun.errors import PromptTooLong, SharkrunError, require, require_known
from sharkrun.requests import PoolingInput
from sharkrun.text.tokenizer import Tokenizer

# Only the start of a very long text is tokenised: this many characters, or so many a token.
_MIN_CHARACTERS = 1 << 16
_CHARACTERS_A_TOKEN = 16
_TOKENS_A_CUT = 32  # The most tokens that cutting a text's characters may change.
_TEXTS_AT_ONCE = 32
_NOT_ITS_IDS = (
    "token ids must come from this model's tokenizer "
    "(for LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False)"
)
_log = logging.getLogger("sharkrun")


class PoolingInputs:
    """Makes one model's inputs, each of at most `capacity` tokens. Any thread may call it."""

    def __init__(self, tokenizer: Tokenizer, pooling: Pooling, capacity: int) -> None:
        self._tokenizer = tokenizer
        self._pooling = pooling
        self.capacity = capacity
        self._max_characters = max(_MIN_CHARACTERS, _CHARACTERS_A_TOKEN * capacity)
        self._has_warned = False

    def with_capacity(self, capacity: int) -> "PoolingInputs":
        """Returns a copy that makes shorter inputs."""
        lower = copy.copy(self)
        lower.capacity = capacity
        return lower

    def prompt(self, name: str | None, text: str | None) -> str:
        """Returns the prompt that a caller gave by name or as text, or else the default one."""
        require(isinstance(name, str | None), "prompt_name", name, "text")
        holds = text is None or (isinstance(text, str) and len(text) <= _MIN_CHARACTERS)
        require(holds, "prompt", text, f"text of up to {_MIN_CHARACTERS} characters")
        require(name is None or text is None, "prompt_name", name, "unset when a prompt is given")
        if name is None:
            return self._pooling.default_prompt if text is None else text
        prompts = {"query": "", "document": ""} | self._pooling.prompts
        require_known("prompt_name", [name], prompts)
        return prompts[name]

    def for_texts(
        self, texts: Sequence[Any], prompt: str, truncate: bool, name: str = ""
    ) -> list[PoolingInput]:
        """Each is text, or token ids that are taken as they are. Errors call the list `name`."""
        require(isinstance(truncate, bool), "truncate", truncate, "true or false")
        strings = [each for each in texts if isinstance(each, str)]
        first_pooled = 0
        if self._uses_template:
            tokenised = self._tokenise(self._render(prompt, user=each) for each in strings)
            before: list[int] = []
            after: list[int] = []
        else:
            tokenised = self._tokenise(prompt + each for each in strings)
            before, after = self._frames[0].parts if strings else ([], [])
            if strings and prompt and not self._pooling.pools_prompt:
                first_pooled = len(before) + len(next(self._tokenise([prompt])))

        inputs = []
        for index, text in enumerate(texts):
            with _blaming(name, index):
                if not isinstance(text, str):
                    inputs.append(PoolingInput(self._given_tokens(text, truncate)))
                    continue
                tokens = [*before, *next(tokenised), *after]
                if self._is_too_long(len(tokens), truncate, text):
                    ending = self._template_ending(prompt) if self._uses_template else after
                    tokens = self._cut(tokens, ending)
                inputs.append(PoolingInput(self._checked(tokens), first_pooled=first_pooled))
        return inputs

    def for_pairs(
        self, query: Any, documents: Sequence[Any], prompt: str, truncate: bool, most: int = 0
    ) -> list[PoolingInput]:
        """Makes an input of the query and each document, or its first `most` tokens."""
        require(isinstance(truncate, bool), "truncate", truncate, "true or false")
        require(isinstance(query, str), "query", query, "text")
        for index, document in enumerate(documents):
            with _blaming("documents", index):
                require(isinstance(document, str), "a document", document, "text")
        join = self._joiner(query, prompt, truncate, most)
        texts: Iterable[str] = documents
        if self._uses_template and most:
            texts = (
                text if len(tokens) <= most else self._tokenizer.decode_whole(tokens[:most])
                for text, tokens in zip(documents, self._tokenise(documents), strict=True)
            )
        if self._uses_template:
            texts = (self._render(prompt, query=query, document=each) for each in texts)
        inputs = []
        for index, tokens in enumerate(self._tokenise(texts)):
            with _blaming("documents", index):
                inputs.append(join(tokens, documents[index]))
        return inputs

    def _joiner(
        self, query: str, prompt: str, truncate: bool, most: int
    ) -> Callable[[list[int], str], PoolingInput]:
        """Returns the function that makes an input from a document's tokens and its text."""

        def templated(tokens: list[int], document: str) -> PoolingInput:
            if self._is_too_long(len(tokens), truncate, query, document):
                tokens = self._cut(tokens, self._template_ending(prompt))
            return PoolingInput(self._checked(tokens))

        if self._uses_template:
            return templated
        frame = self._frames[1]
        before, between, after = frame.parts
        num_special = sum(map(len, frame.parts))
        whole_query = next(self._tokenise([prompt + query]))

        def framed(second: list[int], document: str) -> PoolingInput:
            first = whole_query
            if 0 < most < len(second):
                second = second[:most]
                document = ""  # Its length no longer matters.
            if self._is_too_long(num_special + len(first) + len(second), truncate, query, document):
                first, second = _longest_first(first, second, self.capacity - num_special)
            tokens = self._checked([*before, *first, *between, *second, *after])
            if frame.num_first_type is None:
                return PoolingInput(tokens)
            return PoolingInput(tokens, second=frame.num_first_type + len(first))

        return framed

    @property
    def _uses_template(self) -> bool:
        return self._pooling.template_variables is not None

    @cached_property
    def _frames(self) -> tuple["_Frame", "_Frame"]:
        """Those of one text and of a pair."""
        return _Frame(self._tokenizer, 1), _Frame(self._tokenizer, 2)

    def _tokenise(self, texts: Iterable[str]) -> Iterator[list[int]]:
        """Yields each text's tokens, with no special ones added. It does a few at a time."""
        cut = (text[: self._max_characters + 1] for text in texts)
        while some := [text for _, text in zip(range(_TEXTS_AT_ONCE), cut, strict=False)]:
            yield from self._tokenizer.encode_each(some)

    def _render(self, prompt: str, **contents: str) -> str:
        roles = {"system": prompt, **contents} if prompt else contents
        messages = [
            {"role": role, "content": text[: self._max_characters + 1]}
            for role, text in roles.items()
        ]
        variables = {"add_generation_prompt": False, **(self._pooling.template_variables or {})}
        return self._tokenizer.render_as_given(messages, variables)

    def _template_ending(self, prompt: str) -> list[int]:
        """Returns the tokens that the template puts after any input."""
        roles = ("query", "document") if self._pooling.task == "rerank" else ("user",)
        texts = [self._render(prompt, **dict.fromkeys(roles, each)) for each in ("a", "1 2")]
        one, other = self._tokenizer.encode_each(texts)
        pairs = zip(reversed(one), reversed(other), strict=False)
        count = next((at for at, (a, b) in enumerate(pairs) if a != b), 0)
        return one[len(one) - count :]

    def _is_too_long(self, num_tokens: int, truncate: bool, *texts: str) -> bool:
        """Says whether an input has to be truncated, or refuses it. `texts` are what it is of."""
        length = max(map(len, texts), default=0)
        is_cut = length > self._max_characters
        if is_cut and num_tokens <= self.capacity + _TOKENS_A_CUT:
            raise PromptTooLong(
                f"the input has {length} characters, and the limit is {self._max_characters}: "
                "shorten it"
            )
        if num_tokens > self.capacity and not truncate:
            raise PromptTooLong(
                f"the input has {'over ' * is_cut}{num_tokens} tokens, but the model takes "
                f"{self.capacity}: shorten it, or turn on `truncate`"
            )
        return num_tokens > self.capacity

    def _cut(self, tokens: list[int], ending: list[int]) -> list[int]:
        """The first token always stays, since it may be a special one."""
        return [*tokens[: max(self.capacity - len(ending), 1)], *ending]

    def _checked(self, tokens: list[int]) -> list[int]:
        if not tokens:
            raise SharkrunError("the input is empty")
        self._is_too_long(len(tokens), truncate=False)  # The special tokens alone may be.
        self._tokenizer.token_id(max(tokens))
        return tokens

    def _given_tokens(self, given: Any, truncate: bool) -> list[int]:
        given = given.tolist() if hasattr(given, "tolist") else given  # From numpy or torch.
        holds = isinstance(given, Sequence) and not isinstance(given, bytes)
        require(holds, "an input", given, "text or a list of token ids")
        is_framed = self._tokenizer.has_definition and not self._uses_template
        before, after = self._frames[0].parts if is_framed else ([], [])
        if self._is_too_long(len(given), truncate):
            given = self._cut(given, after if [*given[len(given) - len(after) :]] == after else [])
        try:
            tokens = [self._tokenizer.token_id(each) for each in given]
        except SharkrunError as error:
            raise SharkrunError(f"{error}: {_NOT_ITS_IDS}") from error
        if tokens and tokens[: len(before)] != before and not self._has_warned:
            self._has_warned = True
            _log.warning("An input lacks the model's first special token: %s", _NOT_ITS_IDS)
        return self._checked(tokens)


class _Frame:
    """The special tokens that a tokenizer adds to one text or to two."""

    def __init__(self, tokenizer: Tokenizer, num_texts: int) -> None:
        encoding = tokenizer.encode_sample(num_texts)
        self.parts: list[list[int]] = [[] for _ in range(num_texts + 1)]  # Around the texts.
        self.num_first_type: int | None = None  # How many are of type 0, if any token is not.
        num_seen = 0
        places = zip(encoding.ids, encoding.sequence_ids, encoding.type_ids, strict=True)
        for token, text, kind in places:
            if kind and self.num_first_type is None:
                self.num_first_type = sum(map(len, self.parts))
            if text is None:
                self.parts[num_seen].append(token)
            else:
                num_seen = text + 1
        if num_seen != num_texts:
            raise SharkrunError("cannot tell where this tokenizer puts its special tokens")


def _longest_first(first: list[int], second: list[int], room: int) -> tuple[list[int], list[int]]:
    """Cuts the longer of two texts until they fit, and both once they are equally long."""
    room = max(room, 0)
    short = min(len(first), len(second), room // 2)
    if len(first) > len(second):
        return first[: room - short], second[:short]
    return first[:short], second[: room - short]


@contextmanager
def _blaming(name: str, index: int) -> Iterator[None]:
    try:
        yield
    except SharkrunError as error:
        if not name:
            raise
        raise type(error)(f"{name}[{index}]: {error}", param=name) from error


def as_list(name: str, given: Any) -> Sequence[Any]:
    """Lists a caller's inputs. One text counts as a list of one."""
    if isinstance(given, str):
        return [given]
    holds = isinstance(given, Iterable) and not isinstance(given, Mapping | bytes)
    require(holds, name, given, "a list")
    return list(given)
