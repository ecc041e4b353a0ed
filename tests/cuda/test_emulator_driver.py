"""The emulated driver: misuses that it catches, when work runs, and the faults that it injects."""

import sys

import pytest

from scripts.cuda_emulator.counts import events, steps
from tests.cuda.emulated import emulate
from tests.cuda.programs import kernel, output, run, source, violation

STORE = kernel("st.global.b32 [%own], %t;")
ON_CARD_1 = "other = use_card(1); other_stream = new_stream()\n"

# A program with a bug, and the message.
MISUSES = {
    "no context": (
        "make('cuCtxPopCurrent_v2'); device_memory(4)",
        "cuMemAlloc_v2: this thread has no current context",
    ),
    "no context on a new thread": (
        "import threading; threading.Thread(target=new_stream).start()",
        "cuStreamCreate: this thread has no current context",
    ),
    "a released context": (
        "call('cuDevicePrimaryCtxRelease_v2', 0); device_memory(4)",
        "card 0's context has been released",
    ),
    "another card's module": (
        ON_CARD_1 + "launch(empty, other_stream, 0)",
        "kernel test was loaded on card 0, and is launched on a stream of card 1",
    ),
    "another card's stream": (
        ON_CARD_1 + "launch(empty, stream, 0)",
        "launched on a stream of card 0 while card 1's context is current",
    ),
    "another card's event": (
        ON_CARD_1 + "submit(stream)",
        "an event of card 1 is recorded on a stream of card 0",
    ),
    "a kernel on another card's memory": (
        "memory = device_memory(256)\n"
        + ON_CARD_1
        + f"launch(load({STORE!r}), other_stream, memory); call('cuCtxSynchronize')",
        "is of another card, without peer access",
    ),
    "a fill of another card's memory": (
        ON_CARD_1 + "call('cuMemsetD8Async', device_memory(4), 0, 4, stream)",
        "a stream of card 0 touches memory of card 1 without peer access",
    ),
    "a copy from another card's pool": (
        "pooled = make('cuMemAllocFromPoolAsync', 4, new_pool(0), stream)\n"
        + ON_CARD_1
        + "call('cuMemcpyAsync', device_memory(4), pooled, 4, other_stream)",
        "a stream of card 1 touches memory of card 0 without peer access",
    ),
    "a copy past the end": (
        "call('cuMemcpyAsync', device_memory(8) + 4, device_memory(8), 8, stream)",
        "the destination is out of bounds: 8 bytes at offset 4 of an allocation of 8",
    ),
    "a misaligned fill": (
        "call('cuMemsetD32Async', device_memory(8) + 2, 0, 1, stream)",
        "misaligned fill",
    ),
    "a free before a queued copy": (
        "memory = make('cuMemHostAlloc', 4, 0)\n"
        "call('cuMemcpyAsync', device_memory(4), memory, 4, stream)\n"
        "call('cuMemFreeHost', memory); call('cuCtxSynchronize')",
        "use after free: the memory of a queued copy was freed before it ran",
    ),
    "a free before a queued kernel": (
        f"memory = make('cuMemAlloc_v2', 256); launch(load({STORE!r}), stream, memory)\n"
        "call('cuMemFree_v2', memory); device_memory(256); call('cuCtxSynchronize')",
        "a use after free: no allocation holds it",
    ),
    "a kernel queued after a free": (
        "memory = make('cuMemAllocFromPoolAsync', 256, new_pool(0), stream)\n"
        "call('cuMemFreeAsync', memory, stream)\n"
        f"launch(load({STORE!r}), stream, memory); call('cuCtxSynchronize')",
        "a use after free: no allocation holds it",
    ),
    "an unload before a queued kernel": (
        "module = make('cuModuleLoadDataEx', empty_ptx.encode(), 0, None, None)\n"
        "launch(make('cuModuleGetFunction', module, b'test'), stream, 0)\n"
        "call('cuModuleUnload', module); call('cuCtxSynchronize')",
        "the module of kernel test was unloaded before it ran",
    ),
    "a double free": ("call('cuMemFree_v2', device_memory(4))", "is freed twice"),
    "the wrong free": (
        "call('cuMemFreeHost', device_memory(4))",
        "this call cannot free device memory",
    ),
    "a destroyed event": (
        "event = make('cuEventCreate', 0); call('cuEventDestroy_v2', event)\n"
        "call('cuEventSynchronize', event)",
        "this event has been destroyed",
    ),
    "an empty grid": ("launch(empty, stream, 0, grid=0)", "the grid is empty"),
    "too many threads": ("launch(empty, stream, 0, block=1025)", "the block is too large"),
    "too much shared memory": (
        "launch(empty, stream, 0, shared=49153)",
        "more shared memory than the function's attribute allows",
    ),
    "leaked memory": (
        "make('cuMemAlloc_v2', 100); make('cuMemAlloc_v2', 20)",
        "leaked 120 bytes of device memory in 2 allocations on card 0",
    ),
    "leaked pinned memory": ("make('cuMemHostAlloc', 8, 0)", "leaked 8 bytes of pinned memory"),
    "a leaked stream": ("make('cuStreamCreate', 1)", "leaked 1 stream on card 0"),
    "a leaked event": (ON_CARD_1 + "make('cuEventCreate', 0)", "leaked 1 event on card 1"),
    "a leaked module": (
        "make('cuModuleLoadDataEx', empty_ptx.encode(), 0, None, None)",
        "leaked 1 module",
    ),
    "a call that it lacks": ("make('cuCtxCreate_v2', 0, 0)", "cuCtxCreate_v2: unknown driver call"),
    "a call that it has never heard of": (
        "call('cuGetProcAddress', b'cuArrayCreate', byref(c_uint64()), 11030, 0)",
        "unknown driver call cuArrayCreate",
    ),
}


