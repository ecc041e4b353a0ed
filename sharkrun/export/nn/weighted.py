"""Modules that own weights, and how each weight is made from a checkpoint's tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sharkrun.bundle.manifest import Cut
from sharkrun.errors import SharkrunError
from sharkrun.export.nn.settings import ExportSettings
from sharkrun.export.weights.formats import cuts_a_block
from sharkrun.export.weights.packing import Matrix
from sharkrun.export.weights.quantise import Quantised, as_tensor


@dataclass(frozen=True)
class WeightSource:
    """The recipe for one weight: `convert`, applied to checkpoint tensors joined by rows.

    With no `tensors`, the weight is computed, and `convert` takes no argument.
    """

    tensors: Mapping[str, tuple[int, ...]]  # Their shapes, by their names in the checkpoint.
    convert: Callable[..., Tensor]
    matrix: Matrix | None = None  # The layout, if the weight is a packed matrix.
    is_transposed: bool = False
    cuts: Sequence[Cut] = ()  # If given, what is kept of each tensor (of each expert).
    is_multiplied: bool = False  # False for an embedding, which is only looked up.

    @property
    def cuts_a_block(self) -> bool:
        """Whether the cuts part weights that share a scale, which are then rounded again."""
        edges = [edge for cut in self.cuts for edge in cut.inputs]
        return self.matrix is not None and cuts_a_block(self.matrix.format, edges)

    def make(self, read: Callable[[str], Tensor | Quantised]) -> Iterator[Tensor]:
        """Reads and converts the tensors, one expert at a time. Yields the weight in pieces."""
        names = list(self.tensors)
        per_expert = len(names) // (self.matrix.count if self.matrix else 1)
        for first in range(0, len(names), per_expert):
            yield from self._convert([read(name) for name in names[first : first + per_expert]])

    def _convert(self, tensors: list[Tensor | Quantised]) -> Iterator[Tensor]:
        if self.matrix:  # A convolution over patches is a matrix too.
            tensors = [each.flatten(1) if isinstance(each, Tensor) else each for each in tensors]
        if self.is_transposed:
            tensors = [as_tensor(tensor).T for tensor in tensors]
        if self.cuts:
            pairs = zip(tensors, self.cuts, strict=True)
            tensors = [piece for tensor, cut in pairs for piece in _slices(tensor, cut)]
        if self.matrix is None:
            yield self.convert(_join_floats(tensors))
        elif self.convert == self.matrix.pack:
            yield from self.matrix.pack_in_pieces(tensors)
        else:  # Another conversion, such as calibrated rounding, needs the whole matrix.
            yield self.convert(self.matrix.stack(tensors))


@dataclass(frozen=True)
class InputOrders(WeightSource):
    """The recipe for the order in which each expert's matrix stores its inputs."""

    num_experts: int = 1

    def make(self, read: Callable[[str], Tensor | Quantised]) -> Iterator[Tensor]:
        names = list(self.tensors)
        per_expert = len(names) // self.num_experts
        for first in range(0, len(names), per_expert):
            leader, *others = names[first : first + per_expert]
            order = _order_of(read(leader))
            for name in others:
                if not torch.equal(_order_of(read(name)), order):
                    raise SharkrunError(
                        f"{leader} and {name} have the same inputs but another g_idx, so they "
                        "cannot keep their codes: use --weights q8"
                    )
            yield self.convert(order)


def _order_of(weights: Tensor | Quantised) -> Tensor:
    assert isinstance(weights, Quantised) and weights.order is not None
    return weights.order


def _join_floats(tensors: list[Tensor | Quantised]) -> Tensor:
    floats = [tensor.float() for tensor in tensors]
    return floats[0] if len(floats) == 1 else torch.cat(floats)  # `cat` refuses a scalar.


def _slices(tensor: Tensor | Quantised, cut: Cut) -> list[Tensor | Quantised]:
    if isinstance(tensor, Tensor) and tensor.ndim == 1:  # A bias.
        return [tensor[start:stop] for start, stop in cut.outputs]
    return [tensor[slice(*rows), slice(*cut.inputs)] for rows in cut.outputs]


def numbered_names(name: str, count: int) -> list[str]:
    """Gives `name`, `name1`, `name2` and so on: the names of a matrix's shards, for example."""
    return [f"{name}{index}" if index else name for index in range(count)]


class Weighted(nn.Module, ABC):
    """A module with weights of its own.

    They are buffers on the meta device, since tracing needs only their shapes.
    """

    stored_name: str  # Its name in the weights file. `ExportedModel` assigns this and `rank`.
    rank: int  # The device that holds it.

    def __init__(self) -> None:
        super().__init__()
        self._weights: list[tuple[list[str], WeightSource]] = []

    @abstractmethod
    def create_weights(self, settings: ExportSettings) -> None:
        """Declares the buffers, with `add_weight` and `add_matrix`. It is called once."""

    def add_weight(self, name: str, shape: tuple[int, ...], source: WeightSource) -> None:
        """Declares an f32 buffer."""
        self.register_buffer(name, torch.empty(shape, dtype=torch.float32, device="meta"))
        self._weights.append(([name], source))

    def add_matrix(self, name: str, source: WeightSource) -> list[str]:
        """Declares a packed matrix, and gives its buffers' names: one for each shard."""
        matrix = source.matrix
        assert matrix is not None
        names = numbered_names(name, len(matrix.shards))
        for shard_name, tiles in zip(names, matrix.shards, strict=True):
            shard = torch.empty(len(tiles), matrix.tile_words, dtype=torch.int32, device="meta")
            self.register_buffer(shard_name, shard)
        self._weights.append((names, source))
        return names

    def stored_weights(self) -> Iterator[tuple[dict[str, Tensor], WeightSource]]:
        """Gives each weight's buffers, by their names in the weights file, and its source."""
        for names, source in self._weights:
            yield {f"{self.stored_name}.{name}": self.get_buffer(name) for name in names}, source
