"""Adds up the replicas' metrics. What a replica had counted stays in the totals when it goes."""

import time
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from sharkrun.cluster.replica import Report

_MEANS = ("vllm:kv_cache_usage_perc",)
_FORGET_SECONDS = 3600  # A replica that has been silent for so long is not coming back.


class Totals(Collector):
    def __init__(self, model: str, first: Report) -> None:
        """`first` gives the names of the metrics, which are there even when no replica is."""
        self._model, self._form = model, first
        self._live: Sequence[Report] = ()
        self._counts: defaultdict[Hashable, float] = defaultdict(int)
        self._latest: dict[str, tuple[float, dict[Hashable, float]]] = {}
        self.num_moved = 0

    def update(self, reports: Sequence[Report]) -> None:
        self._live, now = reports, time.monotonic()
        for report in reports:
            counts = dict(_counts(report))
            _, before = self._latest.get(report.replica, (now, {}))
            for key, value in counts.items():
                self._counts[key] += value - before.get(key, 0)
            self._latest[report.replica] = now, counts
        self._latest = {k: v for k, v in self._latest.items() if now - v[0] < _FORGET_SECONDS}

    def collect(self) -> Iterator[Metric]:
        levels: defaultdict[Hashable, float] = defaultdict(int)
        for report in self._live:
            for family in report.families:
                for name, labels, value, *_ in family.samples if family.type == "gauge" else ():
                    levels[_key(name, labels)] += value / (len(self._live) if name in _MEANS else 1)
        for family in self._form.families:
            total = Metric(family.name, family.documentation, family.type)
            values = levels if family.type == "gauge" else self._counts
            for name, labels, *_ in family.samples:
                if not name.endswith("_created"):
                    total.add_sample(name, labels, values[_key(name, labels)])
            yield total
        for kind, name, text, count in (
            (GaugeMetricFamily, "replicas", "Replicas that answered", len(self._live)),
            (CounterMetricFamily, "moved_requests", "Resumed on another replica", self.num_moved),
        ):
            own = kind(f"sharkrun:{name}", text, labels=["model_name"])
            own.add_metric([self._model], count)
            yield own

    def status(self) -> dict[str, Any]:
        """The steps are those of the busiest replica."""
        form, live = self._form.status, [report.status for report in self._live]
        busiest = max(live, key=lambda each: sum(each["requests"].values()), default=form)
        return {
            "model": self._model,
            "requests": {key: sum(s["requests"][key] for s in live) for key in form["requests"]},
            "tiers": {
                tier: {key: sum(each["tiers"][tier][key] for each in live) for key in counts}
                for tier, counts in form["tiers"].items()
            },
            "steps": busiest["steps"],
            "generated_tokens": self._counts["generated_tokens"],
            "restarts": self._counts["restarts"],
            "stats": {key: self._counts[key] for key in form["stats"]},
        }


def _key(name: str, labels: Mapping[str, str]) -> Hashable:
    return name, *labels.values()


def _counts(report: Report) -> Iterator[tuple[Hashable, float]]:
    """Everything in it that only ever grows."""
    yield from report.status["stats"].items()
    yield from ((key, report.status[key]) for key in ("generated_tokens", "restarts"))
    for family in report.families:
        for name, labels, value, *_ in () if family.type == "gauge" else family.samples:
            yield _key(name, labels), value
