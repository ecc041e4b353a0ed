"""The layout of the paged KV cache, and the ops that write it and attend to it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sharkrun.bundle.signature import CACHE_ELEMENTS, Row
from sharkrun.export.dtypes import DTYPES, FLOATS
from sharkrun.export.ops.base import Op, Shapes

MAX_CODE = 127  # In a quantised cache.
SMALLEST_RANGE = 1e-30  # Keeps the scale of an all-zero head above zero.
Slots = tuple[Tensor, Tensor]  # Some tokens' pages, and their slots on those.


class PageStrides(NamedTuple):
    """The strides of one head's keys, or of its values, within a page."""

    slot: int
    dim: int


@dataclass(frozen=True)
class Paging:
    """The layout of one cache buffer: [page][layer][KV head][keys, then values].

    A CPU's vector spans a matmul's outputs, so keys are [dim][slot] and values [slot][dim].
    A GPU's thread loads a run of the summed axis, so there it is the other way round.

    A quantised cache has codes from -127 to 127, and a scale for each token's key and for its
    value in each head. A head's codes on a page are followed by an f32 scale for each slot.

    Latent attention has no values: it reads its keys in their place.
    """

    num_layers: int
    num_kv_heads: int
    head_dim: int
    page_size: int
    kind: str  # f16, bf16, f32 or q8
    order: str = "cpu"
    is_latent: bool = False

    @property
    def num_parts(self) -> int:
        """How many of keys and values are stored."""
        return 1 if self.is_latent else 2

    @property
    def element(self) -> str:
        return CACHE_ELEMENTS[self.kind]

    @property
    def element_bytes(self) -> int:
        return DTYPES[self.element].itemsize

    @property
    def is_quantised(self) -> bool:
        return self.element not in FLOATS

    @property
    def scales_start(self) -> int:
        """Where the scales of a head's keys or values start, after their codes."""
        return _aligned(self.head_dim * self.page_size)

    @property
    def keys_size(self) -> int:
        """The number of elements in one head's keys on a page. Its values have as many."""
        if self.is_quantised:
            return self.scales_start + _aligned(self.page_size * torch.float32.itemsize)
        return self.head_dim * self.page_size

    @property
    def page_elements(self) -> int:
        return self.num_layers * self.num_kv_heads * self.num_parts * self.keys_size

    @property
    def strides(self) -> tuple[PageStrides, PageStrides]:
        """The strides of keys, and those of values."""
        by_slot = PageStrides(slot=self.head_dim, dim=1)
        by_dim = PageStrides(slot=1, dim=self.page_size)
        keys, values = (by_dim, by_slot) if self.order == "cpu" else (by_slot, by_dim)
        return keys, keys if self.is_latent else values

    def split(self, cache: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        """Returns views of a layer's keys and values, each [page, slot, KV head, dim]."""
        heads = self._heads(cache, layer)
        shape = *heads.shape[:2], self.page_size, self.head_dim
        keys, values = (
            part.as_strided(shape, (*part.stride()[:2], *strides)).transpose(1, 2)
            for part, strides in zip(heads.unbind(2), self.strides, strict=True)
        )
        return keys, values

    def scales(self, cache: Tensor, layer: int) -> tuple[Tensor, ...]:
        """Returns views of the scales of a layer's keys and values, each [page, slot, KV head]."""
        heads = self._heads(cache, layer)
        scales = heads[..., self.scales_start :].view(torch.float32)[..., : self.page_size]
        return scales.transpose(1, 3).unbind(2)

    def _heads(self, cache: Tensor, layer: int) -> Tensor:
        """Returns a view of a layer as [page, KV head, keys or values, element]."""
        stored = cache.view(len(cache), self.num_layers, -1, self.num_parts, self.keys_size)
        return stored[:, layer].expand(-1, -1, 2, -1)

    def read(self, cache: Tensor, layer: int, slots: Slots) -> list[Tensor]:
        """Returns the keys and the values in these slots, each f32 [token, KV head, dim]."""
        parts = [part[slots].float() for part in self.split(cache, layer)]
        if not self.is_quantised:
            return parts
        scales = self.scales(cache, layer)
        return [part * each[slots][..., None] for part, each in zip(parts, scales, strict=True)]

    def write(self, cache: Tensor, layer: int, slots: Slots, *keys_and_values: Tensor) -> None:
        """Rounds keys and values, and stores them. f16 saturates instead of overflowing."""
        for index, new in enumerate(keys_and_values[: self.num_parts]):
            if self.is_quantised:
                scale = new.abs().amax(-1).clamp(min=SMALLEST_RANGE) * (1 / MAX_CODE)
                self.scales(cache, layer)[index][slots] = scale
                rounded = (new / scale[..., None]).round()
            else:
                limit = torch.finfo(cache.dtype).max
                rounded = new.clamp(-limit, limit)
            self.split(cache, layer)[index][slots] = rounded.to(cache.dtype)


def _aligned(num_bytes: int) -> int:
    """Rounds a size up, to keep a GPU's 16-byte loads aligned."""
    return num_bytes + -num_bytes % 16


@dataclass(frozen=True)
class CacheOp(Op):
    """An op on the KV cache, which it takes as its second argument and returns last."""

    paging: Paging
    num_heads: int
    one_token_rows: bool  # Promises that token i is in row i, which saves kernels a search.

    passes_on = 1  # The index of the cache.

    @property
    def group_size(self) -> int:
        """The number of query heads that share a KV head."""
        return self.num_heads // self.paging.num_kv_heads

    def results(self, *arguments: Any) -> Shapes:
        return [((arguments[0].shape[0], self.num_heads * self.paging.head_dim), "f32")]


def locate_tokens(rows: Tensor, num_tokens: int) -> tuple[Tensor, Tensor]:
    """Returns each token's position in its sequence, and its sequence's page table."""
    index = torch.arange(num_tokens, device=rows.device)
    own = rows[torch.searchsorted(rows[:, Row.OFFSET].contiguous(), index, right=True) - 1]
    return own[:, Row.START] + index - own[:, Row.OFFSET], own[:, Row.PAGES :]


@dataclass(frozen=True)
class RotateAndStore(CacheOp):
    """Applies RoPE to queries and keys, caches keys and values, and returns the queries.

    `angles` is [position, cosines then sines]. Its width is the rotary dimension: any later
    dimensions of a head are not rotated. For a latent cache, `qkv` has no values.
    """

    def eager(
        self, qkv: Tensor, cache: Tensor, rows: Tensor, layer: int, angles: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        paging = self.paging
        positions, page_tables = locate_tokens(rows, len(qkv))
        heads = qkv.unflatten(1, (-1, paging.head_dim))
        rotated, values = heads.tensor_split([self.num_heads + paging.num_kv_heads], dim=1)
        if angles is not None:
            cos, sin = angles[positions, None].chunk(2, dim=2)
            low, high, rest = rotated.tensor_split([cos.shape[2], angles.shape[1]], dim=2)
            rotated = torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=2)
        keys = rotated[:, self.num_heads :]
        pages = page_tables[torch.arange(len(qkv)), positions // paging.page_size]
        paging.write(cache, layer, (pages, positions % paging.page_size), keys, values)
        return rotated[:, : self.num_heads].flatten(1), cache


@dataclass(frozen=True)
class Attend(CacheOp):
    """Causal grouped-query attention, over the last `window` positions if that is set.

    `sinks` has a logit for each head, which takes part in the softmax and has no value.
    """

    window: int = 0
    scale: float = 0.0  # Of the scores. 0 stands for head_dim ** -0.5.
    softcap: float = 0.0  # If set, a scaled score s becomes softcap * tanh(s / softcap).
    # A row's tokens see at least as far as the position in its last column. It is for an image's
    # tokens, in `prefill`. A window still reaches back from each token's own position.
    sees_ahead: bool = False

    @property
    def softmax_scale(self) -> float:
        return self.scale or self.paging.head_dim**-0.5

    def eager(
        self, q: Tensor, cache: Tensor, rows: Tensor, layer: int, sinks: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        paging = self.paging
        outputs = []
        by_sequence = q.tensor_split(rows[1:, Row.OFFSET].tolist())
        for row, own in zip(rows, by_sequence, strict=True):
            start = int(row[Row.START])
            positions = torch.arange(start, start + len(own), device=q.device)[:, None]
            earliest = max(start + 1 - self.window, 0) if self.window else 0
            seen = torch.arange(earliest, start + len(own), device=q.device)
            slots = row[Row.PAGES :][seen // paging.page_size], seen % paging.page_size
            keys, values = paging.read(cache, layer, slots)

            horizon = int(row[-1]) if self.sees_ahead else 0
            is_visible = seen <= positions.clamp(min=horizon)  # [token, position]
            if self.window:
                is_visible &= seen > positions - self.window
            queries = own.unflatten(1, (paging.num_kv_heads, -1, paging.head_dim))
            scores = torch.einsum("thgd,phd->hgtp", queries, keys) * self.softmax_scale
            if self.softcap:
                scores = (scores / self.softcap).tanh() * self.softcap
            scores = scores.masked_fill(~is_visible, -torch.inf)
            if sinks is not None:
                sink_scores = sinks.view(paging.num_kv_heads, -1, 1, 1).expand(-1, -1, len(own), 1)
                scores = torch.cat([scores, sink_scores], -1)
            weights = scores.softmax(-1)[..., : len(seen)]
            outputs.append(torch.einsum("hgtp,phd->thgd", weights, values).flatten(1))
        return torch.cat(outputs), cache


@dataclass(frozen=True)
class StoreAndAttend(Op):
    """`RotateAndStore` and then `Attend`, which some GPUs do in one kernel when they decode."""

    attend: Attend

    passes_on = 1

    @property
    def store(self) -> RotateAndStore:
        return RotateAndStore(self.attend.paging, self.attend.num_heads, self.attend.one_token_rows)

    def results(self, *arguments: Any) -> Shapes:
        return self.attend.results(*arguments)

    def eager(
        self,
        qkv: Tensor,
        cache: Tensor,
        rows: Tensor,
        layer: int,
        angles: Tensor | None,
        sinks: Tensor | None,
    ) -> Any:
        """While a model is being traced, this traces the two ops."""
        q, cache = self.store(qkv, cache, rows, layer, angles)
        return self.attend(q, cache, rows, layer, sinks)
