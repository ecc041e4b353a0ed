"""Tensors that have no values, and record what is done to them as nodes.

As in torch, a tensor is a strided view of a storage that others may share. The storage holds a
node, and an assignment replaces that node. So views and in-place ops need no rules of their own.

An op on constants is computed at once. One that no activation affects is deferred, as a call of
torch. Only the rest have to be lowered.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._functorch import is_batchedtensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from sharkrun.export.per_token.graph import (
    Constant,
    Deferred,
    Depends,
    Join,
    Layout,
    Node,
    Unsupported,
    Untraceable,
    view,
)

aten = torch.ops.aten
# The ops that fill a new tensor, and with what. None stands for their last argument.
_FILLS = {
    **dict.fromkeys([aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty], 0),
    **dict.fromkeys([aten.zeros, aten.zeros_like, aten.new_zeros], 0),
    **dict.fromkeys([aten.ones, aten.ones_like, aten.new_ones], 1),
    **dict.fromkeys([aten.full, aten.full_like, aten.new_full], None),
}


@dataclass(eq=False)
class Storage:
    node: Node
    is_writable: bool = True  # False if it outlives the traced call.


class Traced(Tensor):
    """A tensor whose contents are a node."""

    contents: Storage
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]  # noqa: SLF001

    @classmethod
    def of(cls, node: Node, shape: Sequence[int], dtype: torch.dtype) -> Traced:
        """Makes a contiguous tensor with a storage of its own."""
        tensor = cls._make_wrapper_subclass(
            cls, tuple(shape), dtype=dtype, device=torch.device("cpu")
        )
        tensor.contents = Storage(node)
        return tensor

    def alias(self, shape: Sequence[int], strides: Sequence[int], offset: int) -> Traced:
        """Makes another view of the same storage."""
        tensor = self._make_wrapper_subclass(
            Traced, tuple(shape), tuple(strides), offset, dtype=self.dtype, device=self.device
        )
        tensor.contents = self.contents
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise Untraceable(f"calls {function} on a tensor that it kept from an earlier call")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Traced({list(self.shape)}, {self.dtype})"


def traced(tensor: Tensor) -> Traced:
    """Makes a constant of a tensor from outside the trace."""
    if isinstance(tensor, Traced):
        return tensor
    with _disable_current_modes():
        lifted = Traced.of(Constant(tensor.detach().clone()), tensor.shape, tensor.dtype)
    lifted.contents.is_writable = False
    return lifted


def node_of(tensor: Tensor) -> Node:
    """Returns the node of a tensor's present elements, in row-major order."""
    tensor = traced(tensor)
    return view(tensor.contents.node, Layout.of(tensor))


class _Geometry(NamedTuple):
    """All of a tensor but its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> _Geometry:
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    def on(self, flat: Tensor) -> Tensor:
        """Views a flat tensor, which may be one that `torch.vmap` has batched."""
        if is_batchedtensor(flat):
            return flat[Layout(self.shape, self.strides, self.offset).indexes()].reshape(self.shape)
        if flat.stride() == (0,):
            return flat[0].expand(self.shape)
        flat = flat.contiguous()
        return flat.as_strided(self.shape, self.strides, self.offset + flat.storage_offset())


class Call:
    """A call of a torch op, with the geometry of each tensor in place of the tensor."""

    def __init__(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.function = function
        self.tensors: list[Traced] = []
        self.args = [self._abstract(each) for each in args]
        self.kwargs = {name: self._abstract(each) for name, each in kwargs.items()}
        self.key = (function, repr(self.args), repr(self.kwargs))

    def _abstract(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            self.tensors.append(traced(value))
            return _Geometry.of(self.tensors[-1])
        return [self._abstract(each) for each in value] if isinstance(value, list) else value

    def run(self, *storages: Tensor, **overrides: Any) -> Any:
        """Makes the call, given the flat contents of each tensor's storage."""
        remaining = iter(storages)

        def concrete(value: Any) -> Any:
            if isinstance(value, _Geometry):
                return value.on(next(remaining))
            return [concrete(each) for each in value] if isinstance(value, list) else value

        args = [concrete(each) for each in self.args]
        kwargs = {name: overrides.get(name, concrete(each)) for name, each in self.kwargs.items()}
        return self.function(*args, **kwargs)

    def result(self, index: int, *storages: Tensor) -> Tensor:
        return tree_leaves(self.run(*storages))[index].reshape(-1)

    def meta_results(self) -> Any:
        """Returns tensors like the results, with no values."""
        if self.key not in _META_RESULTS:
            storages = [
                torch.empty(each.contents.node.size, dtype=each.dtype, device="meta")
                for each in self.tensors
            ]
            try:
                _META_RESULTS[self.key] = self.run(*storages, device="meta")
            except NotImplementedError:
                reason = f"calls {self.function}, whose result has a shape that varies"
                raise Untraceable(reason) from None
        return _META_RESULTS[self.key]


_META_RESULTS: dict[Any, Any] = {}  # Layers are alike, and torch's meta kernels are slow.


