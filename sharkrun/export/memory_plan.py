"""Works out the memory that a model needs before it is exported, and whether this machine has it.

The model is built on the meta device, and described by the manifest that its bundle would have.
The runtime's own sizing then answers for that manifest.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from sharkrun.bundle.files import VMFB, WEIGHTS
from sharkrun.bundle.manifest import FileRecord, KnownAnswer, Manifest
from sharkrun.errors import SharkrunError
from sharkrun.export.assemble import ModelSource, make_manifest, resolve_settings
from sharkrun.export.checkpoint.preview import needs_download
from sharkrun.export.compiler.target_names import parse_target
from sharkrun.export.config import Config
from sharkrun.export.models import build_model
from sharkrun.export.nn.linear import Projection
from sharkrun.export.options import DEFAULTS, ExportOptions
from sharkrun.export.source import outline
from sharkrun.runtime.devices import gpu_memory, gpus
from sharkrun.runtime.devices.gpu_memory import MemoryBudget
from sharkrun.runtime.kv_cache import sizing
from sharkrun.runtime.options import EngineOptions
from sharkrun.scheduling.window_cache import WindowShape
from sharkrun.system import host

USEFUL_CONTEXT = 4096  # The tokens that have to fit, unless --max-context says how many.
_PROCESS_BYTES = 80 << 20  # Python, the libraries and a tokenizer, as measured.
_STATES_A_SEQUENCE = 2  # The live one and a snapshot.
_ACTIVATION_COPIES = 2  # Of the widest projection's inputs and outputs, that a step has at once.
_PLENTY = 2**60
_log = logging.getLogger("sharkrun")


@dataclass(frozen=True)
class MemoryPlan:
    """What a model takes, in bytes on all its devices together, and what there is room for."""

    model: str
    target: str
    weights: str
    kv: str
    max_context: int
    weight_bytes: int
    working_bytes: int  # Activations, a vision tower's too, and on a CPU the process itself.
    bytes_per_1000_tokens: int
    bytes_per_sequence: int  # Recurrent states, or a whole window of the window layers.
    context: int  # The length of the one sequence that has to fit.
    total_bytes: int  # With that sequence.
    device: str  # Whose memory it is measured against, or why there is none.
    free_bytes: int | None = None  # These are None without a device.
    fits: bool | None = None
    default_tokens: int | None = None  # In the KV cache that an engine would allocate.
    most_tokens: int | None = None  # Likewise, with --memory-fraction 1.
    advice: tuple[str, ...] = ()

    @property
    def verdict(self) -> str:
        need = f"needs {show_bytes(self.total_bytes)} with {self.context:,} tokens of context"
        if self.free_bytes is None:
            return f"{self.model} {need}. Whether it fits is not known: {self.device}"
        outcome = "fits" if self.fits else "does not fit"
        free = show_bytes(self.free_bytes)
        return f"{self.model} {outcome}: it {need}, and {free} are free on {self.device}"


@dataclass(frozen=True)
class _Hardware:
    name: str
    memories: list[MemoryBudget]  # Empty if this machine has no such device.


def plan_memory(options: ExportOptions, free_bytes: int | None = None) -> MemoryPlan:
    """Plans for this machine, or for devices that each have `free_bytes`."""
    options = options.over(DEFAULTS)
    model = str(options.model)
    if model.endswith(VMFB):
        raise SharkrunError(f"{model} is a bundle: name its model, or use `sharkrun inspect`")
    options = replace(options, target=str(parse_target(str(options.target))))
    source = outline(model, options)
    hardware = _find_hardware(options, free_bytes)
    plan = _plan(source, hardware)
    return replace(plan, advice=tuple(_advise(plan, source, hardware)))


def warn_before_download(options: ExportOptions) -> None:
    """Logs a warning if a model that has yet to be downloaded would not fit this machine."""
    with suppress(SharkrunError):  # The export meets whatever is wrong, and reports it.
        if needs_download(str(options.model), options.revision):
            plan = plan_memory(options)
            if plan.fits is False:
                _log.warning("Warning: %s", ". ".join([plan.verdict, *plan.advice]))


def show_bytes(count: float) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count / 2**10:.1f} KiB"


def _find_hardware(options: ExportOptions, free_bytes: int | None) -> _Hardware:
    target = parse_target(str(options.target))
    ranks = range(options.tensor_parallel or 1)
    if target.isa:
        name = "a machine of that size" if free_bytes else "this machine"
        return _Hardware(name, [MemoryBudget(free_bytes or host.free_memory())])
    if free_bytes:
        card = MemoryBudget(free_bytes, is_host=False)
        if target.max_buffer_bytes:
            card = card._replace(max_buffer=target.max_buffer_bytes)
        name = f"{len(ranks)} such cards" if len(ranks) > 1 else "such a card"
        return _Hardware(name, [card._replace(devices=[rank]) for rank in ranks])
    cards: list[gpus.Gpu] = []
    try:
        for _ in ranks:
            cards.append(gpus.choose(str(target), None, {card.index for card in cards}))
        memories = [gpu_memory.budget(cards[rank])._replace(devices=[rank]) for rank in ranks]
    except SharkrunError as error:
        return _Hardware(str(error), [])
    return _Hardware(" and ".join(card.name for card in cards), memories)


def _describe(source: ModelSource) -> tuple[Manifest, int]:
    """Returns the manifest that the bundle would have, and a token's bytes of activations."""
    target = parse_target(str(source.options.target))
    target = replace(target, num_devices=source.options.tensor_parallel or 1)
    model = build_model(Config(source.config), resolve_settings(source, target))
    manifest = make_manifest(
        Path(os.devnull, "unwritten.vmfb"), source, model, KnownAnswer([], [], [])
    )
    weights = FileRecord(sum(map(model.weight_bytes, range(target.num_devices))), sha256="")
    widths = (
        each.experts_per_token * (segment.matrix.inputs + segment.matrix.outputs)
        for each in model.model.layers.modules()
        if isinstance(each, Projection) and each.is_multiplied
        for segment in each.segments
    )
    return replace(manifest, files={WEIGHTS: weights}), 4 * _ACTIVATION_COPIES * max(widths)


