"""Sampling on a GPU, in three kernels. `common/selection.py` describes the tables and the noise.

    SelectScan   a workgroup for each chunk of each row: see `gpu/chunks.py`. It finds the chunk's
                 softmax state, its likeliest tokens, and its winner: the argmax, or the sample
                 by Gumbel-max.
    SelectSort   sorts each chunk of the rows that have top-k, top-p or min-p: see `gpu/bins.py`.
                 It reads nothing but `picks` for other rows.
    Select       a workgroup for each row. It merges the chunks in a fixed order.

So a row reads its logits once, or twice if it has a filter. Penalties, edits and masks are applied
each time, in shared memory.

    summaries   [row][chunk][_Summary]   floats are stored as their bits
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any

from sharkrun.bundle.signature import MAX_TOP, PICKED_WIDTH, Pick, Picked
from sharkrun.export.kernels.common import selection
from sharkrun.export.kernels.dsl.memory import Buffer, View
from sharkrun.export.kernels.dsl.values import F32, I32, Value
from sharkrun.export.kernels.dsl.workgroup import LOWEST
from sharkrun.export.kernels.gpu import bins
from sharkrun.export.kernels.gpu.chunks import (
    TAKEN,
    Chunk,
    Tables,
    best,
    highest,
    num_chunks,
    ranked,
)
from sharkrun.export.kernels.gpu.workgroup import GpuWorkgroup, fold
from sharkrun.export.ops import Select, Shapes, Stage

THREADS = bins.NUM_BINS
_SCAN_RESIDENT = 4  # Workgroups on an SM. With fewer, too few loads are in flight.
_SORT_RESIDENT = 3
_MAX_SORT_WORKGROUPS = 384  # As many as an H100 holds, so that rows with no filter cost one wave.


class _Summary(IntEnum):
    MAX = 0  # Of the model's own logits.
    SUM = 1  # Of exp(logit - MAX).
    ADJUSTED_MAX = 2  # After penalties, edits and the mask.
    SCORE = 3  # The winner's weight beside ADJUSTED_MAX, over its noise, if it was sampled.
    WINNER = 4
    TOP_LOGITS = 8
    TOP_TOKENS = 8 + MAX_TOP


_SUMMARY_WIDTH = _Summary.TOP_TOKENS + MAX_TOP


@dataclass(frozen=True)
class SelectScan(Stage):
    passes_on = 1  # The history.

    def results(self, *arguments: Any) -> Shapes:
        num_rows, vocab_size = arguments[0].shape
        return [((num_rows, num_chunks(vocab_size) * _SUMMARY_WIDTH), "i32")]


@dataclass(frozen=True)
class SelectSort(Stage):
    passes_on = 1
    num_results = 2

    def results(self, *arguments: Any) -> Shapes:
        num_rows, vocab_size = arguments[0].shape
        words = num_chunks(vocab_size) * bins.NUM_BINS * bins.BIN_WORDS
        return [((num_rows, vocab_size), "i32"), ((num_rows, words), "i32")]


@dataclass(frozen=True)
class SelectMerge(Stage):
    label = "Select"

    def results(self, *arguments: Any) -> Shapes:
        return Select().results(*arguments)


STAGES = (SelectScan, SelectSort, SelectMerge)


def lower(launch: Callable[[Stage, Sequence[Any]], Any], given: Sequence[Any]) -> Any:
    """Launches the three kernels for the arguments of `ops.Select`."""
    logits, history, rows, picks, *others = given
    summaries, history = launch(SelectScan(), given)
    *sorted_chunks, history = launch(
        SelectSort(), (logits, history, rows, picks, *others, summaries)
    )
    return launch(SelectMerge(), (logits, picks, summaries, *sorted_chunks)), history


class _Request:
    """What a row asks for."""

    def __init__(self, picks: Buffer, row: Value, vocab_size: int) -> None:
        self.parameters = parameters = selection.read_parameters(picks, row)
        self.inv_temperature = parameters[Pick.INV_TEMPERATURE].view(F32)
        self.num_top = parameters[Pick.NUM_TOP].clamp(0, min(MAX_TOP, vocab_size))
        top_k = parameters[Pick.TOP_K]
        has_filter = (
            ((top_k > 0) & (top_k < vocab_size))
            | (parameters[Pick.TOP_P].view(F32) < 1.0)
            | (parameters[Pick.MIN_P].view(F32) > 0.0)
        )
        samples = (parameters[Pick.TARGET] < 0) & (self.inv_temperature > 0.0)
        self.is_filtered = samples & has_filter
        self.is_unfiltered = samples ^ self.is_filtered

    def weight(self, workgroup: GpuWorkgroup, logit: Value, max_logit: Value) -> Value:
        weight = workgroup.fast_exp((logit - max_logit) * self.inv_temperature)
        return (logit > LOWEST).where(weight, 0.0)


def _summaries(summaries: Buffer, row: Value) -> View:
    size = summaries.fixed(1) // _SUMMARY_WIDTH
    return summaries.shaped(row=None, chunk=size, field=_SUMMARY_WIDTH).at(row)


def _gather(
    workgroup: GpuWorkgroup, summaries: Buffer, row: Value, field: int, absent: float | None
) -> list[Value]:
    """Shares one field of a row's chunks between the threads. `absent` is None for a token."""
    size = summaries.fixed(1) // _SUMMARY_WIDTH
    values = []
    for first in range(0, size, workgroup.width):
        chunk = workgroup.lane + first
        word = _summaries(summaries, row)[chunk.min(size - 1), field]
        values.append(word if absent is None else (chunk < size).where(word.view(F32), absent))
    return values


