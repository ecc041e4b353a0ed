"""Replays agents' conversations against `sharkrun serve` and llama-server, with a restart half way.

Both run the same GGUF file, with a 16-bit KV cache of the same size. The first run builds
llama-server in the cache folder, which needs cmake and a C++ compiler.
"""

import argparse
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, fields
from pathlib import Path

import psutil

from scripts.benchmarks.agent_traffic import TEMPLATE, Json, Sizes, Traffic, Turn
from scripts.benchmarks.models import CACHE, RANDOM_1B, cpu_bundle, narrow_checkpoint
from scripts.benchmarks.peers import build
from scripts.benchmarks.peers.llama_server import LlamaServer
from scripts.benchmarks.report import print_header, print_row
from scripts.benchmarks.serving import serving
from sharkrun.bundle.files import TOKENIZER, Bundle
from sharkrun.text.tokenizer import Tokenizer

LLAMA_FLAGS = "--no-kv-unified --flash-attn off --batch-size 256"  # The best in a trial.


class Sharkrun:
    """`sharkrun serve` with a disk cache. Its client does nothing to help it."""

    name = "sharkrun"

    def __init__(self, bundle: Bundle, sizes: Sizes, threads: int, folder: Path) -> None:
        num_pages = sizes.conversations * sizes.context // bundle.manifest.page_size
        self._vmfb = bundle.path
        self._flags = (f"--threads={threads}", f"--pages={num_pages}", f"--disk-cache={folder}")

    def running(self) -> AbstractContextManager[tuple[psutil.Process, int]]:
        return serving(self._vmfb, *self._flags)

    def fields(self, conversation: int) -> Json:
        return {}

    def share_start(self, port: int) -> int:
        return 0

    def save(self, port: int) -> None:
        pass

    def restore(self, port: int) -> None:
        pass


@dataclass
class Replay:
    """What one server did."""

    turns: list[Turn] = field(default_factory=list)
    computed_tokens: int = 0  # Of prompts.
    seconds: float = 0  # From the first request to the last token.
    restart_seconds: float = 0  # From the last token before it, until requests may be sent.
    cpu_seconds: float = 0  # With both starts.
    memory_bytes: int = 0  # At the end.

    @property
    def first_token_seconds(self) -> float:
        return statistics.median(turn.first_token_seconds for turn in self.turns)


def replay(server: Sharkrun | LlamaServer, traffic: Traffic) -> Replay:
    done = Replay()
    num_turns = traffic.sizes.turns
    cpu_before = _cpu_seconds_of_children()
    with server.running() as (_, port):
        start = time.perf_counter()
        done.computed_tokens = server.share_start(port)
        done.turns = _converse(server, traffic, port, range(num_turns // 2))
        half_way = time.perf_counter()
        server.save(port)
    with server.running() as (process, port):
        server.restore(port)
        done.restart_seconds = time.perf_counter() - half_way
        done.turns += _converse(server, traffic, port, range(num_turns // 2, num_turns))
        done.seconds = time.perf_counter() - start
        family = [process, *process.children(recursive=True)]
        done.memory_bytes = sum(each.memory_full_info().pss for each in family)
    done.cpu_seconds = _cpu_seconds_of_children() - cpu_before
    done.computed_tokens += sum(turn.prompt_tokens - turn.cached_tokens for turn in done.turns)
    return done


def _converse(
    server: Sharkrun | LlamaServer, traffic: Traffic, port: int, turns: range
) -> list[Turn]:
    """Holds all the conversations at once. Each sends a turn as soon as it has the last answer."""

    def hold(conversation: int) -> list[Turn]:
        requests = [traffic.request(conversation, turn) for turn in turns]
        return [traffic.take_turn(port, each | server.fields(conversation)) for each in requests]

    count = traffic.sizes.conversations
    with ThreadPoolExecutor(count) as clients:
        return [turn for held in clients.map(hold, range(count)) for turn in held]


def _cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def gguf_with_tools(model: str, weights: str) -> Path:
    """Returns the model as a GGUF file whose chat template has tools."""
    source = build.gguf(model, weights)
    path = source.with_name(f"{source.stem}-tools.gguf")
    if not path.exists():
        partial = path.with_suffix(".partial")
        tool = (sys.executable, "-m", "gguf.scripts.gguf_new_metadata", "--force")
        build.call(*tool, "--chat-template", TEMPLATE, source, partial)
        partial.replace(path)
    return path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", default=RANDOM_1B, help="it has to have SmolLM2's tokenizer")
    add("--weights", default="q4_k_m", help="a type of llama.cpp's, such as q8_0")
    add("--threads", type=int, default=psutil.cpu_count(logical=False))
    add("--llama-flags", default=LLAMA_FLAGS, help="default: %(default)s")
    add("--only", choices=(Sharkrun.name, LlamaServer.name))
    add("--prepare", action="store_true", help="only make llama-server, the file and its bundle")
    add("--dry-run", action="store_true", help="use a model of one narrow layer")
    for size in fields(Sizes):
        add(f"--{size.name}", type=int, default=size.default, help="default: %(default)s")


def run(arguments: argparse.Namespace) -> None:
    build.build_llama("llama-server")
    if arguments.dry_run:
        model = gguf_with_tools(str(narrow_checkpoint()), "q8_0")
    else:
        model = gguf_with_tools(arguments.model, arguments.weights)
    bundle = Bundle(cpu_bundle(str(model), "native"))
    if arguments.prepare:
        return
    sizes = Sizes(**{size.name: getattr(arguments, size.name) for size in fields(Sizes)})
    tokenizer = Tokenizer(bundle.read_text(TOKENIZER), TEMPLATE, {}, bundle.manifest.vocab_size)
    traffic = Traffic(sizes, tokenizer)
    threads = arguments.threads

    print(f"{model.name} on {threads} threads, {sizes}\n")
    titles = ("Finished after", "Median time to first token", "Restart", "Prompt tokens computed")
    print_header("Server", *titles, "CPU time", "Memory")
    replays = []
    with tempfile.TemporaryDirectory(dir=CACHE) as name:  # The usual place may not be a disk.
        servers: list[Sharkrun | LlamaServer] = [
            Sharkrun(bundle, sizes, threads, Path(name)),
            LlamaServer(model, traffic, threads, Path(name), arguments.llama_flags.split()),
        ]
        for server in servers:
            if arguments.only in (None, server.name):
                replays.append(replay(server, traffic))
                _print_replay(server.name, replays[-1])
    if not arguments.only:
        _compare(*replays)


def _print_replay(name: str, done: Replay) -> None:
    print_row(
        name,
        f"{done.seconds:.1f} s",
        f"{done.first_token_seconds:.2f} s",
        f"{done.restart_seconds:.1f} s",
        f"{done.computed_tokens:,} of {sum(turn.prompt_tokens for turn in done.turns):,}",
        f"{done.cpu_seconds:.1f} s",
        f"{done.memory_bytes / 2**20:,.0f} MiB",
    )


def _compare(ours: Replay, theirs: Replay) -> None:
    lengths = [[turn.prompt_tokens for turn in each.turns] for each in (ours, theirs)]
    assert lengths[0] == lengths[1], f"the servers made different prompts: {lengths}"
    sooner = theirs.seconds / ours.seconds
    share = ours.first_token_seconds / theirs.first_token_seconds
    print(f"\nsharkrun finishes {sooner:.2f} times sooner.")
    print(f"Its median time to first token is {share:.2f} of llama-server's.")
