"""CUDA's architectures, by their names: sm_90 and the like."""

import re

TENSOR_CORES = 80  # The first compute capability that has our matrix instruction.


def capability(architecture: str) -> int:
    return int(re.sub(r"\D", "", architecture) or 0)


def ptx_level(architecture: str) -> int:
    """What a CUDA architecture is compiled for. IREE knows none past 89, and we need none."""
    return TENSOR_CORES if capability(architecture) >= TENSOR_CORES else 60
