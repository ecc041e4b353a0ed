"""The export from end to end: check, trace, compile, pack, publish."""

from collections.abc import Callable
from pathlib import Path

from sharkrun.errors import SharkrunError
from sharkrun.export import program
from sharkrun.export.archive import write_archive
from sharkrun.export.compile import compile_module
from sharkrun.export.config import Config
from sharkrun.export.layers import Build, Source, sources
from sharkrun.export.models import build_model
from sharkrun.export.models.llama import Llama
from sharkrun.export.options import MAX_CONTEXT, ExportOptions
from sharkrun.export.origin import Origin, as_bytes, from_bundle, from_checkpoint
from sharkrun.export.staging import staged
from sharkrun.export.targets import Target, parse_target
from sharkrun.export.trace import trace
from sharkrun.runtime import bundle, signature
from sharkrun.runtime.manifest import CacheBuffer, Manifest

Report = Callable[[str, float], None]  # A stage, and the share of the whole that is done.


def export(options: ExportOptions, vmfb: Path, report: Report = lambda *_: None) -> Manifest:
    assert options.model is not None
    with staged(vmfb) as built:
        report("Reading the model", 0.0)
        read = from_bundle if options.model.endswith(bundle.VMFB) else from_checkpoint
        origin = read(options.model, options)
        target = parse_target(str(origin.options.target))
        build = _settle(origin, target)
        model = build_model(Config(origin.config), build)

        _write_weights(bundle.sibling(built, bundle.WEIGHTS), model, origin, report)
        report("Tracing prefill and decode", 0.3)
        source = trace(model, program.entry_points(model), target, "sharkrun")
        report(f"Compiling for {target}", 0.6)
        built.write_bytes(compile_module(source, target))

        report("Writing the bundle", 0.95)
        for suffix, text in origin.texts.items():
            if text is not None:
                bundle.sibling(built, suffix).write_bytes(text.encode())
        manifest = _describe(built, origin, model, build, target)
        bundle.sibling(built, bundle.MANIFEST).write_text(manifest.dumps())
    return manifest


def _settle(origin: Origin, target: Target) -> Build:
    config, options = Config(origin.config), origin.options
    trained = config.size("max_position_embeddings", MAX_CONTEXT)
    if options.max_context and options.max_context > trained:
        raise SharkrunError(f"--max-context {options.max_context} is over the model's {trained}")
    assert options.kv and options.page_size
    # A CPU keeps each page in one piece of memory. A GPU's buffers are limited in size.
    per_buffer = config.size("num_hidden_layers", 1024) if target.isa else 1
    context = options.max_context or trained
    return Build(origin.weights, options.kv, options.page_size, context, per_buffer)


def _write_weights(path: Path, model: Llama, origin: Origin, report: Report) -> None:
    def maker(key: str, size: int, source: Source) -> Callable[[], memoryview]:
        return (
            origin.find(key, size, source) if source.parts else lambda: as_bytes(source.convert())
        )

    sizes = {bundle.ID_KEY: len(origin.bundle_id)}
    makers = {bundle.ID_KEY: lambda: memoryview(origin.bundle_id.encode())}
    for key, buffer, source in sources(model):
        sizes[key], makers[key] = buffer.nbytes, maker(key, buffer.nbytes, source)

    def contents(key: str) -> memoryview:
        report(f"Packing {origin.weights} weights", 0.3 * (1 - len(makers) / len(sizes)))
        return makers.pop(key)()

    write_archive(path, sizes, contents)


def _describe(built: Path, origin: Origin, model: Llama, build: Build, target: Target) -> Manifest:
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
            CacheBuffer(index * build.layers_per_buffer, paging.num_layers, 0, paging.page_elements)
            for index, paging in enumerate(model.attention.pagings)
        ],
        target=str(target),
        cpu_architecture=target.isa.architecture if target.isa else None,
        cpu_features=list(target.isa.features) if target.isa else [],
        iree_version=bundle.IREE_VERSION,
        signature_version=signature.VERSION,
        entry_points=program.signatures(model),
        files={suffix: bundle.record(path) for suffix, path in paths.items() if path.exists()},
    )
