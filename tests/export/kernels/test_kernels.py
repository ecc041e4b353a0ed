"""Runs each kernel against its torch definition, on every target that this machine can run."""

import re

import pytest
import torch

from sharkrun.bundle.signature import MAX_TOP
from sharkrun.export.compiler.target_names import parse_target, runnable_instruction_sets
from sharkrun.export.compiler.targets import EMULATIONS, INSTRUCTION_SETS
from tests.export.kernels.cases import cases, i32, pick
from tests.export.kernels.checks import (
    ON_CPU,
    cases_for,
    checks,
    cpu_rounding,
    split_picked,
    tensors,
)
from tests.export.kernels.harness import close_all, kernels

# The best that this CPU has, of those that get every case.
NATIVE = next(f"cpu:{name}" for name in runnable_instruction_sets() if name not in ON_CPU)
VULKAN = "vulkan:generic"
CPUS = [f"cpu:{name}" for name in INSTRUCTION_SETS]
TARGETS = [*CPUS, VULKAN, "vulkan:subgroup"]
TARGETS += [f"vulkan:{name}" for name in EMULATIONS]
CASES = cases("cpu")


@pytest.fixture(autouse=True)
def one_vulkan_device(request):
    """Closes each Vulkan device after its tests, since an open one keeps two threads spinning."""
    target = getattr(request.node, "callspec", None) and request.node.callspec.params.get("target")
    close_all(but=target)


def named(pattern, target=NATIVE):
    return [name for name in cases_for(parse_target(target)) if re.match(pattern, name)]


@pytest.mark.parametrize(
    ("target", "check", "name"),
    [(target, *each) for target in TARGETS for each in checks(parse_target(target))],
)
def test_kernel(target, check, name):
    check(kernels(target), name)


def rounds_as_this_cpu_does(target, name):
    isas = (parse_target(each).isa for each in (target, NATIVE))
    return len({cpu_rounding(isa, CASES[name].op) for isa in isas}) == 1


@pytest.mark.parametrize(
    ("target", "name"),
    [
        (target, name)
        for target in CPUS
        for name in named("project|attend|store|adapt|norm", target)
        if target != "cpu:portable" and rounds_as_this_cpu_does(target, name)
    ],
)
def test_instruction_sets_with_fma_that_round_alike_agree_bit_for_bit(target, name):
    if target == NATIVE or NATIVE == "cpu:portable":
        pytest.skip("needs two instruction sets")
    arguments = CASES[name].calls[0]
    assert torch.equal(*(kernels(each).run(name, arguments)[0] for each in (target, NATIVE)))


@pytest.mark.parametrize(
    ("target", "name"),
    [
        (target, name)
        for target in (NATIVE, VULKAN)
        for name in named(
            "take|history|embed_q8|select|attend|store|group|spread|blend|adapt|positions|state"
            "|bidirectional|pool",
            target,
        )
    ],
)
def test_wild_indices_stay_in_bounds(target, name):
    """Unclamped, these land gigabytes away and crash the process."""
    case = kernels(target).cases[name]
    generator = torch.Generator().manual_seed(1)
    arguments = list(case.calls[0])
    like = kernels(target).expected(name, arguments)
    for _ in range(10 if target == NATIVE else 2):
        for index, tensor in tensors(arguments).items():
            if tensor.dtype == torch.int32 and index in case.dynamic:
                wild = torch.randint(-(2**31), 2**31, tensor.shape, generator=generator)
                arguments[index] = wild.to(torch.int32)
        got = kernels(target).call(name, arguments, like)
        assert [each.shape for each in got] == [each.shape for each in like]


@pytest.mark.parametrize("target", [NATIVE, VULKAN])
def test_nan_logits_still_give_tokens_of_the_vocabulary(target):
    arguments = CASES["select_large"].calls[0]
    logits, *rest = arguments
    like = kernels(target).expected("select_large", arguments)
    picked, _ = kernels(target).call("select_large", (logits * torch.nan, *rest), like)
    tokens, _ = split_picked(picked)
    assert tokens.shape[1] == 1 + MAX_TOP
    assert 0 <= tokens.min() <= tokens.max() < logits.shape[1]


def test_draws_follow_the_softmax():
    logits, history, rows, _, edits, masks, penalties = CASES["select_small"].calls[0]
    row = logits[10] / 3
    count = 20000
    picks = i32([pick(temperature=0.8, key_low=n, key_high=5) for n in range(count)])
    arguments = row.expand(count, -1), history, rows, picks, edits, masks, penalties[:1]
    picked, _ = kernels(NATIVE).call("select_small", arguments, [picks, history])
    seen = picked[:, 0].bincount(minlength=13)
    want = (row / 0.8).softmax(0) * count
    assert ((seen - want) ** 2 / want).sum() < 32.9  # Chi-squared, 12 degrees, at 0.999.
