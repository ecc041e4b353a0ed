"""Runs a model once, in torch, and rounds each of its matrices as the pass reaches it.

The batch holds the text twice. Its first half goes through the float matrices, and its second half
through the rounded ones. So a matrix is rounded for the inputs that the rounded layers before it
give. One whose op adds the residual is first corrected for their errors (`correction`).
Experts' rows are not in halves, so both copies go through their rounded matrices.

Memory holds a few float copies of one matrix, and one layer's activations, keys and values. If
layers share keys and values, it holds those of all layers.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from sharkrun.export import ops
from sharkrun.export.calibration.correction import corrected
from sharkrun.export.calibration.samples import MAX_TOKENS
from sharkrun.export.config import Config
from sharkrun.export.known_answer import run_eagerly
from sharkrun.export.models import build_model, describe
from sharkrun.export.nn.exported import ExportedModel
from sharkrun.export.nn.settings import ExportSettings
from sharkrun.export.nn.weighted import WeightSource
from sharkrun.export.ops.base import tracer
from sharkrun.export.ops.norm import rms_norm
from sharkrun.export.weights.gptq import GuidedRounding
from sharkrun.export.weights.packing import Matrix
from sharkrun.export.weights.quantise import Quantised, Quantiser
from sharkrun.scheduling.cache_specs import SHARED

_AT_ONCE = 1024  # Tokens, and outputs. It bounds the size of temporaries.
_RoundMatrix = Callable[[Tensor | Quantised], Tensor | Quantised]


class _Finished(Exception):
    """Ends the pass at the head, since nothing reads the logits."""


def is_calibrated(source: WeightSource) -> bool:
    """Whether the pass fills this weight in.

    An embedding has no inputs. Experts' second matrices have too few each, and none in common.
    """
    matrix = source.matrix
    if matrix is None or not source.is_multiplied or (matrix.count > 1 and not matrix.gated):
        return False
    return isinstance(matrix.format, Quantiser) and matrix.format.needs_calibration


def calibrate(
    config: Config,
    settings: ExportSettings,
    weights: Mapping[str, Tensor],
    sequences: Sequence[Sequence[int]],
    make_weight: Callable[[str, WeightSource], Tensor],
    report: Callable[[float], None],
) -> None:
    """Fills in the calibrated ones among a bundle's `weights`. The others must be complete."""
    model = _model_over(config, settings, weights)
    pending = {}  # By the identity of each matrix's first shard.
    for buffers, source in model.stored_weights():
        name, first_shard = next(iter(buffers.items()))
        if is_calibrated(source):
            pending[id(first_shard)] = name, source
    count = len(pending)
    shares_pages = any(spec.kind == SHARED for spec in model.cache_specs)

    def fill_in(shards: Sequence[Tensor], round_matrix: _RoundMatrix) -> None:
        name, source = pending.pop(id(shards[0]))
        rounded = replace(source, convert=lambda weight: source.convert(round_matrix(weight)))
        packed = make_weight(name, rounded)
        for shard, tiles in zip(shards, packed.split([*map(len, shards)]), strict=True):
            shard.copy_(tiles)
        report(1 - len(pending) / count)

    def run(op: ops.Op, arguments: Sequence[Any]) -> Any:
        if isinstance(op, ops.Project):
            x, norm, bias, added, residual, groups, *shards = arguments
            if id(shards[0]) in pending:
                inputs = x if norm is None else rms_norm(x, norm, op.norm_epsilon)
                if groups is None and op.role != "head":
                    terms = bias, added, residual
                    return _project_halves(op, inputs, terms, partial(fill_in, shards))
                fill_in(shards, _rounding_for(op.matrix, inputs))
            if op.role == "head" and not pending:
                raise _Finished
        if isinstance(op, ops.CacheOp) and not shares_pages:
            return _with_one_layer_cached(op, *arguments)
        return op.eager(*arguments)

    token = tracer.set(run)
    precision = torch.get_float32_matmul_precision()
    # A CPU with bf16 then multiplies in it, twice as fast. That error is small beside 4 bits'.
    torch.set_float32_matmul_precision("medium")
    try:
        with suppress(_Finished):
            run_eagerly(model, [each[: model.settings.max_context] for each in sequences] * 2)
    finally:
        torch.set_float32_matmul_precision(precision)
        tracer.reset(token)
    assert not pending, "the pass did not reach every matrix"


def _rounding_for(matrix: Matrix, inputs: Tensor) -> _RoundMatrix:
    """Gives a function that rounds float weights for these inputs. It keeps codes as they are."""
    assert isinstance(matrix.format, Quantiser)
    rounding = GuidedRounding(matrix.format, inputs)
    return lambda weight: rounding(weight) if isinstance(weight, Tensor) else weight


def _project_halves(
    op: ops.Project,
    inputs: Tensor,
    terms: Sequence[Tensor | None],
    fill_in: Callable[[_RoundMatrix], None],
) -> Tensor:
    """Fills a matrix in. Projects one half with its float weights, and one with the rounded ones.

    `terms` are the op's bias, added term and residual.
    """
    bias, added, residual = terms
    float_inputs, rounded_inputs = inputs.chunk(2)
    weights = []

    def round_matrix(weight: Tensor | Quantised) -> Tensor | Quantised:
        weights.append(weight)
        if residual is not None and isinstance(weight, Tensor):
            float_residual, rounded_residual = residual.chunk(2)
            targets = _multiply(float_inputs, weight) + (float_residual - rounded_residual)
            weight = corrected(weight.float(), rounded_inputs, targets)
        weights.append(_rounding_for(op.matrix, rounded_inputs)(weight))
        return weights[-1]

    fill_in(round_matrix)
    outputs = inputs.new_empty(len(inputs), op.matrix.outputs)
    for weight, half in zip(weights, torch.arange(len(inputs)).chunk(2), strict=True):
        for rows in half.split(_AT_ONCE):
            own_terms = (None if each is None else each[rows] for each in (added, residual))
            outputs[rows] = op.epilogue(_multiply(inputs[rows], weight), bias, *own_terms)
    return outputs


def _multiply(x: Tensor, weight: Tensor | Quantised) -> Tensor:
    pieces = (weight[start : start + _AT_ONCE] for start in range(0, weight.shape[0], _AT_ONCE))
    return torch.cat([linear(x, each.float()[:, : x.shape[1]]) for each in pieces], 1)


def _model_over(
    config: Config, settings: ExportSettings, weights: Mapping[str, Tensor]
) -> ExportedModel:
    """Builds the model with a fixed cache and context, so that those options change no weight."""
    context = min(MAX_TOKENS, describe(config).max_context)
    model = build_model(config, replace(settings, kv="f32", page_size=16, max_context=context))
    computed = {
        name: source.convert()
        for buffers, source in model.stored_weights()
        for name in buffers
        if not source.tensors
    }
    model.load_weights({**weights, **computed})
    return model


def _with_one_layer_cached(
    op: ops.CacheOp, x: Tensor, cache: Tensor, rows: Tensor, layer: int, *rest: Tensor | None
) -> Any:
    """Runs an op on a cache of its layer alone. One pass needs no earlier layer's again."""
    op = replace(op, paging=replace(op.paging, num_layers=1))
    if isinstance(op, ops.RotateAndStore):
        cache = cache.new_empty(len(cache), op.paging.page_elements)
    return op.eager(x, cache, rows, 0, *rest)
