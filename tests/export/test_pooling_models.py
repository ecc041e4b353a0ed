"""Embedders and rerankers: each family's torch definition, and how checkpoints are read."""

import json
import shutil

import numpy as np
import pytest
import tokenizers
import torch
from safetensors.torch import load_file, save_file

from sharkrun import SharkrunError
from sharkrun.bundle.files import TOKENIZER, WEIGHTS, sibling
from sharkrun.export.assemble import assemble, resolve_settings
from sharkrun.export.compiler.target_names import parse_target
from sharkrun.export.config import Config
from sharkrun.export.known_answer import run_eagerly
from sharkrun.export.memory_plan import plan_memory
from sharkrun.export.models import build_model
from sharkrun.export.models.pooling import DECODERS, ENCODERS
from sharkrun.export.options import ExportOptions
from sharkrun.export.rebuild import from_bundle
from sharkrun.export.source import from_checkpoint
from sharkrun.export.weights.archive import mapped
from tests.pooling_models import CONFIGS, MAX_LENGTH, TEXTS, Embedder, Reranker, saved, write
from tests.support import edit_json, scratch

TARGET = parse_target("cpu:portable")


def assembled(source):
    """Returns the manifest and the eager model of a bundle that has no compiled module."""
    vmfb = scratch() / "model.vmfb"
    manifest = assemble(vmfb, source, TARGET, lambda _: b"", lambda *_: None)
    model = build_model(Config(source.config), resolve_settings(source, TARGET))
    model.load_weights(mapped(sibling(vmfb, WEIGHTS)))
    return vmfb, manifest, model


def read(folder, **options):
    return from_checkpoint(str(folder), ExportOptions(target=str(TARGET), **options))


def copy_of(kind=Embedder, model_type="bert"):
    return shutil.copytree(saved(kind, model_type).folder, scratch() / "copy")


def test_every_family_has_a_small_model():
    assert CONFIGS.keys() == ENCODERS.keys() | DECODERS.keys()


@pytest.mark.parametrize("model_type", CONFIGS)
def test_an_embedder_matches_transformers(model_type):
    embedder = saved(Embedder, model_type)
    _, manifest, model = assembled(read(embedder.folder))
    got = run_eagerly(model, embedder.tokenizer(TEXTS).input_ids)
    np.testing.assert_allclose(got, [embedder.reference(text) for text in TEXTS], atol=1e-5)
    assert (manifest.task, manifest.max_context, manifest.kv) == ("embed", MAX_LENGTH, "f32")
    assert bool(manifest.paged_buffers) != manifest.is_encoder


@pytest.mark.parametrize("model_type", ["roberta", "mpnet", "distilbert", "modernbert", "qwen3"])
def test_a_classifier_matches_transformers(model_type):
    reranker = saved(Reranker, model_type)
    _, manifest, model = assembled(read(reranker.folder))
    got = run_eagerly(model, reranker.tokenizer(["fish?"] * len(TEXTS), TEXTS).input_ids)
    want = [reranker.reference("fish?", text) for text in TEXTS]
    np.testing.assert_allclose(got.sigmoid()[:, 0], want, atol=1e-5)
    assert manifest.task == "rerank"


def test_q8_rotates_an_encoders_blocks_and_a_rebuild_keeps_everything():
    embedder = saved(Embedder, "mpnet")
    vmfb, old, model = assembled(read(embedder.folder, weights="q8"))
    assert model.model.layers[0].feed_forward.down.segments[0].is_rotated
    (got,) = run_eagerly(model, [embedder.tokenizer(TEXTS[2]).input_ids]).numpy()
    assert got @ embedder.reference(TEXTS[2]) > 0.9999
    _, new, _ = assembled(from_bundle(str(vmfb), ExportOptions()))
    assert (new.pooling, new.known_answer) == (old.pooling, old.known_answer)


@pytest.mark.slow
def test_calibration_rounds_an_encoder_to_four_bits():
    embedder = saved(Embedder, "bert")
    _, _, model = assembled(read(embedder.folder, weights="q4"))
    (got,) = run_eagerly(model, [embedder.tokenizer(TEXTS[2]).input_ids]).numpy()
    assert 0.95 < got @ embedder.reference(TEXTS[2]) < 0.99999


