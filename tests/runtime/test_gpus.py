"""Finding a card's driver, and what `--target auto` says of the cards that it passes over."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sharkrun import SharkrunError
from sharkrun.bundle_cache import models, store
from sharkrun.cli.models import cached_bundle
from sharkrun.export.compiler.target_names import explain_auto, parse_target
from sharkrun.export.options import DEFAULTS, ExportOptions
from sharkrun.runtime.devices import gpus
from sharkrun.runtime.devices.drivers import NotInstalledError, alias_library
from sharkrun.system import cpu
from tests.cuda.emulated import emulate
from tests.support import copy_bundle, exported, needs, sharkrun, tiny_bundle

CPU = parse_target("cpu")
H100 = "H100", "- gpu-compute-capability: 9.0"
K80 = "K80", "- gpu-compute-capability: 3.7"
RX_6800_ON_HIP = "RX 6800", "- gpu-arch-name: gfx1030"
RX_6800_ON_VULKAN = "RX 6800", "type: discrete-gpu"
IRIS = "Iris", "type: integrated-gpu"
LLVMPIPE = "llvmpipe", "type: cpu"
OPTIONAL_FEATURES = """
features: storageBuffer8BitAccess=yes storageBuffer16BitAccess=yes shaderInt8=yes shaderFloat16=no
subgroup: size=32 operations=0x000000ff minSubgroupSize=8 maxSubgroupSize=32"""
ARC = "Arc", "type: discrete-gpu" + OPTIONAL_FEATURES
NO_DEVICE = RuntimeError("a.c:1: FAILED_PRECONDITION; CUDA error 'CUDA_ERROR_NO_DEVICE' (100); ")
NO_VULKAN_DRIVER = RuntimeError("a.c:1: UNAVAILABLE; VK_ERROR_INCOMPATIBLE_DRIVER; ")
# PCI vendors and classes.
NVIDIA_GPU = "0x10de", "0x030200"
NVIDIA_AUDIO = "0x10de", "0x040300"
AMD_INSTINCT = "0x1002", "0x120000"
INTEL_GPU = "0x8086", "0x030000"
INTEL_NPU = "0x8086", "0x120000"
SERVER_CONSOLE = "0x1a03", "0x030000"


class FakeDriver:
    """Answers as IREE's drivers do, for cards given by name and description."""

    def __init__(self, devices):
        self.devices = devices

    def query_available_devices(self):
        return [
            {"device_id": index, "name": name, "path": f"{0x100000ABC + index:016x}"}
            for index, (name, _) in enumerate(self.devices)
        ]

    def dump_device_info(self, index):
        return self.devices[index][1]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Gives a function that sets the PCI devices, and each driver's cards or error."""

    def set_up(pci=(), **drivers):
        def open_driver(family):
            found = drivers.get(family, NotInstalledError("no library"))
            if isinstance(found, Exception):
                raise found
            return FakeDriver(found)

        for index, (vendor, kind) in enumerate(pci):
            device = tmp_path / "pci" / f"0000:0{index}:00.0"
            device.mkdir(parents=True)
            (device / "vendor").write_text(f"{vendor}\n")
            (device / "class").write_text(f"{kind}\n")
        monkeypatch.setattr(gpus, "_PCI_DEVICES", tmp_path / "pci")
        monkeypatch.setattr(gpus, "open_driver", open_driver)
        gpus.search.cache_clear()

    yield set_up
    gpus.search.cache_clear()


@pytest.mark.parametrize(
    "described",
    [
        {},
        {"pci": [NVIDIA_AUDIO, INTEL_NPU, SERVER_CONSOLE]},
        {"cuda": NO_DEVICE, "hip": [], "vulkan": NO_VULKAN_DRIVER},
    ],
)
def test_a_machine_with_no_gpu_gets_one_line(machine, described):
    machine(**described)
    assert explain_auto() == [f"Chose {CPU}, as no GPU was found"]


@pytest.mark.parametrize(
    ("cards", "variant"),
    [
        ([IRIS, ARC], "subgroup"),
        ([("Iris", IRIS[1] + OPTIONAL_FEATURES), RX_6800_ON_VULKAN], "generic"),
        ([("llvmpipe", LLVMPIPE[1] + OPTIONAL_FEATURES)], "generic"),
        ([], "generic"),
    ],
)
def test_vulkan_takes_the_variant_of_the_card_that_would_run_it(machine, cards, variant):
    machine(vulkan=cards)
    assert parse_target("vulkan").variant == variant
    assert parse_target("vulkan:generic").variant == "generic"


