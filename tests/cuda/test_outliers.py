"""A whole model with one activation of 300,000, which is far beyond the range of f16."""

import functools
import json
import sys

import numpy as np
import pytest
import torch

from sharkrun.bundle.files import Bundle
from tests.cuda.emulated import emulate
from tests.support import exported, save_tiny, scratch

VOCABULARY = 20  # So few that the top log-probabilities are all of them.
# The known-answer test holds the torch definition's logits after each of its last three tokens.
# The first budget sends those prompts to `prefill`, and the second to `decode`.
PROGRAM = f"""
import json, sys
from sharkrun import Engine, Sampling
tokens = json.loads(sys.argv[2])
sampling = Sampling(max_tokens=1, temperature=0, logprobs={VOCABULARY})
for budget in (64, 16):
    with Engine.load(sys.argv[1], pages=8, token_budget=budget, prefix_cache=False) as engine:
        results = engine.generate([tokens[:-2], tokens[:-1], tokens], sampling)
    print(json.dumps([sorted(each.choices[0].top_logprobs[0]) for each in results]))
"""


@functools.cache
def checkpoint():
    folder = scratch()
    model = save_tiny(scratch(), num_hidden_layers=1, vocab_size=VOCABULARY)
    mlp = model.model.layers[0].mlp
    with torch.no_grad():
        for projection, bias in ((mlp.gate_proj, 600), (mlp.up_proj, 500)):
            projection.weight[-1] = 0
            projection.bias[-1] = bias
        # Were the outlier to drown out the rest, the final norm would hide its size. The weights
        # in a block share a scale, so the whole last block is made small.
        mlp.down_proj.weight[:, 96:] *= 2e-4
        seen = []
        mlp.down_proj.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
        model(torch.tensor([[1]]))
    assert seen[0].max() == 300_000
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("weights", ["q8", pytest.param("q4", marks=pytest.mark.slow)])
def test_an_outlier_leaves_the_logits_near_their_definition_on_cuda(weights):
    vmfb = exported(str(checkpoint()), "cuda:sm_90", weights=weights)
    known = Bundle(vmfb).manifest.known_answer
    done = emulate(sys.executable, "-c", PROGRAM, vmfb, json.dumps(known.tokens))
    assert done.returncode == 0, done.stderr
    from_prefill, from_decode = map(json.loads, done.stdout.splitlines())
    assert from_prefill == from_decode
    logprobs = np.array(from_prefill)[:, :, 1]
    errors = logprobs - known.logits
    errors -= errors.mean(1, keepdims=True)  # Log-probabilities are logits less a constant.
    assert (abs(errors).max(1) < 0.05 * np.std(known.logits, 1)).all()
