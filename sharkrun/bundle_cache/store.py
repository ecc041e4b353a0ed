"""The folder of cached bundles: what is in it, what is in use, and removal.

Beside each bundle is an empty lock file, whose modification time is the bundle's last use. A
process that exports or runs the bundle holds a shared lock on it meanwhile. Removal takes the
exclusive lock.
"""

import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sharkrun.bundle.files import MANIFEST, SUFFIXES, VMFB, sibling
from sharkrun.errors import SharkrunError
from sharkrun.system.files import cache_folder, read_object

FINGERPRINT_DIGITS = 16
_NAME = rf"[\w.-]*-[0-9a-f]{{{FINGERPRINT_DIGITS}}}"
_ENDINGS = "|".join(map(re.escape, SUFFIXES))
_OUR_FILE = re.compile(rf"({_NAME})(?:{_ENDINGS})|\.({_NAME})\.(?:used|partial)")
_OPTIONS = ("weights", "kv", "target", "page_size", "max_context")


@dataclass(frozen=True)
class CachedBundle:
    """A bundle in the folder. `model` is None if it is unfinished or damaged."""

    name: str
    model: str | None
    options: dict[str, Any]
    size: int
    last_used: float
    in_use: bool


def folder() -> Path:
    return cache_folder() / "bundles"


def name_for(model: str, fingerprint: str) -> str:
    label = re.sub(r"[^\w.-]", "_", Path(model).resolve().name).lstrip(".-")[:60]
    return f"{label or 'model'}-{fingerprint[:FINGERPRINT_DIGITS]}"


def vmfb_of(name: str) -> Path:
    return folder() / f"{name}{VMFB}"


def hold(name: str) -> int:
    """Records a use, and returns a file descriptor. While that is open, the bundle stays."""
    folder().mkdir(parents=True, exist_ok=True)
    handle = _lock(name, fcntl.LOCK_SH)
    os.utime(handle)
    return handle


def stored() -> list[CachedBundle]:
    """Lists the bundles, the most recently used first."""
    found = (_describe(name) for name in _names())
    bundles = [each for each in found if each.size or each.in_use]
    return sorted(bundles, key=lambda each: each.last_used, reverse=True)


def remove(name: str) -> bool:
    """Removes a bundle and returns True, unless it is in use."""
    with _try_exclusive_lock(name) as is_locked:
        if is_locked:
            for suffix in reversed(SUFFIXES):  # The manifest first: the rest is then unusable.
                sibling(vmfb_of(name), suffix).unlink(missing_ok=True)
            if _partial(name).is_dir():
                shutil.rmtree(_partial(name))
            _lock_file(name).unlink()
    return is_locked


def remove_stray_lock_files() -> None:
    """Removes the lock files that have no bundle, such as a refused export leaves."""
    for name in (name for name in _names() if not _files(name)):
        with _try_exclusive_lock(name) as is_locked:
            if is_locked and not _files(name):
                _lock_file(name).unlink()


def _names() -> set[str]:
    paths = folder().iterdir() if folder().is_dir() else ()
    return {match[1] or match[2] for path in paths if (match := _OUR_FILE.fullmatch(path.name))}


def _lock_file(name: str) -> Path:
    return folder() / f".{name}.used"


def _partial(name: str) -> Path:
    """The folder in which export builds the bundle."""
    return folder() / f".{name}.partial"


def _files(name: str) -> list[os.stat_result]:
    paths = [*(sibling(vmfb_of(name), suffix) for suffix in SUFFIXES), *_partial(name).glob("*")]
    stats = []
    for path in paths:
        with suppress(FileNotFoundError):  # A running export moves them.
            stats.append(path.lstat())
    return stats


def _describe(name: str) -> CachedBundle:
    files = _files(name)
    manifest = {}
    # Not through `Manifest`: a bundle that this version cannot load still takes up room.
    with suppress(SharkrunError):
        manifest = read_object(sibling(vmfb_of(name), MANIFEST))
    times = [file.st_mtime for file in files]
    in_use = False
    with suppress(FileNotFoundError), _lock_file(name).open() as lock_file:
        times.append(os.fstat(lock_file.fileno()).st_mtime)
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            in_use = True
    options = {key: manifest[key] for key in _OPTIONS if key in manifest}
    shards = manifest.get("shares")  # One for each device of a tensor-parallel bundle.
    if shards and isinstance(shards, list):
        options["tensor_parallel"] = len(shards)
    return CachedBundle(
        name=name,
        model=str(manifest["source"]) if "source" in manifest else None,
        options=options,
        size=sum(file.st_size for file in files),
        last_used=max(times, default=0),
        in_use=in_use,
    )


@contextmanager
def _try_exclusive_lock(name: str) -> Iterator[bool]:
    """Takes the exclusive lock if nobody holds the bundle, and yields whether it did."""
    try:
        handle = _lock(name, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        yield False
        return
    try:
        yield True
    finally:
        os.close(handle)


def _lock(name: str, how: int) -> int:
    """Opens and locks the bundle's lock file, and returns its descriptor."""
    while True:
        handle = os.open(_lock_file(name), os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(handle, how)
        except OSError:
            os.close(handle)
            raise
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(handle), _lock_file(name).stat()):
                return handle
        os.close(handle)  # The file was removed while we waited, so lock its replacement.
