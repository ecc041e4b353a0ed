"""Recorded steps: one upload, the kernels and one download, over buffers that persist.

The host writes a step's tables to pinned memory. The step copies them to the device, runs the
entry point, and copies the selected tokens back to pinned memory. It also leaves those tokens on
the device for the next step, which can therefore be queued before this one has ended.

A recording has the addresses of its buffers built in, and keeps those buffers alive. So whenever
one is replaced, the recordings that use it are dropped. A step in flight holds its own recording,
and is not disturbed by that.
"""

import itertools
import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import iree.runtime as iree
import numpy as np
from numpy.typing import NDArray

from sharkrun.bundle.signature import ADAPTED, MAX_TOKENS, PICKED_WIDTH
from sharkrun.runtime.devices.copies import with_headroom
from sharkrun.runtime.devices.device import Device, DeviceArray
from sharkrun.runtime.program.batch import Array, BatchShape, Tables, TableSpec
from sharkrun.runtime.program.module import Module
from sharkrun.runtime.program.recording import Recorder, Submission
from sharkrun.runtime.program.workspace import Workspace
from sharkrun.system.iree_errors import IREE_ERRORS

_MAX_RECORDINGS = 32  # For each `StepBuffers`. The least recently used goes first.
_ALIGNMENT = 256  # Of each table. Kernels are compiled to expect it.
# IREE's graphs allow 32 commands between two barriers. Bundles before version 5 may have more.
_GRAPH_TOO_WIDE = "exceeded max concurrent node limit"
_WORD = 4  # Bytes in an element of any table or result.


class StepKey(NamedTuple):
    """All that a step's commands depend on."""

    entry_point: str  # prefill or decode
    shape: BatchShape
    wants_logits: bool = False

    @property
    def function(self) -> str:
        return self.entry_point + ADAPTED if self.shape.num_bands else self.entry_point


class Recording(NamedTuple):
    """A step that is ready to submit, with the host's views of its input and its output."""

    staging: tuple[DeviceArray, DeviceArray]  # Keeps the memory of the arrays below alive.
    submissions: list[Submission]
    tables: Tables
    picked: Array
    logits: NDArray[np.float32] | None


@dataclass(eq=False)
class StepBuffers:
    """The pinned memory of one step in flight, and the recordings that use it.

    Each step in flight needs its own, or the host would overwrite tables not yet uploaded.
    """

    recordings: OrderedDict[StepKey, Recording] = field(default_factory=OrderedDict)
    upload: DeviceArray | None = None
    download: DeviceArray | None = None
    last_key: StepKey | None = None  # Whose tables `upload` holds now.


