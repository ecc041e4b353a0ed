"""Matrix products, each fused with the norm before it and the bias, activation and residual."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar, NamedTuple

from torch import Tensor

from sharkrun.bundle.manifest import Cut
from sharkrun.export import ops
from sharkrun.export.nn.context import ForwardContext
from sharkrun.export.nn.norms import Norm, Normalising, RMSNorm
from sharkrun.export.nn.settings import ExportSettings
from sharkrun.export.nn.weighted import InputOrders, WeightSource
from sharkrun.export.ops.reorder import Reorder
from sharkrun.export.weights.formats import (
    WeightFormat,
    common_format,
    for_inputs,
    format_for,
    suits_rotation,
)
from sharkrun.export.weights.packing import Matrix
from sharkrun.export.weights.quantise import Quantised


class Part(NamedTuple):
    """One of the checkpoint's linear layers within a projection."""

    inputs: int
    outputs: int
    cut: Cut  # What this device holds of it: all of it, unless the model is split.


class Segment(NamedTuple):
    """Consecutive parts of a projection that have one format, and so share a matrix."""

    matrix: Matrix
    shard_names: list[str]  # Of its buffers.
    bias_name: str
    orders_name: str
    is_rotated: bool  # Its weights have had `ops.Hadamard`, and so must its inputs.


