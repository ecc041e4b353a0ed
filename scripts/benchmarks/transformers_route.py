"""Compares a model that is traced from transformers' code with the same model's native file."""

import argparse
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from scripts.benchmarks.adapters import Workload, seconds
from scripts.benchmarks.models import SMOL_135M, checkpoint
from scripts.benchmarks.report import alternate, print_header, print_row, ratios, spread
from sharkrun import Engine

IMPLEMENTATIONS = ("native", "transformers")
WORKLOADS = {
    "Prefill, 512 tokens": Workload(1, 512, 1),
    "Decode, one sequence": Workload(1, 1, 64),
    "Decode, 16 sequences": Workload(16, 1, 32),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", default=SMOL_135M)
    parser.add_argument("--weights", default="q8")
    parser.add_argument("--rounds", type=int, default=7)


def run(arguments: argparse.Namespace) -> None:
    folder = checkpoint(arguments.model)
    with tempfile.TemporaryDirectory() as scratch:
        vmfbs = [Path(scratch, f"{name}.vmfb") for name in IMPLEMENTATIONS]
        print_header("Implementation", "Export (s)")
        for vmfb in vmfbs:
            print_row(vmfb.stem, f"{export_seconds(folder, arguments.weights, vmfb):.0f}")
        print()
        load = partial(Engine.load, pages=256, prefix_cache=False)
        with load(vmfbs[0]) as native, load(vmfbs[1]) as traced:
            print_header("Job", "Share of the native speed")
            for name, workload in WORKLOADS.items():
                timers = [partial(seconds, engine, [None], workload) for engine in (native, traced)]
                print_row(name, spread(ratios(*alternate(timers, arguments.rounds))))


def export_seconds(folder: Path, weights: str, vmfb: Path) -> float:
    """Times the whole command, imports included. The bundle's name is the implementation."""
    flags = ["--target=cpu", f"--weights={weights}", f"--implementation={vmfb.stem}", f"-o{vmfb}"]
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "sharkrun.export", *flags, folder], check=True)
    return time.perf_counter() - start
