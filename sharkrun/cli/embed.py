"""`sharkrun embed` writes a vector for each text, as JSON Lines."""

import argparse
import itertools
import json
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from sharkrun import Request, Sampling
from sharkrun.cli import flags
from sharkrun.cli.generate import progress_bar, start_ahead
from sharkrun.cli.prompts import Entry, open_prompts, read_prompts
from sharkrun.cli.terminal import complain, write
from sharkrun.engine import PoolingOutputs, Stream
from sharkrun.errors import SharkrunError

_USAGE = "(--vmfb FILE | --model MODEL) (--prompt TEXT | --prompts FILE) [options]"
_EXAMPLES = """\
sharkrun embed --model sentence-transformers/all-MiniLM-L6-v2 --prompt "A shark."
sharkrun embed --vmfb embedder.vmfb --prompts passages.txt --truncate > vectors.jsonl
"""


def run(arguments: Sequence[str]) -> int:
    parsed = _parse(arguments)
    entries: Iterable[Entry] = [
        (f"prompt {number}", partial(Request, text))
        for number, text in enumerate(parsed.prompt, start=1)
    ]
    for name in parsed.prompts:
        entries = itertools.chain(
            entries, read_prompts(open_prompts(name), name, Sampling(), False)
        )

    with flags.load_engine(parsed) as engine:
        pooling, maker = engine.preprocessor.pooling("embed")
        outputs = PoolingOutputs(pooling, parsed.dimensions)
        prefix = maker.prompt(parsed.prompt_name, parsed.prefix)

        def start(request: Request) -> Stream:
            call = engine.prepare_pooling(
                maker.for_texts([request.prompt], prefix, parsed.truncate)
            )
            engine.start([call])
            return call.stream

        status = 0
        with progress_bar(parsed) or nullcontext() as bar:
            for index, (where, started) in enumerate(start_ahead(start, entries)):
                record = _record(index, where, started, outputs)
                with bar.hidden() if bar else nullcontext():
                    if "error" in record:
                        status = 1
                        complain(record["error"])
                    write(json.dumps(record) + "\n")
                if bar:
                    bar.reach(index + 1)
    return status


def _record(
    index: int, where: str, started: Stream | SharkrunError, outputs: PoolingOutputs
) -> dict[str, Any]:
    try:
        if isinstance(started, SharkrunError):
            raise started
        return {"index": index, "embedding": outputs.embeddings(started)[0].tolist()}
    except SharkrunError as error:
        return {"index": index, "error": f"{where}: {error}"}


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    about = "Writes a vector for each text, as JSON Lines in input order."
    parser = flags.Parser("sharkrun embed", _USAGE, about, _EXAMPLES)
    add = parser.add_argument_group("input and output").add_argument
    add("--prompt", action="append", default=[], metavar="TEXT", help="a text; may be repeated")
    text = 'one text a line, or JSON Lines with "prompt"; - is standard input'
    add("--prompts", action="append", default=[], metavar="FILE", help=text)
    add("--prompt-name", metavar="NAME", help="one of the checkpoint's prompts, such as query")
    add("--prefix", metavar="TEXT", help="put this before each text, in place of such a prompt")
    add("--dimensions", type=int, metavar="N", help="keep each vector's first N numbers")
    add("--truncate", action="store_true", help="cut a text that is too long, and do not refuse it")
    add("--no-progress", action="store_true", help="show no bar while --prompts runs")
    parser.add_engine_flags()
    parsed = parser.parse_args(arguments)
    if not parsed.prompt and not parsed.prompts:
        parser.error("give --prompt TEXT or --prompts FILE")
    return parsed
