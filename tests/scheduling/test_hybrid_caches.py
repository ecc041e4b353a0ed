"""What window layers and recurrent layers hold, and how much they have to compute again."""

import pytest

from sharkrun import SharkrunError
from sharkrun.scheduling import LlmRequest, Scheduler
from sharkrun.scheduling.state_cache import SNAPSHOT_TOKENS
from tests.scheduling.test_fairness import Run
from tests.scheduling.test_scheduler import prompt
from tests.scheduling.test_work import lines_run

PAGE = 16
SIDES = {"window": {"window": 200}, "state": {"state_slots": 40}}
either_kind = pytest.mark.parametrize("side", SIDES.values(), ids=SIDES)


class Model:
    """Answers with the choice's number. Its disk has whatever has been written to it."""

    def __init__(self, stored=(), **settings):
        self.scheduler = Scheduler(**{"num_pages": 4000} | settings)
        self.disk = set(stored)
        self._num_requests = 0

    def submit(self, tokens, max_tokens=1, **fields):
        self._num_requests += 1
        request = LlmRequest(self._num_requests, tokens, max_tokens=max_tokens, **fields)
        self.scheduler.submit(request)

    def step(self):
        task = self.scheduler.plan()
        self.disk |= {to for source, to in task.transfers if to.tier == "disk" != source.tier}
        for load in task.loads:
            found = [source in self.disk for source, _ in load.transfers]
            last_found = max((n for n, is_there in enumerate(found, 1) if is_there), default=0)
            count = last_found if load.last_only else [*found, False].index(False)
            self.scheduler.loaded(load, count)
        self.scheduler.commit(task, [[row.choice] * row.num_logits for row in task.rows])
        return task

    def prefilled(self, *prompts, **fields):
        """Runs these and all that is open to their ends, and counts the prompt tokens computed."""
        before = self.scheduler.stats.prefill_tokens
        for tokens in prompts:
            self.submit(tokens, **fields)
        while not self.scheduler.is_idle:
            self.step()
        return self.scheduler.stats.prefill_tokens - before


@pytest.mark.parametrize("length", [3000, 3071, 3072, 3583])
@either_kind
def test_a_shared_start_recomputes_a_bounded_tail_once_and_then_under_a_page(side, length):
    model = Model(**side)
    start = prompt(length)
    model.prefilled(start + prompt(700, 1))
    tail = length % (PAGE if "window" in side else SNAPSHOT_TOKENS)
    assert model.prefilled(start + prompt(700, 2)) == tail + 700
    assert model.prefilled(start + prompt(700, 3)) == length % PAGE + 700


@either_kind
def test_prompts_that_arrive_together_compute_their_shared_start_once(side):
    start = prompt(3000)
    prompts = [start + prompt(100, seed) for seed in range(1, 6)]
    assert Model(**side).prefilled(*prompts) == 3000 + 4 * (3000 % PAGE) + 5 * 100


@either_kind
def test_each_turn_of_a_conversation_recomputes_at_most_a_page(side):
    model = Model(**side)
    history = prompt(1000)
    model.prefilled(history, max_tokens=333)
    for turn in range(1, 6):
        history = history + [0] * 333 + prompt(50, turn)
        assert 50 < model.prefilled(history, max_tokens=333) <= 50 + PAGE


@pytest.mark.parametrize("prefix_cache", [True, False])
@either_kind
def test_each_further_choice_recomputes_at_most_a_page(side, prefix_cache):
    model = Model(prefix_cache=prefix_cache, **side)
    assert model.prefilled(prompt(3001), n=20, max_tokens=40) == 3001 + 19 * (3001 % PAGE)
    assert prefix_cache or not any(model.scheduler.page_counts().values())


@pytest.mark.parametrize("side", [{"window": 200, "window_pages": 60}, {"state_slots": 4}])
def test_choices_wait_for_one_another_when_only_the_full_pages_are_cached(side):
    model = Model(**side)
    model.prefilled(prompt(3001))
    model.prefilled(prompt(3001, 1))  # This evicts all of the side pool.
    assert model.prefilled(prompt(3001), n=3, max_tokens=5) == 3001 + 2 * (3001 % PAGE)


