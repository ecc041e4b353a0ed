"""The scheduler in particular cases, against the simulator's machine."""

import random
import subprocess
import sys
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import pytest

from sharkrun import SharkrunError
from sharkrun.scheduling import Event, LlmRequest, PendingToken, Scheduler
from sharkrun.scheduling.cache_specs import FULL, WINDOW, CacheSpec
from sharkrun.scheduling.tasks import ImageSpan, LlmImage
from tests.scheduling.simulator import Machine, alone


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
    assert [event.finish_reason for event in scheduler.run(Machine())] == [None, None, "length"]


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


def test_layers_that_pages_can_hold_are_scheduled_and_any_other_kind_is_refused():
    paged = [CacheSpec(FULL, 2, 16), CacheSpec(WINDOW, 2, 16, window=8)]
    scheduler = Scheduler(num_pages=8, cache_specs=paged)
    finishes_as_alone(scheduler, [LlmRequest("a", prompt(40), max_tokens=5)])
    with pytest.raises(SharkrunError, match=r"layer 2 .* unknown kind 'sparse': upgrade"):
        Scheduler(num_pages=8, cache_specs=[*paged, CacheSpec("sparse", 2, 16)])


def test_an_events_logit_index_is_also_called_pick():
    event = Event("a", 0, 7, None, pick=3)
    assert event == ("a", 0, 7, None, 3, 0)
    assert event.logit_index == event.pick == 3
    assert event._replace(pick=4).logit_index == 4


@pytest.mark.parametrize("max_tokens", [100, None])
def test_a_sequence_that_fills_the_pool_ends_with_length(max_tokens):
    scheduler = Scheduler(num_pages=8)
    scheduler.submit(LlmRequest("a", prompt(100), max_tokens=max_tokens))
    events = scheduler.run(Machine())
    assert (len(events), events[-1].finish_reason) == (29, "length")
    assert scheduler.stats.preemptions == 0


def test_decodes_and_prompts_both_advance_in_every_step():
    scheduler = Scheduler(num_pages=4096, token_budget=64)
    runner = Machine()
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
    scheduler = Scheduler(num_pages=400, token_budget=64)
    runner = Machine()
    scheduler.submit(LlmRequest("long", prompt(5000)))
    step(scheduler, runner)
    scheduler.submit(LlmRequest("short", prompt(5)))
    assert [event.task_id for event in step(scheduler, runner)[1]] == ["short"]


def test_requests_that_outgrow_the_pool_finish_as_they_would_alone():
    scheduler = Scheduler(num_pages=16)
    requests = [LlmRequest(number, prompt(8, number), max_tokens=150) for number in range(4)]
    for request in requests:
        scheduler.submit(request)
    got = outputs(scheduler.run(Machine()))
    assert got == {(request.task_id, 0): alone(request, 0, 256) for request in requests}
    assert scheduler.stats.preemptions > 0


def test_pages_are_taken_as_a_sequence_grows_and_reused_before_new_ones():
    scheduler = Scheduler(num_pages=1000, page_size=4, prefix_cache=False)
    runner = Machine(4)
    for name in "ab":
        scheduler.submit(LlmRequest(name, prompt(3, name), max_tokens=4))
        scheduler.run(runner)
    assert [len(task.rows[0].pages) for task in runner.tasks] == [1, 1, 2, 2] * 2
    assert {page for _, page in runner.memory} == {0, 1}


def test_the_result_for_a_cancelled_request_is_dropped_even_if_its_id_is_reused():
    scheduler = Scheduler(num_pages=2)
    runner = Machine()
    scheduler.submit(LlmRequest("a", prompt(5)))
    task = scheduler.plan()
    scheduler.cancel("a")
    scheduler.submit(again := LlmRequest("a", prompt(20, 1), max_tokens=2))
    assert scheduler.commit(task, runner.run(task)) == []
    assert outputs(scheduler.run(runner)) == {("a", 0): alone(again, 0, 32)}


def test_a_wrong_commit_is_refused_and_changes_nothing():
    scheduler = Scheduler(num_pages=8, token_budget=4)
    scheduler.submit(LlmRequest("a", prompt(8), max_tokens=1))
    first = scheduler.plan()
    second = scheduler.plan()
    with pytest.raises(ValueError, match="order"):
        scheduler.commit(second, [[1]])
    with pytest.raises(ValueError, match="one token"):
        scheduler.commit(first, [[1]])
    assert scheduler.commit(first, [[]]) == []
    assert [event.token for event in scheduler.commit(second, [[7]])] == [7]


