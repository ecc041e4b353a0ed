"""The time to the first token after one picture, beside llama-server with the same model.

Both servers get the same chat request, with a photograph as a data URL. Each request's copy has
another brightness, so that no cache helps. llama-server is tried with and without flash attention,
and keeps the faster. The first run builds it, and converts and exports the model.
"""

import argparse
import base64
import io
import itertools
import json
import statistics
import sys
import time
from contextlib import ExitStack
from functools import partial
from importlib.metadata import distribution
from pathlib import Path

from PIL import Image, ImageEnhance

from scripts.benchmarks.agent_traffic import post
from scripts.benchmarks.models import CACHE, checkpoint, cpu_bundle
from scripts.benchmarks.peers.build import LLAMA_BUILD, build_llama, call
from scripts.benchmarks.peers.llama_server import llama_server
from scripts.benchmarks.report import print_header, print_row, ratios, spread
from scripts.benchmarks.serving import serving
from sharkrun.system import host

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_GGUF_TYPES = {"native": "bf16", "q8": "q8_0"}  # The checkpoint is in bf16.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--weights", nargs="+", default=[*_GGUF_TYPES], choices=_GGUF_TYPES)
    parser.add_argument("--threads", type=int, default=host.num_cores())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--prepare", action="store_true", help="build and convert, and time nothing"
    )


def run(parsed: argparse.Namespace) -> None:
    prepared = {each: (cpu_bundle(MODEL, each), _gguf_flags(each)) for each in parsed.weights}
    if parsed.prepare:
        return
    print_header(
        *("Weights", "Prompt tokens", "sharkrun, s", "llama-server's tokens", "llama-server, s"),
        *("Its flash attention", "Times sooner"),
    )
    threads = f"--threads={parsed.threads}"
    for weights, (vmfb, model_flags) in prepared.items():
        with ExitStack() as running:
            ours = _Client(running.enter_context(serving(vmfb, threads))[1])
            flags = *model_flags, "--threads", parsed.threads, "--parallel", 1, "--ctx-size", 2048
            peers = {
                mode: _Client(running.enter_context(llama_server(*flags, "--flash-attn", mode))[1])
                for mode in ("on", "off")
            }
            ours.first_token_seconds()  # These first requests also warm the servers up.
            mode = min(peers, key=lambda each: peers[each].first_token_seconds())
            clients = ours, peers[mode]
            rounds = [[x.first_token_seconds() for x in clients] for _ in range(parsed.rounds)]
        own_times, peer_times = zip(*rounds, strict=True)
        print_row(
            *(_GGUF_TYPES[weights], ours.num_tokens, f"{statistics.median(own_times):.2f}"),
            *(peers[mode].num_tokens, f"{statistics.median(peer_times):.2f}", mode),
            spread(ratios(peer_times, own_times)),
        )


def photograph() -> Path:
    """Returns a photograph of 640 by 427 pixels, which comes with scikit-learn."""
    return Path(str(distribution("scikit-learn").locate_file("sklearn/datasets/images/china.jpg")))


class _Client:
    def __init__(self, port: int) -> None:
        self.num_tokens = 0  # In the last prompt.
        self._port = port
        self._numbers = itertools.count()

    def first_token_seconds(self) -> float:
        stream = io.BytesIO()
        brightness = ImageEnhance.Brightness(Image.open(photograph()))
        brightness.enhance(0.98 ** next(self._numbers)).save(stream, "JPEG", quality=95)
        url = "data:image/jpeg;base64," + base64.b64encode(stream.getvalue()).decode()
        parts = [
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "text", "text": "Describe this picture."},
        ]
        body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 1, "temperature": 0}
        start = time.perf_counter()
        with post(self._port, "/v1/chat/completions", body) as response:
            self.num_tokens = json.load(response)["usage"]["prompt_tokens"]
        return time.perf_counter() - start


def _gguf_flags(weights: str) -> list[object]:
    """Converts the text model and the tower, which llama.cpp keeps in files of their own."""
    build_llama("llama-server")
    kind = _GGUF_TYPES[weights]
    convert = partial(call, sys.executable, LLAMA_BUILD.parent / "convert_hf_to_gguf.py")
    flags: list[object] = []
    for part, options in (("model", []), ("mmproj", ["--mmproj"])):
        path = CACHE / f"{part}-{Path(MODEL).name}-{kind}.gguf"
        if not path.exists():
            unfinished = path.with_suffix(".partial")
            convert(checkpoint(MODEL), *options, f"--outtype={kind}", f"--outfile={unfinished}")
            unfinished.replace(path)
        flags += [f"--{part}", path]
    return flags
