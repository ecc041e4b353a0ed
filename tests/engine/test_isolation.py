"""The engine with its model in a worker process, which these tests kill."""

from contextlib import closing
from multiprocessing.connection import Connection

import psutil
import pytest

from sharkrun import Engine, Request, Sampling, SharkrunError
from sharkrun.bundle.files import Bundle
from sharkrun.runtime.options import EngineOptions
from sharkrun.runtime.runner import RunnerLost
from sharkrun.runtime.selection import Selection
from sharkrun.runtime.worker.process import ProcessRunner
from sharkrun.scheduling import LlmTask, LlmTaskInput
from tests.support import random_prompts, tiny_bundle, wait_for, workers

POISON = 299
BUG = 298
SPIN = 297
DEADLOCK = 296
SLOW = 295
# Python runs this as the worker starts. A step that holds one of those tokens then goes wrong.
SITE = f"""
import os, sys, threading, time
if "sharkrun.runtime.worker.worker_main" in sys.orig_argv:
    from sharkrun.runtime.program.model import Model
    def launch(self, task, *rest, launch=Model.launch, **more):
        tokens = [token for row in task.rows for token in row.tokens]
        if {POISON} in tokens:
            os.kill(os.getpid(), 9)
        if {BUG} in tokens:
            raise KeyError("no such slot")
        while {SPIN} in tokens:
            pass
        until = time.process_time() + 1.5
        while {SLOW} in tokens and time.process_time() < until:
            pass
        if {DEADLOCK} in tokens:
            threading.Event().wait()
        return launch(self, task, *rest, **more)
    Model.launch = launch
"""


@pytest.fixture
def faulty(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(SITE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")


def requests(max_tokens):
    fields = {"max_tokens": max_tokens, "ignore_eos": True, "logprobs": 1, "temperature": 1}
    fields |= {"logit_bias": dict.fromkeys([POISON, BUG, SPIN, DEADLOCK, SLOW], -100)}
    extras = [{}, {"n": 3}, {"frequency_penalty": 1}, {"regex": "[a-z]+"}]
    return [
        Request(prompt, Sampling(seed=5, **fields | extra))
        for prompt, extra in zip(random_prompts([3, 20, 41, 70]), extras, strict=True)
    ]


def undisturbed(some):
    with Engine.load(tiny_bundle()) as engine:
        return [result.choices for result in engine.generate(some)]


def test_streams_go_on_through_kills(tmp_path):
    some = requests(300)
    options = {"pages": 40, "preempt": "swap", "disk_cache": tmp_path, "overlap": True}
    with Engine.load(tiny_bundle(), isolate=True, **options) as engine:
        streams = [engine.stream(request) for request in some]
        for count in (1, 2, 3):
            seen = engine.stats()["decode_tokens"]
            wait_for(lambda seen=seen: engine.stats()["decode_tokens"] > seen)
            workers()[0].kill()
            wait_for(lambda count=count: engine.status().num_restarts == count)
        assert [stream.result().choices for stream in streams] == undisturbed(some)
    assert not workers()


def test_an_idle_worker_is_replaced_and_scoring_works():
    (text,) = random_prompts([50])
    with Engine.load(tiny_bundle()) as engine:
        (want,) = engine.score(text, logits=True)
    with Engine.load(tiny_bundle(), isolate=True) as engine:
        workers()[0].kill()
        wait_for(lambda: engine.status().num_restarts)
        (got,) = engine.score(text, logits=True)
    assert got.logprobs == want.logprobs and (got.logits == want.logits).all()


def test_a_request_that_kills_the_worker_fails_alone(faulty):
    some = requests(60)
    with Engine.load(tiny_bundle(), isolate=True) as engine:
        workers()[0].suspend()  # So that they all meet in the same steps.
        streams = [engine.stream(request) for request in some[:2]]
        poison = engine.stream([1, POISON, 3])
        streams += [engine.stream(request) for request in some[2:]]
        workers()[0].resume()
        with pytest.raises(SharkrunError, match="keeps stopping the model.*signal 9"):  # noqa: RUF043
            poison.result()
        assert [stream.result().choices for stream in streams] == undisturbed(some)
        assert engine.status().num_restarts == 4


def open_worker(**options):
    return closing(ProcessRunner(Bundle(tiny_bundle()), EngineOptions(**options)))


def launch(runner, *rows):
    return runner.launch(LlmTask(rows), [Selection()] * len(rows))


def test_a_loss_names_its_cause(faulty):
    with open_worker(step_timeout=0.5) as runner:
        for token, cause in [
            (SPIN, "--step-timeout of 0.5 s, using more CPU time than its step can need"),
            (DEADLOCK, "--step-timeout of 0.5 s, doing nothing"),
            (BUG, r"KeyError in launch \(sitecustomize.py:\d+\): 'no such slot'"),
        ]:
            if token != SPIN:
                runner.restart()
            with pytest.raises(RunnerLost, match=cause) as caught:
                launch(runner, LlmTaskInput(0, (token,), 0, [0], 1))()
    original = caught.value.__cause__
    assert isinstance(original, KeyError) and "sitecustomize.py" in original.__notes__[0]


def test_a_large_step_may_outlast_the_timeout(faulty):
    rows = [LlmTaskInput(number, (SLOW,) * 400, 0, range(25), 1) for number in range(20)]
    with open_worker(step_timeout=1, token_budget=8000) as runner:
        assert len(launch(runner, *rows)().selected) == len(rows)


def test_a_step_sends_no_more_for_being_deep(monkeypatch):
    sizes = []
    send = Connection._send_bytes
    with Engine.load(tiny_bundle(), isolate=True, prefix_cache=False) as engine:
        monkeypatch.setattr(
            Connection, "_send_bytes", lambda own, data: (sizes.append(len(data)), send(own, data))
        )
        sampling = Sampling(max_tokens=8, ignore_eos=True, n=16)
        per_step = []
        for length in (17, 385):
            engine.generate([[1] * length], sampling)
            per_step.append(sizes[-1])
    assert per_step[1] <= per_step[0] + 2 * 16  # Larger numbers take a byte more.


def test_many_threads_cost_little_memory():
    with open_worker(threads=256):
        assert psutil.Process(workers()[0].pid).memory_info().rss < 250 << 20
