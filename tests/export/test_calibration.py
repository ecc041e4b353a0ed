"""Rounding to 4 bits with calibration. Nothing is compiled: the ops' torch definitions run."""

import pytest
import tokenizers
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file

from sharkrun import SharkrunError
from sharkrun.bundle.files import WEIGHTS, sibling
from sharkrun.export.assemble import assemble
from sharkrun.export.calibration import forward, samples
from sharkrun.export.calibration.correction import corrected
from sharkrun.export.compiler.targets import Target
from sharkrun.export.config import Config
from sharkrun.export.known_answer import run_eagerly
from sharkrun.export.models import build_model
from sharkrun.export.nn.settings import ExportSettings
from sharkrun.export.options import ExportOptions, read_recipe
from sharkrun.export.rebuild import from_bundle
from sharkrun.export.source import from_checkpoint
from sharkrun.export.weights import gptq
from sharkrun.export.weights.archive import mapped
from sharkrun.export.weights.tables import CODES, IQ4NL
from tests.export.checkpoint.gguf_files import random_model, write_gguf
from tests.support import ROOT, tiny_checkpoint

CPU = Target("cpu", "portable")
HELD_OUT = (ROOT / "docs/glossary.md").read_text()[:2000]


def test_each_weight_goes_to_its_nearest_code():
    scaled = torch.linspace(-140, 140, 2801) + 0.01
    codes = torch.tensor(CODES).float()
    nearest = codes[(scaled[:, None] - codes).abs().argmin(1)]
    assert torch.equal(IQ4NL().nearest_codes(scaled.clone()), nearest)


@pytest.mark.parametrize("max_inputs", [2048, 96])
def test_guided_rounding_halves_the_error_of_outputs(monkeypatch, max_inputs):
    monkeypatch.setattr(gptq, "_MAX_INPUTS", max_inputs)
    monkeypatch.setattr(gptq, "_MAX_OUTPUTS", 30)
    torch.manual_seed(0)
    seen, unseen = (torch.randn(2000, 20) @ torch.randn(20, 150) + torch.randn(2000, 150)).chunk(2)
    weight = torch.randn(40, 150)
    weight[0] = 0
    guided = gptq.GuidedRounding(IQ4NL(), seen)(weight).float()[:, :150]
    plain = IQ4NL().quantise(torch.nn.functional.pad(weight, (0, 10))).float()[:, :150]
    guided_error, plain_error = ((unseen @ (w - weight).T).square().mean() for w in (guided, plain))
    assert guided_error < plain_error / 2
    assert not guided[0].any()


@pytest.mark.parametrize("value", [0, 1, 3e38, torch.inf])
def test_inputs_that_say_nothing_leave_the_weights_close(value):
    torch.manual_seed(0)
    weight = torch.randn(8, 64)
    rounded = gptq.GuidedRounding(IQ4NL(), torch.full((1, 64), float(value)))(weight).float()
    assert (rounded - weight).std() < 0.1


@pytest.mark.parametrize("num_tokens", [40, 400])
def test_a_correction_halves_an_earlier_error_on_other_inputs(num_tokens):
    torch.manual_seed(0)
    inputs = torch.randn(num_tokens + 200, 8) @ torch.randn(8, 64)
    weight = torch.randn(30, 64)
    targets = inputs @ (weight + torch.randn(30, 64) / 10).T
    changed = corrected(weight, inputs[200:], targets[200:])
    after, before = ((inputs[:200] @ w.T - targets[:200]).std() for w in (changed, weight))
    assert after < before / 2


@pytest.mark.parametrize("value", [0, 3e38, torch.inf, torch.nan])
def test_inputs_that_say_nothing_correct_nothing(value):
    weight = torch.ones(8, 64)
    changed = corrected(weight, torch.full((3, 64), float(value)), torch.ones(3, 8))
    assert torch.equal(changed, weight)


def written(folder, source, target=CPU):
    """Writes a bundle's weights, and returns its manifest and the model with those weights."""
    folder.mkdir()
    vmfb = folder / "model.vmfb"
    manifest = assemble(vmfb, source, target, lambda model: b"", lambda *_: None)
    settings = ExportSettings(
        target, manifest.weights, "f16", 16, manifest.max_context, manifest.layer_formats
    )
    model = build_model(Config(manifest.config), settings)
    weights = mapped(sibling(vmfb, WEIGHTS))
    model.load_weights({name: tensor.clone() for name, tensor in weights.items()})
    return manifest, model


def divergence(model, reference):
    tokens = list(HELD_OUT.encode())
    sequences = [tokens[start : start + 200] for start in range(0, 1000, 200)]
    want, got = (run_eagerly(each, sequences).log_softmax(-1) for each in (reference, model))
    return (want.exp() * (want - got)).sum(-1).mean()


