"""Writes a stage's kernel as MLIR. `lowering` turns each op into stages.

The tables below have the function that emits each kernel's body.
"""

from collections.abc import Callable, Sequence
from typing import Any

from sharkrun.export import ops
from sharkrun.export.compiler.targets import Target
from sharkrun.export.kernels.common import (
    collectives,
    heads,
    history,
    images,
    lookup,
    lora,
    norm,
    per_token,
    pooling,
    recurrent,
    reorder,
    routing,
    saved_modules,
    selection,
    spans,
)
from sharkrun.export.kernels.common.projection import Projection
from sharkrun.export.kernels.cpu import attention as cpu_attention
from sharkrun.export.kernels.cpu import bf16_attention
from sharkrun.export.kernels.cpu import bidirectional as cpu_bidirectional
from sharkrun.export.kernels.cpu import embedding as cpu_embedding
from sharkrun.export.kernels.cpu import matmul as cpu_matmul
from sharkrun.export.kernels.cpu import probes as cpu_probes
from sharkrun.export.kernels.cpu import store as cpu_store
from sharkrun.export.kernels.cpu.workgroup import CpuWorkgroup
from sharkrun.export.kernels.cuda import attention as cuda_attention
from sharkrun.export.kernels.cuda import decode_attention, gemm, gemm_tile
from sharkrun.export.kernels.cuda import spans as cuda_spans
from sharkrun.export.kernels.dsl.dispatch import Kernel, TensorType
from sharkrun.export.kernels.dsl.memory import Buffer
from sharkrun.export.kernels.dsl.values import Value
from sharkrun.export.kernels.gpu import attention as gpu_attention
from sharkrun.export.kernels.gpu import bidirectional as gpu_bidirectional
from sharkrun.export.kernels.gpu import grouping, prepare, stream, tiled
from sharkrun.export.kernels.gpu import hadamard as gpu_hadamard
from sharkrun.export.kernels.gpu import probes as gpu_probes
from sharkrun.export.kernels.gpu import selection as gpu_selection
from sharkrun.export.kernels.gpu import store as gpu_store
from sharkrun.export.kernels.gpu import weights as gpu_weights
from sharkrun.export.kernels.gpu.slices import Slices
from sharkrun.export.kernels.gpu.workgroup import GpuWorkgroup
from sharkrun.export.ops import experts, tensor_parallel
from sharkrun.export.ops.heads import ByHead, ByToken, MultiplyByHead
from sharkrun.export.ops.images import AddRows, AtAxes, InsertFeatures
from sharkrun.export.ops.lora import (
    Adapt,
    AdaptEmbedding,
    AdaptInPlace,
    NormWeights,
    PickBands,
    ReplaceLogits,
)
from sharkrun.export.ops.probes import Multiply, Read
from sharkrun.export.ops.recurrent import MAX_COLUMNS
from sharkrun.export.ops.reorder import Reorder

ArgumentType = TensorType | type[int] | None  # None is an optional argument that is left out.

_THREADS = 256  # In a GPU workgroup, unless its kernel says otherwise.


def _cpu_project(workgroup: CpuWorkgroup, op: ops.Project, *buffers: Any) -> None:
    cpu_matmul.project(workgroup, Projection.of(op, *buffers))


def _cpu_attend(workgroup: CpuWorkgroup, op: ops.Attend, *arguments: Any) -> None:
    module = bf16_attention if bf16_attention.suits(workgroup.isa, op) else cpu_attention
    module.attend(workgroup, op, *arguments)


def _cpu_spans(workgroup: CpuWorkgroup, stage: spans.Spans, *arguments: Any) -> None:
    module = bf16_attention if bf16_attention.suits(workgroup.isa, stage.op) else cpu_attention
    module.spans(workgroup, stage, *arguments)


def _gpu_project(workgroup: GpuWorkgroup, op: ops.Project, *buffers: Any) -> None:
    stream.stream(workgroup, Projection.of(op, *buffers))


def _gpu_tiled(workgroup: GpuWorkgroup, stage: tiled.Tiled, *buffers: Any) -> None:
    tiled.tiled(workgroup, Projection.of(stage.op, *buffers))


def _gemm(workgroup: GpuWorkgroup, stage: gemm.Gemm, *buffers: Any) -> None:
    gemm.gemm(workgroup, Projection.of(stage.op, *buffers), None)


def _split_gemm(workgroup: GpuWorkgroup, stage: gemm.SplitGemm, *buffers: Any) -> None:
    *others, slice_sums = buffers
    gemm.gemm(workgroup, Projection.of(stage.op, *others), slice_sums)


def _add_slices(workgroup: GpuWorkgroup, stage: gemm.AddSlices, *buffers: Any) -> None:
    out, slice_sums, *others = buffers
    gemm.add_slices(workgroup, Projection.of(stage.op, *others, out), slice_sums)


def _gpu_store(workgroup: GpuWorkgroup, stage: gpu_store.Store, *arguments: Any) -> None:
    gpu_store.rotate_and_store(workgroup, stage.op, *arguments)


