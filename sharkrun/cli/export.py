"""`sharkrun export` compiles a model into a bundle."""

import argparse
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from sharkrun.bundle.files import TOKENIZER, VMFB
from sharkrun.cli import flags
from sharkrun.cli.terminal import say
from sharkrun.errors import SharkrunError
from sharkrun.export.compiler.target_names import explain_auto
from sharkrun.export.options import ExportOptions

_EXAMPLES = """\
sharkrun export HuggingFaceTB/SmolLM2-135M-Instruct --weights q8 -o model.vmfb
sharkrun export model.gguf --target cuda:sm_90 -o h100.vmfb
sharkrun export --recipe recipe.toml
sharkrun export old.vmfb --target cpu
"""


def run(arguments: Sequence[str]) -> int:
    about = "Compiles a model into a bundle."
    parser = flags.Parser("sharkrun export", "MODEL [-o FILE] [options]", about, _EXAMPLES)
    add = parser.add_argument_group("input and output").add_argument
    text = "a Hugging Face id, a folder, a .gguf file, or an older bundle to rebuild"
    add("model", nargs="?", metavar="MODEL", help=text)
    text = "default: model.vmfb, or the older bundle"
    add("-o", "--output", type=Path, metavar="FILE", help=text)
    # A parent process that raises our error as its own reads it from this file descriptor.
    add("--error-fd", type=int, help=argparse.SUPPRESS)
    parser.add_export_flags()
    parsed = parser.parse_args(arguments)
    options = flags.export_options(parsed)
    if options.model is None:
        parser.error("name a model, here or in a recipe")
    try:
        _export(options, parsed.output)
    except SharkrunError as error:
        if parsed.error_fd is None:
            raise
        os.write(parsed.error_fd, str(error).encode(errors="backslashreplace"))
        return 1
    return 0


def _export(options: ExportOptions, output: Path | None) -> None:
    assert options.model is not None
    is_rebuild = options.model.endswith(VMFB)
    vmfb = output or Path(options.model if is_rebuild else "model.vmfb")
    if vmfb.suffix != VMFB:
        raise SharkrunError(f"the output's name must end in {VMFB}, and {vmfb} does not")

    keeps_target = is_rebuild and not options.target
    if not keeps_target and (options.target or "auto").lower() == "auto":
        for line in explain_auto():
            say(line)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # By default torch's idle threads spin, which makes it very slow on a busy machine.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    start = time.monotonic()
    try:
        with _progress() as report:
            from sharkrun.export.pipeline import export

            manifest = export(options, vmfb, report)
    except ModuleNotFoundError as error:
        raise SharkrunError(
            f"export needs {error.name}: install the `export` extra (in a clone, "
            "`pip install '.[export]'`), or export elsewhere and use --vmfb"
        ) from error
    size = sum(file.size for file in manifest.files.values())
    seconds = time.monotonic() - start
    what = f"{manifest.weights}, {manifest.target}, {size / 2**20:.1f} MiB"
    say(f"Wrote {vmfb}: {what}, in {seconds:.0f} s")
    for note in manifest.notes:
        say(note)
    if TOKENIZER not in manifest.files:
        say("The checkpoint has no tokenizer.json, so this bundle takes only token ids")


@contextmanager
def _progress() -> Iterator[Callable[[str, float], None]]:
    """Yields export's progress callback: a bar on a terminal, else a line for each stage."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, TimeElapsedColumn

    columns = SpinnerColumn(), "{task.description:<30}", BarColumn(), TimeElapsedColumn()
    console = Console(stderr=True)
    is_plain = not sys.stderr.isatty()
    with Progress(*columns, console=console, transient=True, disable=is_plain) as progress:
        task = progress.add_task("Loading the compiler", total=1)

        def report(stage: str, done: float) -> None:
            if is_plain and stage != progress.tasks[0].description:
                say(stage)
            progress.update(task, description=stage, completed=done)

        yield report
