"""The modules that models are built from: a fused op, its weights, and where they come from.

Buffers start on the meta device, since tracing needs only their shapes.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from sharkrun.errors import SharkrunError
from sharkrun.export import ops, rotary
from sharkrun.export.packing import Matrix


@dataclass(frozen=True)
class Build:
    """The export's choices, settled."""

    weights: str  # f32, f16, bf16 or q8
    kv: str
    page_size: int
    max_context: int
    layers_per_buffer: int


@dataclass(frozen=True)
class Source:
    """A buffer is `convert` applied to these checkpoint tensors, stacked; or to nothing."""

    parts: dict[str, tuple[int, ...]]
    convert: Callable[..., Tensor]


@dataclass
class Step:
    """What every layer of one call shares. Layers replace cache buffers as they pass them on."""

    rows: Tensor
    cache: list[Tensor]
    one_token_rows: bool


class Weighted(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.sources: dict[str, Source] = {}

    def declare(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype, source: Source
    ) -> None:
        self.register_buffer(name, torch.empty(shape, dtype=dtype, device="meta"))
        self.sources[name] = source


def sources(model: nn.Module) -> Iterator[tuple[str, Tensor, Source]]:
    for key, buffer in model.named_buffers():
        owner, _, name = key.rpartition(".")
        module = model.get_submodule(owner)
        assert isinstance(module, Weighted)
        yield key, buffer, module.sources[name]


class Projection(Weighted):
    """One product for several of the checkpoint's linear layers, given as names and widths."""

    weight: Tensor

    def __init__(
        self,
        build: Build,
        inputs: int,
        parts: dict[str, int],
        *,
        norm: tuple[str, float] | None = None,
        bias: bool = False,
        gate: str | None = None,
    ) -> None:
        """`norm` is an RMS norm's name and epsilon. `gate` is the first part's activation."""
        super().__init__()
        width = sum(parts.values())
        matrix = Matrix(width // 2 if gate else width, inputs, build.weights, gated=bool(gate))
        self.op = ops.Project(matrix, norm[1] if norm else 0.0, gate or "silu")
        shapes = {f"{name}.weight": (outputs, inputs) for name, outputs in parts.items()}
        packed = matrix.num_tiles, matrix.tile_words
        self.declare("weight", packed, torch.int32, Source({**shapes}, matrix.pack))
        if norm:
            source = Source({f"{norm[0]}.weight": (inputs,)}, Tensor.float)
            self.declare("norm", (inputs,), torch.float32, source)
        if bias:
            source = Source({f"{name}.bias": (n,) for name, n in parts.items()}, Tensor.float)
            self.declare("bias", (width,), torch.float32, source)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, added: Tensor | None = None
    ) -> Tensor:
        norm, bias = getattr(self, "norm", None), getattr(self, "bias", None)
        return self.op(x, self.weight, norm, bias, added, residual)

    def look_up(self, tokens: Tensor, previous: Tensor) -> Tensor:
        return ops.Embed(self.op.matrix)(tokens, previous, self.weight)


class Attention(Weighted):
    """Rotation, the cache and attention, for all of a model's layers."""

    angles: Tensor

    def __init__(
        self, build: Build, num_layers: int, num_heads: int, num_kv_heads: int, frequencies: Tensor
    ) -> None:
        super().__init__()
        head_dim, self.num_heads = 2 * len(frequencies), num_heads
        if num_heads % num_kv_heads:
            raise SharkrunError(f"{num_heads} heads cannot share {num_kv_heads} KV heads evenly")
        self.per_buffer = build.layers_per_buffer
        sizes = (min(self.per_buffer, left) for left in range(num_layers, 0, -self.per_buffer))
        self.pagings = [
            ops.Paging(size, num_kv_heads, head_dim, build.page_size, build.kv) for size in sizes
        ]
        source = Source({}, partial(rotary.angles, frequencies, build.max_context))
        self.declare("angles", (build.max_context, head_dim), torch.float32, source)

    def forward(self, qkv: Tensor, step: Step, layer: int, window: int = 0) -> Tensor:
        index, layer = divmod(layer, self.per_buffer)
        shape = self.pagings[index], self.num_heads, step.one_token_rows
        q, cache = ops.RotateAndStore(*shape)(qkv, step.cache[index], step.rows, layer, self.angles)
        out, step.cache[index] = ops.Attend(*shape, window)(q, cache, step.rows, layer)
        return out
