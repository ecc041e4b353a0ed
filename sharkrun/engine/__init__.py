"""The engine: it accepts requests from any thread, and runs them in batches on one model.

Code outside this package imports these names from here, and nothing from the modules inside.

The path of a request:

    api         `Engine` checks and tokenises it (`preprocess`), and makes a job of it (`job`)
    supervisor  runs the loop on the engine's thread, and restarts a worker that is lost
    loop        `step()` has the scheduler plan a batch, runs it, and commits the results
    output      hands each new token to its job (`generation`, `scoring`, `pooling` and so on)
    stream      carries the job's deltas back to the caller's thread

The loop also consults `speculation` for draft tokens, and `quarantine` after a worker has died.
`adapters` has the names of the LoRA adapters, which may change while requests run.
"""

from sharkrun.engine.api import Engine, EngineStatus, StreamedJob
from sharkrun.engine.drafters import open_draft
from sharkrun.engine.observer import Observer, StepReport
from sharkrun.engine.pooling import PoolingOutputs
from sharkrun.engine.preprocess import Preprocessor, require_task
from sharkrun.engine.stream import PROMPT_CHOICE, Stream, StreamWatcher, StreamWriter

__all__ = [
    "PROMPT_CHOICE",
    "Engine",
    "EngineStatus",
    "Observer",
    "PoolingOutputs",
    "Preprocessor",
    "StepReport",
    "Stream",
    "StreamWatcher",
    "StreamWriter",
    "StreamedJob",
    "open_draft",
    "require_task",
]
