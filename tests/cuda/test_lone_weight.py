"""IREE asks in another way for a weight that has an allocation to itself, as a large head may."""

import sys

from sharkrun.export.compiler.compile import compile_module
from sharkrun.export.compiler.program import EntryPoint
from sharkrun.export.compiler.target_names import parse_target
from sharkrun.export.compiler.trace import trace
from sharkrun.export.kernels.dsl.dispatch import TensorType
from sharkrun.export.nn.constant import Constant
from sharkrun.export.nn.settings import ExportSettings
from tests.cuda.emulated import emulate

PROGRAM = """
import pathlib, sys
import iree.runtime as iree, numpy as np
from sharkrun.runtime.devices.copies import Copier
from sharkrun.runtime.devices.device import Device
from sharkrun.runtime.program.module import Module

def main():
    device = Device("cuda://0")
    weights = iree.ParameterIndex()
    weights.add_buffer("lone.value", np.float32([1, 2, 3, 4]))
    module = Module(device, pathlib.Path(sys.argv[1]).read_bytes(), weights)
    (sums,) = module.call("add", [device.upload(np.full((1, 4), 10, np.float32), "f32")], 1)
    print(Copier(device).download(sums, np.float32).tolist())

main()
"""


def test_a_weight_that_is_alone_in_its_allocation_is_loaded(tmp_path):
    target = parse_target("cuda:sm_80")
    lone = Constant("lone", (4,))
    lone.stored_name = "lone"
    lone.create_weights(ExportSettings(target, "f32", "f16", 16, 16))
    add = EntryPoint(
        lambda it, given: given[0] + it.value, [TensorType((None, 4), "f32")], "decode"
    )
    vmfb = compile_module(trace(lone, {"add": add}, target, "lone"), target)
    assert b"io_parameters.load" in vmfb
    (tmp_path / "lone.vmfb").write_bytes(vmfb)
    done = emulate(sys.executable, "-c", PROGRAM, tmp_path / "lone.vmfb")
    assert (done.returncode, done.stdout) == (0, "[[11.0, 12.0, 13.0, 14.0]]\n"), done.stderr
