"""What the engine needs of a runner, and the one that runs a bundle in this process."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from sharkrun.errors import SharkrunError
from sharkrun.runtime import known_answer, pool
from sharkrun.runtime.adapters import Slots, read_adapters
from sharkrun.runtime.bundle import VMFB, Bundle
from sharkrun.runtime.device import IREE_ERRORS, Module, reason
from sharkrun.runtime.disk import DiskCache
from sharkrun.runtime.model import Model
from sharkrun.runtime.options import EngineOptions
from sharkrun.runtime.placement import host_memory, place
from sharkrun.runtime.selection import Outcome, Selection
from sharkrun.runtime.tiers import DevicePages, DiskPages, Tiers
from sharkrun.scheduling import LlmTask, Load

_IF_FULL = "lower --pages, --memory-fraction or --token-budget"


class RunnerLost(SharkrunError):
    """The tasks in flight are gone, and so are all pages in memory. `restart` it to go on."""


class Runner(Protocol):
    is_cpu: bool
    token_budget: int
    num_pages: int
    num_host_pages: int
    adapters: dict[str, str]  # For each name, what rows call it: a hash of its content.
    on_loss: Callable[[], object]  # Called from another thread, after which `check` raises.

    def prepare(
        self,
        task: LlmTask,
        selections: Sequence[Selection],
        wants_logits: bool = ...,
        loaded: Callable[[Load, int], None] = ...,
    ) -> Callable[[], Outcome]:
        """Packs a task, which may be done while another runs, and gives the call that runs it.

        There is a selection for each of the logits that the rows want. `loaded` is called from
        another thread as each load ends.
        """

    def check(self) -> None: ...

    def restart(self) -> None: ...

    def close(self) -> None:
        """Waits for the pages that are on their way to the disk."""


class LocalRunner:
    def __init__(self, bundle: Bundle, options: EngineOptions) -> None:
        self.on_loss: Callable[[], object] = lambda: None
        bundle.check_version()
        bundle.check_cpu()
        manifest = bundle.manifest
        vmfb, weights = bundle.read(VMFB), bundle.weights()
        adapters = read_adapters(bundle, options) if options.lora else {}
        self.adapters = {name: adapter.digest for name, adapter in adapters.items()}
        (devices, rooms, identity), free = place(bundle, options), host_memory(options)
        device, *peers = devices
        self.is_cpu, self._slots = device.is_cpu, None
        if adapters:
            limit, kind = options.max_adapters, manifest.adapter_kind
            with _explained("cannot allocate the adapters' slots", if_full="lower --max-adapters"):
                self._slots = Slots(devices, adapters.values(), limit, kind, rooms)
            rooms = [self._slots.left_of(room) for room in rooms]
        self.token_budget = pool.token_budget(manifest, options.token_budget, rooms[0])
        self.num_pages = pool.count_pages(manifest, options, *rooms)
        for room in (room for room in rooms if room.is_host):
            free = room.free - pool.weight_bytes(manifest, room.devices)
            free -= self.num_pages * pool.page_bytes(manifest, room.devices)
        self.num_host_pages = pool.count_host_pages(manifest, options, self.num_pages, free)

        with _explained(
            f"IREE cannot load {bundle.path}",
            f"rebuild it with `{bundle.rebuild_command}`",
            "export with smaller --weights",
        ):
            self.model = Model(device, Module(device, vmfb, weights, *peers), manifest.vocab_size)
            known_answer.check_once(bundle, devices, self.model, identity)
        with _explained(f"cannot allocate {self.num_pages} pages", "lower --pages"):
            pages = DevicePages(devices, manifest, self.num_pages)
        disk = None
        if options.disk_cache is not None:
            max_bytes = int(options.disk_cache_gb * 2**30)
            pool.check_disk_cap(manifest, max_bytes)
            disk = DiskPages(
                DiskCache(Path(options.disk_cache), max_bytes), bundle, identity, pages
            )
        self._tiers = Tiers(pages, disk)

    def prepare(
        self,
        task: LlmTask,
        selections: Sequence[Selection],
        wants_logits: bool = False,
        loaded: Callable[[Load, int], None] = lambda *_: None,
    ) -> Callable[[], Outcome]:
        used = (row.adapter for row in task.rows if row.adapter is not None)
        slots = self._slots.assign(used) if self._slots else {}
        packed = self.model.pack(task, selections, slots) if task.rows else None

        def run() -> Outcome:
            start, tiers = time.monotonic(), self._tiers
            with _explained("the device failed to run a step"):
                tiers.transfer(task.transfers)
                for load in task.loads:
                    assert tiers.disk
                    tiers.disk.start(load, loaded)
                buffers = tiers.device.buffers
                if self._slots and slots:
                    self._slots.fill(slots)
                    buffers = self._slots.buffers + buffers
                results = self.model.run(packed, buffers, wants_logits) if packed else ([], None)
            return Outcome(*results, start, time.monotonic() - start)

        return run

    def check(self) -> None:
        """It cannot be lost without the process."""

    def restart(self) -> None:
        """Its pages need no clearing."""

    def close(self) -> None:
        if self._tiers.disk:
            self._tiers.disk.close()


@contextmanager
def _explained(problem: str, remedy: str = "", if_full: str = _IF_FULL) -> Iterator[None]:
    try:
        yield
    except IREE_ERRORS as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            remedy = f"free some memory, or {if_full}"
        raise SharkrunError(f"{problem} ({reason(error)}){remedy and ': '}{remedy}") from error
