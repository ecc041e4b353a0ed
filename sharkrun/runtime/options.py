"""The engine's settings. docs/cli.md describes them, as flags."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from sharkrun.bundle.signature import MAX_TOKENS
from sharkrun.errors import require, require_integer, require_number
from sharkrun.runtime.devices.device import MAX_THREADS
from sharkrun.scheduling import Policy

MAX_ADAPTERS = 1024
TOOL_FORMATS = ("hermes", "llama", "mistral", "qwen-coder", "lfm2")  # See `text.formats.NAMED`.


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """The keywords of `Engine.load`. Where one is None, the engine chooses."""

    device: str | None = None
    threads: int | None = None
    pages: int | None = None
    window_pages: int | None = None
    state_slots: int | None = None
    memory_fraction: float | None = None
    host_memory: int | None = None  # The most bytes of the host's that count as free.
    token_budget: int | None = None
    max_sequences: int = 256
    max_chunked: int = 2
    policy: str | Policy = "decode-first"
    preempt: str = "recompute"
    prefix_cache: bool = True
    host_pages: int | None = None
    disk_cache: str | os.PathLike[str] | None = None
    disk_cache_gb: float = 10
    speculate: str | os.PathLike[str] | None = None
    overlap: bool | None = None
    trace: str | os.PathLike[str] | None = None
    isolate: bool = False
    step_timeout: float = 60
    lora: Mapping[str, str | os.PathLike[str]] = field(default_factory=dict, hash=False)
    max_adapters: int = 8
    tool_format: str | None = None

    def __post_init__(self) -> None:
        self._check_optional_numbers()
        self._check_other_settings()
        self._check_adapters()
        object.__setattr__(self, "lora", dict(self.lora))  # A copy, which can be pickled.
        is_consistent = self.prefix_cache or self.disk_cache is None
        expected = "unset when the prefix cache is off"
        require(is_consistent, "disk_cache", str(self.disk_cache), expected)

    def _check_optional_numbers(self) -> None:
        for name, check, low, high in (
            ("threads", require_integer, 1, MAX_THREADS),
            ("pages", require_integer, 1, 2**31 - 1),
            ("window_pages", require_integer, 1, 2**31 - 1),
            ("state_slots", require_integer, 1, 2**31 - 1),
            ("token_budget", require_integer, 1, MAX_TOKENS),
            ("host_pages", require_integer, 0, 2**31 - 1),
            ("memory_fraction", require_number, 0, 1),
            ("host_memory", require_integer, 1, 2**63),
        ):
            if getattr(self, name) is not None:
                check(name, getattr(self, name), low, high)

    def _check_other_settings(self) -> None:
        require(
            isinstance(self.device, str | None),
            "device",
            self.device,
            "text: a card's number or URI, or several with commas between",
        )
        for name in ("disk_cache", "trace", "speculate"):
            path = getattr(self, name)
            require(isinstance(path, str | os.PathLike | None) and path != "", name, path, "a path")
        for name in ("prefix_cache", "isolate"):
            require(isinstance(getattr(self, name), bool), name, getattr(self, name), "a bool")
        is_known = self.tool_format is None or self.tool_format in TOOL_FORMATS
        require(is_known, "tool_format", self.tool_format, f"one of {', '.join(TOOL_FORMATS)}")
        require_number("step_timeout", self.step_timeout, 0.1, 10**6)
        require(isinstance(self.overlap, bool | None), "overlap", self.overlap, "a bool")
        require_number("disk_cache_gb", self.disk_cache_gb, 0, 10**6)

    def _check_adapters(self) -> None:
        require_integer("max_adapters", self.max_adapters, 1, MAX_ADAPTERS)
        is_map = isinstance(self.lora, Mapping) and len(self.lora) <= MAX_ADAPTERS
        require(is_map, "lora", self.lora, f"a map of up to {MAX_ADAPTERS} names to folders")
        for name, folder in self.lora.items():
            is_name = isinstance(name, str) and name.isprintable() and 0 < len(name) <= 256
            require(is_name, "an adapter's name", name, "1 to 256 printable characters")
            require(isinstance(folder, str | os.PathLike) and folder != "", name, folder, "a path")
