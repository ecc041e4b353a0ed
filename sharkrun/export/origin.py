"""What an export starts from: a checkpoint, or an older bundle."""

import uuid
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import tokenizers
import torch

from sharkrun.errors import SharkrunError
from sharkrun.export.archive import mapped
from sharkrun.export.assemble import Origin
from sharkrun.export.checkpoint import open_checkpoint
from sharkrun.export.config import Config
from sharkrun.export.layers import Source, shard_names
from sharkrun.export.models import family
from sharkrun.export.options import DEFAULTS, ExportOptions
from sharkrun.export.quantise import stack
from sharkrun.export.target_names import parse_target
from sharkrun.runtime.bundle import TEMPLATE, TOKENIZER, WEIGHTS, Bundle
from sharkrun.text.tokenizer import Tokenizer


def from_checkpoint(model: str, options: ExportOptions) -> Origin:
    checkpoint = open_checkpoint(model, options.revision, lambda config: family(Config(config)))
    options, special = options.over(DEFAULTS), checkpoint.special_tokens()
    definition, stop_tokens = checkpoint.tokenizer(), checkpoint.stop_tokens()
    Tokenizer(definition, None, special, 0)  # Refuses a broken one now, and not at the first run.
    if definition and "eos_token" in special:
        eos = tokenizers.Tokenizer.from_str(definition).token_to_id(special["eos_token"])
        stop_tokens.update([] if eos is None else [eos])

    def find(key: str, size: int, source: Source) -> Callable[[], torch.Tensor]:
        for name, shape in source.parts.items():
            checkpoint.check(name, shape)
        kind = source.matrix.kind if source.matrix else "f32"
        return lambda: source.convert(stack([*map(checkpoint.tensor, source.parts)], kind))

    return Origin(
        name=Path(model).resolve().name if Path(model).exists() else model,
        bundle_id=uuid.uuid4().hex,
        config=checkpoint.config,
        options=options,
        weights=checkpoint.native_kind() if options.weights == "native" else str(options.weights),
        texts={TOKENIZER: definition, TEMPLATE: checkpoint.chat_template()},
        stop_tokens=sorted(stop_tokens),
        special_tokens=special,
        sampling=checkpoint.sampling(),
        find=find,
    )


def from_bundle(vmfb: str, options: ExportOptions) -> Origin:
    """Needs everything but the VMFB. The weights keep their values exactly."""
    bundle = Bundle(vmfb)
    old = bundle.manifest
    if options.weights not in (None, "native", old.weights):
        raise SharkrunError(
            f"{vmfb} has {old.weights} weights, which a rebuild keeps: "
            f"for {options.weights}, export {old.source} again"
        )
    bundle.verify(WEIGHTS)
    tensors, old_target = mapped(bundle.weights()), parse_target(old.target)
    before = ExportOptions(None, old.target, None, old.kv, old.page_size, old.max_context)
    options = options.over(before)

    def find(key: str, size: int, source: Source) -> Callable[[], torch.Tensor]:
        matrix = source.matrix
        count = len(replace(matrix, max_bytes=old_target.max_buffer_bytes).shards) if matrix else 1
        shards = [tensors[name] for name in shard_names(key, count) if name in tensors]
        if sum(shard.nbytes for shard in shards) != size:
            raise SharkrunError(f"the weights of {vmfb} do not fit its manifest, at {key}")
        if matrix is None:
            return lambda: shards[0]
        tiles = [shard.view(torch.int32).view(-1, matrix.tile_words) for shard in shards]
        return lambda: matrix.reorder(torch.cat(tiles), old_target.order)

    new_target = parse_target(str(options.target))
    stored = [(each.order, each.max_buffer_bytes) for each in (old_target, new_target)]
    # The id names the weights file, whose table of angles depends on the context.
    is_same_file = stored[0] == stored[1] and options.max_context == old.max_context
    return Origin(
        name=old.source,
        bundle_id=old.bundle_id if is_same_file else uuid.uuid4().hex,
        config=old.config,
        options=options,
        weights=old.weights,
        texts={suffix: bundle.read_text(suffix) for suffix in (TOKENIZER, TEMPLATE)},
        stop_tokens=old.stop_tokens,
        special_tokens=old.special_tokens,
        sampling=old.sampling,
        find=find,
    )
