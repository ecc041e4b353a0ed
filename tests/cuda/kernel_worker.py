"""Runs kernel checks on a CUDA card, in a process of its own: `python -m` with a VMFB's path.

Each line of input names a check and a case. Each gets a line of JSON in reply, which is null if
the check passed, and otherwise the error.
"""

import json
import os
import re
import sys
import traceback
from pathlib import Path

import torch

from sharkrun.export.compiler.target_names import parse_target
from sharkrun.runtime.devices.device import Device
from tests.export.kernels.checks import Kernels, cases_for, checks, on_device, split_picked, tensors

TARGET = "cuda:sm_90a"


def keeps_wild_indices_in_bounds(kernels, name):
    """The emulator faults on any access outside an allocation."""
    case = kernels.cases[name]
    generator = torch.Generator().manual_seed(1)
    arguments = list(case.calls[0])
    like = kernels.expected(name, arguments)
    for _ in range(2):
        for index, tensor in tensors(arguments).items():
            if tensor.dtype == torch.int32 and index in case.dynamic:
                wild = torch.randint(-(2**31), 2**31, tensor.shape, generator=generator)
                arguments[index] = wild.to(torch.int32)
        got = kernels.call(name, arguments, like)
        assert [each.shape for each in got] == [each.shape for each in like]


def picks_real_tokens_from_nan_logits(kernels, name):
    logits, *rest = arguments = kernels.cases[name].calls[0]
    picked, _ = kernels.call(name, (logits * torch.nan, *rest), kernels.expected(name, arguments))
    tokens, _ = split_picked(picked)
    assert 0 <= tokens.min() <= tokens.max() < logits.shape[1]


def all_checks():
    """Maps each line of input to its check and its case's name."""
    target = parse_target(TARGET)
    with_indices = "take|history|embed|select|attend|both|store|group|spread|blend|adapt|positions"
    with_indices += "|bidirectional|pool"
    pairs = [
        *checks(target),
        *(
            (keeps_wild_indices_in_bounds, n)
            for n in cases_for(target)
            if re.match(with_indices, n)
        ),
        (picks_real_tokens_from_nan_logits, "select_large"),
    ]
    return {f"{check.__name__}-{name}": (check, name) for check, name in pairs}


def main():
    torch.set_num_threads(1)
    call = on_device(Device("cuda://0"), Path(sys.argv[1]).read_bytes())
    kernels = Kernels(parse_target(TARGET), call)
    known = all_checks()
    for line in sys.stdin:
        check, name = known[line.strip()]
        try:
            check(kernels, name)
        except Exception:
            print(json.dumps(traceback.format_exc()), flush=True)
            os._exit(1)  # The card may have faulted, and then freeing it would hang.
        print(json.dumps(None), flush=True)


if __name__ == "__main__":
    main()
