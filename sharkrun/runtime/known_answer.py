"""The test that a bundle carries, which its first load on each device has to pass."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from sharkrun.bundle.files import Bundle
from sharkrun.bundle.manifest import KnownAnswer
from sharkrun.bundle.signature import CACHE_ELEMENTS
from sharkrun.errors import SharkrunError
from sharkrun.runtime.devices.device import Device
from sharkrun.runtime.kv_cache.device_pages import DevicePages
from sharkrun.runtime.program.model import Model
from sharkrun.runtime.selection import Selection
from sharkrun.scheduling import LlmTask, LlmTaskInput
from sharkrun.system.files import cache_folder

# As a share of the logits' spread. Rounding to bf16 reaches a fifth of it, and noise ten times it.
TOLERANCE = 0.1
# Where activations or the cache may be rounded to 8 bits. GPT-2 then reaches 0.13.
_COARSE_TOLERANCE = 0.35
_WORST_ERROR = 10.0


def check_once(bundle: Bundle, devices: Sequence[Device], model: Model, identity: str) -> None:
    """Runs the test, unless it has passed before on the devices that `identity` describes."""
    manifest = bundle.manifest
    marker = _marker_file(bundle, identity)
    with suppress(OSError):
        if marker.exists():
            return
    num_pages = -(-len(manifest.known_answer.tokens) // manifest.page_size)
    num_side = 1 if manifest.has_state else num_pages
    model.attach(DevicePages(devices, manifest, num_pages, num_side).buffers)
    measure = pooled_errors if manifest.pooling else errors
    error = max(measure(manifest.known_answer, model, range(num_pages)))
    is_coarse = manifest.cpu_architecture or CACHE_ELEMENTS[manifest.kv] == "i8"
    if error > (_COARSE_TOLERANCE if is_coarse else TOLERANCE):
        raise SharkrunError(
            f"{bundle.path} gives wrong answers on this device: its known-answer test is off by "
            f"{error:.0%} of the logits' spread. Check the files with `sharkrun inspect --verify`; "
            "if they are whole, update the driver, or export for another --target"
        )
    with suppress(OSError):  # Without a cache folder, every load is tested.
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


def errors(known: KnownAnswer, model: Model, pages: Sequence[int]) -> Iterator[float]:
    """Yields the error of the prompt's logits, and then of each decode step's."""
    prompt_length = len(known.tokens) - len(known.logits) + 1
    start = 0
    for stop, want in enumerate(known.logits, prompt_length):
        row = LlmTaskInput(0, tuple(known.tokens[start:stop]), start, pages, 1)
        wait = model.launch(LlmTask((row,)), [Selection()], wants_logits=True)
        (selected,), logits, *_ = wait()
        assert logits is not None
        with np.errstate(all="ignore"):
            got = logits[0].astype(np.float64)
            logprob = -np.log(np.exp(got - got.max()).sum())
            error = float(np.std(got[known.columns] - want) / max(np.std(want), 1e-3))
        is_selected = selected.token == got.argmax() and abs(selected.logprob - logprob) < 1e-2
        yield min(error, _WORST_ERROR) if is_selected and np.isfinite(error) else _WORST_ERROR
        start = stop


def pooled_errors(known: KnownAnswer, model: Model, pages: Sequence[int]) -> Iterator[float]:
    """Yields the error of each sequence's vector, as a share of its size."""
    for stop, want in enumerate(known.logits, len(known.tokens) - len(known.logits) + 1):
        row = LlmTaskInput(0, tuple(known.tokens[:stop]), 0, pages, 1)
        vectors = model.launch(LlmTask((row,)), [Selection()], wants_logits=True)().logits
        assert vectors is not None
        least = 1.0 if len(want) == 1 else 1e-6  # A score may be near zero by chance.
        with np.errstate(all="ignore"):
            distance = np.linalg.norm(vectors[0, known.columns].astype(np.float64) - want)
        error = float(distance) / max(float(np.linalg.norm(want)), least)
        yield min(error, _WORST_ERROR) if np.isfinite(error) else _WORST_ERROR


def _marker_file(bundle: Bundle, identity: str) -> Path:
    """Returns the empty file whose presence says that the test has passed."""
    described = bundle.manifest.dumps() + identity
    return cache_folder() / "tested" / hashlib.sha256(described.encode()).hexdigest()[:32]
