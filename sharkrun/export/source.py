"""Opens a checkpoint, as what an export starts from."""

import re
import uuid
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
from torch import nn

from sharkrun.bundle.files import TEMPLATE, TOKENIZER
from sharkrun.errors import SharkrunError
from sharkrun.export.assemble import ModelSource, WeightLoader
from sharkrun.export.calibration import samples
from sharkrun.export.calibration.forward import is_calibrated
from sharkrun.export.checkpoint import Checkpoint, open_checkpoint
from sharkrun.export.checkpoint.preview import PublishedConfig, headers_of, is_config_only
from sharkrun.export.compiler.target_names import parse_target
from sharkrun.export.config import Config
from sharkrun.export.end_of_turn import end_of_turn
from sharkrun.export.models import ROUTE_KEY, build_model, choose_implementation, describe, traced
from sharkrun.export.models.towers import describe_tower
from sharkrun.export.nn.decoder import CausalLM, LayerStack
from sharkrun.export.nn.linear import Projection
from sharkrun.export.nn.pooling import PoolingModel
from sharkrun.export.nn.settings import ExportSettings
from sharkrun.export.nn.weighted import WeightSource
from sharkrun.export.options import DEFAULTS, ExportOptions
from sharkrun.export.table_digest import table_digest
from sharkrun.export.weights.formats import WeightFormat, chosen_format, common_format, format_for
from sharkrun.export.weights.registry import NATIVE, get_format
from sharkrun.export.with_tower import with_tower
from sharkrun.text import response_template
from sharkrun.text.tokenizer import Tokenizer

_NOT_WEIGHTS = (".inv_freq", ".attn.bias", ".masked_bias")  # Older transformers saved these.
_OLD_NORM_NAMES = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
NOTHING_TO_CALIBRATE = (
    "--calibration guides rounding to 4 bits, and this export does none: "
    "give --weights q4 and a checkpoint of more bits"
)
_LAYER_PREFIX = re.compile(r".*?\.\d+\.")  # Such as "model.layers.0."


def from_checkpoint(name: str, options: ExportOptions) -> ModelSource:
    """Opens a folder, a GGUF file or a model on the hub, and checks all but its weights' values."""
    checkpoint, settings, notes = _open(name, options)
    config = Config(settings, notes)
    model = describe(config)
    describe_tower(config)  # For its notes.
    weights, layer_formats = _formats(
        checkpoint, _modules(settings), str(options.over(DEFAULTS).weights)
    )
    options = _with_defaults(options, model, weights)

    special_tokens = checkpoint.special_tokens()
    tokenizer = checkpoint.tokenizer()
    template = checkpoint.chat_template()
    declared = checkpoint.response_template()
    config.notes.extend(response_template.read(declared).problems)
    stop_tokens = checkpoint.stop_tokens()
    if tokenizer and isinstance(model, CausalLM):
        stop_tokens = _with_text_endings(
            stop_tokens, tokenizer, template, special_tokens, config.notes
        )

    def find_weight(key: str, size: int, weight: WeightSource) -> WeightLoader:
        stored = {tensor: _name_in(checkpoint, tensor) for tensor in weight.tensors}
        for tensor, shape in weight.tensors.items():
            checkpoint.check(stored[tensor], shape)
        return lambda: weight.make(lambda tensor: checkpoint.tensor(stored[tensor]))

    # Formats do not depend on the target, the cache or the context.
    target = replace(parse_target("cpu:portable"), num_devices=options.tensor_parallel or 1)
    exported = build_model(
        Config(settings), ExportSettings(target, weights, "f32", 1, 1, layer_formats)
    )
    sources = [source for _, source in exported.stored_weights()]
    _refuse_unused_tensors(checkpoint, sources, model.spare_tensors)
    stored_as = {
        _name_in(checkpoint, name): source.matrix.format
        for source in sources
        if source.matrix
        for name in source.tensors
    }
    cut = {
        _name_in(checkpoint, name) for each in sources if each.cuts_a_block for name in each.tensors
    }
    calibration = []
    rounded = (name for each in sources if is_calibrated(each) for name in each.tensors)
    stored_names = (_name_in(checkpoint, name) for name in rounded)
    if any(checkpoint.own_format(name) != stored_as[name] for name in stored_names):
        calibration = samples.sequences(options.calibration, tokenizer, model.vocab_size)
    elif options.calibration is not None:
        raise SharkrunError(NOTHING_TO_CALIBRATE)
    if isinstance(model, CausalLM) and model.default_context < model.max_context:
        config.notes.append(
            f"The default context is {model.default_context} tokens. A larger --max-context, up "
            f"to {model.max_context}, uses the model's long rotary factors at every position"
        )
    return ModelSource(
        name=Path(name).resolve().name if Path(name).exists() else name,
        bundle_id=uuid.uuid4().hex,
        config=settings,
        options=options,
        weights=weights,
        texts={TOKENIZER: tokenizer, TEMPLATE: template},
        stop_tokens=sorted(stop_tokens),
        special_tokens=special_tokens,
        response_template=declared if response_template.is_storable(declared) else None,
        sampling=_within_vocabulary(checkpoint.sampling(), model.vocab_size),
        notes=config.notes + checkpoint.format_notes(stored_as, cut) + checkpoint.notes(),
        layer_formats=layer_formats,
        calibration=calibration,
        find_weight=find_weight,
        table_digest=lambda name: table_digest(
            checkpoint.tensor(_name_in(checkpoint, name)), weights
        ),
    )


