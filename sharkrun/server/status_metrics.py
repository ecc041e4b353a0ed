"""The metrics that are read from an engine's status when Prometheus asks, at no cost to a step."""

from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from sharkrun.bundle.manifest import Manifest
from sharkrun.runtime.options import EngineOptions

_STATS = (  # The scheduler's name for each count, and the metric's.
    ("preemptions", "vllm:num_preemptions", "Sequences that lost their pages to another"),
    ("drafted_tokens", "vllm:spec_decode_num_draft_tokens", "Tokens guessed ahead"),
    ("accepted_tokens", "vllm:spec_decode_num_accepted_tokens", "Guessed tokens that stood"),
    ("steps", "sharkrun:steps", "Calls of the model"),
    ("swapped_pages", "sharkrun:swapped_pages", "Pages moved to the host by preemption"),
    ("drafted_tokens", "sharkrun:drafted_tokens", "Tokens guessed ahead"),
    ("accepted_tokens", "sharkrun:accepted_tokens", "Guessed tokens that stood"),
)


def status_metrics(
    status: Mapping[str, Any], manifest: Manifest, options: EngineOptions
) -> Iterator[Metric]:
    def single(kind: Any, name: str, text: str, value: float, **labels: object) -> Metric:
        metric = kind(name, text, labels=["model_name", *labels])
        metric.add_metric([status["model"], *map(str, labels.values())], value)
        return metric

    requests = status["requests"]
    tiers = status["tiers"]
    running = requests["prefilling"] + requests["decoding"]
    waiting = sum(requests.values()) - running
    on_device = [each for name, each in tiers.items() if not name.endswith("host")]
    usage = max(each["held"] / max(each["size"], 1) for each in on_device)
    gauge = GaugeMetricFamily
    counter = CounterMetricFamily
    yield single(gauge, "vllm:num_requests_running", "Requests that hold pages", running)
    yield single(gauge, "vllm:num_requests_waiting", "Requests that hold none", waiting)
    by_reason = "vllm:num_requests_waiting_by_reason"
    yield single(gauge, by_reason, "Requests that hold no pages", waiting, reason="capacity")
    yield single(gauge, "vllm:kv_cache_usage_perc", "The pool's share held, 0 to 1", usage)
    yield single(
        gauge,
        "vllm:cache_config_info",
        "The KV cache's settings, as labels",
        1,
        block_size=manifest.page_size,
        cache_dtype=manifest.kv,
        num_gpu_blocks=tiers["device"]["size"],
        num_cpu_blocks=tiers["host"]["size"],
        enable_prefix_caching=options.prefix_cache,
    )
    yield single(counter, "sharkrun:restarts", "Of the worker", status["restarts"])
    for key, name, text in _STATS:
        yield single(counter, name, text, status["stats"][key])
    yield from _by_state_and_tier(status)


def _by_state_and_tier(status: Mapping[str, Any]) -> list[Metric]:
    model = status["model"]
    states = GaugeMetricFamily("sharkrun:requests", "Open requests", labels=["model_name", "state"])
    for state, count in status["requests"].items():
        states.add_metric([model, state], count)
    labels = ["model_name", "tier"]
    pages = GaugeMetricFamily("sharkrun:pages", "Pages in memory", labels=[*labels, "state"])
    for tier, each in status["tiers"].items():
        held = each["held"]
        cached = each["cached"]
        uses = {"held": held, "cached": cached, "blank": each["size"] - held - cached}
        for state, count in uses.items():
            pages.add_metric([model, tier, state], count)
    hits = CounterMetricFamily("sharkrun:hit_pages", "Pages brought back", labels=labels)
    for tier in ("host", "disk"):
        hits.add_metric([model, tier], status["stats"][f"{tier}_hit_pages"])
    return [states, pages, hits]
