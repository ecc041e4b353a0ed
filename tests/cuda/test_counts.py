"""Bounds on what the CUDA kernels do at real sizes. docs/gpu-counts.md explains them."""

import functools
import shutil

import pytest

from scripts.cuda_emulator import ptxas
from scripts.gpu_counts.measure import ENOUGH_WORKGROUPS, Counts
from scripts.gpu_counts.subjects import EXPERTS, Subject, all_subjects
from tests.support import needs, shared

QUICK = Subject("llama-3.2-1b", "bf16", "cuda:sm_90a")
# Working workgroups at commit 38cec37, with 1, 8, 9 and 16 rows, for any format of weights. From 9
# rows, a dense projection had twice these, but only because a second band read each weight again.
EARLIER_WORKGROUPS = {
    "llama-3.2-1b": {
        "qkv": [96] * 4,
        "attention": [136, 1088, 1224, 2176],
        "out": [64] * 4,
        "gate_up": [512] * 4,
        "down": [64] * 4,
        "head": [4008] * 4,
    },
    "llama-3.1-8b": {
        "qkv": [192] * 4,
        "attention": [136, 1088, 1224, 2176],
        "out": [128] * 4,
        "gate_up": [896] * 4,
        "down": [128] * 4,
        "head": [4008] * 4,
    },
    EXPERTS: {"gate_up": [384, 2400, 2496, 3792], "down": [512, 3200, 3328, 5056]},
}


def for_subjects(is_wanted=lambda _: True):
    params = [
        pytest.param(each, id=str(each), marks=() if each == QUICK else pytest.mark.slow)
        for each in all_subjects()
        if is_wanted(each)
    ]
    return pytest.mark.parametrize("subject", params)


@functools.cache
def counts_of(subject):
    needs(shutil.which("gcc"), "gcc")
    return Counts(subject, shared(subject, subject.compile))


@for_subjects()
def test_5_to_256_rows_fill_the_card(subject):
    counts = counts_of(subject)
    too_few = {
        (size, role): launch.working
        for size, step in counts.many_rows.items()
        for role, launch in counts.by_role(step).items()
        if launch.working < ENOUGH_WORKGROUPS
    }
    assert not too_few


@for_subjects()
def test_fewer_rows_have_no_fewer_workgroups_than_they_had(subject):
    counts = counts_of(subject)
    earlier = EARLIER_WORKGROUPS[subject.name]
    too_few = {
        (rows, role): (launch.working, earlier[role][index])
        for index, (rows, step) in enumerate(counts.few_rows.items())
        for role, launch in counts.by_role(step).items()
        if launch.working < earlier[role][index]
    }
    assert not too_few


@for_subjects(lambda subject: not subject.has_experts)
def test_a_layer_of_decode_takes_five_launches(subject):
    counts = counts_of(subject)
    assert max(len(counts.layer(step)) for step in counts.few_rows.values()) <= 5


@for_subjects()
@pytest.mark.parametrize("num_rows", [1, pytest.param(16, marks=pytest.mark.slow)])
def test_decode_reads_what_it_needs_once_in_full_transactions(subject, num_rows):
    reads = counts_of(subject).reads(num_rows)
    ratios = [reads.layer, reads.head or 1, *reads.transactions.values()]
    assert 1 <= min(ratios) <= max(ratios) <= 1.05, reads


@for_subjects()
def test_prefill_is_pipelined_with_no_bank_conflicts(subject):
    for role, launch in counts_of(subject).prefill.items():
        opcodes = [each.opcode for each in launch.main_loop]
        assert any(each.startswith("cp.async") for each in opcodes), role
        # wgmma reads shared memory itself.
        assert any(each.startswith(("ldmatrix", "wgmma")) for each in opcodes), role
        assert not launch.conflicts, role


@for_subjects()
def test_two_workgroups_of_prefill_fit_on_an_sm_with_no_spills(subject):
    needs(ptxas.find(), "ptxas")
    counts = counts_of(subject)
    for role, used in counts.resources.items():
        assert counts.on_an_sm(role) >= 2, (role, used)
        assert (used.spilled_bytes, used.warnings) == (0, ()), role


@for_subjects(lambda subject: (subject.name, subject.weights) == (QUICK.name, QUICK.weights))
def test_top_k_and_top_p_take_a_few_passes_on_many_workgroups(subject):
    counts = counts_of(subject)
    for name, step in counts.sampling.items():
        assert 1 <= counts.passes(step) <= 4, name
        assert counts.sampling_workgroups(step) >= 16, name
