"""Normalisations. A projection takes one as its `norm`, and fuses it if it is an RMS norm."""

from typing import ClassVar

import torch
from torch import Tensor

from sharkrun.export import ops
from sharkrun.export.nn.context import ForwardContext
from sharkrun.export.nn.settings import ExportSettings
from sharkrun.export.nn.weighted import Weighted, WeightSource
from sharkrun.export.ops.lora import NormPart


def normalised(x: Tensor, epsilon: float) -> Tensor:
    """Divides the last axis by its root mean square. It is for functions given to `per_token`."""
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()


class Normalising(Weighted):
    """A module that holds a norm's weights, for which an adapter may bring its own."""

    def __init__(self) -> None:
        super().__init__()
        # For each such buffer, the checkpoint's tensors in it, by their names.
        self.norm_parts: dict[str, dict[str, NormPart]] = {}

    def norm_weight(self, name: str, x: Tensor, context: ForwardContext) -> Tensor:
        """Gives one of those buffers or, with adapters, a row like it for each row of `x`."""
        weight: Tensor = getattr(self, name)
        if context.adapters is None:
            return weight
        return context.adapters.norm_weights(x, weight, self.norm_parts[name])


class RMSNorm(Normalising):
    suffix: ClassVar[str] = "weight"  # Of its tensor's name.

    def __init__(self, name: str, size: int, epsilon: float) -> None:
        super().__init__()
        self.name = name
        self.size = size
        self.epsilon = epsilon
        self.norm_parts["weight"] = self.as_part()

    def gains(self, stored: Tensor) -> Tensor:
        """Gives the factors that multiply the normalised input, from the checkpoint's weight.

        It may only scale and shift, since a kernel does the same to an adapter's weight.
        """
        return stored

    def as_part(self, factor: float = 1.0) -> dict[str, NormPart]:
        """Describes its gains times a factor, under its tensor's name in the checkpoint."""
        at_zero, at_one = (self.gains(torch.tensor([0.0, 1.0], device="cpu")) * factor).tolist()
        return {f"{self.name}.{self.suffix}": NormPart(self.size, at_one - at_zero, at_zero)}

    def weight_source(self) -> WeightSource:
        return WeightSource({f"{self.name}.{self.suffix}": (self.size,)}, self.gains)

    def create_weights(self, settings: ExportSettings) -> None:
        self.add_weight("weight", (self.size,), self.weight_source())

    def forward(self, x: Tensor, context: ForwardContext, residual: Tensor | None = None) -> Tensor:
        weight = self.norm_weight("weight", x, context)
        return ops.Norm(self.epsilon, self.size)(x, weight, None, residual)


class OffsetRMSNorm(RMSNorm):
    """An RMS norm whose checkpoint stores each gain less one."""

    def gains(self, stored: Tensor) -> Tensor:
        return stored + 1


class ScaledRMSNorm(RMSNorm):
    """An RMS norm whose output is multiplied by a constant."""

    def __init__(self, name: str, size: int, epsilon: float, factor: float) -> None:
        self.factor = factor
        super().__init__(name, size, epsilon)

    def gains(self, stored: Tensor) -> Tensor:
        return stored * self.factor


class LayerNorm(Normalising):
    def __init__(self, name: str, size: int, epsilon: float) -> None:
        super().__init__()
        self.name = name
        self.size = size
        self.epsilon = epsilon
        for kind in ("weight", "bias"):
            self.norm_parts[kind] = {f"{name}.{kind}": NormPart(size)}

    def create_weights(self, settings: ExportSettings) -> None:
        shape = (self.size,)
        for kind in ("weight", "bias"):
            self.add_weight(kind, shape, WeightSource({f"{self.name}.{kind}": shape}, Tensor.float))

    def forward(self, x: Tensor, context: ForwardContext, residual: Tensor | None = None) -> Tensor:
        weight = self.norm_weight("weight", x, context)
        bias = self.norm_weight("bias", x, context)
        return ops.Norm(self.epsilon, self.size, centres=True)(x, weight, bias, residual)


Norm = RMSNorm | LayerNorm


class QKNorm(Normalising):
    """The RMS norms of each query head and each key head, as one op on a fused QKV tensor.

    `query_scale` is folded into the queries' gains. It is on top of attention's head_dim ** -0.5.
    Its weight has the queries' gains, then the keys'.
    """

    def __init__(self, query_norm: RMSNorm, key_norm: RMSNorm, query_scale: float = 1.0) -> None:
        super().__init__()
        self.head_dim = query_norm.size
        self.epsilon = query_norm.epsilon
        self.norm_parts["weight"] = query_norm.as_part(query_scale) | key_norm.as_part()

        def convert(stored: Tensor) -> Tensor:
            query, key = stored.chunk(2)
            return torch.cat([query_norm.gains(query) * query_scale, key_norm.gains(key)])

        tensors = {**query_norm.weight_source().tensors, **key_norm.weight_source().tensors}
        self._source = WeightSource(tensors, convert)

    def create_weights(self, settings: ExportSettings) -> None:
        self.add_weight("weight", (2 * self.head_dim,), self._source)

    def forward(
        self, qkv: Tensor, context: ForwardContext, num_heads: int, num_kv_heads: int
    ) -> Tensor:
        op = ops.Norm(self.epsilon, self.head_dim, (num_heads, num_kv_heads))
        return op(qkv, self.norm_weight("weight", qkv, context), None, None)
