"""Runs transformers' model, and intercepts the calls that become our ops.

Each is described by a frozen dataclass, takes tensors of [tokens, width], and gives one. A subclass
of `Run` decides what it gives. Everything between such calls is the model's own code.
"""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from sharkrun.export.checkpoint.stacked_experts import INTERLEAVED_TYPES
from sharkrun.export.models import limits
from sharkrun.export.per_token import Untraceable
from sharkrun.export.transformers_route.reference import (
    EXPERTS_IMPLEMENTATION,
    Reference,
    refusing_failures,
)

_MASK_STRIDES = (0, 0, 2, 1)  # It takes little memory, and a transpose shows.
_TRANSPOSES = (Tensor.t, Tensor.T.__get__)  # type: ignore[attr-defined]
# Arguments of attention that say nothing beyond the mask, or that models only pass along.
_IDLE_ARGUMENTS = {
    *("sliding_window", "is_causal", "position_ids", "use_cache", "dropout", "return_dict"),
    *("output_attentions", "output_hidden_states", "output_router_logits", "logits_to_keep"),
}


@dataclass(frozen=True)
class Lookup:
    """Gives the row of a table for each token. It takes no tensor."""

    name: str  # Of the table, without `.weight`, as for every matrix here.
    num_rows: int
    width: int


@dataclass(frozen=True)
class Product:
    """Multiplies by one or more matrices, and gives their results one after another."""

    names: tuple[str, ...]
    inputs: int
    outputs: tuple[int, ...]
    has_bias: bool = False
    is_transposed: bool = False
    num_experts: int = 0  # If set, it comes between `Spread` and `Blend`.

    @property
    def width(self) -> int:
        return sum(self.outputs)


@dataclass(frozen=True)
class Attend:
    """Takes queries, keys and values, and sinks if it has any."""

    name: str
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    softcap: float

    @property
    def width(self) -> int:
        return self.num_heads * self.head_dim


@dataclass(frozen=True)
class Spread:
    """Takes a token, its experts and their weights. Gives the token, as one of them sees it."""

    name: str
    num_experts: int
    top_k: int
    width: int


@dataclass(frozen=True)
class Blend:
    """Takes what an expert made of a token, and gives the weighted sum over its experts."""

    name: str
    width: int


OpaqueCall = Lookup | Product | Attend | Spread | Blend


def label(call: OpaqueCall) -> str:
    """Names a call for the user."""
    return call.names[0] if isinstance(call, Product) else call.name


def module_of(weight_name: str) -> str:
    return weight_name.removesuffix(".weight")


