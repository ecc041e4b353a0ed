"""Runs one benchmark: `python -m scripts.benchmarks NAME ...`. With no name, it lists them."""

import argparse
import ast
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

COMMAND = "python -m scripts.benchmarks"
NAMES = (
    "speed",
    "families",
    "embeddings",
    "chart",
    "quality",
    "speculation",
    "adapters",
    "server",
    "agents",
    "images",
    "overheads",
    "scheduling",
    "penalties",
    "growth",
    "export_memory",
    "host_time",
    "tensor_parallel",
    "transformers_route",
    "routing",
    "ingress",
)


def main(arguments: Sequence[str]) -> int:
    if not arguments or arguments[0] in ("-h", "--help"):
        print(_listing())
        return 0
    name, *rest = arguments
    if name not in NAMES:
        print(f"there is no benchmark {name!r}: use one of {', '.join(NAMES)}", file=sys.stderr)
        return 2
    benchmark = import_module(f"scripts.benchmarks.{name}")
    parser = argparse.ArgumentParser(f"{COMMAND} {name}", description=benchmark.__doc__)
    benchmark.add_arguments(parser)
    benchmark.run(parser.parse_args(rest))
    return 0


def _listing() -> str:
    lines = [f"usage: {COMMAND} NAME [--help] ...", ""]
    for name in NAMES:
        # Parsed and not imported, since some need Ray or transformers.
        source = Path(__file__).with_name(f"{name}.py").read_text()
        docstring = ast.get_docstring(ast.parse(source)) or ""
        lines.append(f"  {name:<20}{docstring.splitlines()[0]}")
    return "\n".join(lines)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
