"""The same shapes in plain torch at bf16, replayed as a CUDA graph where there is CUDA."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from scripts.gpu_check.shapes import Shape


class Baseline:
    def __init__(self, shape: Shape, device: str) -> None:
        self.shape, self.device = shape, device
        hidden, kv = shape.hidden, shape.kv_heads * shape.head_dim
        sizes = (
            (hidden + 2 * kv, hidden),
            (hidden, hidden),
            (2 * shape.inner, hidden),
            (hidden, shape.inner),
        )
        self.layers = [[self._random(*size) for size in sizes] for _ in range(shape.layers)]
        self.table, self.norm = self._random(shape.vocab, hidden), self._random(hidden)

    def step(self, batch: int, past: int, length: int) -> Callable[[], object]:
        """A call that takes `length` tokens of each sequence, and brings the next to the host."""
        shape = self.shape
        size = 2, batch, shape.kv_heads, past + length, shape.head_dim
        cache, turn = (
            [self._random(*size) for _ in self.layers],
            self._random(2, length, shape.head_dim),
        )
        tokens = torch.zeros(batch, length, dtype=torch.long, device=self.device)
        if self.device == "cpu":
            return lambda: self._forward(tokens, cache, turn).tolist()
        with torch.cuda.stream(
            torch.cuda.Stream()
        ):  # A capture has to follow a run on a side stream.
            torch.cuda.synchronize()
            self._forward(tokens, cache, turn)
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            picked = self._forward(tokens, cache, turn)

        def replay(held: object = (tokens, cache, turn)) -> object:
            graph.replay()
            return picked.tolist()

        return replay

    def _random(self, *size: int) -> Tensor:
        return torch.randn(size, dtype=torch.bfloat16, device=self.device) / size[-1] ** 0.5

    def _forward(self, tokens: Tensor, cache: list[Tensor], turn: Tensor) -> Tensor:
        shape, length, x = self.shape, tokens.shape[1], self.table[tokens]
        for (qkv, out, gate_up, down), (keys, values) in zip(self.layers, cache, strict=True):
            heads = self._project(x, qkv).unflatten(2, (-1, shape.head_dim)).transpose(1, 2)
            both, values[:, :, -length:] = heads.split(
                [shape.heads + shape.kv_heads, shape.kv_heads], 1
            )
            both = both * turn[0] + both.roll(shape.head_dim // 2, -1) * turn[1]
            q, keys[:, :, -length:] = both.split([shape.heads, shape.kv_heads], 1)
            seen = functional.scaled_dot_product_attention(
                q, keys, values, is_causal=length > 1, enable_gqa=True
            )
            x = x + functional.linear(seen.transpose(1, 2).flatten(2), out)
            gate, up = self._project(x, gate_up).chunk(2, -1)
            x = x + functional.linear(functional.silu(gate) * up, down)
        return self._project(x[:, -1], self.table).argmax(-1)

    def _project(self, x: Tensor, weight: Tensor) -> Tensor:
        return functional.linear(functional.rms_norm(x, self.norm.shape, self.norm), weight)
