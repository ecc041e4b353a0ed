"""Compiles every kernel case into one module for a target, and runs it."""

import functools
import os
import subprocess
import tempfile
from pathlib import Path

import iree.runtime as iree
import numpy as np
import pytest
import torch

from sharkrun.export.compile import compile_module
from sharkrun.export.kernels.dispatch import TensorType
from sharkrun.export.targets import parse_target, runnable_instruction_sets
from sharkrun.export.trace import DTYPES, EntryPoint, trace
from sharkrun.runtime.device import Device, Module
from tests.export.kernel_cases import CASES
from tests.support import ROOT, needs, vulkan_device

ELEMENTS = {dtype: name for name, dtype in DTYPES.items()}
ARM_RUNNER = ROOT / ".venv/arm/iree/_runtime_libs/iree-run-module"


def tensors(arguments):
    return {i: each for i, each in enumerate(arguments) if isinstance(each, torch.Tensor)}


def entry_point(case):
    given = tensors(case.calls[0])

    def forward(module, inputs):
        traced = dict(zip(given, inputs, strict=True))
        return case.op(*(traced.get(i, each) for i, each in enumerate(case.calls[0])))

    def kind(index, tensor):
        dynamic = case.dynamic.get(index, 0)
        return TensorType((*[None] * dynamic, *tensor.shape[dynamic:]), ELEMENTS[tensor.dtype])

    return EntryPoint(forward, [kind(*each) for each in given.items()])


@functools.cache
def compiled(target):
    entries = {name: entry_point(case) for name, case in CASES.items()}
    source = trace(torch.nn.Module(), entries, parse_target(target), "kernels")
    return compile_module(source, parse_target(target))


def raw(tensor):
    return tensor.contiguous().view(torch.int16 if tensor.itemsize == 2 else torch.int32).numpy()


@functools.cache
def _attempt(target):
    try:
        return _runner(target)
    except Exception as error:  # Kept, or every test would spend as long failing again.
        return error


def runner(target):
    if isinstance(found := _attempt(target), Exception):
        raise found
    return found


def _runner(target):
    """A function of a case's name, its arguments, and tensors shaped like its results."""
    family, _, variant = target.partition(":")
    if family == "cpu" and variant not in runnable_instruction_sets():
        if variant != "neon":
            pytest.skip(f"this CPU cannot run {target}")
        needs(ARM_RUNNER.exists(), "an Arm build of IREE to run under qemu-user")
        return run_emulated
    device = Device("local-task") if family == "cpu" else vulkan_device()
    module = Module(device, compiled(target), iree.ParameterIndex())

    def run(name, arguments, like):
        inputs = [device.upload(raw(t), ELEMENTS[t.dtype]) for t in tensors(arguments).values()]
        views = module.call(name, inputs, len(like))
        return [
            torch.from_numpy(device.download(view, raw(t).dtype)).view(t.dtype)
            for view, t in zip(views, like, strict=True)
        ]

    return run


def run_emulated(name, arguments, like):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "k.vmfb").write_bytes(compiled("cpu:neon"))
        command = ["qemu-aarch64", ARM_RUNNER, "--module=k.vmfb", f"--function={name}"]
        for index, tensor in tensors(arguments).items():
            raw(tensor).tofile(folder / f"in{index}.bin")
            kind = "x".join([*map(str, tensor.shape), ELEMENTS[tensor.dtype]])
            command.append(f"--input={kind}=@in{index}.bin")
        command += [f"--output=@out{index}.bin" for index in range(len(like))]
        environment = os.environ | {"QEMU_LD_PREFIX": "/usr/aarch64-linux-gnu"}
        subprocess.run([*command, "--device=local-sync"], cwd=folder, env=environment, check=True)
        outputs = (np.fromfile(folder / f"out{i}.bin", raw(t).dtype) for i, t in enumerate(like))
        return [
            torch.from_numpy(out).view(t.dtype).view(t.shape)
            for out, t in zip(outputs, like, strict=True)
        ]
