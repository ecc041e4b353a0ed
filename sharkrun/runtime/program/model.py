"""A bundle's module on its devices: tasks' rows go in, and selected tokens come out."""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial

from sharkrun.bundle.signature import BAND, SPAN
from sharkrun.runtime.devices.device import DeviceArray
from sharkrun.runtime.program import batch
from sharkrun.runtime.program.batch import Batch, BatchShape, TableSpec
from sharkrun.runtime.program.image_tables import has_image_tokens
from sharkrun.runtime.program.module import Module
from sharkrun.runtime.program.steps import RecordedSteps, Recording, StepBuffers, StepKey, submit
from sharkrun.runtime.program.tower import Tower
from sharkrun.runtime.selection import Outcome, Selected, Selection
from sharkrun.scheduling import LlmTask
from sharkrun.system.serial_executor import SerialExecutor

# The number of a step's last submission, on the first device. A future if another thread submits.
_StepEnd = Future[int] | int
_NO_TOKEN = Selected(0, 0.0, [])  # What a pooling model samples.


class Model:
    """Launches steps, and waits for their results.

    One thread launches them. It or one other thread waits for them, in the same order.
    """

    def __init__(self, module: Module, spec: TableSpec, page_size: int, decode_tokens: int) -> None:
        self.module = module
        self.device = module.devices[0]
        self.seconds = 0.0  # The total time with a step launched and not yet seen to end.
        self._spec = spec
        self._page_size = page_size
        self._decode_tokens = decode_tokens
        # Page tables are padded to whole spans of attention. That adds no work, and a step's shape
        # changes less often.
        self._pages_per_span = max(SPAN // page_size, 1)
        self._steps = RecordedSteps(module, self._spec)
        self.tower = spec.vision and Tower(module, spec.vision, self._steps.workspace)
        self._free_buffers: list[StepBuffers] = []
        # Submitting to several GPUs blocks, so it gets a thread of its own.
        self._submitter = SerialExecutor("sharkrun-submit") if self._steps.spans_gpus else None
        self._last_step: _StepEnd = 0
        self._last_end_time = 0.0

    def attach(self, cache: Sequence[DeviceArray], adapters: Sequence[DeviceArray] = ()) -> None:
        """Sets the KV cache and the adapters' slots that later steps use."""
        self._steps.attach(cache, adapters)

    def reserve(self, token_budget: int, max_context: int, has_adapters: bool) -> list[int]:
        """Allocates the workspace for a GPU's largest steps, and returns its bytes on each device.

        A device that is listed twice has its bytes counted the first time.
        """
        num_decodes = min(self._decode_tokens, token_budget)
        num_pages = -(-max_context // self._page_size)
        num_pages += -num_pages % self._pages_per_span
        keys = [
            StepKey("prefill", BatchShape(token_budget, 1, 1, token_budget)),
            StepKey("decode", BatchShape(num_decodes, num_decodes, num_pages, num_decodes)),
        ]
        if self._spec.pools:  # An encoder's step may be one sequence that is over the budget.
            num_tokens = token_budget if self._steps.has_cache else max(token_budget, max_context)
            keys = [StepKey("prefill", BatchShape(num_tokens, token_budget, 1, token_budget))]
        if has_adapters:
            num_bands = -(-token_budget // BAND)
            keys += [key._replace(shape=key.shape._replace(num_bands=num_bands)) for key in keys]
        for key in keys:
            self._steps.reserve(key)
        tower_bytes = self.tower.reserve() if self.tower else 0
        devices = self.module.devices
        sizes = [
            0 if device in devices[:index] else self._steps.workspace.bytes_on(device)
            for index, device in enumerate(devices)
        ]
        sizes[0] += tower_bytes
        return sizes

    def pack(
        self,
        task: LlmTask,
        selections: Sequence[Selection],
        slots: Mapping[str, int] | None = None,
    ) -> tuple[str, Batch]:
        """Returns the entry point for a task's rows, and their batch.

        A CPU uses `decode` if every row is one token, and a GPU if there are few tokens in all.
        An image's tokens always take `prefill`.
        """
        rows = task.rows
        num_tokens = sum([len(row.tokens) for row in rows])
        is_decode = num_tokens <= (len(rows) if self.device.is_cpu else self._decode_tokens)
        is_decode = is_decode and not (self._spec.pools or has_image_tokens(task))
        features = self.tower.features if self.tower and not is_decode else None
        splits_rows = is_decode and num_tokens > len(rows)
        packed = Batch(
            task, selections, self._spec, slots, self._pages_per_span, splits_rows, features
        )
        return "decode" if is_decode else "prefill", packed

    def launch(
        self,
        task: LlmTask,
        selections: Sequence[Selection],
        slots: Mapping[str, int] | None = None,
        wants_logits: bool = False,
    ) -> Callable[[], Outcome]:
        """Queues a step behind those in flight, and returns the call that waits for it, once."""
        launch_time = time.monotonic()
        if task.encoder_stages:
            self.synchronize()
            assert self.tower
            self.tower.run(task.encoder_stages)
        if not task.rows:
            self._drop_images(task)
            return partial(Outcome, [], None, launch_time, time.monotonic() - launch_time)
        entry_point, packed = self.pack(task, selections, slots)
        buffers = self._free_buffers.pop() if self._free_buffers else self._steps.new_buffers()
        recording = self._steps.recording(buffers, StepKey(entry_point, packed.shape, wants_logits))
        packed.write(recording.tables)
        self._drop_images(task)
        if self._submitter:
            job = partial(submit, recording.submissions, waits_on_host=True)
            self._last_step = self._submitter.submit(job)
        else:
            self._last_step = submit(recording.submissions, waits_on_host=False)
        return partial(self._finish, self._last_step, buffers, recording, selections, launch_time)

    def synchronize(self) -> None:
        """Waits for every step that has been launched."""
        self._wait(self._last_step)

    def close(self) -> None:
        if self._submitter:
            self._submitter.close()

    def _drop_images(self, task: LlmTask) -> None:
        if self.tower:
            self.tower.drop(task.dropped_images)

    def _finish(
        self,
        step: _StepEnd,
        buffers: StepBuffers,
        recording: Recording,
        selections: Sequence[Selection],
        launch_time: float,
    ) -> Outcome:
        self._wait(step)
        start = max(launch_time, self._last_end_time)  # It may have been queued behind another.
        self._last_end_time = time.monotonic()
        seconds = self._last_end_time - start
        self.seconds += seconds
        if self._spec.pools:
            selected = [_NO_TOKEN] * len(selections)
        else:
            selected = batch.unpack(recording.picked, selections, self._spec.vocab_size)
        logits = None if recording.logits is None else recording.logits.copy()
        self._free_buffers.append(buffers)  # Last: the next launch may overwrite them at once.
        return Outcome(selected, logits, start, seconds)

    def _wait(self, step: _StepEnd) -> None:
        self.device.wait(step if isinstance(step, int) else step.result())
