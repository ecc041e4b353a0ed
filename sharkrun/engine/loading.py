"""Turns the arguments of `Engine.load` into a bundle and the engine's options."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from sharkrun.bundle.files import VMFB, Bundle
from sharkrun.errors import SharkrunError, require, require_known
from sharkrun.runtime.options import EngineOptions

_ENGINE_NAMES = [each.name for each in fields(EngineOptions)]


@contextmanager
def opened(source: Any, keywords: Mapping[str, Any]) -> Iterator[tuple[Bundle, EngineOptions]]:
    """Opens a bundle, or a model's bundle in the cache, which stays there until the exit."""
    wanted = f"a {VMFB} file, a hub name, a folder or a .gguf file"
    require(isinstance(source, str | os.PathLike), "the model", source, wanted)
    is_bundle = Path(source).suffix == VMFB
    for_export = {name: value for name, value in keywords.items() if name not in _ENGINE_NAMES}
    if for_export or not is_bundle:
        # Only here, to keep start-up short.
        from sharkrun.bundle_cache.models import held_bundle
        from sharkrun.export.api import ExportKeywords, read_keywords

        require_known("option", for_export, [*_ENGINE_NAMES, *ExportKeywords.__annotations__])
    # Refuse bad options before a slow first export.
    options = EngineOptions(**{name: keywords[name] for name in _ENGINE_NAMES if name in keywords})
    if not is_bundle:
        export_options = read_keywords(for_export | {"model": source})
        with held_bundle(export_options, partial(print, file=sys.stderr)) as vmfb:
            yield Bundle(vmfb), options
    elif unused := [name for name, value in for_export.items() if value is not None]:
        raise SharkrunError(
            f"{unused[0]} is fixed at export: give it with a model, and not with a bundle",
            param=unused[0],
        )
    else:
        yield Bundle(source), options
