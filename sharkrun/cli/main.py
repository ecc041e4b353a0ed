"""Picks the command, and turns every expected failure into one line and an exit status."""

import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from types import FrameType

from sharkrun.cli.terminal import complain
from sharkrun.errors import SharkrunError

COMMANDS = ("bench", "cache", "chat", "embed", "export", "inspect", "perplexity", "plan", "serve")


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command whose module in this package is named by the first argument."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _terminate)
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # The shell closed it.
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115 (it stays open)
    try:
        command = "generate"
        if arguments and not arguments[0].startswith("-"):
            command = arguments.pop(0)
        if command not in (*COMMANDS, "generate"):
            complain(f"unknown command {command!r}: use --prompt, or {', '.join(COMMANDS)}")
            return 2
        status: int = import_module(f"sharkrun.cli.{command}").run(arguments)
        sys.stdout.flush()
    except SharkrunError as error:
        complain(str(error))
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except OSError as error:
        # Python would try the failed write again at exit, and report it.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return 128 + signal.SIGPIPE
        complain(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        return 1
    return status


def _terminate(number: int, frame: FrameType | None) -> None:
    """Exits by an exception, so that the engine and any child process are closed."""
    raise SystemExit(128 + number)
