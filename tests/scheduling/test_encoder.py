"""The simulator's load on an encoder, which has no pages and takes each prompt whole."""

import pytest

from sharkrun import SharkrunError
from sharkrun.scheduling import LlmRequest, Scheduler
from sharkrun.scheduling.cache_specs import NONE, CacheSpec
from tests.scheduling.simulator import Machine, Simulation, next_token

ENCODER = {"num_pages": 0, "max_context": 40, "cache_specs": [CacheSpec(NONE)]}


class EncoderMachine(Machine):
    """It has no memory, so a result is right only if a row has all of its prompt."""

    def run(self, task):
        assert not (task.transfers or task.loads)
        results = [[next_token(row.tokens, row.choice)] for row in task.rows]
        self.last = [token for (token,) in results]
        return results


class EncoderSimulation(Simulation):
    def __init__(self, seed):
        super().__init__(seed)
        self.scheduler = Scheduler(**self.settings | ENCODER)
        self.machine = EncoderMachine()
        self.prefixes = [self.rng.choices(range(20), k=self.scheduler.capacity)]

    def submit(self, now, **fields):
        one_result = {"max_tokens": 1, "n": 1, "score": False, "score_prompt": False}
        return super().submit(now, **fields, **one_result, pools=True)

    def check_task(self, task):
        lengths = [len(row.tokens) for row in task.rows]
        assert len(lengths) == 1 or sum(lengths) <= self.settings["token_budget"]
        assert lengths == [len(self.requests[row.task_id].prompt) for row in task.rows]
        assert len(lengths) <= self.settings["max_sequences"]

    def check_pages(self):
        assert not any(self.scheduler.page_counts().values())

    def run(self):
        for step in range(2000):
            for _ in range(self.rng.choice([0, 1, 12]) if step < 10 else 0):
                self.submit(step / 100)
            self.advance(step)
            if step >= 10 and self.scheduler.is_idle:
                break
        return self.check_end()


@pytest.mark.parametrize("seeds", [range(100), pytest.param(range(3000), marks=pytest.mark.slow)])
def test_every_prompt_is_computed_whole_under_any_load(seeds):
    for seed in seeds:
        EncoderSimulation(seed).run()


def test_an_encoder_cannot_generate():
    with pytest.raises(SharkrunError, match="set max_tokens to 1"):
        Scheduler(**ENCODER).submit(LlmRequest(0, [1, 2]))
