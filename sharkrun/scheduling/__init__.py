"""Decides what each step of the model computes. It does no I/O and needs no model.

A request becomes one sequence for each choice. A sequence has tokens, and two marks in them:
`planned`, up to which rows have been handed out, and `computed`, up to which results are back.
Scheduling is letting those marks catch up with the tokens, within a budget of tokens for each
step and a pool of pages. Each result adds a token, until the sequence finishes.

Computed pages are cached under a hash of the tokens up to them, and a sequence starts from whatever
it finds under its hashes. That one mechanism is the prefix cache, the sharing between choices,
and the return from preemption. Window layers and recurrent layers keep a second pool beside the
pages, under the same hashes: see hybrid_cache.py.

A policy orders the waiting queue. Once admitted, a sequence preempts only those admitted after it,
and the oldest always fits the pool. So it advances, and so in turn does every other. Whatever the
policy, fairness.py lets a request cut in when others keep all the slots or pages.

Start with `Scheduler.plan` and `Scheduler.commit`, in scheduler.py.
"""

from sharkrun.scheduling.costs import CostModel
from sharkrun.scheduling.decode import DecodeScheduler
from sharkrun.scheduling.drafts import Decoding, StepCosts
from sharkrun.scheduling.policies import Deadline, DecodeFirst, Policy, PrefillFirst, Progress, Step
from sharkrun.scheduling.prefill import ChunkedPrefillScheduler
from sharkrun.scheduling.scheduler import Runner, Scheduler
from sharkrun.scheduling.tasks import (
    Drafts,
    Event,
    LlmRequest,
    LlmTask,
    LlmTaskInput,
    Load,
    Location,
    PendingToken,
    Stats,
    Transfer,
)

# The names that these had in earlier releases.
Earlier = PendingToken
Prices = StepCosts

__all__ = [
    "ChunkedPrefillScheduler",
    "CostModel",
    "Deadline",
    "DecodeFirst",
    "DecodeScheduler",
    "Decoding",
    "Drafts",
    "Earlier",
    "Event",
    "LlmRequest",
    "LlmTask",
    "LlmTaskInput",
    "Load",
    "Location",
    "PendingToken",
    "Policy",
    "PrefillFirst",
    "Prices",
    "Progress",
    "Runner",
    "Scheduler",
    "Stats",
    "Step",
    "StepCosts",
    "Transfer",
]