@either_kind
def test_a_new_scheduler_resumes_from_the_disk(side):
    start = prompt(3000)
    first = Model(disk=True, **side)
    first.prefilled(start + prompt(700, 1), max_tokens=333)

    def prefilled(tokens, stored=first.disk):
        return Model(stored, disk=True, **side).prefilled(tokens)

    tail = 3000 % (PAGE if "window" in side else SNAPSHOT_TOKENS)
    assert prefilled(start + prompt(700, 2)) == tail + 700
    assert prefilled(start + prompt(700, 1) + [0] * 333 + prompt(50)) <= 50 + PAGE
    only_full = {each for each in first.disk if not each.page.endswith(b"side")}
    assert prefilled(start, only_full) == 3000


@pytest.mark.parametrize("side", [{"window": 200, "window_pages": 60}, {"state_slots": 4}])
@pytest.mark.parametrize("preempt", ["recompute", "swap"])
def test_only_a_swapped_sequence_survives_a_flood_of_its_side_pool(side, preempt):
    model = Model(num_pages=400, host_pages=400, preempt=preempt, **side)
    model.submit(prompt(1000), max_tokens=99)
    for _ in range(20):
        model.step()
    recomputed = model.prefilled(prompt(6300, 1), priority=-1) - 6300
    assert (recomputed <= PAGE) == (preempt == "swap")


def test_a_long_answer_leaves_only_its_periodic_snapshots_and_its_last():
    model = Model(state_slots=100)
    model.prefilled(prompt(100), max_tokens=2000)
    assert model.scheduler.page_counts()["state_cached"] == 1 + 2100 // SNAPSHOT_TOKENS + 1


def test_a_full_batch_of_answers_does_not_evict_the_snapshot_of_a_shared_start():
    model = Model(state_slots=40)
    model.prefilled([*prompt(400), 1])
    for number in range(30):
        model.submit([number] * (1 + number % PAGE), max_tokens=300)
    model.prefilled()
    assert model.prefilled([*prompt(400), 2]) == 1


def test_a_quarter_of_the_slots_are_left_for_snapshots():
    model = Model(state_slots=16)
    model.submit([1], n=30, max_tokens=9)
    assert max(len(model.step().rows) for _ in range(20)) == 12


@pytest.mark.parametrize("token_budget", [256, 2048])
def test_gemma_3_holds_under_a_quarter_of_its_pages_at_32000_tokens(token_budget):
    """It has five layers with a window of 1,024 for each full layer."""

    def most_held(**side):
        model = Model(token_budget=token_budget, **side)
        model.submit(prompt(31_900), max_tokens=101)
        held = []
        while not model.scheduler.is_idle:
            model.step()
            counts = model.scheduler.page_counts()
            held.append(counts["held"] + 5 * counts.get("window_held", counts["held"]))
        return max(held)

    assert most_held() == 6 * 2000
    assert most_held(window=1024) <= 0.25 * most_held()


@pytest.mark.parametrize("side", [{"window": 20, "window_pages": 7}, {"state_slots": 1}])
def test_a_prompt_that_loses_all_its_work_at_each_displacement_still_ends(side):
    run = Run(max_sequences=1, token_budget=32, **side)
    run.submit("long", length=3000, max_tokens=1)
    while not run.token_steps["long"]:
        assert run.num_steps < 1000, "it starts again for ever"
        if not run.num_steps % 30:
            run.submit(run.num_steps, length=130, max_tokens=1)
        run.step()
    assert run.scheduler.stats.preemptions > 1


@either_kind
def test_a_step_costs_the_same_at_any_depth(side):
    def cost(depth):
        model = Model(num_pages=20_000, token_budget=2048, **side)
        for number in range(8):
            model.submit([number] * depth, max_tokens=200)
        while len(model.step().rows) < 8 or model.scheduler.request_counts()["prefilling"]:
            pass
        model.step()  # This one releases the pages of the last chunks.
        return lines_run(lambda: [model.step() for _ in range(32)])

    assert cost(16_000) < 1.05 * cost(1600)


def test_a_side_pool_that_cannot_work_is_refused():
    with pytest.raises(SharkrunError, match=r"window_pages must be .* 145"):
        Scheduler(num_pages=999, window=1024, window_pages=144)
    with pytest.raises(SharkrunError, match="state_slots must be 0 if there is a window"):
        Scheduler(num_pages=999, window=1024, state_slots=8)
