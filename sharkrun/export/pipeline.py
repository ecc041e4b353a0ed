"""The export from end to end: check, pack, trace, compile, publish."""

from dataclasses import replace
from pathlib import Path

from sharkrun.bundle.files import VMFB
from sharkrun.bundle.manifest import Manifest
from sharkrun.export.assemble import Report, assemble
from sharkrun.export.compiler import program
from sharkrun.export.compiler.compile import compile_module
from sharkrun.export.compiler.target_names import parse_target
from sharkrun.export.compiler.trace import trace
from sharkrun.export.memory_plan import warn_before_download
from sharkrun.export.nn.exported import ExportedModel
from sharkrun.export.options import ExportOptions
from sharkrun.export.rebuild import from_bundle
from sharkrun.export.source import from_checkpoint
from sharkrun.export.staging import staged
from sharkrun.export.vector_math import initialise_vector_math


def export(options: ExportOptions, vmfb: Path, report: Report = lambda *_: None) -> Manifest:
    """Writes a bundle at `vmfb`, from the checkpoint or older bundle that `options` names."""
    assert options.model is not None
    initialise_vector_math()
    with staged(vmfb) as staged_vmfb:
        report("Reading the model", 0.0)
        warn_before_download(options)
        read = from_bundle if options.model.endswith(VMFB) else from_checkpoint
        source = read(options.model, options)
        target = parse_target(str(source.options.target))
        target = replace(target, num_devices=source.options.tensor_parallel or 1)

        def make_vmfb(model: ExportedModel) -> bytes:
            report("Tracing prefill" if model.pooling else "Tracing prefill and decode", 0.3)
            mlir = trace(model, program.entry_points(model), target, "sharkrun")
            report(f"Compiling for {target}", 0.6)
            return compile_module(mlir, target)

        return assemble(staged_vmfb, source, target, make_vmfb, report)
