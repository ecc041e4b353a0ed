"""The kinds of adapter that PEFT saves, each against the model that PEFT loads from its folder."""

import copy
import json
import pickle
from typing import NamedTuple

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from sharkrun import Engine, Request, Sampling, SharkrunError
from sharkrun.bundle.files import Bundle
from sharkrun.runtime.lora.peft import read_adapter
from tests.cuda.emulated import emulate
from tests.families import bundle, make_model, save_adapter, saved
from tests.runtime import test_tensor_parallel as split
from tests.support import (
    command,
    copy_bundle,
    edit_json,
    edit_manifest,
    exported,
    random_prompts,
    reference_logprobs,
    scratch,
    tiny_bundle,
    tiny_checkpoint,
    vulkan_device,
)

# PEFT warns of tied tables, and of saving them.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

(PROMPT,) = random_prompts([9])
SAMPLING = Sampling(max_tokens=4, ignore_eos=True, logprobs=5, temperature=1, seed=3)
TABLES = ["embed_tokens", "lm_head"]
NORMS = ["norm", "input_layernorm", "post_attention_layernorm"]
TOKENS = list(dict.fromkeys([*PROMPT[::2], *range(0, 301, 4)]))


class Kind(NamedTuple):
    settings: dict
    changes_base: bool = False  # The saved tables are not the model's: they were trained too.
    saves_tables: bool = False  # `save_embedding_layers=True`, which a resize also turns on.
    vocab_size: int | None = None


KINDS = {
    "rank_128": Kind({"r": 128}),
    "rank_256": Kind({"r": 256, "use_rslora": True}),
    "rank_1024": Kind({"r": 1024, "lora_alpha": 64, "target_modules": ["up_proj", *TABLES]}),
    "mica": Kind({"init_lora_weights": "mica", "target_modules": ["q_proj", *TABLES]}),
    "nora": Kind({"init_lora_weights": "nora"}),
    "lora_head": Kind({"target_modules": ["lm_head"]}),
    "lora_embedding": Kind({"target_modules": ["embed_tokens"], "lora_alpha": 32}),
    "lora_tied": Kind({"target_modules": TABLES, "ensure_weight_tying": True}),
    "lora_patterns": Kind({"target_modules": TABLES, "rank_pattern": {"model.embed_tokens": 20}}),
    "base_head": Kind({"target_modules": ["lm_head"]}, changes_base=True),
    "base_embedding": Kind({"target_modules": ["embed_tokens"]}, changes_base=True),
    "base_alone": Kind({}, changes_base=True, saves_tables=True),
    "saved_head": Kind({"modules_to_save": ["lm_head"]}),
    "saved_embedding": Kind({"modules_to_save": ["embed_tokens"]}),
    "saved_tied": Kind({"modules_to_save": TABLES, "ensure_weight_tying": True}),
    "saved_norms": Kind({"modules_to_save": NORMS}),
    "saved_all": Kind({"modules_to_save": TABLES + NORMS}, saves_tables=True),
    "saved_and_base": Kind({"modules_to_save": ["lm_head"]}, changes_base=True, saves_tables=True),
    "saved_and_lora": Kind({"modules_to_save": ["lm_head"], "target_modules": ["embed_tokens"]}),
    "tokens": Kind({"trainable_token_indices": TOKENS}),
    "tokens_and_base": Kind({"trainable_token_indices": TOKENS}, True, saves_tables=True),
    "fewer_tokens": Kind({"target_modules": TABLES}, vocab_size=max(PROMPT) + 1),
}
# These reach every kernel.
SOME_KINDS = {name: KINDS[name] for name in ("rank_256", "lora_patterns", "saved_all", "tokens")}


def save_kind(model, kind):
    """Returns an adapter's folder, and the model that PEFT loads from it."""
    folder = scratch()
    base = copy.deepcopy(model)
    if kind.vocab_size:
        base.resize_token_embeddings(kind.vocab_size)
    tuned = save_adapter(base, folder, **kind.settings)
    if kind.saves_tables:
        tuned.save_pretrained(folder, save_embedding_layers=True)
    if kind.changes_base:
        path = folder / "adapter_model.safetensors"
        tensors = load_file(path)
        tables = [name for name, each in tensors.items() if each.shape == (301, 72)]
        assert tables
        save_file(tensors | {name: tensors[name].roll(1, 1) for name in tables}, path)
    return folder, peft.PeftModel.from_pretrained(base, folder).eval()


def save_kinds(model, kinds):
    """Returns PEFT's models by name, with the plain model under None, and the adapters' folders."""
    made = {name: save_kind(model, kind) for name, kind in kinds.items()}
    models = {None: model} | {name: tuned for name, (_, tuned) in made.items()}
    return models, {name: folder for name, (folder, _) in made.items()}


def run_kinds(vmfb, model, kinds):
    """For each kind and for none: PEFT's model, and the answers alone and in one batch."""
    models, lora = save_kinds(model, kinds)
    requests = [Request(PROMPT, SAMPLING, adapter=name) for name in models]
    with Engine.load(vmfb, lora=lora, prefix_cache=False) as engine:
        alone = [engine.generate([each])[0].choices[0] for each in requests]
        batched = [result.choices[0] for result in engine.generate(requests)]
    return dict(zip(models, zip(models.values(), alone, batched, strict=True), strict=True))