def test_an_old_checkpoint_has_a_vocab_txt_other_names_and_no_modules():
    folder = copy_of()
    pieces = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
    (folder / "vocab.txt").write_text("".join(f"{x}\n" for x in sorted(pieces, key=pieces.get)))
    for name in ("tokenizer.json", "tokenizer_config.json", "modules.json"):
        (folder / name).unlink()
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        name = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
        tensors[f"bert.{name}"] = tensor
    save_file(tensors, folder / "model.safetensors")
    source = read(folder)
    _, manifest, _ = assembled(source)
    assert manifest.pooling.width == 36 and "the mean over the tokens" in manifest.notes[0]
    ids = tokenizers.Tokenizer.from_str(source.texts[TOKENIZER]).encode("A Shark!").ids
    assert ids == saved(Embedder, "bert").tokenizer("A Shark!").input_ids


def test_a_dense_layer_may_be_a_pickle_and_the_module_may_lower_the_case():
    folder = copy_of()
    weights = folder / "2_Dense/model.safetensors"
    torch.save(load_file(weights), weights.with_name("pytorch_model.bin"))
    weights.unlink()
    edit_json(folder / "tokenizer.json", normalizer=None)
    edit_json(folder / "sentence_bert_config.json", do_lower_case=True)
    source = read(folder)
    ids = tokenizers.Tokenizer.from_str(source.texts[TOKENIZER]).encode("A Shark").ids
    got = run_eagerly(assembled(source)[2], [ids])
    np.testing.assert_allclose(got[0], saved(Embedder, "bert").reference("a shark"), atol=1e-5)


def test_plan_counts_no_cache_for_an_encoder():
    options = ExportOptions(str(saved(Embedder, "bert").folder), "cpu")
    plan = plan_memory(options, 1 << 30)
    assert (plan.fits, plan.bytes_per_1000_tokens, plan.advice) == (True, 0, ())
    assert plan_memory(options, 1 << 20).fits is False


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ("config.json", {"model_type": "t5"}, "embedders and rerankers may be bert"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "unknown pooling mode"),
        ("2_Dense/config.json", {"activation_function": "os.system"}, "unknown activation"),
        ("2_Dense/config.json", {"in_features": 36}, "inputs must be 72"),
        ("2_Dense/config.json", {"use_residual": True}, "use_residual"),
        ("sentence_bert_config.json", {"max_seq_length": "long"}, "max_seq_length"),
        ("sentence_bert_config.json", {"query_length": 32}, "query_length"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "model_type"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, "default_prompt_name"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(file, changes, message):
    folder = copy_of()
    edit_json(folder / file, **changes)
    with pytest.raises(SharkrunError, match=message):
        read(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"type": "sentence_transformers.models.LSTM"}, "Pooling, LSTM, Normalize"),
        ({"type": "own.Dense"}, "one of sentence-transformers' own"),
        ({"path": "../elsewhere"}, "a folder's name"),
    ],
)
def test_an_unknown_module_is_refused(changes, message):
    folder = copy_of()
    modules = json.loads((folder / "modules.json").read_text())
    modules[2] |= changes
    write(folder / "modules.json", modules)
    with pytest.raises(SharkrunError, match=message):
        read(folder)


def test_what_cannot_be_exported_is_refused():
    causal = copy_of(Embedder, "qwen3")
    edit_json(causal / "1_Pooling/config.json", pooling_mode="mean")
    labels = copy_of(Reranker, "roberta")
    edit_json(labels / "config.json", id2label={"0": "no", "1": "yes"})
    tagger = copy_of(Reranker, "roberta")
    edit_json(tagger / "config.json", architectures=["RobertaForTokenClassification"])
    for folder, options, message in [
        (causal, {}, "lasttoken in a causal model"),
        (labels, {}, "2 labels: a reranker has one"),
        (tagger, {}, "neither an embedder nor a reranker"),
        (copy_of(), {"tensor_parallel": 2}, "cannot split an embedder"),
        (copy_of(), {"implementation": "transformers"}, "only models that generate"),
    ]:
        with pytest.raises(SharkrunError, match=message):
            read(folder, **options)
