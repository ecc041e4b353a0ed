"""Runs the IREE compiler."""

import re
from collections.abc import Sequence

from iree.compiler import CompilerToolError, compile_str

from sharkrun.errors import SharkrunError
from sharkrun.export.compiler.targets import Target

_FLAGS = [
    "--iree-input-type=torch",
    # Kernels declare that each tensor starts at offset 0 of its binding. With this on, IREE merges
    # bindings and adds offsets, which the GPU backends then cannot apply.
    "--iree-scheduling-optimize-bindings=false",
    "--iree-stream-resource-min-offset-alignment=256",  # The most that Vulkan may ask for.
    "--iree-opt-const-eval=false",
    "--iree-llvmcpu-reassociate-fp-reductions=false",
    "--verify=false",  # Checking the IR after each pass would double the time.
    "--iree-vm-bytecode-module-strip-source-map",
]


def compile_module(source: bytes, target: Target, extra_flags: Sequence[str] = ()) -> bytes:
    """Compiles MLIR to a VMFB."""
    try:
        flags = [*_FLAGS, *target.compiler_flags(), *extra_flags]
        vmfb = bytes(compile_str(source, extra_args=flags))
    except CompilerToolError as error:
        reason = re.search(r"error: (.{1,200})", str(error))
        raise SharkrunError(
            f"IREE cannot compile for {target}: {reason[1] if reason else 'it gave no reason'}"
        ) from error
    return _without_read_only_loads(vmfb) if target.is_hopper else vmfb


def _without_read_only_loads(vmfb: bytes) -> bytes:
    """Makes each `ld.global.nc` in the PTX a plain load, padded to the same length.

    `.nc` promises that nothing writes the memory while the kernel runs. That is false of a kernel
    that starts early, and ptxas would be free to move the load ahead of the kernel's wait.
    """
    return re.sub(rb"ld\.global\.nc(\.\S+)", rb"ld.global\1   ", vmfb)
