"""Which tensors decide how a bundle stores its weights, and what makes a tensor unfit."""

from collections.abc import Iterable

from torch import Tensor

from sharkrun.errors import SharkrunError

_NARROW = 8  # A matrix with a side up to this long is a score head or the like.


def is_large_matrix(name: str, shape: tuple[int, ...]) -> bool:
    """Whether a tensor is part of a model's bulk. Masks and routers, often kept wider, are not."""
    is_weight = name.endswith(".weight") and not name.endswith(".gate.weight")
    return is_weight and len(shape) == 2 and min(shape) > _NARROW


def lossless_kind(kinds: Iterable[str]) -> str:
    """Names the smallest float format that holds all these. Mixing f16 and bf16 takes f32."""
    distinct = set(kinds)
    return distinct.pop() if len(distinct) == 1 else "f32"


def require_finite(name: str, tensor: Tensor) -> Tensor:
    """Returns the tensor, or refuses the checkpoint if it holds NaN or infinity."""
    if name.endswith(("put_min", "put_max")) and not tensor.isnan().any():
        return tensor  # A bound on a projection's input or output may be infinite.
    if tensor.numel() and not all(extreme.isfinite() for extreme in tensor.aminmax()):
        raise SharkrunError(f"{name} holds NaN or infinity: the checkpoint is damaged")
    return tensor
