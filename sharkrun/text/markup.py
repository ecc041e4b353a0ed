"""The fixed text around a reply's parts: comparing it tag by tag, and matching it as it arrives.

Markup is a string in which private-use characters are slots, for a tool's name and the like.
"""

import itertools
import re
from functools import lru_cache
from typing import NamedTuple

NAME, KEY, ID, INDEX = SLOTS = ("\ue000", "\ue001", "\ue002", "\ue003")
SPACE = "\u2009"  # Stands where a format allows any whitespace. It counts as whitespace itself.
TAG = re.compile(r"<[^<>\s=\ue000-\ue003]+>|\[/?[A-Z][A-Z_ ]+\]")
_ATOM = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)
_SPACE = r"\s{0,64}"
_WORD = r"[\w.:/-]{1,128}"
_SLOT_REGEX = {NAME: _WORD, ID: _WORD, INDEX: r"\d{1,4}", KEY: r"""[^\s<>"'=,(){}\[\]]{1,128}?"""}
_SLOT_LABELS = {NAME: "NAME", KEY: "KEY", ID: "ID", INDEX: "INDEX", SPACE: ""}


class Pattern(NamedTuple):
    """Regexes for some markup, with any whitespace between its atoms."""

    whole: re.Pattern[str]  # Its group `slot` is the first name or key.
    start: re.Pattern[str]  # It also matches text that ends part of the way through.


def atoms(text: str) -> list[str]:
    """Splits text into tags, words and single characters."""
    return _ATOM.findall(text)


def common_prefix(first: str, second: str) -> str:
    return "".join(_common(atoms(first), atoms(second)))


def common_suffix(first: str, second: str) -> str:
    return "".join(_common(atoms(first)[::-1], atoms(second)[::-1])[::-1])


def _common(first: list[str], second: list[str]) -> list[str]:
    pairs = zip(first, second, strict=False)
    return [one for one, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]


def labelled(markup: str) -> str:
    """Returns markup for a person to read, on one line."""
    text = markup.translate(str.maketrans(_SLOT_LABELS))
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


@lru_cache(maxsize=256)
def pattern(markup: str) -> Pattern:
    whole: list[str] = []
    start = []
    for atom in atoms(markup):
        if atom.isspace():
            continue
        if atom in SLOTS:
            is_named = atom in (NAME, KEY) and not any("?P<" in each for each in whole)
            whole.append(f"(?P<slot>{_SLOT_REGEX[atom]})" if is_named else _SLOT_REGEX[atom])
            start.append(rf"(?:{_SLOT_REGEX[atom]}|\Z)")
        else:
            whole.append(re.escape(atom))
            start.append("".join(rf"(?:{re.escape(character)}|\Z)" for character in atom))
    if markup.rstrip().endswith(NAME):  # Only the next character shows that the name is complete.
        whole[-1] += r"(?=[^\w.:/-])"
        start[-1] += r"(?![\w.:/-])"
    return Pattern(re.compile(_SPACE.join(whole)), re.compile(_SPACE.join(start)))
