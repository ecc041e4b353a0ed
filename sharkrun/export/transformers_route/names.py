"""Presents a checkpoint under the names that transformers' model has for its tensors.

transformers' conversion mappings say how it renames, splits and stacks tensors as it loads them.
Experts are not stacked here: each has matrices of its own, as `checkpoint.stacked_experts` names.
"""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Any, cast

from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from sharkrun.errors import SharkrunError
from sharkrun.export.checkpoint import Checkpoint
from sharkrun.export.transformers_route.reference import Reference
from sharkrun.export.weights.formats import WeightFormat
from sharkrun.export.weights.quantise import Quantised

_EXPERT_NUMBER = re.compile(r"\.(\d+)\.\w+\.weight$")


@dataclass(frozen=True)
class _Origin:
    """Where one of the model's tensors is in the checkpoint."""

    name: str
    shape: tuple[int, ...] | None = None  # The stored tensor's, if the model has a piece of it.
    piece: Callable[[Any], Tensor | Quantised] | None = None
    keeps_format: bool = True


class RenamedCheckpoint:
    """A `Checkpoint`. All that does not concern tensors is left to the one that it wraps."""

    def __init__(self, checkpoint: Checkpoint, origins: Mapping[str, _Origin]) -> None:
        self._checkpoint = checkpoint
        self._origins = origins
        # Consecutive pieces usually come from one tensor.
        self._read_whole = functools.lru_cache(maxsize=1)(checkpoint.tensor)

    @classmethod
    def of(cls, checkpoint: Checkpoint, reference: Reference, needed: Set[str]) -> Checkpoint:
        """Leaves out what transformers would load and not use, or would skip."""
        found = dict(_Renaming(reference, needed).origins(checkpoint.names))
        origins = {}
        embedding = reference.model.get_input_embeddings().weight
        for first, aliases in reference.aliases.items():
            present = {name: found.pop(name) for name in aliases if name in found}
            # A matrix is read as NAME.weight, whatever the model calls it.
            for name in needed & {*aliases, f"{first}.weight"} if present else ():
                origins[name] = next(iter(present.values()))
            if reference.stored[first] is embedding:  # A tied head's copy is compared with it.
                origins |= present
        skipped = reference.model._keys_to_ignore_on_load_unexpected or ()  # noqa: SLF001
        for name, origin in found.items():
            if name in needed or not any(re.search(pattern, name) for pattern in skipped):
                origins[name] = origin
        return cast(Checkpoint, cls(checkpoint, origins))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._checkpoint, name)

    @property
    def names(self) -> Collection[str]:
        return self._origins.keys()

    def own_format(self, name: str) -> WeightFormat | None:
        origin = self._origins.get(name)
        return self._checkpoint.own_format(origin.name) if origin and origin.keeps_format else None

    def format_notes(self, stored_as: Mapping[str, WeightFormat], cut: Set[str]) -> list[str]:
        formats = {self._origin(name).name: format for name, format in stored_as.items()}
        return self._checkpoint.format_notes(formats, {self._origin(name).name for name in cut})

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        origin = self._origin(name)
        self._checkpoint.check(origin.name, origin.shape or shape)

    def tensor(self, name: str) -> Tensor | Quantised:
        origin = self._origin(name)
        if origin.piece is None:
            return self._checkpoint.tensor(origin.name)
        return origin.piece(self._read_whole(origin.name))

    def _origin(self, name: str) -> _Origin:
        if name not in self._origins:
            raise SharkrunError(f"the checkpoint has no tensor {name}")
        return self._origins[name]