def finishes_as_alone(scheduler, requests, page_size=16):
    for request in requests:
        scheduler.submit(request)
    machine = Machine(page_size)
    got = outputs(scheduler.run(machine))
    capacity = scheduler.capacity
    assert got == {(r.task_id, n): alone(r, n, capacity) for r in requests for n in range(r.n)}
    assert scheduler.is_idle
    assert scheduler.page_counts()["held"] == scheduler.page_counts()["host_held"] == 0
    return machine


@pytest.mark.parametrize("prefix_cache", [True, False])
@pytest.mark.parametrize("max_tokens", [1, 5])
def test_choices_share_one_prefill_and_its_pages(prefix_cache, max_tokens):
    scheduler = Scheduler(num_pages=6 + 2 * 8, prefix_cache=prefix_cache)
    machine = finishes_as_alone(scheduler, [LlmRequest(0, prompt(100), n=8, max_tokens=max_tokens)])
    assert scheduler.stats.prefill_tokens == 100 + 7  # The others redo only the last token.
    assert scheduler.stats.steps == max_tokens + 1
    assert len({tuple(row.pages[:6]) for task in machine.tasks for row in task.rows}) == 1


def test_a_group_too_large_for_the_pool_takes_turns():
    scheduler = Scheduler(num_pages=12, prefix_cache=False)
    finishes_as_alone(scheduler, [LlmRequest(0, prompt(100), n=40, max_tokens=20)])
    assert scheduler.stats.prefill_tokens < 100 + 40 * 20


@pytest.mark.parametrize("host_pages", [4, 0])
def test_a_full_swap_falls_back_to_recompute(host_pages):
    scheduler = Scheduler(num_pages=32, preempt="swap", host_pages=host_pages)
    finishes_as_alone(
        scheduler, [LlmRequest(n, prompt(20, n), n=8, max_tokens=60) for n in range(20)]
    )
    assert scheduler.stats.preemptions > 20
    assert bool(scheduler.stats.swapped_pages) == bool(host_pages)


def test_a_swapped_sequence_computes_nothing_twice():
    scheduler = Scheduler(num_pages=16, preempt="swap", host_pages=64, prefix_cache=False)
    finishes_as_alone(scheduler, [LlmRequest(n, prompt(8, n), max_tokens=150) for n in range(4)])
    assert scheduler.stats.preemptions > 0
    assert scheduler.stats.prefill_tokens + scheduler.stats.decode_tokens == 4 * (8 + 149)


def test_a_preempted_group_restores_its_prompt_once_and_its_tails_in_chunks():
    scheduler = Scheduler(num_pages=24, token_budget=16)
    hog = LlmRequest(0, prompt(3), max_tokens=380)
    group = LlmRequest(1, prompt(40, 1), n=3, max_tokens=300)
    machine = finishes_as_alone(scheduler, [hog, group])
    rows = [row for task in machine.tasks for row in task.rows if row.task_id == 1]
    assert sum(row.start_position == 0 for row in rows) == 2  # At first, and after the hog.
    restored = [row for row in rows if row.start_position > 40 and len(row.tokens) > 1]
    assert {row.choice for row in restored} == {0, 1, 2}


def test_requests_that_arrive_together_compute_their_prefix_once():
    scheduler = Scheduler(num_pages=200, token_budget=64, max_sequences=3)
    requests = [LlmRequest(n, prompt(320) + prompt(5, n + 1), max_tokens=1) for n in range(6)]
    machine = finishes_as_alone(scheduler, [*requests, LlmRequest("other", [1], max_tokens=1)])
    assert scheduler.stats.prefill_tokens == 320 + 6 * 5 + 1
    assert "other" in [row.task_id for row in machine.tasks[0].rows]  # Not held up by them.


def test_hits_are_whole_pages_before_the_last_token_and_need_the_same_salt():
    scheduler = Scheduler(num_pages=20)
    machine = Machine()
    hits = []
    for length, salt in [(48, b""), (48, b""), (49, b""), (49, b"x"), (49, b"x")]:
        scheduler.submit(LlmRequest(0, prompt(length), max_tokens=1, cache_salt=salt))
        hits += [event.cached_tokens for event in scheduler.run(machine)]
    assert hits == [0, 32, 48, 0, 48]


