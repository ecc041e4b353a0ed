"""Builds a tokenizer.json from a bare vocabulary, for the two kinds of byte-pair encoding."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from sharkrun.errors import SharkrunError

# The types of tokens, as both SentencePiece and GGUF number them.
NORMAL = 1
UNKNOWN = 2
CONTROL = 3
USER_DEFINED = 4
_SPACE = "▁"
_MAX_PIECE = 256  # Characters. Finding a piece's merges takes time in the square of its length.


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer's tokens and their types, both indexed by token id."""

    tokens: Sequence[str]
    types: Sequence[int]
    bos_id: int | None = None  # The token that is put before every text, if any is.
    eos_id: int | None = None  # The token that is put after it.
    strips_right: Callable[[str], bool] = lambda token: False  # A special token eats spaces.

    def ids(self) -> dict[str, int]:
        ids: dict[str, int] = {}
        for number, token in enumerate(self.tokens):
            if ids.setdefault(token, number) != number:
                raise SharkrunError(f"the vocabulary has {token[:40]!r} twice: it is damaged")
        return ids


@dataclass(frozen=True)
class Words:
    """A pre-tokenizer: how text is split into words, within which tokens are then merged."""

    patterns: tuple[str, ...]  # Regular expressions. Each splits the last one's words further.
    is_whole_first: bool = False  # A word that is already a token skips the merges.
    is_nfc: bool = False  # The text is first normalised to Unicode's NFC.
    starts_with_bos: bool = False  # In a GGUF file that does not say.


