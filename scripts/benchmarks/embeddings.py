"""Times embedders against sentence-transformers, ONNX Runtime and OpenVINO, in turns.

It needs the extra `embedding-tests`. The first run converts the models, which takes some minutes.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from scripts.benchmarks.models import checkpoint, cpu_bundle
from scripts.benchmarks.peers import embedder_files
from scripts.benchmarks.peers.embedders import turn_off_telemetry
from scripts.benchmarks.report import print_header, print_row, spread
from sharkrun.bundle.files import Bundle
from sharkrun.runtime.devices.device import Device, default_threads

ROOT = Path(__file__).parents[2]
# Each model, and how many texts it embeds in one call.
MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": 256,
    "sentence-transformers/all-mpnet-base-v2": 64,
}
TITLES = {
    "sharkrun": "sharkrun",
    "sentence_transformers": "sentence-transformers",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
}
WEIGHTS = ("f32", "q8")
BATCH_SIZES = (1, 4, 16)
QUERIES = ["How long can a Greenland shark live?"] * 10
_SETTLE_SECONDS = 0.1  # Between turns, for threads that spin after their work.
_PROBE_BYTES = 1 << 20  # Bandwidth is not wanted.


class Contestant(NamedTuple):
    engine: str
    path: Path
    weights: str


class Timings(NamedTuple):
    """An engine's seconds in each round, and its vectors."""

    batch: list[float]
    query: list[float]
    vectors: Any


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--weights", nargs="+", choices=WEIGHTS, default=WEIGHTS)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prepare", action="store_true", help="convert the models, and stop")


def run(arguments: argparse.Namespace) -> None:
    turn_off_telemetry()
    entries = [(model, weights) for model in arguments.models for weights in arguments.weights]
    fields = {entry: prepare(*entry) for entry in entries}
    if arguments.prepare:
        return
    print(f"{arguments.threads} threads: median (range) of {arguments.rounds} rounds\n")
    print_header("Model", "Measure", *TITLES.values(), "Ratio")
    exact = {}
    for (model, weights), contestants in fields.items():
        texts = mixed_texts(MODELS[model])
        timings = race(contestants, texts, arguments.threads, arguments.rounds)
        if weights == "f32":
            exact[model] = timings["sentence_transformers"].vectors
        lengths = token_counts(model, texts)
        least = least_seconds(contestants[0].path, lengths, arguments.threads)
        report(f"{Path(model).name} {weights}", timings, sum(lengths), least, exact.get(model))


def mixed_texts(count: int, seed: int = 0) -> list[str]:
    """Returns passages of prose and code, with a log-normal number of words: 4 to 150."""
    words = (ROOT / "sharkrun/export/calibration/default.txt").read_text().split()
    rng = random.Random(seed)
    texts: list[str] = []
    while len(texts) < count:
        length = min(max(round(rng.lognormvariate(3.4, 0.8)), 4), 150)
        start = rng.randrange(len(words) - length)
        texts.append(" ".join(words[start : start + length])[:480])  # Within 256 tokens.
    return texts


