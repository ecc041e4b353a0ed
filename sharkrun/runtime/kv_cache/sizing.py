"""Chooses and checks the sizes that memory limits: the token budget and the pools of pages.

A model with window layers or recurrent layers has a *side pool*, of window pages or state slots.
Unless its size is given, that follows from the number of full pages, and both share the memory.
"""

import bisect
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from sharkrun.bundle.files import WEIGHTS
from sharkrun.bundle.manifest import Manifest
from sharkrun.bundle.signature import MAX_DEVICES
from sharkrun.errors import SharkrunError
from sharkrun.runtime.devices.device import ELEMENT_BYTES
from sharkrun.runtime.devices.gpu_memory import MemoryBudget
from sharkrun.runtime.options import EngineOptions
from sharkrun.scheduling.cache_specs import FULL
from sharkrun.scheduling.hybrid_cache import host_share
from sharkrun.scheduling.image_encoder import IMAGE_CACHE_TOKENS
from sharkrun.scheduling.state_cache import SNAPSHOT_TOKENS
from sharkrun.scheduling.tiered_pool import PoolSize
from sharkrun.scheduling.window_cache import WindowShape

DEFAULT_FRACTION = 0.8  # Of the memory that is free beside the model.
HOST_CAP = 4 << 30  # The most that a pool in host memory takes by default.
_HOST_TOKEN_BUDGET = 256
_GPU_TOKEN_BUDGET = 2048
_ENCODER_BUDGET_FACTOR = 4  # Encoders are small, and their steps hold no stream up.
_TOWER_COPIES = 16  # Of a stage's input, for all that a layer holds at once. SmolVLM takes 11.
_SAMPLED_LOGIT_BYTES = 9  # On a GPU: the logit, and the sampler's copy of it and its place.
_MIN_DISK_PAGES = 32
_TABLE_BYTES = 32 << 20  # For page tables, masks and edits, whose buffer grows as it has to.
_MAX_PAGES = 2**31 - 1
_STATE_SHARE = 0.5  # The most of the cache's memory that state slots take by default.
_SPARE_SLOTS = 8  # Enough for one sequence's longest draft.


class _PageLimit(NamedTuple):
    """What one memory allows."""

    most: int
    reason: str  # For `most`.
    default: int


def page_bytes(manifest: Manifest, devices: Container[int] = range(MAX_DEVICES)) -> int:
    """Returns the bytes of one full page that are on these devices."""
    return sum(_row_sizes(manifest, devices, is_full=True))


def side_bytes(manifest: Manifest, devices: Container[int] = range(MAX_DEVICES)) -> int:
    """Returns the bytes of one window page or state slot that are on these devices."""
    return sum(_row_sizes(manifest, devices, is_full=False))


def weight_bytes(manifest: Manifest, devices: Container[int]) -> int:
    """Returns the bytes of the weights that are on these devices."""
    sizes = [shard.weight_bytes for shard in manifest.shares] or [manifest.files[WEIGHTS].size]
    return sum(size for device, size in enumerate(sizes) if device in devices)


