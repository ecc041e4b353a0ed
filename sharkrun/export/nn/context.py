"""What the layers on one device share during a forward pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from sharkrun.export.nn.adapters import Adapters
from sharkrun.export.nn.rotary import RotaryTables


@dataclass
class ForwardContext:
    """`bundle.signature` describes the tensors."""

    rows: Tensor  # For each sequence: its first token, that token's position, and its page table.
    cache: list[Tensor]  # A mixer replaces its buffer here with the one that its last op returns.
    one_token_rows: bool  # True in `decode`.
    rotary: RotaryTables
    pool_table: Tensor | None = None  # `window_rows` or `states`, if the model has such a pool.
    adapters: Adapters | None = None  # In an adapted entry point.
    segments: Tensor | None = None  # In a pooling model.
    peers: Sequence[ForwardContext] = ()  # On the first device: the contexts of the others.
    # For a model with a vision tower:
    images: tuple[Tensor, Tensor] | None = None  # `image_tokens` and `features`, in `prefill`.
    token_angles: Tensor | None = None  # Each token's, if a mixer has to rotate by several axes.
