"""The profile's counts, on kernels that are small enough to count by hand."""

import pytest

from scripts.cuda_emulator import profiles, ptxas
from scripts.cuda_emulator.profiles import Traffic
from tests.cuda.programs import kernel, output, run
from tests.support import needs

MMA = """mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 \
    {%r0, %r1, %r2, %r3}, {%t, %t, %t, %t}, {%t, %t}, {%r0, %r1, %r2, %r3};"""
QUAD = "{%r0, %r1, %r2, %r3}"


def launching(body, grid=1):
    return f"""
        function = load({kernel(body)!r})
        launch(function, stream, device_memory(1 << 16), grid={grid}, block=32, shared=8192)
        call("cuCtxSynchronize")
    """


@pytest.fixture
def profile(tmp_path):
    def profile(body, *options, grid=1):
        output(launching(body, grid), "--profile", "--log", tmp_path / "log", *options)
        (launch,) = profiles.profiles(tmp_path / "log")
        return launch

    return profile


def strided(base, stride, instruction):
    return f"mad.wide.u32 %rd0, %t, {stride}, {base}; {instruction};"


def test_global_accesses_are_counted_in_bytes_transactions_and_sectors(profile):
    accesses = {
        strided("%base", 4, "ld.global.b32 %r0, [%rd0]"): (128, 4),
        strided("%base", 4, "ld.global.b32 %r0, [%rd0+4]"): (128, 5),
        strided("%base", 0, "ld.global.b32 %r0, [%rd0]"): (4, 1),
        strided("%base", 64, f"ld.global.v4.b32 {QUAD}, [%rd0]"): (512, 32),
        "cp.async.ca.shared.global [%slot], [%own], 4;": (128, 4),
        strided("%base", 1, "st.global.b8 [%rd0], 1"): (32, 1),
    }
    launch = profile("\n".join(accesses), grid=2)
    got = [(each.bytes // 2, each.transactions // 2) for each in launch.instructions]
    assert got == list(accesses.values())
    assert launch.loads == [Traffic(argument=0, bytes=1800, transactions=92, sectors=34)]
    assert launch.stores == [Traffic(argument=0, bytes=64, transactions=2, sectors=1)]


def test_bank_conflicts_are_counted_and_the_main_loop_is_told_apart(profile):
    word = "ld.shared.b32 %r0, [%rd0]"
    matrices = f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {QUAD}, [%rd0]"
    accesses = [  # Each has its stride, its wavefronts and the ideal.
        (word, 128, 32, 1),
        (word, 0, 1, 1),
        (word, 132, 1, 1),
        ("ld.shared.b8 %h0, [%rd0]", 1, 1, 1),
        ("ld.shared.b64 %rd1, [%rd0]", 16, 4, 2),
        (f"ld.shared.v4.b32 {QUAD}, [%rd0]", 16, 4, 4),
        (matrices, 144, 4, 4),
        (matrices, 128, 32, 4),
        (word, 8, 2, 1),
    ]
    first, *middle, last = (strided("%shared", each[1], each[0]) for each in accesses)
    launch = profile("\n".join([first, MMA, *middle, MMA, last]))
    shared = [each for each in launch.instructions if each.wavefronts]
    assert [(each.wavefronts, each.ideal_wavefronts) for each in shared] == [
        each[2:] for each in accesses
    ]
    assert launch.conflicts == [shared[4], shared[7]]
    assert "ld.shared.b64" in launch.ptx.splitlines()[launch.conflicts[0].line - 1]
    assert launch.products == 2


@pytest.mark.parametrize("work", [MMA, "st.global.b32 [%own], %t;"])
def test_a_sample_runs_some_workgroups_and_probes_others(work, profile):
    body = f"""mov.u32 %r4, %ctaid.x; rem.u32 %r4, %r4, 3; setp.ne.u32 %p0, %r4, 0; @%p0 ret;
        {work} ld.global.b32 %r0, [%base];"""
    for options, want in {
        (): (30, 10, 10),
        ("--sample=2",): (4, 2, 2),
        ("--sample=2", "--probe=3"): (13, 5, 2),
        ("--sample=2", "--probe=99"): (30, 10, 2),
    }.items():
        launch = profile(body, *options, grid=30)
        assert (launch.started, launch.working, launch.whole) == want
        assert (launch.workgroups, launch.loads[0].transactions) == (30, launch.whole)


def test_the_table_has_registers_from_ptxas():
    needs(ptxas.find(), "ptxas")
    result = run(launching("st.global.b32 [%own], %t;", grid=3), "--profile")
    *cells, registers, spilled, on_an_sm = result.stderr.splitlines()[1].split()
    assert cells == ["test", "3", "3", "3", "0", "0", "100%", "384", "0", "0", "0", "none"]
    assert 0 < int(registers) <= 16
    assert (spilled, on_an_sm) == ("0", "25")


@pytest.mark.parametrize(
    ("registers", "threads", "shared_bytes", "want"),
    [
        (128, 256, 0, 2),
        (129, 256, 0, 1),
        (168, 128, 0, 3),
        (32, 1024, 0, 2),
        (32, 32, 0, 32),
        (64, 128, 113 << 10, 2),
        (64, 128, 114 << 10, 1),
    ],
)
def test_occupancy(registers, threads, shared_bytes, want):
    assert ptxas.workgroups_on_an_sm(registers, threads, shared_bytes) == want
