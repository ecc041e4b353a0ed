"""Lays out one device's cache buffers from its mixers' cache specs."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from sharkrun.errors import SharkrunError
from sharkrun.export import ops
from sharkrun.export.nn.settings import ExportSettings
from sharkrun.scheduling.cache_specs import FULL, SHARED, STATE, WINDOW, CacheSpec, require_paged


class CacheBuffer(NamedTuple):
    layout: ops.Paging | ops.StateLayout
    pool: str  # FULL, WINDOW or STATE
    first_layer: int


class CacheLocation(NamedTuple):
    """Where one layer's keys and values are, or its state."""

    layout: ops.Paging | ops.StateLayout
    pool: str
    buffer: int  # The buffer's index in `ForwardContext.cache`.
    layer: int  # Counted within that buffer.


class CacheLayout(NamedTuple):
    buffers: list[CacheBuffer]
    locations: list[CacheLocation]  # For each layer.


def lay_out_cache(specs: Sequence[CacheSpec], settings: ExportSettings) -> CacheLayout:
    require_paged(specs)
    # A CPU keeps a page in one piece of memory, so like layers share a buffer. A GPU's buffers are
    # limited in size, so each layer has its own.
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, spec in enumerate(specs):
        if spec.kind != SHARED:
            groups[spec if settings.target.isa else index].append(index)

    buffers: list[CacheBuffer] = []
    locations = {}
    for indexes in groups.values():
        spec = specs[indexes[0]]
        layout = _layout(spec, len(indexes), settings)
        # No page ever leaves a window that is as long as the context.
        pool = FULL if spec.window >= settings.max_context else spec.kind
        for layer, index in enumerate(indexes):
            locations[index] = CacheLocation(layout, pool, len(buffers), layer)
        buffers.append(CacheBuffer(layout, pool, indexes[0]))
    if {WINDOW, STATE} <= {buffer.pool for buffer in buffers}:
        raise SharkrunError("sharkrun cannot run a model with both window and recurrent layers")
    owners = [spec.source if spec.kind == SHARED else index for index, spec in enumerate(specs)]
    return CacheLayout(buffers, [locations[owner] for owner in owners])


def _layout(
    spec: CacheSpec, num_layers: int, settings: ExportSettings
) -> ops.Paging | ops.StateLayout:
    if spec.kind == STATE:
        return ops.StateLayout(num_layers, spec.state_size)
    return ops.Paging(
        num_layers,
        spec.num_kv_heads,
        spec.head_dim,
        settings.page_size,
        settings.kv,
        settings.target.order,
        spec.is_latent,
    )
