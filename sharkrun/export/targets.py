"""The machines that a bundle can be compiled for."""

import re
from dataclasses import dataclass, replace

from sharkrun.errors import SharkrunError
from sharkrun.runtime import cpu


@dataclass(frozen=True)
class InstructionSet:
    architecture: str
    features: tuple[str, ...]  # LLVM's names. The compiler may use these and no others.
    lanes: int  # f32 lanes in a register.
    num_registers: int
    has_fma: bool = True
    has_f16: bool = True
    pair_dot: str = ""  # The intrinsic that multiplies pairs of i16 and adds each pair.
    pair_dot_accumulates: bool = False


_AVX2 = InstructionSet("x86_64", ("avx2", "fma", "f16c"), 8, 16, pair_dot="llvm.x86.avx2.pmadd.wd")
_AVX512 = InstructionSet(
    "x86_64",
    (*_AVX2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl"),
    16,
    32,
    pair_dot="llvm.x86.avx512.pmaddw.d.512",
)
_VNNI = replace(
    _AVX512,
    features=(*_AVX512.features, "avx512vnni"),
    pair_dot="llvm.x86.avx512.vpdpwssd.512",
    pair_dot_accumulates=True,
)
# The fastest first.
INSTRUCTION_SETS = {
    "avx512vnni": _VNNI,
    "avx512": _AVX512,
    "avx2": _AVX2,
    "neon": InstructionSet("aarch64", ("neon",), 4, 32),
    "portable": InstructionSet(
        cpu.architecture(), (), 4, 16, has_fma=cpu.architecture() != "x86_64", has_f16=False
    ),
}

# For each GPU driver: the default architecture, and the form of the others.
_GPUS = {"cuda": ("sm_80", r"sm_\d+"), "hip": ("gfx942", r"gfx\w+"), "vulkan": ("generic", r"\w+")}


@dataclass(frozen=True)
class Target:
    family: str  # cpu, cuda, hip or vulkan
    variant: str

    def __str__(self) -> str:
        return f"{self.family}:{self.variant}"

    @property
    def isa(self) -> InstructionSet | None:
        return INSTRUCTION_SETS[self.variant] if self.family == "cpu" else None

    def compiler_flags(self) -> list[str]:
        if self.isa:
            features = ",".join(f"+{feature}" for feature in self.isa.features)
            return [
                "--iree-hal-target-device=local",
                "--iree-hal-local-target-device-backends=llvm-cpu",
                f"--iree-llvmcpu-target-triple={self.isa.architecture}-unknown-unknown-eabi-elf",
                "--iree-llvmcpu-target-cpu=generic",
                f"--iree-llvmcpu-target-cpu-features={features}",
            ]
        flags = [f"--iree-hal-target-device={self.family}"]
        if self.variant != "generic":
            backend = "rocm" if self.family == "hip" else self.family
            flags.append(f"--iree-{backend}-target={self.variant}")
        return flags


def runnable_instruction_sets() -> list[str]:
    return [
        name
        for name, isa in INSTRUCTION_SETS.items()
        if isa.architecture == cpu.architecture() and not cpu.missing(isa.features)
    ]


def parse_target(text: str) -> Target:
    family, _, variant = text.lower().partition(":")
    if text == "auto" or (family == "cpu" and not variant):
        return Target("cpu", runnable_instruction_sets()[0])
    if family == "cpu" and variant in INSTRUCTION_SETS:
        return Target(family, variant)
    if family in _GPUS:
        default, form = _GPUS[family]
        if re.fullmatch(form, variant or default):
            return Target(family, variant or default)
    raise SharkrunError(
        f"unknown target {text!r}: use auto, cpu[:{'|'.join(INSTRUCTION_SETS)}], "
        "cuda[:sm_80], hip[:gfx942] or vulkan"
    )
