"""The choices that an export takes, from flags and from a recipe."""

from __future__ import annotations

import tomllib
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from sharkrun.bundle.signature import CACHE_ELEMENTS, MAX_CONTEXT, MAX_DEVICES
from sharkrun.errors import SharkrunError, require, require_integer, require_known
from sharkrun.export.compiler.target_names import parse_target
from sharkrun.export.weights import registry
from sharkrun.system.files import read_text

WEIGHTS = registry.choices()
KV = tuple(CACHE_ELEMENTS)
IMPLEMENTATIONS = ("auto", "native", "transformers")
MAX_PAGE_SIZE = 1024
RECIPE_VERSION = 1
_MAX_RECIPE_CHARACTERS = 1 << 16


@dataclass(frozen=True)
class ExportOptions:
    """An export's settings. None means the default or, in a rebuild, the old bundle's value."""

    model: str | None = None
    target: str | None = None
    weights: str | None = None
    kv: str | None = None
    page_size: int | None = None
    max_context: int | None = None
    revision: str | None = None  # A branch, tag or commit on the hub.
    tensor_parallel: int | None = None
    calibration: str | None = None  # A text file.
    implementation: str | None = None  # Whose code the model comes from.

    def __post_init__(self) -> None:
        for name in ("model", "target", "revision", "calibration"):
            value = getattr(self, name)
            is_name = isinstance(value, str) and value != ""
            require(value is None or is_name, name, value, "a name")
        for name, choices in (
            ("weights", registry.choices()),
            ("kv", KV),
            ("implementation", IMPLEMENTATIONS),
        ):
            value = getattr(self, name)
            require(value is None or value in choices, name, value, f"one of {', '.join(choices)}")
        for name, limit in (
            ("page_size", MAX_PAGE_SIZE),
            ("max_context", MAX_CONTEXT),
            ("tensor_parallel", MAX_DEVICES),
        ):
            if getattr(self, name) is not None:
                require_integer(name, getattr(self, name), 1, limit)
        if self.target is not None:
            parse_target(self.target, find=list)  # Checks the name, without looking for a card.

    def given(self) -> dict[str, Any]:
        """The settings that are not None."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def over(self, defaults: ExportOptions) -> ExportOptions:
        """These settings, with `defaults` wherever they are None."""
        return replace(defaults, **self.given())


DEFAULTS = ExportOptions(target="auto", weights="native", kv="f16", page_size=16, tensor_parallel=1)


def read_recipe(path: Path) -> ExportOptions:
    """Reads a TOML file of settings, whose keys may be spelt as the flags are.

    A relative path to a model or a text is looked for beside the recipe first.
    """
    text = read_text(path, _MAX_RECIPE_CHARACTERS)
    try:
        data = {key.replace("-", "_"): value for key, value in tomllib.loads(text).items()}
        version = data.pop("version", RECIPE_VERSION)
        require(version == RECIPE_VERSION, "version", version, str(RECIPE_VERSION))
        require_known("key", data, ["version", *(each.name for each in fields(ExportOptions))])
        options = ExportOptions(**data)
    except (ValueError, RecursionError, SharkrunError) as error:
        raise SharkrunError(f"{path}: {error}") from error
    for name in ("model", "calibration"):
        given = getattr(options, name)
        if given and (path.parent / given).exists():
            data[name] = str(path.parent / given)
    return ExportOptions(**data)
