"""The per-token compiler's programs against the torch code that they came from.

`kernels/test_kernels.py` runs the same programs' kernels.
"""

import random

import pytest
import torch

from sharkrun.export.per_token import Untraceable, per_token
from tests.export.kernels.programs import PROGRAMS, arguments_for


def listed(results):
    return [results] if isinstance(results, torch.Tensor) else list(results)


def assert_agree(function, *arguments):
    op = per_token(function, *(each.shape[-1] for each in arguments))
    got = listed(op(*arguments))
    for row in range(len(arguments[0])):
        want = listed(function(*(x[row].clone() if x.ndim == 2 else x for x in arguments)))
        for a, b in zip(got, want, strict=True):
            assert a.dtype == (torch.float32 if b.is_floating_point() else torch.int32)
            torch.testing.assert_close(a[row], b.flatten().to(a.dtype), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("function", PROGRAMS)
def test_a_program_computes_what_its_function_does(function):
    torch.manual_seed(0)
    assert_agree(function, *arguments_for(function, 3))


@pytest.mark.parametrize("seed", range(40))
def test_random_chains_of_views_and_assignments(seed):
    def function(x):
        generator = random.Random(seed)
        for _ in range(5):
            x = x.flatten()
            rows = generator.choice([n for n in range(1, len(x) + 1) if len(x) % n == 0])
            x = generator.choice(steps)(x.view(rows, -1))
        return x

    def assign(x):
        x = x.clone()
        x.T[::2] += 1
        return x

    steps = [
        assign,
        lambda x: x.T,
        lambda x: x.T.flatten() * x.flatten(),
        lambda x: x[:, x.shape[1] // 3 :],
        lambda x: x[::2],
        lambda x: x - x.amax(0),
        lambda x: x.flip(1).exp().repeat(1, 2).tanh(),
        lambda x: torch.cat([x, x.mean(1, keepdim=True)], 1),
    ]
    torch.manual_seed(seed)
    assert_agree(function, torch.randn(2, 72))


def test_integer_division_rounds_as_torch_does():
    def function(x):
        n = x.long()
        return n // 3, n % 3, n // -3, torch.div(n, 3, rounding_mode="trunc")

    assert_agree(function, torch.arange(-20.0, 20.0)[None] / 2)


def test_a_tie_goes_to_the_lower_index():
    op = per_token(lambda x: x.topk(4).indices, 6)
    assert op(torch.tensor([[1.0, 3, 1, 3, 0, 1]])).tolist() == [[1, 3, 0, 2]]


def test_equal_programs_are_equal_and_others_are_not():
    ops = [per_token(lambda x, cap=cap: (x / cap).tanh() * cap, 9) for cap in (30, 30, 50)]
    assert len(set(ops)) == 2
    assert ops[0] == ops[1]


def test_a_chain_of_arithmetic_is_one_loop_with_no_scratch():
    op = per_token(lambda x: x[:8].sigmoid() * x[8:] + x[:8], 16)
    assert (len(op.loops), op.scratch) == (1, ())


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x if x.sum() > 0 else -x, "control flow"),
        (lambda x: x[x > 0], "shape that varies"),
        (lambda x: x.sin(), "sin"),
        (lambda x: x + torch.rand(4096), "random numbers"),
        (lambda x: x.topk(2).values, "numbers at once"),
        (lambda x: x * torch.linspace(0, 1, 4096), "table of 4096 constants"),
    ],
)
def test_what_cannot_be_compiled_is_refused(function, reason):
    with pytest.raises(Untraceable, match=reason):
        per_token(function, 4096)


def test_an_op_that_no_result_needs_is_harmless():
    assert_agree(lambda x: (x.sin(), x + 1)[1], torch.ones(1, 3))


def test_arguments_of_other_widths_are_refused():
    op = per_token(lambda x, y: x + y, 24, 24)
    with pytest.raises(ValueError, match="cannot take"):
        op(torch.ones(2, 24), torch.ones(2, 25))
