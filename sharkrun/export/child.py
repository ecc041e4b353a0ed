"""Runs `sharkrun export` in a child process, so that the caller never loads torch."""

import os
import signal
import site
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from sharkrun.errors import SharkrunError
from sharkrun.export.options import ExportOptions

_STDERR = 2  # Not `sys.stderr`, which has no descriptor in a notebook.


def export_in_child(options: ExportOptions, vmfb: Path, lock_fds: Sequence[int] = ()) -> None:
    """Writes a bundle, with progress on standard error. The child inherits `lock_fds`."""
    given = options.given()
    model = given.pop("model")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]
    with ExitStack() as stack:
        errors = stack.enter_context(tempfile.TemporaryFile())
        flags += [f"--output={vmfb}", f"--error-fd={errors.fileno()}"]
        with _ignoring_interrupts():  # The child inherits that; we terminate it.
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", "sharkrun.export", *flags, "--", model],
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,
                pass_fds=[*lock_fds, errors.fileno()],
                env=_environment(),
            )
            stack.enter_context(child)
            stack.callback(child.terminate)
        status = child.wait()
        errors.seek(0)
        reason = errors.read().decode(errors="replace")
    if status < 0:
        raise SharkrunError(f"the export was killed by signal {-status}: is memory short?")
    if status:
        raise SharkrunError(reason or f"the export ended with status {status}: see its output")


def _environment() -> dict[str, str]:
    """Lets the child import this copy of sharkrun, even if it is not installed."""
    root = str(Path(__file__).parents[2])
    if root in (*site.getsitepackages(), site.getusersitepackages()):
        return dict(os.environ)
    folders = filter(None, [root, os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(folders)}


@contextmanager
def _ignoring_interrupts() -> Iterator[None]:
    """Ignores SIGINT, if this thread is the one that may set a handler."""
    handler = signal.getsignal(signal.SIGINT)
    if handler is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
