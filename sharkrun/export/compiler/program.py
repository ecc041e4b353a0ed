"""The entry points of a VMFB, around any model. `bundle.signature` describes them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from sharkrun.bundle.signature import (
    ADAPTED,
    BAND,
    ENTRY_POINTS,
    PICKED_WIDTH,
    PROBE_ROUNDS,
    READ_WORDS,
    TOWER_STAGE,
    Edit,
    Entry,
    ImageToken,
    Penalty,
    Pick,
    Segment,
    State,
    mask_width,
)
from sharkrun.export import ops
from sharkrun.export.kernels.dsl.dispatch import TensorType
from sharkrun.export.nn.exported import ExportedModel
from sharkrun.export.ops import probes
from sharkrun.export.ops.tensor_parallel import Send
from sharkrun.scheduling.cache_specs import STATE, WINDOW


@dataclass(frozen=True)
class EntryPoint:
    forward: Any  # Takes the module and a list of tensors.
    inputs: Sequence[TensorType]
    tuned_as: str  # "prefill" or "decode": which kernels it gets.


def entry_points(model: ExportedModel) -> dict[str, EntryPoint]:
    if model.pooling:
        return {"prefill": EntryPoint(_pool, list(_pooling_inputs(model).values()), "prefill")}
    entries = {}
    for suffix, adapted in (("", False), (ADAPTED, True)):
        inputs = list(_inputs(model, adapted).values())
        for name in ENTRY_POINTS:
            forward = partial(_forward, one_token_rows=name == "decode", adapted=adapted)
            entries[name + suffix] = EntryPoint(forward, inputs, name)
    for number, inputs in enumerate(_stage_inputs(model)):
        stage = partial(_run_stage, number=number)
        entries[f"{TOWER_STAGE}{number}"] = EntryPoint(stage, inputs, "prefill")
    return entries | probe_entry_points(model.settings.weights)


def probe_entry_points(weights: str) -> dict[str, EntryPoint]:
    """Gives those that measure a device, for weights of this format."""
    return {
        "read": single_op(probes.Read(), [TensorType((None, READ_WORDS), "i32")]),
        "multiply": single_op(probes.Multiply(weights, PROBE_ROUNDS), [TensorType((None,), "f32")]),
    }


def single_op(op: ops.Op, inputs: Sequence[TensorType]) -> EntryPoint:
    """Gives an entry point that runs just this op."""
    return EntryPoint(lambda _, tensors: op(*tensors), inputs, "decode")


def signatures(model: ExportedModel) -> dict[str, dict[str, list[str]]]:
    """Lists the arguments and results of the model's entry points as text, for the manifest."""
    if model.pooling:
        vectors = {"vectors": TensorType((None, model.pooling.width), "f32")}
        arguments = _as_text(_pooling_inputs(model))
        return {"prefill": {"arguments": arguments, "results": _as_text(vectors | _caches(model))}}
    described = {}
    for suffix, adapted in (("", False), (ADAPTED, True)):
        inputs = _inputs(model, adapted)
        results = {
            "picked": inputs["previous"],
            "logits": TensorType((None, model.vocab_size), "f32"),
            **_cache_inputs(model),
        }
        for name in ENTRY_POINTS:
            described[name + suffix] = {"arguments": _as_text(inputs), "results": _as_text(results)}
    return described


def _as_text(types: dict[str, TensorType]) -> list[str]:
    return [f"{name}: {tensor_type}" for name, tensor_type in types.items()]


def _forward(
    model: ExportedModel, tensors: list[Tensor], one_token_rows: bool, adapted: bool
) -> tuple[Tensor, ...]:
    """Runs one step. `tensors` are in the order of `_inputs`."""
    tokens, previous, rows, picks, edits, masks, penalties, *others, history = tensors
    remaining = iter(others)

    def take(count: int) -> list[Tensor]:
        return list(itertools.islice(remaining, count))

    pool_table = take(len(_pool_inputs(model)))
    images = take(len(_image_inputs(model)))
    bands = take(1) if adapted else []
    slots = [take(2) if adapted else [] for _ in model.devices]  # Each one's index and adapters.
    contexts = []
    for rank, device in enumerate(model.devices):
        own_rows = _on_device(rank, rows)
        own_pool_table = _on_device(rank, *pool_table) if pool_table else None
        adapters = [_on_device(rank, *bands), *slots[rank]] if adapted else []
        cache = take(len(device.cache_buffers))
        contexts.append(device.context(own_rows, cache, one_token_rows, own_pool_table, adapters))
    if images:
        model.add_images(contexts, *images)

    logits = model(tokens, previous, picks, contexts)
    history = ops.StoreTokens(model.vocab_size)(tokens, history, rows, previous)
    picked, history = ops.Select()(logits, history, rows, picks, edits, masks, penalties)
    return picked, logits, *(buffer for context in contexts for buffer in context.cache), history


