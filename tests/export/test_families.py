"""Each family against transformers. `-s` shows the measured differences."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from sharkrun import Engine, Sampling, SharkrunError
from sharkrun.bundle.signature import MAX_TOKENS
from sharkrun.export.assemble import assemble
from sharkrun.export.compiler.target_names import parse_target
from sharkrun.export.options import ExportOptions
from sharkrun.export.rebuild import from_bundle
from sharkrun.runtime.kv_cache.sizing import count_side
from sharkrun.runtime.lora.peft import read_adapter
from sharkrun.runtime.options import EngineOptions
from tests.export.checkpoint import gguf_files
from tests.export.comparisons import (
    LOGPROB_TOLERANCE,
    assert_matches,
    ignored_settings,
    largest_logprob_error,
    uncompiled,
)
from tests.families import (
    FAMILIES,
    SIZES,
    bundle,
    lora_modules,
    make_model,
    randomised,
    save_adapter,
    saved,
)
from tests.support import (
    edit_json,
    exported,
    reference_logprobs,
    scratch,
    vulkan_device,
)

SLOW = [pytest.mark.slow]
# The other families have no kernel that these lack.
ONLY_SLOW = {"mistral", "ministral3", "qwen2", "qwen3", "gemma2", "glm4_moe_lite"}
ONLY_SLOW |= {"qwen3_5_moe_text", "qwen3_next", "mixtral"}
IN_CI = {"cpu": FAMILIES.keys() - ONLY_SLOW, "vulkan": {"qwen3_moe"}}


@pytest.mark.parametrize(
    ("family", "target"),
    [
        pytest.param(family, target, marks=[] if family in IN_CI[target] else SLOW)
        for target in IN_CI
        for family in FAMILIES
    ],
)
def test_chunked_prefill_and_decode_match_transformers_and_peft(family, target):
    if target == "vulkan":
        vulkan_device()
    _, model = saved(family)
    error = largest_logprob_error(bundle(family, target), model, lora_modules(family))
    print(f"\n{family} on {target}: largest difference in log-probability {error:.1e}")
    assert error < LOGPROB_TOLERANCE


@pytest.mark.parametrize(
    "name", ["distilbert/distilgpt2", pytest.param("openai-community/gpt2", marks=SLOW)]
)
def test_a_real_gpt2_gives_the_greedy_tokens_of_transformers(name):
    texts = ["The harbour town woke early, and", "In 1905, " + "a physicist wrote that " * 40]
    with Engine.load(exported(name)) as engine:
        results = engine.generate(texts, Sampling(max_tokens=40, ignore_eos=True))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    for text, result in zip(texts, results, strict=True):
        tokens = result.choices[0].token_ids
        assert result.prompt_token_ids == tokenizer(text)["input_ids"]
        assert (
            reference_logprobs(model, result.prompt_token_ids, tokens).argmax(1).tolist() == tokens
        )


def reloaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).eval()


UNSPLIT = {
    "ministral3": "ScaledAttention",
    "gemma4_text": "NormalisedAttention",
    "gpt_oss": "SinkAttention",
    **dict.fromkeys(["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"], "GatedDeltaNet"),
    **dict.fromkeys(["deepseek_v3", "glm4_moe_lite"], "LatentAttention"),
    "lfm2": "ShortConvolution",
    "granitemoehybrid": "Mamba2",
}


@pytest.mark.parametrize("family", [each for each in FAMILIES if each not in UNSPLIT])
def test_a_model_split_between_two_devices_gives_the_same_logits(family):
    folder, model = saved(family)
    assert_matches(uncompiled(folder, tensor_parallel=2), model)


@pytest.mark.parametrize("family", UNSPLIT)
def test_a_model_that_cannot_be_split_is_refused_by_name(family):
    with pytest.raises(SharkrunError, match=f"cannot split this model's {UNSPLIT[family]} layers"):
        uncompiled(saved(family)[0], tensor_parallel=2)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("family", gguf_files.FAMILIES)
def test_a_gguf_file_gives_its_models_logits(family, count, tmp_path):
    model = gguf_files.random_model(family, rope_theta=1e4)
    model.save_pretrained(tmp_path)
    state = load_file(tmp_path / "model.safetensors")
    path = gguf_files.write_gguf(tmp_path / "m.gguf", state, family)
    assert_matches(uncompiled(path, tensor_parallel=count), model)


@pytest.mark.parametrize("family", ["gemma4_text", "qwen3_next", "deepseek_v3", "granitemoehybrid"])
def test_4_bit_weights_stay_near_the_model_and_survive_a_rebuild(family):
    folder, model = saved(family)
    vmfb = scratch() / "m.vmfb"
    known = uncompiled(folder, weights="q4", max_context=64, vmfb=vmfb).known_answer
    want = model(torch.tensor([known.tokens])).logits[0, -len(known.logits) :, known.columns]
    assert torch.cosine_similarity(torch.tensor(known.logits), want).mean() > 0.7
    source = from_bundle(str(vmfb), ExportOptions(target="vulkan"))
    rebuilt = assemble(scratch() / "m.vmfb", source, parse_target("vulkan"), lambda _: b"", print)
    assert rebuilt.known_answer == known


OLD_GEMMA = {"rope_theta": 5e4, "rope_local_base_freq": 50.0, "sliding_window_pattern": 2}
OLD_GEMMA |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
OLD_PHI = {"type": "su", "short_factor": [2.0] * 9, "long_factor": [3.0] * 9}


@pytest.mark.parametrize(
    ("family", "removed", "changes"),
    [
        *((family, [], {}) for family in FAMILIES),
        ("llama", ["rope_parameters"], {"transformers_version": "4.31.0.dev0"}),
        ("mistral", [], {"sliding_window": None}),
        ("mistral", [], {"layer_types": ["full_attention", "sliding_attention"]}),
        ("qwen2", ["layer_types"], {}),
        ("qwen2", ["layer_types"], {"use_sliding_window": False}),
        ("qwen3_moe", [], {"norm_topk_prob": True, "use_sliding_window": False}),
        ("gemma3_text", ["rope_parameters", "layer_types"], OLD_GEMMA),
        ("gemma3_text", [], {"final_logit_softcapping": 3.0}),
        ("gemma2", ["layer_types"], {"final_logit_softcapping": None}),
        (
            "gemma4_text",
            ["per_layer_config"],
            {"global_head_dim": 32, "num_global_key_value_heads": 1},
        ),
        ("gemma4_text", [], {"rope_parameters": None}),
        ("gpt_oss", ["rope_parameters"], {"rope_theta": 150000.0}),
        ("granitemoehybrid", ["layer_types"], {"layers_block_type": ["mamba", "attention"]}),
        ("qwen3_5_text", ["layer_types"], {"full_attention_interval": 2}),
        ("lfm2", ["layer_types"], {"full_attn_idxs": [1], "block_ff_dim": 100}),
        ("granitemoehybrid", ["time_step_limit"], {"layer_types": ["mamba", "attention"]}),
        ("granitemoehybrid", [], {"position_embedding_type": "rope"}),
        (
            "phi3",
            ["rope_parameters", "partial_rotary_factor"],
            {"rope_theta": 1e4, "rope_scaling": OLD_PHI},
        ),
    ],
)
def test_a_config_is_read_as_transformers_reads_it(family, removed, changes, tmp_path):
    folder = shutil.copytree(saved(family)[0], tmp_path / "model")
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {name: value for name, value in config.items() if name not in removed}
    (folder / "config.json").write_text(json.dumps(kept))
    manifest = uncompiled(folder)
    assert_matches(manifest, reloaded(folder))
    assumes_theta = family == "llama" and bool(removed)
    assert any("no rope_theta" in note for note in manifest.notes) == assumes_theta


def test_gemma4s_unified_type_takes_the_same_file(tmp_path):
    config = transformers.AutoConfig.for_model(
        "gemma4_unified_text", **SIZES, sliding_window=13, global_head_dim=32, attention_k_eq_v=True
    )
    model = randomised(transformers.AutoModelForCausalLM.from_config(config))
    model.save_pretrained(tmp_path)
    assert_matches(uncompiled(tmp_path, implementation="native"), model)


def test_lfm2s_own_name_for_tying_does_not_hide_a_stored_head(tmp_path):
    model = make_model("lfm2", tie_word_embeddings=False)
    model.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", tie_embedding=True)
    assert_matches(uncompiled(tmp_path), model)


def test_a_wrappers_text_config_gives_stop_tokens_and_is_checked(tmp_path):
    folder = shutil.copytree(saved("qwen3_5_text")[0], tmp_path / "model")
    text = json.loads((folder / "config.json").read_text()) | {"eos_token_id": 77}
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": text}))
    assert uncompiled(folder).stop_tokens == [77]
    edit_json(folder / "config.json", text_config=text | {"is_causal": False})
    with pytest.raises(SharkrunError, match="is_causal"):
        uncompiled(folder, implementation="native")


def test_a_gpus_steps_of_latent_attention_fit_its_grid():
    folder, _ = saved("deepseek_v3")
    assert uncompiled(folder, "vulkan").max_step_tokens == 65_535 // 5
    assert uncompiled(folder).max_step_tokens == MAX_TOKENS


@pytest.mark.parametrize(("family", "context", "share"), [("mistral", 400, 1), ("gemma2", 26, 0.5)])
def test_a_wide_window_gets_a_larger_pool(family, context, share):
    manifest = uncompiled(saved(family)[0], max_context=context)
    assert count_side(manifest, EngineOptions(token_budget=16), 4000) == 4000 * share


def test_a_long_context_takes_phi3s_long_factors(tmp_path):
    model = make_model("phi3", original_max_position_embeddings=10)
    model.save_pretrained(tmp_path)
    assert uncompiled(tmp_path).max_context == 10
    assert_matches(uncompiled(tmp_path, max_context=50), model)


def test_the_default_context_fits_a_vulkan_buffer(tmp_path):
    make_model("qwen3", max_position_embeddings=2**21).save_pretrained(tmp_path)
    manifest = uncompiled(tmp_path, "vulkan")
    assert manifest.max_context == 2**27 // (4 * 24) and "--max-context" in manifest.notes[0]


def test_gemma3s_text_model_is_found_beside_its_vision_model(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 28, "patch_size": 14}
    config = transformers.Gemma3Config(
        text_config=saved("gemma3_text")[1].config.to_dict(),
        vision_config=vision,
        mm_tokens_per_image=4,
    )
    model = randomised(transformers.Gemma3ForConditionalGeneration(config))
    model.save_pretrained(tmp_path)
    manifest = uncompiled(tmp_path)
    assert_matches(manifest, model)
    pattern = {r"language_model\.layers\.1\.mlp\.up_proj": 3}
    save_adapter(model, tmp_path / "a", target_modules=["up_proj"], rank_pattern=pattern)
    assert read_adapter(tmp_path / "a", manifest).digest  # A rank of 8 would be refused.


@pytest.mark.parametrize("family", FAMILIES)
def test_every_setting_that_transformers_declares_is_looked_at(family, monkeypatch):
    assert ignored_settings(saved(family)[1].config, monkeypatch) == []


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gemma3_text", {"attn_logit_softcapping": 30.0}, "attn_logit_softcapping"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"num_kv_shared_layers": 3}, "leave a layer of each type"),
        ("gemma4_text", {"per_layer_config": {"1": {"hidden_size": 8}}}, "hidden_size"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("deepseek_v3", {"n_group": 5}, "a divisor of n_routed_experts"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("qwen3_5_text", {"linear_num_key_heads": 3}, "a multiple of linear_num_key_heads"),
        ("lfm2", {"conv_L_cache": 1}, "conv_L_cache"),
        ("granitemoehybrid", {"time_step_limit": [0.0, 0.1]}, "time_step_limit"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"activation_function": "gelu"}, "activation_function"),
        ("qwen2", {"layer_types": ["full_attention", "chunked_attention"]}, "chunked_attention"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention"),
        ("qwen3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("qwen3", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "not 'dynamic'"),
        ("qwen3", {"rope_scaling": {"type": "yarn", "llama_4_scaling_beta": 1}}, "llama_4_scaling"),
        ("qwen3", {"rope_parameters": None}, "does not give rope_theta"),
        ("qwen3", {"is_causal": False}, "is_causal"),
        ("qwen3", {"model_type": "llama"}, "self_attn.k_norm.weight, which a model of this"),
        ("qwen3_moe", {"num_experts_per_tok": 17}, "num_experts_per_tok"),
        ("mixtral", {"num_local_experts": 5}, "implies (5, 72)"),
        ("phi3", {"rope_scaling": OLD_PHI | {"long_factor": [1]}, "rope_theta": 1e4}, "_factor"),
    ],
)
def test_what_would_change_the_numbers_is_refused_by_name(family, changes, message, tmp_path):
    folder = shutil.copytree(saved(family)[0], tmp_path / "model")
    edit_json(folder / "config.json", **changes)
    with pytest.raises(SharkrunError) as caught:
        uncompiled(folder, implementation="native")
    assert message in str(caught.value)


@pytest.mark.parametrize("head", ["absent", "the same", "another"])
def test_a_stored_head_is_tied_only_if_it_equals_the_embedding(head, tmp_path):
    folder = shutil.copytree(saved("llama")[0], tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    if head != "absent":
        factor = 2 if head == "another" else 1
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * factor
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    manifest = uncompiled(folder)
    assert manifest.config["tie_word_embeddings"] == (head != "another")
    assert_matches(manifest, reloaded(folder))
    if head == "absent":
        edit_json(folder / "config.json", tie_word_embeddings=False)
        with pytest.raises(SharkrunError, match=r"no tensor lm_head\.weight"):
            uncompiled(folder)