def token_budget(manifest: Manifest, asked: int | None, memory: MemoryBudget) -> int:
    """Checks the tokens in a step, or chooses them. All may want logits, which share a buffer."""
    logits_bytes = 4 * manifest.output_width  # Of one token.
    most = min(memory.max_buffer // logits_bytes, manifest.max_step_tokens)
    most = max(most - manifest.image_block, 1)  # A step may have one image beyond its budget.
    if asked is None:
        preferred = _HOST_TOKEN_BUDGET if memory.is_host else _GPU_TOKEN_BUDGET
        if manifest.is_encoder:
            preferred *= _ENCODER_BUDGET_FACTOR
        affordable = _free_after_weights(manifest, memory) // (16 * logits_bytes)
        return min(preferred, max(affordable, _HOST_TOKEN_BUDGET), most)
    if asked > most:
        raise SharkrunError(f"this device allows a --token-budget of {most} at most")
    return asked


def largest_step(manifest: Manifest, budget: int) -> int:
    """Returns the most tokens in a step. An encoder's input is never cut, nor are some images."""
    if manifest.is_encoder:
        return max(budget, manifest.max_context)
    return budget + manifest.image_block


def gpu_logit_bytes(manifest: Manifest, budget: int) -> int:
    """A GPU sets aside logits for every token of a step. A CPU allocates those that are wanted."""
    return budget * manifest.output_width * (4 if manifest.pooling else _SAMPLED_LOGIT_BYTES)


def tower_bytes(manifest: Manifest) -> int:
    """Estimates a vision tower's working memory for its largest image, on the first device."""
    if not (vision := manifest.vision):
        return 0
    num_patches = vision.max_tokens * vision.merge_size**2
    largest = max(num_patches // each.patches_per_row * each.width for each in vision.stages)
    return 4 * _TOWER_COPIES * largest


def feature_bytes(manifest: Manifest) -> int:
    """Returns the host memory of the images' features that are kept, and of one image more."""
    vision = manifest.vision
    return 4 * (IMAGE_CACHE_TOKENS + vision.max_tokens) * vision.feature_width if vision else 0


def after_workspace(memory: MemoryBudget, workspace_bytes: Sequence[int]) -> MemoryBudget:
    """Returns what is left of a GPU's memory, given the bytes that steps need on each device."""
    taken = sum(size for device, size in enumerate(workspace_bytes) if device in memory.devices)
    return memory._replace(free=memory.free - taken - _TABLE_BYTES)


def count_pages(manifest: Manifest, options: EngineOptions, *memories: MemoryBudget) -> int:
    """Checks the number of pages asked for, or chooses one. Each memory has part of every page."""
    if manifest.is_encoder:
        for memory in memories:
            _free_after_weights(manifest, memory)
        return 0
    limits = [_page_limit(manifest, options, memory, memories) for memory in memories]
    most, reason, _ = min(limits)
    if not most and (asked := _side_asked(manifest, options)):
        raise SharkrunError(
            f"{_side_flag(manifest)} {asked} does not fit: each takes "
            f"{side_bytes(manifest) >> 10} KiB, and {reason}"
        )
    if options.pages is None:
        tightest = min(limits, key=lambda limit: limit.default)
        if not tightest.default:
            size = page_bytes(manifest) + side_bytes(manifest)
            remedy = f"lower {_side_flag(manifest)}, " if _side_asked(manifest, options) else ""
            raise SharkrunError(
                f"no room for a page of {size >> 10} KiB, as {tightest.reason}: "
                f"{remedy}raise --memory-fraction, free some memory, or use smaller weights"
            )
        return tightest.default
    if options.pages > most:
        raise SharkrunError(f"{options.pages} pages do not fit: the most is {most}, as {reason}")
    return options.pages


def count_side(
    manifest: Manifest, options: EngineOptions, num_pages: int, *memories: MemoryBudget
) -> int:
    """Returns the size of the side pool beside so many full pages, or 0 if the model has none."""
    if asked := _side_asked(manifest, options):
        return asked
    if manifest.window:
        if all(buffer.pool != FULL for buffer in manifest.cache):  # Full pages hold only tokens.
            return num_pages
        for_longest = num_pages * manifest.window // manifest.max_context
        return max(_window_shape(manifest, options).default_pool(num_pages), for_longest)
    if not manifest.has_state:
        return 0
    # Each sequence has a live slot and a rolling snapshot.
    num_sequences = min(options.max_sequences, num_pages)
    counts = [2 * num_sequences + num_pages * manifest.page_size // SNAPSHOT_TOKENS + _SPARE_SLOTS]
    for memory in memories:
        if sizes := _row_sizes(manifest, memory.devices, is_full=False):
            share = int(_STATE_SHARE * _default_bytes(manifest, options, memory))
            counts += [share // sum(sizes), memory.max_buffer // max(sizes)]
    return max(min(counts), 1)


def check_window_pages(manifest: Manifest, options: EngineOptions, num_pages: int) -> None:
    """Refuses a window pool in which the longest sequence could not run."""
    if manifest.window and options.window_pages:
        longest = min(num_pages, -(-manifest.max_context // manifest.page_size))
        least = _window_shape(manifest, options).least_pool(longest)
        if options.window_pages < least:
            raise SharkrunError(
                f"{options.window_pages} window pages are too few for a window of "
                f"{manifest.window} tokens and steps of {options.token_budget}: give "
                f"--window-pages at least {least}, or lower --token-budget"
            )


def free_after_pools(
    manifest: Manifest, memory: MemoryBudget, num_pages: int, num_side: int
) -> int:
    """Returns the bytes of a memory that the weights and the pools leave."""
    pools = pool_bytes(manifest, memory.devices, num_pages, num_side)
    return memory.free - weight_bytes(manifest, memory.devices) - pools


def host_pool_bytes(manifest: Manifest, num_host_pages: int, num_pages: int, num_side: int) -> int:
    """Returns the bytes of the host tier, with its share of any side pool."""
    host_side = host_share(num_side, PoolSize(num_pages, num_host_pages))
    return pool_bytes(manifest, range(MAX_DEVICES), num_host_pages, host_side)


def count_host_pages(
    manifest: Manifest, options: EngineOptions, num_pages: int, num_side: int, free: int
) -> int:
    """Checks the host pages asked for. By default, swapping gets `num_pages`, or half of `free`."""
    if manifest.is_encoder:
        return 0
    most = _most_pages(lambda count: host_pool_bytes(manifest, count, num_pages, num_side) > free)
    if options.host_pages is None:
        return min(num_pages, most // 2) if options.preempt == "swap" else 0
    if options.host_pages > most:
        raise SharkrunError(f"{options.host_pages} host pages do not fit: there is room for {most}")
    return options.host_pages


def check_disk_cap(manifest: Manifest, max_bytes: int) -> None:
    least = _MIN_DISK_PAGES * max(page_bytes(manifest), side_bytes(manifest))
    if max_bytes < least:
        unit = "states" if manifest.has_state else "pages"
        raise SharkrunError(
            f"--disk-cache-gb must hold {_MIN_DISK_PAGES} {unit}: give at least {least / 2**30:.2g}"
        )


def _row_sizes(manifest: Manifest, devices: Container[int], is_full: bool) -> list[int]:
    """Returns the bytes of a row of each buffer, of the full pool or else of the side pool."""
    return [
        each.page_elements * ELEMENT_BYTES[each.element]
        for each in manifest.paged_buffers
        if each.device in devices and (each.pool == FULL) == is_full
    ]


def pool_bytes(manifest: Manifest, devices: Container[int], num_pages: int, num_side: int) -> int:
    """Returns the bytes of the two pools that are on these devices."""
    return num_pages * page_bytes(manifest, devices) + num_side * side_bytes(manifest, devices)


def _side_asked(manifest: Manifest, options: EngineOptions) -> int | None:
    """Returns the size given for the model's side pool. One for another kind of pool is ignored."""
    if manifest.window:
        return options.window_pages
    return options.state_slots if manifest.has_state else None


def _side_flag(manifest: Manifest) -> str:
    return "--window-pages" if manifest.window else "--state-slots"


def _window_shape(manifest: Manifest, options: EngineOptions) -> WindowShape:
    budget = options.token_budget or _HOST_TOKEN_BUDGET
    return WindowShape.of(manifest.window, manifest.page_size, budget + manifest.image_block)


def _most_pages(is_too_many: Callable[[int], bool]) -> int:
    return bisect.bisect_left(range(1, _MAX_PAGES + 1), True, key=is_too_many)


def _page_limit(
    manifest: Manifest,
    options: EngineOptions,
    memory: MemoryBudget,
    memories: Sequence[MemoryBudget],
) -> _PageLimit:
    full_rows = _row_sizes(manifest, memory.devices, is_full=True)
    side_rows = _row_sizes(manifest, memory.devices, is_full=False)

    def total_bytes(num_pages: int) -> int:
        num_side = count_side(manifest, options, num_pages, *memories)
        return num_pages * sum(full_rows) + num_side * sum(side_rows)

    def largest_buffer(num_pages: int) -> int:
        num_side = count_side(manifest, options, num_pages, *memories)
        return max(num_pages * max(full_rows, default=0), num_side * max(side_rows, default=0))

    free = _free_after_weights(manifest, memory)
    most = _most_pages(lambda count: total_bytes(count) > free)
    reason = f"{free >> 20} MiB are free beside the model"
    most_in_a_buffer = _most_pages(lambda count: largest_buffer(count) > memory.max_buffer)
    if most_in_a_buffer < most:
        most = most_in_a_buffer
        reason = "that fills the device's largest buffer in each layer"

    wanted = _default_bytes(manifest, options, memory)
    default = _most_pages(lambda count: total_bytes(count) > wanted)
    return _PageLimit(most, reason, min(default, most))


def _default_bytes(manifest: Manifest, options: EngineOptions, memory: MemoryBudget) -> int:
    """Returns the bytes that the pools take together, if their sizes are not given."""
    free = _free_after_weights(manifest, memory)
    if options.memory_fraction is not None:
        return int(free * options.memory_fraction)
    wanted = int(free * DEFAULT_FRACTION)
    return min(wanted, HOST_CAP) if memory.is_host else wanted


def _free_after_weights(manifest: Manifest, memory: MemoryBudget) -> int:
    weights = weight_bytes(manifest, memory.devices)
    if weights > memory.free:
        raise SharkrunError(
            f"the weights take {weights >> 20} MiB, and the device has {memory.free >> 20} MiB "
            "free: free some memory, or export with smaller --weights"
        )
    return memory.free - weights