class Projection(Normalising):
    """One matrix product for one or more of the checkpoint's linear layers, stacked by outputs.

    `names` has a name for each of `outputs`, or just one if the checkpoint stores them stacked.
    `role` picks the weight format, and names the kernels in a profile. A `gated` projection has two
    outputs, gate and up, and gives `activation(gate) * up`.
    """

    is_transposed: ClassVar[bool] = False  # The checkpoint stores [inputs, outputs].
    is_multiplied: ClassVar[bool] = True
    has_outliers = False  # In its inputs, which are then rotated before they meet 8-bit weights.
    num_experts = 1
    experts_per_token = 1

    def __init__(
        self,
        role: str,
        names: Sequence[str],
        inputs: int,
        outputs: Sequence[int],
        *,
        norm: Norm | None = None,
        bias: bool = False,
        activation: str | None = None,
        gated: bool = False,
    ) -> None:
        super().__init__()
        self.role = role
        self.parts = _parts(names, inputs, outputs)
        self.has_bias = bias
        self.activation = activation
        self.is_gated = gated
        if isinstance(norm, RMSNorm):  # The product's kernel applies it.
            self.layer_norm = None
            self._norm_source: WeightSource | None = norm.weight_source()
            self.norm_epsilon = norm.epsilon
            self.norm_parts["norm"] = norm.as_part()
        else:
            self.layer_norm = norm
            self._norm_source = None
            self.norm_epsilon = 0.0

    def create_weights(self, settings: ExportSettings) -> None:
        formats = {}
        for name, part in self.parts.items():
            format = format_for(settings.weights, self.role, settings.layer_formats.get(name))
            formats[name] = for_inputs(self.usable_format(format), part.cut.inputs)
        if self.is_gated:  # The gate's tiles and the up matrix's alternate.
            formats = dict.fromkeys(formats, common_format(formats.values()))
        self.segments: list[Segment] = []
        for format, names in itertools.groupby(formats, formats.__getitem__):
            self._add_segment([*names], format, settings)

    def usable_format(self, format: WeightFormat) -> WeightFormat:
        """Gives the format that it takes in place of the one that export chose."""
        return format

    def _add_segment(
        self, names: list[str], format: WeightFormat, settings: ExportSettings
    ) -> None:
        suffix = f"_segment{len(self.segments)}" if self.segments else ""
        cuts = [self.parts[name].cut for name in names]
        inputs = cuts[0].num_inputs
        outputs = sum(cut.num_outputs for cut in cuts)
        matrix = Matrix(
            outputs // 2 if self.is_gated else outputs,
            inputs,
            format,
            self.is_gated,
            settings.target.order,
            settings.target.max_buffer_bytes,
            self.num_experts,
        )
        is_rotated = self.has_outliers and not self._norm_source and suits_rotation(format, inputs)
        source = WeightSource(
            self.tensors_of(names),
            partial(_pack_rotated, matrix) if is_rotated else matrix.pack,
            matrix,
            self.is_transposed,
            cuts,
            self.is_multiplied,
        )
        shard_names = self.add_matrix(f"weight{suffix}", source)
        if format.num_reordered:
            orders = InputOrders(source.tensors, Tensor.float, num_experts=self.num_experts)
            self.add_weight(f"orders{suffix}", (self.num_experts, inputs), orders)
        if self._norm_source and not self.segments:
            self.add_weight("norm", (inputs,), self._norm_source)
        if self.has_bias:
            biases: dict[str, tuple[int, ...]] = {
                f"{name.format(expert=expert)}.bias": (self.parts[name].outputs,)
                for expert in range(self.num_experts)
                for name in names
            }
            source = WeightSource(biases, Tensor.float, cuts=cuts * self.num_experts)
            self.add_weight(f"bias{suffix}", (self.num_experts * outputs,), source)
        self.segments.append(
            Segment(matrix, shard_names, f"bias{suffix}", f"orders{suffix}", is_rotated)
        )

    def tensors_of(self, names: Sequence[str]) -> dict[str, tuple[int, ...]]:
        """Gives the shapes of some parts' matrices, by their names in the checkpoint."""
        tensors: dict[str, tuple[int, ...]] = {}
        for expert in range(self.num_experts):
            for name in names:
                shape = (self.parts[name].outputs, self.parts[name].inputs)
                key = f"{name.format(expert=expert)}.weight"
                tensors[key] = shape[::-1] if self.is_transposed else shape
        return tensors

    def shards(self, segment: Segment) -> list[Tensor]:
        """The packed matrix, in as many buffers as the target's limit on their size calls for."""
        return [getattr(self, name) for name in segment.shard_names]

    def fused_gains(self, x: Tensor, context: ForwardContext) -> Tensor | None:
        """Gives the gains of the RMS norm that `multiply` applies to `x` first, if it has one."""
        return self.norm_weight("norm", x, context) if self._norm_source else None

    def apply_unfused_norm(self, x: Tensor, context: ForwardContext) -> Tensor:
        return x if self.layer_norm is None else self.layer_norm(x, context)

    def multiply(
        self,
        x: Tensor,
        *,
        gains: Tensor | None = None,
        added: Tensor | None = None,
        residual: Tensor | None = None,
        groups: Tensor | None = None,
    ) -> Tensor:
        """Runs the fused op. `ops.Project` describes the arguments.

        `gains` takes the place of the fused norm's own.
        """
        if gains is None:
            gains = getattr(self, "norm", None)
        results = []
        for segment in self.segments:
            op = ops.Project(segment.matrix, self.norm_epsilon, self.activation, self.role)
            bias = getattr(self, segment.bias_name, None)
            inputs = x, gains
            if (orders := getattr(self, segment.orders_name, None)) is not None:
                inputs = Reorder(self.norm_epsilon)(x, gains, groups, orders), None
            if segment.is_rotated and segment.matrix.order == "cpu":
                op = replace(op, rotates=True)
            elif segment.is_rotated:
                inputs = ops.Hadamard()(x), None
            results.append(op(*inputs, bias, added, residual, groups, *self.shards(segment)))
        if len(results) == 1:
            return results[0]
        assert added is None and residual is None  # They would have to be cut into segments too.
        return ops.Concatenate()(*results)


class Linear(Projection):
    """A projection in a mixer or a dense feed-forward. Adapters may change any of these."""

    def forward(self, x: Tensor, context: ForwardContext, residual: Tensor | None = None) -> Tensor:
        return self.multiply(self.apply_unfused_norm(x, context), residual=residual)


def _pack_rotated(matrix: Matrix, weights: Tensor | Quantised) -> Tensor:
    return matrix.pack(ops.Hadamard().eager(weights.float()))


def _parts(names: Sequence[str], inputs: int, outputs: Sequence[int]) -> dict[str, Part]:
    widths_by_name = [outputs] if len(names) == 1 else [[width] for width in outputs]
    parts = {}
    for name, widths in zip(names, widths_by_name, strict=True):
        edges = itertools.accumulate(widths, initial=0)
        spans = [[start, stop] for start, stop in itertools.pairwise(edges)]
        parts[name] = Part(inputs, sum(widths), Cut([0, inputs], spans))
    return parts