class Tracer(TorchDispatchMode):
    """While it is active, torch's ops give `Traced` tensors."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._deferred: dict[Any, Deferred] = {}  # So that layers share what they each compute.

    def lower(self, function: Any, args: Any, kwargs: Any, like: Any) -> Any:
        """Records an op on activations. `like` has meta tensors in the form of its results."""
        raise NotImplementedError

    def compute(self, call: Call, values: list[Tensor]) -> Any:
        """Makes a call on constants."""
        return call.run(*values)

    def decide(self, node: Node) -> Any:
        """Returns the one value of a node that is not constant, for Python to branch on."""
        raise Untraceable("has control flow that depends on a tensor's values")

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunction():  # noqa: SLF001
            return self.record(function, args, kwargs or {})

    def record(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Gives the results of any op."""
        packet = function.overloadpacket
        if function.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            with self:  # torch does this itself, except in code that a rule runs.
                return function.decompose(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in function.tags:
            raise Untraceable(f"draws random numbers with {function}")
        if function._schema.is_mutable:  # noqa: SLF001
            return self._assign(function, args, kwargs)
        call = Call(function, args, kwargs)
        if packet is aten.lift_fresh:  # As in `torch.tensor`.
            call.tensors[0].contents.is_writable = True
            return call.tensors[0]
        is_view = function.is_view or packet is aten._unsafe_view  # noqa: SLF001
        if is_view and packet not in (aten.view_as_real, aten.view_as_complex):
            return tree_map(functools.partial(_alias, call.tensors[0]), call.meta_results())
        nodes = [each.contents.node for each in call.tensors]
        if packet in _FILLS:
            like = Call(function, args, kwargs | {"device": "meta"}).meta_results()
            fill = args[-1] if _FILLS[packet] is None else _FILLS[packet]
            values = torch.tensor(fill, dtype=like.dtype).expand(like.numel())  # It may be huge.
            return Traced.of(Constant(values), like.shape, like.dtype)
        if all(isinstance(node, Constant) for node in nodes):
            storages = [node.values for node in nodes if isinstance(node, Constant)]
            return tree_map(_constant, self.compute(call, storages))
        if packet is aten.equal:
            with self:
                return args[0].shape == args[1].shape and bool(torch.eq(*args).all())
        if packet is aten._local_scalar_dense:  # noqa: SLF001
            return self.decide(node_of(args[0]))
        like = call.meta_results()
        if any(Depends.ACTIVATIONS in node.depends for node in nodes):
            return self.lower(function, args, kwargs, like)
        return self.defer(call, like)

    def defer(self, call: Call, like: Any) -> Any:
        """Records an op that no activation affects."""
        nodes = [each.contents.node for each in call.tensors]
        operands = tuple(_identity(node) for node in nodes)
        results = []
        for index, meta in enumerate(tree_leaves(like)):
            node = Deferred(meta.numel(), nodes, functools.partial(call.result, index))
            node = self._deferred.setdefault((call.key, operands, index), node)
            results.append(Traced.of(node, meta.shape, meta.dtype))
        return results[0] if isinstance(like, Tensor) else type(like)(results)

    def _assign(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """Runs an in-place op as its pure form and an assignment."""
        target = args[0]
        name = function.overloadpacket.__name__
        if not name.endswith("_") or torch.Tag.inplace_view in function.tags:
            raise Untraceable(f"calls {function}")
        if not isinstance(target, Traced) or not target.contents.is_writable:
            raise Untraceable(f"changes its own state with {function}")
        with self:
            value = args[1] if name == "copy_" else getattr(aten, name[:-1])(*args, **kwargs)
            value = value.to(target.dtype).expand(target.shape).clone()
        storage = target.contents
        old, new, place = storage.node, node_of(value), Layout.of(target)
        if place == Layout.whole(old.size):
            storage.node = new
        elif isinstance(old, Constant) and isinstance(new, Constant):
            storage.node = Constant(_overwritten(place, old.values, new.values))
        elif Depends.ACTIVATIONS in old.depends | new.depends:
            storage.node = Join(old.size, [(old, Layout.whole(old.size)), (new, place)])
        else:
            storage.node = Deferred(old.size, [old, new], functools.partial(_overwritten, place))
        return target


def _overwritten(place: Layout, old: Tensor, new: Tensor) -> Tensor:
    return old.index_put([torch.from_numpy(place.indexes())], new)


def _identity(node: Node) -> Any:
    """Tells nodes apart, but not equal constants of one number."""
    is_number = isinstance(node, Constant) and node.size == 1
    return repr(node.values.item()) if isinstance(node, Constant) and is_number else node


def _alias(base: Traced, like: Tensor) -> Traced:
    if like.dtype != base.dtype:
        node = Unsupported(math.prod(like.shape), f"views {base.dtype} as {like.dtype}")
        return Traced.of(node, like.shape, like.dtype)
    return base.alias(like.shape, like.stride(), int(like.storage_offset()))


def _constant(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return Traced.of(Constant(value.contiguous()), value.shape, value.dtype)