@pytest.mark.parametrize("name", MISUSES)
def test_a_misuse_is_caught(name):
    program, message = MISUSES[name]
    assert message in violation(run(program, "--cards=2"))


def test_what_unified_addressing_allows_between_cards():
    program = f"""
        host, words = pinned_words(128)
        first = device_memory(256)
        launch(load({STORE!r}), stream, first)
        written = submit(stream)

        use_card(1)
        other_stream = new_stream()
        second = device_memory(256)
        store = load({STORE!r})
        call("cuStreamWaitEvent", other_stream, written, 0)
        call("cuMemcpyAsync", second, first, 256, other_stream)
        call("cuMemcpyAsync", host, second, 256, other_stream)
        launch(store, other_stream, host + 256)
        call("cuCtxEnablePeerAccess", context, 0)
        launch(store, other_stream, first)
        call("cuStreamSynchronize", other_stream)
        print(list(words) == 2 * list(range(64)))
    """
    assert output(program, "--cards=2") == ["True"]


@pytest.mark.parametrize(("ending", "status"), [("os._exit(0)", 0), ("sys.exit(3)", 3)])
def test_only_a_clean_exit_is_checked_for_leaks(ending, status):
    result = run(f"import os, sys; {ending}")
    assert (result.returncode, result.stderr) == (status, "")


@pytest.mark.parametrize(("options", "fresh"), [((), 0xFFFFFFFF), (("--no-kernels",), 0)])
def test_work_runs_only_when_it_is_waited_for(options, fresh):
    program = """
        host, words = pinned_words(4)
        pageable = c_uint64(5)
        memory = device_memory(12)
        call("cuMemcpyHtoDAsync_v2", memory, host, 4, stream)
        call("cuMemcpyHtoDAsync_v2", memory + 4, byref(pageable), 4, stream)
        call("cuMemcpyAsync", host + 4, memory, 12, stream)
        done = submit(stream)
        call("cuMemsetD16Async", host, 0x0102, 8, stream)
        words[0] = 9  # Too early: the copy has not read pinned memory yet.
        pageable.value = 9
        print(status("cuEventQuery", done), *words[1:])
        print(status("cuEventSynchronize", done), *words[1:])
        print(status("cuStreamSynchronize", stream), hex(words[3]))
    """
    assert " ".join(output(program, *options)) == (
        f"CUDA_ERROR_NOT_READY 0 0 0 CUDA_SUCCESS 9 5 {fresh} CUDA_SUCCESS 0x1020102"
    )


