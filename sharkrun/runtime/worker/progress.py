"""Tells a worker that is slow from one that is stuck. docs/restarts.md states the rule.

A step shows nothing until it ends. So it gets the timeout, and the time that its arithmetic would
take on a device far slower than any real one. A CPU's time is counted as CPU time, which a busy
machine does not stretch.
"""

from sharkrun.bundle.manifest import Manifest
from sharkrun.scheduling import LlmTask

# Multiply-adds a second.
_SLOWEST_CORE = 5e8
_SLOWEST_GPU = 2.5e11
_PRODUCTS_PER_LOGIT = 100  # What sampling costs, in multiply-adds.
_IDLE_SHARE = 0.01  # Of one core. A process that uses less is only waiting.


class WorkEstimate:
    """Counts a task's multiply-adds, from above."""

    def __init__(self, manifest: Manifest) -> None:
        workload = dict(manifest.workload)
        self._per_position = workload.pop("attention").products
        self._per_token = sum(each.products for each in workload.values())
        self._per_pick = sum(each.pick_products for each in workload.values())
        self._per_pick += _PRODUCTS_PER_LOGIT * manifest.vocab_size
        self._per_stage = []  # Of the vision tower, on the largest image.
        if vision := manifest.vision:
            num_patches = vision.max_tokens * vision.merge_size**2
            self._per_stage = [stage.total(num_patches) for stage in vision.stages]

    def products(self, task: LlmTask) -> int:
        total = sum(self._per_stage[stage.number] for stage in task.encoder_stages)
        for row in task.rows:
            depth = row.start_position + len(row.tokens)
            total += len(row.tokens) * (self._per_token + depth * self._per_position)
            total += row.num_logits * self._per_pick
        return total


class Silence:
    """A stretch of time in which a worker owes a message, and has sent none.

    It adds up ticks and does not read the clock, so that a suspended machine is not taken for a
    hang.
    """

    def __init__(self, timeout: float, is_cpu: bool, cpu_seconds: float) -> None:
        self._timeout = timeout
        self._is_cpu = is_cpu
        self._seconds = 0.0
        self._idle_seconds = 0.0
        self._cpu_at_start = cpu_seconds
        self._cpu_when_busy = cpu_seconds

    def tick(self, seconds: float, cpu_seconds: float, products: int) -> str | None:
        """Returns how the worker is stuck, if it is. `products` is the work that it owes."""
        self._seconds += seconds
        self._idle_seconds += seconds
        if cpu_seconds - self._cpu_when_busy > _IDLE_SHARE * self._timeout:
            self._cpu_when_busy = cpu_seconds
            self._idle_seconds = 0.0
        if self._seconds <= self._timeout:
            return None
        if not self._is_cpu:
            is_late = self._seconds > self._timeout + products / _SLOWEST_GPU
            return "with no answer from its device" if is_late else None
        if self._idle_seconds > self._timeout:
            return "doing nothing"
        if cpu_seconds - self._cpu_at_start > self._timeout + products / _SLOWEST_CORE:
            return "using more CPU time than its step can need"
        return None
