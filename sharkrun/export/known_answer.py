"""Computes a bundle's known-answer test from the ops' torch definitions."""

import itertools
import math
import random
from collections.abc import Sequence

import torch
from torch import Tensor

from sharkrun.bundle.manifest import KnownAnswer
from sharkrun.bundle.signature import FEW_TOKENS, PICKED_WIDTH, Pick, Segment
from sharkrun.errors import SharkrunError
from sharkrun.export.dtypes import DTYPES
from sharkrun.export.nn.exported import ExportedModel
from sharkrun.scheduling.cache_specs import STATE

_NUM_STEPS = 3
_NUM_TOKENS = FEW_TOKENS + 1 + _NUM_STEPS  # The prompt takes `prefill`, and the rest `decode`.
_NUM_COLUMNS = 64


def known_answer(model: ExportedModel) -> KnownAnswer:
    """Runs the model, whose weights must be loaded, on a fixed random prompt."""
    vocabulary = range(model.vocab_size)
    rng = random.Random(0)
    tokens = rng.choices(vocabulary, k=min(_NUM_TOKENS, model.settings.max_context))
    width = model.pooling.width if model.pooling else model.vocab_size
    columns = sorted(rng.sample(range(width), min(_NUM_COLUMNS, width)))
    if model.pooling:
        starts = [tokens[:stop] for stop in range(1, len(tokens) + 1)]
        logits = run_eagerly(model, starts[-_NUM_STEPS:])[:, columns]
    else:
        logits = run_eagerly(model, [tokens], len(tokens) - _NUM_STEPS)[:, columns]
    if not logits.isfinite().all():
        raise SharkrunError(
            "the model's logits are not finite: its weights are too large or damaged"
        )
    rounded = [[float(f"{x:.6g}") for x in row] for row in logits.tolist()]
    return KnownAnswer(tokens, columns, rounded)


def run_eagerly(model: ExportedModel, sequences: Sequence[Sequence[int]], skip: int = 0) -> Tensor:
    """Gives the logits after each token of some sequences, but for the first `skip` tokens.

    A pooling model gives a vector for each sequence instead.
    """
    tokens = [token for sequence in sequences for token in sequence]
    width = math.ceil(max(map(len, sequences)) / model.settings.page_size)  # Of a page table.
    offsets = itertools.accumulate(map(len, sequences[:-1]), initial=0)
    table = [[at, 0, *range(row * width, (row + 1) * width)] for row, at in enumerate(offsets)]
    with next(model.buffers()).device, torch.no_grad():
        rows = torch.tensor(table, dtype=torch.int32)
        pool_table = _states(sequences) if STATE in model.pools else rows
        contexts = []
        for device in model.devices:
            cache = []
            for layout, pool, _ in device.cache_buffers:
                count = len(sequences) if pool == STATE else len(sequences) * width
                cache.append(torch.empty(count, layout.page_elements, dtype=DTYPES[layout.element]))
            contexts.append(device.context(rows, cache, False, pool_table))
        previous = torch.zeros(1, PICKED_WIDTH, dtype=torch.int32)
        sources = torch.arange(skip, len(tokens))
        if model.pooling:
            sources = torch.tensor([*map(len, sequences)]).cumsum(0) - 1
            contexts[0].segments = torch.zeros(len(sequences), len(Segment), dtype=torch.int32)
        picks = torch.zeros(len(sources), len(Pick), dtype=torch.int32)
        picks[:, Pick.SOURCE] = sources
        return model(torch.tensor(tokens, dtype=torch.int32), previous, picks, contexts)


def _states(sequences: Sequence[Sequence[int]]) -> Tensor:
    """Gives the table `states`, with a slot for each sequence and nothing saved."""
    table = [
        [slot, 0 if position else len(sequence), -1]
        for slot, sequence in enumerate(sequences)
        for position in range(len(sequence))
    ]
    return torch.tensor(table, dtype=torch.int32)
