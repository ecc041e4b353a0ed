"""How to sample from one position's logits, and the results."""

import hashlib
import struct
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sharkrun.requests import TopLogprobs

EDIT = struct.Struct("<iff")  # A row of the signature's `edits`.


class Penalties(NamedTuple):
    """What a token loses for having appeared in its sequence. The module keeps the history."""

    repetition: float = 1.0  # Applies to the prompt's tokens too.
    presence: float = 0.0
    frequency: float = 0.0
    prompt_length: int = 0

    @property
    def have_effect(self) -> bool:
        return self.repetition != 1 or bool(self.presence or self.frequency)


class Selection(NamedTuple):
    """The sampling parameters for one position. The default is greedy."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    key: int = 0  # 64 bits, from `draw_key`.
    num_top: int = 0  # How many of the likeliest tokens to report.
    target: int | None = None  # A token to score, in place of sampling one.
    edits: bytes = b""  # Rows of `EDIT`. Selections with equal ones share them in a step.
    mask: bytes | None = None  # A bit for each token, least significant first.
    penalties: Penalties | None = None
    segments: tuple[int, int] = (0, 0)  # For a pooling model: the fields of `Segment`.


class Selected(NamedTuple):
    """The token that was sampled or scored at one position."""

    token: int
    logprob: float
    top: TopLogprobs


class Outcome(NamedTuple):
    """A task's result for each selection, with a row of logits each if they were asked for."""

    selected: list[Selected]
    logits: NDArray[np.float32] | None
    start: float  # On the monotonic clock.
    seconds: float


def pack_biases(biases: Mapping[int, float]) -> bytes:
    """Returns the edits that add a bias to each of these tokens' logits."""
    return b"".join([EDIT.pack(token, 1.0, bias) for token, bias in biases.items()])


def draw_key(seed: int, choice: int, position: int) -> int:
    """Seeds one sample's noise from these alone, so batching and preemption cannot change it."""
    message = struct.pack("<3Q", seed % 2**64, choice, position)
    return int.from_bytes(hashlib.blake2b(message, digest_size=8).digest(), "little")
