"""The emulator catches a planted bug of each kind in a kernel, and passes the mended kernel."""

import pytest

from tests.cuda.programs import kernel, output, run, violation

MMA = """mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32
    {%r0, %r1, %r2, %r3}, {%t, %t, %t, %t}, {%t, %t}, {%r4, %r4, %r4, %r4};"""
WRITE = "st.shared.b32 [%slot], %t;"
READ = "ld.shared.b32 %r0, [%shared+252];"
COPY = "cp.async.ca.shared.global [%slot], [%own], 4;"
OWN_READ = "ld.shared.b32 %r0, [%slot];"
WGMMA = (
    "wgmma.fence.sync.aligned; wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 "
    "{%r0, %r1, %r2, %r3}, {%t, %t, %t, %t}, 0x80000, 1, 1, 1, 0; wgmma.commit_group.sync.aligned;"
)
WGMMA_WAIT = "wgmma.wait_group.sync.aligned"
GRID_WAIT = "griddepcontrol.wait;"
ILLEGAL = "ILLEGAL_ADDRESS"
MISALIGNED = "MISALIGNED_ADDRESS"
FAILED = "LAUNCH_FAILED"

# Each has a kernel with a gap, what fills it in the bug and in the mended kernel, the message, and
# the card's error. 64 threads run on 256 bytes of global memory and 256 of shared memory.
BUGS = {
    "store past the end": ("st.global.b32 [%own+?], %t;", "4", "0", "out of bounds", ILLEGAL),
    "load before the start": ("ld.global.b32 %r0, [%own+?];", "-4", "0", "out of bounds", ILLEGAL),
    "shared load past the end": (
        "ld.shared.b32 %r0, [%slot+?];",
        "4",
        "0",
        "shared load at 0x100 is out of bounds",
        ILLEGAL,
    ),
    "shared store before the start": (
        "st.shared.b32 [%slot+?], %t;",
        "-4",
        "0",
        "shared store at 0xfffffffffffffffc is out of bounds",
        ILLEGAL,
    ),
    "misaligned vector": (
        "ld.global.v4.b32 {%r0, %r1, %r2, %r3}, [%base+?];",
        "8",
        "16",
        "misaligned global load of 16 bytes",
        MISALIGNED,
    ),
    "misaligned shared word": (
        "ld.shared.b32 %r0, [%shared+?];",
        "2",
        "4",
        "misaligned shared load of 4 bytes",
        MISALIGNED,
    ),
    "read after write": (
        f"{WRITE} ? ld.shared.b32 %r0, [%shared];",
        "",
        "bar.sync 0;",
        "shared memory race at 0: a read after another thread's write",
        FAILED,
    ),
    "write after read": (
        f"{READ} ? {WRITE}",
        "",
        "bar.sync 0;",
        "a write after another thread's read",
        FAILED,
    ),
    "write after write": (
        "st.shared.b32 [%shared], ?;",
        "%t",
        "7",
        "a write after another thread's write",
        FAILED,
    ),
    "overlapping halves": (
        "mad.wide.u32 %rd0, %t, 2, %shared; st.shared.b16 [%rd0], 1; ld.shared.b16 %h0, [%rd0+?];",
        "2",
        "0",
        "a read after another thread's write",
        FAILED,
    ),
    "a warp skips a barrier": (
        "setp.ge.u32 %p0, %t, ?; @%p0 bra end; bar.sync 0; end:",
        "32",
        "64",
        "divergent barrier: only 32 of 64 threads",
        FAILED,
    ),
    "lanes wait at different barriers": (
        "setp.lt.u32 %p0, %t, ?; @%p0 bra other; bar.sync 0; ret; other: bar.sync 0;",
        "5",
        "0",
        "divergent barrier: only 5 of 64 threads",
        FAILED,
    ),
    "half a warp multiplies": (
        f"setp.ge.u32 %p0, %t, ?; @%p0 bra end; {MMA} end:",
        "16",
        "32",
        "divergent warp: only 16 of 32 lanes",
        FAILED,
    ),
    "a cached load of fresh data": (
        "st.global.b32 [%own], %t; ld.global?.b32 %r0, [%own];",
        ".nc",
        "",
        "reads what this launch wrote",
        FAILED,
    ),
    "a copy is read too early": (
        f"{COPY} cp.async.commit_group; cp.async.wait_group ?; bar.sync 0; {OWN_READ}",
        "1",
        "0",
        "a read before the wait for an earlier cp.async",
        FAILED,
    ),
    "a copy is in no group": (
        f"{COPY} ? cp.async.wait_group 0; {WRITE}",
        "",
        "cp.async.commit_group;",
        "a write before the wait for an earlier cp.async",
        FAILED,
    ),
    "another thread's copy is read with the barrier before the wait": (
        f"{COPY} bar.sync 0; cp.async.wait_all; ? ld.shared.b32 %r0, [%shared];",
        "",
        "bar.sync 0;",
        "a read after another thread's write",
        FAILED,
    ),
    "a copy overwrites what is being read": (
        f"{READ} ? {COPY}",
        "",
        "bar.sync 0;",
        "a cp.async after another thread's read",
        FAILED,
    ),
    "a copy from past the end": (
        "cp.async.ca.shared.global [%slot], [%own+256], 4, ?;",
        "1",
        "0",
        "out of bounds",
        ILLEGAL,
    ),
    "a warp's barrier is used between warps": (
        f"{WRITE} ? ld.shared.b32 %r0, [%shared];",
        "bar.warp.sync -1;",
        "bar.sync 0;",
        "a read after another thread's write",
        FAILED,
    ),
    "ldmatrix of fresh data": (
        f"{WRITE} ? ldmatrix.sync.aligned.m8n8.x1.shared.b16 {{%r0}}, [%shared];",
        "",
        "bar.sync 0;",
        "a read after another thread's write",
        FAILED,
    ),
    "a counter is read while it counts": (
        "atom.shared.add.u32 %r1, [%shared], 1; ? ld.shared.b32 %r0, [%shared];",
        "",
        "bar.sync 0;",
        "a read after another thread's atomic",
        FAILED,
    ),
}

