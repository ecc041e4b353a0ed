"""Tokenises and checks requests. It needs no device, so a cluster's ingress uses it too."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from sharkrun.bundle.files import TEMPLATE, TOKENIZER, Bundle
from sharkrun.bundle.manifest import Pooling
from sharkrun.errors import SharkrunError, Unsupported, require_known
from sharkrun.images.prompts import ImageReader
from sharkrun.requests import Sampling
from sharkrun.system import host
from sharkrun.text.blame import blaming
from sharkrun.text.pooling_inputs import PoolingInputs
from sharkrun.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from sharkrun.text.grammar import Constraint

_KINDS = {  # What a model for each task is called, and how it is used.
    "generate": ("a language model", "generate, chat or /v1/chat/completions"),
    "embed": ("an embedder", "embed or /v1/embeddings"),
    "rerank": ("a reranker", "rerank or /v1/rerank"),
}


class Preprocessor:
    """Holds a model's tokenizer, and the limits that a request has to respect."""

    def __init__(
        self, bundle: Bundle, capacity: int, adapters: Iterable[str], tool_format: str | None = None
    ) -> None:
        self.manifest = bundle.manifest
        self.capacity = capacity  # The most tokens that a prompt may have.
        self.adapters = list(adapters)
        self.images = ImageReader(self.manifest)
        self.tokenizer = Tokenizer(
            bundle.read_text(TOKENIZER),
            bundle.read_text(TEMPLATE),
            self.manifest.special_tokens,
            self.manifest.vocab_size,
            self.manifest.stop_tokens,
            tool_format,
            self.manifest.response_template,
            self.images,
        )
        host.release_freed_memory()  # Parsing a tokenizer takes over ten times its file's size.
        pooling = self.manifest.pooling
        self._pooling_inputs = pooling and PoolingInputs(self.tokenizer, pooling, capacity)

    def require_task(self, task: str) -> None:
        require_task(self.manifest.source, self.manifest.task, task)

    def pooling(self, task: str) -> tuple[Pooling, PoolingInputs]:
        """Returns the model's settings and the maker of its inputs, if it is for this task."""
        self.require_task(task)
        assert self.manifest.pooling and self._pooling_inputs
        return self.manifest.pooling, self._pooling_inputs

    def compile(self, sampling: Sampling) -> Constraint | None:
        """Compiles the grammar of a request for structured output."""
        return self.tokenizer.vocabulary.compile(sampling) if sampling.constraint else None

    def check_tokens(self, sampling: Sampling) -> None:
        """Refuses a bias or a stop token that is outside the vocabulary."""
        with blaming("logit_bias"):
            for token in sampling.logit_bias:
                self.tokenizer.token_id(token)
        with blaming("stop_token_ids"):
            for token in itertools.chain(*sampling.stop_sequences):
                self.tokenizer.token_id(token)

    def check_adapter(self, adapter: str | None) -> None:
        check_adapter(adapter, self.adapters)


def require_task(model: str, own_task: str, task: str) -> None:
    """Refuses to "generate", "embed" or "rerank" with a model that is for another of them."""
    if own_task != task:
        kind, use = _KINDS[own_task]
        raise Unsupported(
            f"{model} is {kind}, and cannot {task}: that takes {_KINDS[task][0]}. "
            f"Use this one with {use}",
            param="model",
        )


def check_adapter(adapter: str | None, names: Collection[str]) -> None:
    if adapter is None:
        return
    if not names:
        raise SharkrunError(
            f"there is no adapter {adapter!r:.80}: load it with --lora NAME=DIR", param="adapter"
        )
    with blaming("adapter"):
        require_known("adapter", [str(adapter)], names)
