"""What programs may rely on. Nothing here may go, and nothing becomes public by accident.

To make something public on purpose, run `python tests/surface.py > tests/public_surface.txt`.
"""

import os
import subprocess
import sys

import pytest

from tests.releases import LATEST, release
from tests.server.running import TEXT, Server
from tests.support import ROOT, tiny_bundle

GETS = ["/", "/page.js", "/page.css", "/health", "/metrics", "/status", "/v1/models"]
POSTS = {
    "/v1/completions": {"prompt": "a", "max_tokens": 2},
    "/v1/responses": {"input": "a", "max_output_tokens": 16},
    "/v1/messages": {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2},
    "/v1/messages/count_tokens": {"messages": [{"role": "user", "content": "a"}]},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2},
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [70]},
}
METRICS = [
    "sharkrun:accepted_tokens_total",
    "sharkrun:deadlines_total",
    "sharkrun:drafted_tokens_total",
    "sharkrun:hit_pages_total",
    "sharkrun:pages",
    "sharkrun:planning_seconds",
    "sharkrun:requests",
    "sharkrun:restarts_total",
    "sharkrun:step_seconds",
    "sharkrun:steps_total",
    "sharkrun:swapped_pages_total",
    "vllm:e2e_request_latency_seconds",
    "vllm:generation_tokens_total",
    "vllm:inter_token_latency_seconds",
    "vllm:kv_cache_usage_perc",
    "vllm:num_preemptions_total",
    "vllm:num_requests_running",
    "vllm:num_requests_waiting",
    "vllm:prefix_cache_hits_total",
    "vllm:prefix_cache_queries_total",
    "vllm:prompt_tokens_total",
    "vllm:request_decode_time_seconds",
    "vllm:request_prefill_time_seconds",
    "vllm:request_queue_time_seconds",
    "vllm:request_success_total",
    "vllm:time_to_first_token_seconds",
]


def surface(code):
    command = [sys.executable, "-P", ROOT / "tests/surface.py"]
    environment = os.environ | {"PYTHONPATH": str(code)}
    return set(subprocess.check_output(command, env=environment, text=True).splitlines())


@pytest.fixture(scope="module")
def listed():
    return set((ROOT / "tests/public_surface.txt").read_text().splitlines())


def test_the_list_is_what_the_code_offers(listed):
    assert surface(ROOT) == listed


def test_the_list_has_all_that_the_last_release_offered(listed):
    released = surface(release(LATEST))
    assert {"sharkrun.scheduling.Progress.is_seated", "sharkrun serve --port"} <= released
    assert released - listed == set()


def test_every_route_answers_and_every_metric_is_there():
    with Server(tiny_bundle()) as server:
        (model,) = server.json("/v1/models")["data"]
        for path in [*GETS, f"/v1/models/{model['id']}"]:
            assert server.call(path).status == 200, path
        for path, body in POSTS.items():
            assert server.call(path, body).status == 200, path
        for path in ("/v1/load_lora_adapter", "/v1/unload_lora_adapter"):
            assert "only with --lora-dir" in server.refusal(path, {})[1]
        server.json(TEXT, {"prompt": "a", "max_tokens": 3, "ttft_ms": 1000})
        lines = server.call("/metrics").text.splitlines()
    assert set(METRICS) <= {line.split()[2] for line in lines if line.startswith("# TYPE")}
