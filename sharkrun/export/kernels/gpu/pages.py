"""Reads one KV head's keys and values on a GPU, as operands of the matrix unit.

The summed axis is contiguous in both, so that a thread loads up to 16 bytes at once. Quantised
pages are multiplied by their scales as they are loaded.

    a page's keys     [slot][dim]
    a page's values   [dim][slot]
"""

import math
from typing import NamedTuple

from sharkrun.export.kernels.common.paged import PagedSequence
from sharkrun.export.kernels.dsl.memory import View
from sharkrun.export.kernels.dsl.values import F32, I32, Size, Value
from sharkrun.export.kernels.gpu.matrix import MatrixUnit, Words, join_halves
from sharkrun.export.ops import Paging


def operand_type(paging: Paging) -> str:
    """Gives the float type in which a matrix instruction takes a cache's keys and values."""
    return "f16" if paging.is_quantised else paging.kind


class Key(NamedTuple):
    dims: View
    scale: Value | None


class _Valid(NamedTuple):
    """The range of a load's elements that count. The others become zeros. None is no bound."""

    start: Value | None
    stop: Value | None


class PageReader:
    """Each load gives `count` consecutive elements of the summed axis."""

    def __init__(
        self, unit: MatrixUnit, sequence: PagedSequence, kv_head: Value, count: int, is_padded: bool
    ) -> None:
        """`is_padded` says whether loads of keys run past the head's last dimension."""
        self._unit = unit
        self._sequence = sequence
        self._paging = paging = sequence.paging
        self._kv_head = kv_head
        self._is_padded = is_padded
        # How many elements one aligned load can take.
        self._width = math.gcd(paging.head_dim, paging.page_size, 4 if paging.kind == "f32" else 8)
        self._count = count

    def key(self, position: Value) -> Key:
        dims = self._sequence.keys(self._kv_head, position).at(0)
        if not self._paging.is_quantised:
            return Key(dims, None)
        return Key(dims, self._sequence.key_scales(self._kv_head, position)[0])

    def load_key(self, key: Key, first_dim: Value) -> Words:
        """Loads some dimensions of one key, with zeros past its end."""
        head_dim = self._paging.head_dim
        offsets = range(0, self._count, self._width)
        dims = [(first_dim + offset).min(head_dim - self._width) for offset in offsets]
        addresses = [key.dims.address(d) for d in dims]
        valid = _Valid(None, head_dim - first_dim if self._is_padded else None)
        if key.scale is None:
            return self._load_floats(addresses, self._width, valid)
        return self._load_codes(addresses, self._width, [key.scale] * self._count, valid)

    def load_values(self, d: Value, position: Value, earliest: Value | None) -> Words:
        """Loads one dimension of some values, with zeros before `earliest` and past the end.

        The zeros matter: even a weight of 0 would pass on a NaN from an unwritten slot, or from a
        page that has left the window.
        """
        sequence = self._sequence
        d = d.min(self._paging.head_dim - 1)
        starts = [position + offset for offset in range(0, self._count, self._width)]
        runs = [sequence.values(self._kv_head, start) for start in starts]
        if self._paging.is_latent:  # Its slots are not side by side.
            width = 1
            addresses = [run.address(slot, d) for run in runs for slot in range(self._width)]
        else:
            width = self._width
            addresses = [run.address(d) for run in runs]
        first_valid = None if earliest is None else (earliest - position).to(I32)
        valid = _Valid(first_valid, (sequence.position + 1 - position).to(I32))
        if not self._paging.is_quantised:
            return self._load_floats(addresses, width, valid)
        scales = []
        for start in starts:
            run = sequence.value_scales(self._kv_head, start)
            lanes = min(self._width, 4)
            scales += self._unit.workgroup.load_run(run.buffer, run.offset, self._width, lanes)
        return self._load_codes(addresses, width, scales, valid)

    def _load_floats(self, addresses: list[Size], width: int, valid: _Valid) -> Words:
        """Loads `width` elements from each address."""
        kind = self._paging.kind
        per_word = 1 if kind == "f32" else 2
        if width < per_word:
            words = join_halves([self._sequence.cache[address] for address in addresses])
        else:
            words = self._load_words(addresses, width, per_word)
        for index, word in enumerate(words):
            low = index * per_word  # Its first element.
            high = low + per_word - 1
            if valid.stop is not None:
                word = (valid.stop > high).where(word, (valid.stop > low).where(word & 0xFFFF, 0))
            if valid.start is not None:
                high_half = (valid.start <= high).where(word & -0x10000, 0)
                word = (valid.start <= low).where(word, high_half)
            words[index] = word
        return self._unit.operands(words, kind)

    def _load_codes(
        self, addresses: list[Size], width: int, scales: list[Value], valid: _Valid
    ) -> Words:
        if width < 4:
            cache = self._sequence.cache
            codes = [cache[start + at].to(I32) for start in addresses for at in range(width)]
        else:
            words = self._load_words(addresses, width, 4)
            codes = [(word << left).shift_signed(24) for word in words for left in (24, 16, 8, 0)]
        numbers = [code.to(F32) * scale for code, scale in zip(codes, scales, strict=True)]
        if valid.stop is not None:
            numbers = [(valid.stop > at).where(each, 0.0) for at, each in enumerate(numbers)]
        if valid.start is not None:
            numbers = [(valid.start <= at).where(each, 0.0) for at, each in enumerate(numbers)]
        return self._unit.pack(numbers)

    def _load_words(self, addresses: list[Size], width: int, per_word: int) -> list[Value]:
        workgroup = self._unit.workgroup
        cache_words = workgroup.kernel.view(self._sequence.cache, I32)
        count = width // per_word
        words = []
        for address in addresses:
            words += workgroup.load_run(cache_words, address // per_word, count, count)
        return words
