"""Finds a token's sequence, its position, and its keys and values in the paged KV cache.

A call's tokens are concatenated, sequence after sequence. Each sequence has one row in `rows`, or
in `decode` one for each of its tokens:

    rows[row] = [offset of its first token in the call, that token's position, page table ...]

Position p of a sequence is in slot `p % page_size` of page `page_table[p // page_size]`, and

    cache[page][layer][KV head] = [keys, values]

                keys          values
    on a CPU    [dim][slot]   [slot][dim]
    on a GPU    [slot][dim]   [dim][slot]

On a GPU each layer has a buffer of its own, so the layer axis has length 1. In a quantised cache,
a head's keys are followed by their scales, and so are its values. A latent cache has only keys.

Every number that is read from `rows` is clamped, so that no input can reach outside the cache.
"""

from collections.abc import Callable

from sharkrun.bundle.signature import MAX_TOKENS, Row
from sharkrun.export.kernels.dsl.dispatch import Kernel
from sharkrun.export.kernels.dsl.memory import Buffer, View
from sharkrun.export.kernels.dsl.values import F32, INDEX, Size, Value, ceil_div
from sharkrun.export.kernels.dsl.workgroup import Workgroup
from sharkrun.export.ops import Attend, CacheOp
from sharkrun.export.ops.attention import MAX_CODE, SMALLEST_RANGE

_KEYS, _VALUES = 0, 1


