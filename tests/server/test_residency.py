"""Which models load and which go. No model is loaded."""

import random

from sharkrun.server.models.residency import Bytes, Demand, State, decide

BUDGET = Bytes(host=10, gpu=10)


def model(name, size, state="loaded", busy=False, used=0, waiting=None, due=False, memory="host"):
    return Demand(name, Bytes({memory: size}), State(state), busy, used, waiting, due)


def wanted(name, size, since=0, memory="host"):
    return model(name, size, "unloaded", waiting=since, memory=memory)


def test_what_fits_loads_at_once_and_together():
    models = [model("a", 3), model("b", 2, "loading"), wanted("c", 2), wanted("d", 3)]
    assert decide(models, BUDGET) == (["c", "d"], set())


def test_the_least_recently_used_idle_model_makes_room():
    models = [model("busy", 3, busy=True), model("old", 3, used=1), model("new", 3, used=2)]
    assert decide([*models, wanted("x", 4)], BUDGET) == ([], {"old"})
    assert decide([*models, wanted("x", 7)], BUDGET) == ([], {"old", "new"})
    assert decide([*models, wanted("x", 8)], BUDGET) == ([], {"old", "new", "busy"})


def test_no_model_goes_for_nothing():
    models = [model("small", 1, used=1), model("large", 8, used=2), wanted("x", 5)]
    assert decide(models, BUDGET) == ([], {"large"})
    models = [model("old", 9, memory="gpu"), model("new", 9, used=2), wanted("x", 5)]
    assert decide(models, BUDGET) == ([], {"new"})


def test_memory_is_not_reused_until_it_is_free():
    assert decide([model("a", 6, "unloading"), model("b", 4), wanted("x", 5)], BUDGET) == (
        [],
        {"a"},
    )


def test_a_model_that_fits_does_not_wait_for_those_that_take_turns():
    turns = [model("a", 8, busy=True), wanted("b", 8, since=1), wanted("c", 8, since=2)]
    assert decide([*turns, wanted("x", 2, since=3)], BUDGET) == (["x"], {"a"})
    assert decide([*turns, wanted("x", 9, since=3, memory="gpu")], BUDGET) == (["x"], {"a"})


def test_under_endless_traffic_the_budget_holds_and_every_request_is_served():
    for seed in range(40):
        rng = random.Random(seed)
        models = [model(name, rng.randint(1, 10), "unloaded") for name in range(5)]
        for now in range(300):
            load, drain = decide(models, BUDGET)
            models = [advanced(each, load, drain, now, rng) for each in models]
            assert sum(m.size["host"] for m in models if m.state != "unloaded") <= 10
            assert all(now - m.waiting_since < 80 for m in models if m.waiting_since is not None)


def advanced(each, load, drain, now, rng):
    """The model a moment later, as a pool would have it."""
    served = each._replace(state=State.LOADED, is_busy=True, waiting_since=None, last_used=now)
    if each.name in load:
        return each._replace(state=State.LOADING)
    if each.state == "loading":
        return served if rng.random() < 0.7 else each
    if each.state == "unloading":
        return each._replace(state=State.UNLOADED)
    if each.state == "loaded" and each.name in drain and not each.is_busy:
        return each._replace(state=State.UNLOADING)
    if each.state == "loaded" and each.name not in drain and each.waiting_since is not None:
        return served
    if each.waiting_since is None and rng.random() < 0.9:
        each = each._replace(waiting_since=now + each.name / 10)
    return each._replace(is_busy=each.is_busy and rng.random() < 0.4)
