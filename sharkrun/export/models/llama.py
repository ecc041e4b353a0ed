"""The Llama architecture."""

from torch import Tensor, nn

from sharkrun.errors import require
from sharkrun.export import ops, rotary
from sharkrun.export.config import Config
from sharkrun.export.layers import Attention, Build, Projection, Step

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh"}
_MAX_WIDTH = 1 << 16
_MAX_VOCAB = 1 << 20  # A GPU promises only 65,535 workgroups along an axis.


class Layer(nn.Module):
    def __init__(self, config: Config, build: Build, name: str, q: int, kv: int) -> None:
        super().__init__()
        hidden, inner = (config.size(n, _MAX_WIDTH) for n in ("hidden_size", "intermediate_size"))
        epsilon = config.positive("rms_norm_eps", 1e-6)
        bias, mlp_bias = (config.one_of(n, False, True) for n in ("attention_bias", "mlp_bias"))
        attention, mlp = f"{name}.self_attn", f"{name}.mlp"
        self.qkv = Projection(
            build,
            "qkv",
            hidden,
            {f"{attention}.q_proj": q, f"{attention}.k_proj": kv, f"{attention}.v_proj": kv},
            norm=(f"{name}.input_layernorm", epsilon),
            bias=bias,
        )
        self.out = Projection(build, "out", q, {f"{attention}.o_proj": hidden}, bias=bias)
        self.gate_up = Projection(
            build,
            "gate_up",
            hidden,
            {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner},
            norm=(f"{name}.post_attention_layernorm", epsilon),
            bias=mlp_bias,
            gate=_ACTIVATIONS[config.one_of("hidden_act", *_ACTIVATIONS)],
        )
        self.down = Projection(build, "down", inner, {f"{mlp}.down_proj": hidden}, bias=mlp_bias)


class Llama(nn.Module):
    def __init__(self, config: Config, build: Build) -> None:
        super().__init__()
        hidden, vocab = (
            config.size("hidden_size", _MAX_WIDTH),
            config.size("vocab_size", _MAX_VOCAB),
        )
        num_layers = config.size("num_hidden_layers", 1024)
        num_heads = config.size("num_attention_heads", 1024)
        num_kv_heads = config.size("num_key_value_heads", 1024, num_heads)
        head_dim = config.size("head_dim", 512, hidden // num_heads)
        require(head_dim % 2 == 0, "config.json's head_dim", head_dim, "even")

        frequencies = rotary.frequencies(config, head_dim)
        self.attention = Attention(build, num_layers, num_heads, num_kv_heads, frequencies)
        self.layers = nn.ModuleList(
            Layer(config, build, f"model.layers.{n}", num_heads * head_dim, num_kv_heads * head_dim)
            for n in range(num_layers)
        )
        tied, table = config.one_of("tie_word_embeddings", False, True), "model.embed_tokens"
        norm = "model.norm", config.positive("rms_norm_eps", 1e-6)
        self.head = Projection(
            build, "head", hidden, {table if tied else "lm_head": vocab}, norm=norm
        )
        self.embedding = None if tied else Projection(build, "embedding", hidden, {table: vocab})

    @property
    def after_take(self) -> list[object]:
        return [self.layers[-1].gate_up, self.layers[-1].down, self.head]

    def forward(self, tokens: Tensor, previous: Tensor, picks: Tensor, step: Step) -> Tensor:
        """Logits [picks, vocabulary]."""
        x = (self.embedding or self.head).look_up(tokens, previous)
        for index, layer in enumerate(self.layers):
            assert isinstance(layer, Layer)
            x = layer.out(self.attention(layer.qkv(x), step, index), residual=x)
            if layer is self.layers[-1]:  # Nothing reads the other tokens from here on.
                x = ops.Take()(x, picks)
            x = layer.down(layer.gate_up(x), residual=x)
        return self.head(x)
