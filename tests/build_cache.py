"""The folder in which tests keep the kernels and bundles that they compile, from run to run.

Its name is a hash of all that those depend on, so a change to any of it starts an empty one.
"""

import hashlib
import os
import shutil
import time
from importlib.metadata import version
from pathlib import Path

from sharkrun.system import cpu

ROOT = Path(__file__).parents[1]
_SOURCES = (
    "sharkrun/export/**/*.py",
    "sharkrun/bundle/*.py",
    "sharkrun/scheduling/cache_specs.py",
    "scripts/gpu_check/*.py",
    "tests/support.py",
    "tests/families.py",
    "tests/pooling_models.py",
    "tests/export/kernels/cases.py",
    "tests/export/kernels/checks.py",
    "tests/export/kernels/encoder_cases.py",
    "tests/export/kernels/image_cases.py",
    "tests/images/models.py",
    "tests/export/kernels/mixer_cases.py",
    "tests/export/kernels/programs.py",
    "tests/export/kernels/harness.py",
)
_PACKAGES = "iree-base-compiler", "iree-turbine", "torch", "transformers"
_KEEP_SECONDS = 3600  # After its last use, a folder for other sources goes.


def folder():
    digest = hashlib.sha256(cpu.description().encode())
    for name in _PACKAGES:
        digest.update(version(name).encode())
    for path in sorted(path for pattern in _SOURCES for path in ROOT.glob(pattern)):
        digest.update(path.read_bytes())
    digest.update(os.environ.get("SHARKRUN_ALL_CASES", "").encode())
    parent = ROOT / "build/tests"
    current = parent / digest.hexdigest()[:16]
    current.mkdir(parents=True, exist_ok=True)
    current.touch()
    for other in parent.iterdir():
        if time.time() - other.stat().st_mtime > _KEEP_SECONDS:
            shutil.rmtree(other, ignore_errors=True)
    return current
