"""What a `ProcessRunner` and its worker send each other, as pickles.

    to the worker                       from the worker
    (bundle, options, inputs), once     `Ready`
    `Step`                              an `Outcome`, and a `LoadDone` for each load
    `AddAdapter`                        `AdapterAdded`, in its turn among the outcomes
    `RemoveAdapter`                     nothing
    None, to close                      nothing: it exits

At any time the worker may send a `LogLine`, or a `Failure` if it is about to exit.
"""

from collections.abc import Sequence
from typing import NamedTuple

from sharkrun.runtime.lora.peft import Adapter
from sharkrun.runtime.selection import Selection
from sharkrun.runtime.worker.page_tables import TableUpdate
from sharkrun.scheduling import LlmTask


class Step(NamedTuple):
    task: LlmTask  # Its rows have no pages, and it has no window pages.
    tables: list[TableUpdate]  # One for each row.
    window_tables: list[TableUpdate]  # The same, if the task had window pages.
    selections: Sequence[Selection]
    wants_logits: bool
    load_numbers: list[int]


class AddAdapter(NamedTuple):
    adapter: Adapter


class RemoveAdapter(NamedTuple):
    digest: str


class AdapterAdded(NamedTuple):
    problem: str | None  # Why it was not.


class Ready(NamedTuple):
    """The worker has loaded the model. These are the attributes of its runner."""

    is_cpu: bool
    token_budget: int
    num_pages: int
    num_side: int
    num_host_pages: int
    adapters: dict[str, str]


class LoadDone(NamedTuple):
    number: int  # A `Load` is known by its identity, which pickling loses.
    num_pages: int


class LogLine(NamedTuple):
    level: int
    text: str


class Failure(NamedTuple):
    text: str
    cause: BaseException  # It has the worker's traceback as a note.
