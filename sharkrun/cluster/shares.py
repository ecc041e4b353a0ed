"""What an engine asks of Ray, and how much of its machine that gives it."""

from dataclasses import replace

import ray

from sharkrun.runtime import host
from sharkrun.runtime.device import MAX_THREADS
from sharkrun.runtime.manifest import Manifest
from sharkrun.runtime.options import EngineOptions


def count_gpus(manifest: Manifest) -> int:
    is_cpu = manifest.target.partition(":")[0] == "cpu"
    return 0 if is_cpu else 1 + max(buffer.device for buffer in manifest.cache)


def count_cpus(manifest: Manifest, num_replicas: int) -> int:
    """The most that each can have with all of them placed. One on a card needs few."""
    if count_gpus(manifest):
        return 1
    machines = [host.num_cores()]
    if ray.is_initialized():
        machines = [node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]]
    counts = range(MAX_THREADS, 0, -1)
    return next((n for n in counts if sum(cpus // n for cpus in machines) >= num_replicas), 1)


def within_share(options: EngineOptions) -> EngineOptions:
    """For an actor: it gets its machine's memory in proportion to its CPUs, or its GPUs.

    Free memory would not do: a pool takes none until it is used, so each would count the same.
    """
    context = ray.get_runtime_context()
    own = context.get_assigned_resources()
    machine = next(n["Resources"] for n in ray.nodes() if n["NodeID"] == context.get_node_id())
    kind = "GPU" if own.get("GPU") else "CPU"
    share = own[kind] / machine[kind] if own.get(kind) else 1
    return replace(
        options,
        threads=options.threads or min(max(int(own.get("CPU", 1)), 1), MAX_THREADS),
        host_memory=options.host_memory or int(machine["memory"] * share),
    )