def test_a_vulkan_card_with_optional_features_runs_both_variants(machine):
    machine(vulkan=[RX_6800_ON_VULKAN, ARC])
    assert gpus.choose("vulkan:subgroup", None).name == "Arc"
    assert gpus.choose("vulkan:generic", "1").name == "Arc"
    machine(vulkan=[ARC])
    assert str(parse_target("auto")) == "vulkan:subgroup"


@pytest.mark.parametrize(
    ("old", "new", "lacks"),
    [
        ("16BitAccess=yes", "16BitAccess=no", "storageBuffer16BitAccess"),
        ("0x000000ff", "0x0000000f", "subgroup shuffles"),
        ("minSubgroupSize=8", "minSubgroupSize=4", "subgroups of 8 or more"),
    ],
)
def test_a_vulkan_card_that_lacks_a_feature_is_refused_by_name(machine, old, new, lacks):
    machine(vulkan=[("Card", ARC[1].replace(old, new))])
    assert str(parse_target("auto")) == "vulkan:generic"
    with pytest.raises(SharkrunError, match=f"lacks {lacks}: export with --target vulkan:generic"):
        gpus.choose("vulkan:subgroup", None)


def test_software_vulkan_gets_a_remark_in_that_line(machine):
    machine(vulkan=[LLVMPIPE])
    (line,) = explain_auto()
    assert line.startswith(f"Chose {CPU}, as no GPU was found") and "software renderer" in line


@pytest.mark.parametrize(
    ("described", "reason", "target"),
    [
        ({"pci": [NVIDIA_GPU]}, "NVIDIA GPU at 0000:00:00.0: there is no cuda driver", CPU),
        ({"pci": [NVIDIA_GPU], "cuda": NO_DEVICE}, "CUDA_ERROR_NO_DEVICE", CPU),
        ({"pci": [NVIDIA_GPU], "cuda": []}, "the cuda driver finds no card", CPU),
        ({"pci": [AMD_INSTINCT]}, "AMD GPU at 0000:00:00.0: there is no hip driver", CPU),
        ({"pci": [INTEL_GPU], "vulkan": NO_VULKAN_DRIVER}, "VK_ERROR_INCOMPATIBLE_DRIVER", CPU),
        ({"pci": [INTEL_GPU], "vulkan": [LLVMPIPE]}, "the vulkan driver finds no card", CPU),
        ({"vulkan": [IRIS]}, "vulkan://0 (Iris): it has no memory of its own", CPU),
        ({"cuda": [K80]}, "cuda://0 (K80): it is a sm_37", CPU),
        ({"cuda": [K80, H100]}, "cuda://0 (K80): it is a sm_37", "cuda:sm_90a"),
        ({"hip": [RX_6800_ON_HIP], "vulkan": [RX_6800_ON_VULKAN]}, "gfx1030", "vulkan:generic"),
    ],
)
def test_auto_says_why_it_passes_over_a_card(machine, described, reason, target):
    machine(**described)
    first, *_, last = explain_auto()
    assert first.startswith("Passed over ") and reason in first
    assert last.startswith(f"Chose {target}, ") and "no GPU was found" not in last
    assert str(parse_target("auto")) == str(target)


def test_auto_looks_no_further_than_the_card_that_it_takes(machine):
    machine([NVIDIA_GPU, INTEL_GPU], cuda=[H100], vulkan=[IRIS])
    assert explain_auto() == ["Chose cuda:sm_90a, for cuda://0 (H100)"]


@pytest.mark.parametrize(
    ("pci", "target", "num_lines"),
    [([NVIDIA_GPU], None, 2), ([NVIDIA_GPU], "cpu", 0), ([], None, 0)],
)
def test_a_cached_bundle_is_explained_only_if_auto_passes_over_a_card(
    machine, pci, target, num_lines, tmp_path, monkeypatch, capsys
):
    vmfb = tiny_bundle()
    machine(pci, vulkan=[LLVMPIPE])
    monkeypatch.setenv("SHARKRUN_CACHE", str(tmp_path))
    fingerprint = models._fingerprint(ExportOptions("owner/a", str(CPU)).over(DEFAULTS))
    store.folder().mkdir()
    cached = copy_bundle(vmfb, store.vmfb_of(store.name_for("owner/a", fingerprint)))
    capsys.readouterr()
    assert cached_bundle(ExportOptions("owner/a", target)) == cached
    assert len(capsys.readouterr().err.splitlines()) == num_lines


