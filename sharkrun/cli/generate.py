"""`sharkrun --prompt ...`, the default command, generates text for prompts."""

import argparse
import itertools
import json
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import partial

import sharkrun
from sharkrun import Engine, Request
from sharkrun.bundle.files import IREE_VERSION
from sharkrun.cli import flags
from sharkrun.cli.pictures import read_picture, user_message
from sharkrun.cli.progress import Bar
from sharkrun.cli.prompts import Entry, count_prompts, open_prompts, read_prompts
from sharkrun.cli.terminal import can_redraw, complain, say, write
from sharkrun.engine import Stream
from sharkrun.errors import SharkrunError

# Where a request came from, and its stream or the reason why it was refused.
_Started = tuple[str, Stream | SharkrunError]

_LOOKAHEAD = 1024  # Requests started but not yet written. It bounds memory on a long file.
_USAGE = """(--vmfb FILE | --model MODEL) (--prompt TEXT | --prompts FILE) [options]
       sharkrun COMMAND ..."""
_ABOUT = """\
Generates text from a compiled model.

other commands, each with its own --help:
  export        compile a model into a bundle
  chat          talk to a model
  serve         serve it through OpenAI's API
  embed         write a vector for each text
  perplexity    score a text
  bench         time a bundle
  inspect       describe a bundle
  cache         list and remove the bundles that --model made
"""
_EXAMPLES = """\
sharkrun --model HuggingFaceTB/SmolLM2-135M-Instruct --prompt "Why is the sky blue?"
sharkrun --model model.gguf --prompt "Name three sharks." --temperature 0.7 --seed 1
sharkrun --model HuggingFaceTB/SmolVLM-256M-Instruct --image cat.jpg --prompt "What is this?"
sharkrun --vmfb model.vmfb --prompts requests.jsonl --json > results.jsonl
sharkrun --vmfb model.vmfb --lora sql=adapters/sql --adapter sql --prompt "Count the users."
"""


def run(arguments: Sequence[str]) -> int:
    parsed = _parse(arguments)
    sampling = flags.sampling(parsed)
    pictures = [read_picture(name) for name in parsed.image]
    prompts = [[user_message(text, pictures)] if pictures else text for text in parsed.prompt]
    entries: Iterable[Entry] = [
        (f"prompt {number}", partial(Request, prompt, sampling, parsed.raw, adapter=parsed.adapter))
        for number, prompt in enumerate(prompts, start=1)
    ]
    for name in parsed.prompts:
        more = read_prompts(open_prompts(name), name, sampling, parsed.raw, parsed.adapter)
        entries = itertools.chain(entries, more)

    with flags.load_engine(parsed) as engine:
        start = time.perf_counter()
        with progress_bar(parsed) or nullcontext() as bar:
            status = _write_all(start_ahead(partial(_start, engine), entries), parsed.json, bar)
        if parsed.stats:
            say(json.dumps(engine.stats() | {"seconds": round(time.perf_counter() - start, 4)}))
    return status


def _start(engine: Engine, request: Request) -> Stream:
    """Starts a request, once those before it have left room for its pictures."""
    while engine.preprocessor.images.is_full and any(engine.status().request_counts.values()):
        time.sleep(0.05)
    return engine.stream(request)


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = flags.Parser("sharkrun", _USAGE, _ABOUT, _EXAMPLES)
    version = f"sharkrun {sharkrun.__version__} (IREE {IREE_VERSION})"
    parser.add_argument("--version", action="version", version=version)
    add = parser.add_argument_group("input and output").add_argument
    add("--prompt", action="append", default=[], metavar="TEXT", help="may be repeated")
    add(
        "--prompts",
        action="append",
        default=[],
        metavar="FILE",
        help="one prompt a line, or JSON Lines; - is standard input",
    )
    add(
        "--image",
        action="append",
        default=[],
        metavar="FILE",
        help="a picture to go before each --prompt; may be repeated",
    )
    add("--raw", action="store_true", help="do not apply the chat template")
    add("--json", action="store_true", help="one line for each request, in input order")
    add("--stats", action="store_true", help="counts, as the last line of standard error")
    add("--no-progress", action="store_true", help="show no bar while --prompts runs")
    parser.add_sampling_flags()
    parser.add_engine_flags()
    parsed = parser.parse_args(arguments)
    if not parsed.prompt and not parsed.prompts:
        parser.error("give --prompt TEXT or --prompts FILE")
    if parsed.image and (parsed.prompts or parsed.raw):
        parser.error("--image goes with --prompt, and not with --prompts or --raw")
    if parsed.logprobs is not None and not parsed.json:
        say("Log-probabilities are shown only with --json")
    return parsed


def progress_bar(parsed: argparse.Namespace) -> Bar | None:
    """Returns a progress bar, if there are prompt files and a terminal to draw it on."""
    is_typed = "-" in parsed.prompts and sys.stdin.isatty()
    if not parsed.prompts or parsed.no_progress or is_typed or not can_redraw():
        return None
    total = len(parsed.prompt)
    for name in parsed.prompts:
        if (count := count_prompts(name)) is None:
            return Bar("prompts", None)
        total += count
    return Bar("prompts", total) if total > 1 else None


def start_ahead(start: Callable[[Request], Stream], entries: Iterable[Entry]) -> Iterator[_Started]:
    """Starts each request, and yields them in order.

    A thread reads the input, so that answers are written while more of it is still to come.
    """
    started: queue.Queue[_Started | Exception | None] = queue.Queue(_LOOKAHEAD)

    def read() -> None:
        try:
            for where, read_request in entries:
                try:
                    started.put((where, start(read_request())))
                except SharkrunError as error:
                    started.put((where, error))
            started.put(None)
        except Exception as error:
            started.put(error)

    threading.Thread(target=read, daemon=True).start()
    while item := started.get():
        if isinstance(item, Exception):
            raise item
        yield item


def _write_all(requests: Iterable[_Started], as_json: bool, bar: Bar | None) -> int:
    """Writes each result or error, and returns the exit status."""
    status = 0
    for count, (where, started) in enumerate(requests, start=1):
        if bar and isinstance(started, Stream):
            with suppress(SharkrunError):  # It is raised again below.
                started.result()  # The bar stays up until there are whole lines to write.
        with bar.hidden() if bar else nullcontext():
            try:
                if isinstance(started, SharkrunError):
                    raise started
                if as_json:
                    _write_json(started)
                else:
                    _write_text(started)
            except SharkrunError as error:
                status = 1
                complain(f"{where}: {error}")
                if as_json:
                    write(json.dumps({"error": f"{where}: {error}"}) + "\n")
        if bar:
            bar.reach(count)
    return status


def _write_json(stream: Stream) -> None:
    write(json.dumps(stream.result().to_json()) + "\n")


def _write_text(stream: Stream) -> None:
    """Writes the first choice as it comes, then the others. A newline ends each."""
    for delta in stream:
        if delta.choice == 0:
            write(delta.text)
    write("".join(f"\n{choice.text}" for choice in stream.result().choices[1:]) + "\n")
