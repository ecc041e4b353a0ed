"""Finds the settings of a checkpoint's image processor."""

from collections.abc import Callable
from typing import Any

from sharkrun.errors import require

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


def read_image_processor(read: Callable[[str], dict[str, Any]]) -> dict[str, Any]:
    """`read` gives a JSON file's object, which is empty if there is no such file."""
    whole, own = map(read, PROCESSOR_FILES)
    own = whole.get("image_processor") or own  # transformers 5 nests them.
    require(isinstance(own, dict), "processor_config.json's image_processor", own, "an object")
    return own and own | {"image_seq_len": whole.get("image_seq_len")}
