"""What compiled kernels have to satisfy. The GPU check runs these too, with no compiler at hand."""

import os
import re

import iree.runtime as iree
import torch

from sharkrun.bundle.signature import Picked
from sharkrun.export import ops
from sharkrun.export.dtypes import DTYPES, FLOATS
from sharkrun.export.kernels.cpu import bf16_attention, bidirectional
from sharkrun.export.kernels.cpu.dots import dots_for
from sharkrun.export.kernels.gpu.pages import operand_type
from sharkrun.export.weights.quantise import QuantisedFormat
from sharkrun.runtime.devices.copies import Copier
from sharkrun.runtime.program.module import Module
from tests.export.kernels.cases import cases, i32

ELEMENTS = {dtype: name for name, dtype in DTYPES.items()}
# GPU kernels take long to compile, and longer on llvmpipe. These cases reach every kernel, and each
# emulated instruction. A card gets them all.
ON_VULKAN = {
    "generic": "project_(q8_gated|bf16_wide|(q8_even|q4_deep|f32|q5_k)_few)|take"
    "|project_(..fp4|fp8)_few|select_large|reorder|pool|hadamard|bidirectional_(bias|window)"
    "|group|read|concatenate|history|multiply|embed|norm|positions|adapt|store_(f16|page|bf16|q8$)"
    "|attend_(f16|(bf16_window|page_of_one|q8|latent|sinks_and_cap)_few)|state|per_token",
    "subgroup": "select_chunks|norm_layer|store_(f16|q8$)|embed_(f16|q8)"
    "|(project_f16_gated|attend_f16)_few",
    "emulated-mma": "project_(f16_gated|(q8_odd|int4)_few)|attend_f16|bidirectional_f16",
    "emulated-mfma": "project_(bf16|outliers_q4)_few|attend_bf16_window_few",
    "emulated-wmma3": "project_f16_gated_few",
    "emulated-wmma4": "project_bf16_few",
}
# This one differs from sm_90a only in its GEMM, and in that its kernels do not overlap.
ON_CUDA = {"sm_90": "project_(bf16|q8_gated|wider|long|experts_q8)$|both_large_|select_small"}
# These instruction sets add a few instructions to another, and get the cases that use them.
ON_CPU = {
    "amx": "project_(q|iq|nvfp4|int8|bf16|experts|outliers_q8)|attend|multiply",
    "avx512bf16": "project_bf16|attend|multiply_bf16|bidirectional_(f16|odd)",
    "avxvnni": "project_(q8_(gated|tall)|q5_k|iq4)|multiply_q8",
    "dotprod": "project_(q8_gated|q5_k)|multiply_q8",
    "i8mm": "project_(q8_tall|q6_k|iq4|mxfp4)|multiply_q8",
}
ROUNDED_TOLERANCES = {"i16": 1e-3, "i8": 4e-2, "bf16": 3e-2}


def cpu_rounding(isa, op):
    """Names the type that a CPU rounds an op's activations to, if it does."""
    if isinstance(op, ops.Attend):
        return "bf16" if bf16_attention.suits(isa, op) else None
    if isinstance(op, ops.AttendBidirectional):
        return "bf16" if bidirectional.rounds_to_bf16(isa, op) else None
    if not isinstance(op, ops.Project):
        return None
    if isinstance(op.matrix.format, QuantisedFormat) and op.matrix.format.has_integer_codes:
        return dots_for(isa, op.matrix.format).activation.element
    return "bf16" if isa.bf16_dot and op.matrix.format.name == "bf16" else None


def cases_for(target):
    samples = {"vulkan": ON_VULKAN, "cpu": ON_CPU, "cuda": ON_CUDA}.get(target.family, {})
    pattern = "" if os.environ.get("SHARKRUN_ALL_CASES") else samples.get(target.variant, "")
    return {name: case for name, case in cases(target.order).items() if re.match(pattern, name)}


def tensors(arguments):
    """The arguments that are tensors, by position."""
    return {i: each for i, each in enumerate(arguments) if isinstance(each, torch.Tensor)}


def raw(tensor):
    """A tensor's bits as a numpy array of integers, since numpy has no bf16."""
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32}
    return tensor.contiguous().view(integers[tensor.itemsize]).numpy()


def on_device(device, vmfb):
    """Loads compiled cases, and returns the `call` that `Kernels` takes."""
    module = Module(device, vmfb, iree.ParameterIndex())
    copier = Copier(device)

    def call(name, arguments, like):
        inputs = [device.upload(raw(t), ELEMENTS[t.dtype]) for t in tensors(arguments).values()]
        views = module.call(name, inputs, len(like))
        return [
            torch.from_numpy(copier.download(view, raw(t).dtype)).view(t.dtype)
            for view, t in zip(views, like, strict=True)
        ]

    return call


def split_picked(picked):
    """Splits the sampler's result into its tokens and its log-probabilities."""
    is_float = torch.zeros(picked.shape[1], dtype=torch.bool)
    is_float[Picked.LOGPROB] = is_float[Picked.TOP_LOGPROBS :] = True
    return picked[:, ~is_float], picked[:, is_float].view(torch.float32)


