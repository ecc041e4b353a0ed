"""Counts the bytes and multiply-adds that a token costs, for `sharkrun bench` and for planning."""

from sharkrun.bundle.manifest import Work
from sharkrun.export.nn.decoder import Mixer
from sharkrun.export.nn.embedding import Embedding
from sharkrun.export.nn.exported import ExportedModel
from sharkrun.export.nn.linear import Projection
from sharkrun.scheduling.cache_specs import STATE


def workload(exported: ExportedModel) -> dict[str, Work]:
    """Gives each projection role's work for one token, summed over layers and devices.

    Of experts, only those that a token chooses count. "attention" is for one position attended to.
    """
    model = exported.model
    # These run only on the tokens whose logits are wanted.
    after_take = {*model.head.modules()}
    if not exported.pooling:
        after_take |= {*model.decoder_layers[-1].feed_forward.modules()}
    totals: dict[str, Work] = {}
    for module in model.modules():
        if not isinstance(module, Projection) or isinstance(module, Embedding):
            continue
        shards = [shard for segment in module.segments for shard in module.shards(segment)]
        bytes_per_expert = sum(shard.nbytes for shard in shards) // module.num_experts
        cuts = [part.cut for part in module.parts.values()]
        products = sum(cut.num_inputs * cut.num_outputs for cut in cuts) * module.experts_per_token
        total = totals.get(module.role, Work(0, 0))
        totals[module.role] = Work(
            total.bytes + bytes_per_expert * module.experts_per_token,
            total.products + (0 if module in after_take else products),
            total.pick_products + (products if module in after_take else 0),
        )
    return totals | {"attention": _attention_work(exported)}


def _attention_work(exported: ExportedModel) -> Work:
    settings = exported.settings
    buffers = [buffer for device in exported.devices for buffer in device.cache_buffers]
    layouts = [buffer.layout for buffer in buffers if buffer.pool != STATE]
    page_bytes = sum(layout.page_elements * layout.element_bytes for layout in layouts)
    mixers = [module for module in exported.modules() if isinstance(module, Mixer)]
    products = sum(mixer.products_per_position for mixer in mixers)
    return Work(page_bytes // settings.page_size, products)