def outline(name: str, options: ExportOptions) -> ModelSource:
    """Gives what decides a bundle's sizes, and downloads no weights. It cannot be assembled."""
    asked = str(options.over(DEFAULTS).weights)
    if is_config_only(name):
        published = PublishedConfig(name, options.revision)
        settings, _ = choose_implementation(published.config, options.implementation or "auto")
        _refuse_split_trace(settings, options)
        if ROUTE_KEY not in settings:
            settings = with_tower(settings, published.image_processor, lambda *_: None, [])
        model = describe(Config(settings))
        weights = published.dtype if asked == NATIVE else asked
        layer_formats = _layer_formats(_modules(settings), asked, published.expected_format)
    else:
        with headers_of(name, options.revision) as (path, revision):
            checkpoint, settings, _ = _open(path, replace(options, revision=revision))
            model = describe(Config(settings))
            weights, layer_formats = _formats(checkpoint, _modules(settings), asked)
    options = _with_defaults(options, model, weights)

    def find_weight(key: str, size: int, weight: WeightSource) -> WeightLoader:
        raise ValueError("an outline has no weights")

    return ModelSource(
        name=name,
        bundle_id="",
        config=settings,
        options=options,
        weights=weights,
        texts={},
        stop_tokens=[],
        special_tokens={},
        sampling={},
        notes=[],
        layer_formats=layer_formats,
        find_weight=find_weight,
    )


def _with_defaults(options: ExportOptions, model: LayerStack, weights: str) -> ExportOptions:
    """A pooling model in f32 rounds nothing by default: its vectors get compared with others'."""
    if isinstance(model, PoolingModel) and get_format(weights).bits == 32:
        options = replace(options, kv=options.kv or "f32")
    return options.over(DEFAULTS)


def _open(name: str, options: ExportOptions) -> tuple[Checkpoint, dict[str, Any], list[str]]:
    """Gives the checkpoint, the config to build its model from, and notes on that choice."""
    implementation = options.implementation or "auto"
    if Path(name).is_file() or (name.lower().endswith(".gguf") and not Path(name).is_dir()):
        if implementation == "transformers":
            raise SharkrunError(
                "--implementation transformers needs a folder with a config.json, not a GGUF file"
            )
        implementation = "native"
    choose = partial(choose_implementation, implementation=implementation)
    stored = open_checkpoint(name, options.revision, choose)

    def seen_by(settings: dict[str, Any]) -> Checkpoint:
        return traced(settings).renamed(stored) if ROUTE_KEY in settings else stored

    settings, refusal = choose(stored.config)
    if _has_own_head(seen_by(settings), describe(Config(settings))):
        settings, refusal = choose(_untied(stored.config))
    if ROUTE_KEY not in settings:
        notes: list[str] = []

        def check(tensor: str, shape: tuple[int, ...]) -> None:
            stored.check(_name_in(stored, tensor), shape)

        return stored, with_tower(settings, stored.image_processor, check, notes), notes
    _refuse_split_trace(settings, options)
    note = "The model is traced from transformers' code"
    if refusal:
        note += f", since sharkrun's own file refuses it ({refusal})"
    return seen_by(settings), settings, [note, *traced(settings).notes()]


def _refuse_split_trace(settings: dict[str, Any], options: ExportOptions) -> None:
    if ROUTE_KEY in settings and (options.tensor_parallel or 1) > 1:
        raise SharkrunError(
            "--tensor-parallel cannot split a model that is traced from transformers' code: "
            "export it for one device"
        )


def _modules(settings: dict[str, Any]) -> nn.Module:
    """Gives the model, beside any vision tower."""
    config = Config(settings)
    return nn.ModuleList(filter(None, [describe(config), describe_tower(config)]))


def _formats(checkpoint: Checkpoint, model: nn.Module, asked: str) -> tuple[str, dict[str, str]]:
    """Names the model's format and its layers' own, for a value of `--weights`."""

    def own_format(tensor: str, role: str, inputs: int) -> WeightFormat | None:
        return checkpoint.own_format(_name_in(checkpoint, tensor))

    weights = checkpoint.native_kind() if asked == NATIVE else asked
    return weights, _layer_formats(model, asked, own_format)


