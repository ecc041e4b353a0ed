"""The machines that a bundle can be compiled for."""

from dataclasses import dataclass, replace

from sharkrun.bundle.signature import FEW_TOKENS
from sharkrun.runtime.devices import cuda, vulkan
from sharkrun.system import cpu


@dataclass(frozen=True)
class InstructionSet:
    """What the CPU kernels may assume of a processor."""

    architecture: str
    features: tuple[str, ...]  # LLVM's names. The compiler may use these and no others.
    lanes: int  # f32 lanes in a register.
    num_registers: int
    has_fma: bool = True
    has_f16: bool = True
    pair_dot: str = ""  # The intrinsic that multiplies pairs of i16 and adds each pair.
    quad_dot: str = ""  # The one that multiplies unsigned by signed bytes, and adds two or four.
    dots_accumulate: bool = False  # Then `quad_dot` adds four, and to an accumulator.
    dots_are_signed: bool = False  # Then `quad_dot` takes signed bytes on both sides.
    row_pair_dot: str = ""  # The one that multiplies two rows of 8 bytes by two columns.
    bf16_dot: str = ""  # The one that multiplies pairs of bf16, and adds them to an f32.
    byte_lookup: str = ""  # The one that looks bytes up in a table of 16.
    has_amx: bool = False
    streams: int = 1  # How many streams of weights a matrix-vector product reads at once.
    stream_prefetch: int = 128  # How many words ahead in each. At twice this, Zen 3 is slower.
    prefetch_level: int = 1  # The cache that a kernel prefetches into while it waits on memory.


