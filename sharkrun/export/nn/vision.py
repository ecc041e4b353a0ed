"""The frame of a vision tower, and the modules that its stages are made of.

A stage is about one layer, and has an entry point of its own, so that the scheduler can put other
work between two of them. `bundle.signature` describes a stage's arguments.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn

from sharkrun.bundle.manifest import TowerStage, Vision
from sharkrun.export import ops
from sharkrun.export.nn.attention import Heads
from sharkrun.export.nn.constant import Constant
from sharkrun.export.nn.context import ForwardContext
from sharkrun.export.nn.linear import Projection
from sharkrun.export.nn.norms import LayerNorm, RMSNorm
from sharkrun.export.nn.settings import ExportSettings
from sharkrun.export.nn.weighted import Weighted, WeightSource
from sharkrun.export.ops.images import AddRows
from sharkrun.export.per_token import per_token
from sharkrun.export.weights.floats import Float32
from sharkrun.export.weights.formats import WeightFormat
from sharkrun.export.weights.quantise import Quantiser
from sharkrun.export.weights.uniform import Q8


class TowerLinear(Projection):
    """A projection of the tower's. No adapter changes it, and no split divides it."""

    def __init__(
        self,
        names: Sequence[str],
        inputs: int,
        outputs: Sequence[int],
        *,
        norm: RMSNorm | LayerNorm | None = None,
        bias: bool = True,
        activation: str | None = None,
    ) -> None:
        super().__init__(
            "vision", names, inputs, outputs, norm=norm, bias=bias, activation=activation
        )

    def usable_format(self, format: WeightFormat) -> WeightFormat:
        """Calibration has no pictures to guide a rounding to 4 bits, so the tower keeps 8."""
        return Q8() if isinstance(format, Quantiser) and format.needs_calibration else format

    def forward(self, x: Tensor, context: ForwardContext, residual: Tensor | None = None) -> Tensor:
        return self.multiply(self.apply_unfused_norm(x, context), residual=residual)


class PatchLinear(TowerLinear):
    """Projects a patch's pixels. The checkpoint may store it as a convolution over the image."""

    def __init__(self, name: str, kernel: tuple[int, ...], width: int, bias: bool = True) -> None:
        super().__init__([name], torch.Size(kernel).numel(), [width], bias=bias)
        self.shape = (width, *kernel)

    def usable_format(self, format: WeightFormat) -> WeightFormat:
        """It is small, and any other format would round the pixels."""
        return Float32()

    def tensors_of(self, names: Sequence[str]) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(super().tensors_of(names), self.shape)


class Stage(nn.Module):
    """Maps rows of `width` numbers, each of which holds `patches_per_row` patches, to other rows.

    A subclass has `forward(x, places, context)`.
    """

    def __init__(self, width: int, patches_per_row: int = 1) -> None:
        super().__init__()
        self.width = width
        self.patches_per_row = patches_per_row

    def describe(self) -> TowerStage:
        modules = list(self.modules())
        parts = [p for each in modules if isinstance(each, Projection) for p in each.parts.values()]
        heads = [each.heads for each in modules if isinstance(each, PatchAttention)]
        return TowerStage(
            self.width,
            self.patches_per_row,
            products=sum(part.inputs * part.outputs for part in parts),
            pair_products=sum(2 * each.num_heads * each.head_dim for each in heads),
        )


class PositionTable(Constant):
    """A table of position embeddings, as [row, width]."""

    def __init__(self, name: str, shape: tuple[int, ...]) -> None:
        super().__init__(name, shape)
        self._shape = (self._size // shape[-1], shape[-1])
        self._source = WeightSource({name: shape}, Tensor.float)

    def create_weights(self, settings: ExportSettings) -> None:
        self.add_weight("value", self._shape, self._source)


class PatchEmbedding(Stage):
    """The first stage: a patch's projection, plus `num_taps` rows of the position table."""

    def __init__(self, project: PatchLinear, positions: PositionTable, num_taps: int) -> None:
        super().__init__(torch.Size(project.shape[1:]).numel())
        self.project = project
        self.positions = positions
        self.num_taps = num_taps

    def forward(self, x: Tensor, places: Tensor, context: ForwardContext) -> Tensor:
        return AddRows(self.num_taps)(self.project(x, context), places, self.positions.value)


class PatchAttention(Weighted):
    """Lets each of an image's patches attend to all of them."""

    def __init__(self, heads: Heads, scale: float = 0.0) -> None:
        super().__init__()
        self.heads = heads
        self.scale = scale

    def create_weights(self, settings: ExportSettings) -> None:
        # Keys and values are rounded as they would be for a cache of floats.
        operands = settings.kv if settings.kv in ("f32", "bf16") else "f16"
        self._attend = ops.AttendBidirectional(*self.heads, scale=self.scale, operands=operands)

    def forward(self, qkv: Tensor, context: ForwardContext) -> Tensor:
        return self._attend(qkv, context.rows, None)


class TransformerLayer(Stage):
    """A pre-norm layer of a vision transformer, with layer norms and biases.

    Its projections bring their norms. `rotate` takes a patch's `qkv` and its place. A `final_norm`
    follows the whole layer.
    """

    def __init__(
        self,
        heads: Heads,
        projections: Sequence[TowerLinear],
        rotate: Callable[[Tensor, Tensor], Tensor] | None = None,
        final_norm: LayerNorm | None = None,
    ) -> None:
        super().__init__(heads.num_heads * heads.head_dim)
        self.qkv, self.out, self.up, self.down = projections
        self.attend = PatchAttention(heads)
        self.rotate = rotate
        self.final_norm = final_norm

    def forward(self, x: Tensor, places: Tensor, context: ForwardContext) -> Tensor:
        qkv = self.qkv(x, context)
        if self.rotate:
            qkv = self.rotate(qkv, places)
        x = self.out(self.attend(qkv, context), context, x)
        x = self.down(self.up(x, context), context, x)
        return x if self.final_norm is None else self.final_norm(x, context)


class Merger(Stage):
    """The last stage: joins or averages the patches of each token, and projects the result."""

    def __init__(
        self, width: int, num_patches: int, projections: Iterable[TowerLinear], averages: bool
    ) -> None:
        super().__init__(num_patches * width, num_patches)
        self.projections = nn.ModuleList(projections)
        self.pool = None
        if averages:
            self.pool = per_token(lambda x: x.view(-1, width).mean(0), self.width, label="pool")

    def forward(self, x: Tensor, places: Tensor, context: ForwardContext) -> Tensor:
        x = self.pool(x) if self.pool else x
        for projection in self.projections:
            x = projection(x, context)
        return x


class VisionTower(nn.Module):
    """`vision` is what the manifest will say of it, without the stages.

    `axis_pairs` has `AtAxes`'s settings, if the text model rotates by several axes. An image's
    tokens see each other in the text model's layers for which `sees_ahead(window)` holds.
    """

    def __init__(
        self,
        vision: Vision,
        stages: Iterable[Stage],
        axis_pairs: tuple[int, int] | None = None,
        sees_ahead: Callable[[int], bool] = lambda window: False,
    ) -> None:
        super().__init__()
        self.stages = nn.ModuleList(stages)
        self.axis_pairs = axis_pairs
        self.sees_ahead = sees_ahead
        self.vision = replace(
            vision,
            stages=[cast(Stage, each).describe() for each in self.stages],
            has_axes=axis_pairs is not None,
            is_bidirectional=sees_ahead(0) or sees_ahead(1),
        )
