"""Times each kernel of one step on a CPU, with the profiler in IREE's runtime package."""

import json
import math
import statistics
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import iree.runtime as iree

from sharkrun.bench.jobs import Job
from sharkrun.bundle.files import WEIGHTS, Bundle, sibling
from sharkrun.bundle.signature import PARAMETER_SCOPE, PICKED_WIDTH
from sharkrun.errors import SharkrunError
from sharkrun.runtime.devices.device import cpu_flags
from sharkrun.runtime.program.batch import Batch, TableSpec
from sharkrun.runtime.selection import Selection
from sharkrun.scheduling import LlmTask, LlmTaskInput
from sharkrun.scheduling.cache_specs import STATE
from sharkrun.system.iree_errors import reason

_TOOLS = Path(iree.__file__).parents[1] / "_runtime_libs"
_ROLES = dict.fromkeys(("Attend", "Spans", "Merge"), "attention")
_ROLES |= {"RotateAndStore": "rotation", "Select": "selection", "StoreTokens": "selection"}
_ROLES |= dict.fromkeys(("Route", "Group", "Spread", "Blend"), "routing")


class Dispatch(NamedTuple):
    seconds: float  # The median.
    workgroups: int  # So many threads can share it.


def dispatches(bundle: Bundle, job: Job, threads: int | None) -> dict[str, list[Dispatch]]:
    """Profiles a job's average step, and returns its dispatches by their role."""
    with tempfile.TemporaryDirectory() as scratch:
        recording = Path(scratch) / "profile"
        _run_tool(
            "iree-benchmark-module",
            f"--module={bundle.path}",
            f"--parameters={PARAMETER_SCOPE}={sibling(bundle.path, WEIGHTS)}",
            "--device=local-task",
            *cpu_flags(threads),
            *_step_flags(bundle, job, Path(scratch)),
            f"--benchmark_min_time={min(max(job.steps, 3), 15)}x",
            "--device_profiling_mode=host-execution,executable-metadata",
            f"--device_profiling_output={recording}",
        )
        lines = _run_tool(
            "iree-profile", "dispatch", "--dispatch_events", "--format=jsonl", str(recording)
        )
    runs: dict[tuple[int, str, int], list[int]] = defaultdict(list)
    for event in map(json.loads, lines.splitlines()):
        if event["type"] == "host_dispatch_event":
            kernel = event["key"].rsplit("_", 2)[0]
            runs[event["command_index"], kernel, event["tile_count"]].append(event["duration_ns"])
    by_role = defaultdict(list)
    for (_, label, workgroups), durations in runs.items():
        seconds = statistics.median(durations) / 1e9
        by_role[_ROLES.get(label, label.lower())].append(Dispatch(seconds, workgroups))
    return by_role


def _step_flags(bundle: Bundle, job: Job, folder: Path) -> list[str]:
    """Writes a step's inputs to a folder, and returns the flags that call the VMFB with them."""
    manifest = bundle.manifest
    start = job.mean_position
    pages_a_row = math.ceil((start + job.prompt) / manifest.page_size)
    rows = []
    for number, prompt in enumerate(job.prompts(manifest.vocab_size)):
        pages = range(number * pages_a_row, (number + 1) * pages_a_row)
        rows.append(LlmTaskInput(0, tuple(prompt[job.depth :]), start, pages, num_logits=1))
    task = LlmTask(tuple(rows))
    inputs = []
    batch = Batch(task, [Selection()] * job.sequences, TableSpec.of(manifest))
    for index, array in enumerate(batch.arrays()):
        array.tofile(folder / f"{index}.bin")
        inputs.append(f"{'x'.join(map(str, array.shape))}xi32=@{folder}/{index}.bin")
    inputs.insert(1, f"1x{PICKED_WIDTH}xi32=0")
    for each in manifest.paged_buffers:
        num_pages = job.sequences * (1 if each.pool == STATE else pages_a_row)
        inputs.append(f"{num_pages}x{each.page_elements}x{each.element}=1")
    return [f"--function={task.entry_point}", *(f"--input={each}" for each in inputs)]


def _run_tool(name: str, *arguments: str) -> str:
    done = subprocess.run([_TOOLS / name, *arguments], capture_output=True, text=True)
    if done.returncode:
        raise SharkrunError(f"{name} failed: {reason(RuntimeError(done.stderr))}")
    return done.stdout
