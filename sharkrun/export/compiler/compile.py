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
        return bytes(compile_str(source, extra_args=flags))
    except CompilerToolError as error:
        reason = re.search(r"error: (.{1,200})", str(error))
        raise SharkrunError(
            f"IREE cannot compile for {target}: {reason[1] if reason else 'it gave no reason'}"
        ) from error
