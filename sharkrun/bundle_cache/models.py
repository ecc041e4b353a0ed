"""Turns a model into a bundle in the user's cache folder, which is exported on first use."""

import fcntl
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from sharkrun.bundle.files import MANIFEST, VMFB, Bundle, sibling
from sharkrun.bundle_cache import store
from sharkrun.errors import SharkrunError
from sharkrun.export.child import export_in_child
from sharkrun.export.compiler.target_names import explain_auto, parse_target, passed_over
from sharkrun.export.gguf_parts import part_names
from sharkrun.export.options import DEFAULTS, ExportOptions

_PACKAGE = Path(__file__).parents[1]
# The code that decides what a bundle holds. When any of it changes, cached bundles are stale.
_EXPORT_CODE = (
    "export/**/*.py",
    "export/**/*.txt",
    "bundle/**/*.py",
    "scheduling/cache_specs.py",
    "runtime/devices/cuda.py",  # Chooses the PTX version.
    "text/chat.py",  # Joins a model's chat templates into the bundle's one.
)


@contextmanager
def held_bundle(options: ExportOptions, say: Callable[[str], None]) -> Iterator[Path]:
    """Yields the bundle for these options, having exported it if it was not there.

    Until the exit, `sharkrun cache remove` leaves it alone. `say` gets messages for the user.
    """
    model = str(options.model)
    if not model.endswith(VMFB):  # A bundle that is rebuilt keeps its own settings.
        options = options.over(DEFAULTS)
    is_auto = str(options.target).lower() == "auto"
    if options.target:
        options = replace(options, target=str(parse_target(options.target)))
    name = store.name_for(model, _fingerprint(options))
    vmfb = store.vmfb_of(name)
    lock_fds = []
    with suppress(OSError):  # A cache that is read-only still serves what it has.
        lock_fds.append(store.hold(name))
    try:
        is_cached = _is_usable(vmfb)
        if is_auto and (not is_cached or passed_over()):
            for line in explain_auto():
                say(line)
        if not is_cached:
            try:
                _export_once(options, vmfb, lock_fds, say)
            except OSError as error:
                raise SharkrunError(f"{error.filename or vmfb}: {error.strerror}") from error
        yield vmfb
    finally:
        for handle in lock_fds:
            os.close(handle)


def _export_once(
    options: ExportOptions, vmfb: Path, lock_fds: list[int], say: Callable[[str], None]
) -> None:
    """Exports after any other export has ended, unless that one made this bundle."""
    vmfb.parent.mkdir(parents=True, exist_ok=True)
    with (vmfb.parent / ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say("Waiting for another export to end")
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not _is_usable(vmfb):
            export_in_child(options, vmfb, lock_fds)


def _fingerprint(options: ExportOptions) -> str:
    """Hashes the options, the sizes and times of a local model's files, and export's code."""
    model = Path(str(options.model))
    given = options.given()
    if model.exists():
        stats = {path.name: path.stat() for path in _files_of(model) if path.is_file()}
        given["model"] = str(model.resolve())
        given["files"] = {name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}
    if options.calibration and Path(options.calibration).is_file():
        text = Path(options.calibration).resolve()
        given["calibration"] = str(text), text.stat().st_size, text.stat().st_mtime_ns
    digest = hashlib.sha256(json.dumps(given).encode())
    for pattern in _EXPORT_CODE:
        for path in sorted(_PACKAGE.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _files_of(model: Path) -> list[Path]:
    if model.is_dir():
        return sorted(model.iterdir())
    if model.suffix == VMFB:
        return [sibling(model, MANIFEST)]
    return [model.with_name(name) for name in part_names(model.name)]


def _is_usable(vmfb: Path) -> bool:
    try:
        bundle = Bundle(vmfb)
        bundle.check_files()
        bundle.check_version()
    except SharkrunError:
        return False
    return True