def assert_equals_peft(model, alone, batched):
    want = reference_logprobs(model, PROMPT, alone.token_ids)
    for row, top in zip(want, alone.top_logprobs, strict=True):
        tokens, logprobs = zip(*top, strict=True)
        assert list(tokens) == row.topk(5).indices.tolist()
        torch.testing.assert_close(torch.tensor(logprobs), row[list(tokens)], atol=1e-4, rtol=0)
    assert batched == alone


@pytest.fixture(scope="module", params=["tied", "untied"])
def answers(request):
    is_tied = request.param == "tied"
    model = saved("llama")[1] if is_tied else tiny_checkpoint()[1]
    assert model.config.tie_word_embeddings == is_tied
    return run_kinds(bundle("llama") if is_tied else tiny_bundle(), model, KINDS)


@pytest.mark.parametrize("name", [None, *KINDS])
def test_an_adapter_equals_peft_alone_and_beside_the_others(answers, name):
    assert_equals_peft(*answers[name])
    assert name is None or answers[name][1].top_logprobs[0] != answers[None][1].top_logprobs[0]


@pytest.mark.parametrize(
    ("family", "embedding"), [("gemma3_text", "embed_tokens"), ("gpt2", "wte")]
)
def test_scaled_embeddings_and_layer_norms_equal_peft(family, embedding):
    kinds = {
        "lora": Kind({"target_modules": [embedding, "lm_head"]}),
        "saved": Kind({"modules_to_save": [embedding, "ln_f", "k_norm"]}),
        "tokens": KINDS["tokens"],
    }
    for each in run_kinds(bundle(family), saved(family)[1], kinds).values():
        assert_equals_peft(*each)


def test_a_split_model_equals_peft():
    model = make_model("llama", **split.HEADS, **split.BIASES)
    for each in run_kinds(split.bundle(2), model, SOME_KINDS).values():
        assert_equals_peft(*each)


@pytest.mark.slow
def test_vulkan_equals_peft():
    vulkan_device()
    vmfb = exported(target="vulkan", weights="f32", kv="f32")
    for each in run_kinds(vmfb, tiny_checkpoint()[1], KINDS).values():
        assert_equals_peft(*each)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"weights": "q8"}, 0.1),
        pytest.param({"weights": "f32", "kv": "f32"}, 1e-4, marks=pytest.mark.slow),
    ],
)
def test_the_emulated_card_equals_peft(options, tolerance):
    models, lora = save_kinds(tiny_checkpoint()[1], SOME_KINDS)
    lines = "".join(json.dumps({"prompt": PROMPT, "adapter": name}) + "\n" for name in models)
    flags = [f"--lora={name}={folder}" for name, folder in lora.items()]
    flags += ["--vmfb", exported(target="cuda:sm_90a", **options), "--prompts=-", "--json"]
    flags += ["--max-tokens=3", "--ignore-eos", "--temperature=1", "--seed=3", "--logprobs=0"]

    def run(*more):
        done = emulate(*command(*flags, *more), input=lines)
        assert done.returncode == 0, done.stderr
        return [json.loads(line)["choices"][0] for line in done.stdout.splitlines()]

    batched = run()
    assert batched == run("--max-sequences=1")
    for model, choice in zip(models.values(), batched, strict=True):
        want = reference_logprobs(model, PROMPT, choice["token_ids"])[range(3), choice["token_ids"]]
        assert choice["logprobs"] == pytest.approx(want.tolist(), abs=tolerance)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("rank_128", "its rank of 128 is over 64"),
        ("lora_head", "lm_head"),
        ("saved_norms", "norm.weight"),
        ("tokens", "embed_tokens"),
    ],
)
def test_a_bundle_without_tables_asks_for_a_rebuild(kind, cause, tmp_path):
    vmfb = copy_bundle(tiny_bundle(), tmp_path / "old.vmfb")
    edit_manifest(vmfb, tables=[], norms={})
    folder, _ = save_kind(tiny_checkpoint()[1], KINDS[kind])
    with pytest.raises(SharkrunError, match=f"{cause}.*rebuild it with `sharkrun export {vmfb}`"):
        Engine.load(vmfb, lora={"a": folder})


def test_names_from_a_model_with_a_vision_part_mean_the_same():
    folder, _ = save_kind(saved("llama")[1], KINDS["saved_embedding"])
    manifest = Bundle(bundle("llama")).manifest
    digest = read_adapter(folder, manifest).digest
    edit_json(folder / "adapter_config.json", modules_to_save=["model.language_model.embed_tokens"])
    assert read_adapter(folder, manifest).digest == digest


def count_tables(vmfb, model, kind):
    """Counts the whole tables that an adapter puts in its slot, beside a few small matrices."""
    adapter = read_adapter(save_kind(model, kind)[0], Bundle(vmfb).manifest)
    (shard,) = pickle.loads(pickle.dumps(adapter)).shards
    return shard.matrices.size // model.get_input_embeddings().weight.numel()


def test_a_slot_holds_no_copy_of_the_models_own_table_and_one_of_a_tied_one():
    model = tiny_checkpoint()[1]
    for vmfb in (tiny_bundle(), exported(target="cpu", weights="q8")):
        assert count_tables(vmfb, model, KINDS["lora_head"]) == 0
        assert count_tables(vmfb, model, KINDS["base_head"]) == 1
    tied = Kind(KINDS["saved_tied"].settings | {"target_modules": ["k_proj"]})
    assert count_tables(bundle("llama"), saved("llama")[1], tied) == 1
