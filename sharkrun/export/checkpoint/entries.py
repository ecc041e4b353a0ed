"""A folder's tensors, each described by its header and read on demand."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn, Self

from torch import Tensor

from sharkrun.errors import SharkrunError
from sharkrun.export.weights.formats import WeightFormat
from sharkrun.export.weights.quantise import Quantised

FLOAT_KINDS = ("f32", "f16", "bf16")


@dataclass(frozen=True)
class Entry:
    """A tensor as a model sees it. A quantised matrix is made from several stored tensors."""

    shape: tuple[int, ...]
    kind: str  # A stored tensor's, or else the name of `format`.
    read: Callable[[], Tensor | Quantised]
    # These three are set for a matrix that the checkpoint has quantised.
    format: WeightFormat | None = None
    quantised_bits: float = 0  # For each weight in the file, scales included.
    dequantised_because: str = ""  # If no format holds its codes, so that it is read as floats.

    is_listed: bool = True  # If not, a model may read it, but does not have to.
    problem: str = ""  # Why it cannot be read.

    @classmethod
    def unreadable(cls, problem: str) -> Self:
        def refuse() -> NoReturn:
            raise SharkrunError(problem)

        return cls((), "", refuse, problem=problem)


@dataclass(frozen=True)
class Stored:
    """A tensor as a file has it, or one expert's part of such a tensor."""

    shape: tuple[int, ...]
    kind: str  # The element type as safetensors names it, in lower case.
    read: Callable[[], Tensor]

    @property
    def num_bytes(self) -> int:
        bits = re.search(r"\d+", self.kind)  # Such as "bf16" or "f8_e4m3". A bool takes a byte.
        return math.prod(self.shape) * (int(bits[0]) if bits else 8) // 8

    def entry(self) -> Entry:
        return Entry(self.shape, self.kind, self.read)
