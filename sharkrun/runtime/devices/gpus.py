"""The GPUs that IREE's drivers can see, and choosing one for a bundle."""

import functools
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from sharkrun.errors import SharkrunError
from sharkrun.runtime.devices import cuda, vulkan
from sharkrun.runtime.devices.drivers import NotInstalledError, open_driver
from sharkrun.system.iree_errors import IREE_ERRORS, reason

# In order of preference, with what to do if the driver is missing or fails.
FAMILIES = {
    "cuda": "install or update NVIDIA's driver",
    "hip": "install or update ROCm, with its libraries on the library path",
    "metal": "run it on macOS",
    "vulkan": "install the Vulkan loader and a driver for Vulkan 1.3",
}
_PCI_DEVICES = Path("/sys/bus/pci/devices")
# By PCI id: a vendor, and the families that should list its GPUs.
_VENDORS = {
    "0x10de": ("NVIDIA", ["cuda"]),
    "0x1002": ("AMD", ["hip", "vulkan"]),
    "0x8086": ("Intel", ["vulkan"]),
}
_DISPLAY_CLASS = "0x03"
_ACCELERATOR_CLASS = "0x12"


@dataclass(frozen=True)
class Gpu:
    """A GPU as one of IREE's drivers lists it."""

    family: str
    index: int
    name: str
    path: str
    description: str  # IREE's, which has the driver's version.

    def __str__(self) -> str:
        return f"{self.family}://{self.index} ({self.name})"

    @property
    def uri(self) -> str:
        """What IREE opens it by. Vulkan takes no index, and Metal reads one as a registry id."""
        takes_index = self.family in ("cuda", "hip")
        return f"{self.family}://{self.index if takes_index else self.path}"

    @property
    def architecture(self) -> str:
        if self.family == "cuda":
            return "sm_" + self._field("gpu-compute-capability").replace(".", "")
        if self.family == "vulkan":
            return vulkan.GENERIC if vulkan.missing_features(self.description) else vulkan.SUBGROUP
        return self._field("gpu-arch-name").partition(":")[0] if self.family == "hip" else "generic"

    @property
    def shares_host_memory(self) -> bool:
        if self.family == "vulkan":
            return self._field("type") != "discrete-gpu"
        return self.family == "metal" or self._field("memory-is-integrated-memory") == "1"

    @property
    def is_software(self) -> bool:
        return self.family == "vulkan" and self._field("type") == "cpu"

    def runs(self, architecture: str) -> bool:
        """Says whether it can run code that was compiled for that architecture."""
        if self.family == "cuda":
            return cuda.runs(self.architecture, architecture)
        if self.family == "vulkan":
            return architecture != vulkan.SUBGROUP or self.architecture == architecture
        return self.family != "hip" or self.architecture == architecture

    def _field(self, name: str) -> str:
        found = re.search(rf"^(?:- )?{name}: (\S+)", self.description, re.MULTILINE)
        return found[1] if found else ""


Card = Gpu  # Another name for it.


def listed(family: str) -> list[Gpu]:
    """Lists the GPUs of one driver. It is an error if the driver is missing or fails."""
    try:
        driver = open_driver(family)
        found = driver.query_available_devices()
        return [
            Gpu(
                family,
                index,
                each["name"],
                each["path"],
                driver.dump_device_info(each["device_id"]),
            )
            for index, each in enumerate(found)
        ]
    except IREE_ERRORS as error:
        is_missing = isinstance(error, NotInstalledError)
        what = f"there is no {family} driver" if is_missing else f"the {family} driver fails"
        raise SharkrunError(f"{what} ({reason(error)}): {FAMILIES[family]}") from error


class Search(NamedTuple):
    gpus: list[Gpu]
    problem: str | None = None  # Why it has no GPU, if there are signs that it should have one.


@functools.cache
def search(family: str) -> Search:
    """Lists a family's GPUs, and does not fail."""
    try:
        found = listed(family)
    except SharkrunError as error:
        found = []
        problem = str(error)
        # Many machines with no GPU have a vendor's library, and more have the Vulkan loader.
        is_broken = not (
            isinstance(error.__cause__, NotInstalledError)
            or re.search("CUDA_ERROR_NO_DEVICE|hipErrorNoDevice", problem)
            or family == "vulkan"
        )
    else:
        if not all(gpu.is_software for gpu in found):
            return Search(found)
        problem = _no_gpu_message(family)
        is_broken = False
    if hardware := _hardware(family):
        return Search(found, f"{', '.join(hardware)}: {problem}")
    return Search(found, f"{family}: {problem}" if is_broken else None)


def detected() -> Iterator[Gpu]:
    """Yields every GPU in order of preference. A driver is opened only when its turn comes."""
    for family in FAMILIES:
        yield from search(family).gpus


def _hardware(family: str) -> list[str]:
    """Describes the GPUs on the PCI bus that this family should list. It needs no driver."""
    found = []
    for device in sorted(_PCI_DEVICES.glob("*")):
        with suppress(OSError):
            vendor, families = _VENDORS.get((device / "vendor").read_text().strip(), ("", []))
            kind = (device / "class").read_text()
            # AMD's Instinct cards are accelerators. Intel's accelerators are not GPUs.
            is_instinct = vendor == "AMD" and kind.startswith(_ACCELERATOR_CLASS)
            if family in families and (kind.startswith(_DISPLAY_CLASS) or is_instinct):
                found.append(f"the {vendor} GPU at {device.name}")
    return found


def _no_gpu_message(family: str) -> str:
    return f"the {family} driver finds no card: {FAMILIES[family]}"


def choose(target: str, asked: str | None, taken: Collection[int] = ()) -> Gpu:
    """Picks a GPU that can run the target, preferring one with memory of its own.

    `asked` is a number or a URI of the target's family. Without it, no index in `taken` is picked.
    """
    family, _, architecture = target.partition(":")
    if family not in FAMILIES:
        raise SharkrunError(f"the target {target!r} is unknown: upgrade sharkrun")
    every = listed(family)
    wanted = (asked or "").removeprefix(family).removeprefix("://")
    named = [gpu for gpu in every if wanted in ("", str(gpu.index), gpu.path)]
    if not every:
        raise SharkrunError(_no_gpu_message(family))
    if not named:
        raise SharkrunError(
            f"there is no device {asked!r}: use one of {', '.join(map(str, every))}"
        )
    fitting = [gpu for gpu in named if gpu.runs(architecture)]
    if not fitting and family == "vulkan":
        missing = ", ".join(vulkan.missing_features(named[0].description))
        raise SharkrunError(f"{named[0]} lacks {missing}: export with --target vulkan:generic")
    if not fitting:
        raise SharkrunError(f"{named[0]} is a {named[0].architecture}: use a card that fits")
    fitting = [gpu for gpu in fitting if wanted or gpu.index not in taken]
    if not fitting:
        raise SharkrunError(f"only {len(taken)} of this machine's cards fit: add one")
    return min(fitting, key=lambda gpu: (gpu.shares_host_memory, "llvmpipe" in gpu.name))
