"""Reads and rounds the rows that a CPU matmul multiplies, a chunk of 32 inputs at a time.

Beside quantised weights, a chunk is rounded to integers with a scale of its own, as in llama.cpp.
A group's products are then summed exactly, and `add_group` adds the result to an f32 total. Every
integer kernel ends in that function, so all of them give the same bits.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from sharkrun.export.kernels.common.norm import weights_start
from sharkrun.export.kernels.common.projection import Projection
from sharkrun.export.kernels.cpu.dots import dots_for
from sharkrun.export.kernels.cpu.workgroup import LANES, CpuWorkgroup
from sharkrun.export.kernels.dsl.builder import Variable
from sharkrun.export.kernels.dsl.values import F32, I8, I32, Value, concatenate
from sharkrun.export.kernels.dsl.workgroup import ROUNDER, ROUNDER_BITS, Strip
from sharkrun.export.weights.base import CHUNK
from sharkrun.export.weights.numbers import bits_of
from sharkrun.export.weights.quantise import QuantisedFormat
from sharkrun.export.weights.readers import QUAD, field_shift


@contextmanager
def chunks_of_row(
    workgroup: CpuWorkgroup, job: Projection, row: Value
) -> Iterator[tuple[Value, Value]]:
    """Loops over a row of x, and yields each chunk's index and values.

    They are normalised and rotated if the op says so, and zero past the end.
    """
    inputs = job.matrix.inputs
    source = job.x.by_rows().at(row)
    if job.norm:
        read = partial(workgroup.read, source)
        inverse_rms = workgroup.inverse_rms(inputs, job.op.norm_epsilon, read)
    with workgroup.kernel.loop(0, job.matrix.num_chunks) as chunk:
        vectors = []
        for offset in range(0, CHUNK, LANES):
            start = chunk * CHUNK + offset
            index = workgroup.lane + start
            is_padded = inputs != job.matrix.padded_inputs
            strip = Strip(start, index, index < inputs if is_padded else None)
            x = workgroup.read(source, strip)
            if job.norm:
                x = x * inverse_rms * workgroup.load(job.norm, weights_start(job.norm, row), strip)
            vectors.append(x)
        yield chunk, concatenate(_hadamard(workgroup, *vectors) if job.op.rotates else vectors)


def _hadamard(workgroup: CpuWorkgroup, low: Value, high: Value) -> list[Value]:
    """Transforms a chunk by butterflies: one between its two vectors, and four within each."""
    high *= CHUNK**-0.5
    halves = [workgroup.fma(low, CHUNK**-0.5, each) for each in (high, high * -1.0)]
    for bit in (1, 2, 4, 8):
        partners = [lane ^ bit for lane in range(LANES)]
        signs = workgroup.kernel.constant([-1 if n & bit else 1 for n in range(LANES)], F32 * LANES)
        halves = [workgroup.fma(x, signs, x.shuffle(partners)) for x in halves]
    return halves


class RoundedChunk(NamedTuple):
    words: Value  # The codes, packed in the order in which they meet the weights.
    scale: Value
    sums: list[Value]  # Of the codes in each of the weights' groups, as i32.


def round_chunk(workgroup: CpuWorkgroup, format: QuantisedFormat, x: Value) -> RoundedChunk:
    dots = dots_for(workgroup.isa, format)
    max_code = 2.0 ** (dots.activation.bits - 1) - 1
    largest = x.math("absf").reduce(Value.max).max(1e-30)
    codes = workgroup.fma(x, max_code / largest, ROUNDER).view(I32) - ROUNDER_BITS

    inputs_by_byte = sorted(range(QUAD), key=lambda at: field_shift(at, 8, format.cpu_lane_bits))
    order = [inputs_by_byte[byte] for byte in dots.input_order]
    packed = codes.to(dots.activation).shuffle([at + n for at in range(0, CHUNK, 4) for n in order])
    groups = codes.split(CHUNK // format.layout.sums_per_chunk)
    sums = [workgroup.sum(group) for group in groups]
    return RoundedChunk(packed.view(I32), largest * (1 / max_code), sums)


def sums_start(workgroup: CpuWorkgroup, format: QuantisedFormat) -> int:
    """Gives the value from which a sum in a vector register starts.

    A sum of byte products is small enough to be added to the bits of `ROUNDER`. It is then a float
    already, which saves an instruction. `add_group` cannot undo that exactly with an f32 scale.
    """
    is_small = dots_for(workgroup.isa, format).activation == I8
    is_exact = workgroup.has_fma and bits_of(format.scale_type) < F32.bits
    return ROUNDER_BITS if is_small and is_exact else 0


def add_group(
    workgroup: CpuWorkgroup,
    total: Variable,
    sums: Value,
    start: int,
    weight_terms: Sequence[Value],
    row_terms: Sequence[Value],
) -> None:
    """Adds a group's share of 16 outputs to their total.

    `sums` include `start`, which is 0 or `sums_start`. The weights' terms are their scales and any
    offsets. The row's are its scale and, for offsets, the sum of its inputs.
    """
    scale, *offsets = weight_terms
    if start == ROUNDER_BITS:
        # `scale * ROUNDER` is exact, so this rounds as the other branch does.
        scaled = workgroup.fma(sums.view(F32), scale, scale * -ROUNDER)
    else:
        scaled = sums.to(F32) * scale
    for value, factor in zip([scaled, *offsets], row_terms, strict=True):
        total.set(workgroup.fma(value, factor, total))
