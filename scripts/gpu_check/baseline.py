"""The same shapes in plain torch at bf16, replayed as a CUDA graph where there is CUDA."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from scripts.gpu_check.shapes import Shape
from scripts.gpu_check.timing import Wait


class Baseline:
    def __init__(self, shape: Shape, device: str) -> None:
        self.shape = shape
        self.device = device
        hidden = shape.hidden
        kv = shape.kv_heads * shape.head_dim
        sizes = (
            (hidden + 2 * kv, hidden),
            (hidden, hidden),
            (2 * shape.inner, hidden),
            (hidden, shape.inner),
        )
        self.layers = [[self._random(*size) for size in sizes] for _ in range(shape.layers)]
        self.table = self._random(shape.vocab, hidden)
        self.norm = self._random(hidden)

    def step(self, batch: int, past: int, length: int) -> Callable[[], Wait]:
        """Gives a call that queues `length` tokens a sequence, and the next tokens' download."""
        shape = self.shape
        size = 2, batch, shape.kv_heads, past + length, shape.head_dim
        cache = [self._random(*size) for _ in self.layers]
        angles = self._random(2, length, shape.head_dim)
        tokens = torch.zeros(batch, length, dtype=torch.long, device=self.device)
        if self.device == "cpu":
            return lambda: self._forward(tokens, cache, angles).tolist
        # A capture has to follow a run on a side stream.
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.synchronize()
            self._forward(tokens, cache, angles)
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            picked = self._forward(tokens, cache, angles)
        on_host = picked.cpu().pin_memory()

        # The default argument keeps the graph's inputs alive.
        def replay(held: object = (tokens, cache, angles)) -> Wait:
            graph.replay()
            on_host.copy_(picked, non_blocking=True)
            return torch.cuda.current_stream().record_event().synchronize

        return replay

    def _random(self, *size: int) -> Tensor:
        return torch.randn(size, dtype=torch.bfloat16, device=self.device) / size[-1] ** 0.5

    def _forward(self, tokens: Tensor, cache: list[Tensor], angles: Tensor) -> Tensor:
        shape = self.shape
        length = tokens.shape[1]
        x = self.table[tokens]
        for (qkv, out, gate_up, down), (keys, values) in zip(self.layers, cache, strict=True):
            heads = self._project(x, qkv).unflatten(2, (-1, shape.head_dim)).transpose(1, 2)
            qk, values[:, :, -length:] = heads.split(
                [shape.heads + shape.kv_heads, shape.kv_heads], 1
            )
            qk = qk * angles[0] + qk.roll(shape.head_dim // 2, -1) * angles[1]
            q, keys[:, :, -length:] = qk.split([shape.heads, shape.kv_heads], 1)
            attended = functional.scaled_dot_product_attention(
                q, keys, values, is_causal=length > 1, enable_gqa=True
            )
            x = x + functional.linear(attended.transpose(1, 2).flatten(2), out)
            gate, up = self._project(x, gate_up).chunk(2, -1)
            x = x + functional.linear(functional.silu(gate) * up, down)
        return self._project(x[:, -1], self.table).argmax(-1)

    def _project(self, x: Tensor, weight: Tensor) -> Tensor:
        return functional.linear(functional.rms_norm(x, self.norm.shape, self.norm), weight)