@pytest.mark.parametrize("asked", [None, "metal", "0", "metal://0", "metal://0000000100000abc"])
def test_a_metal_card_is_opened_by_its_registry_id(machine, asked):
    machine(metal=[("Apple M2", "- unified-memory: 1")])
    assert gpus.choose("metal:generic", asked).uri == "metal://0000000100000abc"


RUN_IN_WORKER = """
import sys
from sharkrun import Engine, Sampling
with Engine.load(sys.argv[1], pages=8, isolate=True) as engine:
    (result,) = engine.generate([[1]], Sampling(max_tokens=2, ignore_eos=True))
print(len(result.choices[0].token_ids))
"""


def test_a_worker_process_runs_on_a_card_that_has_only_the_versioned_library():
    vmfb = exported(target="cuda:sm_90a", weights="q8")
    done = emulate(sys.executable, "-c", RUN_IN_WORKER, vmfb, options=["--versioned-only"])
    assert (done.returncode, done.stdout) == (0, "2\n"), done.stderr


FIND_CARD = """
from sharkrun.export.compiler.target_names import explain_auto
from sharkrun.runtime.devices import gpu_memory, gpus
print(*explain_auto(), gpu_memory.budget(next(gpus.detected())).free, sep="\\n")
"""


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--versioned-only"], "Chose cuda:sm_90a, for cuda://0"),
        (["--hip"], "Chose hip:gfx"),
        (["--capability=5.2"], "it is a sm_52, and sharkrun needs sm_60 or later"),
    ],
)
def test_auto_reads_a_card_through_irees_own_driver(options, said):
    done = emulate(sys.executable, "-c", FIND_CARD, options=options)
    assert done.returncode == 0, done.stderr
    first, *_, free = done.stdout.splitlines()
    assert said in first and int(free) > 0


def compile_library(path, source):
    needs(shutil.which("gcc"), "gcc")
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)


def write_library(path, dependency="libc.so.6"):
    """It has none of a driver's functions."""
    path.write_bytes(alias_library(path.name, dependency, cpu.architecture()))


MISMATCHED_DRIVER = """
#include <string.h>
static int fail(void) { return 803; }
static int name(int error, const char **out) {
    *out = "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH";
    return 0;
}
int cuGetProcAddress(const char *symbol, void **out) {
    *out = strstr(symbol, "cuGetError") ? (void *)name : (void *)fail;
    return 0;
}
"""


def test_export_gives_each_drivers_own_error(tmp_path, monkeypatch):
    compile_library(tmp_path / "libcuda.so.1", MISMATCHED_DRIVER)
    write_library(tmp_path / "libcuda.so")  # As the toolkit's stub, it must not be the one opened.
    write_library(tmp_path / "libamdhip64.so", dependency="libhsa-absent.so.1")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    # The export stops at its output's folder, soon after it has said what `auto` chooses.
    cuda, hip, *_ = sharkrun("export", "model", "-o/dev/null/model.vmfb").stderr.splitlines()
    assert "the cuda driver fails (CUDA error 'CUDA_ERROR_SYSTEM_DRIVER_MISMATCH' (803)" in cuda
    assert "the hip driver fails" in hip and "libhsa-absent.so.1" in hip


def test_a_driver_that_is_too_old_is_named_with_the_function_that_it_lacks(tmp_path, monkeypatch):
    write_library(tmp_path / "libcuda.so.1")
    write_library(tmp_path / "libamdhip64.so.6")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    program = (
        "from sharkrun.export.compiler.target_names import *; print(*explain_auto(), sep='\\n')"
    )
    said = subprocess.check_output([sys.executable, "-c", program], text=True)
    cuda, hip, *_ = said.splitlines()
    assert "the cuda driver fails (symbol 'cuGetProcAddress' not found" in cuda
    assert "the hip driver fails (symbol 'hip" in hip


def test_arms_loader_takes_the_alias(tmp_path):
    loader = Path("/usr/aarch64-linux-gnu/lib/ld-linux-aarch64.so.1")
    needs(shutil.which("qemu-aarch64") and loader.exists(), "qemu-user and Arm's C library")
    alias = tmp_path / "libalias.so"
    alias.write_bytes(alias_library(alias.name, "libm.so.6", "aarch64"))
    command = ["qemu-aarch64", loader, "--library-path", loader.parent, "--list", alias]
    listed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert f"libm.so.6 => {loader.parent}/libm.so.6" in listed
