"""Times work on a device as an engine would run it: each step is queued behind the one before."""

import statistics
import time
from collections.abc import Callable, Sequence

from sharkrun.runtime.devices.device import DeviceArray
from sharkrun.runtime.program.module import Module
from sharkrun.runtime.program.recording import Recorder
from sharkrun.runtime.program.steps import submit
from sharkrun.runtime.program.workspace import Workspace

Wait = Callable[[], object]
_NUM_RUNS = 3
_RUN_SECONDS = 0.1
_MAX_STEPS = 100  # In a run.


def seconds(launch: Callable[[], Wait]) -> float:
    """Times a step. `launch` queues one, and returns the call that waits for it.

    It gives the median of a few runs, with two steps in flight throughout.
    """

    def run(num_steps: int) -> float:
        start = time.perf_counter()
        wait = launch()
        for _ in range(num_steps - 1):
            following = launch()
            wait()
            wait = following
        wait()
        return (time.perf_counter() - start) / num_steps

    run(2)  # This records the steps.
    num_steps = min(int(_RUN_SECONDS / run(1)) + 1, _MAX_STEPS)
    return statistics.median(run(num_steps) for _ in range(_NUM_RUNS))


def replay_seconds(module: Module, name: str, arguments: Sequence[DeviceArray]) -> float:
    """Times an entry point, recorded once and then replayed."""
    device = module.devices[0]
    recorder = Recorder(module.hal, Workspace(before_growth=lambda: None), as_graph=True)
    module.record(recorder, name, arguments, 0)
    submissions = module.finish(recorder)

    def launch() -> Wait:
        number = submit(submissions, waits_on_host=False)
        return lambda: device.wait(number)

    return seconds(launch)