def test_others_run_while_a_request_waits_for_the_disk():
    scheduler = Scheduler(num_pages=20, disk=True)
    machine = Machine()
    scheduler.submit(LlmRequest("slow", prompt(40), max_tokens=1))
    scheduler.submit(LlmRequest("quick", prompt(4), max_tokens=3))
    assert list(outputs(scheduler.run(machine))) == [("quick", 0), ("slow", 0)]
    assert len(machine.tasks[0].loads[0].transfers) == 2


def test_a_step_can_be_planned_before_the_last_is_back():
    scheduler = Scheduler(num_pages=2)
    scheduler.submit(LlmRequest("a", prompt(4), max_tokens=2))
    scheduler.plan()
    second = scheduler.plan()
    third = scheduler.plan()
    assert second.rows[0].tokens == (PendingToken(0),) and not third


def test_it_imports_with_the_standard_library_alone():
    code = "import sys, sharkrun.scheduling; print(any('site-packages' in p for p in sys.path))"
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-S", "-c", code], cwd=root, capture_output=True)
    assert (done.stdout, done.stderr) == (b"False\n", b"")


@pytest.mark.parametrize("policy", ["decode-first", "prefill-first"])
def test_adapters_take_turns_and_none_starves(policy):
    """One adapter has endless work, and new prompts for it arrive at every step."""
    scheduler = Scheduler(num_pages=4096, token_budget=64, max_adapters=2, policy=policy)
    for name in (None, *"abcde"):
        scheduler.submit(LlmRequest(name, [1, 2, 3], adapter=name))
    gained = {name: [0] for name in (None, *"abcde")}
    for step in range(400):
        scheduler.submit(LlmRequest(step, [step] * 70, max_tokens=2, adapter="a"))
        task = scheduler.plan()
        assert len({row.adapter for row in task.rows} - {None}) <= 2
        for event in scheduler.commit(task, [[0] * row.num_logits for row in task.rows]):
            gained.get(event.task_id, []).append(step)
    waits = {name: max(b - a for a, b in pairwise([*steps, 400])) for name, steps in gained.items()}
    assert max(waits.values()) < (60 if policy == "decode-first" else 400)
    assert min(map(len, gained.values())) > 2
    assert waits[None] <= (2 if policy == "decode-first" else 18)


def test_prompts_that_wait_for_a_turn_leave_room_for_an_urgent_plain_request():
    scheduler = Scheduler(num_pages=1100, max_adapters=8, policy="deadline")
    runner = Machine()
    for name in range(64):
        scheduler.submit(
            LlmRequest(name, prompt(500), max_tokens=20, adapter=str(name), priority=9)
        )
    for _ in range(20):
        step(scheduler, runner)
    scheduler.submit(LlmRequest("urgent", prompt(600), max_tokens=1))
    assert "urgent" in {row.task_id for row in scheduler.plan().rows}


def test_a_turn_ends_though_its_adapter_is_seldom_given_a_row():
    scheduler = Scheduler(num_pages=4096, token_budget=64, max_adapters=1, policy="deadline")
    scheduler.submit(LlmRequest("b", [1, 2, 3], adapter="b"))
    scheduler.submit(LlmRequest("a", [4] * 5000, adapter="a", priority=9))
    gained = [0]
    for number in range(400):
        scheduler.submit(LlmRequest(number, [number] * 64, max_tokens=1))
        task = scheduler.plan()
        events = scheduler.commit(task, [[0] * row.num_logits for row in task.rows])
        gained += [number for event in events if event.task_id == "b"]
    assert max(b - a for a, b in pairwise([*gained, 400])) < 60


def test_a_stream_decodes_in_every_step_while_a_large_image_is_encoded():
    scheduler = Scheduler(num_pages=64, token_budget=32)
    scheduler.submit(LlmRequest("stream", [1, 2], max_tokens=200))
    image = LlmImage(ImageSpan(1, 100, b"key"), stage_costs=(20,) * 40, pixels=None)
    scheduler.submit(LlmRequest("picture", [0] * 102, max_tokens=1, images=[image]))
    stages = []
    while scheduler.request_counts()["prefilling"] or not stages:
        task = scheduler.plan()
        assert "stream" in [row.task_id for row in task.rows] and len(task.encoder_stages) <= 2
        stages += [stage.number for stage in task.encoder_stages]
        scheduler.commit(task, [[0] * row.num_logits for row in task.rows])
    assert stages == list(range(40))
