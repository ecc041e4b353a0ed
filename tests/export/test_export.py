import json
import os
import re
import shutil
import signal
import subprocess

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from sharkrun import Engine, Sampling, SharkrunError
from sharkrun.bundle.files import Bundle
from sharkrun.export import ops
from sharkrun.export.compiler import program
from sharkrun.export.compiler.compile import compile_module
from sharkrun.export.compiler.target_names import parse_target
from sharkrun.export.compiler.trace import trace
from sharkrun.export.config import Config
from sharkrun.export.kernels.dsl.dispatch import TensorType
from sharkrun.export.models import build_model
from sharkrun.export.models.rope_scaling import read_rope
from sharkrun.export.nn.settings import ExportSettings
from sharkrun.export.options import ExportOptions, read_recipe
from sharkrun.export.pipeline import export
from sharkrun.export.weights.packing import Matrix
from sharkrun.runtime.devices.device import Device
from tests.export.kernels.cases import cases
from tests.export.kernels.checks import on_device
from tests.export.kernels.harness import entry_point
from tests.support import (
    ROOT,
    TINY,
    command,
    copy_bundle,
    edit_json,
    reference_logprobs,
    save_tiny,
    tiny_bundle,
    tiny_checkpoint,
)

CONFIG = Config(TINY | {"model_type": "llama", "rope_theta": 1e4})


@pytest.fixture
def checkpoint(tmp_path):
    return shutil.copytree(tiny_checkpoint()[0], tmp_path / "checkpoint")


def refusal(folder, **options):
    out = folder.parent / "out"
    with pytest.raises(SharkrunError) as caught:
        export(ExportOptions(str(folder), **options), out / "m.vmfb")
    assert list(out.iterdir()) == []
    return str(caught.value)


def traced(target, weights="q8", config=CONFIG):
    model = build_model(config, ExportSettings(target, weights, "f16", 16, 400))
    return trace(model, program.entry_points(model), target, "tiny")


def test_a_cpu_takes_six_or_seven_dispatches_a_layer_and_no_copy():
    target = parse_target("cpu")
    stream = compile_module(traced(target), target, ["--compile-to=stream"]).decode()
    layers = TINY["num_hidden_layers"]
    plain = (6 + 7) * layers + 2 * 5
    # A layer adds four LoRAs and two norms' weights, the embedding one kernel and the head four.
    adapted = plain + 2 * ((4 + 2) * layers + 1 + 4)
    assert stream.count("stream.cmd.dispatch") == plain + adapted + 2
    assert "stream.cmd.copy" not in stream


def test_plain_torch_ops_compile_between_fused_ones():
    def forward(_, tensors):
        return ops.Take()(torch.nn.functional.softplus(tensors[0]), tensors[1]) * 2

    target = parse_target("cpu")
    kinds = [TensorType((None, 5), "f32"), TensorType((None, 12), "i32")]
    source = trace(
        torch.nn.Module(), {"f": program.EntryPoint(forward, kinds, "decode")}, target, "m"
    )
    given = torch.randn(3, 5), torch.tensor([[2] * 12, [0] * 12], dtype=torch.int32)
    call = on_device(Device("local-task"), compile_module(source, target))
    want = forward(None, given)
    torch.testing.assert_close(call("f", given, [want])[0], want)


@pytest.mark.parametrize(
    ("name", "instruction"),
    [
        ("avx2", r"vpmaddwd.*ymm[^!]*vpmaddubsw.*ymm"),
        ("avx512", r"vpmaddwd.*zmm[^!]*vpmaddubsw.*zmm"),
        ("avx512vnni", r"vpdpbusd.*zmm"),
        ("avxvnni", r"vpdpbusd.*ymm"),
        ("avx512bf16", r"vdpbf16ps.*zmm"),
        ("amx", r"tdpbssd[^!]*tdpbf16ps"),
        ("dotprod", r"sdot\s+v"),
        ("i8mm", r"smmla\s+v"),
        ("neon", r"smlal2?\s+v"),
    ],
)
def test_each_instruction_set_uses_its_own_multiply(name, instruction, tmp_path):
    target = parse_target(f"cpu:{name}")
    second = "project_bf16" if target.isa.bf16_dot else "project_q4_deep"
    entries = {case: entry_point(cases("cpu")[case]) for case in ("project_q8_odd", second)}
    source = trace(torch.nn.Module(), entries, target, "products")
    compile_module(source, target, [f"--iree-hal-dump-executable-intermediates-to={tmp_path}"])
    assert re.search(instruction, "".join(path.read_text() for path in tmp_path.glob("*.s")))


@pytest.mark.parametrize(("gated", "inputs"), [(False, 45), (True, 45), (False, 32)])
@pytest.mark.parametrize(
    ("kind", "error"), [("f32", 0), ("bf16", 0), ("f16", 0), ("q8", 0.004), ("q4", 0.2)]
)
def test_packing_round_trips_in_either_order(kind, error, gated, inputs):
    torch.manual_seed(0)
    weight = torch.randint(-128, 129, (2 * 1043 if gated else 1043, inputs)) / 128
    cpu, gpu = (Matrix(1043, inputs, kind, gated, order) for order in ("cpu", "gpu"))
    for matrix, other in ((cpu, gpu), (gpu, cpu)):
        got = matrix.multiply(torch.eye(inputs), matrix.pack(weight)).T
        assert (got - weight).abs().max() <= error
        assert torch.equal(matrix.reorder(other.pack(weight), other.order), matrix.pack(weight))


LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"rope_type": "llama3", "original_max_position_embeddings": 256}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0}
YARN |= {"original_max_position_embeddings": 2048}


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_theta": 5e5, "rope_scaling": None},
        {"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_theta": 5e5, "rope_scaling": LLAMA3},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 777.0}},
        {"rope_theta": 1e6, "rope_scaling": {"type": "yarn", "factor": 4.0}},
        {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7, "truncate": False}},
        {"rope_parameters": YARN | {"attention_factor": 1.3, "beta_fast": 8, "beta_slow": 2}},
    ],
)
def test_rotary_angles_match_transformers_at_long_positions(settings):
    got = read_rope(Config(TINY | settings), 24).angles(30_000)
    theirs = LlamaRotaryEmbedding(
        transformers.LlamaConfig(**TINY, **json.loads(json.dumps(settings)))
    )
    cos, sin = theirs(torch.zeros(1), torch.arange(30_000)[None])
    torch.testing.assert_close(got, torch.cat([cos[0, :, :12], sin[0, :, :12]], 1))


def test_yarns_attn_factor_scales_the_gain_and_says_so():
    config = Config(TINY | {"rope_parameters": YARN | {"attn_factor": 0.5}})
    usual = read_rope(Config(TINY | {"rope_parameters": YARN}), 24).angles(50)
    torch.testing.assert_close(read_rope(config, 24).angles(50), usual / 2)
    assert "attn_factor" in config.notes[0]


def test_a_tied_f16_model_with_a_derived_head_size_and_no_tokenizer(tmp_path):
    changes = {"tie_word_embeddings": True, "hidden_act": "gelu_pytorch_tanh", "head_dim": 18}
    model = save_tiny(tmp_path, **changes).half()
    for path in tmp_path.iterdir():
        path.unlink()
    model.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", head_dim=None)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    manifest = export(ExportOptions(str(tmp_path), kv="f32"), tmp_path / "m.vmfb")
    assert manifest.weights == "f16"
    with Engine.load(tmp_path / "m.vmfb") as engine:
        (choice,) = engine.generate([[1, 2, 3]], Sampling(max_tokens=9, logprobs=0))[0].choices
        with pytest.raises(SharkrunError, match="no tokenizer"):
            engine.generate(["text"])
    want = reference_logprobs(model, [1, 2, 3], choice.token_ids).max(-1).values
    assert choice.logprobs == pytest.approx(want.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "shark"}, "no causal language model that transformers"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "unsupported architecture"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"rope_parameters": {"rope_type": "wavy", "rope_theta": 1e4}}, "not 'wavy'"),
        ({"rope_parameters": None}, "does not give rope_theta"),
        ({"hidden_act": "wavy"}, "hidden_act"),
        ({"hidden_size": "72"}, "hidden_size must be an integer"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"num_key_value_heads": 3}, "cannot share"),
        ({"vocab_size": 300}, "has shape (301, 72), but config.json implies (300, 72)"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(checkpoint, changes, message):
    edit_json(checkpoint / "config.json", **changes)
    assert message in refusal(checkpoint)


def test_damaged_checkpoints_are_refused(checkpoint):
    assert "over the model's 400" in refusal(checkpoint, max_context=401)
    shard = min(checkpoint.glob("*.safetensors"))
    save_file({name: each * torch.nan for name, each in load_file(shard).items()}, shard)
    assert "NaN" in refusal(checkpoint)
    os.truncate(shard, 2000)
    assert "truncated" in refusal(checkpoint)
    shard.unlink()
    assert f"{shard.name} is missing" in refusal(checkpoint)
    edit_json(checkpoint / "model.safetensors.index.json", weight_map={"a": "../../x"})
    assert "same folder" in refusal(checkpoint)


def test_weights_too_large_for_q8_are_refused():
    with pytest.raises(SharkrunError, match="too large for q8"):
        Matrix(1, 1, "q8").pack(torch.tensor([[1e8]]))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_export_leaves_the_older_bundle_whole(tmp_path, number):
    vmfb = copy_bundle(tiny_bundle(), tmp_path / "m.vmfb")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    arguments = command("export", tiny_checkpoint()[0], "-o", vmfb, "--weights", "q8")
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("Tracing"))
        with pytest.raises(SharkrunError, match="another export"):
            export(ExportOptions(str(vmfb)), vmfb)
        process.send_signal(number)
        assert process.stderr.read() == ""
    assert process.returncode in (128 + number, -signal.SIGKILL)
    assert {path: path.read_bytes() for path in before} == before
    if number == signal.SIGKILL:
        export(ExportOptions(str(vmfb)), vmfb)
    assert set(tmp_path.iterdir()) == set(before)
    Bundle(vmfb).verify()


def test_the_projects_recipes_are_valid():
    recipes = [read_recipe(path) for path in (ROOT / "export").glob("*.toml")]
    assert recipes and all(recipe.model for recipe in recipes)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_reads_however_it_was_saved_and_flags_win(tmp_path, encoding):
    (tmp_path / "r.toml").write_bytes('weights = "q8"\r\n\r\npage-size = 8'.encode(encoding))
    options = ExportOptions(page_size=4).over(read_recipe(tmp_path / "r.toml"))
    assert options == ExportOptions(weights="q8", page_size=4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("wieghts = 'q8'", "did you mean 'weights'"),
        ("\nweights = q8", "line 2"),
        ("weights = 'q3'", "one of native, f32, q8, q4"),
        ("page_size = 0", "page_size"),
        ("target = 'tpu'", "unknown target"),
        ("version = 2", "version must be 1"),
        ("a = " + "[" * 5000, "r.toml"),
    ],
)
def test_a_bad_recipe_is_refused(tmp_path, text, message):
    (tmp_path / "r.toml").write_text(text)
    with pytest.raises(SharkrunError, match=message):
        read_recipe(tmp_path / "r.toml")