def _plan(source: ModelSource, hardware: _Hardware) -> MemoryPlan:
    manifest, activation_bytes = _describe(source)
    is_cpu = manifest.cpu_architecture is not None
    ranks = range(manifest.num_devices)
    try:
        budget = sizing.token_budget(manifest, None, hardware.memories[0])
    except (IndexError, SharkrunError):  # There is no device, or the weights alone overfill it.
        budget = sizing.token_budget(manifest, None, MemoryBudget(_PLENTY, is_host=is_cpu))

    workspaces = [sizing.largest_step(manifest, budget) * activation_bytes for _ in ranks]
    workspaces[0] += sizing.tower_bytes(manifest)
    if is_cpu:
        workspaces[0] += _PROCESS_BYTES + sizing.feature_bytes(manifest)
    else:
        workspaces[0] += sizing.gpu_logit_bytes(manifest, budget)

    def after_working(memory: MemoryBudget) -> MemoryBudget:
        if is_cpu:
            return memory._replace(free=memory.free - sum(workspaces))
        return sizing.after_workspace(memory, workspaces)

    memories = hardware.memories or [MemoryBudget(0, devices=[rank]) for rank in ranks]
    left = [after_working(memory) for memory in memories]
    working_bytes = sum(each.free for each in memories) - sum(each.free for each in left)

    context = source.options.max_context or min(manifest.max_context, USEFUL_CONTEXT)
    num_pages = -(-context // manifest.page_size)
    longest = -(-manifest.max_context // manifest.page_size)
    side_rows = _side_rows(manifest, num_pages, budget)
    cache_bytes = num_pages * sizing.page_bytes(manifest) + side_rows * sizing.side_bytes(manifest)
    weight_bytes = sizing.weight_bytes(manifest, ranks)
    plan = MemoryPlan(
        model=source.name,
        target=manifest.target,
        weights=manifest.weights,
        kv=manifest.kv,
        max_context=manifest.max_context,
        weight_bytes=weight_bytes,
        working_bytes=working_bytes,
        bytes_per_1000_tokens=1000 * sizing.page_bytes(manifest) // manifest.page_size,
        bytes_per_sequence=_side_rows(manifest, longest, budget) * sizing.side_bytes(manifest),
        context=context,
        total_bytes=weight_bytes + working_bytes + cache_bytes,
        device=hardware.name,
    )
    if not hardware.memories:
        return plan
    free_bytes = sum(memory.free for memory in memories)
    if manifest.is_encoder:  # It has no cache.
        return replace(plan, free_bytes=free_bytes, fits=plan.total_bytes <= free_bytes)
    default = EngineOptions(token_budget=budget)
    # The smallest side pool leaves the most room for the one sequence.
    least = replace(default, window_pages=side_rows or None, state_slots=side_rows or None)
    most_tokens = _pool_tokens(manifest, replace(least, memory_fraction=1), left)
    return replace(
        plan,
        free_bytes=free_bytes,
        fits=most_tokens >= context,
        default_tokens=_pool_tokens(manifest, default, left),
        most_tokens=most_tokens,
    )


def _side_rows(manifest: Manifest, num_pages: int, token_budget: int) -> int:
    """Counts the window pages or state slots that a sequence of so many pages needs."""
    if manifest.window:
        num_tokens = token_budget + manifest.image_block
        shape = WindowShape.of(manifest.window, manifest.page_size, num_tokens)
        return shape.least_pool(num_pages)
    return _STATES_A_SEQUENCE if manifest.has_state else 0


def _pool_tokens(manifest: Manifest, options: EngineOptions, memories: list[MemoryBudget]) -> int:
    try:
        return sizing.count_pages(manifest, options, *memories) * manifest.page_size
    except SharkrunError:  # There is no room for one page.
        return 0


def _advise(plan: MemoryPlan, source: ModelSource, hardware: _Hardware) -> Iterator[str]:
    if plan.fits is None:
        yield "Give --memory-gb to plan for a card that this machine does not have"
    elif plan.most_tokens is None or plan.default_tokens is None:  # It is an encoder.
        yield from () if plan.fits else _smaller_formats(source, hardware)
    elif plan.fits:
        if plan.default_tokens < min(plan.max_context, plan.most_tokens):
            yield "For a longer sequence than the default cache holds, raise --memory-fraction"
    else:
        remedies = [*_smaller_formats(source, hardware)]
        if shorter := min(plan.most_tokens, plan.max_context):
            remedies.append(f"It fits with --max-context {shorter} and --memory-fraction 1")
        yield from remedies
        if not remedies:
            others = ", --tensor-parallel over more cards" if "cpu" not in plan.target else ""
            yield f"No setting makes it fit: it takes more memory{others} or a smaller model"


def _smaller_formats(source: ModelSource, hardware: _Hardware) -> Iterator[str]:
    """Yields the change that fits and loses the least precision, if there is one."""
    for weights in (None, "q8", "q4"):
        for kv in (None, "q8"):
            flags = {"weights": weights, "kv": kv}
            if not (changes := {name: value for name, value in flags.items() if value}):
                continue
            changed = replace(source, options=replace(source.options, kv=kv or source.options.kv))
            if weights:
                changed = replace(changed, weights=weights, layer_formats={})
            with suppress(SharkrunError):  # Not every model takes every format.
                if (plan := _plan(changed, hardware)).fits:
                    given = " ".join(f"--{name} {value}" for name, value in changes.items())
                    yield f"It fits with {given}, in {show_bytes(plan.total_bytes)}"
                    return
