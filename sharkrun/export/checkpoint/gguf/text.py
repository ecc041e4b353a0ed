"""The tokenizer that a GGUF file describes, with llama.cpp's defaults for what it leaves out."""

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
)

_ROLES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad", "eot": "", "eom": ""}
# Files name one EOS where a model has several, so llama.cpp also knows these by their spelling.
_ENDINGS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("<end_of_turn>", "<\uff5cend▁of▁sentence\uff5c>"),
}


class Text:
    def __init__(self, values: Mapping[str, Any]) -> None:
        self._keys = keys = Metadata(values, "tokenizer.ggml.")
        self._model = keys.one_of("model", "no_vocab", "gpt2", "llama", "none")
        given = keys.array("tokens", (str,)) if self._model in ("gpt2", "llama") else []
        self._tokens = [token or f"[EMPTY_{number}]" for number, token in enumerate(given)]
        usual = {"unknown": 0, "bos": 1, "eos": 2} if self._model == "llama" else {}
        ids = {role: keys.get(f"{role}_token_id", usual.get(role, -1)) for role in _ROLES}
        # Some converters write -1, as an unsigned number, for none.
        self._ids = {role: n for role, n in ids.items() if type(n) is int and 0 <= n < len(given)}
        self.definition = self._define() if given else None

    def special_tokens(self) -> dict[str, str]:
        named = {_ROLES[role]: self._tokens[number] for role, number in self._ids.items()}
        return {f"{name}_token": token for name, token in named.items() if name}

    def stop_tokens(self) -> set[int]:
        named = {self._ids[role] for role in ("eos", "eot", "eom") if role in self._ids}
        return named | {number for number, token in enumerate(self._tokens) if token in _ENDINGS}

    def _define(self) -> str:
        keys = self._keys
        for key in ("remove_extra_whitespaces", "normalizer.lowercase", "normalizer.strip_accents"):
            keys.one_of(key, False)
        if self._model == "llama":
            scores = keys.array("scores", (float, int), [0.0] * len(self._tokens))
            prefix = "always" if keys.one_of("add_space_prefix", True, False) else "never"
            return sentencepiece(self._vocabulary(adds_bos=True), scores, prefix)
        keys.one_of("metaspace.prepend_scheme", "never")
        words = WORDS[keys.one_of("pre", *WORDS)]
        # The tokenizers that try whole words first are also those that start with BOS.
        vocabulary = self._vocabulary(adds_bos=words.is_whole_first)
        return byte_level(vocabulary, keys.array("merges", (str,)), words)

    def _vocabulary(self, adds_bos: bool) -> Vocabulary:
        keys = self._keys
        given = keys.array("token_type", (int,), [NORMAL] * len(self._tokens))
        types = [CONTROL if t in _ENDINGS else k for t, k in zip(self._tokens, given, strict=True)]
        has_first = keys.one_of("add_bos_token", adds_bos, not adds_bos)
        has_last = keys.one_of("add_eos_token", False, True)
        return Vocabulary(
            self._tokens,
            types,
            self._ids.get("bos") if has_first else None,
            self._ids.get("eos") if has_last else None,
        )
