"""A bundle's module on a device: tasks' rows go in, and selected tokens come out."""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sharkrun.runtime import batch
from sharkrun.runtime.device import Device, DeviceArray, Module
from sharkrun.runtime.mover import Mover
from sharkrun.runtime.selection import Selected, Selection
from sharkrun.runtime.signature import ADAPTED, FEW_TOKENS, PICKED_WIDTH
from sharkrun.scheduling import LlmTask


class Packed(NamedTuple):
    entry_point: str
    arrays: list[batch.Array]
    selections: Sequence[Selection]


class Model:
    def __init__(self, device: Device, module: Module, vocab_size: int) -> None:
        self.device, self.module, self._vocab_size = device, module, vocab_size
        self.seconds = 0.0  # Spent in the module.
        self._mover = Mover(device)
        self._picked = device.upload(np.zeros((1, PICKED_WIDTH), np.int32))

    def pack(
        self, task: LlmTask, selections: Sequence[Selection], slots: Mapping[str, int] | None = None
    ) -> Packed:
        """May be called while a step runs. On a GPU, the number of tokens picks the entry point."""
        entry_point, rows = task.entry_point, task.rows
        if not self.device.is_cpu:
            is_few = sum(len(row.tokens) for row in rows) <= FEW_TOKENS
            entry_point, rows = ("decode", batch.singly(rows)) if is_few else ("prefill", rows)
        arrays = batch.pack(rows, selections, self._vocab_size)
        if slots:
            entry_point, arrays = entry_point + ADAPTED, [*arrays, batch.bands(rows, slots)]
        return Packed(entry_point, arrays, selections)

    def run(
        self, packed: Packed, buffers: Sequence[DeviceArray], wants_logits: bool = False
    ) -> tuple[list[Selected], NDArray[np.float32] | None]:
        """`buffers` are the adapters', if it was packed with slots, and then the cache's."""
        tokens, *rest = self._mover.upload(packed.arrays)
        arguments = [tokens, self._picked, *rest, *buffers]
        start = time.perf_counter()
        self._picked, logits = self.module.call(packed.entry_point, arguments, 2)
        self.seconds += time.perf_counter() - start
        picked = self._mover.download(self._picked, np.int32)
        selected = batch.unpack(picked, packed.selections, self._vocab_size)
        return selected, self._mover.download(logits, np.float32) if wants_logits else None
