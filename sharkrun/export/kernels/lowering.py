"""Turns an op into the stages that a target launches for it. `generate` writes their kernels.

A GPU's `decode` is tuned for few rows, and its `prefill` for many.
"""

from collections.abc import Callable, Sequence
from typing import Any

from sharkrun.export import ops
from sharkrun.export.compiler.targets import Target
from sharkrun.export.kernels.common import spans
from sharkrun.export.kernels.cuda import gemm
from sharkrun.export.kernels.cuda import spans as cuda_spans
from sharkrun.export.kernels.cuda.attention import MergeSpans, TileAttention
from sharkrun.export.kernels.cuda.decode_attention import DecodeAttention
from sharkrun.export.kernels.gpu import selection as gpu_selection
from sharkrun.export.kernels.gpu.prepare import Prepare
from sharkrun.export.kernels.gpu.slices import Slices
from sharkrun.export.kernels.gpu.store import Store
from sharkrun.export.kernels.gpu.tiled import Tiled

Launch = Callable[[ops.Stage, Sequence[Any]], Any]


def lower(
    target: Target, entry_point: str, launch: Launch, op: ops.Op, given: Sequence[Any]
) -> Any:
    """Launches the stages of an op, and returns its results."""
    if isinstance(op, ops.Project) and entry_point == "prefill" and not target.isa:
        return _project_many_rows(target, launch, op, given)
    if isinstance(op, ops.StoreAndAttend):
        return _store_and_attend(target, launch, op, given)
    if isinstance(op, ops.Attend) and cuda_spans.suits(op, target):
        *arguments, sinks = given
        return _attend_on_cuda(launch, op, (*arguments, None, sinks))
    if isinstance(op, ops.Attend) and op.one_token_rows:
        q, cache, rows, layer, sinks = given
        states, cache = launch(spans.Spans(op), (q, cache, rows, layer))
        return launch(spans.Merge(op), (states, rows, sinks)), cache
    if isinstance(op, ops.Select) and not target.isa:
        return gpu_selection.lower(launch, given)
    return launch(op, given)


def _store_and_attend(
    target: Target, launch: Launch, op: ops.StoreAndAttend, given: Sequence[Any]
) -> Any:
    qkv, cache, rows, layer, angles, sinks = given
    can_rotate = angles is None or cuda_spans.can_rotate(angles.shape[1])
    if not (can_rotate and cuda_spans.suits(op.attend, target)):
        return op.eager(*given)
    if op.attend.one_token_rows:
        return launch(DecodeAttention(op.attend, stores=True), given)
    cache = launch(Store(op.store), (qkv, cache, rows, layer, angles))
    return _attend_on_cuda(launch, op.attend, (qkv, cache, rows, layer, angles, sinks))


def _attend_on_cuda(launch: Launch, op: ops.Attend, given: Sequence[Any]) -> Any:
    """Takes the arguments of `StoreAndAttend`, with a cache that is up to date."""
    if op.one_token_rows:
        return launch(DecodeAttention(op, stores=False), given)
    _, _, rows, _, _, sinks = given
    out, states, cache = launch(TileAttention(op), given)
    return launch(MergeSpans(op), (out, states, rows, sinks)), cache


def _project_many_rows(
    target: Target, launch: Launch, op: ops.Project, given: Sequence[Any]
) -> Any:
    x, norm, bias, added, residual, groups, *shards = given
    slices = Slices(op.matrix, target)
    uses_gemm = slices.uses_cuda_tensor_cores
    prepared = launch(Prepare(op, slices.row_words), (x, norm))
    arguments = prepared, None, bias, added, residual, groups
    if not uses_gemm:
        return launch(Tiled(op), (*arguments, *shards))
    if not gemm.may_split(op.matrix, target):
        return launch(gemm.Gemm(op), (*arguments, *shards))
    out, slice_sums = launch(gemm.SplitGemm(op, slices.count), (*arguments, *shards))
    return launch(gemm.AddSlices(op), (out, slice_sums, *arguments))
