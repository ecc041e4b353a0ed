"""One shape on the device: compared with torch, then timed whole and kernel by kernel."""

import math
import re
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import iree.runtime as iree
import numpy as np
import torch

from scripts.gpu_check import pieces
from scripts.gpu_check.baseline import Baseline
from scripts.gpu_check.shapes import PAGE_SIZE, Shape, random_tensor
from sharkrun.bundle.signature import READ_WORDS
from sharkrun.export.compiler.targets import Target
from sharkrun.export.known_answer import known_answer
from sharkrun.runtime import known_answer as known
from sharkrun.runtime.devices.device import Device, DeviceArray
from sharkrun.runtime.program.batch import TableSpec
from sharkrun.runtime.program.model import Model
from sharkrun.runtime.program.module import Module
from sharkrun.runtime.selection import Selection
from sharkrun.scheduling import LlmTask, LlmTaskInput

_SECONDS = 0.5
_MAX_RUNS = 30


@dataclass
class Timing:
    work: str
    seconds: float
    bytes: int  # The least that has to be read.
    operations: int  # Two for each multiply-add.
    torch_seconds: float | None = None


def seconds(call: Callable[[], object]) -> float:
    """Times a call: the median of three runs or more, after one to warm up."""
    call()
    times: list[float] = []
    while len(times) < 3 or (sum(times) < _SECONDS and len(times) < _MAX_RUNS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


class Loaded:
    """A compiled shape on a device, with random weights and a random cache."""

    def __init__(self, shape: Shape, target: Target, device: Device, vmfb: bytes) -> None:
        self.shape = shape
        self.device = device
        self.eager = shape.model(target)
        self.torch_device = "cuda" if torch.cuda.is_available() else "cpu"
        self.module = Module(device, vmfb, self._make_weights())
        self.model = Model(self.module, TableSpec(shape.vocab), PAGE_SIZE)
        self.per_row = shape.depth // PAGE_SIZE + 1
        num_pages = max(max(shape.batches) * self.per_row, shape.prompt // PAGE_SIZE)
        page_elements = self.eager.devices[0].cache_buffers[0].layout.page_elements
        noise = torch.randn(num_pages, page_elements).half().numpy()
        self.cache = [device.upload(noise, "f16") for _ in range(shape.layers)]
        self.history = device.allocate((num_pages, PAGE_SIZE), "i32")
        self.model.attach([*self.cache, self.history])

    def _make_weights(self) -> iree.ParameterIndex:
        """Gives all layers the same weights, so that the host needs only one copy."""
        torch.manual_seed(0)
        index = iree.ParameterIndex()
        tensors = {}
        made = {}  # By a weight's name without its layer's number.
        for buffers, source in self.eager.stored_weights():
            kind = re.sub(r"\d+", "", min(buffers))
            if kind not in made:
                whole = random_tensor(source, self.torch_device)
                shards = whole.split([len(buffer) for buffer in buffers.values()])
                made[kind] = [(shard, shard.cpu().numpy()) for shard in shards]
            for key, (tensor, on_host) in zip(buffers, made[kind], strict=True):
                tensors[key] = tensor
                index.add_buffer(key, on_host)
        self.eager.load_weights(tensors)
        return index

    def error(self) -> float:
        """Gives the error against the ops' torch definitions, relative to the logits' spread."""
        answer = known_answer(self.eager)
        return max(known.errors(answer, self.model, range(2)))

    def timings(self) -> Iterator[Timing]:
        shape = self.shape
        baseline = Baseline(shape, self.torch_device)
        works = [(batch, shape.depth, 1) for batch in shape.batches] + [(1, 0, shape.prompt)]
        for batch, past, length in works:
            count = math.ceil((past + length) / PAGE_SIZE)
            tables = (range(n * count, (n + 1) * count) for n in range(batch))
            tokens = tuple(n % shape.vocab for n in range(length))
            task = LlmTask(tuple(LlmTaskInput(0, tokens, past, table, 1) for table in tables))
            entry_point, packed = self.model.pack(task, [Selection()] * batch)
            arrays = packed.arrays()[1:]
            parts = list(self._kernels(entry_point, arrays, batch, past, length))
            yield Timing(
                f"decode, {batch} at depth {past}" if past else f"prefill, {length} tokens",
                seconds(partial(self._step, task)),
                sum(part.bytes for part in parts),
                sum(part.operations for part in parts),
                seconds(baseline.step(batch, past, length)),
            )
            yield from parts

    def _step(self, task: LlmTask) -> None:
        self.model.launch(task, [Selection()] * len(task.rows))()

    def _kernels(
        self, tuned_as: str, arrays: Sequence[np.ndarray], batch: int, past: int, length: int
    ) -> Iterator[Timing]:
        """Times each kind of kernel, in total over all layers."""
        shape = self.shape
        table, *selection = map(self.device.upload, arrays)
        for name in pieces.PROJECTIONS:
            every = pieces.projections(self.eager, name)
            matrix = pieces.matrix_of(self.eager, name)
            rows = batch if name == "head" else batch * length
            taken = self._net_seconds(f"{name}_{tuned_as}", [self._random(rows, matrix.inputs)])
            outputs = 2 * matrix.outputs if every[0].is_gated else matrix.outputs
            size = len(every) * matrix.inputs * outputs
            stored = sum(shard.nbytes for each in every for shard in each.shards(each.segments[0]))
            yield Timing(f"  {name}", taken, stored, 2 * rows * size)
        kv = shape.kv_heads * shape.head_dim
        qkv = self._random(batch * length, shape.hidden + 2 * kv)
        pairs = batch * length * (2 * past + length + 1) // 2
        yield Timing(
            "  rotation and attention",
            self._net_seconds(f"attention_{tuned_as}", [qkv, table, *self.cache]),
            shape.layers * batch * (past + length) * 4 * kv,
            shape.layers * pairs * 4 * shape.hidden,
        )
        logits = self._random(batch, shape.vocab)
        taken = self._net_seconds("select", [logits, self.history, table, *selection])
        yield Timing("  selection", taken, 4 * batch * shape.vocab, 0)

    def _random(self, *size: int) -> DeviceArray:
        return self.device.upload(torch.randn(size).numpy(), "f32")

    def _net_seconds(self, name: str, arguments: Sequence[DeviceArray]) -> float:
        """Times an entry point, less the overhead of a nearly empty call: at most half."""
        row = self.device.allocate((1, READ_WORDS), "i32")
        whole = seconds(partial(self.module.call, name, arguments, 0))
        empty = seconds(partial(self.module.call, "read", [row], 0))
        return max(whole - empty, whole / 2)
