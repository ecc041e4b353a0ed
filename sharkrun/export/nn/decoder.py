"""The frame of a decoder-only model: an embedding, layers on a residual stream, and a head."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from typing import cast

from torch import Tensor, nn

from sharkrun.export import ops
from sharkrun.export.nn.context import ForwardContext
from sharkrun.export.nn.embedding import Embedding, LMHead, look_up
from sharkrun.export.nn.kv_cache import CacheLocation
from sharkrun.export.nn.rotary import Rope
from sharkrun.export.ops.images import InsertFeatures
from sharkrun.scheduling.cache_specs import CacheSpec


class Sublayer(nn.Module, ABC):
    """Half of a layer, with the norm of its input: a mixer, or a feed-forward."""

    @abstractmethod
    def forward(self, x: Tensor, context: ForwardContext, residual: Tensor | None) -> Tensor:
        """Gives its output, plus `residual` if there is one, which the last kernel adds."""


class Mixer(Sublayer):
    """A sublayer through which a token sees earlier ones, and which therefore keeps a cache."""

    rope: Rope | None = None  # If set, `context.rotary` has a table for it.
    cache_location: CacheLocation  # `ExportedModel` assigns it, from `cache_spec`.

    @property
    @abstractmethod
    def cache_spec(self) -> CacheSpec:
        """What it keeps of a sequence between steps."""

    @property
    @abstractmethod
    def products_per_position(self) -> int:
        """The multiply-adds that a token spends on each position that it sees."""


class DecoderLayer(nn.Module):
    """A pre-norm layer. A family with another residual path overrides the two methods."""

    def __init__(self, mixer: Mixer, feed_forward: Sublayer) -> None:
        super().__init__()
        self.mixer: Sublayer = mixer
        self.feed_forward = feed_forward

    def add_mixer(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self.mixer(x, context, residual=x)

    def add_feed_forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self.feed_forward(x, context, residual=x)


class LayerStack(nn.Module):
    """What every model has. `max_context` is the longest sequence that it is meant for."""

    vocab_size: int

    def __init__(self, layers: Iterable[DecoderLayer], max_context: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.max_context = max_context
        self.spare_tensors: set[str] = set()  # Its layers may have these in a checkpoint, unused.
        # These stay the mixers themselves when wrappers take their places in the layers.
        self.mixers = [cast(Mixer, layer.mixer) for layer in self.decoder_layers]

    @property
    def decoder_layers(self) -> list[DecoderLayer]:
        return cast(list[DecoderLayer], list(self.layers))

    @property
    def ropes(self) -> list[Rope]:
        """The distinct rotary embeddings, in the order of their first use."""
        return list(dict.fromkeys(mixer.rope for mixer in self.mixers if mixer.rope))

    @property
    def table_width(self) -> int:
        """The most numbers that any table by position, such as a rotary one, has for each."""
        return max((rope.rotary_dim for rope in self.ropes), default=0)

    @property
    def default_context(self) -> int:
        """The longest context for which no rotary embedding needs its long frequencies."""
        limits = [rope.short_context for rope in self.ropes if rope.short_context]
        return min([self.max_context, *limits])


class CausalLM(LayerStack):
    """A whole language model."""

    def __init__(
        self,
        embedding: Embedding,
        layers: Iterable[DecoderLayer],
        head: LMHead,
        *,
        tie_embeddings: bool,
        max_context: int,
    ) -> None:
        super().__init__(layers, max_context)
        self.head = head
        self.vocab_size = head.vocab_size
        self.embedding = None if tie_embeddings else embedding
        if tie_embeddings:
            head.tie_to(embedding)
        self.embedding_name = embedding.name
        self.embedding_scale = embedding.scale

    @property
    def is_tied(self) -> bool:
        return self.embedding is None

    def embed(self, tokens: Tensor, previous: Tensor, context: ForwardContext) -> Tensor:
        table = self.head if self.embedding is None else self.embedding
        scale = self.embedding_scale
        x = look_up(table, tokens, previous, scale)
        if context.adapters is not None:
            x = context.adapters.adapt_embedding(x, tokens, previous, self.head.vocab_size, scale)
        return x if context.images is None else InsertFeatures()(x, *context.images)

    def forward(
        self, tokens: Tensor, previous: Tensor, picks: Tensor, context: ForwardContext
    ) -> Tensor:
        """Gives the logits, [picks, vocabulary]. `bundle.signature` describes the arguments."""
        x = self.embed(tokens, previous, context)
        *layers, last = self.decoder_layers
        for layer in layers:
            x = layer.add_mixer(x, context)
            x = layer.add_feed_forward(x, context)
        x = last.add_mixer(x, context)
        if context.adapters:
            # LoRA indexes the full batch, so select rows afterwards.
            x = ops.Take()(last.add_feed_forward(x, context), picks)
            context = replace(context, adapters=context.adapters.for_picks(picks))
        else:
            # Only the rows whose logits are wanted need the last feed-forward.
            x = last.add_feed_forward(ops.Take()(x, picks), context)
        return self.head(x, context)
