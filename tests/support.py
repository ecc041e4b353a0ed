"""What several test folders share."""

import os
from pathlib import Path

import pytest

from sharkrun.errors import SharkrunError
from sharkrun.runtime.device import Device

ROOT = Path(__file__).parent.parent


def needs(present, what):
    """Skips a test for want of a system package, except in CI, which installs them all."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def vulkan_device():
    try:
        return Device("vulkan")
    except SharkrunError as error:
        return needs(False, f"a Vulkan device ({error})")
