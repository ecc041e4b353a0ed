"""Takes the census: `python -m scripts.census [TYPE ...]`. It fails if any model is wrong.

It prints a line of JSON for each type. `--table FILE` turns such lines into the manual's tables.
"""

import argparse
import json
import re
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import transformers

from scripts.census import compare
from scripts.census.models import TYPES, small_model
from sharkrun.errors import SharkrunError
from sharkrun.export.per_token import Untraceable
from sharkrun.export.transformers_route.reference import quietly
from sharkrun.export.vector_math import initialise_vector_math

MATCHES = "matches"
REFUSED = "refused"
WRONG = "wrong"
UNTESTED = "untested"  # transformers cannot build, run or save the small model.


def examine(model_type: str, target: str | None) -> dict[str, Any]:
    """With no target, nothing is compiled."""
    with tempfile.TemporaryDirectory() as name, quietly():
        folder = Path(name)
        try:
            model = small_model(model_type)
            compare.reference_logits(model, [3, 4, 5])
            model.save_pretrained(folder)
        except Exception as failure:
            return {"outcome": UNTESTED, "reason": " ".join(str(failure).split())[:200]}
        try:
            if target is None:
                error = compare.eager_error(model, folder)
            else:
                error = compare.compiled_error(model, folder, target)
        except SharkrunError as failure:
            if isinstance(failure.__cause__, Untraceable):
                return {"outcome": REFUSED, "reason": str(failure.__cause__)}
            return {"outcome": WRONG, "reason": str(failure)}
        except compare.NotReproducible:
            return {"outcome": WRONG, "reason": "two chunkings give different bits"}
    return {"outcome": MATCHES if error <= compare.TOLERANCE else WRONG, "error": error}


def table(results: list[dict[str, Any]]) -> str:
    """Lists the types by outcome, and the refused ones by reason."""
    groups = defaultdict(list)
    for result in results:
        outcome = result["outcome"].capitalize()
        if result["outcome"] == REFUSED:
            # Without the names of layers and the details, so that like reasons share a row.
            reason = re.split(r"[:(]", result["reason"])[0].strip()
            outcome += ": " + re.sub(r"(?<![\w.])(?!aten)\w+(\.\w+){2,}", "a layer", reason)
        groups[outcome].append(f"`{result['type']}`")
    rows = [
        f"| {key} | {len(names)} | {', '.join(names)} |" for key, names in sorted(groups.items())
    ]
    return "\n".join(["| Outcome | Types | Which |", "|---|---|---|", *rows])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m scripts.census", description=__doc__)
    parser.add_argument("types", nargs="*", metavar="TYPE", help="default: all")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--eager", action="store_true", help="compile nothing, and run in torch")
    parser.add_argument("--table", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    if arguments.table:
        print(table([json.loads(line) for line in arguments.table.read_text().splitlines()]))
        return 0
    initialise_vector_math()
    transformers.logging.disable_progress_bar()
    outcomes = []
    for model_type in arguments.types or TYPES:
        result = examine(model_type, None if arguments.eager else arguments.target)
        print(json.dumps({"type": model_type, **result}), flush=True)
        outcomes.append(result["outcome"])
    counts = (f"{outcomes.count(each)} {each}" for each in (MATCHES, REFUSED, WRONG, UNTESTED))
    print(", ".join(counts), file=sys.stderr)
    return int(WRONG in outcomes)


if __name__ == "__main__":
    sys.exit(main())
