"""Checks which optional features each Vulkan variant's SPIR-V asks of a card."""

import numpy as np
import pytest
import torch

from sharkrun.export.compiler.compile import compile_module
from sharkrun.export.compiler.target_names import parse_target
from sharkrun.export.compiler.trace import trace
from tests.export.kernels.cases import cases
from tests.export.kernels.harness import entry_point

# From the SPIR-V specification.
HEADER_WORDS = 5
OP_CAPABILITY = 2 << 16 | 17
CAPABILITIES = {
    0: "Shader",  # Matrix, which that implies.
    1: "Shader",
    22: "Int16",
    39: "Int8",
    61: "GroupNonUniform",
    65: "GroupNonUniformShuffle",
    4433: "StorageBuffer16BitAccess",
    4448: "StorageBuffer8BitAccess",
}


@pytest.mark.parametrize(
    ("variant", "expected"), [("generic", {"Shader"}), ("subgroup", set(CAPABILITIES.values()))]
)
def test_a_variant_declares_only_what_cards_are_checked_for(variant, expected, tmp_path):
    target = parse_target(f"vulkan:{variant}")
    names = "norm_layer", "store_f16", "store_q8"
    entries = {name: entry_point(cases("gpu")[name]) for name in names}
    source = trace(torch.nn.Module(), entries, target, "kernels")
    compile_module(source, target, [f"--iree-hal-dump-executable-binaries-to={tmp_path}"])
    declared = set()
    for path in tmp_path.glob("*.spv"):
        words = np.fromfile(path, np.uint32)[HEADER_WORDS:].tolist()
        while words[0] == OP_CAPABILITY:
            declared.add(CAPABILITIES.get(words[1], words[1]))
            words = words[2:]
    assert declared == expected