def scan(workgroup: GpuWorkgroup, stage: SelectScan, *buffers: Buffer) -> None:
    kernel = workgroup.kernel
    workgroup.limit_registers(_SCAN_RESIDENT)
    tables = Tables(*buffers[:-1])
    vocab_size = tables.logits.fixed(1)
    row, index = workgroup.grid(tables.logits.size(0), num_chunks(vocab_size))
    summary = _summaries(buffers[-1], row).at(index)
    request = _Request(tables.picks, row, vocab_size)
    chunk = Chunk(workgroup, tables, row, index)
    is_adjusted = chunk.is_adjusted(request.parameters)
    with kernel.when(is_adjusted | request.is_unfiltered):
        chunk.adjust(request.parameters)

    def write(field: Value | int, value: Value) -> None:
        with kernel.when(workgroup.lane == 0):
            summary[field] = value.view(I32)

    own = chunk.argmax()
    terms = [workgroup.fast_exp(logit - own.score) for logit in chunk.logits]
    write(_Summary.SUM, workgroup.sum(fold(terms, Value.__add__)))
    write(_Summary.MAX, own.score)
    with (
        kernel.when(request.num_top > 0),
        ranked(workgroup, chunk.logits, chunk.tokens, request.num_top) as (rank, found),
    ):
        write(rank + _Summary.TOP_LOGITS, found.score)
        write(rank + _Summary.TOP_TOKENS, found.column)

    max_logit = kernel.variable(own.score)
    winner = kernel.variable(own.column)

    def noisy_weight(logit: Value, token: Value) -> Value:
        weight = request.weight(workgroup, logit, max_logit)
        return weight / selection.noise(workgroup, token, request.parameters)

    with kernel.when(is_adjusted):
        found = chunk.best(lambda logit, token: logit)
        max_logit.set(found.score)
        winner.set(found.column)
    with kernel.when(request.is_unfiltered):
        found = chunk.best(noisy_weight)
        write(_Summary.SCORE, found.score)
        winner.set(found.column)
    write(_Summary.ADJUSTED_MAX, max_logit)
    write(_Summary.WINNER, winner)


