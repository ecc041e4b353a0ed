"""Sizes the KV caches of several models, and counts the memory that each takes when loaded.

The sizes are fixed before anything loads, so a model's context does not depend on what else
happens to be loaded. docs/serving-models.md gives the rule.
"""

import bisect
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from sharkrun.bundle.files import TOKENIZER, VMFB, Bundle
from sharkrun.engine import open_draft
from sharkrun.errors import SharkrunError
from sharkrun.runtime.devices.placement import HOST, find_memories
from sharkrun.runtime.kv_cache import sizing
from sharkrun.runtime.kv_cache.disk import DiskCache
from sharkrun.runtime.lora.slots import read_adapters
from sharkrun.runtime.options import EngineOptions
from sharkrun.scheduling import Scheduler
from sharkrun.server.models.residency import Bytes
from sharkrun.system import host

_DEFAULT_FRACTION = 0.9  # Of the memory that is free at start-up.
_LEAST_SHARED_TOKENS = 8192  # Models take turns rather than have smaller caches than this.
_TOKENS_WHEN_SWAPPING = 32768
_TOKENS_A_SEQUENCE = 2048  # A recurrent model gets states for a sequence of each so many tokens.
_MAX_TOKENS = 2**31 - 1
_WORKER_BYTES = 64 << 20  # Python and the libraries, as measured.
_TOKENIZER_GROWTH = 20  # Its memory, as a multiple of its file's size.
_GPU_CONTEXT_BYTES = 512 << 20  # An allowance for what a driver takes for each process.
_ACTIVATION_BYTES = 16  # For each token, and each input and output of the widest projection.
_UNLISTED_WIDTH = 4096  # Stands for that projection in a model that takes no adapters.


class ModelSpec(NamedTuple):
    name: str
    bundle: Bundle
    options: EngineOptions


class SizedModel(NamedTuple):
    spec: ModelSpec  # Its options give the sizes of the pools.
    size: Bytes
    capacity: int  # The most tokens that a prompt may have.


def show(size: Bytes) -> str:
    return " and ".join(f"{count >> 20:,} MiB on {memory}" for memory, count in size.items())


def size_models(
    specs: Sequence[ModelSpec], memory_gb: float | None
) -> tuple[list[SizedModel], Bytes]:
    """Returns the models with their sizes, and the budget. Each model fits it alone."""
    host_free = host.free_memory()
    files = [spec.bundle.manifest.files for spec in specs]
    # The server keeps every tokenizer, so those come out of the budget once and for all.
    kept = _TOKENIZER_GROWTH * sum(each[TOKENIZER].size for each in files if TOKENIZER in each)
    host_budget = max(_allowance(host_free, memory_gb) - kept, 0)
    sizers = []
    for spec in specs:
        try:
            sizers.append(_Sizer(spec, host_budget, memory_gb))
        except SharkrunError as error:
            raise SharkrunError(f"{spec.name}: {error}") from error
    budget = Bytes()
    for sizer in sizers:
        budget |= sizer.budget

    def overflows(tokens: int) -> bool:
        return not sum((each.with_tokens(tokens).size for each in sizers), Bytes()) <= budget

    tokens = bisect.bisect_left(range(1, _MAX_TOKENS + 1), True, key=overflows)
    if tokens < _LEAST_SHARED_TOKENS:
        tokens = _TOKENS_WHEN_SWAPPING
    return [each.with_tokens(tokens) for each in sizers], budget


