"""Reads text that is still arriving, for parsers that are generators.

A method that needs more text yields. None of them decides anything that later text could change,
so a reply is parsed in the same way however it was cut.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import Literal, NamedTuple, TypeVar

from sharkrun.text.markup import pattern

Kind = Literal["reasoning", "content", "name", "arguments"]
T = TypeVar("T")
Waiting = Generator[None, None, T]  # Yields to wait for text, and returns its result.


class Piece(NamedTuple):
    """Some text of one kind. A name starts a call, and the arguments after it are that call's."""

    kind: Kind
    text: str


class Scanner:
    def __init__(self) -> None:
        # What has arrived, and has not been read, is `held` and then `text`. Whitespace that may
        # yet be skipped moves to `held`, so that it is not scanned again.
        self.held: list[str] = []
        self.text = ""
        self.is_last = False
        self.pieces: list[Piece] = []

    def wait(self) -> Waiting[bool]:
        """Suspends the parser until there is more text. Returns False if there will be none."""
        if self.is_last:
            return False
        yield
        return True

    def put(self, kind: Kind, text: str) -> None:
        if text:
            self.pieces.append(Piece(kind, text))

    def take(self, count: int) -> str:
        """Removes this many characters, and returns them after the whitespace that was held."""
        taken = "".join(self.held) + self.text[:count]
        self.held = []
        self.text = self.text[count:]
        return taken

    def emit(self, kind: Kind, count: int) -> None:
        """Emits this many characters, but holds back any whitespace at their end."""
        if length := len(self.text[:count].rstrip()):
            self.put(kind, self.take(length))
        if count > length:
            self.held.append(self.text[: count - length])
            self.text = self.text[count - length :]

    def hold_space(self) -> Waiting[None]:
        """Waits for something that is not whitespace, and holds back the whitespace before it."""
        while True:
            self.emit("content", len(self.text) - len(self.text.lstrip()))
            if self.text or not (yield from self.wait()):
                return

    def skip_space(self) -> Waiting[None]:
        yield from self.hold_space()
        self.held = []

    def peek(self, markup: str) -> Waiting[re.Match[str] | None]:
        """Matches markup after any whitespace, and leaves it unread."""
        whole, start = pattern(markup)
        yield from self.hold_space()
        while not (match := whole.match(self.text)):
            if not start.fullmatch(self.text) or not (yield from self.wait()):
                return None
        return match

    def skip(self, markup: str) -> Waiting[re.Match[str] | None]:
        """Drops markup and the whitespace before it, if that is what comes next."""
        if match := (yield from self.peek(markup)):
            self.take(match.end())
        return match

    def starts_with(self, text: str) -> Waiting[bool]:
        while not self.text.startswith(text):
            if not text.startswith(self.text) or not (yield from self.wait()):
                return False
        return True

    def emit_before(self, markups: Sequence[str], kind: Kind) -> Waiting[bool]:
        """Emits text up to where some markup may start. Returns False at the end of the reply."""
        starts = [pattern(markup).start for markup in markups]
        while True:
            found = (start.search(self.text) for start in starts)
            self.emit(kind, min((each.start() for each in found if each), default=len(self.text)))
            if self.text:
                return True
            if not (yield from self.wait()):
                self.put(kind, self.take(0))
                return False

    def read_until(self, ends: Sequence[str], write: Callable[[str], object]) -> Waiting[bool]:
        """Gives `write` the text before the first of `ends`, as it comes, and drops that end."""
        while not (hits := [(at, end) for end in ends if (at := self.text.find(end)) >= 0]):
            places = range(max(len(self.text) - max(map(len, ends)), 0), len(self.text) + 1)
            cut = next(at for at in places if any(end.startswith(self.text[at:]) for end in ends))
            write(self.take(cut))
            if not (yield from self.wait()):
                return False
        at, end = min(hits)
        write(self.take(at))
        self.take(len(end))
        return True
