"""Makes the kit: compiled modules, this project's source and a few wheels, with no real weights.

.venv/bin/python -m scripts.gpu_check.prepare [--target cuda] [-o gpu-kit]
"""

import argparse
import gzip
import json
import shutil
import subprocess
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from scripts.gpu_check import pieces, shapes
from sharkrun.errors import SharkrunError
from sharkrun.export.compiler.compile import compile_module
from sharkrun.export.compiler.target_names import parse_target
from sharkrun.export.compiler.targets import Target
from sharkrun.export.compiler.trace import trace
from sharkrun.export.options import ExportOptions
from sharkrun.export.pipeline import export
from tests.export.kernels.harness import compiled
from tests.families import saved
from tests.support import random_prompts, reference_logprobs

ROOT = Path(__file__).parents[2]
MAX_BYTES = 60 * 10**6
_NEW_TOKENS = 6
_SOURCES = (
    "sharkrun",
    "scripts/gpu_check",
    "tests/export/kernels",
)
# What the check imports, beyond numpy and Jinja, which come with torch.
WHEELS = (
    *("gguf", "iree-base-runtime", "ml_dtypes", "platformdirs"),
    *("psutil", "PyYAML", "safetensors", "tokenizers"),
)
_RUN = """#!/usr/bin/env bash
# Needs Python with torch. Takes --device and --json.
set -euo pipefail
kit=$(cd "$(dirname "$0")" && pwd) site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
python=${PYTHON:-python3}
for wheel in "$kit"/wheels/*.whl; do "$python" -m zipfile -e "$wheel" "$site"; done
export PYTHONPATH=$kit:$site SHARKRUN_CACHE=$site
"$python" -BPu -m scripts.gpu_check.check "$kit" "$@"
"""


def prepare(
    kit: Path, target: Target, python: str, timed: list[shapes.Shape], families: Sequence[str]
) -> int:
    """Writes the kit, and gives its size in bytes."""
    if kit.exists() and not (kit / "kit.json").exists() and any(kit.iterdir()):
        raise SharkrunError(f"{kit} is not a kit, and is not empty: name another folder")
    shutil.rmtree(kit, ignore_errors=True)
    kit.mkdir(parents=True)
    described = {"target": str(target), "timed": [shape.name for shape in timed]}
    (kit / "kit.json").write_text(json.dumps(described))
    for source in (ROOT / name for name in _SOURCES):
        for path in source.rglob("*.py") if source.is_dir() else [source]:
            (kit / path.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, kit / path.relative_to(ROOT))
    for package in ("scripts", "tests"):  # Or an installed package of that name would win.
        (kit / package / "__init__.py").touch()
    platforms = [f"--platform=manylinux_2_{minor}_x86_64" for minor in range(12, 29)]
    download = "-m", "pip", "download", "-qq", "--no-deps", "--only-binary=:all:", f"-d{kit}/wheels"
    wanted = [f"--python-version={python}", *platforms, *(f"{n}=={version(n)}" for n in WHEELS)]
    subprocess.run([sys.executable, *download, *wanted], check=True)

    (kit / "kernels.vmfb.gz").write_bytes(gzip.compress(compiled(str(target))))
    for shape in dict.fromkeys([shapes.TINY, *timed]):
        print(f"Compiling {shape.name} for {target}", file=sys.stderr)
        model = shape.model(target)
        traced = trace(model, pieces.all_entry_points(shape, model), target, "sharkrun")
        (kit / f"{shape.name}.vmfb.gz").write_bytes(gzip.compress(compile_module(traced, target)))
    for family in families:
        print(f"Exporting {family} for {target}", file=sys.stderr)
        _add_family(kit / "families", family, target)
    (kit / "run").write_text(_RUN)
    (kit / "run").chmod(0o755)
    size = sum(path.stat().st_size for path in kit.rglob("*") if path.is_file())
    if size > MAX_BYTES:
        raise SharkrunError(f"the kit has {size} bytes, which is over {MAX_BYTES}")
    return size


def _add_family(folder: Path, family: str, target: Target) -> None:
    """Writes a tiny random model's bundle, and what transformers generates with that model."""
    checkpoint, model = saved(family)
    folder.mkdir(exist_ok=True)
    export(ExportOptions(str(checkpoint), str(target), "f32", "f32"), folder / f"{family}.vmfb")
    expected = []
    for prompt in random_prompts([150, 3, 30]):
        tokens: list[int] = []
        logprobs = []
        for _ in range(_NEW_TOKENS):
            best = reference_logprobs(model, prompt, [*tokens, 0])[-1].max(0)
            tokens.append(int(best.indices))
            logprobs.append(float(best.values))
        expected.append({"prompt": prompt, "tokens": tokens, "logprobs": logprobs})
    (folder / f"{family}.expected.json").write_text(json.dumps(expected))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="cuda")
    parser.add_argument("--python", default="3.12", help="its version on the GPU machine")
    parser.add_argument("--tiny", action="store_true", help="only the kernels and one tiny model")
    parser.add_argument("-o", "--output", type=Path, default=Path("gpu-kit"))
    given = parser.parse_args()
    try:
        timed = [shapes.TINY] if given.tiny else shapes.REAL
        families = () if given.tiny else shapes.FAMILIES
        size = prepare(given.output, parse_target(given.target), given.python, timed, families)
    except SharkrunError as error:
        sys.exit(str(error))
    print(f"Wrote {size / 1e6:.0f} MB. On the GPU machine, run {given.output}/run")


if __name__ == "__main__":
    main()
