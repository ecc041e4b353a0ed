"""What each layer of a model keeps of a sequence between steps.

A layer's mixer declares its spec. Export lays out the cache buffers from the specs, the manifest
stores them, and the scheduler checks that it knows how to manage them.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from sharkrun.errors import SharkrunError

FULL = "full"  # Keys and values for every token.
WINDOW = "window"  # The same, of which a token reads only the last `window`.
SHARED = "shared"  # Nothing: it reads the keys and values of the layer `source`.
STATE = "state"  # A recurrent state of `state_size` floats, whatever the sequence's length.
NONE = "none"  # Nothing: an encoder's layer sees a whole sequence in one step.


@dataclass(frozen=True)
class CacheSpec:
    kind: str
    num_kv_heads: int = 0
    head_dim: int = 0
    window: int = 0
    is_latent: bool = False  # One vector for each token is both its key and its value.
    source: int = 0
    state_size: int = 0


def keeps_nothing(specs: Collection[CacheSpec]) -> bool:
    """Whether these are an encoder's layers."""
    return bool(specs) and all(spec.kind == NONE for spec in specs)


def require_paged(specs: Iterable[CacheSpec]) -> None:
    """Refuses a kind of cache that this release cannot manage."""
    for layer, spec in enumerate(specs):
        if spec.kind not in (FULL, WINDOW, SHARED, STATE, NONE):
            raise SharkrunError(
                f"layer {layer} keeps a cache of the unknown kind {spec.kind!r}: upgrade sharkrun"
            )
