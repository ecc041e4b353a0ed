"""The settings that most families spell as Llama does, and the modules that follow from them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from sharkrun.bundle.signature import MAX_CONTEXT
from sharkrun.errors import require, require_integer
from sharkrun.export.config import Config
from sharkrun.export.models import limits
from sharkrun.export.models.rope_scaling import read_rope
from sharkrun.export.nn.attention import Heads
from sharkrun.export.nn.decoder import CausalLM, DecoderLayer
from sharkrun.export.nn.embedding import Embedding, LMHead
from sharkrun.export.nn.norms import RMSNorm
from sharkrun.export.nn.rotary import Rope
from sharkrun.export.ops.recurrent import MatrixShape

FULL = "full_attention"
SLIDING = "sliding_attention"
LINEAR = "linear_attention"


@dataclass(frozen=True)
class ModelArgs:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    heads: Heads
    rope: Rope
    max_context: int
    epsilon: float
    activation: str
    tie_embeddings: bool

    @classmethod
    def read(cls, config: Config, allow_partial_rope: bool = False) -> Self:
        hidden_size = config.size("hidden_size", limits.MAX_WIDTH)
        num_layers = config.size("num_hidden_layers", limits.MAX_LAYERS)
        num_heads = config.size("num_attention_heads", limits.MAX_HEADS)
        num_kv_heads = config.size("num_key_value_heads", limits.MAX_HEADS, num_heads)
        head_dim = config.size("head_dim", limits.MAX_HEAD_DIM, hidden_size // num_heads)
        require(head_dim % 2 == 0, "config.json's head_dim", head_dim, "even")
        rope = read_rope(config, head_dim, allow_partial_rope)
        trained_context = config.size("max_position_embeddings", MAX_CONTEXT)
        return cls(
            vocab_size=config.size("vocab_size", limits.MAX_VOCAB),
            hidden_size=hidden_size,
            intermediate_size=config.size("intermediate_size", limits.MAX_WIDTH),
            num_layers=num_layers,
            heads=Heads(num_heads, num_kv_heads, head_dim),
            rope=rope,
            max_context=min(max(trained_context, rope.scaled_context), MAX_CONTEXT),
            epsilon=config.positive("rms_norm_eps", 1e-6),
            activation=limits.ACTIVATIONS[config.one_of("hidden_act", *limits.ACTIVATIONS)],
            tie_embeddings=config.flag("tie_word_embeddings"),
        )

    @property
    def layer_names(self) -> list[str]:
        return [f"model.layers.{index}" for index in range(self.num_layers)]

    def rms_norm(self, name: str) -> RMSNorm:
        return RMSNorm(name, self.hidden_size, self.epsilon)

    def causal_lm(
        self,
        layers: Iterable[DecoderLayer],
        *,
        final_norm: RMSNorm | None = None,
        embedding_scale: float = 1.0,
    ) -> CausalLM:
        """Puts the layers between the usual embedding and head."""
        return CausalLM(
            Embedding("model.embed_tokens", self.vocab_size, self.hidden_size, embedding_scale),
            layers,
            LMHead("lm_head", self.vocab_size, final_norm or self.rms_norm("model.norm")),
            tie_embeddings=self.tie_embeddings,
            max_context=self.max_context,
        )


def sliding_window(config: Config) -> int:
    """Gives the config's window, or 0 for none."""
    if not config.get("sliding_window", 0):
        return 0
    return config.size("sliding_window", 2**31 - 1)


def layer_types(
    config: Config, known: Sequence[str], default: Callable[[int], str], key: str = "layer_types"
) -> list[str]:
    """Gives each layer's type: by the config's list, or else by a function of its index."""
    num_layers = config.size("num_hidden_layers", limits.MAX_LAYERS)
    types: list[str] = config.get(key, [default(index) for index in range(num_layers)])
    is_valid = isinstance(types, list) and len(types) == num_layers
    require(is_valid, f"config.json's {key}", types, f"a list of {num_layers}")
    for each in types:
        require(each in known, f"each of config.json's {key}", each, " or ".join(known))
    return types


def layer_windows(config: Config, slides_by_default: Callable[[int], bool]) -> list[int]:
    """Gives each layer's window, or 0: by `layer_types`, or else by a function of its index."""
    window = sliding_window(config)
    types = layer_types(
        config, (FULL, SLIDING), lambda index: SLIDING if slides_by_default(index) else FULL
    )
    return [window if each == SLIDING else 0 for each in types]


def expert_counts(config: Config, experts_key: str, top_k_key: str) -> tuple[int, int]:
    """Gives the number of experts, and how many of them a token takes."""
    num_experts = config.size(experts_key, limits.MAX_EXPERTS)
    return num_experts, config.size(top_k_key, min(num_experts, limits.MAX_EXPERTS_PER_TOKEN))


def convolution_taps(config: Config, key: str) -> int:
    taps: int = config.get(key)
    require_integer(f"config.json's {key}", taps, 2, limits.MAX_TAPS)
    return taps


def matrix_shape(
    config: Config, heads: str, groups: str, key_dim: str, value_dim: str
) -> MatrixShape:
    """Reads the sizes of linear attention's state, from the settings with these names."""
    num_heads = config.size(heads, limits.MAX_HEADS)
    num_groups = config.size(groups, limits.MAX_HEADS)
    require(
        num_heads % num_groups == 0, f"config.json's {heads}", num_heads, f"a multiple of {groups}"
    )
    dims = config.size(key_dim, limits.MAX_STATE_DIM), config.size(value_dim, limits.MAX_HEAD_DIM)
    return MatrixShape(num_heads, num_groups, *dims)
