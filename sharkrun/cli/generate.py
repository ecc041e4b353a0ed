"""`sharkrun --prompt ...`"""

import argparse
import itertools
import json
import queue
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from sharkrun.cli import flags
from sharkrun.cli.prompts import Entry, open_prompts, read_prompts
from sharkrun.cli.terminal import complain, say, write
from sharkrun.engine import Engine
from sharkrun.errors import SharkrunError
from sharkrun.requests import Request
from sharkrun.stream import Stream

_LOOKAHEAD = 1024  # Requests started but not yet written. It bounds memory on a long file.
_EPILOG = """\
other commands, each with its own --help:
  sharkrun export MODEL -o model.vmfb    compile a model into a bundle
  sharkrun inspect --vmfb model.vmfb     describe a bundle
  sharkrun chat --vmfb model.vmfb        talk to it
  sharkrun serve --vmfb model.vmfb       serve it through OpenAI's API
  sharkrun bench --vmfb ...              time a bundle
  sharkrun perplexity FILE --vmfb ...    score a text

example:
  sharkrun --model HuggingFaceTB/SmolLM2-135M-Instruct --prompt "Why is the sky blue?"
"""


def run(arguments: Sequence[str]) -> int:
    parsed = _parse(arguments)
    sampling = flags.sampling(parsed)
    entries: Iterable[Entry] = [
        (f"prompt {number}", partial(Request, text, sampling, parsed.raw))
        for number, text in enumerate(parsed.prompt, start=1)
    ]
    for name in parsed.prompts:
        more = read_prompts(open_prompts(name), name, sampling, parsed.raw)
        entries = itertools.chain(entries, more)

    status = 0
    with flags.load_engine(parsed) as engine:
        start = time.perf_counter()
        for where, started in _start_ahead(engine, entries):
            try:
                if isinstance(started, SharkrunError):
                    raise started
                (_write_json if parsed.json else _write_text)(started)
            except SharkrunError as error:
                status = 1
                complain(f"{where}: {error}")
                if parsed.json:
                    write(json.dumps({"error": f"{where}: {error}"}) + "\n")
        if parsed.stats:
            say(json.dumps(engine.stats() | {"seconds": round(time.perf_counter() - start, 4)}))
    return status


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = flags.Parser("sharkrun", "Generates text from a compiled model.", _EPILOG)
    add = parser.add_argument_group("input and output").add_argument
    add("--prompt", action="append", default=[], metavar="TEXT", help="may be repeated")
    add(
        "--prompts",
        action="append",
        default=[],
        metavar="FILE",
        help="one prompt a line, or JSON Lines; - is standard input",
    )
    add("--raw", action="store_true", help="do not apply the chat template")
    add("--json", action="store_true", help="one line for each request, in input order")
    add("--stats", action="store_true", help="counts, as the last line of standard error")
    parser.add_sampling_flags()
    parser.add_engine_flags()
    parsed = parser.parse_args(arguments)
    if not parsed.prompt and not parsed.prompts:
        parser.error("give --prompt TEXT or --prompts FILE")
    if parsed.logprobs is not None and not parsed.json:
        say("Log-probabilities are shown only with --json")
    return parsed


def _start_ahead(
    engine: Engine, entries: Iterable[Entry]
) -> Iterator[tuple[str, Stream | SharkrunError]]:
    """Reads on a thread of its own, so that answers are written while input is still to come."""
    started: queue.Queue[tuple[str, Stream | SharkrunError] | Exception | None]
    started = queue.Queue(_LOOKAHEAD)

    def read() -> None:
        try:
            for where, request in entries:
                try:
                    started.put((where, engine.stream(request())))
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


def _write_json(stream: Stream) -> None:
    write(json.dumps(stream.result().to_json()) + "\n")


def _write_text(stream: Stream) -> None:
    """The first choice as it comes, then the others. A newline ends each."""
    for delta in stream:
        if delta.choice == 0:
            write(delta.text)
    write("".join(f"\n{choice.text}" for choice in stream.result().choices[1:]) + "\n")
