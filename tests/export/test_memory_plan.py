"""A plan from a config alone gives the sizes of the bundle that an export then writes."""

import json
import logging
import shutil
from functools import partial

import pytest

from sharkrun import Engine, SharkrunError
from sharkrun.bundle.files import WEIGHTS, Bundle
from sharkrun.cli import plan as command
from sharkrun.export import pipeline
from sharkrun.export.checkpoint import preview
from sharkrun.export.checkpoint.quantised.schemes import split_config
from sharkrun.export.memory_plan import plan_memory
from sharkrun.export.options import ExportOptions
from sharkrun.export.source import outline
from sharkrun.export.weights.archive import mapped
from sharkrun.runtime.kv_cache import sizing
from sharkrun.system import host
from tests.export.checkpoint.gguf_families import CASES, write_case
from tests.export.checkpoint.hub_server import MODEL
from tests.export.checkpoint.quantised_files import write_model
from tests.export.checkpoint.test_checkpoints import hub  # noqa: F401 (a fixture)
from tests.export.checkpoint.test_quantised import MAKERS, random_llama
from tests.export.comparisons import uncompiled
from tests.families import FAMILIES, saved
from tests.support import tiny_bundle, tiny_checkpoint

GIB = 2**30
LLAMA_3_8B = (
    {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
    | {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
    | {"max_position_embeddings": 8192, "rope_theta": 5e5, "torch_dtype": "bfloat16"}
)


def cases(names, usual):
    return [pytest.param(each, marks=[] if each in usual else pytest.mark.slow) for each in names]


def with_config(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def compare(tmp_path, folder, **options):
    """Plans from a copy of the config, and exports the folder."""
    bare = tmp_path / "bare"
    bare.mkdir()
    shutil.copy(f"{folder}/config.json", bare)
    plan = plan_memory(ExportOptions(str(bare), "cpu", kv="f32", **options), GIB)
    manifest = uncompiled(folder, vmfb=tmp_path / "m.vmfb", **options)
    # The file also has an index and padding, which only a tiny model would notice.
    stored = sum(each.nbytes for each in mapped(tmp_path / f"m{WEIGHTS}").values())
    assert plan.weight_bytes == pytest.approx(stored, rel=0.02)
    assert plan.bytes_per_1000_tokens == 1000 * sizing.page_bytes(manifest) // 16
    assert bool(plan.bytes_per_sequence) == bool(sizing.side_bytes(manifest))
    return plan, manifest


@pytest.mark.parametrize("family", cases(FAMILIES, ["gemma3_text", "qwen3_next", "deepseek_v3"]))
def test_a_family_has_the_planned_sizes(tmp_path, family):
    plan, manifest = compare(tmp_path, saved(family)[0], weights="q8")
    if manifest.has_state:
        assert plan.bytes_per_sequence == 2 * sizing.side_bytes(manifest)


@pytest.mark.parametrize("options", [{"tensor_parallel": 2}, {"implementation": "transformers"}])
@pytest.mark.slow
def test_a_split_or_traced_model_has_the_planned_sizes(tmp_path, options):
    compare(tmp_path, saved("llama")[0], **options)


@pytest.mark.parametrize("scheme", cases(MAKERS, ["fp8-block", "awq", "gptq", "NVFP4"]))
def test_a_quantised_checkpoint_has_the_planned_sizes(tmp_path, scheme):
    model = random_llama()
    model.config.dtype = "bfloat16"
    compare(tmp_path, write_model(tmp_path, model, MAKERS[scheme][0]()))


def test_a_folders_own_tensors_overrule_its_config(tmp_path):
    folder = write_model(tmp_path, random_llama(), MAKERS["awq"][0]())
    config = json.loads((tmp_path / "config.json").read_text())
    with_config(tmp_path, config | {"dtype": "float32"})
    assert plan_memory(ExportOptions(folder, "cpu")).weights == "bf16"


@pytest.mark.parametrize(
    ("pattern", "skipped"),
    [
        ("gate", {"gate"}),
        ("model.language_model.layers.1.mlp", {"gate", "gate_proj"}),
        ("model.layers.*.self_attn", {"q_proj"}),
        ("model.layers.10", set()),
        ("re:.*mlp.gate$", {"gate"}),
        (r"re:model\.layers\.\d+\.(self_attn|mlp\.gate_).*", {"q_proj", "gate_proj"}),
        ("re:(.*)*(.*)*(.*)*x", set()),
    ],
)
def test_the_layers_that_a_config_leaves_alone(pattern, skipped):
    config = {"quantization_config": {"quant_method": "awq", "modules_to_not_convert": [pattern]}}
    expected = split_config(config, {})[1].expected
    layers = [f"model.layers.1.{end}" for end in ("mlp.gate", "mlp.gate_proj", "self_attn.q_proj")]
    assert {each.split(".")[-1] for each in layers if not expected.format(each, 256)} == skipped


def test_a_published_model_has_its_known_sizes_and_advice_that_holds(tmp_path):
    options = partial(ExportOptions, with_config(tmp_path, LLAMA_3_8B), "cuda:sm_90")
    plan = plan_memory(options(), 12 * GIB)
    assert plan.weight_bytes == pytest.approx(2 * 8_030_261_248, rel=0.001)
    assert plan.bytes_per_1000_tokens == pytest.approx(1000 * 128 * 1024, rel=0.001)
    assert not plan.fits
    assert plan.advice[0].startswith("It fits with --weights q8,")
    assert plan_memory(options("q8"), 12 * GIB).fits


def test_a_shorter_context_is_offered_and_fits(tmp_path):
    options = partial(ExportOptions, with_config(tmp_path, LLAMA_3_8B | {"num_hidden_layers": 2}))
    needed = plan_memory(options("cpu", max_context=8192), GIB).total_bytes
    plan = plan_memory(options("cpu", max_context=8192), needed - 2**20)
    assert not plan.fits
    assert 8000 < plan.most_tokens < 8192
    assert f"--max-context {plan.most_tokens} " in plan.advice[-1]
    assert plan_memory(options("cpu", max_context=plan.most_tokens), needed - 2**20).fits
    assert plan_memory(options("cpu", max_context=8192), needed).fits


def test_an_engine_allocates_the_planned_cache():
    with Engine.load(tiny_bundle(), host_memory=GIB) as engine:
        status = engine.status()
    manifest = Bundle(tiny_bundle()).manifest
    options = ExportOptions(str(tiny_checkpoint()[0]), "cpu", manifest.weights, manifest.kv)
    # An engine finds the memory that is free once its process has started.
    plan = plan_memory(options, GIB + plan_memory(options).working_bytes)
    assert plan.default_tokens == pytest.approx(status.num_pages * manifest.page_size, rel=0.01)


def test_the_command_prints_a_verdict_and_exits_by_it(tmp_path, capfd):
    model = with_config(tmp_path, LLAMA_3_8B | {"num_hidden_layers": 1})
    assert command.run([model, "--target=cpu", "--memory-gb=8", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["fits"] is True
    assert command.run([model, "--target=cpu", "--memory-gb=0.1"]) == 3
    assert "No setting makes it fit" in capfd.readouterr().out
    for arguments, message in (
        ([model, "--memory-gb=nan"], "--memory-gb"),
        ([model, "--max-context=9000"], "over the model's 8192"),
        (["a.vmfb"], "is a bundle"),
        ([str(tmp_path.parent)], "has no config.json"),
    ):
        with pytest.raises(SharkrunError, match=message):
            command.run([*arguments, "--target=cpu"])


def test_export_warns_before_it_downloads(hub, tmp_path, monkeypatch):  # noqa: F811
    hub.publish(tiny_checkpoint()[0])
    options = ExportOptions(MODEL, "cpu")
    assert plan_memory(options).fits
    assert hub.downloaded == ["config.json"]

    monkeypatch.setattr(host, "free_memory", lambda: 1 << 20)
    warnings = []
    monkeypatch.setattr(logging.getLogger("sharkrun"), "handle", warnings.append)
    hub.faults["safetensors"] = [(403, {})] * 9
    with pytest.raises(SharkrunError, match="cannot be downloaded"):
        pipeline.export(options, tmp_path / "m.vmfb")
    (warning,) = warnings
    assert warning.getMessage().startswith(f"Warning: {MODEL} does not fit")


@pytest.mark.parametrize("case", cases(CASES, ["phi3"]))
def test_a_gguf_file_on_the_hub_is_planned_from_its_header(hub, tmp_path, monkeypatch, case):  # noqa: F811
    path = tmp_path / "published" / "m.gguf"
    path.parent.mkdir()
    write_case(path, case)
    hub.publish(path.parent)
    monkeypatch.setattr(preview, "_HEADER_BYTES", [256 << each for each in range(12)])
    remote, local = (outline(name, ExportOptions()) for name in (f"{MODEL}/m.gguf", str(path)))
    assert (remote.config, remote.weights) == (local.config, local.weights)
    assert not hub.downloaded
    assert 0 < hub.bytes_in_parts < path.stat().st_size / 2
    with pytest.raises(SharkrunError, match=r"has no file other\.gguf"):
        outline(f"{MODEL}/other.gguf", ExportOptions())
