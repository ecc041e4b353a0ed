"""Opens an older bundle, as what an export starts from."""

import uuid
from collections.abc import Iterator
from dataclasses import replace

import torch

from sharkrun.bundle.files import TEMPLATE, TOKENIZER, WEIGHTS, Bundle, sibling
from sharkrun.bundle.manifest import Manifest
from sharkrun.errors import SharkrunError
from sharkrun.export.assemble import ModelSource, WeightLoader
from sharkrun.export.compiler.target_names import parse_target
from sharkrun.export.models import ROUTE_KEY
from sharkrun.export.nn.weighted import WeightSource, numbered_names
from sharkrun.export.options import ExportOptions
from sharkrun.export.source import NOTHING_TO_CALIBRATE
from sharkrun.export.weights.archive import mapped
from sharkrun.export.weights.mapping import release
from sharkrun.export.weights.registry import NATIVE

_PIECE_BYTES = 1 << 22


def from_bundle(vmfb: str, options: ExportOptions) -> ModelSource:
    """Opens a bundle to rebuild it. It needs every file but the VMFB, and changes no weight."""
    bundle = Bundle(vmfb)
    old = bundle.manifest
    _refuse_changes_to_weights(vmfb, old, options)
    bundle.verify(WEIGHTS)
    bundle.weights()  # Refuses those of another bundle.
    tensors = mapped(sibling(bundle.path, WEIGHTS))
    old_options = ExportOptions(
        target=old.target,
        kv=old.kv,
        page_size=old.page_size,
        max_context=old.max_context,
        tensor_parallel=old.num_devices,
    )
    options = options.over(old_options)
    old_target = parse_target(old.target)
    new_target = parse_target(str(options.target))

    def find_weight(key: str, size: int, weight: WeightSource) -> WeightLoader:
        matrix = weight.matrix
        num_shards = 1
        if matrix is not None:
            num_shards = len(replace(matrix, max_bytes=old_target.max_buffer_bytes).shards)
        shards = [tensors[name] for name in numbered_names(key, num_shards) if name in tensors]
        if sum(shard.nbytes for shard in shards) != size:
            raise SharkrunError(f"the weights of {vmfb} do not fit its manifest, at {key}")

        def load() -> Iterator[torch.Tensor]:
            tile_bytes = 4 * matrix.tile_words if matrix else 1
            for shard in shards:
                for piece in shard.split(max(_PIECE_BYTES // tile_bytes, 1) * tile_bytes):
                    if matrix is None:
                        yield piece
                    else:
                        tiles = piece.view(torch.int32).view(-1, matrix.tile_words)
                        yield matrix.reorder(tiles, old_target.order)
                    release(piece)

        return load

    # The id identifies the weights file, whose rotary tables depend on the context.
    is_same_file = (
        new_target.order == old_target.order
        and new_target.max_buffer_bytes == old_target.max_buffer_bytes
        and options.max_context == old.max_context
    )
    return ModelSource(
        name=old.source,
        bundle_id=old.bundle_id if is_same_file else uuid.uuid4().hex,
        config=old.config,
        options=options,
        weights=old.weights,
        texts={suffix: bundle.read_text(suffix) for suffix in (TOKENIZER, TEMPLATE)},
        stop_tokens=old.stop_tokens,
        special_tokens=old.special_tokens,
        response_template=old.response_template,
        sampling=old.sampling,
        notes=old.notes,
        layer_formats=old.layer_formats,
        find_weight=find_weight,
        table_digest={table.tensor: table.digest for table in old.tables}.get,
    )


def _refuse_changes_to_weights(vmfb: str, old: Manifest, options: ExportOptions) -> None:
    if options.calibration is not None:
        raise SharkrunError(NOTHING_TO_CALIBRATE)
    if options.weights not in (None, NATIVE, old.weights):
        raise SharkrunError(
            f"{vmfb} has {old.weights} weights, which a rebuild keeps: "
            f"for {options.weights}, export {old.source} again"
        )
    implementation = "transformers" if ROUTE_KEY in old.config else "native"
    if options.implementation not in (None, "auto", implementation):
        raise SharkrunError(
            f"{vmfb} has --implementation {implementation}, which a rebuild keeps: "
            f"for {options.implementation}, export {old.source} again"
        )
    if options.tensor_parallel not in (None, old.num_devices):
        raise SharkrunError(
            f"{vmfb} has --tensor-parallel {old.num_devices}, which a rebuild keeps: "
            f"for {options.tensor_parallel}, export {old.source} again"
        )
