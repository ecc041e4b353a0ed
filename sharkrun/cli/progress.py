"""A progress bar on standard error that keeps out of the way of results."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from sharkrun.cli import terminal

_REDRAW_SECONDS = 0.2
_ERASE_LINE = "\r\x1b[K"


class Bar:
    """Stands on the terminal's last line inside a `with` block, and leaves no trace.

    rich lays the line out, but does not place it: its live display would have to carry the
    results too, and would reflow them.
    """

    def __init__(self, unit: str, total: int | None) -> None:
        from rich import progress  # Only here: it is slow to import.
        from rich.console import Console

        count = "{task.completed:,}" + ("" if total is None else "/{task.total:,}")
        columns: list[str | progress.ProgressColumn]
        columns = [f"{count} {unit}", progress.BarColumn(), progress.TimeElapsedColumn()]
        if total is not None:
            columns += [progress.TaskProgressColumn(), progress.TimeRemainingColumn(), "left"]
        self._console = Console(stderr=True)
        self._progress = progress.Progress(*columns, console=self._console)
        self._task = self._progress.add_task(unit, total=total)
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
        self._progress.update(self._task, completed=count)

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
        with self._console.capture() as captured:
            # A line that reached the margin might wrap, and only its end would be erased.
            self._console.print(self._progress, width=self._console.width - 1)
        self._line = captured.get().partition("\n")[0]

    def _show(self) -> None:
        self._is_shown = True
        print(f"\r{self._line}\x1b[K\r", end="", file=sys.stderr, flush=True)

    def _erase(self) -> None:
        if self._is_shown:
            self._is_shown = False
            print(_ERASE_LINE, end="", file=sys.stderr, flush=True)