@pytest.mark.parametrize(
    ("family", "target"),
    [("llama", Target("cpu", "portable", 2)), ("mixtral", Target("vulkan", "generic"))],
)
def test_a_calibrated_model_is_closer_to_the_original(tmp_path, family, target):
    path = str(write_gguf(tmp_path / "model.gguf", correlated_state(tmp_path, family), family))
    options = ExportOptions(weights="q4", tensor_parallel=target.num_devices)
    _, exact = written(tmp_path / "f32", from_checkpoint(path, ExportOptions(weights="f32")))
    source = from_checkpoint(path, options)
    manifest, calibrated = written(tmp_path / "calibrated", source, target)
    source.calibration.clear()
    _, plain = written(tmp_path / "plain", source, target)
    assert divergence(calibrated, exact) < divergence(plain, exact)
    assert (manifest.weights, {*manifest.layer_formats.values()}) == ("q4", {"iq4_nl"})

    vmfb = str(tmp_path / "calibrated/model.vmfb")
    rebuilt, _ = written(tmp_path / "rebuilt", from_bundle(vmfb, ExportOptions()), target)
    assert rebuilt.files[WEIGHTS] == manifest.files[WEIGHTS]
    with pytest.raises(SharkrunError, match="this export does none"):
        from_bundle(vmfb, ExportOptions(calibration="text.txt"))


def test_corrections_bring_a_model_closer_still(tmp_path, monkeypatch):
    path = str(write_gguf(tmp_path / "model.gguf", correlated_state(tmp_path, "llama"), "llama"))
    _, exact = written(tmp_path / "f32", from_checkpoint(path, ExportOptions(weights="f32")))
    source = from_checkpoint(path, ExportOptions(weights="q4"))
    _, with_them = written(tmp_path / "with", source)
    monkeypatch.setattr(forward, "corrected", lambda weight, *_: weight)
    _, without = written(tmp_path / "without", source)
    assert divergence(with_them, exact) < 0.95 * divergence(without, exact)  # It has two layers.


def correlated_state(folder, family):
    """A random model's tensors by their names on disk, with embeddings that have much in common."""
    random_model(family).save_pretrained(folder)
    state = load_file(folder / "model.safetensors")
    state["model.embed_tokens.weight"] += torch.randn(512, 4) @ torch.randn(4, 64)
    return state


def test_a_file_of_4_bits_is_not_rounded_again(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", types=lambda name: Type.Q4_0)
    source = from_checkpoint(str(path), ExportOptions(weights="q4"))
    assert not source.calibration
    assert all("kept exactly" in note for note in source.notes)


def calibration_of(file, weights="q4"):
    options = ExportOptions(weights=weights, calibration=file and str(file))
    return from_checkpoint(str(tiny_checkpoint()[0]), options).calibration


def test_a_text_reads_the_same_as_people_save_it(tmp_path):
    (tmp_path / "plain.txt").write_bytes("Grüße,\nworld".encode())
    (tmp_path / "notepad.txt").write_bytes("\ufeffGrüße,\r\nworld\r\n".encode())
    (tmp_path / "recipe.toml").write_text('calibration = "notepad.txt"')
    from_recipe = calibration_of(read_recipe(tmp_path / "recipe.toml").calibration)
    assert from_recipe == calibration_of(tmp_path / "plain.txt") != calibration_of(None)
    assert [*map(len, from_recipe)] == [14]


def test_a_long_text_is_sampled_from_end_to_end(tmp_path):
    (tmp_path / "long.txt").write_text("a" * 500_000 + "b" * 500_000)
    found = calibration_of(tmp_path / "long.txt")
    assert [*map(len, found)] == [samples.MAX_TOKENS] * samples.MAX_SEQUENCES
    assert found[0] != found[-1]


def test_a_tokenizers_own_padding_and_truncation_are_ignored():
    path = tiny_checkpoint()[0] / "tokenizer.json"
    tokenizer = tokenizers.Tokenizer.from_file(str(path))
    want = samples.sequences(None, tokenizer.to_str(), 301)
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=512, direction="left")
    assert samples.sequences(None, tokenizer.to_str(), 301) == want


def test_the_cache_and_the_context_change_no_weight(tmp_path):
    def matrices(name, **options):
        source = from_checkpoint(str(tiny_checkpoint()[0]), ExportOptions(weights="q4", **options))
        _, model = written(tmp_path / name, source)
        return [each for each in model.buffers() if each.dtype == torch.int32]

    usual = matrices("usual")
    assert usual
    assert all(map(torch.equal, usual, matrices("other", kv="q8", page_size=3, max_context=16)))


def test_refusals_name_their_cause(tmp_path):
    (tmp_path / "blank.txt").write_text(" \n")
    with pytest.raises(SharkrunError, match=r"blank\.txt has no text"):
        calibration_of(tmp_path / "blank.txt")
    with pytest.raises(SharkrunError, match=r"absent\.txt"):
        calibration_of(tmp_path / "absent.txt")
    with pytest.raises(SharkrunError, match="give --weights q4"):
        calibration_of(tmp_path / "blank.txt", "q8")
    with pytest.raises(SharkrunError, match="needs a tokenizer"):
        samples.sequences("text.txt", None, 100)
    assert max(map(max, samples.sequences(None, None, 100))) < 100
