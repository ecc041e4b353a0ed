"""Engines for Ray Data's `map_batches`."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from sharkrun.bundle.files import Bundle
from sharkrun.cluster.resources import limit_to_actor
from sharkrun.engine import Engine, PoolingOutputs, Stream
from sharkrun.errors import SharkrunError, require, require_known
from sharkrun.requests import Request, Result, Sampling
from sharkrun.runtime.options import EngineOptions
from sharkrun.system.files import parse_object

_INPUTS = ("prompt", "messages", "settings")
_OUTPUTS = ("text", "result", "error")


class Generate:
    """Adds the columns `text`, `result` and `error` to rows that have `prompt` or `messages`."""

    def __init__(
        self,
        vmfb: str | os.PathLike[str],
        sampling: Sampling | None = None,
        *,
        raw: bool = False,
        **options: Any,
    ) -> None:
        """The keywords are those of `Engine.load`."""
        require(isinstance(sampling, Sampling | None), "sampling", sampling, "a Sampling")
        self._sampling = sampling
        self._raw = raw
        self._engine = _load(vmfb, options)

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        if "prompt" not in batch and "messages" not in batch:
            raise SharkrunError(f"the dataset needs a column prompt or messages, not {[*batch]}")
        names = [name for name in _INPUTS if name in batch]
        rows = zip(*(_plain(batch[name]) for name in names), strict=True)
        started = [self._start(dict(zip(names, row, strict=True))) for row in rows]
        cells = [_cells(_finish(each)) for each in started]
        if failure := self._engine.stopped:  # No row is to blame, so Ray has to hear of it.
            raise failure
        kept = {name: _storable(column) for name, column in batch.items()}
        return kept | {name: [row[n] for row in cells] for n, name in enumerate(_OUTPUTS)}

    def _start(self, row: dict[str, Any]) -> Stream | SharkrunError:
        try:
            settings = row.pop("settings", None) or "{}"
            require(isinstance(settings, str), "settings", settings, "a JSON object, as text")
            data = parse_object(settings, "settings") | row
            return self._engine.stream(Request.from_json(data, self._sampling, self._raw))
        except SharkrunError as error:
            return error


class Embed:
    """Adds the columns `embedding` and `error` to rows that have a text in `column`."""

    def __init__(
        self,
        vmfb: str | os.PathLike[str],
        column: str = "text",
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
        **options: Any,
    ) -> None:
        """The keywords are those of `Engine.embed` and of `Engine.load`."""
        self._column = column
        self._truncate = truncate
        self._engine = _load(vmfb, options)
        try:
            pooling, self._maker = self._engine.preprocessor.pooling("embed")
            self._outputs = PoolingOutputs(pooling, dimensions)
            self._prompt = self._maker.prompt(prompt_name, prompt)
        except SharkrunError:
            self._engine.close()
            raise

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """A row that is refused gets an error and a vector of zeros."""
        if self._column not in batch:
            raise SharkrunError(f"the dataset needs a column {self._column}, not {[*batch]}")
        inputs = []
        errors = []
        for text in _plain(batch[self._column]):
            try:
                inputs += self._maker.for_texts([text], self._prompt, self._truncate)
                errors.append("")
            except SharkrunError as error:
                errors.append(str(error))
        call = self._engine.prepare_pooling(inputs)
        self._engine.start([call])
        vectors = np.zeros((len(errors), self._outputs.dimensions), np.float32)
        vectors[[not error for error in errors]] = self._outputs.embeddings(call.stream)
        kept = {name: _storable(column) for name, column in batch.items()}
        return kept | {"embedding": vectors, "error": errors}


def _load(vmfb: str | os.PathLike[str], options: Mapping[str, Any]) -> Engine:
    require_known("option", options, [each.name for each in fields(EngineOptions)])
    return Engine(Bundle(vmfb), limit_to_actor(EngineOptions(**options)))


def _finish(started: Stream | SharkrunError) -> Result | SharkrunError:
    try:
        return started.result() if isinstance(started, Stream) else started
    except SharkrunError as error:
        return error


def _cells(ending: Result | SharkrunError) -> tuple[str, str, str]:
    """Returns a row's outputs. They are never null, so a column has one type in every block."""
    if isinstance(ending, SharkrunError):
        return "", "", str(ending)
    return ending.text, json.dumps(ending.to_json()), ""


def _storable(value: Any) -> Any:
    """Turns arrays of objects into lists. Ray would pickle them, which breaks `write_json`."""
    return [*map(_storable, value)] if getattr(value, "dtype", None) == "object" else value


def _plain(value: Any) -> Any:
    """Restores plain JSON: Ray turns lists into arrays, and fills missing keys with nulls."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, float) and math.isnan(value):  # A column that is null throughout a block.
        return None
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items() if item is not None}
    return [_plain(item) for item in value] if isinstance(value, list) else value
