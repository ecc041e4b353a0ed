"""What IREE leaves to us of CUDA: the names of architectures, and the thread's context."""

import ctypes
import re
from collections.abc import Callable
from functools import partial

LIBRARY = "libcuda.so.1"  # The driver's own name. `libcuda.so` may be missing, or a stub.
OLDEST = 60  # The first compute capability that we compile for.
TENSOR_CORES = 80  # The first compute capability that has our matrix instruction.
HOPPER = "sm_90a"  # Has instructions that no other GPU has, later ones included.


def capability(architecture: str) -> int:
    """Returns 90 for "sm_90"."""
    return int(re.sub(r"\D", "", architecture) or 0)


def ptx_level(architecture: str) -> int:
    """Returns the compute capability that portable PTX for an architecture is compiled for."""
    return TENSOR_CORES if capability(architecture) >= TENSOR_CORES else OLDEST


def runs(gpu: str, compiled_for: str) -> bool:
    """Says whether a GPU of one architecture can run what was compiled for another."""
    if compiled_for == HOPPER:
        return capability(gpu) == capability(HOPPER)
    return capability(gpu) >= ptx_level(compiled_for)


def context_setter() -> Callable[[], object]:
    """Returns a call that gives any thread the context that this one has now."""
    library = ctypes.PyDLL(LIBRARY)  # The calls are too quick to drop the GIL for.
    context = ctypes.c_void_p()
    library.cuCtxGetCurrent(ctypes.byref(context))
    return partial(library.cuCtxSetCurrent, context)
