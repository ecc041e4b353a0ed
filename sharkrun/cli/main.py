"""Picks the command, and turns every expected failure into one line and an exit status."""

import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from types import FrameType

from sharkrun.cli.terminal import complain
from sharkrun.errors import SharkrunError, require_known

COMMANDS = ("export", "inspect")


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    signal.signal(signal.SIGTERM, _terminate)
    try:
        command = "generate"
        if arguments and not arguments[0].startswith("-"):
            command = arguments.pop(0)
            require_known("command", [command], COMMANDS)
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
    raise SystemExit(128 + number)
