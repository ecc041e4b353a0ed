"""Reads one KV head's keys and values on a CPU, whatever the page size and the element type.

a page's keys     [dim][slot]    one load has a dimension of several positions
a page's values   [slot][dim]    one load has several dimensions of a position

A latent page has only keys, which are transposed in scratch memory to be read as values.
"""

import math
from collections.abc import Sequence

from sharkrun.bundle.signature import SPAN
from sharkrun.export.kernels.common.paged import PagedSequence
from sharkrun.export.kernels.cpu.workgroup import LANES, CpuWorkgroup
from sharkrun.export.kernels.dsl.values import F32, INDEX, Size, Value, ceil_div, concatenate

LINE_BYTES = 64
_LINES_AT_ONCE = 4  # That share a look at the page table, when prefetching.


def page_run(sequence: PagedSequence) -> int:
    """An aligned run of this many positions always lies on one page."""
    return math.gcd(sequence.paging.page_size, LANES)


class KeyRun:
    """The keys of consecutive positions, from a multiple of 16 on."""

    def __init__(
        self,
        workgroup: CpuWorkgroup,
        sequence: PagedSequence,
        kv_head: Value,
        start: Value,
        length: int,
    ) -> None:
        self._workgroup = workgroup
        self._paging = sequence.paging
        self._page_run = page_run(sequence)
        starts = [start + offset for offset in range(0, length, self._page_run)]
        self._keys = [sequence.keys(kv_head, each) for each in starts]
        if self._paging.is_quantised:
            self._scales = [sequence.key_scales(kv_head, each) for each in starts]

    def load(self, d: Size, offset: int, lanes: int) -> Value:
        """Loads dimension `d` of some positions as f32. Quantised keys still need `scaled`."""
        pieces = self._pieces(offset, lanes)
        parts = [self._keys[run].load(d, slot, lanes=count) for run, slot, count in pieces]
        return self._workgroup.widen(concatenate(parts), self._paging.element)

    def prefetch(self, d: Size) -> None:
        for keys in self._keys:
            self._workgroup.prefetch(keys.buffer, keys.address(d))

    def scaled(self, x: Value, offset: int) -> Value:
        """Multiplies each lane by its position's scale, if the keys have scales."""
        if not self._paging.is_quantised:
            return x
        pieces = self._pieces(offset, x.type.lanes)
        return x * concatenate([self._scales[run].load(slot, lanes=n) for run, slot, n in pieces])

    def _pieces(self, offset: int, lanes: int) -> list[tuple[int, int, int]]:
        """Small pages take several loads. Gives each one's page run, first slot and length."""
        count = min(self._page_run, lanes)
        return [(*divmod(at, self._page_run), count) for at in range(offset, offset + lanes, count)]


class ValueRun:
    """The values of a page, from a position on."""

    def __init__(
        self, workgroup: CpuWorkgroup, sequence: PagedSequence, kv_head: Value, start: Value
    ) -> None:
        self._workgroup = workgroup
        self._paging = sequence.paging
        self._page_run = page_run(sequence)
        self._values = sequence.values(kv_head, start)
        if self._paging.is_quantised:
            self._scales = sequence.value_scales(kv_head, start)

    def prepare(self, dims: Sequence[int]) -> None:
        """Must come before loads from these dimensions on. It transposes a latent page's keys."""
        if not self._paging.is_latent:
            return
        workgroup = self._workgroup
        first = dims[0] // LANES * LANES
        width = dims[-1] // LANES * LANES + LANES - first
        scratch = workgroup.kernel.local(self._page_run * width, F32)
        self._transposed = scratch.strided(-first, slot=width, dim=1)
        with workgroup.kernel.loop(first, first + width, LANES) as start:
            by_dim = []
            for offset in range(LANES):
                d = (start + offset).min(self._paging.head_dim - 1)
                stored = self._values.load(d, 0, lanes=self._page_run)
                by_dim.append(workgroup.widen(stored, self._paging.element))
            for slot, vector in enumerate(_transpose(by_dim)):
                self._transposed[slot, start] = vector

    def load(self, slot: Size, d: int, lanes: int) -> Value:
        """Loads some dimensions of a position as f32. Lanes past the head's end are of no use."""
        workgroup = self._workgroup
        if self._paging.is_latent:
            value = self._transposed.load(slot, d, lanes=lanes)
        else:
            num_left = self._paging.head_dim - d
            mask = workgroup.lane < num_left if num_left < lanes else None
            stored = self._values.load(slot, d, lanes=lanes, mask=mask)
            value = workgroup.widen(stored, self._paging.element)
        return value * self._scales[slot] if self._paging.is_quantised else value

    def prefetch(self, slot: Size, dims: Sequence[int]) -> None:
        if self._paging.is_latent:  # They have just been read as keys.
            return
        for d in dims[:: LINE_BYTES // (LANES * self._paging.element_bytes)]:
            self._workgroup.prefetch(self._values.buffer, self._values.address(slot, d))


def _transpose(vectors: list[Value]) -> list[Value]:
    """Turns 16 vectors of n lanes into n vectors of 16, by perfect shuffles. n is a power of 2."""
    num_rows = vectors[0].type.lanes
    per_vector = LANES // num_rows
    rows = [concatenate(vectors[at : at + per_vector]) for at in range(0, LANES, per_vector)]
    for _ in range(num_rows.bit_length() - 1):
        pairs = list(zip(rows[::2], rows[1::2], strict=True))
        rows = [a.shuffle(range(odd, 2 * LANES, 2), b) for odd in (0, 1) for a, b in pairs]
    return rows


class SpanPrefetcher:
    """Prefetches a span's keys and values into the L2 cache, over so many calls of `step`."""

    def __init__(
        self,
        workgroup: CpuWorkgroup,
        sequence: PagedSequence,
        kv_head: Value,
        span_start: Value,
        num_steps: Value,
    ) -> None:
        self._kernel = workgroup.kernel
        self._sequence = sequence
        self._kv_head = kv_head
        self._span_start = span_start
        paging = sequence.paging
        self._line = LINE_BYTES // paging.element_bytes
        head_size = paging.num_parts * paging.keys_size
        self._pieces_per_page = ceil_div(head_size, _LINES_AT_ONCE * self._line)
        # A page longer than a span is long enough for the hardware's own prefetcher.
        num_pieces = SPAN // paging.page_size * self._pieces_per_page
        self._num_pieces = (span_start <= sequence.position).where(
            self._kernel.constant(num_pieces, INDEX), 0
        )
        self._pace = (self._num_pieces + num_steps - 1) // num_steps
        self._done = self._kernel.variable(0, INDEX)

    def step(self) -> None:
        sequence = self._sequence
        page_size = sequence.paging.page_size
        stop = (self._done + self._pace).min(self._num_pieces)
        with self._kernel.loop(self._done.now, stop) as piece:
            position = (self._span_start // page_size + piece // self._pieces_per_page) * page_size
            start = sequence.keys(self._kv_head, position).offset  # The values follow them.
            start += piece % self._pieces_per_page * (_LINES_AT_ONCE * self._line)
            for line in range(_LINES_AT_ONCE):
                sequence.cache.prefetch(start + line * self._line, level=2)
        self._done.set(stop)