def test_a_copy_within_the_host_waits_for_the_stream():
    program = f"""
        host, words = pinned_words(65)
        launch(load({STORE!r}), stream, host)
        call("cuMemcpyAsync", host + 256, host + 12, 4, stream)
        print(words[64])
    """
    assert output(program) == ["3"]


# It sets word 0, and runs until word 1 is set.
SPIN = kernel("""
    st.global.b32 [%base], 1;
    spin: ld.global.b32 %r0, [%base+4]; setp.eq.u32 %p0, %r0, 0; @%p0 bra spin;
""")


def test_a_running_kernel_does_not_block_a_thread_that_queues_more():
    program = f"""
        import threading
        host, words = pinned_words(2)
        launch(load({SPIN!r}), stream, host)
        waiter = threading.Thread(target=call, args=("cuEventSynchronize", submit(stream)))
        waiter.start()
        while not words[0]:
            pass
        launch(empty, stream, device_memory(4))
        submit(stream)
        print(waiter.is_alive())
        words[1] = 1
        waiter.join()
        call("cuCtxSynchronize")
    """
    assert output(program) == ["True"]


def test_a_free_during_a_kernel_is_caught():
    program = f"""
        import threading
        words = (ctypes.c_uint32 * 2)()
        call("cuMemHostRegister_v2", words, 8, 0)
        launch(load({SPIN!r}), stream, ctypes.addressof(words))
        waiter = threading.Thread(target=status, args=("cuStreamSynchronize", stream))
        waiter.start()
        while not words[0]:
            pass
        call("cuMemHostUnregister", words)
        words[1] = 1
        waiter.join()
    """
    assert "memory was freed while kernel test used it" in violation(run(program))


def test_a_read_only_mapping_can_be_pinned_only_as_such():
    program = """
        import mmap
        library = ctypes.CDLL(None)
        library.mmap.restype = ctypes.c_void_p
        page = library.mmap(None, 4096, mmap.PROT_READ, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, None)
        print(status("cuMemHostRegister_v2", page, 4096, 0))
        print(status("cuMemHostRegister_v2", page, 4096, 8))
        call("cuMemHostUnregister", page)
    """
    assert output(program) == ["CUDA_ERROR_INVALID_VALUE", "CUDA_SUCCESS"]


def test_each_card_has_its_own_memory():
    program = """
        device_memory(2 << 20)
        print(status("cuMemAlloc_v2", byref(c_uint64()), 2 << 20))
        print(make("cuMemGetInfo_v2", byref(c_uint64())) >> 20)
        use_card(1)
        print(make("cuMemGetInfo_v2", byref(c_uint64())) >> 20)
    """
    assert output(program, "--cards=2", "--memory=3") == ["CUDA_ERROR_OUT_OF_MEMORY", "1", "3"]


@pytest.mark.parametrize("options", [(), ("--no-kernels",)])
def test_an_injected_kernel_fault_shows_late_and_then_sticks(options):
    program = """
        launch(empty, stream, 0)
        first = submit(stream)
        launch(empty, stream, 0)
        second = submit(stream)
        device_memory(4)
        print(status("cuEventSynchronize", first), status("cuEventSynchronize", second))
        print(status("cuMemAlloc_v2", byref(c_uint64()), 4), status("cuCtxSynchronize"))
    """
    said = output(program, "--inject=kernel-fault:2", *options)
    assert said == ["CUDA_SUCCESS", *["CUDA_ERROR_ILLEGAL_ADDRESS"] * 3]


