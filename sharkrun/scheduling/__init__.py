"""Decides what each step of the model computes. It does no I/O and needs no model.

A request becomes one sequence for each choice. A sequence has tokens, and two marks in them:
`planned`, up to which rows have been handed out, and `computed`, up to which results are back.
Scheduling is letting those marks catch up with the tokens, within a budget of tokens for each
step and a pool of pages. Each result adds a token, until the sequence finishes.

Sequences hold pages in order of arrival, and only an older one takes pages from a younger one.
The oldest always fits the pool, so it always advances, and so in turn does every other.
"""

from sharkrun.scheduling.decode import DecodeScheduler
from sharkrun.scheduling.prefill import ChunkedPrefillScheduler
from sharkrun.scheduling.scheduler import Runner, Scheduler, Stats
from sharkrun.scheduling.tasks import Event, LlmRequest, LlmTask, LlmTaskInput

__all__ = [
    "ChunkedPrefillScheduler",
    "DecodeScheduler",
    "Event",
    "LlmRequest",
    "LlmTask",
    "LlmTaskInput",
    "Runner",
    "Scheduler",
    "Stats",
]