# Each function takes the workgroup, the stage, its arguments and then its results.
_Kernels = dict[type[ops.Stage], Callable[..., None]]
_SHARED: _Kernels = {
    ops.Take: lookup.take,
    ops.AddPositions: lookup.add_positions,
    ops.AtPositions: lookup.at_positions,
    ops.AddPositionsAndTypes: pooling.add_positions_and_types,
    ops.Pool: pooling.pool,
    AddRows: images.add_rows,
    InsertFeatures: images.insert_features,
    AtAxes: images.at_axes,
    ops.PerToken: per_token.run,
    ops.Concatenate: lookup.concatenate,
    ops.Convolve: recurrent.convolve,
    ops.Recur: recurrent.recur,
    ops.Norm: norm.normalise,
    Reorder: reorder.reorder,
    ops.StoreTokens: history.store_tokens,
    spans.Merge: spans.merge,
    experts.Route: routing.route,
    experts.Spread: routing.spread,
    experts.Blend: routing.blend,
    ByHead: heads.by_head,
    ByToken: heads.by_token,
    MultiplyByHead: heads.multiply_by_head,
    tensor_parallel.Sum: collectives.add,
    tensor_parallel.Receive: collectives.add,
    Adapt: lora.adapt,
    AdaptInPlace: lora.adapt,
    PickBands: saved_modules.pick_bands,
    NormWeights: saved_modules.norm_weights,
    AdaptEmbedding: saved_modules.adapt_embedding,
    ReplaceLogits: saved_modules.replace_logits,
}
_CPU: _Kernels = _SHARED | {
    ops.Embed: cpu_embedding.embed,
    experts.Group: routing.group,
    ops.Select: selection.select,
    ops.Project: _cpu_project,
    ops.RotateAndStore: cpu_store.rotate_and_store,
    ops.Attend: _cpu_attend,
    spans.Spans: _cpu_spans,
    ops.AttendBidirectional: cpu_bidirectional.attend,
    Read: cpu_probes.read,
    Multiply: cpu_probes.multiply,
}
_GPU: _Kernels = _SHARED | {
    ops.Embed: gpu_weights.embed,
    experts.Group: grouping.group,
    ops.Project: _gpu_project,
    prepare.Prepare: prepare.prepare,
    tiled.Tiled: _gpu_tiled,
    gemm.Gemm: _gemm,
    gemm.SplitGemm: _split_gemm,
    gemm.AddSlices: _add_slices,
    decode_attention.DecodeAttention: decode_attention.attend,
    ops.RotateAndStore: gpu_store.rotate_and_store,
    gpu_store.Store: _gpu_store,
    ops.Attend: gpu_attention.attend,
    cuda_attention.TileAttention: cuda_attention.attend,
    cuda_attention.MergeSpans: cuda_attention.merge_spans,
    spans.Spans: gpu_attention.spans,
    ops.AttendBidirectional: gpu_bidirectional.attend,
    gpu_selection.SelectScan: gpu_selection.scan,
    gpu_selection.SelectSort: gpu_selection.sort,
    gpu_selection.SelectMerge: gpu_selection.merge,
    ops.Hadamard: gpu_hadamard.transform,
    Read: gpu_probes.read,
    Multiply: gpu_probes.multiply,
}


def generate(name: str, stage: ops.Stage, kinds: Sequence[ArgumentType], target: Target) -> str:
    """Returns an executable, and a private function `name` that applies the stage to tensors."""
    if isinstance(stage, tensor_parallel.Send):
        assert isinstance(kinds[0], TensorType)
        return collectives.transfer(name, stage, kinds[0])
    workgroup: CpuWorkgroup | GpuWorkgroup
    if target.isa:
        workgroup = CpuWorkgroup(name, target.isa)
        emit_body = _CPU[type(stage)]
    else:
        workgroup = GpuWorkgroup(name, target, _num_threads(stage, target))
        emit_body = _GPU[type(stage)]
    kernel = workgroup.kernel
    arguments: list[Any] = [_declare(kernel, kind) for kind in kinds]
    results = [kernel.result(shape, element) for shape, element in stage.results(*arguments)]
    if stage.passes_on is not None:
        kernel.result_in_place(arguments[stage.passes_on])
    emit_body(workgroup, stage, *arguments, *results)
    return kernel.mlir()


def _declare(kernel: Kernel, kind: ArgumentType) -> Buffer | Value | None:
    if kind is None:
        return None
    return kernel.argument(kind) if isinstance(kind, TensorType) else kernel.scalar()


def _num_threads(stage: ops.Stage, target: Target) -> int:
    if isinstance(stage, ops.Attend | spans.Spans | spans.Merge):
        return gpu_attention.THREADS
    if isinstance(stage, cuda_attention.TileAttention | decode_attention.DecodeAttention):
        return cuda_spans.THREADS
    if isinstance(stage, cuda_attention.MergeSpans):
        return cuda_attention.MERGE_THREADS
    if isinstance(stage, ops.Project):
        return Slices(stage.matrix, target).threads
    if isinstance(stage, prepare.Prepare):  # A norm's order of sums depends on it.
        return Slices(stage.op.matrix, target).threads
    if isinstance(stage, tiled.Tiled):
        return gemm_tile.THREADS if isinstance(stage, gemm.Gemm) else tiled.THREADS
    if isinstance(stage, ops.RotateAndStore | gpu_store.Store):
        return gpu_store.THREADS
    if isinstance(stage, ops.AttendBidirectional):
        return gpu_bidirectional.THREADS
    if isinstance(stage, ops.Recur):
        return MAX_COLUMNS
    if isinstance(stage, gpu_selection.STAGES):
        return gpu_selection.THREADS
    return _THREADS
