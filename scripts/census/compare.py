"""Exports one model through the transformers route, and measures how far it is from its source."""

import random
from pathlib import Path
from typing import Any

import torch

from sharkrun import Engine, Request, Sampling
from sharkrun.bundle.signature import ENTRY_POINTS
from sharkrun.export.assemble import assemble
from sharkrun.export.compiler import program
from sharkrun.export.compiler.compile import compile_module
from sharkrun.export.compiler.target_names import parse_target
from sharkrun.export.compiler.trace import trace
from sharkrun.export.nn.exported import ExportedModel
from sharkrun.export.options import ExportOptions
from sharkrun.export.source import from_checkpoint

TOLERANCE = 2e-4
_PROMPT_LENGTHS = (45, 3)
_NUM_NEW_TOKENS = 16


class NotReproducible(Exception):
    """Two chunkings of one request gave different bits."""


def reference_logits(model: Any, tokens: list[int]) -> torch.Tensor:
    with torch.no_grad():
        return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]


def eager_error(model: Any, folder: Path) -> float:
    """Compiles nothing: the bundle's known answer comes from the ops' torch definitions."""
    source = from_checkpoint(str(folder), _options())
    target = parse_target("cpu")
    known = assemble(folder / "m.vmfb", source, target, lambda _: b"", lambda *_: None).known_answer
    want = reference_logits(model, known.tokens)[-len(known.logits) :, known.columns]
    return float((torch.tensor(known.logits) - want).abs().max())


def compiled_error(model: Any, folder: Path, target_name: str = "cpu") -> float:
    """Compiles `prefill` and `decode` alone, and runs them in the engine."""
    target = parse_target(target_name)

    def make_vmfb(exported: ExportedModel) -> bytes:
        entries = program.entry_points(exported)
        needed = {name: entries[name] for name in ENTRY_POINTS}
        return compile_module(trace(exported, needed, target, "sharkrun"), target)

    vmfb = folder / "m.vmfb"
    assemble(vmfb, from_checkpoint(str(folder), _options()), target, make_vmfb, lambda *_: None)
    return engine_error(model, vmfb)


def engine_error(model: Any, vmfb: Path) -> float:
    """Gives the largest error in a log-probability, over chunked prefill and decode.

    Each request runs in one batch of small chunks, and again alone and whole.
    """
    generator = random.Random(0)
    sampling = Sampling(
        max_tokens=_NUM_NEW_TOKENS, ignore_eos=True, logprobs=5, temperature=1, seed=0
    )
    prompts = [generator.choices(range(3, 500), k=length) for length in _PROMPT_LENGTHS]
    requests = [Request(prompt, sampling) for prompt in prompts]
    with Engine.load(vmfb, token_budget=19, pages=32, prefix_cache=False, threads=1) as engine:
        chunked = [result.choices for result in engine.generate(requests)]
    with Engine.load(vmfb, token_budget=64, pages=32, prefix_cache=False, threads=2) as engine:
        if chunked != [engine.generate([request])[0].choices for request in requests]:
            raise NotReproducible
    errors = []
    for prompt, (choice,) in zip(prompts, chunked, strict=True):
        logits = reference_logits(model, [*prompt, *choice.token_ids[:-1]])[-_NUM_NEW_TOKENS:]
        want = logits.log_softmax(-1)[range(_NUM_NEW_TOKENS), choice.token_ids]
        errors.append(want - torch.tensor(choice.logprobs))
    return float(torch.cat(errors).abs().max())


def _options() -> ExportOptions:
    return ExportOptions(weights="f32", kv="f32", implementation="transformers")
