"""The entry points of a VMFB, around any model. `runtime.signature` describes them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from sharkrun.export import ops, probes
from sharkrun.export.kernels.dispatch import TensorType
from sharkrun.export.layers import Projection, Step
from sharkrun.export.models.llama import Llama
from sharkrun.export.packing import FLOATS
from sharkrun.runtime.manifest import Work
from sharkrun.runtime.signature import (
    ENTRY_POINTS,
    PICKED_WIDTH,
    PROBE_ROUNDS,
    READ_WORDS,
    Edit,
    Pick,
    mask_width,
)


@dataclass(frozen=True)
class EntryPoint:
    forward: Any  # Takes the module and a list of tensors.
    inputs: Sequence[TensorType]
    tuned_as: str  # prefill or decode


def forward(model: Llama, tensors: list[Tensor], one_token_rows: bool) -> tuple[Tensor, ...]:
    tokens, previous, rows, picks, edits, masks, *cache = tensors
    step = Step(rows, cache, one_token_rows)
    logits = model(tokens, previous, picks, step)
    return ops.Select()(logits, picks, edits, masks), logits, *step.cache


def entry_points(model: Llama) -> dict[str, EntryPoint]:
    inputs = list(_inputs(model).values())
    kind = next(m for m in model.layers.modules() if isinstance(m, Projection)).op.matrix.kind
    return {
        name: EntryPoint(partial(forward, one_token_rows=name == "decode"), inputs, name)
        for name in ENTRY_POINTS
    } | {
        "read": alone(probes.Read(), [TensorType((None, READ_WORDS), "i32")]),
        "multiply": alone(probes.Multiply(kind, PROBE_ROUNDS), [TensorType((None,), "f32")]),
    }


def alone(op: ops.Op, inputs: Sequence[TensorType]) -> EntryPoint:
    return EntryPoint(lambda _, tensors: op(*tensors), inputs, "decode")


def workload(model: Llama) -> dict[str, Work]:
    """For each role, the total over all layers. Attention's is for one position attended to."""
    totals: dict[str, Work] = defaultdict(lambda: Work(0, 0))
    for module in model.modules():
        if isinstance(module, Projection) and module is not model.embedding:
            matrix, so_far = module.op.matrix, totals[module.op.role]
            stored = sum(shard.nbytes for shard in module.shards)
            products = matrix.inputs * matrix.outputs * (1 + matrix.gated)
            picked = products if module in model.after_take else 0
            totals[module.op.role] = Work(
                so_far.bytes + stored,
                so_far.products + products - picked,
                so_far.pick_products + picked,
            )
    pagings, num_heads = model.attention.pagings, model.attention.num_heads
    stored = sum(p.page_elements // p.page_size * FLOATS[p.kind].itemsize for p in pagings)
    products = sum(2 * p.num_layers * num_heads * p.head_dim for p in pagings)
    return {**totals, "attention": Work(stored, products)}


def signatures(model: Llama) -> dict[str, dict[str, list[str]]]:
    inputs = _inputs(model)
    logits = TensorType((None, model.head.op.matrix.outputs), "f32")
    results = {"picked": inputs["previous"], "logits": logits}
    results |= {name: kind for name, kind in inputs.items() if name.startswith("cache")}
    signature = {
        side: [f"{name}: {kind}" for name, kind in kinds.items()]
        for side, kinds in (("arguments", inputs), ("results", results))
    }
    return dict.fromkeys(ENTRY_POINTS, signature)


def _inputs(model: Llama) -> dict[str, TensorType]:
    shapes = {
        "tokens": (None,),
        "previous": (None, PICKED_WIDTH),
        "rows": (None, None),
        "picks": (None, len(Pick)),
        "edits": (None, len(Edit)),
        "masks": (None, mask_width(model.head.op.matrix.outputs)),
    }
    return {name: TensorType(shape, "i32") for name, shape in shapes.items()} | {
        f"cache{index}": TensorType((None, paging.page_elements), paging.kind)
        for index, paging in enumerate(model.attention.pagings)
    }
