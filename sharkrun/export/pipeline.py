"""The export from end to end: check, pack, trace, compile, publish."""

from dataclasses import replace
from pathlib import Path

from sharkrun.export import program
from sharkrun.export.assemble import Report, assemble
from sharkrun.export.compile import compile_module
from sharkrun.export.decoder import Decoder
from sharkrun.export.options import ExportOptions
from sharkrun.export.origin import from_bundle, from_checkpoint
from sharkrun.export.staging import staged
from sharkrun.export.target_names import parse_target
from sharkrun.export.trace import trace
from sharkrun.runtime import bundle
from sharkrun.runtime.manifest import Manifest


def export(options: ExportOptions, vmfb: Path, report: Report = lambda *_: None) -> Manifest:
    assert options.model is not None
    with staged(vmfb) as built:
        report("Reading the model", 0.0)
        read = from_bundle if options.model.endswith(bundle.VMFB) else from_checkpoint
        origin = read(options.model, options)
        target = parse_target(str(origin.options.target))
        target = replace(target, num_devices=origin.options.tensor_parallel or 1)

        def make_vmfb(model: Decoder) -> bytes:
            report("Tracing prefill and decode", 0.3)
            source = trace(model, program.entry_points(model), target, "sharkrun")
            report(f"Compiling for {target}", 0.6)
            return compile_module(source, target)

        return assemble(built, origin, target, make_vmfb, report)