def _layer_formats(
    model: nn.Module, weights: str, own_format: Callable[[str, str, int], WeightFormat | None]
) -> dict[str, str]:
    """Names linear layers' formats, for a value of `--weights`. A layer's experts share one.

    `own_format` takes a tensor's name, its projection's role and its number of inputs.
    """
    formats = {}
    for projection in (each for each in model.modules() if isinstance(each, Projection)):
        for name, part in projection.parts.items():
            tensors = projection.tensors_of([name])
            own = (own_format(tensor, projection.role, part.inputs) for tensor in tensors)
            kept = [format for format in own if format]
            if weights == NATIVE:
                if kept:
                    formats[name] = common_format(kept).name
                continue
            chosen = chosen_format(weights, projection.role, kept)
            if chosen != format_for(weights, projection.role):
                formats[name] = chosen.name
    return formats


def _with_text_endings(
    listed: set[int],
    definition: str,
    template: str | None,
    special_tokens: dict[str, str],
    notes: list[str],
) -> set[int]:
    """Adds to the `listed` stop tokens the tokenizer's EOS, and the template's end of a turn."""
    tokenizer = Tokenizer(definition, template, special_tokens, 0)
    stop_tokens = set(listed)
    if (eos := tokenizer.find(special_tokens.get("eos_token", ""))) is not None:
        stop_tokens.add(eos)
    added = tokenizers.Tokenizer.from_str(definition).get_added_tokens_decoder()
    closing = end_of_turn(tokenizer, added)
    if closing is not None and closing not in stop_tokens:
        stop_tokens.add(closing)
        notes.append(
            f"Answers also end at {added[closing].content[:100]}: the chat template closes a turn "
            "with it, though no EOS setting lists it"
        )
    return stop_tokens


def _within_vocabulary(sampling: dict[str, Any], vocab_size: int) -> dict[str, Any]:
    """Drops suppressed ids that the model has no logit for, as transformers does."""
    return sampling | {
        name: [token for token in sampling[name] if 0 <= token < vocab_size]
        for name in ("suppress_tokens", "begin_suppress_tokens")
        if name in sampling
    }


def _name_in(checkpoint: Checkpoint, name: str) -> str:
    """Finds a tensor's name: a model may be saved without its head, or beside a vision model."""
    top, _, rest = name.partition(".")
    forms = [name, rest, f"language_model.{name}", f"{top}.language_model.{rest}"]
    for new, old in _OLD_NORM_NAMES.items():
        forms += [form.replace(new, old) for form in (name, rest) if form.endswith(new)]
    forms.append(f"{top}.text_model.{rest}")
    # transformers 5 has no level of this name in Gemma 3's tower.
    forms += [form.replace("tower.vision_model.", "tower.") for form in (name, rest)]
    return next((form for form in forms if form in checkpoint.names), name)


def _has_own_head(checkpoint: Checkpoint, model: LayerStack) -> bool:
    """Whether a tied model stores a head that is not its embedding. transformers unties those."""
    if not isinstance(model, CausalLM):
        return False
    names = [_name_in(checkpoint, f"{x}.weight") for x in (model.head.name, model.embedding_name)]
    if not model.is_tied or not all(name in checkpoint.names for name in names):
        return False
    # Digests, so that only one of the two is in memory at a time. A quantised table has none.
    digests = {table_digest(checkpoint.tensor(name), "f32") for name in names}
    return len(digests) == 2 and None not in digests


def _untied(settings: dict[str, Any]) -> dict[str, Any]:
    untied = settings | {"tie_word_embeddings": False}
    untied.pop("tie_embedding", None)  # LFM2's name for it.
    if isinstance(settings.get("text_config"), dict):
        untied["text_config"] = _untied(settings["text_config"])
    return untied


def _refuse_unused_tensors(
    checkpoint: Checkpoint, sources: list[WeightSource], spare: Iterable[str]
) -> None:
    """Refuses a layer with a tensor that the model does not read: it is some other model's."""
    used = {_name_in(checkpoint, name) for source in sources for name in source.tensors}
    if not used.issubset(checkpoint.names):
        return  # A missing tensor is the better error, and packing reports it.
    layers = tuple({found[0] for name in used if (found := _LAYER_PREFIX.match(name))})
    used |= {_name_in(checkpoint, name) for name in spare}
    for name in checkpoint.names:
        if name not in used and name.startswith(layers) and not name.endswith(_NOT_WEIGHTS):
            raise SharkrunError(
                f"the checkpoint has {name}, which a model of this config.json does not use: "
                "check its model_type and settings"
            )
