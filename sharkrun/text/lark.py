"""Writes constraints as rules in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any

from sharkrun.requests import Sampling
from sharkrun.text.schema import OPTIONS, for_llguidance
from sharkrun.text.surrogates import replace_surrogates

# At most one space, and only after a separator: a model cannot spend its tokens on whitespace.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def json_rule(schema: Mapping[str, Any]) -> str:
    """Returns the right-hand side of a rule for JSON that fits a schema."""
    rewritten = for_llguidance(schema)
    rewritten[OPTIONS] |= _JSON_LAYOUT | {"whitespace_pattern": None}
    return "%json " + _dumps(rewritten)


def literal(text: str) -> str:
    return _dumps(text)


def regex_rule(regex: str) -> str:
    import llguidance  # Only here: most runs have no grammar.

    return f"/{llguidance.regex_to_lark(replace_surrogates(regex), 'dw')}/"


def answer_rule(sampling: Sampling) -> str | None:
    """Returns the right-hand side of a rule for a request's schema, regex or choices."""
    if sampling.json_schema is not None:
        return json_rule(sampling.json_schema)
    if sampling.regex is not None:
        return regex_rule(sampling.regex)
    if sampling.choices:
        # One regex, since the parser takes no more than 2,000 alternatives.
        return f"/({'|'.join(map(_escape, sampling.choices))})/"
    return None


def _escape(text: str) -> str:
    """Returns a regex for just this text, with all but letters and digits as code points."""
    return re.sub(
        r"[^A-Za-z0-9]", lambda match: rf"\x{{{ord(match[0]):x}}}", replace_surrogates(text)
    )


def _dumps(value: object) -> str:
    return replace_surrogates(json.dumps(value, ensure_ascii=False)).replace("\x7f", r"\u007f")
