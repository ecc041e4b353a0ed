"""One real Ray, joined in turn by `sharkrun serve`, `serve run` and a batch job."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import yaml

from sharkrun import Engine, Request, Sampling
from sharkrun.bundle.files import Bundle
from sharkrun.runtime.kv_cache.sizing import page_bytes
from tests.cluster.rays import KEY, Ray, alive, descendants, environment, exposed
from tests.pooling_models import Embedder, bundle
from tests.server.running import TEXT, Client, Server, events, wait_for_pause
from tests.support import (
    ROOT,
    copy_bundle,
    random_prompts,
    scratch,
    sharkrun,
    tiny_bundle,
    wait_for,
)

LONG = {"prompt": "abc", "max_tokens": 300, "ignore_eos": True, "seed": 1, "temperature": 1}
SHORT = LONG | {"max_tokens": 8}
STREAMED = {"stream": True, "logprobs": 0, "return_token_ids": True}


@pytest.fixture(scope="module")
def ray():
    with environment() as env:
        running = Ray(env)
        yield running
        running.close()


@pytest.fixture(scope="module")
def engine():
    with Engine.load(tiny_bundle(), threads=1) as loaded:
        yield loaded


def solo(engine, body):
    fields = body | {"raw": True, "logprobs": 0}
    (result,) = engine.generate(Request.from_json(fields))
    return [(choice.text, choice.token_ids, choice.logprobs) for choice in result.choices]


def joined(text):
    choices = {}
    for event in events(text):
        (part,) = event["choices"]
        new = part["text"], part["token_ids"], part["logprobs"]["token_logprobs"]
        old = choices.get(part["index"], ("", [], []))
        choices[part["index"]] = tuple(a + b for a, b in zip(old, new, strict=True))
    return [choices[index] for index in sorted(choices)]


class TestTwoReplicas:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, ray):
        flags = "--replicas", 2, "--ray-address", ray.address, "--memory-fraction", 0.5
        flags += "--disk-cache", scratch(), "--max-queue", 40, "--drain-timeout", 0
        with Server(tiny_bundle(), *flags, key=KEY, env=ray.env) as running:
            yield running

    def test_they_divide_the_memory(self, server, ray):
        pages = server.json("/status")["tiers"]["device"]["size"]
        assert 0.25 < pages * page_bytes(Bundle(tiny_bundle()).manifest) / ray.memory <= 0.5

    def test_a_prefix_goes_to_its_holder_until_that_is_overloaded(self, server, ray):
        def cached(answer):
            return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

        bodies = [SHORT | {"prompt": prompt} for prompt in random_prompts([65, 66, 67])]
        before = server.metrics()
        turns = [cached(server.json(TEXT, body)) for body in bodies * 3]
        assert turns == [0] * 3 + [64] * 6
        name = "sharkrun:hit_pages_total disk"
        assert server.metrics()[name] == before[name]

        with ray.frozen():
            burst = bodies[0] | {"stream": True, "stream_options": {"include_usage": True}}
            responses = [server.send(TEXT, burst).getresponse() for _ in range(30)]
        answers = [events(each.read().decode())[-1] for each in responses]
        # The other replica has never computed that prompt, so it reads what the holder wrote.
        assert {cached(answer) for answer in answers} == {64}
        assert server.metrics()[name] > before[name]

    def test_the_queue_is_limited_and_a_disconnect_cancels(self, server, ray):
        aborted = server.metrics()["vllm:request_success_total abort"]
        sent = [server.send(TEXT, LONG | {"n": 20, "stream": True}) for _ in range(2)]
        responses = [each.getresponse() for each in sent]
        assert all(each.readline() for each in responses)
        with ray.frozen():
            assert server.call(TEXT, SHORT).status == 429
            logged = server.log.count("POST")
            for each in (*responses, *sent):
                each.close()
            wait_for(lambda: server.log.count("POST") >= logged + 2)
        wait_for(server.is_idle)
        assert server.metrics()["vllm:request_success_total abort"] == aborted + 40

    def test_a_request_pauses_until_its_reader_catches_up(self, server, engine):
        body = LONG | {"n": 32}
        before = server.json("/status")["generated_tokens"]
        response = server.send(TEXT, body | STREAMED | {"logprobs": 20}, buffer=4096).getresponse()
        assert wait_for_pause(server, before) < 5000
        assert joined(response.read().decode()) == solo(engine, body)
        assert server.metrics()["sharkrun:moved_requests_total"] == 0

    def test_killing_a_replica_under_load_changes_no_stream(self, server, ray, engine):
        kinds = [{}, {"n": 3}, {"presence_penalty": 1}, {"regex": "(🦈|鮫|é){200}"}]
        prompts = random_prompts(range(30, 46))
        bodies = [
            LONG | {"prompt": prompt, "seed": number} | kinds[number // 2 % 4]
            for number, prompt in enumerate(prompts)
        ]
        (victim, _), _ = ray.replicas().items()
        with ray.frozen() as workers:
            sent = [
                server.send(TEXT, body | STREAMED | {"guided_regex": body.get("regex")})
                for body in bodies
            ]
            responses = [each.getresponse() for each in sent]
            while server.requests()["decoding"] < len(bodies):  # A few steps at a time.
                for worker in workers:
                    worker.resume()
                server.call("/health")
                for worker in workers:
                    worker.suspend()
            beginnings = [each.readline() for each in responses]
            before = server.metrics()
            victim.kill()
        for body, beginning, response in zip(bodies, beginnings, responses, strict=True):
            assert joined((beginning + response.read()).decode()) == solo(engine, body)

        after = server.metrics()
        assert 4 <= after["sharkrun:moved_requests_total"] <= 12
        counters = [name for name in before if re.search("_(total|count|sum|bucket)", name)]
        assert [name for name in counters if after[name] < before[name]] == []
        assert server.call("/health").status == 200
        wait_for(lambda: server.metrics()["sharkrun:replicas"] == 2)

    @pytest.mark.slow
    def test_a_paused_request_outlives_its_replica(self, server, ray, engine):
        body = LONG | {"n": 20}
        before = server.json("/status")["generated_tokens"]
        moved = server.metrics()["sharkrun:moved_requests_total"]
        response = server.send(TEXT, body | STREAMED | {"logprobs": 20}, buffer=4096).getresponse()
        wait_for_pause(server, before)
        for replica in ray.replicas():
            replica.kill()
        assert joined(response.read().decode()) == solo(engine, body)
        assert server.metrics()["sharkrun:moved_requests_total"] == moved + 1
        wait_for(lambda: server.metrics()["sharkrun:replicas"] == 2)

    def test_sigterm_fails_what_is_open_and_leaves_ray_with_no_replica(self, server, ray):
        started = [process for pair in ray.replicas().items() for process in pair]
        with ray.frozen():
            response = server.send(TEXT, LONG | {"stream": True}).getresponse()
            server.process.terminate()
            assert events(response.read().decode())[-1]["error"]["message"]
        assert server.process.wait(60) == 0
        wait_for(lambda: not alive(started), 5)
        assert len(started) == 4 and ray.process.poll() is None


def test_a_replica_that_cannot_start_says_why(ray):
    flags = "--port", 0, "--ray-address", ray.address, "--pages", 2**30
    done = sharkrun("serve", "--vmfb", tiny_bundle(), *flags, env=os.environ | ray.env, timeout=120)
    assert (done.returncode, done.stdout) == (1, "") and len(done.stderr.splitlines()) == 2, done
    assert "a replica cannot start: 1073741824 pages do not fit" in done.stderr


@contextmanager
def serve_run(ray, folder, **changes):
    """The config file that we ship, with a free port and a real bundle."""
    config = yaml.safe_load((ROOT / "deploy/serve.yaml").read_text())
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = config["http_options"]["port"] = free.getsockname()[1]
    config["applications"][0] |= changes
    config["applications"][0]["args"]["vmfb"] = str(tiny_bundle())
    (folder / "serve.yaml").write_text(yaml.safe_dump(config))
    command = [Path(sys.executable).with_name("serve"), "run", folder / "serve.yaml"]
    ingress = Client(port, KEY)

    def is_up():
        assert process.poll() is None
        with suppress(ConnectionError):
            return ingress.call("/health").status == 200

    with subprocess.Popen(command, env=os.environ | ray.env) as process:
        try:
            wait_for(is_up, 180)
            yield ingress
        finally:
            process.send_signal(signal.SIGINT)
    wait_for(lambda: not ray.replicas())


def test_the_config_file_serves(ray, engine, tmp_path):
    with serve_run(ray, tmp_path) as ingress:
        assert ingress.refusal(TEXT, SHORT, {"Authorization": ""})[0] == 401
        assert joined(ingress.call(TEXT, SHORT | STREAMED).text) == solo(engine, SHORT)
        assert ingress.metrics()["sharkrun:replicas"] == 1
        assert exposed(ray.process.pid) == []


def scale_up(ingress, ray, engine):
    assert ingress.metrics()["sharkrun:replicas"] == 1
    with ray.frozen():
        sent = [ingress.send(TEXT, SHORT | STREAMED) for _ in range(64)]
        wait_for(lambda: len(ray.replicas()) == 2, 50)
    for each in sent:
        assert joined(each.getresponse().read().decode()) == solo(engine, SHORT)
    wait_for(lambda: ingress.metrics()["sharkrun:replicas"] == 2)


@pytest.mark.slow
def test_a_range_scales_up_and_down(ray, engine):
    flags = "--replicas", "1-2", "--ray-address", ray.address
    with Server(tiny_bundle(), *flags, key=KEY, env=ray.env) as server:
        scale_up(server, ray, engine)
        wait_for(lambda: time.sleep(1) or len(ray.replicas()) == 1, 200)
        assert joined(server.call(TEXT, SHORT | STREAMED).text) == solo(engine, SHORT)
        assert server.metrics()["vllm:generation_tokens_total"] == 65 * SHORT["max_tokens"]


@pytest.mark.slow
def test_the_config_file_scales_up_behind_two_ingresses(ray, engine, tmp_path):
    with serve_run(ray, tmp_path, deployments=[{"name": "door", "num_replicas": 2}]) as ingress:
        scale_up(ingress, ray, engine)
        assert sum(":door" in each.cmdline()[0] for each in descendants(ray.process.pid)) == 2


def test_the_manuals_batch_job(ray, engine, tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/ray.md").read_text(), re.S)
    copy_bundle(tiny_bundle(), tmp_path / "model.vmfb")
    rows = [{"prompt": f"Question {number}", "id": number} for number in range(100)]
    rows[7]["prompt"] = "a" * 500
    rows[8] = {"messages": [{"role": "user", "content": "Hello"}], "id": 8}
    rows[9]["settings"] = '{"max_tokens": 3, "ignore_eos": true}'
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = {"cwd": tmp_path, "env": os.environ | ray.env, "timeout": 180}
    subprocess.run([sys.executable, "-c", example], check=True, **options)
    lines = [line for path in tmp_path.glob("answers/*") for line in path.read_text().splitlines()]
    got = sorted(map(json.loads, lines), key=lambda row: row["id"])
    assert got[8]["messages"] == rows[8]["messages"]
    assert "400" in got.pop(7)["error"]
    prompts = [row.get("prompt") or row["messages"] for row in rows]
    prompts[9] = Request(prompts[9], Sampling(max_tokens=3, ignore_eos=True))
    want = engine.generate(prompts[:7] + prompts[8:], Sampling(max_tokens=32))
    assert json.loads(got[8]["result"])["choices"] == want[8].to_json()["choices"]
    assert [(row["text"], row["error"]) for row in got] == [(each.text, "") for each in want]


@pytest.mark.slow
def test_replicas_and_the_manuals_batch_job_embed(ray, tmp_path):
    vmfb = copy_bundle(bundle(Embedder, "bert"), tmp_path / "embedder.vmfb")
    texts = [f"Passage {number}" for number in range(300)]
    with Engine.load(vmfb) as engine:
        want = engine.embed(texts).tolist()
    with Server(
        vmfb, "--replicas", 2, "--ray-address", ray.address, key=KEY, env=ray.env
    ) as server:
        answer = server.json("/v1/embeddings", {"input": texts})
        assert server.metrics()["vllm:prompt_tokens_total"] == answer["usage"]["total_tokens"]
    assert [each["embedding"] for each in answer["data"]] == want

    *_, example = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/embeddings.md").read_text(), re.S
    )
    example += "import json\nrows = ray.data.read_parquet(f'{folder}/vectors').take_all()\n"
    example += "json.dump({r['text']: r['embedding'].tolist() for r in rows}, open('got', 'w'))"
    (tmp_path / "passages.jsonl").write_text("".join(json.dumps({"text": x}) + "\n" for x in texts))
    options = {"cwd": tmp_path, "env": os.environ | ray.env, "timeout": 180}
    subprocess.run([sys.executable, "-c", example], check=True, **options)
    assert json.loads((tmp_path / "got").read_text()) == dict(zip(texts, want, strict=True))
