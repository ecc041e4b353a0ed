"""Checks each GPU target's compiled code, which needs no GPU."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from scripts.gpu_check.shapes import REAL, TINY
from sharkrun import SharkrunError
from sharkrun.export.compiler import program, target_names
from sharkrun.export.compiler.compile import compile_module
from sharkrun.export.compiler.target_names import parse_target
from sharkrun.export.compiler.trace import trace
from sharkrun.export.config import Config
from sharkrun.export.kernels.gpu.matrix import INSTRUCTIONS
from sharkrun.export.models import build_model
from sharkrun.export.nn.settings import ExportSettings
from sharkrun.runtime.devices.gpus import Card
from tests.support import needs

PTXAS = next(Path(sys.prefix).glob("lib/*/site-packages/nvidia/cuda_nvcc/bin/ptxas"), None)
EIGHT_BILLION = REAL[1].config | {"num_hidden_layers": 1}
SMALL = TINY.config | {"num_hidden_layers": 1}


def build(name, weights, config, folder, a_layer=7 + 10, others=7 + 8):
    """Compiles a model, and checks its launches and that it updates the cache in place."""
    target = parse_target(name)
    model = build_model(Config(config), ExportSettings(target, weights, "f16", 16, 400))
    source = trace(model, program.entry_points(model), target, "model")
    dumps = [
        f"--iree-hal-dump-executable-{kind}-to={folder}" for kind in ("binaries", "intermediates")
    ]
    assert b"prefill" in compile_module(
        source, target, [*dumps, f"--dump-compilation-phases-to={folder}"]
    )
    stream = next(folder.glob("*.stream.mlir")).read_text()
    plain = a_layer * config["num_hidden_layers"] + others
    # A layer adds four LoRAs and two norms' weights, the embedding one kernel and the head four.
    adapted = plain + 2 * ((4 + 2) * config["num_hidden_layers"] + 1 + 4)
    assert stream.count("stream.cmd.dispatch") == plain + adapted + 2
    assert "stream.cmd.copy" not in stream


@pytest.mark.parametrize(
    ("name", "weights", "operands"),
    [
        ("cuda:sm_90a", "bf16", "bf16"),
        pytest.param("cuda:sm_90a", "q8", "f16", marks=pytest.mark.slow),
        pytest.param("cuda:sm_80", "q8", "f16", marks=pytest.mark.slow),
    ],
)
def test_cuda_uses_tensor_cores_and_copies_and_spills_nothing(name, weights, operands, tmp_path):
    needs(PTXAS, "ptxas")
    build(name, weights, EIGHT_BILLION, tmp_path, a_layer=5 + 14)
    (ptx,) = tmp_path.glob("*.ptx")
    kernels = {text.partition("(")[0]: text for text in ptx.read_text().split(".entry ")[1:]}
    matmuls = [text for name, text in kernels.items() if re.match("qkv|out|gate|down|head", name)]
    attention = [text for name, text in kernels.items() if "Attention" in name]
    # Adapters add two of gate_up, and decode's qkv and head with a norm's gains for each row.
    assert (len(matmuls), len(attention)) == (14, 2)
    for texts, kind in ((matmuls, operands), (attention, "f16")):
        for text in texts:
            assert re.search(rf"mma\S*k16\S*\.f32\.{kind}\.{kind}", text)
            assert "cp.async.cg" in text
    for architecture in ["sm_90a"] if name.endswith("a") else ["sm_80", "sm_90"]:
        command = [PTXAS, "-v", f"-arch={architecture}", ptx, "-o", tmp_path / "out"]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        assert report.count(" 0 bytes spill stores") == len(kernels)


@pytest.mark.parametrize(
    ("name", "instruction"),
    [
        ("hip:mi300x", "v_mfma_f32_16x16x16"),
        pytest.param("hip:gfx1100", "v_wmma_f32_16x16x16", marks=pytest.mark.slow),
        pytest.param("hip:gfx1201", "v_wmma_f32_16x16x16", marks=pytest.mark.slow),
    ],
)
def test_hip_uses_matrix_cores(name, instruction, tmp_path):
    build(name, "bf16", SMALL, tmp_path)
    code = "".join(path.read_text() for path in tmp_path.glob("*.rocmasm"))
    assert f"{instruction}_f16" in code and f"{instruction}_bf16" in code
    assert set(re.findall(r"vgpr_spill_count: +(\d+)", code)) == {"0"}


@pytest.mark.parametrize(
    "name",
    ["metal", *(pytest.param(n, marks=pytest.mark.slow) for n in ("vulkan", "t4"))],
)
def test_a_target_with_no_matrix_instruction_compiles(name, tmp_path):
    build(name, "bf16", SMALL, tmp_path)


@pytest.mark.parametrize("name", INSTRUCTIONS)
def test_a_fragment_layout_covers_each_matrix(name):
    layout = INSTRUCTIONS[name]
    for place, count, shape in (
        (layout.a, layout.num_words * layout.num_rows, (16, 8)),
        (layout.b, layout.num_words, (layout.columns, 8)),
        (layout.c, layout.num_sums, (16, layout.columns)),
    ):
        seen = {place(lane, register) for lane in range(layout.wave) for register in range(count)}
        assert seen == {(i, j) for i in range(shape[0]) for j in range(shape[1])}


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("cuda", "cuda:sm_80"),
        ("cuda:sm_90", "cuda:sm_90"),
        ("cuda:H100", "cuda:sm_90a"),
        ("h100", "cuda:sm_90a"),
        ("cuda:RTX 4090", "cuda:sm_89"),
        ("hip", "hip:gfx942"),
        ("mi300x", "hip:gfx942"),
        ("hip:gfx1100", "hip:gfx1100"),
        ("vulkan:rdna3", "vulkan:generic"),
        ("RX 6800", "vulkan:generic"),
        ("metal", "metal:generic"),
    ],
)
def test_names_that_people_type(typed, meant):
    assert str(parse_target(typed, find=list)) == meant


@pytest.mark.parametrize("family", ["cuda", "hip"])
def test_the_compiler_knows_every_architecture_that_is_offered(family):
    for architecture in set(target_names._GPUS[family].values()):
        assert compile_module(
            b"util.func @f() { util.return }", parse_target(f"{family}:{architecture}")
        )


def test_an_unknown_architecture_lists_the_choices():
    with pytest.raises(SharkrunError, match=r"unknown cuda target 'sm_1'.*sm_90.*h100"):
        parse_target("cuda:sm_1")


@pytest.mark.parametrize(
    ("family", "description", "meant"),
    [
        ("cuda", "\n- gpu-compute-capability: 9.0\n- driver-max-cuda-version: 13.0", "cuda:sm_90a"),
        ("hip", "\n- gpu-compute-capability: 9.4\n- gpu-arch-name: gfx90a:sramecc+", "hip:gfx90a"),
        ("vulkan", "name: A card\ntype: discrete-gpu", "vulkan:generic"),
    ],
)
def test_auto_reads_the_architecture_from_the_drivers_description(family, description, meant):
    card = Card(family, 0, "A card", "", description)
    assert (
        str(parse_target("auto", lambda: [card]))
        == str(parse_target(family, lambda: [card]))
        == meant
    )
    assert card.runs(meant.partition(":")[2]) and not card.shares_host_memory
    assert card.runs("gfx942" if family == "hip" else "sm_120") == (family != "hip")
    assert parse_target("auto", list).family == "cpu"


@pytest.mark.parametrize(("capability", "best"), [("8.9", "sm_89"), ("10.0", "sm_100")])
def test_only_hopper_runs_its_own_instructions(capability, best):
    card = Card("cuda", 0, "A card", "", f"- gpu-compute-capability: {capability}")
    assert card.runs("sm_90") and not card.runs("sm_90a")
    assert parse_target("auto", lambda: [card]).variant == best
