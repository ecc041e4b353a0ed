"""Runs a command on emulated GPUs, and fails if it or its kernels misuse them.

The manual is docs/emulator.md.
"""

import argparse
import ctypes
import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from scripts.cuda_emulator import build, counts, profiles

MAX_CARDS = 16
INJECTIONS = ("kernel-fault", "allocation", "lost-card")
_FORWARDED = {
    signal.Signals[f"SIG{name}"] for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2")
}
_PR_SET_PDEATHSIG = 1
_SI_KERNEL = 0x80  # The signal came from the terminal, which has sent it to the command too.


def main() -> int:
    options = _parse_options()
    try:
        libraries = build.libraries()
    except build.BuildError as error:
        return _fail(f"cannot build the emulator: {error}")
    with tempfile.TemporaryDirectory(prefix="emulate-cuda-") as folder:
        try:
            status = _run_emulated(options, libraries, Path(folder))
        except OSError as error:
            return _fail(f"{error.filename}: {error.strerror}", status=127)
    if status < 0:
        _die_of(-status)
    return status


def _fail(message: str, status: int = 1) -> int:
    print(f"emulate-cuda: {message}", file=sys.stderr)
    return status


def _injection(text: str) -> tuple[str, int]:
    found = re.fullmatch(rf"({'|'.join(INJECTIONS)}):([1-9]\d*)", text)
    if not found:
        kinds = ", ".join(INJECTIONS)
        raise argparse.ArgumentTypeError(
            f"{text!r} is not KIND:N, with N from 1 and KIND of {kinds}"
        )
    return found[1], int(found[2])


def _capability(text: str) -> int:
    if not re.fullmatch(r"\d+\.\d", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a compute capability such as 9.0")
    return int(text.replace(".", ""))


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="emulate-cuda", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--cards", type=int, default=1, metavar="N", help="how many cards there are (1)")
    add("--memory", type=int, default=2048, metavar="MIB", help="the memory of each card (2048)")
    add("--capability", type=_capability, default="9.0", help="the compute capability (9.0)")
    add("--no-kernels", action="store_true", help="check each launch, but do not run it")
    add("--versioned-only", action="store_true", help="provide libcuda.so.1 but no libcuda.so")
    add("--hip", action="store_true", help="provide AMD's library instead, which runs no kernels")
    add(
        "--inject",
        type=_injection,
        action="append",
        default=[],
        metavar="KIND:N",
        help=f"fail the Nth launch or allocation; KIND is one of {', '.join(INJECTIONS)}",
    )
    add("--hold", action="store_true", help="delay kernels until more are queued behind them")
    add("--log", type=Path, metavar="FILE", help="write each event to a file, as JSON Lines")
    add("--counts", action="store_true", help="print what each step did, at exit")
    add("--profile", action="store_true", help="count each kernel's accesses and workgroups")
    add("--sample", type=int, metavar="N", help="with --profile, run only N workgroups a launch")
    add("--probe", type=int, metavar="N", help="with --sample, start N more, to see that they work")
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND ...")
    options = parser.parse_args()
    if options.command[:1] == ["--"]:
        del options.command[0]
    if not options.command:
        parser.error("give a command to run")
    if not 0 <= options.cards <= MAX_CARDS:
        parser.error(f"--cards must be from 0 to {MAX_CARDS}")
    if options.memory < 1:
        parser.error("--memory must be at least 1")
    if options.hip and options.versioned_only:
        parser.error("--versioned-only is for CUDA, so it cannot go with --hip")
    if options.profile and (options.no_kernels or options.hip):
        parser.error("--profile runs the kernels, so it cannot go with --no-kernels or --hip")
    if options.sample is not None and (options.sample < 1 or not options.profile):
        parser.error("--sample must be at least 1, and needs --profile")
    if options.probe is not None and (options.probe < 0 or not options.sample):
        parser.error("--probe must be at least 0, and needs --sample")
    if len(dict(options.inject)) < len(options.inject):
        parser.error("--inject takes each kind once")
    return options


def _run_emulated(options: argparse.Namespace, libraries: Path, folder: Path) -> int:
    """Returns the command's status, which is minus the signal's number if one killed it."""
    violations = folder / "violations"
    violations.touch()
    counters = folder / "counters"
    counters.write_bytes(bytes(8 * len(INJECTIONS)))
    log = options.log or (folder / "log" if options.counts or options.profile else None)
    if log:
        log.write_bytes(b"")

    # driver/process.c reads these.
    settings = {
        "CARDS": options.cards,
        "MEMORY": options.memory << 20,
        "CAPABILITY": options.capability,
        "KERNELS": int(not (options.no_kernels or options.hip)),
        "HOLD": int(options.hold),
        "PROFILE": int(options.profile),
        "SAMPLE": options.sample or 0,
        "PROBE": options.probe or 0,
        "LOG": log.absolute() if log else "",
        "VIOLATIONS": violations,
        "COUNTERS": counters,
    }
    for kind in INJECTIONS:
        settings[kind.upper().replace("-", "_")] = dict(options.inject).get(kind, 0)
    environment = os.environ | {f"EMULATE_CUDA_{name}": str(it) for name, it in settings.items()}
    variant = "hip" if options.hip else "cuda-versioned-only" if options.versioned_only else "cuda"
    environment["LD_LIBRARY_PATH"] = _join(libraries / variant, os.environ.get("LD_LIBRARY_PATH"))
    environment["PATH"] = _join(os.environ.get("PATH", os.defpath), build.ROOT / ".venv/bin")

    status = _run_forwarding_signals(options.command, environment)
    if log and options.counts:
        print(counts.summary(log), file=sys.stderr)
    if log and options.profile and not options.log:
        print(profiles.summary(log), file=sys.stderr)
    # The process that broke a rule has said so, but its parent may have hidden its output.
    if reports := violations.read_text().splitlines():
        first = reports[0].removeprefix("emulate-cuda: violation ")
        return _fail(f"failed with {len(reports)} violation(s), the first {first}", status or 1)
    return status


def _join(*paths: str | Path | None) -> str:
    return os.pathsep.join(str(path) for path in paths if path)


def _run_forwarding_signals(command: list[str], environment: dict[str, str]) -> int:
    awaited = _FORWARDED | {signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    prctl = ctypes.CDLL(None).prctl

    def prepare_child() -> None:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # SIGKILL cannot be forwarded in any other way.
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)

    child = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=prepare_child)
    while child.poll() is None:
        received = signal.sigwaitinfo(awaited)
        if received.si_signo in _FORWARDED and received.si_code != _SI_KERNEL:
            child.send_signal(received.si_signo)
    return child.returncode


def _die_of(number: int) -> None:
    """Ends this process with the signal that ended the command, but leaves no core file."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    signal.raise_signal(number)
