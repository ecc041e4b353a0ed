"""A small tensor of the checkpoint's that is neither a matrix nor a norm's gains."""

import math
from collections.abc import Callable

from torch import Tensor

from sharkrun.export.nn.settings import ExportSettings
from sharkrun.export.nn.weighted import Weighted, WeightSource


class Constant(Weighted):
    """Holds the tensor `name` as the f32 vector `value`, after any conversion of its numbers."""

    value: Tensor

    def __init__(
        self, name: str, shape: tuple[int, ...], convert: Callable[[Tensor], Tensor] = Tensor.float
    ) -> None:
        super().__init__()
        self._size = math.prod(shape)
        self._source = WeightSource({name: shape}, lambda stored: convert(stored).flatten())

    def create_weights(self, settings: ExportSettings) -> None:
        self.add_weight("value", (self._size,), self._source)
