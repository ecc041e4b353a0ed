"""Decides which models to load and which to unload. It has no clock and does no I/O.

Models get their memory in the order of their oldest waiting requests. One that needs room takes it
from idle models first, least recently used first. A busy model that has to go takes no new
requests, so it drains, and no model waits forever behind another's traffic.
"""

from collections import Counter
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

Bytes = Counter[str]  # By the name of a memory: the host's, or a GPU's.


class State(StrEnum):
    UNLOADED = "unloaded"
    LOADING = "loading"
    LOADED = "loaded"
    UNLOADING = "unloading"


class Demand(NamedTuple):
    """A model, as far as these decisions depend on it."""

    name: str
    size: Bytes
    state: State
    is_busy: bool  # Requests are using it.
    last_used: float
    waiting_since: float | None  # When its oldest waiting request came.
    must_unload: bool  # It has failed, or has been idle for long enough.


class Decision(NamedTuple):
    load: list[str]  # These fit now.
    drain: set[str]  # These take no more requests, and are unloaded once they have none.


def decide(models: Sequence[Demand], budget: Bytes) -> Decision:
    resident = [each for each in models if each.state != State.UNLOADED]
    drain = {each.name for each in resident if each.must_unload or each.state == State.UNLOADING}
    taken_now = _total(resident)
    promised = Bytes()  # To the waiting models that have had their turn below.
    load = []
    waiting = [each for each in models if each.waiting_since is not None]
    for model in sorted(waiting, key=lambda each: each.waiting_since or 0):
        if model.state != State.UNLOADED:
            continue
        if not promised + model.size <= budget:
            continue  # It has to wait until one that is ahead of it has had its turn.
        staying = [each for each in resident if each.name not in drain]
        victims = _victims(staying, budget - promised - model.size)
        drain |= {each.name for each in victims}
        promised += model.size
        if not victims and taken_now + model.size <= budget:
            taken_now += model.size
            load.append(model.name)
    return Decision(load, drain)


def _victims(staying: Sequence[Demand], room: Bytes) -> list[Demand]:
    """Returns the models that have to go for the rest to fit in `room`."""

    def claim(model: Demand) -> tuple[bool, float]:
        return model.is_busy or model.state == State.LOADING, model.last_used

    kept = Bytes()
    victims = []
    for model in sorted(staying, key=claim, reverse=True):
        if kept + model.size <= room:
            kept += model.size
        else:
            victims.append(model)
    return victims


def _total(models: Sequence[Demand]) -> Bytes:
    return sum((each.size for each in models), Bytes())
