"""Presents experts that are stacked in one tensor as a gate, up and down matrix for each expert.

It takes two steps, so that quantised matrices can be put together in between:

    stored          experts.gate_up_proj, experts.gate_up_proj_bias, experts.gate_up_proj_scales
    `unstack`       experts.N.gate_up_proj.weight, .bias, .weight_scales
    `split_gates`   experts.N.gate_proj.weight, .bias and experts.N.up_proj.weight, .bias

The down projection keeps its name. `unstack` gives [outputs, inputs], however the file has them.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from torch import Tensor

from sharkrun.errors import SharkrunError, require_integer
from sharkrun.export.checkpoint.entries import Entry, Stored
from sharkrun.export.weights.quantise import Quantised

MAX_EXPERTS = 1024
# In these model types, the gate has the even outputs and the up matrix has the odd ones.
INTERLEAVED_TYPES = ("gpt_oss",)

_MODULES = ("gate_up_proj", "down_proj")
_STACK = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(?:[._](?:weight_?)?(\w*))?")
_GRANITE_STACK = re.compile(r"(.*\.block_sparse_moe)\.(input_linear|output_linear)\.(\w+)")
_GRANITE_NAMES = {"input_linear": "gate_up_proj", "output_linear": "down_proj"}
_GATE_UP = re.compile(r"(.*\.experts\.\d+)\.gate_up_proj\.weight")


def unstack(
    stored: Mapping[str, Stored], read_expert: Callable[[str, int], Tensor]
) -> dict[str, Stored]:
    """Replaces each stack with its experts. `read_expert` takes a stack's name and an index."""
    stacks = {name: found for name in stored if (found := _parse(name))}
    counts = {
        prefix: stored[name].shape[0]
        for name, (prefix, module, _) in stacks.items()
        if module == "gate_up_proj" and len(stored[name].shape) >= 3
    }
    shapes = {stacks[name]: stored[name].shape[1:] for name in stacks}
    transposed = {
        prefix
        for prefix in counts
        if _go_together(*(shapes.get((prefix, each, "weight"), ())[::-1] for each in _MODULES))
    }
    result = {}
    for name, tensor in stored.items():
        if name not in stacks or stacks[name][0] not in counts:
            result[name] = tensor
            continue
        prefix, module, part = stacks[name]
        count = counts[prefix]
        require_integer(f"the number of experts in {name}", count, 1, MAX_EXPERTS)
        is_shared = tensor.shape in ((), (1,))  # One scale may serve all the experts.
        if not is_shared and tensor.shape[0] != count:
            raise SharkrunError(
                f"{name} has shape {tensor.shape}, but its layer has {count} experts: "
                "the checkpoint is damaged"
            )
        for expert in range(count):
            own = Stored(tensor.shape[1:], tensor.kind, partial(read_expert, name, expert))
            if prefix in transposed and len(own.shape) == 2:  # Blocks of scales turn with it.
                own = _transposed(own)
            result[f"{prefix}.{expert}.{module}.{part}"] = tensor if is_shared else own
    return result


def _parse(name: str) -> tuple[str, str, str] | None:
    """Gives a stack's prefix, its module, and the name that a linear layer has for the tensor."""
    if found := _GRANITE_STACK.fullmatch(name):
        return f"{found[1]}.experts", _GRANITE_NAMES[found[2]], found[3]
    if not (found := _STACK.fullmatch(name)):
        return None
    suffix = found[3]
    if not suffix:
        return found[1], found[2], "weight"
    is_whole = suffix == "bias" or suffix.startswith(("input_", "activation_"))
    return found[1], found[2], suffix if is_whole else f"weight_{suffix}"


def split_gates(entries: Mapping[str, Entry], is_interleaved: bool) -> dict[str, Entry]:
    """Replaces each expert's fused gate and up matrix with the two."""
    result = dict(entries)
    for name, gate_up in entries.items():
        found = _GATE_UP.fullmatch(name)
        if not found or not (down := entries.get(f"{found[1]}.down_proj.weight")):
            continue
        expert = found[1]
        if problem := gate_up.problem or down.problem:
            del result[name]
            for module in ("gate_proj", "up_proj"):
                result[f"{expert}.{module}.weight"] = Entry.unreadable(problem)
            continue
        if not _go_together(gate_up.shape, down.shape):
            raise SharkrunError(
                f"{expert} has a gate_up_proj of shape {gate_up.shape}, which does not go with "
                f"its down_proj of shape {down.shape}: the checkpoint is damaged"
            )
        for part in ("weight", "bias"):
            fused = result.pop(f"{expert}.gate_up_proj.{part}", None)
            if fused is None or not fused.shape:
                continue
            size = fused.shape[0]
            if is_interleaved:
                gate_rows, up_rows = slice(0, size, 2), slice(1, size, 2)
            else:
                gate_rows, up_rows = slice(0, size // 2), slice(size // 2, size)
            result[f"{expert}.gate_proj.{part}"] = _rows(fused, gate_rows)
            result[f"{expert}.up_proj.{part}"] = _rows(fused, up_rows)
    return result


def _go_together(gate_up: tuple[int, ...], down: tuple[int, ...]) -> bool:
    """Whether these are an expert's shapes as [outputs, inputs]. Their transposes then are not."""
    return len(down) == 2 and gate_up == (2 * down[1], down[0])


def _transposed(tensor: Stored) -> Stored:
    return Stored(tensor.shape[::-1], tensor.kind, lambda: tensor.read().T.contiguous())


def _rows(entry: Entry, rows: slice) -> Entry:
    def read() -> Tensor | Quantised:
        return entry.read()[rows]

    num_rows = len(range(entry.shape[0])[rows])
    return replace(entry, shape=(num_rows, *entry.shape[1:]), read=read)
