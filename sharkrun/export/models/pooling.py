"""Builds embedders and rerankers: a family's trunk, and what its checkpoint puts after it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, cast

from torch import nn

from sharkrun.bundle.manifest import Pooling
from sharkrun.bundle.signature import MAX_TOKENS
from sharkrun.errors import SharkrunError, require, require_integer, require_known
from sharkrun.export.config import Config
from sharkrun.export.models import bert, modernbert
from sharkrun.export.models.families import native_model
from sharkrun.export.nn.attention import Attention
from sharkrun.export.nn.decoder import CausalLM, DecoderLayer
from sharkrun.export.nn.embedding import Embedding
from sharkrun.export.nn.encoder import BidirectionalAttention
from sharkrun.export.nn.norms import OffsetRMSNorm, RMSNorm
from sharkrun.export.nn.pooling import (
    ACTIVATIONS,
    Classifier,
    Dense,
    LogitScore,
    Normalize,
    PoolingModel,
    Trunk,
)
from sharkrun.export.ops.pooling import POOLING_MODES
from sharkrun.export.pooling_settings import POOLING_KEY, PoolingSettings

# By the `model_type` in config.json.
ENCODERS: dict[str, Callable[[Config], Trunk]] = {
    "bert": bert.bert,
    "distilbert": bert.distilbert,
    "roberta": bert.roberta,
    "xlm-roberta": bert.roberta,
    "mpnet": bert.mpnet,
    "modernbert": modernbert.modernbert,
}
# The families of language models whose trunks serve too, each with the type of its final norm.
DECODERS: dict[str, type[RMSNorm]] = {
    "llama": RMSNorm,
    "mistral": RMSNorm,
    "qwen2": RMSNorm,
    "qwen3": RMSNorm,
    "gemma3_text": OffsetRMSNorm,
}
_PLAIN_CLASSES = ("Model", "ForMaskedLM", "ForPreTraining")


def is_pooling(settings: Mapping[str, Any]) -> bool:
    """Whether a config is an embedder's or a reranker's."""
    is_encoder = str(settings.get("model_type")) in ENCODERS and not settings.get("is_decoder")
    return POOLING_KEY in settings or is_encoder


def pooling_model(config: Config) -> PoolingModel:
    model_type = str(config.get("model_type"))
    if model_type not in ENCODERS | DECODERS:
        raise SharkrunError(
            f"unsupported architecture {model_type!r}: embedders and rerankers may be "
            f"{', '.join(ENCODERS | DECODERS)} models"
        )
    config.refuse("auto_map")  # The checkpoint's own code may compute anything.
    settings = _settings(config)
    head_name = ""
    if model_type in ENCODERS:
        trunk = ENCODERS[model_type](config)
    else:
        causal = native_model(model_type, config.changed(use_bidirectional_attention=None))
        trunk = _decoder_trunk(config, causal)
        head_name = causal.embedding_name if causal.is_tied else causal.head.name
    is_encoder = isinstance(trunk.layers[0].mixer, BidirectionalAttention)
    if is_encoder:  # A sequence has to fit one step.
        trunk = trunk._replace(max_context=min(trunk.max_context, MAX_TOKENS))

    hidden_size = trunk.embedding.hidden_size
    width = 1
    head: list[nn.Module]
    if settings.logit_tokens:
        require(not is_encoder, "a LogitScore module's model", model_type, "a causal one")
        config.refuse("final_logit_softcapping")
        vocab_size = trunk.embedding.vocab_size
        for token in settings.logit_tokens:
            require_integer("a LogitScore module's token", token, 0, vocab_size - 1)
        modes = ["lasttoken"]
        head = [LogitScore(head_name, vocab_size, hidden_size, settings.logit_tokens)]
    elif settings.is_classifier:
        _require_one_label(config)
        modes = [trunk.classifier.pooling_mode]
        head = trunk.classifier.head
    else:
        modes = settings.modes
        require_known("pooling mode", modes, POOLING_MODES)
        wanted = "lasttoken in a causal model"
        require(is_encoder or modes == ["lasttoken"], "the pooling mode", modes, wanted)
        head, width = _sentence_head(settings, len(modes) * hidden_size)

    pooling = Pooling(width=width, **settings.usage)
    if pooling.task == "rerank":
        require(width == 1, "the number of a reranker's outputs", width, "1")
    pooling = replace(pooling, dimensions=min(pooling.dimensions or width, width))
    return PoolingModel(trunk, modes, head, pooling, settings.max_length)


def _settings(config: Config) -> PoolingSettings:
    if POOLING_KEY in config.settings:
        return PoolingSettings(**config.get(POOLING_KEY))
    for name in _classes(config):
        if not name.endswith(_PLAIN_CLASSES):
            raise SharkrunError(
                f"unsupported architecture {name!r}: it is neither an embedder nor a reranker"
            )
    config.notes.append(
        "There is no modules.json: a vector is the mean over the tokens, as in "
        "sentence-transformers. The model may not have been trained for that"
    )
    return PoolingSettings(usage={"task": "embed"}, modes=["mean"])


def _classes(config: Config) -> list[str]:
    classes = config.get("architectures", [])
    return [str(name) for name in (classes if isinstance(classes, list) else [classes])]


def _require_one_label(config: Config) -> None:
    labels = config.get("id2label", "")
    count = len(labels) if isinstance(labels, dict) else config.get("num_labels", 2)
    if count != 1:
        raise SharkrunError(
            f"unsupported architecture {', '.join(_classes(config))!r} with {count} labels: "
            "a reranker has one"
        )


def _decoder_trunk(config: Config, causal: CausalLM) -> Trunk:
    """Takes the head off a language model. EmbeddingGemma's layers also see both ways."""
    model_type = config.get("model_type")
    layers = causal.decoder_layers
    if model_type != "gemma3_text":
        config.refuse("use_bidirectional_attention")
    elif config.flag("use_bidirectional_attention"):
        for layer in layers:
            _make_bidirectional(layer)
    (head,) = causal.head.parts.values()
    return Trunk(
        Embedding(causal.embedding_name, head.outputs, head.inputs, causal.embedding_scale),
        layers,
        causal.max_context,
        Classifier("lasttoken", [Dense("score", head.inputs, 1, bias=False)]),
        final_norm=DECODERS[model_type]("model.norm", head.inputs, causal.head.norm_epsilon),
    )


def _make_bidirectional(layer: DecoderLayer) -> None:
    attention = cast(Attention, layer.mixer)
    require(attention.window != 1, "config.json's sliding_window", 1, "at least 2")
    layer.mixer = BidirectionalAttention.like(attention, attention.window // 2)


def _sentence_head(settings: PoolingSettings, width: int) -> tuple[list[nn.Module], int]:
    """Gives the modules that follow pooling, and the width of their result."""
    head: list[nn.Module] = []
    for step in settings.steps:
        if step["kind"] == "Normalize":
            head.append(Normalize(width))
            continue
        require(step["inputs"] == width, f"{step['name']}'s inputs", step["inputs"], str(width))
        require_known("activation", [step["activation"]], list(ACTIVATIONS))
        head.append(Dense(step["name"], width, step["outputs"], step["activation"], step["bias"]))
        width = step["outputs"]
    return head, width
