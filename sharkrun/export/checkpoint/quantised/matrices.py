"""Presents each quantised layer as one matrix, and says what an export makes of those."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

from sharkrun.errors import SharkrunError
from sharkrun.export.checkpoint.entries import FLOAT_KINDS, Entry, Stored
from sharkrun.export.checkpoint.quantised.layer import Layer
from sharkrun.export.checkpoint.quantised.schemes import Scheme
from sharkrun.export.weights.formats import WeightFormat
from sharkrun.export.weights.scaled import ScaledFormat

# A layer with any of these is quantised, and so is one whose `weight` is not of a wide float.
_MARKS = (
    *("qweight", "qzeros", "weight_packed", "weight_blocks"),
    *("weight_scale", "weight_scales", "weight_scale_inv"),
)
# The terms with which activations and the KV cache would be rounded.
_IGNORED = {"activation_scale", "input_global_scale", "input_scale_ub", "prob_scale"} | {
    f"{subject}_{term}"
    for subject in ("input", "output", "q", "k", "v", "kv")
    for term in ("scale", "zero_point")
}
_BIASES = ("bias", "e_score_correction_bias")  # The second is a router's.
_NOTED_GROWTH = 1.05


def with_matrices(stored: Mapping[str, Stored], scheme: Scheme) -> dict[str, Entry]:
    """Replaces the tensors of each quantised layer, except its bias, with `NAME.weight`."""
    by_layer: defaultdict[str, dict[str, Stored]] = defaultdict(dict)
    for name, tensor in stored.items():
        layer_name, _, part = name.rpartition(".")
        if part not in _IGNORED:
            by_layer[layer_name][part] = tensor
        if name.endswith(".act.scales"):
            raise SharkrunError(
                f"the checkpoint has {name}, a scale on an activation function's outputs, which "
                "sharkrun does not implement: export the original model with --weights q4"
            )

    entries: dict[str, Entry] = {}
    for layer_name, parts in by_layer.items():
        is_narrow = "weight" in parts and parts["weight"].kind not in FLOAT_KINDS
        if is_narrow or any(mark in parts for mark in _MARKS):
            entries |= _quantised_layer(Layer(layer_name, parts), scheme)
        else:
            prefix = f"{layer_name}." if layer_name else ""
            entries |= {prefix + part: tensor.entry() for part, tensor in parts.items()}
    return entries


def _quantised_layer(layer: Layer, scheme: Scheme) -> dict[str, Entry]:
    """A layer that cannot be read is refused only if the model uses it."""
    entries = {}
    for part in [each for each in layer.left if each in _BIASES]:
        bias = layer.left.pop(part)
        is_null = scheme.has_null_biases and bias.kind in FLOAT_KINDS and not bias.read().any()
        entries[f"{layer.name}.{part}"] = replace(bias.entry(), is_listed=not is_null)
    num_bytes = sum(tensor.num_bytes for tensor in layer.left.values())
    try:
        matrix = scheme.read_layer(layer)
        for part in layer.left:
            layer.refuse(f"has {part}, which sharkrun does not implement for {scheme.name}")
        matrix = replace(matrix, quantised_bits=8 * num_bytes / math.prod(matrix.shape))
    except SharkrunError as error:
        matrix = Entry.unreadable(str(error))
    return entries | {f"{layer.name}.weight": matrix}


def format_notes(scheme: Scheme, matrices: Iterable[tuple[Entry, WeightFormat]]) -> list[str]:
    """Takes the matrices that an export uses, each with the format that it gets."""
    counts: Counter[str] = Counter()
    old_bits: defaultdict[str, float] = defaultdict(float)
    new_bits: defaultdict[str, float] = defaultdict(float)
    for entry, format in matrices:
        if entry.quantised_bits:
            outcome = _outcome(entry, format)
            counts[outcome] += 1
            outputs, inputs = entry.shape
            old_bits[outcome] += entry.quantised_bits * outputs * inputs
            padded_inputs = inputs + -inputs % format.block_size
            new_bits[outcome] += format.bits_per_weight * outputs * padded_inputs
    notes = []
    for outcome, count in counts.most_common():
        noun = "matrix is" if count == 1 else "matrices are"
        growth = new_bits[outcome] / old_bits[outcome]
        size = f", at {growth:.2f} times the size" if growth > _NOTED_GROWTH else ""
        notes.append(f"{count} {scheme.name} {noun} {outcome}{size}")
    if scheme.rounds_activations:
        notes.append(
            "The checkpoint's settings and scales for rounding activations and the KV cache are "
            "ignored: only its weights are quantised"
        )
    return notes


def _outcome(entry: Entry, format: WeightFormat) -> str:
    if isinstance(format, ScaledFormat):  # Only a matrix's own codes are stored in such a format.
        return "kept exactly"
    if entry.dequantised_because and format == entry.format:
        return f"dequantised to {format.name} because {entry.dequantised_because}"
    is_exact = entry.format is not None and format.holds(entry.format)
    return f"{'kept exactly in' if is_exact else 'rounded again to'} {format.name}"
