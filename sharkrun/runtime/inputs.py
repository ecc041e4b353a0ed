"""All that a runner takes from files and from the host, which is read once, at start-up.

A worker is given these, and opens no file of the model's. So a restart finds what the first start
found, whatever has happened since. docs/restarts.md has the cases.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from sharkrun.bundle.files import VMFB, WEIGHTS, Bundle, sibling
from sharkrun.runtime.devices.placement import host_memory
from sharkrun.runtime.kv_cache import sizing
from sharkrun.runtime.kv_cache.disk import DiskCache
from sharkrun.runtime.kv_cache.disk_pages import DiskTier, hash_weights
from sharkrun.runtime.lora.peft import Adapter
from sharkrun.runtime.lora.slots import read_adapters
from sharkrun.runtime.options import EngineOptions
from sharkrun.system.file_watcher import FileWatcher
from sharkrun.system.held_file import HeldFile


@dataclass(frozen=True)
class RunnerInputs:
    vmfb: bytes
    weights: HeldFile
    adapters: dict[str, Adapter]  # By name. A `ProcessRunner` adds later ones, by digest.
    disk: DiskTier | None
    host_free: int  # Bytes of memory.


@contextmanager
def open_inputs(bundle: Bundle, options: EngineOptions) -> Iterator[RunnerInputs]:
    """Reads and checks the inputs. For the length of the block, it logs changes to their files."""
    bundle.check_version()
    bundle.check_cpu()
    vmfb = bundle.read(VMFB)
    with closing(bundle.open_weights()) as weights:
        weights.guard()
        adapters = read_adapters(bundle, options)
        disk = _open_disk(bundle, options, weights)
        paths = [bundle.path, sibling(bundle.path, WEIGHTS)]
        for folder in options.lora.values():
            paths += Path(folder).glob("adapter_*")
        with closing(FileWatcher(paths)):
            yield RunnerInputs(vmfb, weights, adapters, disk, host_memory(options))


def _open_disk(bundle: Bundle, options: EngineOptions, weights: HeldFile) -> DiskTier | None:
    if options.disk_cache is None or bundle.manifest.is_encoder:
        return None
    max_bytes = int(options.disk_cache_gb * 2**30)
    sizing.check_disk_cap(bundle.manifest, max_bytes)
    cache = DiskCache(Path(options.disk_cache), max_bytes)
    digest = hash_weights(weights, bundle.manifest, cache)
    return DiskTier(cache, digest, max_load_seconds=options.step_timeout / 2)
