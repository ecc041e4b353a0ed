"""What the mixers with a recurrent state share: their slot, and a short convolution."""

from torch import Tensor

from sharkrun.export import ops
from sharkrun.export.nn.context import ForwardContext
from sharkrun.export.nn.decoder import Mixer
from sharkrun.export.nn.settings import ExportSettings
from sharkrun.export.nn.weighted import Weighted, WeightSource
from sharkrun.export.ops.recurrent import MatrixShape, StateOp
from sharkrun.scheduling.cache_specs import STATE, CacheSpec


class Convolution(Weighted):
    """The weights of the depthwise `Conv1d` called `name`, and the settings of `ops.Convolve`."""

    weight: Tensor

    def __init__(self, name: str, channels: int, taps: int, *, bias: bool, silu: bool) -> None:
        super().__init__()
        self.name = name
        self.channels = channels
        self.taps = taps
        self.has_bias = bias
        self.silu = silu

    @property
    def state_size(self) -> int:
        return (self.taps - 1) * self.channels

    def create_weights(self, settings: ExportSettings) -> None:
        stored = self.channels, 1, self.taps
        by_tap = WeightSource({f"{self.name}.weight": stored}, lambda weight: weight[:, 0].T)
        self.add_weight("weight", (self.taps, self.channels), by_tap)
        if self.has_bias:
            shape = (self.channels,)
            self.add_weight("bias", shape, WeightSource({f"{self.name}.bias": shape}, Tensor.float))


class RecurrentMixer(Mixer):
    """A mixer whose state is a convolution's last inputs, after any matrices of `ops.Recur`."""

    def __init__(self, convolution: Convolution, matrices: MatrixShape | None = None) -> None:
        super().__init__()
        self.convolution = convolution
        self.matrices = matrices

    @property
    def cache_spec(self) -> CacheSpec:
        return CacheSpec(STATE, state_size=self._matrices_size + self.convolution.state_size)

    @property
    def products_per_position(self) -> int:
        return 0  # Its work does not grow with the sequence.

    def convolve(self, x: Tensor, context: ForwardContext, first_column: int = 0) -> Tensor:
        own = self.convolution
        settings = own.channels, own.taps, own.silu, first_column
        op = ops.Convolve(self._layout, self._matrices_size, *settings)
        return self._advance(op, x, context, own.weight, getattr(own, "bias", None))

    def recur(self, x: Tensor, context: ForwardContext, *, delta_rule: bool) -> Tensor:
        assert self.matrices is not None
        return self._advance(ops.Recur(self._layout, 0, *self.matrices, delta_rule), x, context)

    @property
    def _matrices_size(self) -> int:
        return self.matrices.size if self.matrices else 0

    @property
    def _layout(self) -> ops.StateLayout:
        assert isinstance(self.cache_location.layout, ops.StateLayout)
        return self.cache_location.layout

    def _advance(
        self, op: StateOp, x: Tensor, context: ForwardContext, *weights: Tensor | None
    ) -> Tensor:
        _, _, buffer, layer = self.cache_location
        tables = context.rows, context.pool_table
        y, context.cache[buffer] = op(x, context.cache[buffer], *tables, layer, *weights)
        return y
