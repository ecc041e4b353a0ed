"""Tries each grammar in a process of its own first. This module is also that process.

llguidance's limits miss some grammars: a long chain of references overflows its stack, and others
keep it busy for minutes. Neither can be survived or interrupted from within. The checker loads the
vocabulary once and forks for each grammar, so a grammar that kills its trial delays no other.
"""

import multiprocessing
import os
import signal
import subprocess
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection

import llguidance

from sharkrun.errors import ModelError, SharkrunError
from sharkrun.system import subprocesses
from sharkrun.system.cancellation import checkpoint

_POLL_SECONDS = 0.05
# Ending a trial early costs the next grammar a new checker, so a brief one is left to finish.
_MIN_SECONDS_TO_CANCEL = 1
_EXIT_SECONDS = 5  # For a process that has closed its connection to end.
_STACK_BYTES = 1 << 20  # Well below a thread's, so that what fits here has room to spare.
TokenizerArguments = tuple[str, int, list[int] | None]


class GrammarSandbox:
    """Tries one grammar at a time. It starts its checker on first use, and again if that dies."""

    def __init__(self, tokens: TokenizerArguments, seconds: float) -> None:
        self._tokens = tokens
        self._seconds = seconds  # Of CPU time for each, which the machine's load does not change.
        self._lock = threading.Lock()
        self._is_closed = False
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Waits until the sandbox is free, and keeps it during the block."""
        while not self._lock.acquire(timeout=_POLL_SECONDS):
            checkpoint()
        try:
            checkpoint()
            if self._is_closed:
                raise SharkrunError("the engine is closed")
            yield
        finally:
            self._lock.release()

    def compiles_in_time(self, grammar: str, param: str) -> bool:
        """Tries a grammar, during a `turn`. `param` is the field that it came from."""
        status, errors = self._try(grammar)
        if status in (0, -signal.SIGPROF):
            return status == 0
        if status in (-signal.SIGSEGV, -signal.SIGBUS):  # That is how a stack overflows.
            raise SharkrunError(
                f"the {param} cannot be used: its checker {_describe(status)}, "
                "as when a grammar is nested too deeply to compile",
                param=param,
            )
        raise _checker_error(status, errors)

    def close(self) -> None:
        self._is_closed = True
        self.stop_checker()

    def stop_checker(self) -> None:
        """Ends the checker's process. The next grammar starts another."""
        with self._lock:
            if self._child:
                self._kill()

    def _try(self, grammar: str) -> tuple[int, str]:
        """Returns the exit status of a trial, and what it wrote to its standard error."""
        if self._child and self._child[0].poll() is not None:
            self._kill()
        is_new = not self._child
        try:
            self._child = self._child or subprocesses.spawn(__name__, stderr=subprocess.PIPE)
        except SharkrunError as error:  # The request is not at fault.
            raise ModelError(f"the grammar could not be checked: {error}") from error
        process, connection = self._child
        try:
            if is_new:
                connection.send((self._tokens, self._seconds))
            connection.send(grammar)
            while self._seconds >= _MIN_SECONDS_TO_CANCEL and not connection.poll(_POLL_SECONDS):
                checkpoint()
            return connection.recv(), _read_errors(process)
        except (EOFError, OSError) as error:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)
            errors = _read_errors(process)
            raise _checker_error(self._kill(), errors) from error
        except BaseException:  # Its answer would be taken for the next grammar's.
            self._kill()
            raise

    def _kill(self) -> int:
        """Ends the checker and any trial, and returns the checker's exit status."""
        assert self._child
        process, connection = self._child
        self._child = None
        connection.close()
        if process.poll() is None:  # Else its id may be another's by now, and a trial ends itself.
            os.killpg(process.pid, signal.SIGKILL)
        assert process.stderr
        process.stderr.close()
        return process.wait()


def _read_errors(process: "subprocess.Popen[bytes]") -> str:
    """Returns what the process has written to its standard error since the last call."""
    assert process.stderr
    os.set_blocking(process.stderr.fileno(), False)
    return (process.stderr.read() or b"").decode(errors="replace")


def _describe(status: int) -> str:
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


def _checker_error(status: int, errors: str) -> ModelError:
    """Explains a death that cannot be blamed on the grammar."""
    how = _describe(status)
    lines = [line for line in errors.splitlines() if line.strip() and not line.startswith("note:")]
    if lines:
        how += f": {lines[-1][:300]}"
    elif status == -signal.SIGKILL:
        how += ", perhaps for want of memory"
    return ModelError(f"the grammar could not be checked: its checker {how}")


def _serve(parent: Connection) -> None:
    arguments, seconds = parent.recv()
    tokens = llguidance.LLTokenizer(*arguments)

    def compile_grammar(grammar: str) -> None:
        llguidance.LLMatcher(tokens, grammar, log_level=0).compute_bitmask()

    def run_trial(grammar: str) -> None:
        parent.close()  # So that the parent sees at once if the checker dies.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        ThreadPoolExecutor(1).submit(compile_grammar, grammar).result()  # On a small stack.

    while True:  # Receiving raises, and so ends the process, when the parent has gone.
        trial = multiprocessing.get_context("fork").Process(target=run_trial, args=[parent.recv()])
        trial.start()
        trial.join()
        parent.send(trial.exitcode)


if __name__ == "__main__":
    os.set_blocking(2, False)  # The parent reads it only between grammars.
    threading.stack_size(_STACK_BYTES)
    _serve(subprocesses.parent())