class Run(ABC):
    """One forward pass over some tokens."""

    def __init__(self, reference: Reference, num_tokens: int) -> None:
        self.reference = reference
        self.num_tokens = num_tokens
        self._names: dict[Tensor, str] = {}
        self._masks: dict[Tensor, Callable[..., Tensor]] = {}

    @abstractmethod
    def call(self, call: OpaqueCall, *inputs: Tensor) -> Tensor:
        """Gives [tokens, call.width]."""

    @abstractmethod
    def is_lookup(self, name: str, indexes: Tensor) -> bool:
        """Whether an embedding is indexed by the tokens, and not by positions, for example."""

    def on_attention(  # noqa: B027 (most runs have nothing to add)
        self, call: Attend, mask_function: Callable[..., Tensor], module: nn.Module, *arguments: Any
    ) -> None:
        """Also gets the queries, keys and values as the model gave them, and its keywords."""

    def logits(
        self, tokens: Tensor, positions: Tensor | None, stored: Mapping[str, Tensor]
    ) -> Tensor:
        """Runs the model, with `stored` for a checkpoint's tensors. Gives [tokens, vocabulary]."""
        reference = self.reference
        self._names = {tensor: name for name, tensor in stored.items()}
        tensors = {reference.stored[name]: tensor for name, tensor in stored.items()}
        tensors |= {buffer: buffer.clone() for buffer in reference.computed_buffers()}
        # With no mask, transformers takes a jump in the positions for the start of a sequence.
        arguments = {"attention_mask": torch.ones(1, self.num_tokens, dtype=torch.long)}
        takes = inspect.signature(reference.model.forward).parameters.values()
        if positions is not None and any(
            each.name == "position_ids" or each.kind == each.VAR_KEYWORD for each in takes
        ):
            arguments["position_ids"] = positions[None]
        with (
            reference.holding(tensors),
            _replacing(ALL_ATTENTION_FUNCTIONS, "eager", self._attention),
            _replacing(ALL_MASK_ATTENTION_FUNCTIONS, "eager", self._mask),
            _replacing(ALL_EXPERTS_FUNCTIONS, EXPERTS_IMPLEMENTATION, self._experts),
            _Matrices(self),
            refusing_failures("fails when it is traced"),
        ):
            output = reference.model(
                input_ids=tokens[None], use_cache=False, return_dict=True, **arguments
            )
            return output.logits.reshape(self.num_tokens, -1)

    def is_stored(self, tensor: Tensor) -> bool:
        return tensor in self._names

    def embedding(self, indexes: Tensor, table: Tensor) -> Tensor | None:
        name = self._names.get(table)
        if name is None or not self.is_lookup(module_of(name), indexes):
            return None
        call = Lookup(module_of(name), *table.shape)
        return self.call(call).view(*indexes.shape, call.width)

    def product(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool
    ) -> Tensor | None:
        """Returns None if this is not a checkpoint's matrix times one vector for each token."""
        name = self._names.get(weight)
        if name is None or weight.ndim != 2 or x.numel() != self.num_tokens * x.shape[-1]:
            return None
        outputs, inputs = weight.shape[::-1] if is_transposed else weight.shape
        name = module_of(name)
        bias_names = self.reference.aliases.get(self._names.get(bias, ""), [])  # type: ignore[arg-type]
        has_bias = f"{name}.bias" in bias_names
        call = Product((name,), inputs, (outputs,), has_bias, is_transposed)
        y = self.call(call, x.reshape(self.num_tokens, inputs)).view(*x.shape[:-1], outputs)
        return y if has_bias or bias is None else y + bias

    def _mask(self, mask_function: Callable[..., Tensor], **_: Any) -> Tensor:
        """Gives a tensor that only stands for the mask."""
        base = torch.zeros(3 * self.num_tokens)
        self._masks[base] = mask_function
        return base.as_strided((1, 1, self.num_tokens, self.num_tokens), _MASK_STRIDES)

    def _mask_function(self, mask: Any) -> Callable[..., Tensor] | None:
        """Finds the function behind one of those tensors, or behind a slice that has all of it."""
        is_whole = (
            isinstance(mask, Tensor)
            and mask.shape == (1, 1, self.num_tokens, self.num_tokens)
            and (self.num_tokens == 1 or mask.stride()[2:] == _MASK_STRIDES[2:])
        )
        return self._masks.get(mask._base) if is_whole and not mask._version else None  # noqa: SLF001

    def _attention(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        **keywords: Any,
    ) -> tuple[Tensor, None]:
        name = self.reference.module_names[module]
        for keyword in keywords.keys() - _IDLE_ARGUMENTS - {"scaling", "softcap", "s_aux"}:
            if keywords[keyword] is not None:
                raise Untraceable(f"gives {name} the argument {keyword}, which we do not implement")
        if (mask_function := self._mask_function(attention_mask)) is None:
            raise Untraceable(f"gives {name} no causal mask, or one that it has changed")
        if any((len(x), x.shape[2]) != (1, self.num_tokens) for x in (query, key, value)):
            raise Untraceable(f"does not give {name} one query, key and value for each token")
        # Our kernels have one even size for all three. Zeros change neither scores nor values.
        head_dim = max(query.shape[3], value.shape[3])
        head_dim += head_dim % 2
        if head_dim > limits.MAX_HEAD_DIM or query.shape[1] > limits.MAX_HEADS:
            raise Untraceable(
                f"has {query.shape[1]} heads of size {head_dim} in {name}, and the limits are "
                f"{limits.MAX_HEADS} and {limits.MAX_HEAD_DIM}"
            )
        scale = float(keywords.get("scaling") or query.shape[3] ** -0.5)
        softcap = float(keywords.get("softcap") or 0)
        call = Attend(name, query.shape[1], key.shape[1], head_dim, scale, softcap)
        self.on_attention(call, mask_function, module, query, key, value, keywords)
        inputs = [_padded(x[0].transpose(0, 1), head_dim) for x in (query, key, value)]
        if keywords.get("s_aux") is not None:
            inputs.append(keywords["s_aux"].reshape(1, call.num_heads))
        output = self.call(call, *inputs).view(1, self.num_tokens, call.num_heads, head_dim)
        return output[..., : value.shape[3]].contiguous(), None

    def _experts(self, module: Any, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """Follows a token through one of its experts, since all of them run the same code."""
        name = self.reference.module_names[module]
        count, outputs, size = module.down_proj.shape
        if module.is_transposed:
            outputs, size = size, outputs
        top_k = choices.shape[-1]
        if count > limits.MAX_EXPERTS or top_k > limits.MAX_EXPERTS_PER_TOKEN:
            raise Untraceable(
                f"takes {top_k} of {count} experts in {name}, and the limits are "
                f"{limits.MAX_EXPERTS_PER_TOKEN} of {limits.MAX_EXPERTS}"
            )
        if getattr(module, "has_post_expert_norm", False):
            raise Untraceable(f"has a norm for each expert in {name}")
        if len(x) != self.num_tokens:
            raise Untraceable(f"does not give {name} one row for each token")

        def product(x: Tensor, parts: list[str], outputs: int) -> Tensor:
            names = tuple(f"{name}.{{expert}}.{part}" for part in parts)
            sizes = (outputs,) * len(parts)
            return self.call(Product(names, x.shape[1], sizes, module.has_bias, False, count), x)

        x = self.call(Spread(name, count, top_k, x.shape[1]), x, choices, weights)
        if module.has_gate:
            x = product(x, ["gate_proj", "up_proj"], size)
            if self.reference.model_type in INTERLEAVED_TYPES:  # The checkpoint parts the two.
                x = x.view(-1, 2, size).transpose(1, 2).flatten(1)
            x = module._apply_gate(x)  # noqa: SLF001
        else:
            x = module.act_fn(product(x, ["up_proj"], size))
        return self.call(Blend(name, outputs), product(x, ["down_proj"], outputs))


def _padded(heads: Tensor, head_dim: int) -> Tensor:
    """Turns [tokens, heads, size] into [tokens, heads * head_dim]."""
    missing = head_dim - heads.shape[2]
    return (functional.pad(heads, (0, missing)) if missing else heads).flatten(1)


@contextmanager
def _replacing(interface: Any, name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Stands in for an implementation. As `eager`, it sees the path that the reference takes."""
    interface[name] = function
    try:
        yield
    finally:
        del interface[name]


class _Matrices(TorchFunctionMode):
    """Hands a run the lookups in, and products with, a checkpoint's matrices."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self._run = run
        self._transposed: dict[Tensor, Tensor] = {}  # For each `matrix.T`, the matrix.

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = None
        if function is functional.linear and len(args) >= 2:
            bias = args[2] if len(args) > 2 else kwargs.get("bias")
            result = self._run.product(args[0], args[1], bias, is_transposed=False)
        elif function is torch.addmm and not kwargs:
            result = self._run.product(args[1], args[2], args[0], is_transposed=True)
        elif function in (torch.matmul, Tensor.matmul, Tensor.__matmul__) and not kwargs:
            matrix = self._transposed.get(args[1], args[1])
            result = self._run.product(args[0], matrix, None, is_transposed=matrix is args[1])
        elif function in _TRANSPOSES and self._run.is_stored(args[0]):
            result = function(*args)
            self._transposed[result] = args[0]
        elif function is functional.embedding and kwargs.get("max_norm") is None:
            result = self._run.embedding(*args[:2])
        return function(*args, **kwargs) if result is None else result
