"""The GPUs that IREE's drivers can see, and choosing one for a bundle."""

import functools
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

import iree.runtime as iree

from sharkrun.errors import SharkrunError
from sharkrun.runtime.cuda import capability, ptx_level
from sharkrun.runtime.device import IREE_ERRORS, reason

# In order of preference, with what a machine that cannot make the driver is missing.
_DRIVERS = {
    "cuda": "install NVIDIA's driver, with libcuda.so on the library path",
    "hip": "install ROCm, with libamdhip64.so on the library path",
    "metal": "run it on macOS",
    "vulkan": "install the Vulkan loader and a driver for Vulkan 1.3",
}


@dataclass(frozen=True)
class Card:
    family: str
    index: int
    name: str
    path: str
    description: str  # IREE's, which has the driver's version.

    def __str__(self) -> str:
        return f"{self.family}://{self.index} ({self.name})"

    @property
    def uri(self) -> str:
        """As IREE opens it. Its Vulkan driver takes no numbers."""
        return f"{self.family}://{self.path if self.family == 'vulkan' else self.index}"

    @property
    def architecture(self) -> str:
        if self.family == "cuda":
            return "sm_" + self._field("gpu-compute-capability").replace(".", "")
        return self._field("gpu-arch-name").partition(":")[0] if self.family == "hip" else "generic"

    @property
    def shares_host_memory(self) -> bool:
        if self.family == "vulkan":
            return self._field("type") != "discrete-gpu"
        return self.family == "metal" or self._field("memory-is-integrated-memory") == "1"

    def runs(self, architecture: str) -> bool:
        if self.family == "cuda":  # PTX runs on any later card.
            return capability(self.architecture) >= ptx_level(architecture)
        return self.family != "hip" or self.architecture == architecture

    def _field(self, name: str) -> str:
        found = re.search(rf"^(?:- )?{name}: (\S+)", self.description, re.MULTILINE)
        return found[1] if found else ""


def listed(family: str) -> list[Card]:
    try:
        driver = iree._binding.create_hal_driver(family)
        found = driver.query_available_devices()
        return [
            Card(
                family,
                index,
                each["name"],
                each["path"],
                driver.dump_device_info(each["device_id"]),
            )
            for index, each in enumerate(found)
        ]
    except IREE_ERRORS as error:
        raise SharkrunError(
            f"there is no {family} driver ({reason(error)}): {_DRIVERS[family]}"
        ) from error


@functools.cache
def usable() -> list[Card]:
    """Those of the best family that has any. Vulkan counts only for cards with their own memory."""
    for family in _DRIVERS:
        with suppress(SharkrunError):
            found = [c for c in listed(family) if family != "vulkan" or not c.shares_host_memory]
            if found:
                return found
    return []


def choose(target: str, asked: str | None, taken: Collection[int] = ()) -> Card:
    """`asked` is a number or a URI of the target's family. Only by those is a card taken twice."""
    family, _, architecture = target.partition(":")
    if family not in _DRIVERS:
        raise SharkrunError(f"the target {target!r} is unknown: upgrade sharkrun")
    every, wanted = listed(family), (asked or "").removeprefix(family).removeprefix("://")
    named = [card for card in every if wanted in ("", str(card.index), card.path)]
    if not every:
        raise SharkrunError(f"the {family} driver finds no card: {_DRIVERS[family]}")
    if not named:
        raise SharkrunError(
            f"there is no device {asked!r}: use one of {', '.join(map(str, every))}"
        )
    fitting = [card for card in named if card.runs(architecture)]
    if not fitting:
        raise SharkrunError(f"{named[0]} is a {named[0].architecture}: use a card that fits")
    fitting = [card for card in fitting if wanted or card.index not in taken]
    if not fitting:
        raise SharkrunError(f"only {len(taken)} of this machine's cards fit: add one")
    return min(fitting, key=lambda card: (card.shares_host_memory, "llvmpipe" in card.name))
