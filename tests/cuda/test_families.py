"""Each family against transformers and PEFT, on the emulated card."""

import sys

import pytest

from tests.cuda.emulated import emulate
from tests.export.comparisons import LOGPROB_TOLERANCE
from tests.families import FAMILIES, bundle

PROGRAM = """
import sys
from tests.export.comparisons import largest_logprob_error
from tests.families import lora_modules, saved

family, vmfb = sys.argv[1:]
print(largest_logprob_error(vmfb, saved(family)[1], lora_modules(family)))
"""


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_chunked_prefill_and_decode_match_transformers_and_peft(family):
    done = emulate(sys.executable, "-c", PROGRAM, family, bundle(family, "cuda:sm_90"))
    assert done.returncode == 0, done.stderr
    error = float(done.stdout)
    print(f"\n{family} on the emulated card: largest difference in log-probability {error:.1e}")
    assert error < LOGPROB_TOLERANCE
