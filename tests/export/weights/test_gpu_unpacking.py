"""Counts the PTX instructions that turn each format's words into matrix operands."""

import re

from sharkrun.export.compiler.compile import compile_module
from sharkrun.export.compiler.target_names import parse_target
from sharkrun.export.kernels.dsl.dispatch import TensorType
from sharkrun.export.kernels.gpu.matrix import MatrixUnit
from sharkrun.export.kernels.gpu.workgroup import GpuWorkgroup
from sharkrun.export.weights.base import RUN
from sharkrun.export.weights.registry import get_format

# For each weight, leaving out loads, stores, moves and address arithmetic.
MOST_INSTRUCTIONS = {
    "q8": 1.6,
    "q4": 1.7,
    "int4_g128_f16_zp": 1.8,
    "q4_k": 2.0,
    "fp8_g128_f32": 2.2,
    "mxfp4": 2.6,
    "q6_k": 2.8,
    "iq4_nl": 3.3,  # ptxas then joins each of its additions with a subtraction.
}


def unpacking_kernel(name, target):
    format = get_format(name)
    workgroup = GpuWorkgroup(name, target, 64)
    words = workgroup.kernel.argument(TensorType((1024,), "i32"))
    out = workgroup.kernel.result((1024,), "i32")
    workgroup.grid(1)
    loaded = [words[workgroup.thread + 64 * at] for at in range(format.gpu_run_words)]
    for at, word in enumerate(format.gpu_operands(MatrixUnit(workgroup, "f16"), loaded)):
        out[workgroup.thread + 64 * at] = word
    return workgroup.kernel.mlir().replace("util.func private", "util.func public")


def compile_all(name, folder):
    target = parse_target(name)
    source = "".join(unpacking_kernel(each, target) for each in MOST_INSTRUCTIONS)
    dumps = [
        f"--iree-hal-dump-executable-{kind}-to={folder}" for kind in ("binaries", "intermediates")
    ]
    compile_module(source.encode(), target, ["--iree-input-type=none", *dumps])


def test_cuda_unpacks_a_weight_in_few_instructions(tmp_path):
    compile_all("cuda:sm_80", tmp_path)
    (ptx,) = tmp_path.glob("*.ptx")
    counts = {}
    for text in ptx.read_text().split(".entry ")[1:]:
        opcodes = re.findall(r"^\s+([a-z][\w.]+)\s", text, re.MULTILINE)
        counted = [each for each in opcodes if not re.match(r"ld|st|mov|cvta|.*(64|wide)", each)]
        counts[text.partition("_kernel")[0]] = len(counted) / RUN
    assert counts.keys() == MOST_INSTRUCTIONS.keys()
    assert all(1 <= counts[name] <= most for name, most in MOST_INSTRUCTIONS.items()), counts


def test_hip_scales_integers_in_pairs(tmp_path):
    compile_all("hip:gfx942", tmp_path)
    code = "".join(path.read_text() for path in tmp_path.glob("*.rocmasm"))
    assert code.count("v_pk_mul_f16") >= 4 * RUN // 2
    assert code.count("v_pk_fma_f16") >= RUN // 2
