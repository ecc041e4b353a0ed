"""What the engine needs of a runner, and the one that runs a bundle in this process."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Protocol

from sharkrun.bundle.files import Bundle
from sharkrun.errors import SharkrunError
from sharkrun.runtime import known_answer
from sharkrun.runtime.devices.device import DeviceArray
from sharkrun.runtime.devices.gpu_memory import MemoryBudget
from sharkrun.runtime.devices.placement import place
from sharkrun.runtime.inputs import RunnerInputs, open_inputs
from sharkrun.runtime.kv_cache import sizing
from sharkrun.runtime.kv_cache.device_pages import DevicePages
from sharkrun.runtime.kv_cache.disk_pages import DiskPages, DiskTier
from sharkrun.runtime.kv_cache.tiers import Tiers
from sharkrun.runtime.lora.peft import Adapter
from sharkrun.runtime.lora.slots import AdapterSlots
from sharkrun.runtime.options import EngineOptions
from sharkrun.runtime.program.batch import TableSpec
from sharkrun.runtime.program.model import Model
from sharkrun.runtime.program.module import Module
from sharkrun.runtime.selection import Outcome, Selection
from sharkrun.scheduling import LlmTask, Load
from sharkrun.system.iree_errors import IREE_ERRORS, reason

_IF_FULL = "lower --pages, --memory-fraction or --token-budget"
_IF_FAULT = "start again, and if it recurs, check the card and update its driver"
_STEP_FAILED = "the device failed to run a step"


class RunnerLost(SharkrunError):
    """The tasks in flight are gone, and so are all pages in memory. `restart` it to go on."""


class ModelRunner(Protocol):
    """Holds a model and its KV cache, and runs the scheduler's tasks on them in order."""

    is_cpu: bool
    token_budget: int
    num_pages: int
    num_side: int  # Window pages or state slots. It is 0 for a model with neither.
    num_host_pages: int
    adapters: dict[str, str]  # From the name of each at start-up to its digest, which rows carry.
    on_loss: Callable[[], object]  # Called from another thread, after which `check` raises.

    def launch(
        self,
        task: LlmTask,
        selections: Sequence[Selection],
        wants_logits: bool = ...,
        loaded: Callable[[Load, int], None] = ...,
    ) -> Callable[[], Outcome]:
        """Queues a task behind those in flight, and returns the call that waits for it, once.

        There is a selection for each of the logits that the rows want. `loaded` is called from
        another thread as each load ends.
        """

    def add_adapter(self, adapter: Adapter) -> None:
        """Lets later tasks use an adapter. If it raises, the runner is as it was, or is lost."""

    def remove_adapter(self, digest: str) -> None:
        """Forgets an adapter that no later task will use."""

    def check(self) -> None:
        """Raises `RunnerLost` if the runner has been lost."""

    def restart(self) -> None:
        """Brings a lost runner back, with the same sizes and no pages in memory."""

    def interrupt(self) -> None:
        """Kills, from now on, any worker that keeps us waiting. Any thread may call it."""

    def close(self) -> None:
        """Waits for the pages that are on their way to the disk."""


