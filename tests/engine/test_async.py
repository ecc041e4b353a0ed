"""`agenerate` and `achat`."""

import asyncio
import inspect
import threading

import pytest

from sharkrun import Engine, Sampling, SharkrunError
from sharkrun.runtime.runner import LocalRunner
from tests.support import random_prompts, tiny_bundle, wait_for

SAMPLING = Sampling(max_tokens=12, ignore_eos=True, logprobs=0)
QUESTION = [{"role": "user", "content": "?"}]


@pytest.fixture
def engine():
    with Engine.load(tiny_bundle(), prefix_cache=False) as loaded:
        yield loaded


def test_they_give_what_the_blocking_calls_give(engine):
    prompts = random_prompts([40, 3])

    async def both():
        return await asyncio.gather(
            engine.agenerate(prompts, SAMPLING), engine.achat(QUESTION, SAMPLING)
        )

    assert asyncio.run(both()) == [
        engine.generate(prompts, SAMPLING),
        engine.chat(QUESTION, SAMPLING),
    ]
    assert inspect.signature(Engine.achat) == inspect.signature(Engine.chat)
    assert inspect.signature(Engine.agenerate) == inspect.signature(Engine.generate)


def test_if_one_prompt_is_refused_none_runs(engine):
    with pytest.raises(SharkrunError, match=r"prompts\[1\]: the prompt is empty"):
        asyncio.run(engine.agenerate(["a", ""]))
    assert engine.stats()["prefill_tokens"] == 0


@pytest.mark.parametrize(("method", "prompts"), [("agenerate", ["a", "b"]), ("achat", QUESTION)])
def test_the_event_loop_stays_free_and_cancelling_ends_the_requests(
    engine, method, prompts, monkeypatch
):
    is_running = threading.Event()
    may_go_on = threading.Event()
    launch = LocalRunner.launch

    def held(*arguments):
        is_running.set()
        assert may_go_on.wait(60)
        return launch(*arguments)

    async def cancel_midway():
        task = asyncio.create_task(getattr(engine, method)(prompts, Sampling(ignore_eos=True)))
        assert await asyncio.to_thread(is_running.wait, 60)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    monkeypatch.setattr(LocalRunner, "launch", held)
    asyncio.run(cancel_midway())
    may_go_on.set()
    wait_for(lambda: not any(engine.status().request_counts.values()))
    assert engine.stats()["decode_tokens"] < 5