class RecordedSteps:
    """Records steps on demand, and owns the device buffers that all of them share."""

    def __init__(self, module: Module, spec: TableSpec) -> None:
        self._module = module
        self._device = module.devices[0]
        self._spec = spec
        self.spans_gpus = not self._device.is_cpu and len(set(module.devices)) > 1
        # A split model's command buffers are too short for CUDA graphs to pay.
        self._uses_graphs = len(module.devices) == 1
        self._step_buffers: list[StepBuffers] = []
        # Not a bound method: a reference cycle would keep the device's memory after closing.
        self._drop_recordings = partial(_drop_recordings, self._step_buffers)
        self.workspace = Workspace(before_growth=self._drop_recordings)
        self._tables: DeviceArray | None = None  # Where the upload goes.
        self._previous_picked = self._device.allocate((MAX_TOKENS, PICKED_WIDTH), "i32")
        self._cache: Sequence[DeviceArray] = ()
        self._adapters: Sequence[DeviceArray] = ()
        self._shared_by_function: dict[str, set[int]] = {}

    def attach(self, cache: Sequence[DeviceArray], adapters: Sequence[DeviceArray] = ()) -> None:
        """Sets the KV cache and the adapters' slots that later steps use."""
        self._drop_recordings()
        self._cache = cache
        self._adapters = adapters

    @property
    def has_cache(self) -> bool:
        return bool(self._cache)

    def new_buffers(self) -> StepBuffers:
        self._step_buffers.append(StepBuffers())
        return self._step_buffers[-1]

    def recording(self, buffers: StepBuffers, key: StepKey) -> Recording:
        """Finds or makes the recording of such a step, for buffers that are not in flight."""
        recording = buffers.recordings.get(key)
        if recording is None:
            recording = self._record(buffers, key)
            buffers.recordings[key] = recording
            if len(buffers.recordings) > _MAX_RECORDINGS:
                buffers.recordings.popitem(last=False)
        elif key != buffers.last_key:
            buffers.recordings.move_to_end(key)
            recording.tables.invalidate()  # Another shape has been written over them.
        buffers.last_key = key
        return recording

    def reserve(self, key: StepKey) -> None:
        """Grows the workspace to fit such a step, without running one."""
        recorder = Recorder(self._module.hal, self.workspace, self._shared_allocations(key))
        self._record_kernels(recorder, key)

    def _record(self, buffers: StepBuffers, key: StepKey) -> Recording:
        try:
            return self._record_step(buffers, key)
        except IREE_ERRORS as error:
            if _GRAPH_TOO_WIDE not in str(error):
                raise
        self._uses_graphs = False
        return self._record_step(buffers, key)

    def _record_step(self, buffers: StepBuffers, key: StepKey) -> Recording:
        shapes = key.shape.tables(self._spec)
        offsets, upload_bytes = _lay_out(shapes)
        picked_shape = 0 if self._spec.pools else key.shape.num_picks, PICKED_WIDTH
        picked_bytes = _num_bytes(picked_shape)
        num_logits = key.shape.num_picks * self._spec.vocab_size if key.wants_logits else 0
        logits_bytes = _WORD * num_logits
        upload = self._grown(buffers, buffers.upload, upload_bytes)
        buffers.upload = upload
        download = self._grown(buffers, buffers.download, picked_bytes + logits_bytes or _WORD)
        buffers.download = download

        hal = self._module.hal
        recorder = Recorder(hal, self.workspace, self._shared_allocations(key), self._uses_graphs)
        _copy(recorder.first_commands, upload, self._device_tables(upload_bytes), upload_bytes)
        hal.barrier(recorder.first_commands)
        *sampled, logits = self._record_kernels(recorder, key)
        for picked in sampled:
            _copy(recorder.last_commands, picked, download, picked_bytes)
            _copy(recorder.last_commands, picked, self._previous_picked, picked_bytes)
        if key.wants_logits:
            _copy(recorder.last_commands, logits, download, logits_bytes, at=picked_bytes)

        sent = upload.mapped()
        received = download.mapped()
        tables = [
            _view(sent, at, shape, np.int32) for at, shape in zip(offsets, shapes, strict=True)
        ]
        host_picked = _view(received, 0, picked_shape, np.int32)
        host_logits = None
        if key.wants_logits:
            host_logits = _view(received, picked_bytes, logits.view.shape, np.float32)
        staging = upload, download
        host_tables = Tables(tables, self._spec)
        return Recording(
            staging, self._module.finish(recorder), host_tables, host_picked, host_logits
        )

    def _record_kernels(self, recorder: Recorder, key: StepKey) -> list[DeviceArray]:
        """Records the entry point, and returns where it will leave `picked` and the logits.

        A pooling model has only its vectors.
        """
        shapes = key.shape.tables(self._spec)
        offsets, size = _lay_out(shapes)
        uploaded = self._device_tables(size)
        tokens, *tables = (
            self._module.hal.subspan(uploaded, offset, _num_bytes(shape)).start(shape)
            for offset, shape in zip(offsets, shapes, strict=True)
        )
        adapters = self._adapters if key.shape.num_bands else ()
        arguments = [tokens, self._previous_picked, *tables, *adapters, *self._cache]
        num_results = 1 if self._spec.pools else 2
        return self._module.record(recorder, key.function, arguments, num_results)

    def _shared_allocations(self, key: StepKey) -> set[int]:
        """Finds the allocations that a kernel on another GPU reads, by a trial recording.

        They are the same for any shape, so the trial is of the smallest.
        """
        if not self.spans_gpus:
            return set()
        if key.function not in self._shared_by_function:
            recorder = Recorder(self._module.hal, Workspace(before_growth=lambda: None))
            smallest = BatchShape(1, 1, 1, 1, num_bands=min(key.shape.num_bands, 1))
            self._record_kernels(recorder, key._replace(shape=smallest))
            self._shared_by_function[key.function] = recorder.misplaced
        return self._shared_by_function[key.function]

    def _device_tables(self, size: int) -> DeviceArray:
        """Returns the buffer that tables are uploaded to, grown to `size` bytes if need be."""
        if self._tables is None or self._tables.view.byte_length < size:
            self._drop_recordings()
            self._tables = self._device.allocate([with_headroom(size) // _WORD], "i32")
        return self._tables

    def _grown(self, owner: StepBuffers, pinned: DeviceArray | None, size: int) -> DeviceArray:
        """Returns a pinned buffer if it has `size` bytes, or else a larger one to replace it."""
        if pinned is not None and pinned.view.byte_length >= size:
            return pinned
        owner.recordings.clear()
        return self._device.allocate_staging(with_headroom(size))


def submit(submissions: Sequence[Submission], waits_on_host: bool) -> int:
    """Queues a recording, and returns the number of its last submission, on the first device.

    IREE's CUDA driver cannot make one GPU wait for another. With `waits_on_host`, this thread does
    the waiting, and so returns only when the last submission can start.
    """
    num_before: dict[Device, int] = {}  # Each device's submissions before this step.
    number = 0
    for device, commands, after in submissions:
        num_before.setdefault(device, device.num_submitted)
        waits = [(other, num_before[other] + count) for other, count in after.items()]
        while waits_on_host and waits:
            other, awaited = waits.pop()
            other.wait(awaited)
        number = device.submit(commands, waits)
    return number


def _drop_recordings(step_buffers: Sequence[StepBuffers]) -> None:
    for buffers in step_buffers:
        buffers.recordings.clear()


def _num_bytes(shape: Sequence[int]) -> int:
    return _WORD * math.prod(shape)


def _lay_out(shapes: Sequence[Sequence[int]]) -> tuple[list[int], int]:
    """Returns where each table starts in the upload, and the upload's size, in bytes."""
    aligned = (size + -size % _ALIGNMENT for size in map(_num_bytes, shapes))
    *offsets, total = itertools.accumulate(aligned, initial=0)
    return offsets, total


def _copy(
    commands: iree.HalCommandBuffer,
    source: DeviceArray,
    target: DeviceArray,
    size: int,
    at: int = 0,
) -> None:
    """Records a copy of the source's first `size` bytes, to offset `at` in the target."""
    commands.copy(source.view.get_buffer(), target.view.get_buffer(), 0, at, size)


def _view(memory: NDArray[np.uint8], offset: int, shape: Sequence[int], dtype: Any) -> NDArray[Any]:
    return memory[offset : offset + _num_bytes(shape)].view(dtype).reshape(shape)
