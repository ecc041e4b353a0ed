"""The layout of recurrent states, and the ops that advance them.

Both ops take tokens strictly in order and keep the state in f32, so it does not matter where a
sequence is cut into steps.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sharkrun.bundle.signature import Row, State
from sharkrun.export.ops.base import Op, Shapes

MAX_COLUMNS = 64  # In a block of a matrix state. With 128 rows, that fits a CPU's L1 cache.


@dataclass(frozen=True)
class StateLayout:
    """The layout of one buffer of states: f32 [slot][layer][size]."""

    num_layers: int
    size: int

    element = "f32"
    element_bytes = 4

    @property
    def page_elements(self) -> int:
        return self.num_layers * self.size


class MatrixShape(NamedTuple):
    """The sizes of `Recur`."""

    num_heads: int
    num_groups: int  # Of heads that share their queries and keys.
    key_dim: int
    value_dim: int

    @property
    def size(self) -> int:
        return self.num_heads * self.key_dim * self.value_dim

    @property
    def keys_width(self) -> int:
        return self.num_groups * self.key_dim

    @property
    def values_width(self) -> int:
        return self.num_heads * self.value_dim


class _Run(NamedTuple):
    """One sequence's tokens in a step."""

    tokens: range
    state: Tensor  # A view of the op's part of its slot.
    saves: dict[int, Tensor]  # By token: a view that gets the state after it.


@dataclass(frozen=True)
class StateOp(Op):
    """An op on `size` floats of a layer's state, from `start` on. It returns the buffer last."""

    layout: StateLayout
    start: int

    passes_on = 1

    @property
    @abstractmethod
    def size(self) -> int: ...

    def runs(self, cache: Tensor, rows: Tensor, states: Tensor, layer: int) -> Iterator[_Run]:
        first = layer * self.layout.size + self.start
        own = cache[:, first : first + self.size]
        table = states.tolist()
        for offset, position in rows[:, : Row.PAGES].tolist():
            tokens = range(offset, offset + table[offset][State.LENGTH])
            if tokens:
                state = own[table[offset][State.SLOT]]
                if position == 0:
                    state.zero_()
                slots = {token: table[token][State.SAVE] for token in tokens}
                saves = {token: own[slot] for token, slot in slots.items() if slot >= 0}
                yield _Run(tokens, state, saves)


@dataclass(frozen=True)
class Convolve(StateOp):
    """A causal depthwise convolution over tokens, of `channels` of the columns of `x`.

    `weight` is [tap, channel], with the token's own tap last. The state is the inputs before the
    token, [tap, channel].
    """

    channels: int
    taps: int
    silu: bool
    first_column: int = 0

    @property
    def size(self) -> int:
        return (self.taps - 1) * self.channels

    def results(self, *arguments: Any) -> Shapes:
        return [((arguments[0].shape[0], self.channels), "f32")]

    def eager(
        self,
        x: Tensor,
        cache: Tensor,
        rows: Tensor,
        states: Tensor,
        layer: int,
        weight: Tensor,
        bias: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        outputs = []
        for tokens, state, saves in self.runs(cache, rows, states, layer):
            new = x[tokens.start : tokens.stop, self.first_column :][:, : self.channels]
            inputs = torch.cat([state.view(-1, self.channels), new])
            outputs.append((inputs.unfold(0, self.taps, 1) * weight.T).sum(2))
            for token, target in [*saves.items(), (tokens[-1], state)]:
                target[:] = inputs[token - tokens.start + 1 :][: self.taps - 1].flatten()
        y = torch.cat(outputs) if bias is None else torch.cat(outputs) + bias
        return functional.silu(y) if self.silu else y, cache


@dataclass(frozen=True)
class Recur(StateOp):
    """Linear attention with decay. Each head has a matrix S, [key_dim, value_dim], and a token does

        S = decay * S
        S += outer(k, rate * (v - k @ S))      with the delta rule, as in gated DeltaNet
        S += outer(k, rate * v)                without it, as in Mamba-2
        output = q @ S

    A row of `x` is [q, k, v, decay, rate]. Consecutive heads share a group's q and k. A state is
    [head][block of columns][key_dim][column].
    """

    num_heads: int
    num_groups: int
    key_dim: int
    value_dim: int
    delta_rule: bool

    @property
    def size(self) -> int:
        return self.num_heads * self.key_dim * self.value_dim

    @property
    def block_columns(self) -> int:
        return max(n for n in range(1, MAX_COLUMNS + 1) if self.value_dim % n == 0)

    @property
    def widths(self) -> list[int]:
        """The widths of the five parts of a row."""
        keys = self.num_groups * self.key_dim
        return [keys, keys, self.num_heads * self.value_dim, self.num_heads, self.num_heads]

    def results(self, *arguments: Any) -> Shapes:
        return [((arguments[0].shape[0], self.num_heads * self.value_dim), "f32")]

    def eager(
        self, x: Tensor, cache: Tensor, rows: Tensor, states: Tensor, layer: int
    ) -> tuple[Tensor, Tensor]:
        q, k, v, decay, rate = x.split(self.widths, 1)
        heads_per_group = self.num_heads // self.num_groups
        # These all broadcast against the state's [head, block, key_dim, column].
        q, k = (
            each.view(len(x), -1, 1, 1, self.key_dim).repeat_interleave(heads_per_group, 1)
            for each in (q, k)
        )
        v = v.view(len(x), self.num_heads, -1, 1, self.block_columns)
        decay, rate = (each[..., None, None, None] for each in (decay, rate))
        outputs = []
        for tokens, state, saves in self.runs(cache, rows, states, layer):
            matrices = state.view(self.num_heads, -1, self.key_dim, self.block_columns)
            for token in tokens:
                matrices *= decay[token]
                change = v[token] - k[token] @ matrices if self.delta_rule else v[token]
                matrices.addcmul_(k[token].mT, rate[token] * change)
                outputs.append((q[token] @ matrices).flatten())
                if token in saves:
                    saves[token][:] = state
        return torch.stack(outputs), cache
