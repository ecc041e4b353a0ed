"""`Engine.load` of a checkpoint, `export_model` and `detokenize`."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields

import pytest

from sharkrun import Engine, Sampling, SharkrunError
from sharkrun.bundle_cache import models, store
from sharkrun.export import export_model
from sharkrun.export.api import ExportKeywords
from sharkrun.export.compiler.target_names import parse_target
from sharkrun.export.options import DEFAULTS, ExportOptions
from tests.support import (
    copy_bundle,
    save_tiny,
    sharkrun,
    tiny_bundle,
    tiny_checkpoint,
    with_template,
)

OPTIONS = {"target": "cpu", "weights": "f32", "kv": "f32"}
SAMPLING = Sampling(max_tokens=8, logprobs=0)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARKRUN_CACHE", str(tmp_path / "cache"))


def answer(model, **options):
    with Engine.load(model, **options) as engine:
        return engine.generate("Hello", SAMPLING)


def put_in_cache(model):
    options = ExportOptions(model, str(parse_target("cpu")), "f32", "f32").over(DEFAULTS)
    name = store.name_for(model, models._fingerprint(options))
    store.folder().mkdir(parents=True)
    copy_bundle(tiny_bundle(), store.vmfb_of(name))
    return name


def test_a_cached_bundle_is_found_by_name_and_held_until_the_close(tmp_path):
    name = put_in_cache("owner/model")
    recipe = tmp_path / "recipe.toml"
    recipe.write_text('weights = "q8"\nkv = "f32"')
    with Engine.load("owner/model", target="cpu", weights="f32", recipe=recipe, pages=3) as engine:
        assert engine.capacity == 48
        assert not store.remove(name)
    with pytest.raises(SharkrunError, match="adapter"):
        Engine.load("owner/model", **OPTIONS, lora={"a": tmp_path / "no-adapter"})
    assert store.remove(name)


def test_a_failed_export_raises_its_reason_on_any_thread(tmp_path, capfd):
    (tmp_path / "model.gguf").write_bytes(b"This is not a model. " * 9)
    with ThreadPoolExecutor() as pool, pytest.raises(SharkrunError, match=r"model\.gguf.*GGUF"):
        pool.submit(Engine.load, tmp_path / "model.gguf", target="cpu").result()
    assert "error" not in capfd.readouterr().err
    assert store.stored() == []


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("a.vmfb", {"weights": "q8"}, "weights is fixed at export"),
        ("owner/a", {"weight": "q8"}, "did you mean 'weights'"),
        ("owner/a", {"thread": 1}, "did you mean 'threads'"),
        ("owner/a", {"weights": "q9"}, "weights must be one of"),
        ("owner/a", {"threads": 0}, "threads must be"),
        ("", {}, "model must be a name"),
        (None, {}, "the model must be a .vmfb file, a hub name"),
    ],
)
def test_bad_arguments_are_refused_before_any_export(model, options, message):
    with pytest.raises(SharkrunError, match=message):
        Engine.load(model, **options)
    assert not store.folder().exists()


def test_the_keywords_are_the_export_flags():
    names = {each.name for each in fields(ExportOptions)}
    assert set(ExportKeywords.__annotations__) == names - {"model"} | {"recipe"}


def test_loading_by_name_and_importing_export_model_need_no_torch():
    put_in_cache("owner/model")
    code = f"""
import sys, sharkrun
from sharkrun.export import export_model
sharkrun.Engine.load("owner/model", **{OPTIONS}).classify("a", ["b", "c"])
assert not {{"torch", "transformers", "iree.compiler"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_python_and_the_command_line_share_an_export():
    folder, _ = tiny_checkpoint()
    results = answer(folder, **OPTIONS)
    assert results == answer(tiny_bundle())
    flags = [f"--{name}={value}" for name, value in OPTIONS.items()]
    ran = sharkrun("--model", folder, *flags, "--prompt=Hello", "--max-tokens=8")
    assert (ran.stdout, ran.stderr) == (results[0].text + "\n", "")
    assert len(store.stored()) == 1


@pytest.mark.slow
def test_a_model_in_memory_is_exported_with_its_changes_and_its_tokenizer(tmp_path):
    import transformers

    folder = tmp_path / "checkpoint"
    model = save_tiny(folder)
    model.lm_head.weight.data *= -1
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    vmfb = export_model(model, tmp_path / "new/m.vmfb", tokenizer, **OPTIONS)
    assert all(path.name.startswith("m.") for path in vmfb.parent.iterdir())
    (result,) = answer(vmfb)
    prompt = tokenizer("[Hello]", return_tensors="pt").input_ids
    want = model.generate(prompt, max_new_tokens=8, do_sample=False)[0].tolist()
    assert result.prompt_token_ids + result.choices[0].token_ids == want


def test_a_model_with_code_of_its_own_is_refused(tmp_path):
    import torch

    class Doubled(torch.nn.Module):
        def forward(self, x):
            return 2 * x

    def refused(model, message, *more, **options):
        with pytest.raises(SharkrunError, match=message):
            export_model(model, tmp_path / "out/m.vmfb", *more, **options)

    model = save_tiny(tmp_path)
    refused(model, "tokenizer must be", "owner/a")
    refused(model, "did you mean 'weights'", weight="q8")
    refused(tmp_path, "brings its own tokenizer", object())
    refused(torch.nn.Linear(2, 2), "not a Linear")
    mlp = model.model.layers[1].mlp
    with mlp.register_forward_hook(lambda *_: None):
        refused(model, "model.layers.1.mlp runs .*lambda")
    mlp.act_fn = Doubled()
    refused(model, "mlp.act_fn runs .*Doubled")
    mlp.forward = lambda x: x
    refused(model, "mlp runs .*lambda")
    assert not (tmp_path / "out").exists()


def test_detokenize_undoes_tokenize():
    with Engine.load(with_template(tiny_bundle(), "", ["<end>"], special=True)) as engine:
        tokens = engine.tokenize("Tromsø<end>", raw=True)
        assert engine.detokenize(tokens) == "Tromsø<end>"
        assert engine.detokenize(tokens, skip_special_tokens=True) == "Tromsø"
        for bad, message in (
            ([301], "outside the vocabulary"),
            ("a", "a list"),
            ([0.5], "integer"),
        ):
            with pytest.raises(SharkrunError, match=message):
                engine.detokenize(bad)
