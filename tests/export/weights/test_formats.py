"""The weight formats' torch halves. Their kernels are among the cases in tests/export/kernels."""

import ast
import hashlib
import re
import subprocess
import sys

import pytest
import torch

from sharkrun import SharkrunError
from sharkrun.export.dtypes import FLOATS
from sharkrun.export.weights.formats import adapter_dtype, format_for
from sharkrun.export.weights.packing import Matrix
from sharkrun.export.weights.registry import FORMATS, KEPT_FORMATS, get_format
from tests.export.kernels.cases import random_codes
from tests.support import ROOT

NAMES = [*FORMATS, *KEPT_FORMATS]
PACKAGE = ROOT / "sharkrun/export/weights"


def compared_format_names(source):
    """Yields each comparison or `case` that tests for a particular format by its name.

    A float format is named after its element type, which other code does compare. Those names
    count only beside something that is called a format or weights.
    """
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare | ast.MatchValue):
            text = ast.unparse(node)
            literals = {each.value for each in ast.walk(node) if isinstance(each, ast.Constant)}
            names = literals.intersection(NAMES)
            is_about_a_format = re.search(r"format|weights", text)
            reads_a_name = re.search(r"\bformat\.name\b", text)
            if names - FLOATS.keys() or (names and is_about_a_format) or reads_a_name:
                yield text


def test_no_formats_name_is_compared_outside_the_package():
    found = [
        f"{path.relative_to(ROOT)}: {comparison}"
        for path in (ROOT / "sharkrun").rglob("*.py")
        if PACKAGE not in path.parents
        for comparison in compared_format_names(path.read_text())
    ]
    assert found == []


@pytest.mark.parametrize(
    ("source", "is_found"),
    [
        ("kind == 'q4'", True),
        ("kind in ('q8', 'other')", True),
        ("match kind:\n case 'q8': pass", True),
        ("build.weights != 'f32'", True),
        ("matrix.format.name == wanted", True),
        ("paging.dtype == 'f32'", False),
    ],
)
def test_the_search_for_compared_names_finds_them(source, is_found):
    assert bool([*compared_format_names(source)]) == is_found


def test_listing_the_formats_does_not_import_torch():
    code = "import sys, sharkrun.export.options as o; print(*o.WEIGHTS, 'torch' in sys.modules)"
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert said.stdout.split() == ["native", "f32", "q8", "q4", "False"]


def test_each_format_is_registered_under_its_own_name():
    assert [get_format(name).name for name in NAMES] == NAMES
    with pytest.raises(SharkrunError, match=r"one of f32, .*not 'q3'"):
        get_format("q3")


def test_formats_are_chosen_matrix_by_matrix():
    roles = "qkv", "head", "router"
    assert [format_for("q4", role).name for role in roles] == ["q4", "q8", "f32"]
    assert [format_for("bf16", role).name for role in roles] == ["bf16", "bf16", "f32"]
    assert [adapter_dtype(name) for name in ("f32", "bf16", "q4")] == ["f32", "f16", "f16"]


@pytest.mark.parametrize(
    ("name", "digest"),
    [
        ("f32", "6c10e1e75eb3c46a"),
        ("f16", "2bfb819753726142"),
        ("bf16", "7a5f3be07bfc731f"),
        ("q8", "28d1b593d9c2c339"),
        ("q4", "8b38955c84a21c38"),
    ],
)
def test_packed_bytes_are_those_that_existing_bundles_have(name, digest):
    # Every format holds these exactly, so no rounding depends on the machine.
    weight = (torch.arange(80 * 75).view(80, 75) * 7 % 13 - 6) / 8
    weight[:, ::32] = 127 / 8 if name == "q8" else -1
    packed = [Matrix(40, 75, name, True, order).pack(weight) for order in ("cpu", "gpu")]
    assert hashlib.sha256(torch.cat(packed).numpy().tobytes()).hexdigest()[:16] == digest


@pytest.mark.parametrize(("name", "is_kept"), [("q4", True), ("q8", True), ("f16", False)])
def test_codes_are_not_rounded_again_by_a_format_that_holds_them(name, is_kept):
    torch.manual_seed(0)
    codes = get_format("q4").quantise(torch.randn(20, 64))
    matrix = Matrix(23, 64, name)
    packed = matrix.pack(matrix.stack([codes, torch.randn(3, 64)]))
    assert torch.equal(matrix.look_up(torch.arange(20), packed), codes.float()) == is_kept


@pytest.mark.parametrize("name", ["q4_k", "q5_k", "q6_k", "iq4_xs"])
def test_half_of_a_block_keeps_its_codes(name):
    whole = random_codes(get_format(name), 5, 512)
    part = whole[:, 128:384]
    matrix = Matrix(5, 256, f"{name}_128")
    assert part.format == matrix.format
    assert torch.equal(
        matrix.look_up(torch.arange(5), matrix.pack(part)), whole.float()[:, 128:384]
    )
