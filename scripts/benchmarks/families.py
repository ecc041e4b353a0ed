"""Times sharkrun against llama-bench on the same GGUF files of Qwen3.5 and gpt-oss.

The weights are random. The first run builds llama.cpp in the cache folder, which needs cmake and a
C++ compiler, and writes the files and their bundles there, which take about 9 GB.
"""

import argparse
import json
import statistics
from functools import partial
from pathlib import Path

import psutil

from scripts.benchmarks import random_gguf
from scripts.benchmarks.models import CACHE, cpu_bundle
from scripts.benchmarks.peers import build
from scripts.benchmarks.report import print_header, print_row, ratios, spread
from sharkrun import Engine
from sharkrun.bench import timing
from sharkrun.bench.jobs import JOBS, Job

DECODE, PREFILL = JOBS[:2]
WRITTEN = {
    "qwen3.5-0.8b-q8_0": random_gguf.QWEN35_0_8B,
    "gpt-oss-20b-4-layers-mxfp4": random_gguf.GPT_OSS_20B_4_LAYERS,
}
REQUANTISED = {"qwen3.5-0.8b-q4_k_m": ("qwen3.5-0.8b-q8_0", "Q4_K_M")}
# What llama-bench tries. It repacks the weights in each, where it has a faster layout for them.
SETTINGS = {
    DECODE: ("-fa on", "-fa off", "-fa on -lm none"),
    PREFILL: ("-fa on", "-fa off", "-fa on -lm none", "-fa on -ub 128"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = [*WRITTEN, *REQUANTISED]
    parser.add_argument("--model", action="append", choices=names, help="by default, all")
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--target", default="cpu", help="sharkrun's")
    parser.add_argument("--prepare", action="store_true", help="only make llama.cpp and the files")


def run(arguments: argparse.Namespace) -> None:
    build.build_llama("llama-bench")
    files = {name: gguf_file(name) for name in arguments.model or [*WRITTEN, *REQUANTISED]}
    if arguments.prepare:
        print(*files.values(), sep="\n")
        return
    bundles = {
        name: cpu_bundle(str(path), "native", arguments.target) for name, path in files.items()
    }

    threads = arguments.threads
    print(f"Tokens a second on {threads} threads: median (range) of {arguments.rounds} rounds\n")
    print_header("Model", "Job", "sharkrun", "llama.cpp", "Its best settings", "Ratio")
    for name, path in files.items():
        with Engine.load(bundles[name], threads=threads) as engine:
            for job in (PREFILL, DECODE):
                print_row(name, job.name, *race(engine, path, threads, job, arguments.rounds))


def gguf_file(name: str) -> Path:
    """Returns a model's file, which is made on first use."""
    path = CACHE / f"random-{name}.gguf"
    if not path.exists():
        partial_path = path.with_suffix(".partial")
        if name in WRITTEN:
            random_gguf.write(WRITTEN[name], partial_path)
        else:
            source, kind = REQUANTISED[name]
            build.build_llama()
            tool = build.LLAMA_BUILD / "bin/llama-quantize"
            build.call(tool, "--allow-requantize", gguf_file(source), partial_path, kind)
        partial_path.replace(path)
    return path


def race(engine: Engine, gguf: Path, threads: int, job: Job, num_rounds: int) -> list[str]:
    """Finds llama.cpp's best settings in a trial. Then the two engines take turns."""
    theirs = partial(llama_bench, gguf, threads, job)
    settings = max(SETTINGS[job], key=theirs)
    timing.run(engine, job)  # A warm-up, which llama-bench has too.
    our_rates = []
    their_rates = []
    for _ in range(num_rounds):
        our_rates.append(job.num_tokens / timing.run(engine, job).seconds)
        their_rates.append(theirs(settings))
    digits = 1 if statistics.median(our_rates) < 100 else 0
    cells = [spread(our_rates, digits), spread(their_rates, digits), f"`{settings}`"]
    return [*cells, spread(ratios(our_rates, their_rates))]


def llama_bench(gguf: Path, threads: int, job: Job, settings: str) -> float:
    """Returns llama-bench's tokens a second. It feeds random tokens, and samples nothing."""
    sizes = ["-p", job.prompt, "-n", 0] if job.steps == 1 else ["-p", 0, "-n", job.steps]
    command = [build.LLAMA_BUILD / "bin/llama-bench", "-m", gguf, "-t", threads, *sizes]
    output = build.call(*command, "-r", 1, "-o", "json", *settings.split())
    (result,) = json.loads(output)
    return float(result["avg_ts"])
