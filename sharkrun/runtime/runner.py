"""Runs tasks on a bundle's compiled module, in this process."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sharkrun.errors import SharkrunError
from sharkrun.runtime import batch, host, pool
from sharkrun.runtime.bundle import VMFB, Bundle
from sharkrun.runtime.device import DRIVERS, IREE_ERRORS, Device, Module, reason
from sharkrun.runtime.disk import DiskCache
from sharkrun.runtime.options import EngineOptions
from sharkrun.runtime.selection import Outcome, Selection
from sharkrun.runtime.signature import PICKED_WIDTH
from sharkrun.runtime.tiers import DevicePages, DiskPages, Tiers
from sharkrun.scheduling import LlmTask, Load

# That device silently ends a thread's loops after 65,535 iterations in all. These stay below it.
_LLVMPIPE_VOCAB, _LLVMPIPE_CONTEXT = 65_536, 12_288


class LocalRunner:
    def __init__(self, bundle: Bundle, options: EngineOptions) -> None:
        bundle.check_version()
        bundle.check_cpu()
        manifest = self._manifest = bundle.manifest
        vmfb, weights = bundle.read(VMFB), bundle.weights()
        self._device = Device(_device_uri(bundle, options.device), options.threads)
        if self._device.is_llvmpipe and (
            manifest.vocab_size > _LLVMPIPE_VOCAB or manifest.max_context > _LLVMPIPE_CONTEXT
        ):
            raise SharkrunError(
                f"software Vulkan gives wrong results past a vocabulary of {_LLVMPIPE_VOCAB} or a "
                f"context of {_LLVMPIPE_CONTEXT}: export with --target cpu, or --max-context"
            )
        free = host.free_memory()
        self.num_pages = pool.count_pages(manifest, options.pages, options.memory_fraction, free)
        self.num_host_pages = pool.count_host_pages(manifest, options, self.num_pages, free)
        try:
            self._module = Module(self._device, vmfb, weights)
        except IREE_ERRORS as error:
            raise SharkrunError(
                f"IREE cannot load {bundle.path} ({reason(error)}): "
                f"rebuild it with `{bundle.rebuild_command}`"
            ) from error
        try:
            pages = DevicePages(self._device, bundle, self.num_pages)
        except IREE_ERRORS as error:
            raise SharkrunError(
                f"cannot allocate {self.num_pages} pages ({reason(error)}): lower --pages"
            ) from error
        self._picked = self._device.upload(np.zeros((1, PICKED_WIDTH), np.int32))
        disk = None
        if options.disk_cache is not None:
            max_bytes = int(options.disk_cache_gb * 2**30)
            pool.check_disk_cap(manifest, max_bytes)
            cache = DiskCache(Path(options.disk_cache), max_bytes)
            disk = DiskPages(cache, bundle, self._device, pages)
        self._tiers = Tiers(pages, disk)

    def prepare(
        self,
        task: LlmTask,
        selections: Sequence[Selection],
        wants_logits: bool = False,
        loaded: Callable[[Load, int], None] = lambda *_: None,
    ) -> Callable[[], Outcome]:
        """Packs a task, which may be done while another runs, and gives the call that runs it.

        There is a selection for each of the logits that the rows want. `loaded` is called from
        another thread as each load ends.
        """
        vocab_size = self._manifest.vocab_size
        arrays = batch.pack(task, selections, vocab_size) if task.rows else []

        def run() -> Outcome:
            start, selected, logits = time.monotonic(), [], None
            try:
                for transfer in task.transfers:
                    self._tiers.transfer(transfer)
                for load in task.loads:
                    assert self._tiers.disk
                    self._tiers.disk.start(load, loaded)
                if arrays:
                    picked, logits = self._call(task.entry_point, arrays, wants_logits)
                    selected = batch.unpack(picked, selections, vocab_size)
            except IREE_ERRORS as error:
                raise SharkrunError(f"the device failed to run a step: {reason(error)}") from error
            return Outcome(selected, logits, start, time.monotonic() - start)

        return run

    def close(self) -> None:
        """Waits for the pages that are on their way to the disk."""
        if self._tiers.disk:
            self._tiers.disk.close()

    def _call(
        self, entry_point: str, arrays: list[batch.Array], wants_logits: bool
    ) -> tuple[batch.Array, NDArray[np.float32] | None]:
        device = self._device
        tokens, *rest = map(device.upload, arrays)
        arguments = [tokens, self._picked, *rest, *self._tiers.device.buffers]
        self._picked, logits = self._module.call(entry_point, arguments, 2)
        picked = device.download(self._picked, np.int32)
        return picked, device.download(logits, np.float32) if wants_logits else None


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
