"""Hugging Face's tensors as views of a GGUF file's, and the steps that undo llama.cpp's converter.

A view is read only on demand. Quantised blocks stay exact if only rows or whole blocks move.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sharkrun.errors import SharkrunError
from sharkrun.export.checkpoint.gguf import blocks
from sharkrun.export.checkpoint.gguf.container import Stored
from sharkrun.export.checkpoint.precision import require_finite
from sharkrun.export.weights.floats import Float32
from sharkrun.export.weights.formats import WeightFormat, common_format
from sharkrun.export.weights.quantise import Quantised, QuantisedFormat, as_tensor
from sharkrun.export.weights.uniform import Q8
from sharkrun.system.files import open_binary

Values = Tensor | Quantised
_CHUNK = 1 << 20  # Weights. Decoding makes several temporaries as large as its output.


@dataclass(frozen=True)
class View:
    """A tensor that has not been read yet."""

    source: Stored
    shape: tuple[int, ...]
    read: Callable[[], Values]
    exact_format: WeightFormat  # The smallest that holds its values exactly.
    own_format: WeightFormat  # The one that it gets under `--weights native`.


Undo = Callable[[View], View]


def whole(stored: Stored) -> View:
    """A vector or a matrix as the file has it."""

    def read() -> Values:
        values = _read_rows(stored)
        return values if len(stored.shape) == 2 else values.float().view(stored.shape)

    formats = blocks.exact_format(stored.type), blocks.own_format(stored.type)
    return View(stored, stored.shape, read, *formats)


def finite(name: str, view: View) -> Values:
    """Reads a view, or refuses it for NaN or infinity."""
    values = view.read()
    if isinstance(values, Quantised):
        # GPUs dequantise to f16, which has to hold the largest weight.
        require_finite(name, values.largest_possible().half())
        return values
    return require_finite(name, values)


def less_one(view: View) -> View:
    """Gives the gains of a norm that adds one to them. The converter has added it already."""
    return _as_floats(view, view.shape, lambda gains: gains.float() - 1)


def log_of_negated(view: View) -> View:
    """Gives a recurrent layer's A_log, as a vector, from -exp(A_log)."""
    return flattened(_as_floats(view, view.shape, lambda decay: (-decay.float()).log()))


def flattened(view: View) -> View:
    return _reshaped(view, (math.prod(view.shape),))


def as_row(view: View) -> View:
    """Gives a matrix of one row, which llama.cpp's quantiser writes as a vector."""
    return _reshaped(view, (1, math.prod(view.shape)))


def as_convolution(view: View) -> View:
    """Gives a depthwise convolution's [channels, 1, taps]. Its bias stays as it is."""
    return _reshaped(view, (view.shape[0], 1, view.shape[1])) if len(view.shape) == 2 else view


def transposed(view: View) -> View:
    """Transposes a matrix. A bias stays as it is."""
    return _as_floats(view, view.shape[::-1], Tensor.t) if len(view.shape) == 2 else view


