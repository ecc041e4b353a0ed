"""Checks of an exported model against transformers, for the families and the worked example."""

from dataclasses import replace

import torch

from sharkrun import Engine, Request, Sampling
from sharkrun.export.assemble import assemble
from sharkrun.export.compiler.target_names import parse_target
from sharkrun.export.config import Config
from sharkrun.export.models import describe
from sharkrun.export.options import ExportOptions
from sharkrun.export.source import from_checkpoint
from tests.families import save_adapter
from tests.support import random_prompts, reference_logprobs, scratch

# Each is about ten times the largest error measured, at f32.
LOGPROB_TOLERANCE = 1e-4
LOGIT_TOLERANCE = 1e-4

# Settings of transformers that concern training, generation or bookkeeping.
_INERT = {
    *("initializer_range", "use_cache", "pretraining_tp", "reorder_and_upcast_attn"),
    *("output_router_logits", "router_aux_loss_coef", "router_jitter_noise"),
    *("num_mtp_layers", "mamba_chunk_size"),
}
_INERT_ENDINGS = ("_token_id", "dropout", "pdrop")


def largest_logprob_error(vmfb, model, lora_modules="all-linear"):
    """Runs chunked prefill and decode, with and without an adapter, in a batch and alone."""
    adapter = scratch()
    norms = [name for name, module in model.named_modules() if "Norm" in type(module).__name__]
    tables = [name for name, each in model.named_modules() if each is model.get_input_embeddings()]
    # Every other norm, so that an op with two of them has one from each source.
    saved = [*norms[::2], norms[-1], *tables, "lm_head"]
    tuned = save_adapter(model, adapter, r=5, target_modules=lora_modules, modules_to_save=saved)
    models = {None: model, "a": tuned}
    sampling = Sampling(max_tokens=20, ignore_eos=True, logprobs=0, temperature=1, seed=0)
    requests = [
        Request(prompt, sampling, adapter=name)
        for prompt, name in zip(random_prompts([150, 3, 30]), (None, None, "a"), strict=True)
    ]
    errors = []
    with Engine.load(vmfb, token_budget=37, lora={"a": adapter}) as engine:
        for request, result in zip(requests, engine.generate(requests), strict=True):
            (choice,) = result.choices
            want = reference_logprobs(models[request.adapter], request.prompt, choice.token_ids)
            errors.append(want[range(20), choice.token_ids] - torch.tensor(choice.logprobs))
            assert engine.generate([request])[0].choices == [choice]
    return torch.cat(errors).abs().max().item()


def uncompiled(folder, target="cpu", vmfb=None, **options):
    """Exports without compiling. The manifest's known answer comes from the ops' definitions."""
    source = from_checkpoint(str(folder), ExportOptions(kv="f32", **options))
    placed = replace(parse_target(target), num_devices=options.get("tensor_parallel", 1))
    return assemble(vmfb or scratch() / "m.vmfb", source, placed, lambda _: b"", lambda *_: None)


def assert_matches(manifest, model):
    """Compares a manifest's known answer with transformers' logits."""
    known = manifest.known_answer
    with torch.no_grad():
        want = model(torch.tensor([known.tokens])).logits[0, -len(known.logits) :, known.columns]
    got = torch.tensor(known.logits)
    print(f"\nlargest difference in logits {(got - want).abs().max():.1e}")
    torch.testing.assert_close(got, want, atol=LOGIT_TOLERANCE, rtol=0)


def ignored_settings(config, monkeypatch):
    """Lists the settings that transformers declares for a config and that export never reads."""
    asked = set()

    class Watched(dict):
        def get(self, name, default=None):
            asked.add(name)
            return super().get(name, default)

    def watch(instance, name, value):
        vars(instance)[name] = Watched(value) if name == "settings" else value

    monkeypatch.setattr(Config, "__setattr__", watch)
    describe(Config(config.to_dict()))
    assert "hidden_size" in asked or "n_embd" in asked
    unread = type(config).__annotations__.keys() - _INERT - asked
    return [n for n in unread if not (n.endswith(_INERT_ENDINGS) or n.startswith("summary_"))]
