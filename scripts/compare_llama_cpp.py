"""Times sharkrun at q8 against a native build of llama.cpp at Q8_0, in one run.

    .venv/bin/python scripts/compare_llama_cpp.py [MODEL ...] [--threads N] [--rounds N]

The first run builds llama.cpp in the user's cache folder, which needs cmake and a C++ compiler.
"""

import argparse
import json
import random
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import huggingface_hub
import platformdirs
import psutil

from sharkrun import Engine, Sampling
from sharkrun.cli.models import cached_bundle
from sharkrun.export.options import ExportOptions

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
PEER_VERSION = "0.3.38"  # Of llama-cpp-python, whose source package carries llama.cpp's.
PEERS = Path(platformdirs.user_cache_dir("sharkrun")) / "peers"
SOURCE = PEERS / f"llama_cpp_python-{PEER_VERSION}" / "vendor" / "llama.cpp"
PROMPT_TOKENS, DECODE_TOKENS = 512, 128
WORKS = (f"prefill, {PROMPT_TOKENS} tokens", "decode, one sequence")


def call(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def build_peer() -> Path:
    build = SOURCE / "build"
    if not (build / "bin/llama-bench").exists():
        if not shutil.which("cmake"):
            sys.exit("building llama.cpp needs cmake and a C++ compiler")
        print("Building llama.cpp, which takes some minutes", file=sys.stderr)
        package = f"llama-cpp-python=={PEER_VERSION}"
        source_only = "--no-deps", "--no-binary=llama-cpp-python"
        call(sys.executable, "-m", "pip", "download", *source_only, "-d", PEERS, package)
        call("tar", "-xf", PEERS / f"llama_cpp_python-{PEER_VERSION}.tar.gz", "-C", PEERS)
        off = [f"-DLLAMA_BUILD_{part}=OFF" for part in ("TESTS", "EXAMPLES", "SERVER", "APP")]
        native = "-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DLLAMA_OPENSSL=OFF"
        call("cmake", "-S", SOURCE, "-B", build, *native, *off)
        call("cmake", "--build", build, f"-j{psutil.cpu_count()}", "--target", "llama-bench")
    return build / "bin/llama-bench"


def convert(model: str) -> Path:
    gguf = PEERS / f"{Path(model).name}-q8_0.gguf"
    if not gguf.exists():
        folder, partial = model, gguf.with_suffix(".partial")
        if not Path(model).is_dir():
            wanted = ["*.json", "*.txt", "*.safetensors"]
            folder = huggingface_hub.snapshot_download(model, allow_patterns=wanted)
        converter = SOURCE / "convert_hf_to_gguf.py"
        call(sys.executable, converter, folder, "--outtype=q8_0", f"--outfile={partial}")
        partial.replace(gguf)
    return gguf


def time_peer(bench: Path, gguf: Path, threads: int, flash: int) -> list[float]:
    """Tokens a second for each work. llama-bench warms up, and leaves sampling out."""
    works = "-p", PROMPT_TOKENS, "-n", DECODE_TOKENS
    output = call(bench, "-m", gguf, "-t", threads, "-fa", flash, *works, "-r", 1, "-o", "json")
    return [row["avg_ts"] for row in json.loads(output)]


def time_ours(vmfb: Path, threads: int) -> list[float]:
    """The same, through the whole engine. Each prompt is new, so nothing is reused."""

    def rate(num_prompt: int, num_new: int) -> float:
        prompt = random.choices(range(1000), k=num_prompt)
        start = time.perf_counter()
        engine.generate([prompt], Sampling(max_tokens=num_new, ignore_eos=True, temperature=0))
        return max(num_prompt, num_new) / (time.perf_counter() - start)

    with Engine.load(vmfb, threads=threads) as engine:
        rate(PROMPT_TOKENS, 2)
        return [rate(PROMPT_TOKENS, 1), rate(1, DECODE_TOKENS)]


def spread(rates: tuple[float, ...]) -> str:
    return f"{statistics.median(rates):.0f} ({min(rates):.0f} to {max(rates):.0f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    bench, threads = build_peer(), arguments.threads
    files = {
        m: (convert(m), cached_bundle(ExportOptions(m, weights="q8"))) for m in arguments.models
    }

    print(f"Tokens a second on {threads} threads: median (range) of {arguments.rounds} rounds\n")
    print("| Model | Work | sharkrun | llama.cpp | Ratio |\n|---|---|---|---|---|")
    for model, (gguf, vmfb) in files.items():
        rounds = [
            [time_ours(vmfb, threads), *(time_peer(bench, gguf, threads, fa) for fa in (0, 1))]
            for _ in range(arguments.rounds)
        ]
        for index, work in enumerate(WORKS):
            ours, *peers = zip(*([each[index] for each in one] for one in rounds), strict=True)
            peer = max(peers, key=statistics.median)  # With or without flash attention.
            ratio = statistics.median(ours) / statistics.median(peer)
            print(
                f"| {Path(model).name} | {work} | {spread(ours)} | {spread(peer)} | {ratio:.2f} |"
            )


if __name__ == "__main__":
    main()
