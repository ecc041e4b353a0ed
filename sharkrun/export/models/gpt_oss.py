"""gpt-oss: attention with sinks, a window in every other layer, and experts with biases."""

from torch import Tensor

from sharkrun.export.config import Config
from sharkrun.export.models.args import ModelArgs, expert_counts, layer_windows
from sharkrun.export.models.rope_scaling import rope_section
from sharkrun.export.nn.attention import Attention
from sharkrun.export.nn.constant import Constant
from sharkrun.export.nn.context import ForwardContext
from sharkrun.export.nn.decoder import CausalLM, DecoderLayer
from sharkrun.export.nn.experts import MixtureOfExperts, Router
from sharkrun.export.ops.projection import SWIGLU_ALPHA, SWIGLU_LIMIT

_USUAL_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class SinkAttention(Attention):
    """Each head has a learned logit, which takes a share of the softmax and adds no value."""

    def __init__(self, layer: str, args: ModelArgs, window: int, bias: bool) -> None:
        name = f"{layer}.self_attn"
        norm = args.rms_norm(f"{layer}.input_layernorm")
        super().__init__(
            name, norm, args.heads, rope=args.rope, window=window, qkv_bias=bias, out_bias=bias
        )
        self.sinks = Constant(f"{name}.sinks", (self.num_heads,))

    def forward(self, x: Tensor, context: ForwardContext, residual: Tensor | None) -> Tensor:
        y = self.attend(self.qkv(x, context), context, self.sinks.value)
        return self.out(y, context, residual)


def gpt_oss(config: Config) -> CausalLM:
    config = config.defaults(head_dim=64, rms_norm_eps=1e-5, sliding_window=128)
    if not rope_section(config):
        config = config.assuming(rope_scaling=_USUAL_YARN)
    config.one_of("swiglu_limit", SWIGLU_LIMIT)
    config.one_of("swiglu_alpha", SWIGLU_ALPHA)
    args = ModelArgs.read(config)
    windows = layer_windows(config, lambda index: index % 2 == 0)
    counts = expert_counts(config, "num_local_experts", "num_experts_per_tok")

    def layer(name: str, window: int) -> DecoderLayer:
        norm = args.rms_norm(f"{name}.post_attention_layernorm")
        router = Router(f"{name}.mlp.router", norm, *counts, renormalise=True, bias=True)
        experts = MixtureOfExperts(
            f"{name}.mlp.experts", norm, router, args.intermediate_size, "clamped_swiglu", bias=True
        )
        attention = SinkAttention(name, args, window, config.flag("attention_bias", True))
        return DecoderLayer(attention, experts)

    return args.causal_lm(map(layer, args.layer_names, windows))
