"""The modules that models are built from: a fused op, its weights, and where they come from.

Buffers start on the meta device, since tracing needs only their shapes.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from sharkrun.errors import SharkrunError
from sharkrun.export import ops, rotary
from sharkrun.export.packing import Matrix
from sharkrun.export.targets import Target


@dataclass(frozen=True)
class Build:
    """The export's choices, settled."""

    target: Target
    weights: str  # A key of `packing.BITS`.
    kv: str
    page_size: int
    max_context: int


@dataclass(frozen=True)
class Source:
    """A buffer is `convert` applied to these checkpoint tensors, stacked; or to nothing."""

    parts: dict[str, tuple[int, ...]]
    convert: Callable[..., Tensor]
    matrix: Matrix | None = None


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

    def declare(self, name: str, shape: tuple[int, ...], source: Source) -> None:
        self.register_buffer(name, torch.empty(shape, dtype=torch.float32, device="meta"))
        self.sources[name] = source


def shard_names(name: str, count: int) -> list[str]:
    return [name, *(f"{name}{index}" for index in range(1, count))]


def sources(model: nn.Module) -> Iterator[tuple[dict[str, Tensor], Source]]:
    """Each source, after the buffers that hold its rows between them, by their keys."""
    for owner, module in model.named_modules():
        for name, source in module.sources.items() if isinstance(module, Weighted) else ():
            names = shard_names(name, len(source.matrix.shards) if source.matrix else 1)
            yield {f"{owner}.{each}": module.get_buffer(each) for each in names}, source


def load(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Puts weights, of any type and shape, in the place of the meta buffers."""
    state = model.state_dict()
    shaped = {key: tensors[key].view(old.dtype).view(old.shape) for key, old in state.items()}
    model.load_state_dict(shaped, assign=True)


class Projection(Weighted):
    """One product for several of the checkpoint's linear layers, given as names and widths."""

    def __init__(
        self,
        build: Build,
        role: str,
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
        # Four bits in the head cost more quality than anywhere else.
        kind = "q8" if (build.weights, role) == ("q4", "head") else build.weights
        stored = build.target.order, build.target.max_buffer_bytes
        matrix = Matrix(width // 2 if gate else width, inputs, kind, bool(gate), *stored)
        self.op = ops.Project(matrix, norm[1] if norm else 0.0, gate or "silu", role)
        shapes = {f"{name}.weight": (outputs, inputs) for name, outputs in parts.items()}
        self.sources["weight"] = Source({**shapes}, matrix.pack, matrix)
        self._names = shard_names("weight", len(matrix.shards))
        for name, tiles in zip(self._names, matrix.shards, strict=True):
            shard = torch.empty(len(tiles), matrix.tile_words, dtype=torch.int32, device="meta")
            self.register_buffer(name, shard)
        if norm:
            source = Source({f"{norm[0]}.weight": (inputs,)}, Tensor.float)
            self.declare("norm", (inputs,), source)
        if bias:
            source = Source({f"{name}.bias": (n,) for name, n in parts.items()}, Tensor.float)
            self.declare("bias", (width,), source)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, added: Tensor | None = None
    ) -> Tensor:
        norm, bias = getattr(self, "norm", None), getattr(self, "bias", None)
        return self.op(x, norm, bias, added, residual, *self.shards)

    def look_up(self, tokens: Tensor, previous: Tensor) -> Tensor:
        return ops.Embed(self.op.matrix)(tokens, previous, *self.shards)

    @property
    def shards(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._names]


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
        # A CPU keeps each page in one piece of memory. A GPU's buffers are limited in size.
        self.per_buffer = num_layers if build.target.isa else 1
        sizes = (min(self.per_buffer, left) for left in range(num_layers, 0, -self.per_buffer))
        shape = num_kv_heads, head_dim, build.page_size, build.kv, build.target.order
        self.pagings = [ops.Paging(size, *shape) for size in sizes]
        source = Source({}, partial(rotary.angles, frequencies, build.max_context))
        self.declare("angles", (build.max_context, head_dim), source)

    def forward(self, qkv: Tensor, step: Step, layer: int, window: int = 0) -> Tensor:
        index, layer = divmod(layer, self.per_buffer)
        shape = self.pagings[index], self.num_heads, step.one_token_rows
        q, cache = ops.RotateAndStore(*shape)(qkv, step.cache[index], step.rows, layer, self.angles)
        out, step.cache[index] = ops.Attend(*shape, window)(q, cache, step.rows, layer)
        return out
