"""A small compiler from plain torch code on one token to one fused kernel.

    gate = per_token(lambda x, g: x * g.sigmoid(), 512, 512, label="gate")
    y = gate(x, g)  # All are [tokens, 512].

graph       the nodes that a computation is recorded as
tracing     tensors that record what is done to them
lowering    torch's ops in terms of those nodes
schedule    turns nodes into the loops of an `ops.PerToken`, whose kernel is in `kernels/common`
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sharkrun.export.ops import PerToken
from sharkrun.export.per_token.graph import Input, Untraceable
from sharkrun.export.per_token.lowering import Lowering
from sharkrun.export.per_token.schedule import schedule
from sharkrun.export.per_token.tracing import Traced, node_of

__all__ = ["Untraceable", "per_token"]


def per_token(
    function: Callable[..., Tensor | Sequence[Tensor]], *widths: int, label: str = "per_token"
) -> PerToken:
    """Compiles a function that takes a 1-D f32 tensor of each width.

    Its results are flattened, and are f32, or i32 if they are integers. Infinite constants become
    3e38, and `topk` gives a tie to the lower index. Equal programs compare equal, so layers that
    are alike share a kernel. Code that cannot be compiled raises `Untraceable`.
    """
    inputs = [Input(width) for width in widths]
    with torch.no_grad(), torch.device("cpu"), Lowering():
        returned = function(*(Traced.of(each, [each.size], torch.float32) for each in inputs))
    results = [returned] if isinstance(returned, Tensor) else returned
    outputs = [(node_of(each), "f32" if each.is_floating_point() else "i32") for each in results]
    return schedule(label, [[each] for each in inputs], outputs)
