"""Writes a bundle's files. It needs neither the compiler nor a checkpoint's libraries."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from sharkrun.bundle import files as bundle
from sharkrun.bundle import signature
from sharkrun.bundle.manifest import (
    CacheBuffer,
    DeviceShare,
    KnownAnswer,
    Manifest,
    VocabularyTable,
)
from sharkrun.errors import SharkrunError
from sharkrun.export.calibration.forward import calibrate, is_calibrated
from sharkrun.export.compiler import program
from sharkrun.export.compiler.targets import Target
from sharkrun.export.config import Config
from sharkrun.export.known_answer import known_answer
from sharkrun.export.models import build_model, describe
from sharkrun.export.nn.decoder import CausalLM
from sharkrun.export.nn.exported import ExportedModel
from sharkrun.export.nn.linear import Projection
from sharkrun.export.nn.settings import ExportSettings
from sharkrun.export.nn.weighted import WeightSource
from sharkrun.export.options import ExportOptions
from sharkrun.export.weights.archive import mapped, write_archive
from sharkrun.export.weights.mapping import release
from sharkrun.export.workload import workload

Report = Callable[[str, float], None]  # Takes a stage, and the fraction of the export that is done.
WeightLoader = Callable[[], Iterable[torch.Tensor]]  # Gives a weight's bytes, in pieces.
_WEIGHTS_SHARE = 0.25  # Of the progress bar.
_PIECE_BYTES = 1 << 24


@dataclass(frozen=True)
class ModelSource:
    """What an export needs from a checkpoint or from an older bundle."""

    name: str
    bundle_id: str
    config: dict[str, Any]
    options: ExportOptions  # With the defaults filled in, except `max_context`.
    weights: str  # The name of the model's weight format.
    texts: dict[str, str | None]  # The tokenizer and the chat template, by their files' suffixes.
    stop_tokens: list[int]
    special_tokens: dict[str, str]
    sampling: dict[str, Any]
    notes: list[str]  # What the user should know of how the model was read.
    # Takes a weight's stored name, bytes and source. It fails at once if the weight cannot be made.
    find_weight: Callable[[str, int, WeightSource], WeightLoader]
    # Takes a tensor's name in the checkpoint, and gives `VocabularyTable.digest`.
    table_digest: Callable[[str], str | None] = field(default=lambda tensor: None)
    layer_formats: dict[str, str] = field(default_factory=dict)  # As in `ExportSettings`.
    calibration: list[list[int]] = field(default_factory=list)  # Tokens that guide the rounding.
    response_template: dict[str, Any] | None = None


def assemble(
    vmfb: Path,
    source: ModelSource,
    target: Target,
    make_vmfb: Callable[[ExportedModel], bytes],
    report: Report,
) -> Manifest:
    """Writes `vmfb` and the files beside it."""
    settings = resolve_settings(source, target)
    model = build_model(Config(source.config), settings)
    weights_path = bundle.sibling(vmfb, bundle.WEIGHTS)
    _write_weights(weights_path, model, source, report)
    report("Working out a known answer", _WEIGHTS_SHARE)
    answer = _known_answer(weights_path, source, settings)
    vmfb.write_bytes(make_vmfb(model))

    report("Writing the bundle", 0.95)
    for suffix, text in source.texts.items():
        if text is not None:
            bundle.sibling(vmfb, suffix).write_bytes(text.encode())
    manifest = make_manifest(vmfb, source, model, answer)
    bundle.sibling(vmfb, bundle.MANIFEST).write_text(manifest.dumps())
    return manifest


def resolve_settings(source: ModelSource, target: Target) -> ExportSettings:
    options = source.options
    assert options.kv and options.page_size
    model = describe(Config(source.config))
    if options.max_context and options.max_context > model.max_context:
        raise SharkrunError(
            f"--max-context {options.max_context} is over the model's {model.max_context}"
        )
    context = options.max_context or model.default_context
    bytes_per_position = model.table_width * torch.float32.itemsize
    if not options.max_context and 0 < target.max_buffer_bytes < bytes_per_position * context:
        context = target.max_buffer_bytes // bytes_per_position
        source.notes.append(
            f"The context is {context} tokens, the most whose table of angles fits a buffer on "
            "every card of this target. --max-context raises it"
        )
    return ExportSettings(
        target, source.weights, options.kv, options.page_size, context, source.layer_formats
    )


def _write_weights(path: Path, model: ExportedModel, source: ModelSource, report: Report) -> None:
    """Checks that every weight can be made, and then makes and writes one at a time.

    Those that calibration rounds are written as zeros, and then filled in.
    """
    sizes = {bundle.ID_KEY: len(source.bundle_id)}
    loaders: list[tuple[str, WeightLoader, int]] = []
    for buffers, weight in model.stored_weights():
        sizes.update({name: buffer.nbytes for name, buffer in buffers.items()})
        name = next(iter(buffers))
        size = sum(buffer.nbytes for buffer in buffers.values())
        load = source.find_weight(name, size, weight) if weight.tensors else _computed(weight)
        if source.calibration and is_calibrated(weight):
            load = partial(_zeros, size)
        loaders.append((name, load, size))

    packed_at = 0.05 if source.calibration else _WEIGHTS_SHARE
    total_size = sum(sizes.values())

    def contents() -> Iterator[memoryview]:
        yield memoryview(source.bundle_id.encode())
        done = 0
        for name, load, size in loaders:
            end = done + size
            for piece in load():
                report(f"Packing {source.weights} weights", packed_at * done / total_size)
                done += piece.nbytes
                yield piece.contiguous().flatten().view(torch.uint8).numpy().data
            if done != end:
                raise ValueError(f"{name} does not have the {size} bytes that were declared")

    write_archive(path, sizes, contents())
    if source.calibration:
        weights = mapped(path, writable=True)

        def make_weight(name: str, weight: WeightSource) -> torch.Tensor:
            return torch.cat([*source.find_weight(name, sizes[name], weight)()])

        def report_calibration(done: float) -> None:
            for tensor in weights.values():  # One matrix has just been filled in.
                release(tensor)
            report("Rounding with calibration", packed_at + (_WEIGHTS_SHARE - packed_at) * done)

        calibrate(
            Config(source.config),
            model.settings,
            weights,
            source.calibration,
            make_weight,
            report_calibration,
        )


def _computed(weight: WeightSource) -> WeightLoader:
    return lambda: [weight.convert()]


def _zeros(size: int) -> Iterator[torch.Tensor]:
    for start in range(0, size, _PIECE_BYTES):
        yield torch.zeros(min(_PIECE_BYTES, size - start), dtype=torch.uint8)


def _known_answer(weights: Path, source: ModelSource, settings: ExportSettings) -> KnownAnswer:
    """Runs a second copy of the model, since the one to be traced must keep its meta buffers."""
    model = build_model(Config(source.config), settings)
    model.load_weights(mapped(weights))
    return known_answer(model)


def make_manifest(
    vmfb: Path, source: ModelSource, model: ExportedModel, answer: KnownAnswer
) -> Manifest:
    settings = model.settings
    target = settings.target
    paths = {suffix: bundle.sibling(vmfb, suffix) for suffix in bundle.SUFFIXES}
    adaptable = model.devices[0].adaptable
    # With experts, `decode` stays the faster entry point for all the tokens that it is tuned for.
    projections = [module for module in model.modules() if isinstance(module, Projection)]
    has_experts = any(projection.num_experts > 1 for projection in projections)
    return Manifest(
        bundle_id=source.bundle_id,
        source=source.name,
        config=source.config,
        vocab_size=model.vocab_size,
        max_context=settings.max_context,
        stop_tokens=source.stop_tokens,
        special_tokens=source.special_tokens,
        response_template=source.response_template,
        sampling=source.sampling,
        weights=settings.weights,
        kv=settings.kv,
        page_size=settings.page_size,
        cache=list(_cache_buffers(model)),
        target=str(target),
        cpu_architecture=target.isa.architecture if target.isa else None,
        cpu_features=list(target.isa.features) if target.isa else [],
        iree_version=bundle.IREE_VERSION,
        signature_version=signature.VERSION,
        entry_points=program.signatures(model),
        workload=workload(model),
        known_answer=answer,
        files={suffix: bundle.record(path) for suffix, path in paths.items() if path.exists()},
        adaptable={name: [part.inputs, part.outputs] for name, part in adaptable.items()},
        adapter_kind=settings.adapter_dtype,
        notes=source.notes,
        shares=_device_shares(model) if target.num_devices > 1 else [],
        cache_specs=model.cache_specs,
        max_step_tokens=model.max_step_tokens,
        decode_tokens=signature.FEW_TOKENS if has_experts else target.decode_tokens,
        scratch_bytes=model.scratch_bytes,
        tables=_vocabulary_tables(source, model),
        layer_formats=source.layer_formats,
        vision=model.tower.vision if model.tower else None,
        norms=dict(model.devices[0].adapter_layout.norms),
        pooling=model.pooling,
    )


def _vocabulary_tables(source: ModelSource, exported: ExportedModel) -> list[VocabularyTable]:
    model = exported.model
    if not isinstance(model, CausalLM):
        return []
    width = model.head.segments[0].matrix.inputs
    tensor = f"{model.embedding_name}.weight"
    embedding = VocabularyTable(model.embedding_name, tensor, width, source.table_digest(tensor))
    if model.is_tied:
        return [embedding, replace(embedding, module=model.head.name)]
    tensor = f"{model.head.name}.weight"
    return [embedding, VocabularyTable(model.head.name, tensor, width, source.table_digest(tensor))]


def _cache_buffers(model: ExportedModel) -> Iterator[CacheBuffer]:
    for rank, device in enumerate(model.devices):
        for layout, pool, first_layer in device.cache_buffers:
            yield CacheBuffer(first_layer, layout.num_layers, rank, layout.page_elements, pool)


def _device_shares(model: ExportedModel) -> list[DeviceShare]:
    return [
        DeviceShare(model.weight_bytes(rank), [part.cut for part in device.adaptable.values()])
        for rank, device in enumerate(model.devices)
    ]