def codes_and_scales(paging, cache):
    return [
        part
        for layer in (0, 1)
        for part in paging.split(cache, layer) + paging.scales(cache, layer)
    ]


class Kernels:
    """A target's compiled cases, and the checks that apply to them."""

    def __init__(self, target, call):
        """`call` takes a case's name, its arguments, and tensors shaped like its results."""
        self.target = target
        self.call = call
        self.cases = cases_for(target)

    def expected(self, name, arguments):
        copies = [each.clone() if isinstance(each, torch.Tensor) else each for each in arguments]
        results = self.cases[name].op(*copies)
        return list(results) if isinstance(results, tuple) else [results]

    def run(self, name, arguments):
        return self.call(name, arguments, self.expected(name, arguments))

    def tolerance(self, case):
        """The case's tolerance, or a wider one where the target rounds activations."""
        if self.target.isa:
            rounded_to = cpu_rounding(self.target.isa, case.op)
            if case.has_whole_inputs and rounded_to != "i16":
                return case.tolerance
            return ROUNDED_TOLERANCES.get(rounded_to, case.tolerance)
        if self.target.matrix_instruction and getattr(case.op, "operands", "f32") != "f32":
            return 3 * torch.finfo(FLOATS[case.op.operands]).eps
        op = case.op.attend if isinstance(case.op, ops.StoreAndAttend) else case.op
        if self.target.matrix_instruction and isinstance(op, ops.Project | ops.Attend):
            is_matmul = isinstance(op, ops.Project)
            dtype = op.matrix.format.gpu_dtype if is_matmul else operand_type(op.paging)
            if dtype != "f32":
                return 3 * torch.finfo(FLOATS[dtype]).eps
        return case.tolerance

    def matches_its_definition(self, name):
        case = self.cases[name]
        for arguments in case.calls[:2]:
            got = self.run(name, arguments)
            want = self.expected(name, arguments)
            if isinstance(case.op, ops.Select):
                got = split_picked(got[0])
                want = split_picked(want[0])
            if isinstance(case.op, ops.RotateAndStore) and case.op.paging.is_quantised:
                got[1:], want[1:] = (
                    codes_and_scales(case.op.paging, each[1]) for each in (got, want)
                )
            if case.has_outliers:
                largest = want[0].abs().amax(1, keepdim=True).clamp(min=1)
                got = [got[0] / largest]
                want = [want[0] / largest]
            for a, b in zip(got, want, strict=True):
                # A rotated key can round either way when the f32 value differs in its last place.
                rtol = torch.finfo(a.dtype).eps if a.itemsize == 2 else self.tolerance(case)
                torch.testing.assert_close(
                    a, b, atol=self.tolerance(case), rtol=rtol, equal_nan=True
                )

    def rounds_values_as_torch_does(self, name):
        (arguments,) = self.cases[name].calls
        paging = self.cases[name].op.paging
        _, got = self.run(name, arguments)
        _, want = self.expected(name, arguments)
        assert torch.equal(*(paging.split(cache, 1)[1].nan_to_num() for cache in (got, want)))

    def projects_alike_in_every_tiling(self, name):
        (whole,), *parts = (self.run(name, arguments) for arguments in self.cases[name].calls)
        for (part,) in parts:
            assert torch.equal(part, whole[-len(part) :])

    def samples_alone_as_in_a_batch(self, name):
        whole, last = (self.run(name, arguments)[0] for arguments in self.cases[name].calls)
        assert torch.equal(last, whole[-1:])

    def attends_alone_as_in_a_chunk(self, name):
        ((q, cache, rows, *rest),) = self.cases[name].calls
        whole, _ = self.run(name, (q, cache, rows, *rest))
        offset, start = rows[1, :2].tolist()
        for token in range(6):  # Across the edge of a span and of a page.
            row = torch.cat([i32([0, start + token]), rows[1, 2:]])[None]
            alone, _ = self.run(name, (q[offset + token][None], cache, row, *rest))
            assert torch.equal(alone[0], whole[offset + token])

    def gives_few_rows_the_bits_of_many(self, name):
        pair = name, name.removesuffix("_few")
        assert torch.equal(*(self.run(each, self.cases[each].calls[0])[0] for each in pair))


# Each check applies to the cases whose names start with its pattern.
CHECKS = {
    "": Kernels.matches_its_definition,
    "store": Kernels.rounds_values_as_torch_does,
    "select_chunks": Kernels.samples_alone_as_in_a_batch,
    "project|bidirectional": Kernels.projects_alike_in_every_tiling,
    "attend_(?!f32|.*_few)": Kernels.attends_alone_as_in_a_chunk,
}


def checks(target):
    """Lists every (check, name of a case) that applies to a target."""
    names = cases_for(target)
    found = []
    for pattern, check in CHECKS.items():
        found += [(check, name) for name in names if re.match(pattern, name)]
    for name in names:
        if name.endswith("_few") and name.removesuffix("_few") in names:
            found.append((Kernels.gives_few_rows_the_bits_of_many, name))
    return found
