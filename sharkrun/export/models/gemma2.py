"""Gemma 2: norms after attention and the MLP too, soft caps, and a window in every other layer."""

from collections.abc import Iterable

from torch import Tensor, nn

from sharkrun.export.config import Config
from sharkrun.export.models.args import ModelArgs, layer_windows
from sharkrun.export.models.limits import ACTIVATIONS
from sharkrun.export.nn.attention import Attention
from sharkrun.export.nn.context import ForwardContext
from sharkrun.export.nn.decoder import CausalLM, DecoderLayer, Mixer, Sublayer
from sharkrun.export.nn.embedding import CappedHead, Embedding, LMHead
from sharkrun.export.nn.mlp import GatedMLP
from sharkrun.export.nn.norms import OffsetRMSNorm, RMSNorm


class GemmaLayer(DecoderLayer):
    """A layer that normalises each half's output before it joins the residual stream."""

    def __init__(self, mixer: Mixer, feed_forward: Sublayer, output_norms: list[RMSNorm]) -> None:
        super().__init__(mixer, feed_forward)
        self.output_norms = nn.ModuleList(output_norms)

    def add_mixer(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self.output_norms[0](self.mixer(x, context, None), context, residual=x)

    def add_feed_forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self.output_norms[1](self.feed_forward(x, context, None), context, residual=x)


def gemma2(config: Config) -> CausalLM:
    config = config.defaults(
        num_key_value_heads=4,
        head_dim=256,
        sliding_window=4096,
        tie_word_embeddings=True,
        attn_logit_softcapping=50.0,
        final_logit_softcapping=30.0,
    )
    config.refuse("use_bidirectional_attention")
    activation = config.one_of("hidden_activation", "gelu_pytorch_tanh", *ACTIVATIONS)
    args = ModelArgs.read(config.changed(hidden_act=activation))
    windows = layer_windows(config, lambda index: index % 2 == 0)

    def attention(name: str, window: int) -> Attention:
        return Attention(
            f"{name}.self_attn",
            OffsetRMSNorm(f"{name}.input_layernorm", args.hidden_size, args.epsilon),
            args.heads,
            rope=args.rope,
            window=window,
            scale=config.positive("query_pre_attn_scalar", 256) ** -0.5,
            softcap=_soft_cap(config, "attn_logit_softcapping"),
            qkv_bias=config.flag("attention_bias"),
            out_bias=config.flag("attention_bias"),
        )

    return gemma(config, args, map(attention, args.layer_names, windows))


def gemma(config: Config, args: ModelArgs, mixers: Iterable[Mixer]) -> CausalLM:
    """Builds Gemma 2 or 3 around each layer's attention."""

    def norm(name: str) -> RMSNorm:
        return OffsetRMSNorm(name, args.hidden_size, args.epsilon)

    def layer(name: str, mixer: Mixer) -> DecoderLayer:
        mlp_norm = norm(f"{name}.pre_feedforward_layernorm")
        mlp = GatedMLP(f"{name}.mlp", mlp_norm, args.intermediate_size, args.activation)
        output_norms = [
            norm(f"{name}.post_attention_layernorm"),
            norm(f"{name}.post_feedforward_layernorm"),
        ]
        return GemmaLayer(mixer, mlp, output_norms)

    return CausalLM(
        gemma_embedding(args),
        map(layer, args.layer_names, mixers),
        gemma_head(config, args, norm("model.norm")),
        tie_embeddings=args.tie_embeddings,
        max_context=args.max_context,
    )


def gemma_embedding(args: ModelArgs) -> Embedding:
    return Embedding("model.embed_tokens", args.vocab_size, args.hidden_size, args.hidden_size**0.5)


def gemma_head(config: Config, args: ModelArgs, norm: RMSNorm) -> LMHead:
    if cap := _soft_cap(config, "final_logit_softcapping"):
        return CappedHead("lm_head", args.vocab_size, norm, cap)
    return LMHead("lm_head", args.vocab_size, norm)


def _soft_cap(config: Config, key: str) -> float:
    """Gives a soft cap, or 0 for none."""
    return config.positive(key) if config.get(key, 0) else 0.0
