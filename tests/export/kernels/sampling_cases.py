"""Sampling from a vocabulary of several chunks, with cutoffs that have to be exact."""

import torch

from sharkrun.bundle.signature import Penalty, mask_width
from sharkrun.export import ops
from sharkrun.export.ops.sampling import choose
from tests.export.kernels.cases import Case, bits, i32, pick


def around_the_winner(logits, temperature, key):
    """Yields filters that just keep the token that would win without them, and just drop it."""
    plain = {"temperature": temperature, "key_low": key, "key_high": 77}
    winner = choose(logits, i32(pick(**plain)))
    weights = ((logits - logits.max()).double() / temperature).exp()
    own = weights[winner]
    num_above = int((weights > own).sum())
    above = weights[weights > own].sum()
    yield pick(**plain)
    for step in (1, -1):
        yield pick(**plain, top_k=num_above + (step > 0))
        yield pick(**plain, top_p=(above + step * own / 4) / weights.sum())
        yield pick(**plain, min_p=own * (1 - step * 1e-5))
        # Top-p takes its share of what top-k leaves.
        top_k = min(num_above + 3, len(logits))
        left = weights[weights >= weights.topk(top_k).values[-1]].sum()
        yield pick(**plain, top_k=top_k, top_p=(above + step * own / 4) / left)


def chunked_selection(vocab):
    """It is called with all its rows, and then with the last alone."""
    generator = torch.Generator().manual_seed(vocab)

    def normal(spread):
        return torch.randn(vocab, generator=generator) * spread

    rows = []
    # Few tokens in a bin, most tokens in one bin, and many ties.
    for key, logits in enumerate((normal(2), normal(0.03), (normal(1) * 4).round() / 4)):
        rows += [(logits, each) for each in around_the_winner(logits, 1.0, key)]
    tied = normal(1)
    tied[[5000, 4095, vocab - 1]] = 9
    first_chunk_forbidden = normal(1)
    first_chunk_forbidden[:4096] = -torch.inf
    rows += [
        (tied, pick(num_top=20)),
        (tied, pick(target=vocab - 2, num_top=2)),
        (torch.zeros(vocab), pick(temperature=1, top_k=3, top_p=0.5, key_low=1, num_top=3)),
        (normal(40), pick(temperature=0.5, top_k=vocab - 1, top_p=0.9)),
        (normal(1), pick(temperature=1e-4, top_p=0.9)),
        (normal(1), pick(temperature=1, top_p=0)),
        (first_chunk_forbidden, pick(temperature=1, num_top=1)),
    ]
    penalties = [[0] * len(Penalty)] * len(rows)

    # The likeliest tokens are in every chunk, and penalties, edits and masks change their order.
    common = i32([7, 4095, 4096, 6000, vocab - 1])
    history = common[torch.randint(len(common), (100, 3), generator=generator)]
    sequences = i32([[0, 290, *range(100)]])
    edits = i32([[4096, bits(2), 0], [8191, bits(1), bits(11)], [7, bits(1), bits(-9)]])
    masks = torch.zeros(2, mask_width(vocab), dtype=torch.int32)
    masks[0, -3] = 0x700
    masks[1] = 0x55555555
    for sampling in ({}, {"temperature": 1}, {"temperature": 1, "top_k": 4, "top_p": 0.8}):
        for key, (changes, prompt_length) in enumerate(
            (({"mask": 0}, 0), ({"num_edits": 3}, 0), ({}, 280), ({"mask": 1, "num_edits": 2}, 9))
        ):
            logits = normal(1)
            logits[common] += 12
            rows.append((logits, pick(key_low=key, **sampling, **changes)))
            penalties.append([bits(1.1), bits(0.3), bits(0.9), prompt_length])

    logits = torch.stack([logits for logits, _ in rows])
    picks = i32([each for _, each in rows])
    calls = [
        (logits[first:], history, sequences, picks[first:], edits, masks, i32(penalties)[first:])
        for first in (0, -1)
    ]
    return Case(ops.Select(), calls, {0: 1, 1: 1, 2: 2, 3: 1, 4: 1, 5: 1, 6: 1})
