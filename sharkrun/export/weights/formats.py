"""Chooses the format of each matrix of a model."""

from collections.abc import Collection, Sequence

from sharkrun.export.weights.base import WeightFormat
from sharkrun.export.weights.floats import Float32
from sharkrun.export.weights.quantise import QuantisedFormat, Quantiser
from sharkrun.export.weights.registry import get_format
from sharkrun.export.weights.scaled import ScaledFormat
from sharkrun.export.weights.uniform import Q8

__all__ = [
    "WeightFormat",
    "adapter_dtype",
    "chosen_format",
    "common_format",
    "cuts_a_block",
    "for_inputs",
    "format_for",
    "suits_rotation",
]


def format_for(weights: str, role: str, own: str | None = None) -> WeightFormat:
    """A matrix's format, from the name of the model's format and a role such as "head".

    `own` names the format that export chose for this layer, if it chose one.
    """
    if role == "router":  # It is tiny, so rounding it would save nothing.
        return Float32()
    return get_format(own) if own else get_format(weights).for_role(role)


def chosen_format(weights: str, role: str, kept: Sequence[WeightFormat]) -> WeightFormat:
    """The format that a layer gets under `--weights`, if its checkpoint has it in these formats."""
    asked = format_for(weights, role)
    return asked if kept and all(map(asked.holds, kept)) else asked.for_new_weights()


def common_format(formats: Collection[WeightFormat]) -> WeightFormat:
    """The format for matrices that have to share one: one that holds them all, or else q8."""
    return next((each for each in formats if all(map(each.holds, formats))), Q8())


def cuts_a_block(format: WeightFormat, edges: Sequence[int]) -> bool:
    """Whether a range of inputs, stored in `for_inputs`, parts weights that shared a scale."""
    if isinstance(format, ScaledFormat):
        return False
    return isinstance(format, QuantisedFormat) and any(edge % format.block_size for edge in edges)


def for_inputs(format: WeightFormat, edges: Sequence[int]) -> WeightFormat:
    """The format for a range of a matrix's inputs. Cutting a block means rounding it again."""
    if isinstance(format, ScaledFormat):
        return format.for_slice(*edges) or Q8()
    # A rebuild has to arrive at the format that an existing bundle has, so no half blocks here.
    return Q8() if cuts_a_block(format, edges) and not isinstance(format, Quantiser) else format


def suits_rotation(format: WeightFormat, num_inputs: int) -> bool:
    """Whether a matrix of this format gains by a Hadamard transform of each of its blocks."""
    return isinstance(format, Q8) and num_inputs % format.block_size == 0


def adapter_dtype(weights: str) -> str:
    """The element type of the LoRA matrices of a model whose format has this name."""
    return get_format(weights).adapter_dtype
