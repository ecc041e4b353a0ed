"""The tokenizer that a GGUF file describes, with llama.cpp's defaults for what it leaves out."""

import re
from collections.abc import Mapping
from typing import Any

from sharkrun.export.checkpoint.gguf.metadata import Metadata
from sharkrun.export.checkpoint.vocabulary import (
    CONTROL,
    NORMAL,
    WORDS,
    Vocabulary,
    byte_level,
    sentencepiece,
    sentencepiece_with_merges,
)

# GGUF's name for each special token, and the one that chat templates use, if any.
_ROLES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad", "eot": "", "eom": ""}
# Files name one EOS where a model has several, so llama.cpp also knows these by their spelling.
_STOP_SPELLINGS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("<end_of_turn>", "<\uff5cend▁of▁sentence\uff5c>", "<|return|>", "<|call|>"),
    *("<eos>", "<turn|>", "<|tool_response>"),
}
_NEVER_STRIP = ("<unk>", "<s>", "<|endoftext|>")


class Text:
    """A file's tokenizer and special tokens. `definition` is a tokenizer.json, or None."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._keys = keys = Metadata(values, "tokenizer.ggml.")
        self._model = keys.one_of("model", "no_vocab", "gpt2", "llama", "gemma4", "none")
        given = [] if self._model in ("no_vocab", "none") else keys.array("tokens", (str,))
        # Phi-3's special tokens swallow the spaces after them. Only its name tells llama.cpp so.
        self._strips = re.search("phi-?3", str(values.get("general.name")).lower()) is not None
        self._tokens = [token or f"[EMPTY_{number}]" for number, token in enumerate(given)]
        default_ids = {"unknown": 0, "bos": 1, "eos": 2} if self._model == "llama" else {}
        ids = {role: keys.get(f"{role}_token_id", default_ids.get(role, -1)) for role in _ROLES}
        # Some converters write -1, as an unsigned number, for none.
        self._ids = {
            role: token_id
            for role, token_id in ids.items()
            if type(token_id) is int and 0 <= token_id < len(given)
        }
        self.definition = self._define() if given else None

    def special_tokens(self) -> dict[str, str]:
        named = {_ROLES[role]: self._tokens[number] for role, number in self._ids.items()}
        return {f"{name}_token": token for name, token in named.items() if name}

    def stop_tokens(self) -> set[int]:
        named = {self._ids[role] for role in ("eos", "eot", "eom") if role in self._ids}
        spelt = {number for number, token in enumerate(self._tokens) if token in _STOP_SPELLINGS}
        if {"<|return|>", "<|call|>"}.issubset(self._tokens[number] for number in spelt):
            # In gpt-oss's format, <|end|> closes a message, and the answer may have more.
            spelt = {number for number in spelt if self._tokens[number] != "<|end|>"}
        return named | spelt

    def _define(self) -> str:
        keys = self._keys
        for key in ("remove_extra_whitespaces", "normalizer.lowercase", "normalizer.strip_accents"):
            keys.one_of(key, False)
        if self._model == "llama":
            scores = keys.array("scores", (float, int), [0.0] * len(self._tokens))
            prefix = "always" if keys.one_of("add_space_prefix", True, False) else "never"
            return sentencepiece(self._vocabulary(bos_by_default=True), scores, prefix)
        if self._model == "gemma4":
            keys.one_of("add_space_prefix", False)
            vocabulary = self._vocabulary(bos_by_default=True)
            return sentencepiece_with_merges(vocabulary, keys.array("merges", (str,)))
        keys.one_of("metaspace.prepend_scheme", "never")
        words = WORDS[keys.one_of("pre", *WORDS)]
        vocabulary = self._vocabulary(bos_by_default=words.starts_with_bos)
        return byte_level(vocabulary, keys.array("merges", (str,)), words)

    def _vocabulary(self, bos_by_default: bool) -> Vocabulary:
        keys = self._keys
        given = keys.array("token_type", (int,), [NORMAL] * len(self._tokens))
        types = [
            CONTROL if token in _STOP_SPELLINGS else token_type
            for token, token_type in zip(self._tokens, given, strict=True)
        ]
        add_bos = keys.one_of("add_bos_token", bos_by_default, not bos_by_default)
        add_eos = keys.one_of("add_eos_token", False, True)
        return Vocabulary(
            self._tokens,
            types,
            self._ids.get("bos") if add_bos else None,
            self._ids.get("eos") if add_eos else None,
            lambda token: self._strips and token not in _NEVER_STRIP,
        )