class _Renaming:
    def __init__(self, reference: Reference, needed: Set[str]) -> None:
        self._model = reference.model
        self._shapes = {
            name: tuple(reference.stored[first].shape)
            for first, aliases in reference.aliases.items()
            for name in aliases
        }
        self._known = dict.fromkeys([*self._shapes, *needed], True)
        transforms = get_model_conversion_mapping(self._model)
        self._renamings = [x for x in transforms if isinstance(x, loading.WeightRenaming)]
        self._converters = [x for x in transforms if isinstance(x, loading.WeightConverter)]

    def origins(self, stored_names: Collection[str]) -> Iterator[tuple[str, _Origin]]:
        prefix = self._model.base_model_prefix
        for stored in sorted(stored_names, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(
                stored, self._renamings, self._converters, prefix, self._known
            )
            if name not in self._known and stored in self._known:  # As transformers falls back.
                name, pattern = stored, None
            if name not in self._shapes:
                yield name if pattern is None else stored, _Origin(stored)
            elif pattern is not None:
                yield from self._converted(stored, name, pattern)
            elif self._is_stack(name):
                yield from self._unstacked(stored, name)
            else:
                yield name, _Origin(stored)

    def _is_stack(self, name: str) -> bool:
        module, _, attribute = name.rpartition(".")
        has_experts = hasattr(self._model.get_submodule(module), "has_gate")
        return has_experts and attribute in ("gate_up_proj", "up_proj", "down_proj")

    def _converted(self, stored: str, name: str, pattern: str) -> Iterator[tuple[str, _Origin]]:
        converter = next(each for each in self._converters if pattern in each.source_patterns)
        steps = [(type(each), getattr(each, "dim", None)) for each in converter.operations]
        stacking = [(loading.MergeModulelist, 0), (loading.Concatenate, 1)]
        number = _EXPERT_NUMBER.search(stored)
        shape = self._shapes[name]
        if steps == stacking[: len(converter.source_patterns)] and self._is_stack(name) and number:
            module, _, attribute = name.rpartition(".")
            parts = ["gate_proj", "up_proj"] if attribute == "gate_up_proj" else [attribute]
            part = parts[converter.source_patterns.index(pattern)]
            yield f"{module}.{number[1]}.{part}.weight", _Origin(stored)
        elif steps in ([(loading.Split, 0)], [(loading.Chunk, 0)]):
            targets = converter.target_patterns
            names = [name.replace(targets[0], target) for target in targets]
            edges = list(itertools.accumulate((self._shapes[x][0] for x in names), initial=0))
            for each, (start, stop) in zip(names, itertools.pairwise(edges), strict=True):
                yield each, _Origin(stored, (edges[-1], *shape[1:]), _rows(start, stop))
        elif steps == [(loading.Transpose, None)] and len(shape) == 2:
            yield name, _Origin(stored, shape[::-1], lambda x: x.float().T, keeps_format=False)
        else:
            how = ", ".join(kind.__name__ for kind, _ in steps)
            raise SharkrunError(f"transformers converts {stored} with {how}, which sharkrun cannot")

    def _unstacked(self, stored: str, name: str) -> Iterator[tuple[str, _Origin]]:
        """Takes apart a stack whose name `checkpoint.stacked_experts` does not know."""
        module, _, attribute = name.rpartition(".")
        is_transposed = self._model.get_submodule(module).is_transposed
        parts = ["gate_proj", "up_proj"] if attribute == "gate_up_proj" else [attribute]

        def piece(expert: int, index: int, stack: Tensor) -> Tensor:
            matrix = stack[expert].T if is_transposed else stack[expert]
            return matrix.chunk(len(parts))[index].contiguous()

        shape = self._shapes[name]
        for expert, (index, part) in itertools.product(range(shape[0]), enumerate(parts)):
            origin = _Origin(stored, shape, functools.partial(piece, expert, index))
            yield f"{module}.{expert}.{part}.weight", origin


def _rows(start: int, stop: int) -> Callable[[Tensor | Quantised], Tensor | Quantised]:
    def piece(whole: Tensor | Quantised) -> Tensor | Quantised:
        if isinstance(whole, Tensor):
            return whole[start:stop]
        return whole.map(lambda each: each[start:stop])

    return piece