def rotary_halves(view: View, head_dim: int) -> View:
    """Reorders the rows of q or k for Hugging Face's RoPE, which pairs the halves of a head.

    llama.cpp's pairs neighbours.
    """
    return swap_rows(view, (max(head_dim // 2, 1), 2, 1))


def swap_rows(view: View, sizes: tuple[int, int, int], start: int = 0) -> View:
    """Takes the rows from `start` on as [..., a, b, c] of these sizes, and swaps a and b."""
    num_rows = view.shape[0]
    _require_fit(view, num_rows > start and (num_rows - start) % math.prod(sizes) == 0)

    def order() -> Tensor:
        swapped = torch.arange(start, num_rows).view(-1, *sizes).transpose(1, 2)
        return torch.cat([torch.arange(start), swapped.flatten()])

    return _take_rows(view, num_rows, order)


def swap_columns(view: View, sizes: tuple[int, int, int]) -> View:
    """Takes a matrix's columns as [a, b, c] of these sizes, and swaps a and b."""
    _require_fit(view, view.shape[1:] == (math.prod(sizes),))

    def swap(tensor: Tensor) -> Tensor:
        return tensor.unflatten(1, (*sizes[:2], -1)).transpose(1, 2).flatten(1)

    format = view.exact_format
    if not isinstance(format, QuantisedFormat):
        return _mapped(view, view.shape, swap)
    finer = format.for_slice(sizes[2], 2 * sizes[2])
    if finer is None:
        return _as_floats(view, view.shape, swap)
    return _mapped(_with_shorter_blocks(view, finer), view.shape, swap)


def gather_parts(view: View, num_groups: int, sizes: Sequence[int], parts: slice) -> View:
    """Takes the rows as groups that each have parts of these sizes, and joins some of the parts."""
    _require_fit(view, view.shape[0] == num_groups * sum(sizes))

    def order() -> Tensor:
        by_part = torch.arange(view.shape[0]).view(num_groups, -1).split([*sizes], 1)
        return torch.cat([each.flatten() for each in by_part[parts]])

    return _take_rows(view, num_groups * sum(sizes[parts]), order)


def joined(parts: Sequence[View]) -> View:
    """Joins matrices by rows. If no one's format holds them all, they are rounded again."""
    for part in parts:
        _require_fit(part, len(part.shape) == 2 and part.shape[1:] == parts[0].shape[1:])
    shape = (sum(part.shape[0] for part in parts), parts[0].shape[1])
    own = common_format([part.own_format for part in parts])
    exact = own if all(own.holds(part.exact_format) for part in parts) else Float32()
    source = parts[0].source
    return View(source, shape, lambda: exact.stack([part.read() for part in parts]), exact, own)


def _read_rows(stored: Stored) -> Values:
    """Reads and decodes a few rows at a time, so that only the result takes much memory."""
    num_rows = math.prod(stored.shape[:-1])
    step = max(1, _CHUNK // stored.shape[-1])
    with open_binary(stored.path) as stream:
        stream.seek(stored.offset)

        def read_from(start: int) -> Values:
            shape = (min(step, num_rows - start), stored.num_bytes // num_rows)
            data = torch.empty(shape, dtype=torch.uint8)
            if stream.readinto(data.numpy().data) != data.nbytes:
                raise SharkrunError(
                    f"{stored.path} changed while it was being read: export it again"
                )
            return blocks.decode(data, stored.type)

        first = read_from(0)
        result = _apply(first, lambda each: each.new_empty(num_rows, each.shape[1]))
        for start in range(0, num_rows, step):
            part = read_from(start) if start else first
            for target, source in zip(_tensors(result), _tensors(part), strict=True):
                target[start : start + step] = source
    return result


def _apply(values: Values, change: Callable[[Tensor], Tensor]) -> Values:
    return change(values) if isinstance(values, Tensor) else values.map(change)


def _tensors(values: Values) -> list[Tensor]:
    if isinstance(values, Tensor):
        return [values]
    return [each for each in (values.codes, values.scales, values.multipliers) if each is not None]


def _with_shorter_blocks(view: View, format: QuantisedFormat) -> View:
    """Cuts each block into several, which repeat its terms."""

    def read() -> Quantised:
        whole = view.read()
        assert isinstance(whole, Quantised)
        terms = whole.scales.unflatten(1, (-1, format.layout.num_terms))
        repeated = terms.repeat_interleave(whole.format.block_size // format.block_size, 1)
        return replace(whole, scales=repeated.flatten(1), format=format)

    return replace(view, read=read, exact_format=format, own_format=format)


def _take_rows(view: View, count: int, order: Callable[[], Tensor]) -> View:
    return _mapped(view, (count, *view.shape[1:]), lambda tensor: tensor[order()])


def _mapped(view: View, shape: tuple[int, ...], change: Callable[[Tensor], Tensor]) -> View:
    """Applies a change that suits floats, codes and scales alike."""
    return replace(view, shape=shape, read=lambda: _apply(view.read(), change))


def _reshaped(view: View, shape: tuple[int, ...]) -> View:
    return _as_floats(view, shape, lambda tensor: tensor.float().reshape(shape))


def _as_floats(view: View, shape: tuple[int, ...], change: Callable[[Tensor], Tensor]) -> View:
    """Applies a change that blocks do not survive."""
    changed = replace(view, shape=shape, read=lambda: change(as_tensor(view.read())))
    if isinstance(view.exact_format, QuantisedFormat):
        return replace(changed, exact_format=Float32(), own_format=Q8())
    return changed


def _require_fit(view: View, fits: bool) -> None:
    if not fits:
        raise view.source.misfit()
