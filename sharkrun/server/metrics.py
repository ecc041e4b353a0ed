"""Collects an engine's metrics, for Prometheus and for the page. `vllm:` names are vLLM's own."""

import time
from collections import Counter, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from prometheus_client import Metric
from prometheus_client.registry import Collector

from sharkrun.engine import Engine, StepReport
from sharkrun.runtime.options import EngineOptions
from sharkrun.scheduling import LlmRequest, LlmTask
from sharkrun.server.instruments import Instruments
from sharkrun.server.status_metrics import status_metrics

_NUM_RECENT_STEPS = 120


@dataclass(slots=True)
class _ChoiceProgress:
    first_token: float
    last_token: float
    num_tokens: int = 1
    num_accepted: int = 0  # Of its latest draft.


@dataclass
class _RequestProgress:
    """When an open request reached each stage."""

    request: LlmRequest
    started: float | None = None
    first_token: float | None = None
    num_cached: int = 0
    choices: dict[int, _ChoiceProgress] = field(default_factory=dict)  # Those that have a token.


class Metrics(Collector):
    """An `Observer` of an engine, and a Prometheus collector. Set `engine` before it is read."""

    engine: Engine

    def __init__(
        self, model: str, options: EngineOptions, instruments: Instruments | None = None
    ) -> None:
        """The `instruments` of an earlier engine go on counting from where they were."""
        self._model = model
        self._options = options
        self._requests: dict[Hashable, _RequestProgress] = {}
        self._recent_steps: deque[dict[str, float]] = deque(maxlen=_NUM_RECENT_STEPS)
        self._instruments = instruments or Instruments(model)

    def begin(self, request: LlmRequest) -> None:
        self._requests[request.task_id] = _RequestProgress(request)

    def step(self, report: StepReport) -> None:
        sizes = self._record_rows(report.task, report.start)
        self._record_tokens(report)
        instruments = self._instruments
        if report.task.rows:
            instruments.planning.observe(report.planning_seconds)
            instruments.step.observe(report.seconds)
        if num_tokens := sum(sizes.values()):
            instruments.step_tokens.observe(num_tokens)
            self._recent_steps.append(sizes | {"seconds": report.seconds})

    def end(self, task_id: Hashable, reasons: Sequence[str]) -> None:
        progress = self._requests.pop(task_id, None)
        if progress is None or progress.request.score:
            return
        for reason in reasons:
            self._instruments.ended.add(1, "abort" if reason == "cancelled" else reason)
        if set(reasons) <= {"stop", "length"}:
            self._record_success(progress)

    def status(self) -> dict[str, Any]:
        engine = self.engine.status()
        counts = engine.page_counts
        tiers = {
            "device": {
                "size": engine.num_pages,
                "held": counts["held"],
                "cached": counts["cached"],
            },
            "host": {
                "size": engine.num_host_pages,
                "held": counts["host_held"],
                "cached": counts["host_cached"],
            },
        }
        for name, size in engine.side_sizes.items():
            held = counts[f"{name}_held"]
            tiers[name] = {"size": size, "held": held, "cached": counts[f"{name}_cached"]}
        return {
            "model": self._model,
            "requests": engine.request_counts,
            "tiers": tiers,
            "steps": list(self._recent_steps.copy()),
            "generated_tokens": self._instruments.generated.total,
            "restarts": engine.num_restarts,
            "stats": self.engine.stats(),
        }

    def collect(self) -> Iterator[Metric]:
        yield from self._instruments.collect()
        yield from status_metrics(self.status(), self.engine.manifest, self._options)

    def _record_rows(self, task: LlmTask, start: float) -> dict[str, float]:
        """Returns how many of a step's tokens are of each kind."""
        num_prefilled = 0
        num_decoded = 0
        num_drafted = 0
        num_drafts = 0
        for row in task.rows:
            progress = self._requests.get(row.task_id)
            if progress is None:
                continue  # The row was launched before its request ended, and is discarded.
            if progress.started is None:
                progress.started = start
                if progress.request.score:
                    self._record_prompt(len(progress.request.prompt), 0)
            if row.choice in progress.choices and len(row.tokens) == row.num_logits:
                num_decoded += 1
                num_drafted += row.num_logits - 1
                num_drafts += row.num_logits > 1
            else:
                num_prefilled += len(row.tokens)
        self._instruments.drafts.add(num_drafts)
        return {"prefill": num_prefilled, "decode": num_decoded, "draft": num_drafted}

    def _record_tokens(self, report: StepReport) -> None:
        """Most choices had their last tokens at one time, so each gap is recorded only once."""
        now = time.monotonic()
        instruments = self._instruments
        gaps = []  # For each choice, the time of its last token, and its deadline.
        num_generated = 0
        for event in report.events:
            progress = self._requests.get(event.task_id)
            if progress is None or progress.request.score or event.is_prompt:
                continue
            if progress.request.pools:
                self._record_vector(progress, event.cached_tokens, now)
                continue
            num_generated += 1
            choice = progress.choices.get(event.choice)
            if choice is None:
                progress.choices[event.choice] = _ChoiceProgress(now, now)
                if progress.first_token is None:
                    self._record_first_token(progress, event.cached_tokens, now)
                continue
            choice.num_tokens += 1
            if choice.last_token == now:  # Each further token in a step is due to a draft token.
                instruments.accepted_by_position.add(1, str(choice.num_accepted))
                choice.num_accepted += 1
            else:
                gaps.append((choice.last_token, progress.request.tbt_ms))
                choice.last_token = now
                choice.num_accepted = 0
        instruments.generated.add(num_generated)
        for (before, allowed_ms), count in Counter(gaps).items():
            instruments.inter_token_latency.observe(now - before, count)
            self._record_deadline("tbt", allowed_ms, now - before, count)

    def _record_first_token(self, progress: _RequestProgress, num_cached: int, now: float) -> None:
        request = progress.request
        progress.first_token = now
        progress.num_cached = min(num_cached, len(request.prompt))  # A resumed one may find more.
        self._record_prompt(len(request.prompt), progress.num_cached)
        self._instruments.cache_queries.add(len(request.prompt))
        self._instruments.cache_hits.add(progress.num_cached)
        self._instruments.time_to_first_token.observe(now - request.arrival)
        self._record_deadline("ttft", request.ttft_ms, now - request.arrival, 1)

    def _record_vector(self, progress: _RequestProgress, num_cached: int, now: float) -> None:
        """Records one input of an embedder or a reranker."""
        request = progress.request
        instruments = self._instruments
        self._record_prompt(len(request.prompt), num_cached)
        instruments.cache_queries.add(len(request.prompt))
        instruments.cache_hits.add(num_cached)
        instruments.prompt_length.observe(len(request.prompt))
        instruments.e2e_latency.observe(now - request.arrival)
        instruments.queue_time.observe((progress.started or now) - request.arrival)

    def _record_prompt(self, num_tokens: int, num_cached: int) -> None:
        instruments = self._instruments
        instruments.prompt.add(num_tokens)
        instruments.prompt_cached.add(num_cached)
        instruments.prompt_by_source.add(num_cached, "local_cache_hit")
        instruments.prompt_by_source.add(num_tokens - num_cached, "local_compute")

    def _record_deadline(
        self, deadline: str, allowed_ms: float | None, seconds: float, count: int
    ) -> None:
        if allowed_ms is not None:
            outcome = "met" if seconds * 1000 <= allowed_ms else "missed"
            self._instruments.deadlines.add(count, deadline, outcome)

    def _record_success(self, progress: _RequestProgress) -> None:
        if progress.started is None or progress.first_token is None:
            return
        instruments = self._instruments
        request = progress.request
        choices = progress.choices.values()
        last_token = max(choice.last_token for choice in choices)
        instruments.e2e_latency.observe(last_token - request.arrival)
        instruments.queue_time.observe(progress.started - request.arrival)
        instruments.prefill_time.observe(progress.first_token - progress.started)
        instruments.decode_time.observe(last_token - progress.first_token)
        instruments.prompt_length.observe(len(request.prompt))
        instruments.computed_length.observe(len(request.prompt) - progress.num_cached)
        instruments.longest_choice.observe(max(choice.num_tokens for choice in choices))
        for choice in choices:
            instruments.choice_length.observe(choice.num_tokens)
            seconds = choice.last_token - choice.first_token
            instruments.time_per_token.observe(seconds / max(choice.num_tokens - 1, 1))
