"""Ministral 3 and Devstral 2: Mistral's layers, with queries that grow with their position."""

import functools

import torch
from torch import Tensor

from sharkrun.export import ops
from sharkrun.export.config import Config
from sharkrun.export.models.args import ModelArgs, sliding_window
from sharkrun.export.models.rope_scaling import rope_section
from sharkrun.export.nn.attention import Attention, Heads
from sharkrun.export.nn.context import ForwardContext
from sharkrun.export.nn.decoder import CausalLM, DecoderLayer
from sharkrun.export.nn.mlp import GatedMLP
from sharkrun.export.nn.settings import ExportSettings
from sharkrun.export.nn.weighted import Weighted, WeightSource
from sharkrun.export.per_token import per_token

_BETA = "llama_4_scaling_beta"


class QueryFactors(Weighted):
    """A factor for each position: 1 + beta * log(1 + how many periods come before it)."""

    table: Tensor

    def __init__(self, beta: float, period: float) -> None:
        super().__init__()
        self.beta = beta
        self.period = period

    def create_weights(self, settings: ExportSettings) -> None:
        def factors() -> Tensor:
            positions = torch.arange(settings.max_context)[:, None]
            return 1 + self.beta * (1 + (positions / self.period).floor()).log()

        self.add_weight("table", (settings.max_context, 1), WeightSource({}, factors))


class ScaledAttention(Attention):
    def __init__(self, layer: str, args: ModelArgs, window: int, factors: QueryFactors) -> None:
        norm = args.rms_norm(f"{layer}.input_layernorm")
        super().__init__(f"{layer}.self_attn", norm, args.heads, rope=args.rope, window=window)
        self.factors = factors
        self.scale_queries = _scale_queries(args.heads)

    def forward(self, x: Tensor, context: ForwardContext, residual: Tensor | None) -> Tensor:
        factors = ops.AtPositions()(x, context.rows, self.factors.table)
        qkv = self.scale_queries(self.qkv(x, context), factors)
        return self.out(self.attend(qkv, context), context, residual)


@functools.cache
def _scale_queries(heads: Heads) -> ops.Op:
    q_size = heads.num_heads * heads.head_dim

    def scale(qkv: Tensor, factor: Tensor) -> Tensor:
        return torch.cat([qkv[:q_size] * factor, qkv[q_size:]])

    return per_token(scale, q_size + 2 * heads.num_kv_heads * heads.head_dim, 1, label="scale")


def ministral3(config: Config) -> CausalLM:
    config = config.defaults(head_dim=128, num_key_value_heads=8, rms_norm_eps=1e-5)
    rope = Config(rope_section(config))
    beta = rope.positive(_BETA) if rope.get(_BETA, 0) else 0.0
    factors = QueryFactors(beta, rope.positive("original_max_position_embeddings"))
    usual = rope.changed(**{_BETA: None, "max_position_embeddings": None}).settings
    args = ModelArgs.read(config.changed(rope_scaling=None, rope_parameters=usual))

    def layer(name: str) -> DecoderLayer:
        norm = args.rms_norm(f"{name}.post_attention_layernorm")
        mlp = GatedMLP(f"{name}.mlp", norm, args.intermediate_size, args.activation)
        return DecoderLayer(ScaledAttention(name, args, sliding_window(config), factors), mlp)

    return args.causal_lm(map(layer, args.layer_names))
