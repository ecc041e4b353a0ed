"""Several models behind one port, which load on first use and share a memory budget.

Each has its own engine and worker process, and loads and unloads on a thread of its own. So one
model waits for another only when it needs that one's memory.
"""

import asyncio
import logging
import math
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from sharkrun.errors import SharkrunError
from sharkrun.server.backend import Backend, Local
from sharkrun.server.errors import ApiError
from sharkrun.server.models.budget import SizedModel
from sharkrun.server.models.catalog import Listing, check_names
from sharkrun.server.models.member import Member
from sharkrun.server.models.residency import Bytes, State, decide

_log = logging.getLogger("sharkrun")


class ModelPool(Collector):
    """The `Catalog` of several models. Every change of state is followed by `_arrange`."""

    def __init__(self, models: Sequence[SizedModel], budget: Bytes, idle_timeout: float) -> None:
        """With an `idle_timeout` of 0, a model stays until its memory is needed."""
        self.stopped: SharkrunError | None = None
        members = list(map(Member, models))
        check_names([member.listing() for member in members])
        self._members = {member.name: member for member in members}
        self._budget = budget
        self._idle_seconds = idle_timeout or math.inf
        self._idle_timer: asyncio.TimerHandle | None = None
        self._unloading: dict[str, threading.Thread] = {}

    def listings(self) -> list[Listing]:
        return [member.listing() for member in self._members.values()]

    @asynccontextmanager
    async def use(self, model: str) -> AsyncIterator[Backend]:
        member = self._members[model]
        turn: asyncio.Future[Local] = asyncio.get_running_loop().create_future()
        member.waiting[turn] = time.monotonic()
        try:
            self._arrange()
            yield await turn
        finally:
            member.waiting.pop(turn, None)
            member.using.discard(turn)
            if not member.using:
                member.last_used = time.monotonic()
            self._arrange()

    def abort(self) -> None:
        self.stopped = SharkrunError("the server is stopping")
        for member in self._members.values():
            if backend := member.backend:
                backend.abort()
        self._arrange()

    def close(self) -> None:
        """Unloads everything, once the event loop has ended. A load is not waited for."""
        for thread in self._unloading.values():
            thread.join()
        for member in self._members.values():
            if member.backend:
                member.unload()

    async def health_problem(self, model: str | None) -> str | None:
        """The server is healthy while any of its models is."""
        problems = []
        for member in [self._members[model]] if model else self._members.values():
            backend = member.backend if member.state == State.LOADED else None
            problem = await backend.health_problem() if backend else member.problem
            if problem is None:
                return None
            problems.append(f"{member.name}: {problem}")
        return "; ".join(problems)

    async def exposition(self) -> bytes:
        return generate_latest(self)

    async def status(self, model: str) -> dict[str, Any]:
        member = self._members[model]
        backend = member.backend if member.state == State.LOADED else None
        return await backend.status() if backend else {"model": model}

    def collect(self) -> Iterator[Metric]:
        """Joins the models' metrics, since Prometheus wants each name in one place."""
        by_name: dict[str, Metric] = {}
        for member in self._members.values():
            backend = member.backend
            for family in (backend.metrics if backend else member.instruments).collect():
                if by_name.setdefault(family.name, family) is not family:
                    by_name[family.name].samples += family.samples
        yield from by_name.values()
        yield from self._own_metrics()

    def _own_metrics(self) -> list[Metric]:
        name = ["model_name"]
        loaded = GaugeMetricFamily("sharkrun:model_loaded", "1 while it is loaded", labels=name)
        waiting = GaugeMetricFamily(
            "sharkrun:model_waiting_requests", "Requests that wait for it to load", labels=name
        )
        loads = CounterMetricFamily("sharkrun:model_loads", "Times it was loaded", labels=name)
        sizes = GaugeMetricFamily(
            "sharkrun:model_memory_bytes", "What it holds of the budget", labels=[*name, "memory"]
        )
        budget = GaugeMetricFamily(
            "sharkrun:memory_budget_bytes", "For all the models", labels=["memory"]
        )
        for member in self._members.values():
            loaded.add_metric([member.name], int(member.state == State.LOADED))
            waiting.add_metric([member.name], len(member.waiting))
            loads.add_metric([member.name], member.num_loads)
            for memory, size in member.size.items():
                sizes.add_metric([member.name, memory], size * (member.state != State.UNLOADED))
        for memory, size in self._budget.items():
            budget.add_metric([memory], size)
        return [loaded, waiting, loads, sizes, budget]

    def _arrange(self) -> None:
        """Starts the loads and unloads that are due, and lets waiting requests go on."""
        members = self._members.values()
        if self.stopped:
            for member in members:
                _refuse_waiting(member, str(self.stopped))
            return
        idle_cutoff = time.monotonic() - self._idle_seconds
        demands = {member.name: member.demand(idle_cutoff) for member in members}
        decision = decide(list(demands.values()), self._budget)
        for member in members:
            if member.name in decision.load:
                member.state = State.LOADING
                _in_thread(member.load, partial(self._on_loaded, member))
            elif member.state == State.LOADED and member.name not in decision.drain:
                _admit_waiting(member)
            elif member.state == State.LOADED and not member.using:
                self._start_unloading(member, demands[member.name].must_unload)
        self._set_idle_timer()

    def _set_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        times = [each.idle_since() for each in self._members.values()]
        due = min((time for time in times if time is not None), default=math.inf)
        due += self._idle_seconds
        if due < math.inf:
            loop = asyncio.get_running_loop()
            self._idle_timer = loop.call_later(due - time.monotonic(), self._arrange)

    def _on_loaded(self, member: Member, loading: "Future[Local]") -> None:
        try:
            member.backend = loading.result()
        except Exception as error:
            member.state = State.UNLOADED
            member.problem = str(ApiError.of(error, has_stopped=False))
            _log.error("Cannot load %s: %s", member.name, member.problem)
            _refuse_waiting(member, f"cannot load {member.name}: {member.problem}")
        else:
            member.state = State.LOADED
            member.problem = None
            member.num_loads += 1
            member.last_used = time.monotonic()
            _admit_waiting(member)  # Even if it has to drain: no load is for nothing.
        self._arrange()

    def _start_unloading(self, member: Member, is_due: bool) -> None:
        assert member.backend
        if failure := member.backend.failure:
            member.problem = str(failure)
            _log.error("Unloading %s, which has failed: %s", member.name, failure)
        else:
            _log.info(
                "Unloading %s, %s", member.name, "which is idle" if is_due else "to make room"
            )
        member.state = State.UNLOADING
        self._unloading[member.name] = _in_thread(member.unload, partial(self._on_unloaded, member))

    def _on_unloaded(self, member: Member, unloading: "Future[None]") -> None:
        if error := unloading.exception():
            _log.error("Cannot close %s: %s", member.name, error)
        member.backend = None
        member.state = State.UNLOADED
        self._arrange()


def _admit_waiting(member: Member) -> None:
    assert member.backend
    for turn in member.waiting:
        if not turn.cancelled():
            turn.set_result(member.backend)
            member.using.add(turn)
            member.last_used = time.monotonic()
    member.waiting.clear()


def _refuse_waiting(member: Member, problem: str) -> None:
    for turn in member.waiting:
        if not turn.cancelled():
            turn.set_exception(ApiError(503, problem, "model_unavailable"))
    member.waiting.clear()


def _in_thread(work: Callable[[], Any], on_done: Callable[[Any], None]) -> threading.Thread:
    """Runs `work`, and then `on_done` on the event loop, with a future that has its outcome.

    The thread is a daemon, unlike an executor's, so that a slow load does not hold up an exit.
    """
    loop = asyncio.get_running_loop()

    def run() -> None:
        outcome = Future[Any]()
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)
        with suppress(RuntimeError):  # The event loop has closed.
            loop.call_soon_threadsafe(on_done, outcome)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread
