"""`sharkrun perplexity`"""

import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path

from sharkrun.cli import flags
from sharkrun.cli.terminal import write
from sharkrun.errors import SharkrunError
from sharkrun.files import read_text


def run(arguments: Sequence[str]) -> int:
    parser = flags.Parser("sharkrun perplexity", "Measures how well a model predicts a text.")
    parser.add_argument("file", type=Path, help="a text file; - is standard input")
    parser.add_argument("--context", type=int, metavar="N", help="tokens a window (default: 2048)")
    parser.add_argument("--json", action="store_true")
    parser.add_engine_flags()
    parsed = parser.parse_args(arguments)
    text = read_text(Path("/dev/stdin") if str(parsed.file) == "-" else parsed.file)
    if not text:
        raise SharkrunError(f"{parsed.file} is empty")

    total, count = 0.0, 0
    with flags.load_engine(parsed) as engine:
        tokens = engine.tokenize(text, raw=True)
        for score in engine.score(tokens, context=parsed.context):
            # One by one, so that the sum does not depend on how the text was chunked.
            for logprob in score.logprobs:
                total -= logprob
            count += len(score.logprobs)
            if sys.stderr.isatty():
                print(f"{score.start / len(tokens):.0%}\r", end="", file=sys.stderr, flush=True)
    perplexity = math.exp(min(total / count, 700))
    record = json.dumps({"perplexity": perplexity, "tokens": count})
    write((record if parsed.json else f"perplexity {perplexity:.4f} over {count} tokens") + "\n")
    return 0
