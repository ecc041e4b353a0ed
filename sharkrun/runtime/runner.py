"""Runs tasks on a bundle's compiled module, in this process."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sharkrun.errors import SharkrunError
from sharkrun.runtime import batch, host, pool
from sharkrun.runtime.bundle import VMFB, Bundle
from sharkrun.runtime.device import DRIVERS, IREE_ERRORS, Device, Module, reason
from sharkrun.runtime.selection import Selected, Selection
from sharkrun.runtime.signature import PICKED_WIDTH
from sharkrun.scheduling import LlmTask

# That device silently ends a thread's loops after 65,535 iterations in all. These stay below it.
_LLVMPIPE_VOCAB, _LLVMPIPE_CONTEXT = 65_536, 12_288


class LocalRunner:
    def __init__(
        self,
        bundle: Bundle,
        device: str | None = None,
        threads: int | None = None,
        pages: int | None = None,
        memory_fraction: float | None = None,
    ) -> None:
        bundle.check_version()
        bundle.check_cpu()
        manifest = self._manifest = bundle.manifest
        vmfb, weights = bundle.read(VMFB), bundle.weights()
        self._device = Device(_device_uri(bundle, device), threads)
        if self._device.is_llvmpipe and (
            manifest.vocab_size > _LLVMPIPE_VOCAB or manifest.max_context > _LLVMPIPE_CONTEXT
        ):
            raise SharkrunError(
                f"software Vulkan gives wrong results past a vocabulary of {_LLVMPIPE_VOCAB} or a "
                f"context of {_LLVMPIPE_CONTEXT}: export with --target cpu, or --max-context"
            )
        self.num_pages = pool.count_pages(manifest, pages, memory_fraction, host.free_memory())
        try:
            self._module = Module(self._device, vmfb, weights)
        except IREE_ERRORS as error:
            raise SharkrunError(
                f"IREE cannot load {bundle.path} ({reason(error)}): "
                f"rebuild it with `{bundle.rebuild_command}`"
            ) from error
        try:
            self._cache = [
                self._device.allocate((self.num_pages, buffer.page_elements), manifest.kv)
                for buffer in manifest.cache
            ]
        except IREE_ERRORS as error:
            raise SharkrunError(
                f"cannot allocate {self.num_pages} pages ({reason(error)}): lower --pages"
            ) from error
        self._picked = self._logits = self._device.upload(np.zeros((1, PICKED_WIDTH), np.int32))

    def run(self, task: LlmTask, selections: Sequence[Selection]) -> list[Selected]:
        """One selection, and one result, for each of the logits that the rows want."""
        device, vocab_size = self._device, self._manifest.vocab_size
        try:
            tokens, *rest = map(device.upload, batch.pack(task, selections, vocab_size))
            arguments = [tokens, self._picked, *rest, *self._cache]
            self._picked, self._logits = self._module.call(task.entry_point, arguments, 2)
            picked = device.download(self._picked, np.int32)
        except IREE_ERRORS as error:
            raise SharkrunError(f"the device failed to run a step: {reason(error)}") from error
        return batch.unpack(picked, selections, vocab_size)

    def logits(self) -> NDArray[np.float32]:
        """The last task's, with a row for each selection."""
        return self._device.download(self._logits, np.float32)


def _device_uri(bundle: Bundle, asked: str | None) -> str:
    target = bundle.manifest.target
    drivers = DRIVERS.get(target.partition(":")[0])
    if drivers is None:
        raise SharkrunError(f"{bundle.path} is for the unknown target {target!r}: upgrade sharkrun")
    if asked is None or (asked == "cpu" and drivers is DRIVERS["cpu"]):
        return drivers[0]
    if asked.partition(":")[0] not in drivers:
        raise SharkrunError(
            f"{bundle.path} is for {target}, and cannot run on {asked!r}: use --device "
            f"{drivers[0]}, or rebuild it with `{bundle.rebuild_command} --target ...`"
        )
    return asked
