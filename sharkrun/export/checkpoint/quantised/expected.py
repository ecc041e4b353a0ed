"""Predicts each layer's format from a `quantization_config`, for estimates of memory alone."""

import itertools
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cached_property

from sharkrun.export.weights.base import CHUNK
from sharkrun.export.weights.scaled import ScaledFormat, whole_chunks

_MAX_ALTERNATIVES = 64  # Of one regular expression.
_GROUP = re.compile(r"\((?:\?:)?([^()]*)\)")
_REPEAT = re.compile(r"(?:\.|\\d|\\w|\[[^\[\]]*\])[*+]")
_WRAPPER = re.compile(r"^(?:model\.)?(?:language_model\.)?(?:model\.)?")


class _Layers:
    """A config's list of layers: their paths or parts of those, globs, and "re:" expressions.

    A checkpoint's own expression could take for ever to match, so it is turned into globs.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names

    def __contains__(self, layer: str) -> bool:
        words = _WRAPPER.sub("", layer).split(".")
        spans = itertools.combinations(range(len(words) + 1), 2)
        if any(".".join(words[start:stop]) in self._paths for start, stop in spans):
            return True
        return any(fnmatchcase(f".{layer}.", glob) for glob in self._globs)

    @cached_property
    def _paths(self) -> set[str]:
        return {_WRAPPER.sub("", name) for name in self._names}

    @cached_property
    def _globs(self) -> list[str]:
        globs: list[str] = []
        for name in self._names:
            if name.startswith("re:"):
                globs += _globs_of(name.removeprefix("re:"))
            elif "*" in name:
                globs.append(f"*.{_WRAPPER.sub('', name)}.*")
        return globs


class Rule:
    """The format of the layers that `targets` names, or of all if it is empty."""

    def __init__(self, format: ScaledFormat, group_size: int, targets: Sequence[str] = ()) -> None:
        """A `group_size` of 0 means one scale for all of an output's weights."""
        self.targets = targets
        self._layers = _Layers(targets)
        self._format = format
        self._group_size = group_size

    def covers(self, layer: str) -> bool:
        return not self.targets or layer in self._layers

    def format(self, inputs: int) -> ScaledFormat | None:
        """Gives None if the groups are such that export dequantises the layer."""
        if not 0 < self._group_size < inputs:
            return self._format.with_block_size(whole_chunks(inputs))
        return None if self._group_size % CHUNK else self._format.with_block_size(self._group_size)


class Expected:
    """The first rule that covers a layer gives its format, unless the layer is an exception."""

    def __init__(self, rules: Sequence[Rule], exceptions: Sequence[str]) -> None:
        self._rules = rules
        self._exceptions = _Layers(exceptions)

    def format(self, layer: str, inputs: int) -> ScaledFormat | None:
        if layer in self._exceptions:
            return None
        return next((rule.format(inputs) for rule in self._rules if rule.covers(layer)), None)


def _globs_of(expression: str) -> Iterator[str]:
    """Covers what configs use: alternatives, repeats, classes and anchors."""
    pieces = _GROUP.split(expression)  # The odd ones are the insides of groups.
    choices = (piece.split("|") if at % 2 else [piece] for at, piece in enumerate(pieces))
    for chosen in itertools.islice(itertools.product(*choices), _MAX_ALTERNATIVES):
        for alternative in "".join(chosen).split("|"):
            glob = _REPEAT.sub("*", alternative).replace("\\", "").replace("[.]", ".")
            glob = _WRAPPER.sub("", glob.removeprefix("^"))
            yield f"*{glob[:-1]}." if glob.endswith("$") else f"*{glob}*"