def sort(workgroup: GpuWorkgroup, stage: SelectSort, *buffers: Buffer) -> None:
    kernel = workgroup.kernel
    workgroup.limit_registers(_SORT_RESIDENT)
    tables = Tables(*buffers[:-3])
    summaries, entries, bin_records = buffers[-3:]
    vocab_size = tables.logits.fixed(1)
    num_rows = tables.logits.size(0)
    stride = max(_MAX_SORT_WORKGROUPS // num_chunks(vocab_size), 1)
    first_row, index = workgroup.grid(num_rows.min(stride), num_chunks(vocab_size))
    with kernel.loop(first_row, num_rows, stride) as row:
        request = _Request(tables.picks, row, vocab_size)
        with kernel.when(request.is_filtered):
            maxima = _gather(workgroup, summaries, row, _Summary.ADJUSTED_MAX, LOWEST)
            chunk = Chunk(workgroup, tables, row, index)
            chunk.adjust(request.parameters)
            weigh = partial(request.weight, workgroup, max_logit=highest(workgroup, maxima))
            bins.sort_chunk(
                workgroup, chunk, weigh, request.parameters, entries, bin_records, row, index
            )


def merge(
    workgroup: GpuWorkgroup,
    stage: SelectMerge,
    logits: Buffer,
    picks: Buffer,
    summaries: Buffer,
    entries: Buffer,
    bin_records: Buffer,
    out: Buffer,
) -> None:
    kernel = workgroup.kernel
    vocab_size = logits.fixed(1)
    (row,) = workgroup.grid(logits.size(0))
    request = _Request(picks, row, vocab_size)
    maxima = _gather(workgroup, summaries, row, _Summary.MAX, LOWEST)
    sums = _gather(workgroup, summaries, row, _Summary.SUM, 0.0)
    adjusted_maxima = _gather(workgroup, summaries, row, _Summary.ADJUSTED_MAX, TAKEN)
    scores = _gather(workgroup, summaries, row, _Summary.SCORE, 0.0)
    winners = _gather(workgroup, summaries, row, _Summary.WINNER, None)

    greedy = best(workgroup, adjusted_maxima, winners)
    token = kernel.variable(greedy.column)
    with kernel.when(request.is_unfiltered):
        rescaled = [
            score * request.weight(workgroup, chunk_max, greedy.score)
            for score, chunk_max in zip(scores, adjusted_maxima, strict=True)
        ]
        token.set(best(workgroup, rescaled, winners).column)
    with kernel.when(request.is_filtered):
        token.set(bins.SortedRow(workgroup, entries, bin_records, row).sample(request.parameters))
    target = request.parameters[Pick.TARGET]
    token.set((target < 0).where(token, target).min(vocab_size - 1))
    logit = logits.row(row)[token]

    max_logit = highest(workgroup, maxima)
    total = kernel.constant(0.0, F32)
    for chunk_max, chunk_sum in zip(maxima, sums, strict=True):
        total = workgroup.fma(chunk_sum, workgroup.fast_exp(chunk_max - max_logit), total)
    log_sum = workgroup.sum(total).math("log")

    # Thread i writes field i.
    field = workgroup.lane
    word = kernel.variable((field == Picked.TOKEN).where(token, 0))

    def put_logprob(at: Value | int, logit: Value) -> None:
        word.set((field == at).where((logit - max_logit - log_sum).view(I32), word))

    put_logprob(Picked.LOGPROB, logit)
    with kernel.when(request.num_top > 0):
        candidates = _top_candidates(workgroup, summaries, row, request.num_top)
        with ranked(workgroup, *candidates, request.num_top) as (rank, found):
            is_token = field == rank + Picked.TOP_TOKENS
            word.set(is_token.where(found.column.min(vocab_size - 1), word))
            put_logprob(rank + Picked.TOP_LOGPROBS, found.score)
    with kernel.when(field < PICKED_WIDTH):
        out.row(row)[field] = word


def _top_candidates(
    workgroup: GpuWorkgroup, summaries: Buffer, row: Value, num_top: Value
) -> tuple[list[Value], list[Value]]:
    """Shares the logits and the tokens of every chunk's likeliest between the threads."""
    size = summaries.fixed(1) // _SUMMARY_WIDTH
    logits = []
    tokens = []
    for first in range(0, size * MAX_TOP, workgroup.width):
        item = (workgroup.lane + first).min(size * MAX_TOP - 1)
        summary = _summaries(summaries, row).at(item // MAX_TOP)
        rank = (item % MAX_TOP).min(num_top - 1)  # A repeated entry is taken once.
        logits.append(summary[rank + _Summary.TOP_LOGITS].view(F32))
        tokens.append(summary[rank + _Summary.TOP_TOKENS])
    return logits, tokens
