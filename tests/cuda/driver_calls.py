"""CUDA's driver API through ctypes, for the small programs that test the emulator itself."""

import ctypes
from ctypes import byref, c_uint64

cuda = ctypes.CDLL("libcuda.so.1")
_cleanups = []


class CudaError(Exception):
    pass


def status(name, *arguments):
    """Makes a call, and returns the name of its result. An integer is passed in 64 bits."""
    passed = [c_uint64(each) if isinstance(each, int) else each for each in arguments]
    text = ctypes.c_char_p()
    cuda.cuGetErrorName(getattr(cuda, name)(*passed), byref(text))
    return text.value.decode()


def call(name, *arguments):
    if (result := status(name, *arguments)) != "CUDA_SUCCESS":
        raise CudaError(result)


def make(name, *arguments):
    """Makes a call whose first argument receives its result."""
    result = c_uint64()
    call(name, byref(result), *arguments)
    return result.value


def owned(destroy, name, *arguments):
    """Makes an object that `clean_up` destroys."""
    made = make(name, *arguments)
    _cleanups.append((destroy, made))
    return made


def clean_up():
    while _cleanups:
        status(*_cleanups.pop())


def use_card(index):
    call("cuInit", 0)
    context = make("cuDevicePrimaryCtxRetain", index)
    call("cuCtxSetCurrent", context)
    return context


def new_stream():
    return owned("cuStreamDestroy_v2", "cuStreamCreate", 1)


def new_event():
    return owned("cuEventDestroy_v2", "cuEventCreate", 0)


def new_pool(card):
    return owned("cuMemPoolDestroy", "cuMemPoolCreate", (ctypes.c_int * 22)(1, 0, 1, card))


def device_memory(size):
    return owned("cuMemFree_v2", "cuMemAlloc_v2", size)


def pinned_words(count):
    """Returns the address of some pinned 32-bit words, and an array over them."""
    address = owned("cuMemFreeHost", "cuMemHostAlloc", 4 * count, 0)
    words = (ctypes.c_uint32 * count).from_address(address)
    words[:] = [0] * count
    return address, words


def load(ptx, name="test"):
    module = owned("cuModuleUnload", "cuModuleLoadDataEx", ptx.encode(), 0, None, None)
    return make("cuModuleGetFunction", module, name.encode())


def launch(function, stream, pointer, grid=1, block=64, shared=256):
    argument = c_uint64(pointer)
    params = (c_uint64 * 1)(ctypes.addressof(argument))
    call("cuLaunchKernel", function, grid, 1, 1, block, 1, 1, shared, stream, params, None)


def new_graph():
    return owned("cuGraphDestroy", "cuGraphCreate", 0)


def words_64(*values):
    return (c_uint64 * len(values))(*values)


def add_kernel(graph, function, pointer, *parents):
    """Adds a node of one block of 64 threads."""
    argument = c_uint64(pointer)
    params = words_64(ctypes.addressof(argument))
    shape = (ctypes.c_uint32 * 8)(1, 1, 1, 64, 1, 1, 256)
    node = words_64(function, *(c_uint64 * 4).from_buffer(shape), ctypes.addressof(params), 0)
    return make("cuGraphAddKernelNode", graph, words_64(*parents), len(parents), node)


def add_programmatic_edge(graph, earlier, later):
    data = (ctypes.c_uint8 * 8)(1, 0, 1)
    call("cuGraphAddDependencies_v2", graph, words_64(earlier), words_64(later), data, 1)


def instantiate(graph):
    return owned("cuGraphExecDestroy", "cuGraphInstantiate_v2", graph, None, None, 0)


def submit(stream):
    event = new_event()
    call("cuEventRecord", event, stream)
    return event
