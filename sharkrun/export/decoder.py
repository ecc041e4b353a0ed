"""The torch model that is traced: one decoder, shaped by a family's `Architecture`."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor, nn

from sharkrun.export import experts, ops
from sharkrun.export.architecture import Architecture
from sharkrun.export.layers import Attention, Build, Norm, NormOf, Positions, Projection, Step


class Layer(nn.Module):
    def __init__(self, shape: Architecture, build: Build, index: int) -> None:
        super().__init__()
        names, hidden, dim = shape.names, shape.hidden, shape.head_dim
        prefix, heads = f"{names.layers}.{index}.", (shape.num_heads, shape.num_kv_heads)

        def norm(*own: str) -> NormOf:
            return NormOf([prefix + name for name in own], shape.epsilon, shape.norm)

        def parts(own: Sequence[str], *widths: int) -> dict[str, int]:
            each = widths if len(own) == len(widths) else [sum(widths)]
            return {prefix + name: width for name, width in zip(own, each, strict=True)}

        project = partial(Projection, build, is_transposed=shape.is_transposed)
        qkv = parts(names.qkv, heads[0] * dim, heads[1] * dim, heads[1] * dim)
        self.qkv = project(
            "qkv", hidden, qkv, norm=norm(names.attention_norm), bias="qkv" in shape.biases
        )
        self.head_norm = None
        if names.head_norms:
            self.head_norm = Norm(norm(*names.head_norms), dim, heads, shape.query_scale)
        out = parts([names.out], hidden)
        self.out = project("out", heads[0] * dim, out, bias="out" in shape.biases)

        inner, up, down, count = shape.inner, names.up, names.down, 0
        self.router, mixture = None, shape.experts
        if mixture and index in mixture.layers:
            inner, up, down, count = mixture.inner, mixture.up, mixture.down, mixture.count
            logits = parts([mixture.router], count)
            self.router = project("router", hidden, logits, norm=norm(names.mlp_norm))
            self.route = experts.Route(mixture.chosen, mixture.normalises)
        project = partial(project, bias="mlp" in shape.biases, num_experts=count)
        self.gate_up = project(
            "gate_up",
            hidden,
            parts(up, *[inner] * (1 + shape.is_gated)),
            norm=norm(names.mlp_norm),
            activation=shape.activation,
            is_gated=shape.is_gated,
        )
        self.down = project("down", inner, parts([down], hidden))
        self.output_norms = nn.ModuleList(Norm(norm(name), hidden) for name in names.output_norms)
        self.index = index

    def attend(self, x: Tensor, attention: Attention, step: Step) -> Tensor:
        qkv = self.qkv(x, adapters=step.adapters)
        seen = attention(self.head_norm(qkv) if self.head_norm else qkv, step, self.index)
        return self._add(x, 0, partial(self.out, seen, adapters=step.adapters))

    def think(self, x: Tensor, step: Step) -> Tensor:
        if self.router:
            choices, weights = self.route(self.router(x))
            places, groups = experts.Group(self.down.op.matrix.count)(choices)
            y = self.down(self.gate_up(experts.Spread()(x, places), groups=groups), groups=groups)
            return experts.Blend()(x, y, places, weights)
        inner = self.gate_up(x, adapters=step.adapters)
        return self._add(x, 1, partial(self.down, inner, adapters=step.adapters))

    def _add(self, x: Tensor, half: int, project: partial[Tensor]) -> Tensor:
        if self.output_norms:
            return self.output_norms[half](project(), residual=x)
        return project(residual=x)


class Decoder(nn.Module):
    def __init__(self, shape: Architecture, build: Build) -> None:
        super().__init__()
        self.shape, self.build, names, hidden = shape, build, shape.names, shape.hidden
        self.attention = Attention(build, shape)
        self.in_order = [Layer(shape, build, index) for index in range(shape.num_layers)]
        self.layers = nn.ModuleList(self.in_order)
        norm = NormOf([names.final_norm], shape.epsilon, shape.norm)
        table, own = {names.embedding: shape.vocab}, {names.head: shape.vocab}
        self.head = Projection(build, "head", hidden, table if shape.is_tied else own, norm=norm)
        self.embedding = None if shape.is_tied else Projection(build, "embedding", hidden, table)
        self.positions = names.positions and Positions(names.positions, shape.context, hidden)

        self.adaptable: dict[str, list[int]] = {}  # Each module's inputs and outputs, in order.
        for layer in self.in_order:
            for each in (
                layer.qkv,
                layer.out,
                *(() if layer.router else (layer.gate_up, layer.down)),
            ):
                each.first_adaptable = len(self.adaptable)
                self.adaptable |= {n: [each.op.matrix.inputs, w] for n, w in each.parts.items()}

    @property
    def after_take(self) -> list[object]:
        return [
            self.in_order[-1].router,
            self.in_order[-1].gate_up,
            self.in_order[-1].down,
            self.head,
        ]

    def forward(self, tokens: Tensor, previous: Tensor, picks: Tensor, step: Step) -> Tensor:
        """Logits [picks, vocabulary]."""
        x = (self.embedding or self.head).look_up(tokens, previous, self.shape.embedding_scale)
        x = self.positions(x, step) if self.positions else x
        *others, last = self.in_order
        for layer in others:
            x = layer.think(layer.attend(x, self.attention, step), step)
        x = last.attend(x, self.attention, step)
        if step.adapters:  # Their bands number all the tokens.
            return self.head(ops.Take()(last.think(x, step), picks))
        return self.head(last.think(ops.Take()(x, picks), step))  # Nothing reads the other tokens.
