"""The worked example in docs/adding-a-weight-format.md, which sharkrun itself does not have."""

from dataclasses import replace

import pytest
import torch

from sharkrun import Engine, Sampling, SharkrunError
from sharkrun.export import ops
from sharkrun.export.compiler.compile import compile_module
from sharkrun.export.compiler.target_names import parse_target
from sharkrun.export.compiler.trace import trace
from sharkrun.export.options import ExportOptions
from sharkrun.export.pipeline import export
from sharkrun.export.weights import registry
from sharkrun.export.weights.packing import Matrix
from sharkrun.runtime.devices.device import Device
from tests.examples.fp4 import MAGNITUDES, Fp4
from tests.export.kernels.cases import embedding, projection
from tests.export.kernels.checks import on_device
from tests.export.kernels.harness import entry_point
from tests.support import ROOT, random_prompts, reference_logprobs, save_tiny, vulkan_device


class Fp4InLongBlocks(Fp4):
    block_size = 64


@pytest.fixture
def registered(monkeypatch):
    monkeypatch.setitem(registry.FORMATS, "fp4", "tests.examples.fp4:Fp4")


def test_the_docs_show_the_example_that_is_tested():
    code = (ROOT / "tests/examples/fp4.py").read_text()
    assert f"```python\n{code}```" in (ROOT / "docs/adding-a-weight-format.md").read_text()


def test_the_example_is_not_offered_to_users():
    with pytest.raises(SharkrunError, match="one of native, f32, q8, q4, not 'fp4'"):
        ExportOptions(weights="fp4")


@pytest.mark.parametrize("order", ["cpu", "gpu"])
def test_it_stores_each_of_its_values_exactly(order):
    weight = torch.cat([MAGNITUDES, -MAGNITUDES]).repeat(5, 4) / 8
    matrix = Matrix(5, 64, Fp4(), order=order)
    assert torch.equal(matrix.look_up(torch.arange(5), matrix.pack(weight)), weight)


@pytest.mark.parametrize(
    ("target", "tolerance"), [("cpu", 1e-5), ("vulkan", 1e-5), ("vulkan:emulated-mma", 3e-3)]
)
def test_its_kernels_match_its_torch_definition(target, tolerance):
    target = parse_target(target, find=list)
    device = Device("local-task") if target.isa else vulkan_device()
    torch.manual_seed(0)
    cases = {}
    for format in [Fp4()] if target.matrix_instruction else [Fp4(), Fp4InLongBlocks()]:
        project = projection(target.order, format, 37, 75, extras="whole", rows=9)
        cases[f"project_by_{format.block_size}"] = replace(project, tuned_as="decode")
        cases[f"embed_by_{format.block_size}"] = embedding(target.order, format)
    entries = {name: entry_point(case) for name, case in cases.items()}
    source = trace(torch.nn.Module(), entries, target, "kernels")
    call = on_device(device, compile_module(source, target))

    for name, case in cases.items():
        want = case.op(*case.calls[0])
        (got,) = call(name, case.calls[0], [want])
        allowed = tolerance if isinstance(case.op, ops.Project) else 0
        torch.testing.assert_close(got, want, atol=allowed, rtol=0)


def test_a_model_exports_and_runs_with_it(registered, tmp_path):
    assert "fp4" in registry.choices()
    model = save_tiny(tmp_path)
    vmfb = tmp_path / "model.vmfb"
    export(ExportOptions(str(tmp_path), "cpu", "fp4", "f32"), vmfb)
    (prompt,) = random_prompts([20])
    with Engine.load(vmfb) as engine:
        (result,) = engine.generate([prompt], Sampling(max_tokens=4, logprobs=0, ignore_eos=True))

    for parameter in model.parameters():
        if parameter.ndim == 2:
            matrix = Matrix(*parameter.shape, Fp4())
            rows = torch.arange(matrix.outputs)
            parameter.data = matrix.look_up(rows, matrix.pack(parameter.data))
    (choice,) = result.choices
    want = reference_logprobs(model, prompt, choice.token_ids).amax(-1)
    assert choice.logprobs == pytest.approx(want.tolist(), abs=0.1)  # With 8-bit activations.
