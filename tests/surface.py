"""Prints the public names and flags of whichever sharkrun is on the path, one fact a line.

Earlier releases run it too, so it imports only what they all have.
"""

import contextlib
import inspect
import io
import re
import typing
from importlib import import_module

from sharkrun.cli.main import COMMANDS, main
from sharkrun.scheduling import Scheduler

PACKAGES = "sharkrun", "sharkrun.scheduling", "sharkrun.cluster", "sharkrun.export"
BUILT_IN = {*dir(tuple), *dir(Exception)}


def parameters(name, function):
    """Each keyword, the place of each that may be positional, and each simple default."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # A class that is written in C has none.
        return
    given = [each for each in signature.parameters.values() if each.name != "self"]
    for place, each in enumerate(given):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            continue
        line = f"{name}({each.name})"
        yield line
        if each.kind != each.KEYWORD_ONLY:
            yield f"{line} is argument {place}"
        if isinstance(each.default, bool | int | float | str | bytes | None):
            yield f"{line} defaults to {each.default!r}"


def members(name, kind):
    annotated = (
        member for base in kind.__mro__ for member in vars(base).get("__annotations__", ())
    )
    for member in {*dir(kind), *annotated} - BUILT_IN:
        if not member.startswith("_"):
            yield f"{name}.{member}"
            value = getattr(kind, member, None)
            if inspect.isfunction(value) or inspect.ismethod(value):
                yield from parameters(f"{name}.{member}", value)


def names():
    for package in map(import_module, PACKAGES):
        for short in getattr(package, "__all__", ()):
            name, value = f"{package.__name__}.{short}", getattr(package, short)
            yield name
            if typing.get_origin(value) is None:  # A type alias has no members of its own.
                yield from parameters(name, value)
                if inspect.isclass(value):
                    yield from members(name, value)
    for member in vars(Scheduler(num_pages=1)):
        if not member.startswith("_"):
            yield f"sharkrun.scheduling.Scheduler.{member}"


def flags():
    for command in ("generate", *COMMANDS):
        printed = io.StringIO()
        with contextlib.redirect_stdout(printed), contextlib.suppress(SystemExit):
            main([command, "--help"])
        for line in re.findall(r"(?m)^  (-\S.*?)(?:  |$)", printed.getvalue()):
            for flag in re.findall(r"(?<![\w-])--?[a-z][\w-]*", line):
                yield f"sharkrun {command} {flag}"


if __name__ == "__main__":
    print("\n".join(sorted({*names(), *flags()})))
