"""Which tensors decide how a bundle stores its weights, and what makes a tensor unfit."""

from collections.abc import Iterable

from torch import Tensor

from sharkrun.errors import SharkrunError

_NARROW = 8  # A matrix with a side up to this long is a score head or the like.


def is_large_matrix(name: str, shape: tuple[int, ...]) -> bool:
    """Masks and routers are not: they are often kept wider than the bulk of a model."""
    is_weight = name.endswith(".weight") and not name.endswith(".gate.weight")
    return is_weight and len(shape) == 2 and min(shape) > _NARROW


def lossless_kind(kinds: Iterable[str]) -> str:
    """Neither f16 nor bf16 holds all of the other's values."""
    distinct = set(kinds)
    return distinct.pop() if len(distinct) == 1 else "f32"


def require_finite(name: str, tensor: Tensor) -> Tensor:
    if tensor.numel() and not all(extreme.isfinite() for extreme in tensor.aminmax()):
        raise SharkrunError(f"{name} holds NaN or infinity: the checkpoint is damaged")
    return tensor
