"""The scheduler against a runner that keeps tokens in page slots, as a model keeps keys."""

import random
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from sharkrun import SharkrunError
from sharkrun.scheduling import LlmRequest, Scheduler


def next_token(history, choice):
    return hash((choice, *history)) % 50


def alone(request, choice, capacity):
    tokens = list(request.prompt)
    while True:
        tokens.append(next_token(tokens, choice))
        new = tokens[len(request.prompt) :]
        if tokens[-1] in request.stop_tokens or len(new) == request.max_tokens:
            return new
        if len(tokens) > capacity:
            return new


class SlotRunner:
    def __init__(self, page_size=16):
        self.page_size, self.slots, self.tasks = page_size, {}, []

    def run(self, task):
        self.tasks.append(task)

        def slot(row, position):
            return row.pages[position // self.page_size], position % self.page_size

        for row in task.rows:
            for position, token in enumerate(row.tokens, row.start_position):
                self.slots[slot(row, position)] = token
        results = []
        for row in task.rows:
            history = [
                self.slots[slot(row, p)] for p in range(row.start_position + len(row.tokens))
            ]
            results.append([next_token(history, row.choice)] * row.num_logits)
        return results


def outputs(events):
    tokens = defaultdict(list)
    for event in events:
        tokens[event.task_id, event.choice].append(event.token)
    return tokens


def step(scheduler, runner):
    task = scheduler.plan()
    return task, scheduler.commit(task, runner.run(task))


def prompt(length, seed=0):
    return random.Random(seed).choices(range(1000), k=length)


def test_a_prompt_that_can_never_fit_is_refused_and_harms_nobody():
    scheduler = Scheduler(num_pages=8)
    with pytest.raises(SharkrunError, match=r"200 tokens.*holds 128"):
        scheduler.submit(LlmRequest("big", prompt(200)))
    scheduler.submit(LlmRequest("small", prompt(5), max_tokens=3))
    assert [event.finish_reason for event in scheduler.run(SlotRunner())] == [None, None, "length"]


def test_empty_overlong_and_repeated_requests_are_refused():
    scheduler = Scheduler(num_pages=8, max_context=10)
    scheduler.submit(LlmRequest("a", prompt(10)))
    for request, message in [
        (LlmRequest("b", []), "empty"),
        (LlmRequest("b", prompt(11)), "11 tokens.*context holds 10"),
        (LlmRequest("b", [1], max_tokens=0), "max_tokens"),
        (LlmRequest("a", [1]), "already running"),
    ]:
        with pytest.raises(SharkrunError, match=message):
            scheduler.submit(request)


@pytest.mark.parametrize("max_tokens", [100, None])
def test_a_sequence_that_fills_the_pool_ends_with_length(max_tokens):
    scheduler = Scheduler(num_pages=8)
    scheduler.submit(LlmRequest("a", prompt(100), max_tokens=max_tokens))
    events = scheduler.run(SlotRunner())
    assert (len(events), events[-1].finish_reason) == (29, "length")
    assert scheduler.stats.preemptions == 0


def test_decodes_and_prompts_both_advance_in_every_step():
    scheduler, runner = Scheduler(num_pages=4096, token_budget=64), SlotRunner()
    for name in "abcd":
        scheduler.submit(LlmRequest(name, prompt(3, name)))
    assert step(scheduler, runner)[0].entry_point == "prefill"
    assert step(scheduler, runner)[0].entry_point == "decode"
    started = set()
    for number in range(40):
        scheduler.submit(LlmRequest(number, prompt(500, number), max_tokens=1))
        task, events = step(scheduler, runner)
        assert {event.task_id for event in events} >= set("abcd")
        assert sum(len(row.tokens) for row in task.rows) == 64
        started |= {event.task_id for event in events}
    assert started >= {0, 1, 2, 3}


def test_a_short_prompt_does_not_wait_for_all_of_a_long_one():
    scheduler, runner = Scheduler(num_pages=400, token_budget=64), SlotRunner()
    scheduler.submit(LlmRequest("long", prompt(5000)))
    step(scheduler, runner)
    scheduler.submit(LlmRequest("short", prompt(5)))
    assert [event.task_id for event in step(scheduler, runner)[1]] == ["short"]


def test_requests_that_outgrow_the_pool_finish_as_they_would_alone():
    scheduler = Scheduler(num_pages=16)
    requests = [LlmRequest(number, prompt(8, number), max_tokens=150) for number in range(4)]
    for request in requests:
        scheduler.submit(request)
    got = outputs(scheduler.run(SlotRunner()))
    assert got == {(request.task_id, 0): alone(request, 0, 256) for request in requests}
    assert scheduler.stats.preemptions > 0


def test_pages_are_taken_as_a_sequence_grows_and_reused_before_new_ones():
    scheduler, runner = Scheduler(num_pages=1000, page_size=4), SlotRunner(4)
    for name in "ab":
        scheduler.submit(LlmRequest(name, prompt(3, name), max_tokens=4))
        scheduler.run(runner)
    assert [len(task.rows[0].pages) for task in runner.tasks] == [1, 1, 2, 2] * 2
    assert {page for page, _ in runner.slots} == {0, 1}


def test_the_result_for_a_cancelled_request_is_dropped_even_if_its_id_is_reused():
    scheduler, runner = Scheduler(num_pages=2), SlotRunner()
    scheduler.submit(LlmRequest("a", prompt(5)))
    task = scheduler.plan()
    scheduler.cancel("a")
    scheduler.submit(again := LlmRequest("a", prompt(20, 1), max_tokens=2))
    assert scheduler.commit(task, runner.run(task)) == []
    assert outputs(scheduler.run(runner)) == {("a", 0): alone(again, 0, 32)}


def test_a_wrong_commit_is_refused_and_changes_nothing():
    scheduler = Scheduler(num_pages=8, token_budget=4)
    scheduler.submit(LlmRequest("a", prompt(8), max_tokens=1))
    first, second = scheduler.plan(), scheduler.plan()
    with pytest.raises(ValueError, match="order"):
        scheduler.commit(second, [[1]])
    with pytest.raises(ValueError, match="one token"):
        scheduler.commit(first, [[1]])
    assert scheduler.commit(first, [[]]) == []
    assert [event.token for event in scheduler.commit(second, [[7]])] == [7]


@pytest.mark.parametrize("seed", range(200))
def test_any_load_gives_the_tokens_of_running_alone(seed):
    rng = random.Random(seed)
    size, pages, budget = rng.choice([1, 3, 16]), rng.randint(2, 24), rng.choice([1, 2, 7, 64])
    scheduler = Scheduler(num_pages=pages, page_size=size, token_budget=budget)
    requests = [
        LlmRequest(
            number,
            prompt(rng.randint(1, size * pages), rng.random()),
            max_tokens=rng.choice([1, 9, 40, None]),
            stop_tokens=frozenset([3]),
            n=rng.randint(1, 3),
        )
        for number in range(8)
    ]
    runner, waiting, in_flight, events, cancelled = SlotRunner(size), requests[:], [], [], set()
    for _ in range(100_000):
        if waiting and rng.random() < 0.3:
            scheduler.submit(waiting.pop())
        if rng.random() < 0.01:
            cancelled.add(victim := rng.randrange(8))
            scheduler.cancel(victim)
        task = scheduler.plan()
        assert sum(len(row.tokens) for row in task.rows) <= budget
        in_flight.append(task)
        while len(in_flight) > seed % 2:
            task = in_flight.pop(0)
            events += scheduler.commit(task, runner.run(task))
        if scheduler.is_idle and not waiting:
            break
    assert scheduler.is_idle
    assert scheduler.num_free_pages == pages
    got = outputs(events)
    for request in requests:
        for choice in range(request.n):
            want, have = alone(request, choice, size * pages), got[request.task_id, choice]
            assert have == (want[: len(have)] if request.task_id in cancelled else want)


def test_it_imports_with_the_standard_library_alone():
    code = "import sys, sharkrun.scheduling; print(any('site-packages' in p for p in sys.path))"
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-S", "-c", code], cwd=root, capture_output=True)
    assert (done.stdout, done.stderr) == (b"False\n", b"")
