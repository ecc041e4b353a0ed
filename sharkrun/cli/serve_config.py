"""Reads the TOML file of `sharkrun serve --config`. docs/server.md describes the format."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from sharkrun.errors import SharkrunError, require, require_known
from sharkrun.export.options import ExportOptions
from sharkrun.runtime.options import EngineOptions
from sharkrun.server.options import ServerOptions
from sharkrun.system.files import BLANK, read_text

Settings = dict[str, Any]  # By the flags' Python names, with the values that the flags would give.

VERSION = 1
_MAX_CHARACTERS = 1 << 20
_SOURCE_KEYS = {"name": str, "vmfb": str, "model": str}
_MODEL_KEYS = {"recipe", *(each.name for each in fields(EngineOptions) + fields(ExportOptions))}
_OTHER_TYPES = {"prefix_cache": bool, "overlap": bool, "allow_origin": list, "lora": dict}
_TYPE_NAMES = {
    str: "text in quotes",
    int: "an integer",
    float: "a number",
    bool: "true or false",
    list: "a list of texts",
    dict: "a table of names and folders",
}
_TEXT_OR_INTEGER = ("device", "replicas")
_PATHS = ("vmfb", "recipe", "calibration", "disk_cache", "trace", "speculate", "lora_dir")


class Config(NamedTuple):
    shared: Settings  # The server's settings, and the defaults for every model.
    models: list[Settings]


def read_config(path: Path, flag_types: Mapping[str, Any]) -> Config:
    """`flag_types` has the type of each flag that takes one value."""
    types = {name: str if kind is Path else kind for name, kind in flag_types.items()}
    types |= _OTHER_TYPES
    text = read_text(path, _MAX_CHARACTERS).rstrip(BLANK)
    try:
        return _read(tomllib.loads(text), types, path.absolute().parent)
    except RecursionError:
        raise SharkrunError(f"{path} is nested too deeply") from None
    except (ValueError, SharkrunError) as error:
        raise SharkrunError(f"{path}: {error}") from error


def _read(data: Settings, types: Mapping[str, type], folder: Path) -> Config:
    version = data.pop("version", VERSION)
    is_known = type(version) is int and version == VERSION
    require(is_known, "version", version, f"{VERSION} for this release of sharkrun")
    tables = data.pop("models", [])
    if not (isinstance(tables, list) and all(isinstance(each, dict) for each in tables)):
        raise SharkrunError("each model must be a table that starts with [[models]]")
    for key in sorted(data.keys() & _SOURCE_KEYS):
        raise SharkrunError(f"{key} belongs in a model's table, which starts with [[models]]")
    shared = _read_table(data, types, folder)
    model_types = _SOURCE_KEYS | {key: types[key] for key in types if key in _MODEL_KEYS}
    models = []
    for number, table in enumerate(tables, start=1):
        try:
            for key in table:
                if key.replace("-", "_") in {"version", *types} - model_types.keys():
                    raise SharkrunError(f"{key} is for the whole server: put it above [[models]]")
            models.append(_read_table(table, model_types, folder))
            if ("vmfb" in table) == ("model" in table or "recipe" in table):
                raise SharkrunError("give either vmfb, or else model or recipe")
        except SharkrunError as error:
            raise SharkrunError(f"model {number}: {error}") from error
    return Config(shared, models)


def _read_table(table: Settings, types: Mapping[str, type], folder: Path) -> Settings:
    settings = {}
    for spelling, value in table.items():
        key = spelling.replace("-", "_")
        require_known("key", [key], [*types, "version", "models"] if "host" in types else types)
        if key in settings:
            raise SharkrunError(f"{key} is given twice, in two spellings")
        settings[key] = _located(key, _typed(key, value, types[key]), folder)
    for options in (ServerOptions, EngineOptions, ExportOptions):  # Each checks its values.
        names = [each.name for each in fields(options)]
        options(**{name: settings[name] for name in names if name in settings})
    return settings


def _typed(key: str, value: Any, kind: type) -> Any:
    """Checks a value's type. The error does not show the value, which may be the API key."""
    if type(value) is int and (kind is float or key in _TEXT_OR_INTEGER):
        return value if kind is float else str(value)
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    if type(value) is not kind or not all(isinstance(part, str) for part in parts):
        raise SharkrunError(f"{key} must be {_TYPE_NAMES[kind]}")
    if any(text == "" or "\0" in text for text in [value, *parts] if isinstance(text, str)):
        raise SharkrunError(f"{key} must not be empty or have a NUL character")
    return value


def _located(key: str, value: Any, folder: Path) -> Any:
    """Makes a relative path start from the file's folder, wherever the server is started."""

    def locate(path: str) -> Path:
        return folder / os.path.expanduser(path)  # noqa: PTH111 (it never raises)

    if key == "lora":
        return {name: str(locate(path)) for name, path in value.items()}
    if key == "model" and os.path.exists(locate(value)):  # noqa: PTH110 (it never raises)
        return str(locate(value))
    if key == "recipe":
        return locate(value)
    is_path = key in _PATHS and (key, value) != ("speculate", "ngram")
    return str(locate(value)) if is_path else value
