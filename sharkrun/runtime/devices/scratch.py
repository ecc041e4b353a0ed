"""How much scratch memory each CPU thread needs. IREE clears it all at once, so none is free.

The manifest says how much since version 4. For an older one it is bounded from the model's shape.
A projection keeps a band of rows of its input: 32 as f32, or 64 as bytes. On AMX it keeps 128, and
an unpacked tile of weights. Attention keeps a tile of queries and their sums.
"""

from sharkrun.bundle.manifest import Manifest
from sharkrun.bundle.signature import WORKER_MEMORY

_IREE_UNIT = 4096  # A kernel asks for its scratch in multiples of this.
_BYTES_PER_INPUT = 32 * 4
_AMX_BYTES_PER_INPUT = 128 * 2
_BYTES_PER_HEAD_DIMENSION = 2200
_FIXED_BYTES = 128 << 10  # For padding, a projection's sums, and adapters' low-rank rows.


def scratch_bytes(manifest: Manifest) -> int:
    """Returns a bound on what the bundle's kernels use."""
    if manifest.scratch_bytes:
        return manifest.scratch_bytes + -manifest.scratch_bytes % _IREE_UNIT
    widths = [inputs for inputs, _ in manifest.adaptable.values()]
    if not widths:  # The manifest is too old to list them.
        return WORKER_MEMORY
    if "router" in manifest.workload:
        # Experts are not listed. Their work is at least their width times the model's.
        down = manifest.workload["down"]
        widths.append((down.products + down.pick_products) // min(widths))
    per_input = _AMX_BYTES_PER_INPUT if "amx-tile" in manifest.cpu_features else _BYTES_PER_INPUT
    head_dim = max((spec.head_dim for spec in manifest.cache_specs), default=0)
    needed = max(per_input * max(widths), _BYTES_PER_HEAD_DIMENSION * head_dim)
    return min(_FIXED_BYTES + needed, WORKER_MEMORY)
