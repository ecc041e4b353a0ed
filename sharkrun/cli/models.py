"""Turns `--model` into a bundle in the user's cache folder."""

from contextlib import ExitStack
from pathlib import Path

from sharkrun.bundle_cache.models import held_bundle
from sharkrun.cli.terminal import say
from sharkrun.export.options import ExportOptions

_HELD = ExitStack()  # Never closed: a server's worker may load the bundle again later.


def cached_bundle(options: ExportOptions) -> Path:
    """Returns the bundle for these options, which stays in the cache until the process ends."""
    return _HELD.enter_context(held_bundle(options, say))
