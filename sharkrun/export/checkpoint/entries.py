"""A folder's tensors, each described by its header and read on demand."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from sharkrun.export.weights.formats import WeightFormat
from sharkrun.export.weights.quantise import Quantised

FLOAT_KINDS = ("f32", "f16", "bf16")


@dataclass(frozen=True)
class Stored:
    """A tensor as a file has it, or one expert's part of such a tensor."""

    name: str  # In the file. Errors quote it.
    shape: tuple[int, ...]
    kind: str  # The element type as safetensors names it, in lower case.
    read: Callable[[], Tensor]


@dataclass(frozen=True)
class Entry:
    """A tensor as a model sees it. A quantised matrix is made from several stored tensors."""

    shape: tuple[int, ...]
    kind: str  # A stored tensor's, or else the name of `format`.
    read: Callable[[], Tensor | Quantised]
    format: WeightFormat | None = None  # Of a quantised matrix.
