"""Decides whether one of transformers' mask functions is causal, or a sliding window."""

from collections.abc import Callable

import torch
from torch import Tensor

from sharkrun.export.per_token import Untraceable

_MAX_PAIRS = 1 << 24  # Of queries and keys, in the rows that are compared whole.
_PAIRS_AT_ONCE = 1 << 22


def window_of(mask_function: Callable[..., Tensor], context: int, name: str) -> int:
    """Gives how many positions a token sees, or 0 if it sees all before it. Refuses other masks.

    Up to a context of 4,096 it tries every pair. Beyond that it tries both edges of every
    query's window, and all the keys of evenly spaced queries.
    """
    zero = torch.zeros((), dtype=torch.long)
    positions = torch.arange(context)

    def sees(queries: Tensor, keys: Tensor) -> Tensor:
        return mask_function(zero, zero, queries, keys)

    window = int(sees(positions[-1], positions).expand(context).sum())

    def require_window(queries: Tensor, keys: Tensor) -> None:
        seen = sees(queries, keys)
        if (seen & (keys > queries)).any():
            raise Untraceable(f"lets a token in {name} see later ones")
        if not window or (seen != (keys <= queries) & (keys > queries - window)).any():
            raise Untraceable(f"has a mask in {name} that is neither causal nor a sliding window")

    for distance in (-1, 0, window - 1, window):
        require_window(positions, (positions - distance).clamp(0, context - 1))
    num_rows = min(context, max(_MAX_PAIRS // context, 2))
    queries = torch.arange(num_rows) * (context - 1) // (num_rows - 1)
    for some in queries.split(max(_PAIRS_AT_ONCE // context, 1)):
        require_window(some[:, None], positions)
    return 0 if window == context else window
