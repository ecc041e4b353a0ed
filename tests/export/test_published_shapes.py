"""The families at their published sizes, and inside their multimodal checkpoints."""

import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from sharkrun import Engine, Sampling
from sharkrun.export.config import Config
from sharkrun.export.models import describe
from sharkrun.export.options import ExportOptions
from sharkrun.export.pipeline import export
from tests.export.comparisons import assert_matches, uncompiled
from tests.export.published import CONFIGS, VOCAB_SIZE
from tests.families import randomised, saved
from tests.support import random_prompts, reference_logprobs

TOLERANCE = 5e-4  # Sums are some thirty times as long as in the small models.
# Unscaled attention scores magnify rounding: there, transformers' f32 is 3e-4 from its own f64.
GEMMA4_TOLERANCE = 2e-3
EYES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
QWEN_EYES = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
WRAPPERS = {
    "qwen3_5": ("qwen3_5_text", QWEN_EYES),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN_EYES),
    "gemma4": ("gemma4_text", EYES | {"num_key_value_heads": 1, "head_dim": 8}),
    "lfm2_vl": ("lfm2", EYES),
    "mistral3": ("ministral3", EYES | {"head_dim": 8}),
}


def config_json(name):
    text, wrapper = CONFIGS[name]
    text = copy.deepcopy(text) | {"vocab_size": VOCAB_SIZE}
    return {"model_type": wrapper, "text_config": text} if wrapper else text


def save_published(name, folder):
    """Saves random weights under the published names, with the tensors that go unused."""
    config = config_json(name)
    text = copy.deepcopy(config.get("text_config", config))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**text))
    for parameter in model.parameters():
        if parameter.ndim == 1:  # Norms and biases start as constants, which hides their misuse.
            parameter.data += torch.randn_like(parameter) * 0.1
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    if name == "gemma-4-E2B":
        for part in ("k_proj", "v_proj", "k_norm"):
            tensors[f"model.layers.3.self_attn.{part}.weight"] = torch.zeros(1)
    if config["model_type"] == "mistral3":
        tensors = {f"language_model.{key}": value for key, value in tensors.items()}
    elif "text_config" in config:
        tensors = {
            key.replace("language_model.", "").replace("model.", "model.language_model.", 1): value
            for key, value in tensors.items()
        }
    # Some checkpoints have a layer for predicting several tokens.
    for key in ("mtp.layers.0.mlp.up_proj.weight", "model.layers.9.eh_proj.weight"):
        tensors[key] = torch.zeros(1)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return model.eval()


@pytest.mark.parametrize("name", CONFIGS)
def test_a_published_config_gives_the_layers_that_it_lists(name):
    assert len(describe(Config(config_json(name))).mixers) == CONFIGS[name][0]["num_hidden_layers"]


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_a_published_shape_matches_transformers(name, tmp_path):
    model = save_published(name, tmp_path)
    vmfb = tmp_path / "model.vmfb"
    export(ExportOptions(str(tmp_path), "cpu", "f32", "f32", max_context=2048), vmfb)
    window = CONFIGS[name][0].get("sliding_window") or 0
    (prompt,) = random_prompts([window + 150 if window <= 1024 else 150])
    # Every top token counts, since a tied head can give the likeliest a probability of exactly 1.
    with Engine.load(vmfb) as engine:
        (result,) = engine.generate([prompt], Sampling(max_tokens=8, ignore_eos=True, logprobs=20))
    (choice,) = result.choices
    want = reference_logprobs(model, prompt, choice.token_ids)
    error = max(
        abs(row[token] - logprob)
        for row, top in zip(want, choice.top_logprobs, strict=True)
        for token, logprob in top
    )
    print(f"\n{name}: largest difference in log-probability {error:.1e}")
    assert error < (GEMMA4_TOLERANCE if name.startswith("gemma-4") else TOLERANCE)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_text_model_is_found_beside_a_vision_model(wrapper, tmp_path):
    family, vision = WRAPPERS[wrapper]
    text = saved(family)[1].config.to_dict()
    config = transformers.AutoConfig.for_model(wrapper, text_config=text, vision_config=vision)
    model = randomised(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(tmp_path)
    assert_matches(uncompiled(tmp_path), model)
