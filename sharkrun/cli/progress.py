"""A progress bar on standard error that keeps out of the way of results."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from sharkrun.cli import terminal

_REDRAW_SECONDS = 0.2
_WIDTH = 80
_ERASE_LINE = "\r\x1b[K"


class Bar:
    """Stands on the terminal's last line inside a `with` block, and leaves no trace.

    tqdm lays the line out, but does not place it: it would draw the bar anew for every result.
    It is not rich, which would take a run-only install past 250 MB.
    """

    def __init__(self, unit: str, total: int | None) -> None:
        from tqdm import tqdm  # Only here: it is slow to import.

        form = "{n:,}{unit}, {elapsed}"
        if total is not None:
            form = "{n:,}/{total:,}{unit} |{bar}| {percentage:3.0f}%, {elapsed}, {remaining} left"
        is_ascii = sys.stderr.encoding.lower() != "utf-8"
        self._lay_out = partial(
            tqdm.format_meter, total=total, unit=f" {unit}", bar_format=form, ascii=is_ascii
        )
        self._count, self._start = 0, time.monotonic()
        self._line, self._is_shown = "", False
        # The next program in a pipeline may print what it reads, so give it until the next redraw.
        self._returns_at_once = not terminal.is_piped()
        self._lock, self._ended = threading.Lock(), threading.Event()
        self._redrawing = threading.Thread(target=self._redraw, daemon=True)

    def __enter__(self) -> "Bar":
        self._render()
        self._show()
        self._redrawing.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._ended.set()
        self._redrawing.join()
        self._erase()

    def reach(self, count: int) -> None:
        self._count = count

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """For writing whole lines, to either stream."""
        with self._lock:
            self._erase()
            yield
            if self._returns_at_once:
                self._show()

    def _redraw(self) -> None:
        while not self._ended.wait(_REDRAW_SECONDS):
            self._render()
            with self._lock:
                self._show()

    def _render(self) -> None:
        # A line that reached the margin might wrap, and only its end would be erased.
        width = min(os.get_terminal_size(sys.stderr.fileno()).columns or _WIDTH, _WIDTH) - 1
        elapsed = time.monotonic() - self._start
        self._line = self._lay_out(self._count, elapsed=elapsed, ncols=width)

    def _show(self) -> None:
        self._is_shown = True
        print(f"\r{self._line}\x1b[K\r", end="", file=sys.stderr, flush=True)

    def _erase(self) -> None:
        if self._is_shown:
            self._is_shown = False
            print(_ERASE_LINE, end="", file=sys.stderr, flush=True)
