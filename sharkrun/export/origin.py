"""What an export starts from: a checkpoint, or an older bundle."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
import torch

from sharkrun.errors import SharkrunError
from sharkrun.export.checkpoint import Checkpoint
from sharkrun.export.config import Config
from sharkrun.export.layers import Source
from sharkrun.export.models import family
from sharkrun.export.options import DEFAULTS, ExportOptions
from sharkrun.runtime.bundle import TEMPLATE, TOKENIZER, WEIGHTS, Bundle
from sharkrun.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Origin:
    name: str
    bundle_id: str
    config: dict[str, Any]
    options: ExportOptions  # With the defaults filled in, except `max_context`.
    weights: str  # The kind that matrices are stored in.
    texts: dict[str, str | None]  # By suffix.
    stop_tokens: list[int]
    special_tokens: dict[str, str]
    sampling: dict[str, Any]
    # Checks that a buffer of this name and size can be made, and gives the way to make it.
    find: Callable[[str, int, Source], Callable[[], memoryview]]


def as_bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.contiguous().view(torch.uint8).flatten().numpy().data


def from_checkpoint(model: str, options: ExportOptions) -> Origin:
    checkpoint = Checkpoint(model, lambda config: family(Config(config)))
    options, special = options.over(DEFAULTS), checkpoint.special_tokens()
    definition, stop_tokens = checkpoint.tokenizer(), checkpoint.stop_tokens()
    Tokenizer(definition, None, special, 0)  # Refuses a broken one now, and not at the first run.
    if definition and "eos_token" in special:
        eos = tokenizers.Tokenizer.from_str(definition).token_to_id(special["eos_token"])
        stop_tokens.update([] if eos is None else [eos])

    def find(key: str, size: int, source: Source) -> Callable[[], memoryview]:
        for name, shape in source.parts.items():
            checkpoint.check(name, shape)
        return lambda: as_bytes(source.convert(torch.cat([*map(checkpoint.tensor, source.parts)])))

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
    """Needs everything but the VMFB. The weights are copied bit for bit."""
    bundle = Bundle(vmfb)
    old = bundle.manifest
    if options.weights not in (None, "native", old.weights):
        raise SharkrunError(
            f"{vmfb} has {old.weights} weights, which a rebuild keeps: "
            f"for {options.weights}, export {old.source} again"
        )
    bundle.verify(WEIGHTS)
    index = bundle.weights()
    before = ExportOptions(None, old.target, None, old.kv, old.page_size, old.max_context)
    options = options.over(before)

    def find(key: str, size: int, source: Source) -> Callable[[], memoryview]:
        entry = entries.get(key)
        if entry is None or entry.length != size:
            raise SharkrunError(f"the weights of {vmfb} do not fit its manifest, at {key}")
        return lambda: entry.file_view

    entries = dict(index.items())
    return Origin(
        name=old.source,
        # The id names the weights file, whose table of angles depends on the context.
        bundle_id=old.bundle_id if options.max_context == old.max_context else uuid.uuid4().hex,
        config=old.config,
        options=options,
        weights=old.weights,
        texts={suffix: bundle.read_text(suffix) for suffix in (TOKENIZER, TEMPLATE)},
        stop_tokens=old.stop_tokens,
        special_tokens=old.special_tokens,
        sampling=old.sampling,
        find=find,
    )
