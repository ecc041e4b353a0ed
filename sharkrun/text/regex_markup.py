"""Rewrites a regex of a `response_template` as markup. The regex is never compiled or run."""

import re
from collections.abc import Mapping

from sharkrun.text.markup import ID, SPACE

MAX_ALTERNATIVES = 16
_PIECE = re.compile(
    r"""
    (?P<space> \\s[*+]\?? | (?:\\n|[ \n])[*?] )
    | \(\?P?< (?P<group>\w+) > (?: \\. | \[ (?:\\.|[^\]\\])* \] | [^()\[\\] )* \)
    | \(\?: (?P<options> (?: \\. | [^()\[\\] )* ) \) (?![*+?{])
    | (?P<character> \\[^\w] | \\[nt] | [^.^$*+?()\[{|\\] ) (?![*+?]|\{[\d,])
    """,
    re.VERBOSE | re.DOTALL,
)
_OPTION = re.compile(r"((?:\\.|[^|\\])*)\|", re.DOTALL)
_ESCAPES = {r"\n": "\n", r"\t": "\t"}


class InexpressibleError(Exception):
    """A part of a `response_template` has no equal in a `ReplyFormat`. The message says which."""


def markups_of(regex: str, slots: Mapping[str, str]) -> list[str]:
    """Returns the markup of each alternative. `slots` has the slot of each named group.

    Any other named group becomes an id, which is matched and not read.
    """
    markups = [""]
    at = 0
    while at < len(regex):
        piece = _PIECE.match(regex, at)
        if not piece:
            raise InexpressibleError(f"its pattern is not fixed text at {regex[at : at + 20]!r}")
        if piece["space"]:
            options = [SPACE]
        elif piece["group"]:
            options = [slots.get(piece["group"], ID)]
        elif character := piece["character"]:
            options = [_ESCAPES.get(character, character[-1])]
        else:
            parts = _OPTION.findall(piece["options"] + "|")
            options = [markup for part in parts for markup in markups_of(part, slots)]
        if len(markups) * len(options) > MAX_ALTERNATIVES:
            raise InexpressibleError(f"its pattern has over {MAX_ALTERNATIVES} alternatives")
        markups = [before + option for before in markups for option in options]
        at = piece.end()
    return markups
