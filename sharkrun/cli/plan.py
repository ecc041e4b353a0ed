"""`sharkrun plan` says what memory a model needs, and whether it fits, before any download."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict

from sharkrun.cli import flags
from sharkrun.cli.terminal import write
from sharkrun.errors import SharkrunError, require_number

_EXAMPLES = """\
sharkrun plan HuggingFaceTB/SmolLM2-135M-Instruct
sharkrun plan model.gguf --max-context 32768 --kv q8 --json
sharkrun plan ./checkpoint --target cuda:sm_90 --memory-gb 79
"""
_DOES_NOT_FIT = 3  # The exit status. 1 and 2 are for errors.


def run(arguments: Sequence[str]) -> int:
    about = "Says what memory a model needs, and whether it fits. It downloads no weights."
    parser = flags.Parser("sharkrun plan", "MODEL [options]", about, _EXAMPLES)
    add = parser.add_argument_group("input and output").add_argument
    add("model", nargs="?", metavar="MODEL", help="a Hugging Face id, a folder or a .gguf file")
    text = "plan for so many free GiB, on the host or on each card (default: what is free here)"
    add("--memory-gb", type=float, metavar="G", help=text)
    add("--json", action="store_true", help="print one JSON object")
    parser.add_export_flags()
    parsed = parser.parse_args(arguments)
    options = flags.export_options(parsed)
    if options.model is None:
        parser.error("name a model, here or in a recipe")
    free_bytes = None
    if parsed.memory_gb is not None:
        require_number("--memory-gb", parsed.memory_gb, 0.001, 10**6)
        free_bytes = int(parsed.memory_gb * 2**30)

    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        from sharkrun.export.memory_plan import plan_memory, show_bytes

        plan = plan_memory(options, free_bytes)
    except ModuleNotFoundError as error:
        raise SharkrunError(
            f"plan needs {error.name}: install the `export` extra (in a clone, "
            "`pip install '.[export]'`)"
        ) from error

    rows = {
        "target": plan.target,
        "weights": f"{show_bytes(plan.weight_bytes)}, {plan.weights}",
        "working memory": show_bytes(plan.working_bytes),
    }
    if plan.bytes_per_1000_tokens:  # An encoder has no cache.
        rows["1,000 tokens"] = f"{show_bytes(plan.bytes_per_1000_tokens)}, {plan.kv}"
    if plan.bytes_per_sequence:
        rows["each sequence"] = f"{show_bytes(plan.bytes_per_sequence)} more, at most"
    rows["longest context"] = f"{plan.max_context:,} tokens"
    if plan.most_tokens:
        rows["KV cache"] = (
            f"{plan.default_tokens:,} tokens by default, {plan.most_tokens:,} at most"
        )
    lines = [*(f"{label:<17}{value}" for label, value in rows.items()), "", plan.verdict]
    write((json.dumps(asdict(plan)) if parsed.json else "\n".join([*lines, *plan.advice])) + "\n")
    return _DOES_NOT_FIT if plan.fits is False else 0