class _Sizer:
    """Works out what one model takes with a cache of any size. It refuses one that cannot load."""

    def __init__(self, spec: ModelSpec, host_budget: int, memory_gb: float | None) -> None:
        _check_loadable(spec)
        manifest = spec.bundle.manifest
        found = find_memories(spec.bundle, spec.options, host_budget)
        self.budget = Bytes(
            {name: _allowance(each.free, memory_gb) for name, each in found.items()}
        )
        self.budget[HOST] = host_budget
        self._memories = {
            name: each._replace(free=self.budget[name]) for name, each in found.items()
        }
        self._manifest = manifest
        self._draft = None
        speculate = spec.options.speculate
        if speculate is not None and speculate != "ngram" and not manifest.pooling:
            self._draft = open_draft(speculate, manifest).manifest
        memories = list(self._memories.values())
        self._check_weights_fit()
        token_budget = sizing.token_budget(manifest, spec.options.token_budget, memories[0])
        self._spec = spec._replace(options=replace(spec.options, token_budget=token_budget))
        self._fixed_bytes = self._count_fixed_bytes(token_budget)
        self._most_pages = self._count_most_pages()

    def with_tokens(self, tokens: int) -> SizedModel:
        """Gives the cache room for so many tokens, unless its size is set or has to be less."""
        wanted = self._spec.options.pages or -(-tokens // self._manifest.page_size)
        return self._with_pages(min(wanted, self._most_pages))

    def _check_weights_fit(self) -> None:
        weights = Bytes()
        for name, memory in self._memories.items():
            weights[name] = sizing.weight_bytes(self._manifest, memory.devices)
        self._check_fits(weights, "its weights take")

    def _check_fits(self, size: Bytes, subject: str) -> None:
        if not size <= self.budget:
            raise SharkrunError(
                f"{subject} {show(size)}, and the budget is {show(self.budget)}: "
                "raise --memory-gb, or use smaller --weights or fewer --pages"
            )

    def _count_most_pages(self) -> int:
        """Returns what the model would have alone, or what its sequences can fill if less."""
        options = self._spec.options
        self._check_fits(self._with_pages(options.pages or 1).size, "it takes at least")
        alone = sizing.count_pages(self._manifest, options, *self._memories.values())
        if options.pages or self._manifest.is_encoder:
            return max(alone, 1)  # An encoder ignores its count of pages.
        longest = -(-self._manifest.max_context // self._manifest.page_size)
        counts = range(1, min(alone, options.max_sequences * longest) + 1)
        return bisect.bisect_left(
            counts, True, key=lambda count: not self._with_pages(count).size <= self.budget
        )

    def _with_pages(self, num_pages: int) -> SizedModel:
        manifest = self._manifest
        options = self._spec.options
        num_tokens = num_pages * manifest.page_size
        num_sequences = min(options.max_sequences, -(-num_tokens // _TOKENS_A_SEQUENCE))
        fewer = replace(options, max_sequences=num_sequences)
        num_side = sizing.count_side(manifest, fewer, num_pages, *self._memories.values())
        pools = Bytes()
        for name, memory in self._memories.items():
            pools[name] = sizing.pool_bytes(manifest, memory.devices, num_pages, num_side)
        num_host_pages = options.host_pages
        if num_host_pages is None:
            num_host_pages = num_pages if options.preempt == "swap" else 0
        pools[HOST] += sizing.host_pool_bytes(manifest, num_host_pages, num_pages, num_side)
        if draft := self._draft:
            page_bytes = sizing.page_bytes(draft) + sizing.side_bytes(draft)
            pools[next(iter(self._memories))] += page_bytes * num_tokens // draft.page_size
        options = replace(
            options,
            pages=num_pages,
            host_pages=num_host_pages,
            state_slots=num_side if manifest.has_state else None,
        )
        capacity = min(manifest.max_context, _MAX_TOKENS if manifest.is_encoder else num_tokens)
        return SizedModel(self._spec._replace(options=options), self._fixed_bytes + pools, capacity)

    def _count_fixed_bytes(self, token_budget: int) -> Bytes:
        """Counts the weights, the processes, the adapters, and the working memory."""
        manifest = self._manifest
        options = self._spec.options
        files = manifest.files
        adapters = [_folder_bytes(Path(folder)) for folder in options.lora.values()]
        size = Bytes({HOST: _WORKER_BYTES})
        size[HOST] += 2 * (files[VMFB].size + sum(adapters))  # The server and the worker hold both.
        widest = max(map(sum, manifest.adaptable.values()), default=_UNLISTED_WIDTH)
        for name, memory in self._memories.items():
            size[name] += sizing.weight_bytes(manifest, memory.devices)
            size[name] += sizing.largest_step(manifest, token_budget) * widest * _ACTIVATION_BYTES
            size[name] += min(len(adapters), options.max_adapters) * max(adapters, default=0)
            if not memory.is_host:
                size[name] += _GPU_CONTEXT_BYTES
        first = next(iter(self._memories))
        size[first] += sizing.tower_bytes(manifest)
        size[HOST] += sizing.feature_bytes(manifest)
        if not manifest.cpu_architecture:
            size[first] += sizing.gpu_logit_bytes(manifest, token_budget)
        if self._draft:
            size[HOST] += _WORKER_BYTES
            size[first] += sizing.weight_bytes(self._draft, range(self._draft.num_devices))
        return size


def _check_loadable(spec: ModelSpec) -> None:
    """Finds, at start-up, the mistakes that would otherwise wait for the first request."""
    spec.bundle.check_version()
    spec.bundle.check_cpu()
    spec.bundle.check_files()
    options = spec.options
    if options.memory_fraction is not None:
        raise SharkrunError("--memory-fraction is for a model alone: use --memory-gb, or --pages")
    Scheduler(  # It checks these settings.
        num_pages=1,
        max_sequences=options.max_sequences,
        max_chunked=options.max_chunked,
        policy=options.policy,
        preempt=options.preempt,
    )
    read_adapters(spec.bundle, options)
    if options.disk_cache is not None:
        max_bytes = int(options.disk_cache_gb * 2**30)
        sizing.check_disk_cap(spec.bundle.manifest, max_bytes)
        DiskCache(Path(options.disk_cache), max_bytes)


def _allowance(free: int, memory_gb: float | None) -> int:
    if memory_gb is None:
        return int(free * _DEFAULT_FRACTION)
    return min(int(memory_gb * 2**30), free)


def _folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("adapter_model.safetensors"))