class PagedSequence:
    """One sequence's keys and values in one layer, from its start up to `position`."""

    def __init__(
        self, op: CacheOp, cache: Buffer, rows: Buffer, layer: Value, row: Value, position: Value
    ) -> None:
        self.cache = cache
        self.position = position
        self.paging = op.paging
        self._layer = layer
        self._values_part = _KEYS if op.paging.is_latent else _VALUES
        self._page_table = rows.by_rows().at(row).starting_at(Row.PAGES)

    def page_of(self, position: Value) -> Value:
        """Loads a position's entry in the page table, which is not yet clamped."""
        # Tiles run past the sequence's end. Such positions get the last page, which always exists.
        return self._page_table[position.min(self.position) // self.paging.page_size]

    def keys(self, kv_head: Size, position: Value, page: Value | None = None) -> View:
        """Returns a page's keys, with this position as slot 0. The axes are in memory order.

        `page` is `page_of(position)`, for a kernel that has loaded that ahead of time.
        """
        return self._view(kv_head, position, _KEYS, page)

    def values(self, kv_head: Size, position: Value, page: Value | None = None) -> View:
        """Returns a page's values, as `keys` does its keys."""
        return self._view(kv_head, position, self._values_part, page)

    def key_scales(self, kv_head: Size, position: Value) -> View:
        """Returns the f32 scales of a page's quantised keys, with this position as slot 0."""
        return self._scales(kv_head, position, _KEYS)

    def value_scales(self, kv_head: Size, position: Value) -> View:
        return self._scales(kv_head, position, self._values_part)

    def _scales(self, kv_head: Size, position: Value, part: int) -> View:
        kernel = self.cache.code
        assert isinstance(kernel, Kernel)
        start = (self._start(kv_head, self.page_of(position), part) + self.paging.scales_start) // 4
        floats = kernel.view(self.cache, F32)
        return floats.strided(start + position % self.paging.page_size, slot=1)

    def _view(self, kv_head: Size, position: Value, part: int, page: Value | None) -> View:
        strides = self.paging.strides[part]
        start = self._start(kv_head, self.page_of(position) if page is None else page, part)
        start += position % self.paging.page_size * strides.slot
        if self.paging.order == ("cpu" if part == _KEYS else "gpu"):
            return self.cache.strided(start, dim=strides.dim, slot=1)
        return self.cache.strided(start, slot=strides.slot, dim=1)

    def _start(self, kv_head: Size, page: Value, part: int) -> Size:
        """Returns where a head's keys or values start on a page."""
        paging = self.paging
        page = page.clamp(0, self.cache.size(0) - 1).to(INDEX)
        heads = self.cache.shaped(
            page * paging.page_elements,
            layer=paging.num_layers,
            kv_head=paging.num_kv_heads,
            part=paging.num_parts,
            element=paging.keys_size,
        )
        return heads.address(self._layer, kv_head, part)


def cache_scale(largest: Value) -> Value:
    """Returns the scale of a quantised key or value, given its largest magnitude."""
    return largest.max(SMALLEST_RANGE) * (1 / MAX_CODE)


def locate(
    workgroup: Workgroup, op: CacheOp, token: Value, cache: Buffer, rows: Buffer, layer: Value
) -> PagedSequence:
    """Returns a token's sequence, up to and including that token."""
    row = token.min(rows.size(0) - 1) if op.one_token_rows else row_of(workgroup, rows, token)
    return PagedSequence(op, cache, rows, layer, row, cache_position(op, rows, row, token))


def row_of(workgroup: Workgroup, rows: Buffer, token: Value) -> Value:
    """Returns the row that a token of the call belongs to."""
    return find_row(workgroup, rows, lambda row: rows.by_rows()[row, Row.OFFSET], token)


def find_row(
    workgroup: Workgroup, rows: Buffer, key: Callable[[Value], Value], goal: Value
) -> Value:
    """Returns the last row whose key is at most `goal`. Keys must ascend.

    All the workgroup's lanes must call it together, with the same goal. It finds the row's number
    digit by digit, trying as many values of a digit at once as the device can.
    """
    kernel = workgroup.kernel
    last_row = rows.size(0) - 1
    digit_bits = workgroup.search_bits
    num_digits = ceil_div(MAX_TOKENS.bit_length(), digit_bits)
    row = kernel.variable(0, INDEX)
    with kernel.loop(0, num_digits) as digit:
        stride = 1 << (num_digits - 1 - digit) * digit_bits

        def is_reached(value: Size) -> Value:
            return key((row + stride * value).min(last_row)) <= goal

        with kernel.when(stride <= last_row):
            row.set((row + stride * workgroup.last_digit(is_reached)).min(last_row))
    return row.now


def num_tiles(q: Buffer, rows: Buffer, tile_size: int, queries_per_token: int) -> Value:
    """Counts prefill's tiles of queries. None spans two sequences, so each adds one."""
    return q.size(0) * queries_per_token // tile_size + rows.size(0)


def find_tile(
    workgroup: Workgroup,
    q: Buffer,
    rows: Buffer,
    index: Value,
    tile_size: int,
    queries_per_token: int,
) -> tuple[Value, Value, Value]:
    """Returns a prefill tile's row, first query and number of queries: 0 or less if it is spare."""
    num_tokens = q.size(0)
    num_rows = rows.size(0)

    def first_token(row: Value) -> Value:
        return rows.by_rows()[row, Row.OFFSET].clamp(0, num_tokens)

    def first_tile(row: Value) -> Value:
        # This needs no prefix sum. It leaves each row enough tiles, and at most one to spare.
        return first_token(row) * queries_per_token // tile_size + row

    row = find_row(workgroup, rows, first_tile, index)
    stop_token = (row + 1 < num_rows).where(first_token((row + 1).min(num_rows - 1)), num_tokens)
    first_query = first_token(row) * queries_per_token
    first_query += (index - first_tile(row)).max(0) * tile_size
    return row, first_query, (stop_token * queries_per_token - first_query).min(tile_size)


def position_of(rows: Buffer, row: Value, token: Value) -> Value:
    """Returns a token's position in its sequence, as an i32 that is not yet clamped."""
    start = rows.by_rows()[row, Row.START]
    offset = rows.by_rows()[row, Row.OFFSET]
    return start + token - offset


def cache_position(op: CacheOp, rows: Buffer, row: Value, token: Value) -> Value:
    """Returns a token's position, clamped to those that the page table covers."""
    return position_of(rows, row, token).clamp(0, num_slots(op, rows) - 1).to(INDEX)


def num_slots(op: CacheOp, rows: Buffer) -> Value:
    """Returns how many positions a page table of this call covers."""
    return (rows.size(1) - Row.PAGES) * op.paging.page_size


def last_visible(op: Attend, rows: Buffer, row: Value, position: Value) -> Value:
    """Returns the last position that a query attends to: its own, or the last of its image."""
    if not op.sees_ahead:
        return position
    horizon = rows.by_rows()[row, rows.size(1) - 1].clamp(0, num_slots(op, rows) - 1)
    return position.max(horizon.to(position.type))


def first_visible(position: Value, window: int) -> Value:
    """Returns the earliest position that a query attends to. A window of 0 has no limit."""
    if not window:
        return position.code.constant(0, position.type)
    return (position - (window - 1)).max(0)
