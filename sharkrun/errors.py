"""The one exception that callers need to catch, and the checks that most often raise it."""

import difflib
import reprlib
from collections.abc import Collection, Iterable


class SharkrunError(Exception):
    """Bad input or an unusable environment. The message is one line, fit to show to a user."""


class PromptTooLong(SharkrunError):
    """A client may want to cut it and try again."""


class ModelError(SharkrunError):
    """A request failed as it ran, with nothing in it that its sender could know to be wrong."""


def require(holds: bool, name: str, value: object, wanted: str) -> None:
    if not holds:
        raise SharkrunError(f"{name} must be {wanted}, not {reprlib.repr(value)}")


def require_integer(name: str, value: object, low: float, high: float) -> None:
    holds = isinstance(value, int) and not isinstance(value, bool) and low <= value <= high
    require(holds, name, value, f"an integer from {low} to {high}")


def require_number(name: str, value: object, low: float, high: float) -> None:
    holds = isinstance(value, int | float) and not isinstance(value, bool) and low <= value <= high
    require(holds, name, value, f"a number from {low} to {high}")


def require_known(what: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name[:100], known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"use one of {', '.join(known)}"
            raise SharkrunError(f"unknown {what} {reprlib.repr(name)}: {hint}")
