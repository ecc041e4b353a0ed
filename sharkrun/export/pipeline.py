"""The export from end to end: check, trace, compile, pack, publish."""

from collections.abc import Callable, Iterator
from pathlib import Path

import iree.runtime as iree
import torch

from sharkrun.errors import SharkrunError
from sharkrun.export import program
from sharkrun.export.archive import mapped, write_archive
from sharkrun.export.compile import compile_module
from sharkrun.export.config import Config
from sharkrun.export.known_answer import known_answer
from sharkrun.export.layers import Build, load, sources
from sharkrun.export.models import build_model
from sharkrun.export.models.llama import Llama
from sharkrun.export.options import MAX_CONTEXT, ExportOptions
from sharkrun.export.origin import Origin, from_bundle, from_checkpoint
from sharkrun.export.staging import staged
from sharkrun.export.targets import Target, parse_target
from sharkrun.export.trace import trace
from sharkrun.runtime import bundle, signature
from sharkrun.runtime.manifest import CacheBuffer, KnownAnswer, Manifest

Report = Callable[[str, float], None]  # A stage, and the share of the whole that is done.


def export(options: ExportOptions, vmfb: Path, report: Report = lambda *_: None) -> Manifest:
    assert options.model is not None
    with staged(vmfb) as built:
        report("Reading the model", 0.0)
        read = from_bundle if options.model.endswith(bundle.VMFB) else from_checkpoint
        origin = read(options.model, options)
        target = parse_target(str(origin.options.target))
        if origin.options.target == "auto":
            report(f"Chose {target} for this machine", 0.0)
        build = _settle(origin, target)
        model = build_model(Config(origin.config), build)

        _write_weights(bundle.sibling(built, bundle.WEIGHTS), model, origin, report)
        report("Working out a known answer", 0.25)
        known = _known_answer(bundle.sibling(built, bundle.WEIGHTS), origin, build)
        report("Tracing prefill and decode", 0.3)
        source = trace(model, program.entry_points(model), target, "sharkrun")
        report(f"Compiling for {target}", 0.6)
        built.write_bytes(compile_module(source, target))

        report("Writing the bundle", 0.95)
        for suffix, text in origin.texts.items():
            if text is not None:
                bundle.sibling(built, suffix).write_bytes(text.encode())
        manifest = _describe(built, origin, model, build, known)
        bundle.sibling(built, bundle.MANIFEST).write_text(manifest.dumps())
    return manifest


def _settle(origin: Origin, target: Target) -> Build:
    config, options = Config(origin.config), origin.options
    trained = config.size("max_position_embeddings", MAX_CONTEXT)
    if options.max_context and options.max_context > trained:
        raise SharkrunError(f"--max-context {options.max_context} is over the model's {trained}")
    assert options.kv and options.page_size
    return Build(
        target, origin.weights, options.kv, options.page_size, options.max_context or trained
    )


def _write_weights(path: Path, model: Llama, origin: Origin, report: Report) -> None:
    sizes, makers = {bundle.ID_KEY: len(origin.bundle_id)}, []
    for buffers, source in sources(model):
        own = {key: buffer.nbytes for key, buffer in buffers.items()}
        make = origin.find(min(own), sum(own.values()), source) if source.parts else source.convert
        makers.append((make, list(own.values())))
        sizes |= own

    def contents() -> Iterator[bytes | memoryview]:
        yield origin.bundle_id.encode()
        for index, (make, lengths) in enumerate(makers):
            report(f"Packing {origin.weights} weights", 0.25 * index / len(makers))
            for shard in make().contiguous().view(torch.uint8).flatten().split(lengths):
                yield shard.numpy().data

    write_archive(path, sizes, contents())


def _known_answer(weights: Path, origin: Origin, build: Build) -> KnownAnswer:
    index, model = iree.ParameterIndex(), build_model(Config(origin.config), build)
    index.load(str(weights))
    load(model, mapped(index))
    return known_answer(model, build.max_context)


def _describe(
    built: Path, origin: Origin, model: Llama, build: Build, known: KnownAnswer
) -> Manifest:
    target, per_buffer = build.target, model.attention.per_buffer
    paths = {suffix: bundle.sibling(built, suffix) for suffix in bundle.SUFFIXES}
    return Manifest(
        bundle_id=origin.bundle_id,
        source=origin.name,
        config=origin.config,
        vocab_size=model.head.op.matrix.outputs,
        max_context=build.max_context,
        stop_tokens=origin.stop_tokens,
        special_tokens=origin.special_tokens,
        sampling=origin.sampling,
        weights=build.weights,
        kv=build.kv,
        page_size=build.page_size,
        cache=[
            CacheBuffer(index * per_buffer, paging.num_layers, 0, paging.page_elements)
            for index, paging in enumerate(model.attention.pagings)
        ],
        target=str(target),
        cpu_architecture=target.isa.architecture if target.isa else None,
        cpu_features=list(target.isa.features) if target.isa else [],
        iree_version=bundle.IREE_VERSION,
        signature_version=signature.VERSION,
        entry_points=program.signatures(model),
        known_answer=known,
        files={suffix: bundle.record(path) for suffix, path in paths.items() if path.exists()},
    )