_END = r"\s+(?!\S)|\s+"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_END}"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LETTERS = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_REST = rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|{_END}"
# llama.cpp tells cases apart only in ASCII.
_UPPER = r"[\p{L}\p{M}&&[^a-z]]"
_LOWER = r"[\p{L}\p{M}&&[^A-Z]]"
_CASED_WORD = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_REST_WITH_SLASHES = rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|{_END}"
_TEKKEN = rf"{_CASED_WORD}|\p{{N}}|{_REST_WITH_SLASHES}"
_O200K = rf"(?:{_CASED_WORD})(?:{_CONTRACTION})?|\p{{N}}{{1,3}}|{_REST_WITH_SLASHES}"
_QWEN35 = (
    rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}"
    rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|{_END}"
)
# DeepSeek LLM's words are runs of the letters that have a case, in these ranges.
_CASED_RANGES = (
    r"A-\x{556}\x{10a0}-\x{10c5}\x{13a0}-\x{13fd}\x{1c90}-\x{2cf3}\x{a640}-\x{a78e}"
    r"\x{ab70}-\x{104fb}\x{10c80}-\x{10cf2}\x{118a0}-\x{118df}\x{1e900}-\x{1e943}"
)
_DEEPSEEK_CJK = r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+"
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[{_CASED_RANGES}]]+",
    r"\s?[!-/:-~\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff5e}\x{2018}-\x{201f}\x{3000}-\x{3002}]+",
    r"(?<!\s)\s+\z",  # Without the lookbehind, a run of spaces would take quadratic time.
    _DEEPSEEK_CJK,
    r"\p{N}+",
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, r"\p{N}")
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"
    rf"|\s*[\r\n]+|{_END}",
)
_LLAMA3 = rf"{_LETTERS}|\p{{N}}{{1,3}}|{_REST}"
# The pre-tokenizers, under the names that llama.cpp gives them.
WORDS: Mapping[str, Words] = {
    name: words
    for names, words in {
        "default": Words((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
        "gpt-2 phi-2 mpt olmo gigachat trillion": Words((_GPT2,)),
        "smollm starcoder refact command-r minerva-7b": Words((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3 falcon3 midm-2.0 lfm2": Words(
            (_LLAMA3,), True, starts_with_bos=True
        ),
        "glm4": Words((_LLAMA3,), True),
        "smaug-bpe dbrx": Words((_LLAMA3,)),
        "qwen2 deepseek-r1-qwen megrez": Words((rf"{_LETTERS}|\p{{N}}|{_REST}",)),
        "deepseek-llm": Words(_DEEPSEEK_LLM),
        "deepseek-coder": Words(_DEEPSEEK_CODER),
        "deepseek-v3": Words(_DEEPSEEK_V3),
        "tekken pixtral": Words((_TEKKEN,), True, starts_with_bos=True),
        "gpt-4o": Words((_O200K,)),
        "qwen35": Words((_QWEN35,)),
    }.items()
    for name in names.split()
}


def byte_level(vocabulary: Vocabulary, merges: Sequence[str], words: Words) -> str:
    """Builds byte-level BPE, as GPT-2 has. A merge is two tokens with a space between."""
    ids = vocabulary.ids()
    pairs = _pairs(merges, ids)
    tokenizer = Tokenizer(models.BPE(ids, pairs, ignore_merges=words.is_whole_first))
    if words.is_nfc:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in words.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    # A byte that has no token is dropped, but its neighbours must not merge across the gap.
    absent = sorted(set(pre_tokenizers.ByteLevel.alphabet()) - ids.keys())
    pattern = "".join(rf"\x{{{ord(char):x}}}" for char in absent)
    gaps = [pre_tokenizers.Split(Regex(f"[{pattern}]"), "removed")] if absent else []
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes, *gaps])
    tokenizer.decoder = decoders.ByteLevel()
    return _finish(tokenizer, vocabulary)


def sentencepiece(vocabulary: Vocabulary, scores: Sequence[float], prefix: str) -> str:
    """Builds SentencePiece's BPE, as Llama 2 has. Its merges are derived from the scores.

    `prefix` says which runs of text between special tokens get a leading space: "always" for all
    of them, "first" or "never".
    """
    ids = vocabulary.ids()
    typed = zip(vocabulary.tokens, vocabulary.types, strict=True)
    pairs = [
        (token[:cut], token[cut:])
        for token, kind in typed
        if kind == NORMAL and len(token) <= _MAX_PIECE
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
    # The merge with the best score comes first. SentencePiece breaks ties, as in a run of spaces,
    # by merging the leftmost pair. That token keeps growing, so prefer the longest left part.
    pairs.sort(key=lambda pair: (-scores[ids[pair[0] + pair[1]]], -len(pair[0])))
    return _with_marked_spaces(vocabulary, ids, pairs, prefix)


def sentencepiece_with_merges(vocabulary: Vocabulary, merges: Sequence[str]) -> str:
    """Builds SentencePiece's BPE from a list of merges, with no leading space, as Gemma 4 has."""
    ids = vocabulary.ids()
    return _with_marked_spaces(vocabulary, ids, _pairs(merges, ids), "never")


def _pairs(merges: Sequence[str], ids: Mapping[str, int]) -> list[tuple[str, str]]:
    pairs = []
    for merge in merges:
        left, _, right = merge.partition(" ")
        if left not in ids or right not in ids or left + right not in ids:
            raise SharkrunError(f"the merge {merge[:40]!r} does not fit the vocabulary")
        pairs.append((left, right))
    return pairs


def _with_marked_spaces(
    vocabulary: Vocabulary, ids: dict[str, int], pairs: list[tuple[str, str]], prefix: str
) -> str:
    typed = zip(vocabulary.tokens, vocabulary.types, strict=True)
    unknown = next((token for token, kind in typed if kind == UNKNOWN), None)
    model = models.BPE(ids, pairs, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    tokenizer = Tokenizer(model)
    if prefix == "always":
        steps = [normalizers.Prepend(_SPACE), normalizers.Replace(" ", _SPACE)]
        tokenizer.normalizer = normalizers.Sequence(steps)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prefix, split=False)
    strip = [] if prefix == "never" else [decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )
    return _finish(tokenizer, vocabulary)


def _finish(tokenizer: Tokenizer, vocabulary: Vocabulary) -> str:
    """Adds the special tokens and the template for BOS and EOS, and returns the JSON."""
    tokenizer.add_tokens(
        [
            AddedToken(
                token,
                rstrip=vocabulary.strips_right(token),
                normalized=False,
                special=kind != USER_DEFINED,
            )
            for token, kind in zip(vocabulary.tokens, vocabulary.types, strict=True)
            if kind in (UNKNOWN, CONTROL, USER_DEFINED)
        ]
    )
    template = ["$A"]  # In the `tokenizers` library's templates, this is the text.
    special = []

    def special_token(name: str, token_id: int) -> dict[str, object]:
        return {"id": name, "ids": [token_id], "tokens": [vocabulary.tokens[token_id]]}

    if vocabulary.bos_id is not None:
        template.insert(0, "first")
        special.append(special_token("first", vocabulary.bos_id))
    if vocabulary.eos_id is not None:
        template.append("last")
        special.append(special_token("last", vocabulary.eos_id))
    if special:
        tokenizer.post_processor = processors.TemplateProcessing(template, None, special)
    return tokenizer.to_str()