def test_an_injected_allocation_fails_once():
    program = """
        pinned_words(1)
        device_memory(4)
        print(status("cuMemAllocFromPoolAsync", byref(c_uint64()), 4, new_pool(0), stream))
        device_memory(4)
    """
    assert output(program, "--inject=allocation:2") == ["CUDA_ERROR_OUT_OF_MEMORY"]


def test_a_lost_card_fails_every_call_and_spares_the_other():
    program = """
        launch(empty, stream, 0)
        try:
            launch(empty, stream, 0)
        except CudaError as error:
            print(error)
        print(status("cuStreamSynchronize", stream), status("cuDeviceGet", byref(c_uint64()), 0))
        use_card(1)
        launch(load(empty_ptx), new_stream(), 0)
        print(status("cuCtxSynchronize"))
    """
    said = output(program, "--cards=2", "--inject=lost-card:2")
    assert said == [*["CUDA_ERROR_UNKNOWN"] * 3, "CUDA_SUCCESS"]


def test_an_injection_fires_once_among_all_processes():
    child = source("launch(empty, stream, 0); print(status('cuCtxSynchronize'))")
    thrice = 'for _ in 1 2 3; do "$0" -S -c "$1"; done'
    result = emulate("sh", "-c", thrice, sys.executable, child, options=["--inject=kernel-fault:2"])
    assert result.stdout.split() == ["CUDA_SUCCESS", "CUDA_ERROR_ILLEGAL_ADDRESS", "CUDA_SUCCESS"]
    assert result.returncode == 0


STEP = f"""
        embed = load({kernel(name="Embed_1")!r}, "Embed_1")
        host, _ = pinned_words(2)
        memory = device_memory(8)

        def queue_step():
            call("cuMemcpyAsync", memory, host, 4, stream)
            call("cuMemcpyAsync", memory + 4, memory, 4, stream)
            launch(embed, stream, 0, grid=3)
            launch(empty, stream, 0)
            call("cuMemcpyAsync", host + 4, memory, 4, stream)
            submit(stream)  # The second record ends no work.
            return submit(stream)
"""


@pytest.mark.parametrize("options", [(), ("--no-kernels",)])
def test_hold_shows_which_steps_had_nothing_queued_behind_them(options, tmp_path):
    program = f"""{STEP}
        first, second = queue_step(), queue_step()
        call("cuEventSynchronize", first)
        call("cuEventSynchronize", second)
    """
    output(program, "--hold", f"--log={tmp_path / 'log'}", *options)
    assert [step.starved for step in steps(tmp_path / "log")] == [0, 1]


def test_steps_are_counted_even_when_they_overlap(tmp_path):
    program = f"""{STEP}
        call("cuMemcpyAsync", memory, host, 8, stream)  # As weights are loaded.
        call("cuEventSynchronize", submit(stream))
        first, second = queue_step(), queue_step()
        call("cuEventSynchronize", first)
        call("cuMemFree_v2", make("cuMemAlloc_v2", 100))
        third = queue_step()
        call("cuEventSynchronize", second)
        call("cuEventSynchronize", third)
    """
    log = tmp_path / "log"
    result = run(program, f"--log={log}", "--counts")
    assert result.returncode == 0
    counted = steps(log)
    assert [(step.allocations, step.frees) for step in counted] == [(0, 0), (1, 1), (0, 2)]
    for step in counted:
        assert (step.uploads, step.device_copies, step.launches, step.downloads) == (1, 1, 2, 1)
        assert (step.submissions, step.host_waits) == (1, 1)
    header, *rows = (line.split() for line in result.stderr.splitlines())
    assert [row[header.index("frees")] for row in rows] == ["0", "1", "2"]

    logged = events(log)
    launch = next(event for event in logged if event["event"] == "launch")
    assert (launch["card"], launch["kernel"], launch["grid"]) == (0, "Embed_1", [3, 1, 1])
    allocations = [(e["kind"], e["bytes"], e["in_use"]) for e in logged if e["event"] == "allocate"]
    assert allocations == [("pinned", 8, 0), ("device", 8, 8), ("device", 100, 108)]
