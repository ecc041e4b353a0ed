"""Runs the IREE compiler."""

import re
from collections.abc import Sequence

from iree.compiler import CompilerToolError, compile_str

from sharkrun.errors import SharkrunError
from sharkrun.export.targets import Target

_FLAGS = [
    "--iree-input-type=torch",
    "--iree-opt-const-eval=false",
    "--iree-llvmcpu-reassociate-fp-reductions=false",
    "--iree-vm-bytecode-module-strip-source-map",
]


def compile_module(source: bytes, target: Target, extra_flags: Sequence[str] = ()) -> bytes:
    try:
        flags = [*_FLAGS, *target.compiler_flags(), *extra_flags]
        return bytes(compile_str(source, extra_args=flags))
    except CompilerToolError as error:
        reason = re.search(r"error: (.{1,200})", str(error))
        raise SharkrunError(
            f"IREE cannot compile for {target}: {reason[1] if reason else 'it gave no reason'}"
        ) from error
