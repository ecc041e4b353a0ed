"""The machines that a bundle can be compiled for."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from sharkrun.errors import SharkrunError, require_known
from sharkrun.runtime import cards, cpu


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


def _choices(groups: dict[str, str]) -> dict[str, str]:
    return {
        name: architecture
        for architecture, names in groups.items()
        for name in (architecture, *names.split())
    }


_CUDA = {
    "sm_80": "a100 a30 ampere",
    "sm_70": "v100 volta",
    "sm_75": "t4 rtx2080 turing",
    "sm_86": "a10 a40 a6000 rtx3060 rtx3070 rtx3080 rtx3090",
    "sm_89": "l4 l40 l40s rtx4060 rtx4070 rtx4080 rtx4090 ada",
    "sm_90": "sm_90a h100 h200 gh200 hopper",
    "sm_100": "b200 blackwell",
    "sm_120": "rtx5070 rtx5080 rtx5090",
} | dict.fromkeys(("sm_60", "sm_61", "sm_72", "sm_87", "sm_103", "sm_110", "sm_121"), "")
_HIP = {
    "gfx942": "mi300 mi300a mi300x mi325x cdna3",
    "gfx90a": "mi210 mi250 mi250x cdna2",
    "gfx950": "mi350x mi355x cdna4",
    "gfx1030": "rx6800 rx6900xt rdna2",
    "gfx1100": "rx7900xt rx7900xtx w7900 rdna3",
    "gfx1101": "rx7700xt rx7800xt",
    "gfx1102": "rx7600",
    "gfx1200": "rx9060xt",
    "gfx1201": "rx9070 rx9070xt rdna4",
} | dict.fromkeys(("gfx1031", "gfx1032", "gfx1103", "gfx1150", "gfx1151"), "")
# These run a vendor's kernels with its matrix instruction emulated, to test them without its card.
EMULATIONS = {f"emulated-{name}": name for name in ("mma", "mfma", "wmma3", "wmma4")}
# For each family, every name that it takes and the architecture meant. The first is the default.
_GPUS = {
    "cuda": _choices(_CUDA),
    "hip": _choices(_HIP),
    # One module serves every Vulkan card.
    "vulkan": dict.fromkeys(["generic", *_choices(_CUDA), *_choices(_HIP), "arc"], "generic")
    | {name: name for name in EMULATIONS},
    "metal": dict.fromkeys(["generic", "apple", "m1", "m2", "m3", "m4", "m5"], "generic"),
}
# IREE's baseline, which assumes no optional feature, with the workgroups that desktop cards allow.
_VULKAN_DEVICE = (
    '#hal.device.target<"vulkan", [#hal.executable.target<"vulkan-spirv", "vulkan-spirv-fb", '
    '{iree_codegen.target_info = #iree_gpu.target<arch = "generic", '
    'features = "spirv:v1.3,cap:Shader", wgp = <compute = fp32|int32, storage = b32, '
    "subgroup = none, subgroup_size_choices = [64], max_workgroup_sizes = [256, 256, 64], "
    "max_thread_count_per_workgroup = 256, max_workgroup_memory_bytes = %d, "
    "max_workgroup_counts = [65535, 65535, 65535]>>}>]>"
)
_AMD_MATRIX = {"gfx9": "mfma", "gfx11": "wmma3", "gfx12": "wmma4"}


@dataclass(frozen=True)
class Target:
    family: str  # cpu, cuda, hip, vulkan or metal
    variant: str

    def __str__(self) -> str:
        return f"{self.family}:{self.variant}"

    @property
    def isa(self) -> InstructionSet | None:
        return INSTRUCTION_SETS[self.variant] if self.family == "cpu" else None

    @property
    def order(self) -> str:
        """Of weights and pages in memory."""
        return "cpu" if self.isa else "gpu"

    @property
    def is_spirv(self) -> bool:
        return self.family in ("vulkan", "metal")

    @property
    def max_buffer_bytes(self) -> int:
        """What a kernel is sure to be able to bind, or 0 if it has no limit."""
        return {"vulkan": 1 << 27, "metal": 1 << 30}.get(self.family, 0)

    @property
    def matrix_instruction(self) -> str | None:
        if self.family == "cuda":
            return "mma" if cards.capability(self.variant) >= cards.TENSOR_CORES else None
        known = (name for start, name in _AMD_MATRIX.items() if self.variant.startswith(start))
        return next(known, EMULATIONS.get(self.variant))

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
        # An emulation keeps a copy of the registers in workgroup memory, which llvmpipe allows.
        vulkan = _VULKAN_DEVICE % (1 << 17 if self.matrix_instruction else 1 << 15)
        flags = [
            f"--iree-hal-target-device={vulkan if self.family == 'vulkan' else self.family}",
            "--iree-stream-resource-memory-model=discrete",
            # Weights are packed into allocations of up to this size, which every Vulkan allows.
            f"--iree-stream-resource-max-allocation-size={1 << 30}",
        ]
        if self.family == "cuda":
            flags.append(f"--iree-cuda-target=sm_{cards.ptx_level(self.variant)}")
        elif self.family == "hip":
            flags.append(f"--iree-rocm-target={self.variant}")
        elif self.family == "metal":
            flags.append("--iree-metal-compile-to-metallib=false")  # That needs Apple's tools.
        return flags


def runnable_instruction_sets() -> list[str]:
    return [
        name
        for name, isa in INSTRUCTION_SETS.items()
        if isa.architecture == cpu.architecture() and not cpu.missing(isa.features)
    ]


def parse_target(text: str, find: Callable[[], list[cards.Card]] = cards.usable) -> Target:
    """`auto`, or a family with no architecture, looks at this machine's cards."""
    family, _, variant = text.lower().partition(":")
    if text.lower() == "auto":
        for card in find():
            if card.architecture in _GPUS[card.family]:
                return Target(card.family, card.architecture)
        family = "cpu"
    if family == "cpu":
        variant = variant or runnable_instruction_sets()[0]
        require_known("cpu target", [variant], INSTRUCTION_SETS)
        return Target(family, variant)
    if not variant:  # A card's name alone says which family it needs.
        for vendor in ("cuda", "hip"):
            if _plain(family) in map(_plain, _GPUS[vendor]):
                family, variant = vendor, family
    if family not in _GPUS:
        raise SharkrunError(
            f"unknown target {text!r}: use auto, cpu[:{'|'.join(INSTRUCTION_SETS)}], "
            "cuda[:ARCH], hip[:ARCH], vulkan or metal"
        )
    names = {_plain(name): architecture for name, architecture in _GPUS[family].items()}
    if not variant and family in ("cuda", "hip"):
        found = (card.architecture for card in find() if card.family == family)
        variant = next((each for each in found if each in _GPUS[family]), "")
    if variant and _plain(variant) not in names:
        listed = _GPUS[family] if family != "vulkan" else ["generic"]
        raise SharkrunError(f"unknown {family} target {variant!r}: use one of {', '.join(listed)}")
    return Target(family, names[_plain(variant)] if variant else next(iter(names.values())))


def explain_auto() -> str:
    target = parse_target("auto")
    if target.family == "cpu":
        unknown = ", ".join(f"{card} is a {card.architecture}" for card in cards.usable())
        return f"Chose {target}, as " + (
            f"sharkrun has no target for it: {unknown}" if unknown else "no GPU was found"
        )
    return (
        f"Chose {target}, for {next(c for c in cards.usable() if c.architecture == target.variant)}"
    )


def _plain(name: str) -> str:
    return re.sub(r"[ _-]", "", name)