# These run twice, on a warpgroup of 128 threads with 512 bytes of each memory.
HOPPER_BUGS = {
    "wgmma's operand is overwritten": (
        f"{WGMMA} {WGMMA_WAIT} ?; bar.sync 0; {WRITE}",
        "1",
        "0",
        "a write before the wait for an earlier wgmma",
    ),
    "another warp's wgmma may still read": (
        f"{WGMMA} bar.sync 0; {WGMMA_WAIT} 0; ? {WRITE}",
        "",
        "bar.sync 0;",
        "shared memory race",
    ),
    "no proxy fence": (
        f"{WRITE} ? bar.sync 0; {WGMMA}",
        "",
        "fence.proxy.async;",
        "no fence.proxy.async since it was written",
    ),
    "a prefetch past the end": (
        "cp.async.bulk.prefetch.L2.global [%base], ?;",
        "528",
        "512",
        "ends past its allocation",
    ),
    "a store before the wait": (
        f"? st.global.b32 [%own], %t; {GRID_WAIT}",
        "",
        GRID_WAIT,
        "comes before griddepcontrol.wait",
    ),
    "a load before the wait": (
        f"ld.global.b8 %h0, [%own+?]; {GRID_WAIT} st.global.b8 [%own], 1;",
        "0",
        "1",
        "reads what an overlapped launch wrote, before griddepcontrol.wait",
    ),
    "a copy before the wait": (
        f"? {COPY} {GRID_WAIT} st.global.b8 [%own], 1;",
        "",
        GRID_WAIT,
        "reads what an overlapped launch wrote, before griddepcontrol.wait",
    ),
    "a cached load after the wait": (
        f"{GRID_WAIT} ld.global?.b32 %r0, [%own]; st.global.b32 [%own], %t;",
        ".nc",
        "",
        "may be moved above griddepcontrol.wait",
    ),
    "no thread waits": (f"? {GRID_WAIT}", "ret;", "", "every thread exits before"),
    "a variable is overrun": (
        "{ .global .align 4 .u32 counts[2]; mov.u64 %rd0, counts; } st.global.b32 [%rd0+?], 1;",
        "8",
        "4",
        "out of bounds",
    ),
}


def program(body, size=256):
    return f"""
        launch(load({kernel(body)!r}), stream, device_memory({size}))
        print(status("cuStreamSynchronize", stream))
    """


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught(name):
    body, bug, mended, message, error = BUGS[name]
    assert output(program(body.replace("?", mended))) == ["CUDA_SUCCESS"]
    result = run(program(body.replace("?", bug)))
    assert message in violation(result)
    assert "kernel test, PTX line 17" in violation(result)
    assert result.stdout.split() == [f"CUDA_ERROR_{error}"]


