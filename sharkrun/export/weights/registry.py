"""The weight formats by name.

A format's module is imported on first use, so listing the names does not import torch.
"""

from __future__ import annotations

import pkgutil
from typing import TYPE_CHECKING

from sharkrun.errors import require

if TYPE_CHECKING:
    from sharkrun.export.weights.base import WeightFormat

NATIVE = "native"  # Not a format: it asks for the one that keeps the checkpoint's own precision.

FORMATS = {
    "f32": "sharkrun.export.weights.floats:Float32",
    "q8": "sharkrun.export.weights.uniform:Q8",
    "q4": "sharkrun.export.weights.uniform:Q4",
}
# A matrix gets one of these only if the checkpoint has it so.
KEPT_FORMATS = {
    "f16": "sharkrun.export.weights.floats:Float16",
    "bf16": "sharkrun.export.weights.floats:BFloat16",
    "q4_1": "sharkrun.export.weights.uniform:Q4WithOffsets",
    "q5_0": "sharkrun.export.weights.uniform:Q5",
    "q5_1": "sharkrun.export.weights.uniform:Q5WithOffsets",
    "q4_k": "sharkrun.export.weights.uniform:Q4K",
    "q5_k": "sharkrun.export.weights.uniform:Q5K",
    "q6_k": "sharkrun.export.weights.uniform:Q6K",
    "iq4_nl": "sharkrun.export.weights.tables:IQ4NL",
    "iq4_xs": "sharkrun.export.weights.tables:IQ4XS",
    "q4_k_128": "sharkrun.export.weights.uniform:Q4KIn128",
    "q5_k_128": "sharkrun.export.weights.uniform:Q5KIn128",
    "q6_k_128": "sharkrun.export.weights.uniform:Q6KIn128",
    "iq4_xs_128": "sharkrun.export.weights.tables:IQ4XSIn128",
    "mxfp4": "sharkrun.export.weights.scaled:MXFP4",
}


def choices() -> tuple[str, ...]:
    """The values that `--weights` takes."""
    return NATIVE, *FORMATS


def get_format(name: str) -> WeightFormat:
    """Finds a listed format, or one of `scaled`, whose name gives its parameters."""
    known = FORMATS | KEPT_FORMATS
    parse = pkgutil.resolve_name("sharkrun.export.weights.scaled:parse")
    if name not in known and (format := parse(name)):
        return format
    require(name in known, "a weight format", name, f"one of {', '.join(known)}")
    return pkgutil.resolve_name(known[name])()