_AVX2 = InstructionSet(
    "x86_64",
    ("avx2", "fma", "f16c"),
    lanes=8,
    num_registers=16,
    pair_dot="llvm.x86.avx2.pmadd.wd",
    quad_dot="llvm.x86.avx2.pmadd.ub.sw",
    byte_lookup="llvm.x86.avx2.pshuf.b",
    streams=4,
)
_AVX_VNNI = replace(
    _AVX2,
    features=(*_AVX2.features, "avxvnni"),
    quad_dot="llvm.x86.avx512.vpdpbusd.256",
    dots_accumulate=True,
)
_AVX512 = InstructionSet(
    "x86_64",
    (*_AVX2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl"),
    lanes=16,
    num_registers=32,
    pair_dot="llvm.x86.avx512.pmaddw.d.512",
    quad_dot="llvm.x86.avx512.pmaddubs.w.512",
    byte_lookup="llvm.x86.avx512.pshuf.b.512",
)
_VNNI = replace(
    _AVX512,
    features=(*_AVX512.features, "avx512vnni"),
    quad_dot="llvm.x86.avx512.vpdpbusd.512",
    dots_accumulate=True,
    streams=4,
)
_BF16 = replace(
    _VNNI, features=(*_VNNI.features, "avx512bf16"), bf16_dot="llvm.x86.avx512bf16.dpbf16ps.512"
)
_ZEN_BF16 = replace(_BF16, stream_prefetch=256, prefetch_level=2)  # Tuned on Zen 5.
_AMX = replace(_BF16, features=(*_BF16.features, "amx-tile", "amx-int8", "amx-bf16"), has_amx=True)
_NEON = InstructionSet(
    "aarch64", ("neon",), lanes=4, num_registers=32, byte_lookup="llvm.aarch64.neon.tbl1"
)
_DOTPROD = replace(
    _NEON,
    features=(*_NEON.features, "dotprod"),
    quad_dot="llvm.aarch64.neon.sdot",
    dots_accumulate=True,
    dots_are_signed=True,
)
_I8MM = replace(
    _DOTPROD, features=(*_DOTPROD.features, "i8mm"), row_pair_dot="llvm.aarch64.neon.smmla"
)
# The fastest first.
INSTRUCTION_SETS = {
    "amx": _AMX,
    "avx512bf16": _ZEN_BF16,
    "avx512vnni": _VNNI,
    "avx512": _AVX512,
    "avxvnni": _AVX_VNNI,
    "avx2": _AVX2,
    "i8mm": _I8MM,
    "dotprod": _DOTPROD,
    "neon": _NEON,
    "portable": InstructionSet(
        cpu.architecture(),
        (),
        lanes=4,
        num_registers=16,
        has_fma=cpu.architecture() != "x86_64",
        has_f16=False,
    ),
}


# These run a vendor's kernels with its matrix instruction emulated, to test them without its card.
EMULATIONS = {f"emulated-{name}": name for name in ("mma", "mfma", "wmma3", "wmma4")}
# The workgroups are those that desktop cards allow. No kernel relies on this subgroup size.
_VULKAN_DEVICE = (
    '#hal.device.target<"vulkan", %s[#hal.executable.target<"vulkan-spirv", "vulkan-spirv-fb", '
    '{iree_codegen.target_info = #iree_gpu.target<arch = "generic", '
    'features = "spirv:v1.3,cap:Shader", wgp = <%s, '
    "subgroup_size_choices = [64], max_workgroup_sizes = [256, 256, 64], "
    "max_thread_count_per_workgroup = 256, max_workgroup_memory_bytes = %d, "
    "max_workgroup_counts = [65535, 65535, 65535]>>}>]>"
)
_VULKAN_BASELINE = "compute = fp32|int32, storage = b32, subgroup = none"  # No optional feature.
_VULKAN_SUBGROUP = "compute = fp32|int32|int16|int8, storage = b32|b16|b8, subgroup = shuffle"
# IREE knows no NVIDIA architecture past sm_89, so we describe this one.
_HOPPER_DEVICE = (
    '#hal.device.target<"cuda", %s[#hal.executable.target<"cuda", "cuda-nvptx-fb", '
    '{iree_codegen.target_info = #iree_gpu.target<arch = "sm_90a", features = "+ptx80", '
    "wgp = <compute = fp32|fp16|int64|int32|int16|int8, storage = b64|b32|b16|b8, "
    "subgroup = shuffle, subgroup_size_choices = [32], max_workgroup_sizes = [1024, 1024, 64], "
    "max_thread_count_per_workgroup = 1024, max_workgroup_memory_bytes = 232448, "
    "max_workgroup_counts = [2147483647, 65535, 65535]>>}>]>"
)
_AMD_MATRIX = {"gfx9": "mfma", "gfx11": "wmma3", "gfx12": "wmma4"}


@dataclass(frozen=True)
class Target:
    family: str  # cpu, cuda, hip, vulkan or metal
    variant: str
    num_devices: int = 1

    def __str__(self) -> str:
        return f"{self.family}:{self.variant}"

    @property
    def isa(self) -> InstructionSet | None:
        return INSTRUCTION_SETS[self.variant] if self.family == "cpu" else None

    @property
    def order(self) -> str:
        """The memory layout of weights and of KV pages: "cpu" or "gpu"."""
        return "cpu" if self.isa else "gpu"

    @property
    def is_spirv(self) -> bool:
        return self.family in ("vulkan", "metal")

    @property
    def shuffle_width(self) -> int:
        """How many neighbouring threads can swap registers on every card of this target, or 0."""
        if self.family == "vulkan" and self.variant == vulkan.SUBGROUP:
            return vulkan.MIN_SUBGROUP_SIZE
        return 32 if self.family in ("cuda", "hip") else 0

    @property
    def is_hopper(self) -> bool:
        """Whether its kernels have `wgmma`, and may start before the one ahead has ended."""
        return self.variant == cuda.HOPPER

    @property
    def has_cuda_tensor_cores(self) -> bool:
        return self.family == "cuda" and self.matrix_instruction is not None

    @property
    def decode_tokens(self) -> int:
        """The most tokens for which a GPU's `decode` is faster than its `prefill`, if dense."""
        return 4 if self.has_cuda_tensor_cores else FEW_TOKENS

    @property
    def max_buffer_bytes(self) -> int:
        """The largest buffer that every card of this target can bind, or 0 for no limit."""
        return {"vulkan": 1 << 27, "metal": 1 << 30}.get(self.family, 0)

    @property
    def matrix_instruction(self) -> str | None:
        if self.family == "cuda":
            return "mma" if cuda.capability(self.variant) >= cuda.TENSOR_CORES else None
        known = (name for start, name in _AMD_MATRIX.items() if self.variant.startswith(start))
        return next(known, EMULATIONS.get(self.variant))

    def compiler_flags(self) -> list[str]:
        if self.isa:
            features = ",".join(f"+{feature}" for feature in self.isa.features)
            return [
                *self._device_flags(),
                "--iree-hal-local-target-device-backends=llvm-cpu",
                f"--iree-llvmcpu-target-triple={self.isa.architecture}-unknown-unknown-eabi-elf",
                "--iree-llvmcpu-target-cpu=generic",
                f"--iree-llvmcpu-target-cpu-features={features}",
            ]
        flags = [
            *self._device_flags(),
            "--iree-stream-resource-memory-model=discrete",
            # Weights are packed into allocations of up to this size, which every Vulkan allows.
            f"--iree-stream-resource-max-allocation-size={1 << 30}",
        ]
        if self.family == "cuda":
            flags.append(f"--iree-cuda-target=sm_{cuda.ptx_level(self.variant)}")
            # No two kernels are concurrent, so a step's graph is one chain. Forks are slow to join.
            flags.append("--iree-stream-partitioning-favor=debug")
        elif self.family == "hip":
            flags.append(f"--iree-rocm-target={self.variant}")
        elif self.family == "metal":
            flags.append("--iree-metal-compile-to-metallib=false")  # That needs Apple's tools.
        return flags

    def _device_flags(self) -> list[str]:
        flag = "--iree-hal-target-device"
        if self.num_devices == 1:
            return [f"{flag}={self._device(None)}"]
        # iree-turbine refers to the devices by these names.
        return [f"{flag}=__device_{n}={self._device(n)}" for n in range(self.num_devices)]

    def _device(self, ordinal: int | None) -> str:
        """Describes a device to the compiler. `ordinal` is given if there are several."""
        attributes = "" if ordinal is None else f"{{ordinal = {ordinal} : index}}, "
        if self.is_hopper:
            return _HOPPER_DEVICE % attributes
        if self.family == "vulkan":
            # An emulation keeps a copy of the registers in workgroup memory, which llvmpipe allows.
            workgroup_bytes = 1 << 17 if self.matrix_instruction else 1 << 15
            features = _VULKAN_SUBGROUP if self.shuffle_width else _VULKAN_BASELINE
            return _VULKAN_DEVICE % (attributes, features, workgroup_bytes)
        name = "local" if self.isa else self.family
        return name if ordinal is None else f"{name}[{ordinal}]"
