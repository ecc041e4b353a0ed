"""Reads and rounds the rows that a CPU matmul multiplies, a chunk of 32 inputs at a time.

Beside quantised weights, a chunk is rounded to integers with a scale of its own, as in llama.cpp.
A group's products are then summed exactly, and `add_group` adds the result to an f32 total. Every
integer kernel ends in that function, so all of them give the same bits.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from sharkrun.export.kernels.common.norm import weights_start
from sharkrun.export.kernels.common.projection import Projection
from sharkrun.export.kernels.cpu.dots import dots_for
from sharkrun.export.kernels.cpu.workgroup import LANES, CpuWorkgroup
from sharkrun.export.kernels.dsl.builder import Variable
from sharkrun.export.kernels.dsl.values import F32, I8, I32, Value, concatenate
from sharkrun.export.kernels.dsl.workgroup import ROUNDER, ROUNDER_BITS, Combine, Strip
from sharkrun.export.weights.base import CHUNK
from sharkrun.export.weights.numbers import bits_of
from sharkrun.export.weights.quantise import QuantisedFormat
from sharkrun.export.weights.readers import QUAD, field_shift


@contextmanager
def chunks_of_rows(
    workgroup: CpuWorkgroup, job: Projection, rows: Sequence[Value]
) -> Iterator[tuple[Value, list[Value]]]:
    """Loops along some rows of x, and yields each chunk's index and its values in each row.

    They are normalised and rotated if the op says so, and zero past the end.
    """
    readers = [_chunk_reader(workgroup, job, row) for row in rows]
    with workgroup.kernel.loop(0, job.matrix.num_chunks) as chunk:
        values = [read(chunk) for read in readers]
        yield chunk, _hadamard(workgroup, values) if job.op.rotates else values


def _chunk_reader(workgroup: CpuWorkgroup, job: Projection, row: Value) -> Callable[[Value], Value]:
    inputs = job.matrix.inputs
    source = job.x.by_rows().at(row)
    if job.norm:
        read = partial(workgroup.read, source)
        inverse_rms = workgroup.inverse_rms(inputs, job.op.norm_epsilon, read)

    def read_chunk(chunk: Value) -> Value:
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
        return concatenate(vectors)

    return read_chunk


def _hadamard(workgroup: CpuWorkgroup, chunks: Sequence[Value]) -> list[Value]:
    """Transforms each chunk by butterflies: one between its two vectors, and four within each.

    All the chunks take a stage before any takes the next, which hides the instructions' latency.
    """
    halves = []
    for low, high in (chunk.split(LANES) for chunk in chunks):
        high *= CHUNK**-0.5
        halves += [workgroup.fma(low, CHUNK**-0.5, each) for each in (high, high * -1.0)]
    for bit in (1, 2, 4, 8):
        partners = [lane ^ bit for lane in range(LANES)]
        signs = workgroup.kernel.constant([-1 if n & bit else 1 for n in range(LANES)], F32 * LANES)
        halves = [workgroup.fma(x, signs, x.shuffle(partners)) for x in halves]
    return concatenate(halves).split(CHUNK)


class RoundedChunks(NamedTuple):
    """A chunk of each of several rows. A scale or a sum has a lane for each row."""

    words: list[Value]  # Each row's codes, packed in the order in which they meet the weights.
    scales: Value
    sums: list[Value]  # Of the codes in each of the weights' groups, as i32.


def round_chunks(
    workgroup: CpuWorkgroup, format: QuantisedFormat, chunks: Sequence[Value]
) -> RoundedChunks:
    """Rounds 1, 2, 4 or 8 chunks. Together they share their reductions, and get the same bits."""
    dots = dots_for(workgroup.isa, format)
    max_code = 2.0 ** (dots.activation.bits - 1) - 1
    largest = _reduce_each([x.math("absf") for x in chunks], Value.max).max(1e-30)
    factors = (max_code / largest).elements()
    codes = [
        workgroup.fma(x, factor, ROUNDER).view(I32) - ROUNDER_BITS
        for x, factor in zip(chunks, factors, strict=True)
    ]

    inputs_by_byte = sorted(range(QUAD), key=lambda at: field_shift(at, 8, format.cpu_lane_bits))
    order = [at + inputs_by_byte[byte] for at in range(0, CHUNK, 4) for byte in dots.input_order]
    words = [each.to(dots.activation).shuffle(order).view(I32) for each in codes]
    groups = zip(*(x.split(CHUNK // format.layout.sums_per_chunk) for x in codes), strict=True)
    sums = [_reduce_each(group, Value.__add__) for group in groups]
    return RoundedChunks(words, largest * (1 / max_code), sums)


def _reduce_each(vectors: Sequence[Value], combine: Combine) -> Value:
    """Reduces each vector to one lane of the result. As they shrink, they share registers."""
    joined = concatenate(vectors)
    while joined.type.lanes > len(vectors):
        half = joined.type.lanes // len(vectors) // 2
        low = [lane for lane in range(joined.type.lanes) if not lane & half]
        joined = combine(joined.shuffle(low), joined.shuffle([lane + half for lane in low]))
    return joined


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