def _pool(model: ExportedModel, tensors: list[Tensor]) -> tuple[Tensor, ...]:
    """Runs one step of an embedder or a reranker."""
    named = dict(zip(_pooling_inputs(model), tensors, strict=True))
    cache = [named[name] for name in _caches(model)]
    context = model.devices[0].context(named["rows"], cache, False, named.get("window_rows"))
    context.segments = named["segments"]
    return model(named["tokens"], named["previous"], named["picks"], [context]), *context.cache


def _run_stage(model: ExportedModel, tensors: list[Tensor], number: int) -> Tensor:
    x, places, rows = tensors
    assert model.tower is not None
    return model.tower.stages[number](x, places, model.devices[0].context(rows, [], False))


def _on_device(rank: int, table: Tensor) -> Tensor:
    return Send(rank, "i32")(table) if rank else table


def _inputs(model: ExportedModel, adapted: bool) -> dict[str, TensorType]:
    inputs = _tables(model, model.vocab_size)
    if adapted:
        inputs |= _adapter_inputs(model)
    return inputs | _cache_inputs(model)


def _pooling_inputs(model: ExportedModel) -> dict[str, TensorType]:
    assert model.pooling
    segments = {"segments": TensorType((None, len(Segment)), "i32")}
    return _tables(model, model.pooling.width) | segments | _caches(model)


def _tables(model: ExportedModel, num_logits: int) -> dict[str, TensorType]:
    shapes = {
        "tokens": (None,),
        "previous": (None, PICKED_WIDTH),
        "rows": (None, None),
        "picks": (None, len(Pick)),
        "edits": (None, len(Edit)),
        "masks": (None, mask_width(num_logits)),
        "penalties": (None, len(Penalty)),
    }
    inputs = {name: TensorType(shape, "i32") for name, shape in shapes.items()}
    return inputs | _pool_inputs(model) | _image_inputs(model)


def _pool_inputs(model: ExportedModel) -> dict[str, TensorType]:
    if WINDOW in model.pools:
        return {"window_rows": TensorType((None, None), "i32")}
    if STATE in model.pools:
        return {"states": TensorType((None, len(State)), "i32")}
    return {}


def _image_inputs(model: ExportedModel) -> dict[str, TensorType]:
    if model.tower is None:
        return {}
    return {
        "image_tokens": TensorType((None, len(ImageToken)), "i32"),
        "features": TensorType((None, model.tower.vision.feature_width), "i32"),
    }


def _stage_inputs(model: ExportedModel) -> list[list[TensorType]]:
    """Lists the arguments of each stage of the vision tower."""
    if model.tower is None:
        return []
    vision = model.tower.vision
    others = TensorType((None, vision.places_width), "f32"), TensorType((None, 1), "i32")
    return [[TensorType((None, stage.width), "f32"), *others] for stage in vision.stages]


def _adapter_inputs(model: ExportedModel) -> dict[str, TensorType]:
    inputs = {"bands": TensorType((None, 1 + BAND), "i32")}
    for rank, device in enumerate(model.devices):
        number = str(rank) if rank else ""
        index_width = len(Entry) * device.adapter_layout.num_entries
        inputs[f"index{number}"] = TensorType((None, index_width), "i32", rank)
        inputs[f"adapters{number}"] = TensorType((None, None), model.settings.adapter_dtype, rank)
    return inputs


def _cache_inputs(model: ExportedModel) -> dict[str, TensorType]:
    return _caches(model) | {"history": TensorType((None, model.settings.page_size), "i32")}


def _caches(model: ExportedModel) -> dict[str, TensorType]:
    types = [
        TensorType((None, buffer.layout.page_elements), buffer.layout.element, rank)
        for rank, device in enumerate(model.devices)
        for buffer in device.cache_buffers
    ]
    return {f"cache{index}": tensor_type for index, tensor_type in enumerate(types)}
