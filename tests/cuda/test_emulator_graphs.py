"""CUDA graphs on the emulated card."""

import pytest

from scripts.cuda_emulator import counts
from tests.cuda.programs import kernel, output, run, violation


def updating(instruction, target="sm_80", before=""):
    body = f"{before} ld.global.b32 %r0, [%own]; {instruction}; st.global.b32 [%own], %r0;"
    return f"load({kernel(body, target=target)!r})"


WAIT = "griddepcontrol.wait;"
START = f"""
        host, words = pinned_words(128)
        graph = new_graph()
        add = {updating("add.s32 %r0, %r0, 1")}
        triple = {updating("mul.lo.s32 %r0, %r0, 3", "sm_90a", WAIT)}
        first = add_kernel(graph, add, host)
"""
FINISH = """
        call("cuGraphLaunch", instantiate(graph), stream)
        call("cuCtxSynchronize")
        print(words[0])
"""


def test_a_graph_fills_launches_and_copies_each_time_it_is_launched(tmp_path):
    program = f"""{START}
        fill = words_64(host + 256, 0, 4 << 32 | 7, 1, 1)
        filled = make("cuGraphAddMemsetNode", graph, None, 0, fill, context)
        joined = make("cuGraphAddEmptyNode", graph, words_64(first, filled), 2)
        last = add_kernel(graph, triple, host, joined)
        memory = device_memory(8)
        ends = [0, 0, 0, 0, 1, host, 0, 0, 0, 0, 0, 4, 0, 0, 0, 2, 0, memory, 0, 0, 0, 0]
        make("cuGraphAddMemcpyNode", graph, words_64(last), 1, words_64(*ends, 4, 1, 1), context)
        executable = instantiate(graph)
        for _ in range(2):
            call("cuGraphLaunch", executable, stream)
        call("cuMemcpyAsync", host + 260, memory + 4, 4, stream)
        print(words[0])
        call("cuCtxSynchronize")
        print(words[0], words[64], words[65])
    """
    assert output(program, "--log", tmp_path / "log") == ["0", "12", "7", "12"]
    kinds = [each["event"] for each in counts.events(tmp_path / "log")]
    assert kinds[kinds.index("graph") :][:5] == ["graph", "fill", "launch", "launch", "copy"]


def test_a_missing_edge_gives_wrong_results():
    assert output(f"{START}        add_kernel(graph, triple, host, first){FINISH}") == ["3"]
    assert output(f"{START}        add_kernel(graph, triple, host){FINISH}") == ["1"]


def test_edges_can_be_read_and_made_programmatic(tmp_path):
    program = f"""{START}
        last = add_kernel(graph, triple, host, first)
        earlier, later, count = words_64(9, 9), words_64(9, 9), c_uint64(2)
        call("cuGraphGetEdges", graph, earlier, later, byref(count))
        assert (earlier[:], later[:], count.value) == ([first, 0], [last, 0], 1)
        refused = status("cuGraphGetEdges", graph, earlier, later, byref(c_uint64(0)))
        assert refused == "CUDA_ERROR_INVALID_VALUE"
        params, answer = words_64(*[0] * 9), c_uint64()
        call("cuGraphKernelNodeGetParams_v2", last, params)
        call("cuGraphNodeGetType", last, byref(answer))
        print(answer.value, make("cuFuncGetAttribute", 5, params[0]))
        call("cuGraphRemoveDependencies", graph, earlier, later, 1)
        add_programmatic_edge(graph, first, last)
        print(status("cuGraphGetEdges", graph, earlier, later, byref(count))){FINISH}"""
    assert output(program, "--log", tmp_path / "log") == ["0", "90", "CUDA_ERROR_LOSSY_QUERY", "3"]
    (launched,) = (each for each in counts.events(tmp_path / "log") if each["event"] == "graph")
    assert (launched["nodes"], launched["programmatic_edges"]) == (2, 1)


EARLY = updating("add.s32 %r0, %r0, 1", "sm_90a", f"ld.global.b32 %r1, [%own]; {WAIT}")
MISTAKES = {
    "no griddepcontrol.wait": "add_programmatic_edge(graph, first, add_kernel(graph, add, host))",
    "joins only kernels": (
        "empty = make('cuGraphAddEmptyNode', graph, words_64(first), 1);"
        "add_programmatic_edge(graph, empty, add_kernel(graph, triple, host))"
    ),
    "an empty node has no dependencies": "make('cuGraphAddEmptyNode', graph, None, 0)",
    "has it already": "add_programmatic_edge(graph, first, add_kernel(graph, triple, host, first))",
    "no such edge": "call('cuGraphRemoveDependencies', graph, words_64(first), words_64(first), 1)",
    "has a cycle": (
        "last = add_kernel(graph, add, host, first);"
        "call('cuGraphAddDependencies', graph, words_64(last), words_64(first), 1)"
    ),
    "use after free": (
        "memory = make('cuMemAlloc_v2', 256); add_kernel(graph, add, memory);"
        "call('cuMemFree_v2', memory)"
    ),
    "leaked 1 executable graph": "make('cuGraphInstantiateWithFlags', graph, 0)",
    # Another kernel runs between the two.
    "reads what an overlapped launch wrote": (
        f"last = add_kernel(graph, {EARLY}, host, add_kernel(graph, empty, host, first));"
        "add_programmatic_edge(graph, first, last)"
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_caught(message):
    assert message in violation(run(f"{START}        {MISTAKES[message]}{FINISH}"))


def test_a_variable_starts_as_zeros_and_lasts_as_long_as_its_module():
    body = """{ .global .align 4 .u32 counts[4]; mov.u64 %rd0, counts; }
        atom.acq_rel.gpu.global.inc.u32 %r0, [%rd0+12], 99; st.global.b32 [%own], %r0;"""
    program = f"""
        host, words = pinned_words(1)
        one, other = (load({kernel(body)!r}) for _ in range(2))
        for function in (one, one, other, one):
            launch(function, stream, host, block=1)
            call("cuCtxSynchronize")
            print(words[0])
    """
    assert output(program) == ["0", "1", "0", "2"]