@pytest.mark.parametrize("name", HOPPER_BUGS)
def test_a_planted_bug_is_caught_on_sm_90a(name):
    body, bug, mended, message = HOPPER_BUGS[name]

    def twice(filling):
        return f"""
            function = load({kernel(body.replace("?", filling), target="sm_90a")!r})
            memory = device_memory(512)
            for _ in range(2):
                launch(function, stream, memory, block=128, shared=512)
            print(status("cuStreamSynchronize", stream))
        """

    assert output(twice(mended)) == ["CUDA_SUCCESS"]
    assert message in violation(run(twice(bug)))


def test_launches_that_trigger_before_their_wait_overlap_further_back():
    trigger = "griddepcontrol.launch_dependents;"

    def chain(*middle):
        bodies = ["st.global.b32 [%own], %t;", *middle, f"ld.global.b32 %r0, [%own]; {GRID_WAIT}"]
        return f"""
            memory = device_memory(256)
            for ptx in {[kernel(body, target="sm_90a") for body in bodies]!r}:
                launch(load(ptx), stream, memory)
            print(status("cuStreamSynchronize", stream))
        """

    early = trigger + GRID_WAIT
    assert output(chain(early, GRID_WAIT + trigger, early)) == ["CUDA_SUCCESS"]
    assert "reads what an overlapped launch wrote" in violation(run(chain(early, early)))


def test_a_word_that_starts_in_bounds_may_not_end_out_of_them():
    line = violation(run(program("st.global.b32 [%own], %t;", size=254)))
    assert "ends past its allocation" in line and "thread 63" in line


def test_lanes_that_branch_apart_meet_again_wherever_the_branch_is_placed():
    body = f"""
        setp.lt.u32 %p0, %t, 7; @%p0 bra aside;
        join: {MMA} bar.sync 0; ret;
        aside: mov.b32 %r4, 0; bra join;
    """
    assert output(program(body)) == ["CUDA_SUCCESS"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("brkpt;", "unknown opcode brkpt in kernel test (PTX line 17)"),
        ("add.rz.f32 %r0, %r1, %r2;", "unknown opcode add.rz.f32"),
        ("add.s64 %r0, %rd1, %rd2;", "the opcode add.s64 does not take these operands"),
        (".local .b8 stack[8];", "unknown directive .local"),
        ("mov.u32 %r0, %clock;", "unknown name %clock"),
        (GRID_WAIT, "the opcode griddepcontrol.wait needs .target sm_90 or later"),
        (WGMMA, "needs .target sm_90a"),
    ],
)
@pytest.mark.parametrize("options", [(), ("--no-kernels",)])
def test_ptx_that_it_does_not_know_is_refused_by_name(body, message, options):
    result = run(f"load({kernel(body)!r})", *options)
    assert message in violation(result)
    assert "CUDA_ERROR_INVALID_PTX" in result.stderr


def test_a_narrow_store_of_a_float_is_refused():
    body = "add.rn.f32 %r0, %r1, %r1; ? st.global.b8 [%own], %r2;"
    assert output(program(body.replace("?", "cvt.rni.s32.f32 %r2, %r0;"))) == ["CUDA_SUCCESS"]
    result = run(program(body.replace("?", "mov.b32 %r2, %r0;")))
    assert "ptxas miscompiles st.global.b8 of a float's low bits" in violation(result)


def test_ptx_for_a_later_card_is_refused():
    assert "PTX for sm_80 cannot run on a card of sm_75" in violation(run("", "--capability=7.5"))


def test_sm_90a_runs_on_no_later_card_and_needs_ptx_8():
    ptx = kernel(target="sm_90a")
    later = run(f"load({ptx!r})", "--capability=10.0")
    assert "PTX for sm_90a cannot run on a card of sm_100" in violation(later)
    assert "needs .version 8.0" in violation(run(f"load({ptx.replace('8.1', '7.8')!r})"))


def test_a_smaller_card_has_less_shared_memory():
    assert output(f"call('cuFuncSetAttribute', empty, 8, {99 << 10})", "--capability=8.6") == []
    result = run(f"call('cuFuncSetAttribute', empty, 8, {100 << 10})", "--capability=8.6")
    assert "asks for 102400 bytes of shared memory" in violation(result)
