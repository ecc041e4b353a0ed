import re

import pytest
import torch

from sharkrun.export import ops
from sharkrun.export.targets import runnable_instruction_sets
from sharkrun.runtime.signature import MAX_TOP, Picked
from tests.export.kernel_cases import CASES, i32, pick
from tests.export.kernel_harness import runner, tensors

NATIVE = f"cpu:{runnable_instruction_sets()[0]}"
TARGETS = ["cpu:avx2", "cpu:avx512", "cpu:avx512vnni", "cpu:neon", "cpu:portable", "vulkan"]


def expected(name, arguments):
    copies = [each.clone() if isinstance(each, torch.Tensor) else each for each in arguments]
    results = CASES[name].op(*copies)
    return list(results) if isinstance(results, tuple) else [results]


def run(target, name, arguments):
    return runner(target)(name, arguments, expected(name, arguments))


def named(pattern):
    return [name for name in CASES if re.match(pattern, name)]


def split_picked(picked):
    is_float = torch.zeros(picked.shape[1], dtype=torch.bool)
    is_float[Picked.LOGPROB] = is_float[Picked.TOP_LOGPROBS :] = True
    return picked[:, ~is_float], picked[:, is_float].view(torch.float32)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("target", TARGETS)
def test_kernel_matches_its_torch_definition(target, name):
    case = CASES[name]
    for arguments in case.calls[:2]:
        got, want = run(target, name, arguments), expected(name, arguments)
        if isinstance(case.op, ops.Select):
            got, want = split_picked(*got), split_picked(*want)
        for a, b in zip(got, want, strict=True):
            # A rotated key can round either way when the f32 value differs in its last place.
            rtol = torch.finfo(a.dtype).eps if a.itemsize == 2 else case.tolerance
            torch.testing.assert_close(a, b, atol=case.tolerance, rtol=rtol, equal_nan=True)


@pytest.mark.parametrize("name", named("store"))
@pytest.mark.parametrize("target", TARGETS)
def test_values_are_rounded_exactly_as_torch_rounds_them(target, name):
    (arguments,), paging = CASES[name].calls, CASES[name].op.paging
    got, want = run(target, name, arguments)[1], expected(name, arguments)[1]
    assert torch.equal(*(paging.split(cache, 1)[1].nan_to_num() for cache in (got, want)))


@pytest.mark.parametrize("name", named("project"))
@pytest.mark.parametrize("target", TARGETS)
def test_a_projected_row_has_the_same_bits_in_every_tiling(target, name):
    (whole,), *parts = (run(target, name, arguments) for arguments in CASES[name].calls)
    for (part,) in parts:
        assert torch.equal(part, whole[-len(part) :])


@pytest.mark.parametrize("name", named("attend_[^f]|attend_f16"))
@pytest.mark.parametrize("target", TARGETS)
def test_a_token_attends_alone_as_it_does_in_a_chunk(target, name):
    ((q, cache, rows, layer),) = CASES[name].calls
    whole, _ = run(target, name, (q, cache, rows, layer))
    offset, start = rows[1, :2].tolist()
    for token in range(6):  # Across the edge of a span and of a page.
        row = torch.cat([i32([0, start + token]), rows[1, 2:]])[None]
        alone, _ = run(target, name, (q[offset + token][None], cache, row, layer))
        assert torch.equal(alone[0], whole[offset + token])


@pytest.mark.parametrize("name", named("project|attend|store"))
@pytest.mark.parametrize("target", ["cpu:avx2", "cpu:avx512", "cpu:neon"])
def test_instruction_sets_with_fma_agree_bit_for_bit(target, name):
    if target == NATIVE or NATIVE == "cpu:portable":
        pytest.skip("needs two instruction sets")
    arguments = CASES[name].calls[0]
    assert torch.equal(run(target, name, arguments)[0], run(NATIVE, name, arguments)[0])


@pytest.mark.parametrize("name", named("take|embed_q8|select|attend|store"))
@pytest.mark.parametrize("target", [NATIVE, "vulkan"])
def test_wild_indices_stay_in_bounds(target, name):
    """Unclamped, these land gigabytes away and crash the process."""
    arguments, generator = list(CASES[name].calls[0]), torch.Generator().manual_seed(1)
    like = expected(name, arguments)
    for _ in range(10):
        for index, tensor in tensors(arguments).items():
            if tensor.dtype == torch.int32 and index in CASES[name].dynamic:
                wild = torch.randint(-(2**31), 2**31, tensor.shape, generator=generator)
                arguments[index] = wild.to(torch.int32)
        got = runner(target)(name, arguments, like)
        assert [each.shape for each in got] == [each.shape for each in like]


@pytest.mark.parametrize("target", [NATIVE, "vulkan"])
def test_nan_logits_still_give_tokens_of_the_vocabulary(target):
    logits, *rest = arguments = CASES["select_small"].calls[0]
    like = expected("select_small", arguments)
    (picked,) = runner(target)("select_small", (logits * torch.nan, *rest), like)
    tokens, _ = split_picked(picked)
    assert tokens.shape[1] == 1 + MAX_TOP
    assert 0 <= tokens.min() <= tokens.max() < logits.shape[1]


def test_draws_follow_the_softmax():
    logits, _, edits, masks = CASES["select_small"].calls[0]
    row, count = logits[10] / 3, 20000
    picks = i32([pick(temperature=0.8, key_low=n, key_high=5) for n in range(count)])
    arguments = row.expand(count, -1), picks, edits, masks
    (picked,) = runner(NATIVE)("select_small", arguments, [picks])
    seen, want = picked[:, 0].bincount(minlength=13), (row / 0.8).softmax(0) * count
    assert ((seen - want) ** 2 / want).sum() < 32.9  # Chi-squared, 12 degrees, at 0.999.