class LocalRunner:
    """The `ModelRunner` that runs a bundle in this process."""

    def __init__(
        self, bundle: Bundle, options: EngineOptions, inputs: RunnerInputs | None = None
    ) -> None:
        """A worker passes the inputs that its parent has read."""
        self.on_loss: Callable[[], object] = lambda: None
        self._bundle = bundle
        self._options = options
        with ExitStack() as resources:
            # 1. Read the files.
            inputs = inputs or resources.enter_context(open_inputs(bundle, options))
            self._weights = inputs.weights
            adapters = inputs.adapters
            self.adapters = {name: adapter.digest for name, adapter in adapters.items()}

            # 2. Open the devices. From here on, `memories` is what they have left.
            self._devices, memories, self._identity = place(bundle, options, inputs.host_free)
            self.is_cpu = self._devices[0].is_cpu

            # 3. Set aside the adapters' slots, and refuse what cannot fit before the slow part.
            self._slots = None
            before_slots = memories
            if adapters:
                self._slots = self._allocate_slots(list(adapters.values()), memories)
                memories = [self._slots.subtract_from(memory) for memory in memories]
            manifest = bundle.manifest
            self.token_budget = sizing.token_budget(manifest, options.token_budget, memories[0])
            options = replace(options, token_budget=self.token_budget)  # Windows depend on it.
            sizing.count_pages(manifest, options, *memories)

            # 4. Load the model and test it.
            self.model = self._load_model(inputs.vmfb)
            resources.callback(self.model.close)
            self._check_weights()
            if not self.is_cpu:  # A GPU now has its own copy.
                self._weights.close()
            self._check_known_answer()

            # 5. Give the memory that steps do not need to the KV cache.
            slot_bytes = [a.free - b.free for a, b in zip(before_slots, memories, strict=True)]
            if not self.is_cpu:
                memories = self._reserve_workspace(memories)
            self.num_pages = sizing.count_pages(manifest, options, *memories)
            sizing.check_window_pages(manifest, options, self.num_pages)
            self.num_side = sizing.count_side(manifest, options, self.num_pages, *memories)
            self.num_host_pages = self._count_host_pages(memories, inputs.host_free)
            self._tiers = self._allocate_kv_cache(inputs.disk)
            self._room_for_slots = list(map(self._left_for_slots, memories, slot_bytes))
            adapters.clear()  # The slots have them, and free each when it is removed.
            self._resources = resources.pop_all()

    def launch(
        self,
        task: LlmTask,
        selections: Sequence[Selection],
        wants_logits: bool = False,
        loaded: Callable[[Load, int], None] = lambda *_: None,
    ) -> Callable[[], Outcome]:
        self.check()
        try:
            slots = self._load_adapters(task, self._slots) if self._slots else None
            if task.transfers or task.loads:
                self._move_pages(task, loaded)
            wait = self.model.launch(task, selections, slots, wants_logits)
        except IREE_ERRORS as error:
            raise self._explain(error, _STEP_FAILED) from error
        return partial(self._finish, wait)

    def add_adapter(self, adapter: Adapter) -> None:
        if self._slots and self._slots.try_to_add(adapter):
            return
        held = self._slots.adapters if self._slots else []
        slots = self._allocate_slots([*held, adapter], self._room_for_slots)
        with self._explained(_STEP_FAILED):
            self.model.synchronize()  # A step in flight may still be reading the old slots.
        self._slots = slots
        self.model.attach(self._tiers.device.buffers, slots.buffers)

    def remove_adapter(self, digest: str) -> None:
        assert self._slots
        self._slots.remove(digest)

    def check(self) -> None:
        if self.is_cpu:
            self._check_weights()

    def restart(self) -> None:
        """Goes on if the weights prove to be the same. Stale pages are overwritten before use."""
        self.model.synchronize()
        if self._tiers.disk:
            self._tiers.disk.wait_for_loads()
        if self.model.tower:
            self.model.tower.features.clear()
        self._weights.verify()

    def interrupt(self) -> None:
        """Does nothing: there is no worker."""

    def close(self) -> None:
        with self._resources:
            with suppress(*IREE_ERRORS):
                self.model.synchronize()
            if self._tiers.disk:
                self._tiers.disk.close()

    def _check_weights(self) -> None:
        if self._weights.may_have_changed:
            raise RunnerLost(f"{self._weights.path} may have been written to")

    # The parts of `launch`

    def _load_adapters(self, task: LlmTask, slots: AdapterSlots) -> dict[str, int]:
        """Puts the task's adapters on the device, and returns the slot of each."""
        assigned = slots.assign(row.adapter for row in task.rows if row.adapter is not None)
        if not slots.are_filled(assigned):
            self.model.synchronize()  # A step in flight may still be reading the slots.
            slots.fill(assigned)
        return assigned

    def _move_pages(self, task: LlmTask, loaded: Callable[[Load, int], None]) -> None:
        self.model.synchronize()  # A step in flight may still be writing to them.
        self.check()  # Pages from other weights must never reach the disk.
        self._tiers.transfer(task.transfers)
        for load in task.loads:
            if self._tiers.disk:
                self._tiers.disk.start_load(load, loaded)
            else:  # It was given up at a restart.
                loaded(load, 0)

    def _finish(self, wait: Callable[[], Outcome]) -> Outcome:
        try:
            outcome = wait()
        except IREE_ERRORS as error:
            raise self._explain(error, _STEP_FAILED) from error
        self.check()
        return outcome

    # The stages of `__init__`

    def _allocate_slots(
        self, adapters: list[Adapter], memories: list[MemoryBudget]
    ) -> AdapterSlots:
        max_slots = self._options.max_adapters
        element = self._bundle.manifest.adapter_kind
        with self._explained("cannot allocate the adapters' slots", if_full="lower --max-adapters"):
            return AdapterSlots(self._devices, adapters, max_slots, element, memories)

    def _load_model(self, vmfb: bytes) -> Model:
        weights = self._bundle.map_weights(self._weights)
        manifest = self._bundle.manifest
        first, *peers = self._devices
        with self._explained_as_bad_bundle():
            module = Module(first, vmfb, weights, *peers)
            return Model(module, TableSpec.of(manifest), manifest.page_size, manifest.decode_tokens)

    def _check_known_answer(self) -> None:
        with self._explained_as_bad_bundle():
            known_answer.check_once(self._bundle, self._devices, self.model, self._identity)

    def _reserve_workspace(self, memories: list[MemoryBudget]) -> list[MemoryBudget]:
        """Allocates for a GPU's largest step, and returns the memory left for the KV cache."""
        manifest = self._bundle.manifest
        problem = f"cannot allocate a step of {self.token_budget} tokens"
        with self._explained(
            problem, if_full="lower --token-budget, or export with a smaller --max-context"
        ):
            pages = DevicePages(self._devices, manifest, num_pages=1, num_side=1)
            self.model.attach(pages.buffers, self._slot_buffers())
            num_tokens = self.token_budget + manifest.image_block
            sizes = self.model.reserve(num_tokens, manifest.max_context, bool(self._slots))
        return [sizing.after_workspace(memory, sizes) for memory in memories]

    def _count_host_pages(self, memories: list[MemoryBudget], host_free: int) -> int:
        manifest = self._bundle.manifest
        for memory in memories:
            if memory.is_host:  # The weights and the device's pages come out of it too.
                host_free = sizing.free_after_pools(manifest, memory, self.num_pages, self.num_side)
        return sizing.count_host_pages(
            manifest, self._options, self.num_pages, self.num_side, host_free
        )

    def _left_for_slots(self, memory: MemoryBudget, slot_bytes: int) -> MemoryBudget:
        """Returns what adapters' slots may take of a memory, so that a restart will fit too."""
        manifest = self._bundle.manifest
        free = sizing.free_after_pools(manifest, memory, self.num_pages, self.num_side)
        if memory.is_host:
            free -= sizing.host_pool_bytes(
                manifest, self.num_host_pages, self.num_pages, self.num_side
            )
        return memory._replace(free=max(free + slot_bytes, 0))

    def _allocate_kv_cache(self, disk: DiskTier | None) -> Tiers:
        with self._explained(f"cannot allocate {self.num_pages} pages", "lower --pages"):
            pages = DevicePages(self._devices, self._bundle.manifest, self.num_pages, self.num_side)
        self.model.attach(pages.buffers, self._slot_buffers())
        if disk is None:
            return Tiers(pages, disk=None)
        return Tiers(pages, DiskPages(disk, self._bundle.manifest, self._identity, pages))

    def _slot_buffers(self) -> list[DeviceArray]:
        return self._slots.buffers if self._slots else []

    # Errors

    def _explained_as_bad_bundle(self) -> AbstractContextManager[None]:
        return self._explained(
            f"IREE cannot load {self._bundle.path}",
            f"rebuild it with `{self._bundle.rebuild_command}`",
            if_full="export with smaller --weights",
        )

    @contextmanager
    def _explained(self, problem: str, remedy: str = "", if_full: str = _IF_FULL) -> Iterator[None]:
        try:
            yield
        except IREE_ERRORS as error:
            raise self._explain(error, problem, remedy, if_full) from error

    def _explain(
        self, error: Exception, problem: str, remedy: str = "", if_full: str = _IF_FULL
    ) -> SharkrunError:
        """Turns an error of IREE's into ours. `if_full` is the remedy for a lack of memory."""
        for device in self._devices:
            if fault := device.fault():
                return SharkrunError(f"the card {device.uri} has failed ({fault}): {_IF_FAULT}")
        if "RESOURCE_EXHAUSTED" in str(error):
            remedy = f"free some memory, or {if_full}"
        message = f"{problem} ({reason(error)})"
        return SharkrunError(f"{message}: {remedy}" if remedy else message)
