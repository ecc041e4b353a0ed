"""Opens the devices that a bundle needs, and finds the memory that they have."""

from typing import NamedTuple

from sharkrun.bundle.files import Bundle
from sharkrun.errors import SharkrunError
from sharkrun.runtime.devices import gpu_memory, gpus, llvmpipe
from sharkrun.runtime.devices.device import CPU_DRIVERS, Device, default_threads
from sharkrun.runtime.devices.gpu_memory import MemoryBudget
from sharkrun.runtime.devices.scratch import scratch_bytes
from sharkrun.runtime.options import EngineOptions
from sharkrun.system import cpu, host, numa

HOST = "host"  # The name of the host's memory.


class Placement(NamedTuple):
    devices: list[Device]
    memories: list[MemoryBudget]  # One for each separate memory. The first device is in the first.
    identity: str  # Describes the devices and their drivers.


def place(bundle: Bundle, options: EngineOptions, host_free: int) -> Placement:
    """Opens a device for each tensor-parallel shard of the bundle."""
    names = _device_names(bundle, options.device)
    if bundle.manifest.cpu_architecture:
        return _place_on_cpu(bundle, names, options, host_free)
    return _place_on_gpus(bundle, names, options)


def find_memories(
    bundle: Bundle, options: EngineOptions, host_free: int
) -> dict[str, MemoryBudget]:
    """Returns the memories that `place` would use, by their names. It opens no device."""
    names = _device_names(bundle, options.device)
    if bundle.manifest.cpu_architecture:
        return {HOST: MemoryBudget(host_free)}
    return _gpu_memories(_choose_gpus(bundle, names))


def host_memory(options: EngineOptions) -> int:
    """Returns the bytes of host memory that count as free."""
    free = host.free_memory()
    return min(free, options.host_memory or free)


def _place_on_cpu(
    bundle: Bundle, names: list[str], options: EngineOptions, host_free: int
) -> Placement:
    threads = max((options.threads or default_threads()) // len(names), 1)
    scratch = scratch_bytes(bundle.manifest)
    uris = [CPU_DRIVERS[0] if name in ("", "cpu") else name for name in names]
    nodes = numa.allowed_nodes()
    fits_one_node = threads * len(names) * len(nodes) <= (host.num_allowed_cores() or 0)
    with numa.interleaving(() if fits_one_node else nodes):
        devices = [Device(uri, threads, scratch) for uri in uris]
    return Placement(devices, [MemoryBudget(host_free)], cpu.description())


def _place_on_gpus(bundle: Bundle, names: list[str], options: EngineOptions) -> Placement:
    chosen = _choose_gpus(bundle, names)
    opened = {gpu: Device(gpu.uri, options.threads) for gpu in dict.fromkeys(chosen)}
    memories = list(_gpu_memories(chosen).values())
    identity = "".join(gpu.name + gpu.path + gpu.description for gpu in chosen)
    return Placement([opened[gpu] for gpu in chosen], memories, identity)


def _choose_gpus(bundle: Bundle, names: list[str]) -> list[gpus.Gpu]:
    chosen: list[gpus.Gpu] = []  # The same one may be named twice.
    for name in names:
        chosen.append(_choose_gpu(bundle, name, chosen))
    if chosen[0].family == "vulkan" and len(set(chosen)) > 1:
        raise SharkrunError(
            f"{bundle.path} is split, and IREE's Vulkan driver cannot pass data between "
            f"{' and '.join(map(str, chosen))}: export for cuda or hip, or with --tensor-parallel 1"
        )
    return chosen


def _gpu_memories(chosen: list[gpus.Gpu]) -> dict[str, MemoryBudget]:
    devices_by_memory: dict[str, list[int]] = {}
    for device, gpu in enumerate(chosen):
        memory = HOST if gpu.shares_host_memory else f"{gpu.family}://{gpu.index}"
        devices_by_memory.setdefault(memory, []).append(device)
    return {
        memory: gpu_memory.budget(chosen[devices[0]])._replace(devices=devices)
        for memory, devices in devices_by_memory.items()
    }


def _device_names(bundle: Bundle, asked: str | None) -> list[str]:
    """Splits --device into a name for each device. A driver's name, or nothing, stands for all."""
    names = [name.strip() for name in (asked or "").split(",")]
    count = bundle.manifest.num_devices
    family = bundle.manifest.target.partition(":")[0]
    for name in names:
        driver = name.partition(":")[0]
        is_foreign = driver not in CPU_DRIVERS if family == "cpu" else not driver.isdigit()
        if is_foreign and driver not in ("", family):
            raise SharkrunError(
                f"{bundle.path} is for {bundle.manifest.target}, and cannot run on {name!r}: "
                f"use --device {family}, or {_rebuild_advice(bundle)}"
            )
    if len(names) == 1 and names[0] in ("", family, *CPU_DRIVERS):
        return names * count
    if len(names) != count:
        raise SharkrunError(
            f"{bundle.path} has --tensor-parallel {count}, and --device {asked!r} lists "
            f"{len(names)}: list {count}, with commas between, or none"
        )
    return names


def _choose_gpu(bundle: Bundle, name: str, taken: list[gpus.Gpu]) -> gpus.Gpu:
    manifest = bundle.manifest
    try:
        gpu = gpus.choose(manifest.target, name, {each.index for each in taken})
    except SharkrunError as error:
        several = f" on {manifest.num_devices} devices" if manifest.num_devices > 1 else ""
        raise SharkrunError(
            f"{bundle.path} is for {manifest.target}{several}, but {error}, "
            f"or {_rebuild_advice(bundle)}"
        ) from error
    if "llvmpipe" in gpu.name:
        llvmpipe.check(manifest)
    return gpu


def _rebuild_advice(bundle: Bundle) -> str:
    return f"rebuild it with `{bundle.rebuild_command} --target ...`"
