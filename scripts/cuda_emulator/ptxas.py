"""Asks NVIDIA's assembler what kernels use, and works out how many fit on an H100's SM."""

import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from scripts.cuda_emulator.build import ROOT

# From the CUDA C++ Programming Guide's "Technical Specifications", and cuda_occupancy.h.
_WARP = 32
_MAX_WARPS = 64
_MAX_WORKGROUPS = 32
_PARTITIONS = 4
_PARTITION_REGISTERS = 16384
_REGISTER_UNIT = 256  # For a warp.
_SHARED_BYTES = 228 << 10
_SHARED_UNIT = 128
_RESERVED_SHARED_BYTES = 1 << 10  # For each workgroup.


@dataclass(frozen=True)
class Resources:
    registers: int  # In each thread.
    spilled_bytes: int
    warnings: tuple[str, ...]  # Of lost performance, such as wgmma instructions made serial.


def find() -> Path | None:
    """Returns the dev extra's ptxas, or else the one on the path."""
    pattern = "lib/*/site-packages/nvidia/cuda_nvcc/bin/ptxas"
    found = [
        *Path(sys.prefix).glob(pattern),
        *(ROOT / ".venv").glob(pattern),
        shutil.which("ptxas"),
    ]
    return Path(found[0]) if found[0] else None


def assemble(ptx: str, kernels: Sequence[str]) -> dict[str, Resources]:
    """Assembles some of a module's kernels for an H100."""
    architecture = "sm_90a" if ".target sm_90a" in ptx else "sm_90"
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "module.ptx").write_text(ptx)
        options = ["-v", f"-arch={architecture}", f"--entry={','.join(kernels)}"]
        command = [str(find()), *options, "module.ptx"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"ptxas refuses the module: {done.stderr}")
    losses = [line for line in done.stderr.splitlines() if "Performance Loss" in line]
    pattern = r"Compiling entry function '(\S+)'.*?(\d+) bytes spill stores.*?Used (\d+) registers"
    return {
        name: Resources(int(registers), int(spilled), tuple(n for n in losses if f"'{name}'" in n))
        for name, spilled, registers in re.findall(pattern, done.stderr, re.DOTALL)
    }


def workgroups_on_an_sm(registers: int, threads: int, shared_bytes: int) -> int:
    warps = -(-threads // _WARP)
    warps_in_a_partition = _PARTITION_REGISTERS // _round_up(_WARP * registers, _REGISTER_UNIT)
    return min(
        _MAX_WORKGROUPS,
        _MAX_WARPS // warps,
        _PARTITIONS * warps_in_a_partition // warps,
        _SHARED_BYTES // _round_up(shared_bytes + _RESERVED_SHARED_BYTES, _SHARED_UNIT),
    )


def _round_up(value: int, multiple: int) -> int:
    return value + -value % multiple
