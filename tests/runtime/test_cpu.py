"""A CPU's threads and their scratch memory."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from sharkrun.export import ops
from sharkrun.export.compiler.targets import Target
from sharkrun.export.kernels.dsl.dispatch import TensorType, local_bytes
from sharkrun.export.kernels.generate import generate
from sharkrun.export.weights.packing import Matrix
from sharkrun.runtime.devices.device import Device
from sharkrun.runtime.devices.scratch import scratch_bytes
from sharkrun.system import host, numa
from tests.support import tiny_bundle

# Prints each worker's CPUs, once the workers have started and so named themselves.
AFFINITIES = """
import os, pathlib, sys, time
from sharkrun.runtime.devices.device import Device
device = Device("local-task", int(sys.argv[1]))
workers = []
while len(workers) < int(sys.argv[1]):
    time.sleep(0.2)
    tasks = pathlib.Path("/proc/self/task").iterdir()
    workers = [task for task in tasks if (task / "comm").read_text().startswith("iree-worker")]
for task in workers:
    print(*os.sched_getaffinity(int(task.name)))
"""

# Prints the memory policy of the main thread, and then each worker's. Linux ignores absent nodes.
POLICIES = """
import pathlib, sys
from sharkrun import Engine, Sampling
from sharkrun.system import host, numa
numa.allowed_nodes = lambda: {0, 1}
host.num_allowed_cores = lambda *_: 4 if sys.argv[2] == "roomy" else 3
if sys.argv[2] == "bound":
    assert numa._set_policy(2, {0})
with Engine.load(sys.argv[1], threads=2) as engine:
    engine.generate([[1]], Sampling(max_tokens=2))
    tasks = pathlib.Path("/proc/self/task").iterdir()
    workers = [task for task in tasks if (task / "comm").read_text().startswith("iree-worker")]
    for task in (pathlib.Path("/proc/self"), *workers):
        print((task / "numa_maps").read_text().split()[1].partition(":")[0])
"""


def test_two_threads_of_one_core_count_once(tmp_path, monkeypatch):
    for cpu in range(8):
        path = tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
        path.parent.mkdir(parents=True)
        path.write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 2, 4, 5})
    assert host.num_cores(tmp_path) == 3


@pytest.mark.skipif((host.num_allowed_cores() or 0) < 2, reason="needs two cores that Linux lists")
def test_threads_are_pinned_only_if_they_take_every_core():
    def affinities(threads):
        command = [sys.executable, "-c", AFFINITIES, str(threads)]
        lines = subprocess.check_output(command, text=True, timeout=60)
        return [frozenset(map(int, line.split())) for line in lines.splitlines()]

    cores = host.num_allowed_cores()
    pinned = affinities(cores)
    assert len(set(pinned)) == len(pinned) == cores
    assert all(each < os.sched_getaffinity(0) for each in pinned)
    assert affinities(1) == [os.sched_getaffinity(0)]


def test_only_the_nodes_of_allowed_cores_count(tmp_path, monkeypatch):
    for cpu in range(8):
        (tmp_path / f"sys/devices/system/cpu/cpu{cpu}/node{cpu // 2 * 4}").mkdir(parents=True)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 7})
    assert numa.allowed_nodes(tmp_path) == {0, 12}


@pytest.mark.skipif(
    not (Path("/proc/self/numa_maps").exists() and numa._has_default_policy()),
    reason="needs Linux's memory policies",
)
def test_workers_interleave_their_memory_unless_the_user_has_set_a_policy():
    def policies(policy):
        command = [sys.executable, "-c", POLICIES, tiny_bundle(), policy]
        return subprocess.check_output(command, text=True, timeout=60).split()

    assert policies("none") == ["default", "interleave", "interleave"]
    assert policies("bound") == ["bind"] * 3
    assert policies("roomy") == ["default"] * 3  # The threads fit on one node.


@pytest.mark.skipif(not hasattr(os, "SCHED_BATCH"), reason="needs Linux's scheduling policies")
def test_a_thread_that_waits_for_the_workers_does_not_preempt_them(monkeypatch):
    policies = []
    semaphore = SimpleNamespace(wait=lambda number: policies.append(os.sched_getscheduler(0)))
    device = Device("local-task", 1)
    with monkeypatch.context() as patch:
        patch.setattr(Device, "semaphore", semaphore)
        device.wait(0)
    assert (*policies, os.sched_getscheduler(0)) == (os.SCHED_BATCH, os.SCHED_OTHER)


def scratch_used(target, op, kinds):
    mlir = generate("k", op, kinds, target)
    assert local_bytes(mlir)
    return local_bytes(mlir)


def bound(isa, width, head_dim):
    manifest = SimpleNamespace(
        adaptable={"down": [width, 1]},
        scratch_bytes=0,
        workload={},
        cpu_features=isa.features,
        cache_specs=[SimpleNamespace(head_dim=head_dim)],
    )
    return scratch_bytes(manifest)


@pytest.mark.parametrize("name", ["amx", "avx512vnni", "avx2"])
def test_scratch_holds_the_widest_kernels(name):
    target = Target("cpu", name)
    floats = TensorType((None, 512), "f32")
    for format in ("f32", "bf16", "q8", "q4_k", "q6_k"):
        for width in (4096, 53_248):
            matrix = Matrix(32, width, format)
            kinds = [
                TensorType((None, width), "f32"),
                *[None] * 5,
                TensorType((2, matrix.tile_words), "i32"),
            ]
            assert scratch_used(target, ops.Project(matrix), kinds) <= bound(target.isa, width, 2)
    paging = ops.Paging(1, 1, 256, 16, "f16")
    kinds = [
        floats,
        TensorType((None, paging.page_elements), "f16"),
        TensorType((None, None), "i32"),
        int,
        None,
    ]
    assert scratch_used(target, ops.Attend(paging, 2, False), kinds) <= bound(target.isa, 1, 256)