def token_counts(model: str, texts: list[str]) -> list[int]:
    tokenizer = tokenizers.Tokenizer.from_file(str(checkpoint(model) / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return [len(each.ids) for each in tokenizer.encode_batch(texts)]


def prepare(model: str, weights: str) -> list[Contestant]:
    """Converts the model for each engine. sharkrun is first."""
    files = [("sharkrun", cpu_bundle(model, weights)), ("sentence_transformers", checkpoint(model))]
    files += [("onnxruntime", path) for path in embedder_files.onnx_files(model, weights)]
    files.append(("openvino", embedder_files.openvino_file(model, weights, mixed_texts(32, 1))))
    return [Contestant(engine, path, weights) for engine, path in files]


def race(
    contestants: list[Contestant], texts: list[str], threads: int, num_rounds: int
) -> dict[str, Timings]:
    """A trial finds each engine's best file and batch size. Then the engines take turns."""
    with ExitStack() as stack:
        processes = {each: stack.enter_context(_start(each, threads)) for each in contestants}
        for each, process in processes.items():
            if not (process.stdout and process.stdout.readline()):
                sys.exit(f"{each} did not start")

        def timed(each: Contestant, calls: list[list[str]], batch_size: int) -> Any:
            process = processes[each]
            assert process.stdout
            time.sleep(_SETTLE_SECONDS)
            job = {"calls": calls, "batch_size": batch_size}
            print(json.dumps(job), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        best = {}
        for engine in dict.fromkeys(each.engine for each in contestants):
            sizes = BATCH_SIZES[:1] if engine == "sharkrun" else BATCH_SIZES  # It takes none.
            trials = [
                (each, size) for each in contestants if each.engine == engine for size in sizes
            ]
            best[engine] = min(trials, key=lambda trial: timed(trial[0], [texts], trial[1])[0])

        timings = {engine: Timings([], [], []) for engine in best}
        for _ in range(num_rounds):
            for engine, (each, batch_size) in best.items():
                seconds, timings[engine].vectors[:] = timed(each, [texts], batch_size)
                timings[engine].batch.append(seconds)
                queries = [[query] for query in QUERIES]
                files = [other for other in contestants if other.engine == engine]
                seconds = min(timed(other, queries, 1)[0] for other in files)
                timings[engine].query.append(seconds / len(QUERIES))
        return timings


def _start(contestant: Contestant, threads: int) -> "subprocess.Popen[str]":
    command = [sys.executable, "-Wignore", "-m", "scripts.benchmarks.peers.embedders"]
    command += map(str, [*contestant, threads])
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=ROOT)


def least_seconds(vmfb: Path, lengths: list[int], threads: int) -> float:
    """Returns the time of the texts' multiply-adds, at the most that this CPU can do."""
    manifest = Bundle(vmfb).manifest
    workload = dict(manifest.workload)
    in_attention = workload.pop("attention").products * sum(length**2 for length in lengths)
    in_matrices = sum(each.products for each in workload.values()) * sum(lengths)
    rates = [_products_a_second(manifest.target, x, threads) for x in ("f32", manifest.weights)]
    return in_attention / rates[0] + in_matrices / rates[1]


def _products_a_second(target_name: str, weights: str, threads: int) -> float:
    """Compiles and runs the probes that a language model's bundle has."""
    import iree.runtime as iree
    import torch

    from sharkrun.bench.timing import measure_limits
    from sharkrun.export.compiler.compile import compile_module
    from sharkrun.export.compiler.program import probe_entry_points
    from sharkrun.export.compiler.target_names import parse_target
    from sharkrun.export.compiler.trace import trace
    from sharkrun.runtime.program.module import Module

    target = parse_target(target_name)
    vmfb = compile_module(
        trace(torch.nn.Module(), probe_entry_points(weights), target, "p"), target
    )
    device = Device("local-task", threads)
    module = Module(device, vmfb, iree.ParameterIndex())
    return measure_limits(device, module, _PROBE_BYTES).products_a_second


def report(
    name: str, timings: dict[str, Timings], num_tokens: int, least: float, exact: Any
) -> None:
    """Prints a model's rows. A ratio is how many times as fast sharkrun is as the fastest peer."""

    def row(measure: str, cells: dict[str, str], seconds: list[list[float]]) -> None:
        medians = [statistics.median(each) for each in seconds]
        ratio = f"{min(medians[1:]) / medians[0]:.2f}" if seconds else ""
        print_row(name, measure, *(cells.get(engine, "") for engine in TITLES), ratio)

    rates = {x: spread([num_tokens / s for s in each.batch], 0) for x, each in timings.items()}
    rates["sharkrun"] += (
        f", {least / statistics.median(timings['sharkrun'].batch):.0%} of the limit"
    )
    row("Tokens a second", rates, [each.batch for each in timings.values()])
    latencies = {x: spread([1000 * s for s in each.query], 1) for x, each in timings.items()}
    row("One query (ms)", latencies, [each.query for each in timings.values()])
    if exact:
        cosines = {x: (np.array(each.vectors) * exact).sum(1).min() for x, each in timings.items()}
        row("Least cosine", {engine: f"{cosine:.4f}" for engine, cosine in cosines.items()}, [])
