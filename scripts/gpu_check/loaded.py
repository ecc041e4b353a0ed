"""One shape on the device: compared with torch, then timed whole and kernel by kernel."""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import iree.runtime as iree
import numpy as np
import torch

from scripts.gpu_check import pieces
from scripts.gpu_check.baseline import Baseline
from scripts.gpu_check.shapes import PAGE_SIZE, Shape, random_tensor
from scripts.gpu_check.timing import replay_seconds, seconds
from sharkrun.bench.timing import measure_limits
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

_PROBE_ROWS_PER_HIDDEN = 2  # Of the bandwidth probe: 1 GiB for a hidden size of 2,048.
_SAMPLERS = {
    "greedy": Selection(),
    "top-k and top-p": Selection(temperature=0.8, top_k=50, top_p=0.9),
    "top-p": Selection(temperature=0.8, top_p=0.9),
}


@dataclass
class Timing:
    work: str
    seconds: float
    bytes: int  # The least that has to be read.
    operations: int  # Two for each multiply-add.
    torch_seconds: float | None = None


class Loaded:
    """A compiled shape on a device, with random weights and a random cache."""

    def __init__(self, shape: Shape, target: Target, device: Device, vmfb: bytes) -> None:
        self.shape = shape
        self.device = device
        self.eager = shape.model(target)
        self.torch_device = "cuda" if torch.cuda.is_available() else "cpu"
        self.module = Module(device, vmfb, self._make_weights())
        self.model = Model(self.module, TableSpec(shape.vocab), PAGE_SIZE, target.decode_tokens)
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

    def limits(self) -> tuple[float, float]:
        """Measures the bytes that the device reads in a second, and its matrix operations."""
        num_rows = self.shape.hidden * _PROBE_ROWS_PER_HIDDEN
        words = np.arange(num_rows * READ_WORDS, dtype=np.int32).reshape(num_rows, READ_WORDS)
        whole, half = self.device.upload(words), (num_rows // 2, READ_WORDS)
        # The difference of two sizes leaves out the cost of a launch.
        slow, quick = (
            replay_seconds(self.module, "read", [each]) for each in (whole, whole.start(half))
        )
        bandwidth = words.nbytes / 2 / max(slow - quick, slow / 4)
        return bandwidth, 2 * measure_limits(
            self.device, self.module, 4 * READ_WORDS
        ).products_a_second

    def check_chunking(self) -> None:
        """Checks that a prompt's logits have the same bits, whichever kernels its chunks get."""
        length = self.shape.prompt
        tokens = tuple(n * 7 % self.shape.vocab for n in range(length))

        def last_logits(*cuts: int) -> bytes:
            for start, stop in itertools.pairwise([0, *cuts, length]):
                row = LlmTaskInput(0, tokens[start:stop], start, range(length // PAGE_SIZE), 1)
                outcome = self.model.launch(LlmTask((row,)), [Selection()], wants_logits=True)()
            assert outcome.logits is not None
            return outcome.logits.tobytes()

        cuts = [length - left for left in (length * 3 // 5, 92, 22, 5, 1)]
        assert last_logits() == last_logits(*cuts), "the logits depend on the chunks"

    def timings(self) -> Iterator[Timing]:
        shape = self.shape
        baseline = Baseline(shape, self.torch_device)
        works = [(batch, shape.depth, 1) for batch in shape.batches] + [(1, 0, shape.prompt)]
        for batch, past, length in works:
            count = math.ceil((past + length) / PAGE_SIZE)
            tables = (range(n * count, (n + 1) * count) for n in range(batch))
            tokens = tuple(n % shape.vocab for n in range(length))
            task = LlmTask(tuple(LlmTaskInput(0, tokens, past, table, 1) for table in tables))
            parts = list(self._kernels(task, past, length))
            yield Timing(
                f"decode, {batch} at depth {past}" if past else f"prefill, {length} tokens",
                seconds(partial(self.model.launch, task, [Selection()] * batch)),
                sum(part.bytes for part in parts),
                sum(part.operations for part in parts),
                seconds(baseline.step(batch, past, length)),
            )
            yield from parts
            yield from self._samplers(task)

    def _kernels(self, task: LlmTask, past: int, length: int) -> Iterator[Timing]:
        """Times each kind of kernel, in total over all layers."""
        shape = self.shape
        batch = len(task.rows)
        tuned_as, packed = self.model.pack(task, [Selection()] * batch)
        table = self.device.upload(packed.arrays()[1])
        for name in pieces.PROJECTIONS:
            every = pieces.projections(self.eager, name)
            matrix = pieces.matrix_of(self.eager, name)
            rows = batch if name == "head" else batch * length
            taken = replay_seconds(
                self.module, f"{name}_{tuned_as}", [self._random(rows, matrix.inputs)]
            )
            outputs = 2 * matrix.outputs if every[0].is_gated else matrix.outputs
            size = len(every) * matrix.inputs * outputs
            stored = sum(shard.nbytes for each in every for shard in each.shards(each.segments[0]))
            yield Timing(f"  {name}", taken, stored, 2 * rows * size)
        kv = shape.kv_heads * shape.head_dim
        qkv = self._random(batch * length, shape.hidden + 2 * kv)
        pairs = batch * length * (2 * past + length + 1) // 2
        yield Timing(
            "  rotation and attention",
            replay_seconds(self.module, f"attention_{tuned_as}", [qkv, table, *self.cache]),
            shape.layers * batch * (past + length) * 4 * kv,
            shape.layers * pairs * 4 * shape.hidden,
        )

    def _samplers(self, task: LlmTask) -> Iterator[Timing]:
        """Times the sampler. A step's least work leaves it out, since logits need not be stored."""
        batch = len(task.rows)
        logits = self.device.upload(3 * torch.randn(batch, self.shape.vocab).numpy(), "f32")
        for name, selection in _SAMPLERS.items():
            _, packed = self.model.pack(task, [selection] * batch)
            tables = map(self.device.upload, packed.arrays()[1:])
            taken = replay_seconds(self.module, "select", [logits, self.history, *tables])
            yield Timing(f"  sampling, {name}", taken, logits.view.byte_length, 0)

    def _random(self, *size: int) -> DeviceArray:
        return self.device.upload(torch.randn(size).numpy(), "f32")
