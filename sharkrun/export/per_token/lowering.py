"""Lowers torch's ops on activations to nodes.

A few ops are primitives, which make a node. Each of the others has a rule that is plain torch code
in simpler ops: one from this file, or else torch's own decomposition. Nothing is read or written at
a computed address, so `gather`, `scatter` and `topk` compare indexes and reduce.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_map

from sharkrun.export.ops.per_token import FUNCTIONS
from sharkrun.export.per_token.graph import (
    Apply,
    Join,
    Layout,
    Node,
    Reduce,
    Unsupported,
    Untraceable,
    view,
)
from sharkrun.export.per_token.tracing import Traced, Tracer, aten, node_of

MAX_ELEMENTS = 1 << 22  # Of any one value. So `topk` takes up to 2,048 candidates.

_Rule = Callable[..., Any]
_RULES: dict[Any, _Rule] = {}


class Lowering(Tracer):
    def lower(self, function: Any, args: Any, kwargs: Any, like: Any) -> Any:
        rule = _RULES.get(function) or _RULES.get(function.overloadpacket)
        rule = rule or decomposition_table.get(function)
        try:
            with self:
                results = rule(*args, **kwargs) if rule else NotImplemented
                if results is NotImplemented:
                    raise Untraceable(f"calls {function} on activations")
                if isinstance(like, Tensor):
                    return _as(results, like)
                return type(like)([_as(*pair) for pair in zip(results, like, strict=True)])
        except Untraceable as error:
            return tree_map(functools.partial(_unsupported, str(error)), like)


def _unsupported(reason: str, like: Tensor) -> Tensor:
    return Traced.of(Unsupported(like.numel(), reason), like.shape, like.dtype)


def _as(result: Tensor, like: Tensor) -> Tensor:
    """Gives a rule's result the type that torch's op has, and a storage of its own."""
    return Traced.of(node_of(result.expand(like.shape)), like.shape, like.dtype)


def _rule(*functions: Any) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(functions, rule))
        return rule

    return register


# The primitives. Their results are called f32 until `_as` names the real type.


def _new(node: Node, shape: Sequence[int]) -> Tensor:
    if node.size > MAX_ELEMENTS:
        raise Untraceable(f"computes {node.size:,} numbers at once, of at most {MAX_ELEMENTS:,}")
    return Traced.of(node, shape, torch.float32)


def _apply(function: str, *operands: Tensor | float) -> Tensor:
    tensors = [x if isinstance(x, Tensor) else torch.full((), float(x)) for x in operands]
    if any(tensor.is_complex() for tensor in tensors):
        raise Untraceable("computes with complex numbers")
    tensors = list(torch.broadcast_tensors(*tensors))
    return _new(Apply(function, [node_of(tensor) for tensor in tensors]), tensors[0].shape)


def _reduce(reduction: str, x: Tensor, dim: Any = None, keepdim: bool = False, **_: Any) -> Tensor:
    named = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    reduced = sorted(axis % x.ndim for axis in named) if x.ndim else []
    kept = [axis for axis in range(x.ndim) if axis not in reduced]
    run = math.prod(x.shape[axis] for axis in reduced)
    if run == 0:
        return NotImplemented
    node = node_of(x.permute([*kept, *reduced]))
    shape = [1 if axis in reduced else size for axis, size in enumerate(x.shape)]
    shape = shape if keepdim else [shape[axis] for axis in kept]
    return _new(Reduce(reduction, node, run) if run > 1 else node, shape)


@_rule(aten.cat)
def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    parts = [part for part in tensors if part.numel()] or tensors[:1]
    if len(parts) == 1:
        return parts[0]
    shape = list(parts[0].shape)
    shape[dim] = sum(part.shape[dim] for part in parts)
    places = torch.zeros(shape).split([part.shape[dim] for part in parts], dim)
    pieces = [(node_of(x), Layout.of(place)) for x, place in zip(parts, places, strict=True)]
    return _new(Join(math.prod(shape), pieces), shape)


@_rule(aten.flip)
def _flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    x = x.contiguous()
    strides = list(x.stride())
    offset = 0
    for dim in dims:
        offset += strides[dim] * (x.shape[dim] - 1)
        strides[dim] *= -1
    return _new(view(node_of(x), Layout.merged(x.shape, strides, offset)), x.shape)


@_rule(aten._to_copy, aten.clone)  # noqa: SLF001
def _convert(x: Tensor, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    """Floats of every width are f32."""
    if dtype == torch.bool:
        return x != 0
    if dtype and x.is_floating_point() and not dtype.is_floating_point:
        return x.trunc()
    return x


_RULES |= {
    getattr(aten, name): functools.partial(_apply, name)
    for name in FUNCTIONS.keys() - {"gelu_tanh"}
}
_RULES |= {getattr(aten, name): functools.partial(_reduce, name) for name in ("sum", "amax")}

# Element by element.


@_rule(aten.add)
def _add(a: Tensor, b: Any, alpha: float = 1) -> Tensor:
    if torch.result_type(a, b) == torch.bool:
        return _apply("maximum", a, b)
    return _apply("add", a, b if alpha == 1 else b * alpha)


@_rule(aten.mul)
def _mul(a: Tensor, b: Any) -> Tensor:
    if not isinstance(b, Tensor):
        return a if b == 1 else _apply("mul", a, b)
    if not (a.is_complex() and b.is_complex()):
        return _apply("mul", a, b)
    a_real, a_imag = torch.view_as_real(a).unbind(-1)
    b_real, b_imag = torch.view_as_real(b).unbind(-1)
    parts = [a_real * b_real - a_imag * b_imag, a_real * b_imag + a_imag * b_real]
    return torch.view_as_complex(torch.stack(parts, -1))


class _Complex(Unsupported):
    """Complex numbers, as some rotary embeddings use. They can be multiplied, and nothing else."""

    def __init__(self, pairs: Node) -> None:
        super().__init__(pairs.size // 2, "computes with complex numbers")
        self.pairs = pairs


@_rule(aten.view_as_complex)
def _view_as_complex(x: Tensor) -> Tensor:
    return _new(_Complex(node_of(x)), x.shape[:-1])


@_rule(aten.view_as_real)
def _view_as_real(x: Tensor) -> Tensor:
    node = node_of(x)
    return _new(node.pairs, [*x.shape, 2]) if isinstance(node, _Complex) else NotImplemented


@_rule(aten.div)
def _div(a: Tensor, b: Any, rounding_mode: str | None = None) -> Tensor:
    quotient = _apply("div", a, b)
    if rounding_mode is None:
        return quotient
    if torch.result_type(a, b).is_floating_point:
        return quotient.floor() if rounding_mode == "floor" else quotient.trunc()
    # A GPU's division is not exact, so take the nearest integer and correct it.
    nearest = (quotient + 0.5).floor()
    rest = a - nearest * b
    floor = nearest - (rest * b < 0).float()
    return floor if rounding_mode == "floor" else floor + ((rest != 0) & (floor < 0)).float()


@_rule(aten.pow.Tensor_Scalar)
def _power(x: Tensor, exponent: float) -> Tensor:
    if exponent < 0:
        return 1 / _power(x, -exponent)
    if exponent == 0.5:
        return x.sqrt()
    if exponent in range(1, 9):
        return functools.reduce(torch.mul, [x] * int(exponent))
    return NotImplemented if exponent % 1 == 0 else (x.log() * exponent).exp()


@_rule(aten.clamp)
def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    x = x if min is None else _apply("maximum", x, min)
    return x if max is None else _apply("minimum", x, max)


@_rule(aten.gelu)
def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return _apply("gelu_tanh", x)
    return x * 0.5 * (1 + (x * math.sqrt(0.5)).erf())


@_rule(aten.softplus)
def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    if beta != 1:
        return _softplus(x * beta, 1, threshold) / beta
    return torch.where(x > threshold, x, x.exp().log1p())


def _on_conditions(rule: _Rule) -> _Rule:
    return lambda *xs: rule(*xs) if xs[0].dtype == torch.bool else NotImplemented


_RULES |= {
    aten.sub: lambda a, b, alpha=1: _apply("sub", a, b if alpha == 1 else b * alpha),
    aten.rsub: lambda a, b, alpha=1: _apply("sub", b, a if alpha == 1 else a * alpha),
    torch.ops.prims.convert_element_type: _convert,
    aten.neg: lambda x: x * -1,
    aten.reciprocal: lambda x: _apply("div", 1, x),
    aten.rsqrt: lambda x: _apply("div", 1, x.sqrt()),
    aten.floor_divide: lambda a, b: _div(a, b, "floor"),
    aten.remainder: lambda a, b: a - _div(a, b, "floor") * b,
    aten.ceil: lambda x: -(-x).floor(),
    aten.trunc: lambda x: torch.where(x < 0, x.ceil(), x.floor()),
    aten.sign: lambda x: (x > 0).float() - (x < 0).float(),
    aten.sigmoid: lambda x: _apply("div", 1, 1 + (-x).exp()),
    aten.relu: lambda x: _apply("maximum", x, 0),
    aten.clamp_min: lambda x, low: _apply("maximum", x, low),
    aten.clamp_max: lambda x, high: _apply("minimum", x, high),
    aten.gt: lambda a, b: _apply("lt", b, a),
    aten.ge: lambda a, b: _apply("le", b, a),
    aten.ne: lambda a, b: 1 - _apply("eq", a, b),
    aten.isnan: lambda x: x != x,
    aten.isinf: lambda x: x.abs() >= math.inf,
    aten.masked_fill: lambda x, mask, value: _apply("where", mask, value, x),
    aten.fill: lambda x, value: _apply("where", 1, value, x),
    aten.zero: torch.zeros_like,
    aten.logical_not: lambda x: x == 0,
    aten.logical_and: lambda a, b: _apply("mul", a != 0, b != 0),
    aten.logical_or: lambda a, b: _apply("maximum", a != 0, b != 0),
    aten.bitwise_not: _on_conditions(lambda x: x == 0),
    aten.bitwise_and: _on_conditions(lambda a, b: _apply("mul", a, b)),
    aten.bitwise_or: _on_conditions(lambda a, b: _apply("maximum", a, b)),
}

# Reductions.


@_rule(aten.mean)
def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, **_: Any) -> Tensor:
    total = _reduce("sum", x, dim, keepdim)
    return total / (x.numel() // total.numel())


@_rule(aten.var.correction)
def _variance(x: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Tensor:
    squares = _reduce("sum", (x - _mean(x, dim, True)) ** 2, dim, keepdim)
    return squares / (x.numel() // squares.numel() - (1 if correction is None else correction))


@_rule(aten.native_layer_norm)
def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    dims = list(range(-len(shape), 0))
    mean = x.mean(dims, keepdim=True)
    scale = (((x - mean) ** 2).mean(dims, keepdim=True) + epsilon).rsqrt()
    y = (x - mean) * scale
    y = y if weight is None else y * weight
    return y if bias is None else y + bias, mean, scale


@_rule(aten.linalg_vector_norm)
def _norm(x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, **_: Any) -> Tensor:
    if ord == 1:
        return _reduce("sum", x.abs(), dim, keepdim)
    return _reduce("sum", x * x, dim, keepdim).sqrt() if ord == 2 else NotImplemented


@_rule(aten._softmax)  # noqa: SLF001
def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    weights = (x - x.amax(dim, keepdim=True)).exp()
    return weights / weights.sum(dim, keepdim=True)


@_rule(aten.max.dim)
def _max(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    x = x.movedim(dim, -1)
    best = x.amax(-1, keepdim=True)
    last = x.shape[-1] - 1
    index = torch.where(x == best, torch.arange(last + 1), last).amin(-1, keepdim=True)
    best, index = best.movedim(-1, dim), index.movedim(-1, dim)
    return (best, index) if keepdim else (best.squeeze(dim), index.squeeze(dim))


@_rule(aten.cumsum)
def _cumulative_sum(x: Tensor, dim: int, **_: Any) -> Tensor:
    index = torch.arange(x.shape[dim])
    counts = _apply("le", index, index[:, None])
    return _apply("where", counts, x.movedim(dim, -1).unsqueeze(-2), 0).sum(-1).movedim(-1, dim)


_RULES |= {
    aten.amin: lambda x, dim=(), keepdim=False: -(-x).amax(dim, keepdim),
    aten.max.default: lambda x: x.amax(),
    aten.min.default: lambda x: x.amin(),
    aten.argmax: lambda x, dim=None, keepdim=False: (
        _max(x.flatten(), 0)[1] if dim is None else _max(x, dim, keepdim)[1]
    ),
    aten.any: lambda x, dim=None, keepdim=False: _reduce("amax", x != 0, dim, keepdim),
    aten.all: lambda x, dim=None, keepdim=False: 1 - _reduce("amax", x == 0, dim, keepdim),
    aten.dot: lambda a, b: (a * b).sum(),
    aten.mv: lambda a, b: (a * b).sum(-1),
    aten.mm: lambda a, b: (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2),
    aten.bmm: lambda a, b: (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2),
}

# Selection by computed indexes.


def _matches(index: Tensor, size: int) -> Tensor:
    """Returns [..., size]: whether each of `range(size)` is the index."""
    return _apply("eq", index.unsqueeze(-1), torch.arange(size))


@_rule(aten.gather)
def _gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    x, index = x.movedim(dim, -1), index.movedim(dim, -1)
    x = x[tuple(slice(size) for size in index.shape[:-1])]
    chosen = _apply("where", _matches(index, x.shape[-1]), x.unsqueeze(-2), 0)
    return chosen.sum(-1).movedim(-1, dim)


@_rule(aten.index_select)
def _index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    x = x.movedim(dim, -1)
    return _gather(x, -1, index.expand(*x.shape[:-1], index.numel())).movedim(-1, dim)


@_rule(aten.index.Tensor)
def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) != 1 or given[0][1].dtype == torch.bool:
        return NotImplemented
    ((dim, index),) = given
    chosen = _index_select(x, dim, torch.where(index < 0, index + x.shape[dim], index).flatten())
    return chosen.reshape(*x.shape[:dim], *index.shape, *x.shape[dim + 1 :])


@_rule(aten.scatter.src, aten.scatter.value)
def _scatter(x: Tensor, dim: int, index: Tensor, source: Tensor | float) -> Tensor:
    """Where an index is repeated, its largest value is kept."""
    x, index = x.movedim(dim, -1), index.movedim(dim, -1)
    if x.shape[:-1] != index.shape[:-1]:
        return NotImplemented
    if isinstance(source, Tensor):
        source = source.movedim(dim, -1)[tuple(slice(size) for size in index.shape)]
        source = _apply("where", _matches(index, x.shape[-1]), source.unsqueeze(-1), -math.inf)
        source = source.amax(-2)
    return _apply("where", _matches(index, x.shape[-1]).amax(-2), source, x).movedim(-1, dim)


@_rule(aten.topk)
def _top_k(
    x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    """An element's rank is the number that come before it. A tie goes to the lower index."""
    x = x.movedim(dim, -1)
    key = x if largest else -x
    index = torch.arange(x.shape[-1])
    own, other = key.unsqueeze(-2), key.unsqueeze(-1)
    is_earlier = _apply("lt", index[:, None], index)
    rank = _apply("where", is_earlier, own <= other, own < other).sum(-2)
    # A maximum is a valid index even if NaNs give several elements one rank.
    best = _apply("where", _matches(rank, k), index[:, None], 0).amax(-2)
    return _gather(x, -1, best).movedim(-1, dim), best.movedim(-1, dim)


@_rule(aten.sort)
def _sort(x: Tensor, dim: int = -1, descending: bool = False, **_: Any) -> tuple[Tensor, Tensor]:
    return _top_k(x, x.shape[dim], dim, descending)


# Copies.


@_rule(aten.repeat)
def _repeat(x: Tensor, counts: Sequence[int]) -> Tensor:
    sizes = [*[1] * (len(counts) - x.ndim), *x.shape]
    pairs = list(zip(counts, sizes, strict=True))
    spaced = x.reshape([each for size in sizes for each in (1, size)])
    repeated = spaced.expand([each for pair in pairs for each in pair])
    return repeated.reshape([count * size for count, size in pairs])


@_rule(aten.constant_pad_nd)
def _pad(x: Tensor, pads: Sequence[int], value: float = 0) -> Tensor:
    for axis, (before, after) in enumerate(zip(pads[::2], pads[1::2], strict=True)):
        x = x.movedim(-1 - axis, -1)
        x = x[..., max(-before, 0) : x.shape[-1] - max(-after, 0)]
        edges = [torch.full((*x.shape[:-1], max(size, 0)), value) for size in (before, after)]
        x = _cat([edges[0], x, edges[1]], -1).movedim(-1, -1 - axis)
    return x
