"""Builds a tokenizer.json from vocab.json with merges.txt, tokenizer.model, or vocab.txt."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tokenizers.implementations import BertWordPieceTokenizer

from sharkrun.errors import SharkrunError, require
from sharkrun.export.checkpoint.files import Files
from sharkrun.export.checkpoint.sentencepiece_model import read_sentencepiece_model
from sharkrun.export.checkpoint.vocabulary import (
    CONTROL,
    NORMAL,
    USER_DEFINED,
    WORDS,
    Vocabulary,
    byte_level,
    sentencepiece,
)
from sharkrun.system.files import read_text

_PRE_TOKENIZERS = {"gpt2": WORDS["gpt-2"], "qwen2": replace(WORDS["qwen2"], is_nfc=True)}


def convert(files: Files, config: Mapping[str, Any], special: Mapping[str, str]) -> str | None:
    """Returns the text of a tokenizer.json, or None if the checkpoint has no older files.

    `special` maps names such as "eos_token" to tokens. Files that would not tokenise as they do in
    transformers are refused.
    """
    settings = files.settings("tokenizer_config.json")
    class_name = str(settings.get("tokenizer_class") or config.get("model_type"))
    family = class_name.removesuffix("Fast").removesuffix("Tokenizer").lower()
    if "vocab.json" in files and "merges.txt" in files:
        return _from_vocab_and_merges(files, family, settings, special)
    if "tokenizer.model" in files:
        return _from_sentencepiece(files, family, settings, special)
    if "vocab.txt" in files:
        return _from_word_pieces(files, family, settings)
    return None


def _from_word_pieces(files: Files, family: str, settings: Mapping[str, Any]) -> str:
    has_more = files.settings("added_tokens.json") or settings.get("additional_special_tokens")
    if family not in ("bert", "distilbert") or has_more:
        raise SharkrunError("vocab.txt is read only for BERT's tokenizer, with no added tokens")
    pieces = read_text(files.path("vocab.txt")).removesuffix("\n").split("\n")
    try:
        tokenizer = BertWordPieceTokenizer(
            {piece: index for index, piece in enumerate(pieces)},
            handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
            strip_accents=settings.get("strip_accents"),
            lowercase=settings.get("do_lower_case", True),
        )
    except TypeError as error:  # It lacks a special token, or a setting has another type.
        raise SharkrunError(str(error)) from error
    return str(tokenizer.to_str())


def _from_vocab_and_merges(
    files: Files, family: str, settings: Mapping[str, Any], special: Mapping[str, str]
) -> str:
    if family not in _PRE_TOKENIZERS or settings.get("add_prefix_space"):
        raise SharkrunError("vocab.json is read only with GPT-2's or Qwen2's own settings")
    pieces = [(token, NORMAL) for token in _in_id_order(files.settings("vocab.json"), start=0)]
    rows = read_text(files.path("merges.txt")).split("\n")
    merges = [row for row in rows if row and not row.startswith("#version")]
    special = {"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>", **special}
    vocabulary = _with_added_tokens(pieces, files, settings, special)
    return byte_level(vocabulary, merges, _PRE_TOKENIZERS[family])


def _from_sentencepiece(
    files: Files, family: str, settings: Mapping[str, Any], special: Mapping[str, str]
) -> str:
    if family not in ("llama", "mistral", "mixtral"):
        raise SharkrunError("tokenizer.model is read only for Llama's tokenizer")
    model = read_sentencepiece_model(files.path("tokenizer.model"))
    if not model.adds_prefix_space or settings.get("add_prefix_space") is False:
        prefix = "never"
    elif settings.get("legacy", True):
        prefix = "always"
    else:
        prefix = "first"
    pieces = list(zip(model.tokens, model.types, strict=True))
    special = {"bos_token": "<s>", "eos_token": "</s>", **special}
    vocabulary = _with_added_tokens(pieces, files, {"add_bos_token": True, **settings}, special)
    return sentencepiece(vocabulary, model.scores, prefix)


def _in_id_order(ids: Mapping[str, Any], start: int) -> list[str]:
    """Lists tokens by their ids, which must count up from `start`."""
    tokens = {token_id: token for token, token_id in ids.items() if type(token_id) is int}
    if tokens.keys() != set(range(start, start + len(ids))):
        raise SharkrunError("its token ids have gaps or repeats")
    return [tokens[token_id] for token_id in sorted(tokens)]


def _with_added_tokens(
    pieces: list[tuple[str, int]],
    files: Files,
    settings: Mapping[str, Any],
    special: Mapping[str, str],
) -> Vocabulary:
    """Extends a base vocabulary, of tokens with their types, by the checkpoint's added tokens."""
    base_types = dict(pieces)
    added_ids, added_types = _added_tokens(files, settings)
    new_ids = {token: each for token, each in added_ids.items() if token not in base_types}
    tokens = [token for token, _ in pieces] + _in_id_order(new_ids, start=len(pieces))

    types = dict(base_types)
    for token, token_type in (added_types | dict.fromkeys(special.values(), CONTROL)).items():
        # A base token of another type, such as the unknown token, has to keep that type.
        if base_types.get(token, NORMAL) == NORMAL:
            types[token] = token_type

    def id_if_added(name: str) -> int | None:
        is_added = settings.get(f"add_{name}") and special[name] in tokens
        return tokens.index(special[name]) if is_added else None

    return Vocabulary(
        tokens,
        [types[token] for token in tokens],
        bos_id=id_if_added("bos_token"),
        eos_id=id_if_added("eos_token"),
    )


def _added_tokens(
    files: Files, settings: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, int]]:
    """Returns the ids and types of the tokens in added_tokens.json and `added_tokens_decoder`."""
    ids = files.settings("added_tokens.json")
    types = dict.fromkeys(ids, USER_DEFINED)
    decoder = settings.get("added_tokens_decoder", {})
    require(isinstance(decoder, dict), "added_tokens_decoder", decoder, "an object")
    for token_id, token in decoder.items():
        is_plain = (
            isinstance(token, dict)
            and isinstance(token.get("content"), str)
            and not any(token.get(option) for option in ("lstrip", "rstrip", "single_word"))
        )
        require(is_plain and token_id.isdecimal(), "an added token", token, "plain text with an id")
        ids[token["content"]] = int(token_id)
        types[token["content"]] = CONTROL if token.get("special") else USER_DEFINED
    return ids, types
