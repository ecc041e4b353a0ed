"""What needs no running Ray."""

from dataclasses import replace

import pytest

from sharkrun import Delta, Request, Sampling, SharkrunError
from sharkrun.bundle.files import Bundle
from sharkrun.cluster import build_app, resources
from sharkrun.cluster.client import RemoteJob
from sharkrun.cluster.replica import OutputBatch
from sharkrun.cluster.router import MAX_EXTRA_QUEUE, ReplicaPages, SentPages, choose, page_keys
from sharkrun.engine import PROMPT_CHOICE
from sharkrun.runtime.options import EngineOptions
from tests.support import sharkrun, tiny_bundle


@pytest.mark.parametrize(
    ("queues", "matches", "wanted"),
    [
        ([3, 1, 2], [0, 0, 0], 1),
        ([3, 1, 2], [4, 4, 4], 1),
        ([3, 1, 2], [5, 4, 4], 0),
        ([4, 1, 2], [5, 4, 4], 1),
        ([MAX_EXTRA_QUEUE, 0], [500, 0], 0),
        ([MAX_EXTRA_QUEUE + 1, 0, 9], [500, 0, 100], 2),
    ],
)
def test_a_prefix_is_weighed_against_the_queue(queues, matches, wanted):
    assert choose(queues, matches) == wanted


def test_the_router_shares_only_what_a_cache_would_and_forgets_from_the_end():
    tokens = list(range(21))
    request = Request("a")
    sent = SentPages()
    keys = page_keys(request, tokens, 4)
    sent.add(keys, limit=7)
    assert sent.match(keys) == 5
    assert sent.match(page_keys(request, tokens[:20], 4)) == 4
    assert sent.match(page_keys(request, [*tokens[:9], 0, *tokens[10:]], 4)) == 2
    assert sent.match(page_keys(replace(request, adapter="a"), tokens, 4)) == 0
    salted = page_keys(replace(request, cache_salt="a"), tokens, 4)
    assert sent.match(salted) == 0
    sent.add(salted, limit=7)
    assert (sent.match(keys), sent.match(salted)) == (2, 5)


def test_a_full_replica_gives_up_a_short_prefix_but_not_a_conversation():
    def keys(conversation, num_pages):
        return [b"system", *(bytes([conversation, page]) for page in range(num_pages - 1))]

    def route(request_keys):
        return choose([0, 0], [each.saving(request_keys, 30) for each in (full, empty)])

    full = ReplicaPages()
    empty = ReplicaPages()
    for conversation in (0, 1, 2):
        full.add(conversation, keys(conversation, 8), 30)
    assert full.open.overflow(keys(3, 8), 30) == 1 + 4 * (7 + 2) - 30  # One page is shared.
    assert route(keys(3, 8)) == 1
    full.open.remove(0)
    assert route(keys(0, 12)) == 0
    assert route(keys(3, 8)) == 0
    for conversation in (1, 2, 2):
        full.open.remove(conversation)
    assert full.open.overflow([], 0) == 2


def test_a_long_request_is_not_forgotten_for_those_that_came_and_went_meanwhile():
    pages = ReplicaPages()
    long = [bytes([0, page]) for page in range(8)]
    pages.add("long", long, 30)
    for short in range(1, 9):
        pages.add(short, [bytes([short, page]) for page in range(4)], 30)
        pages.complete(short)
    assert pages.saving(long, 30) == 8  # Its next turn may come before Ray reports its end.
    pages.complete("long")
    assert pages.saving(long, 30) == 8


def test_a_request_is_charged_for_no_more_pages_than_it_has():
    pages = ReplicaPages()
    pages.add(0, [bytes([page]) for page in range(90)], 30)
    assert pages.saving([b"a", b"b", b"c"], 30) == -(3 + 2)


def test_a_request_without_a_seed_resumes_with_the_one_it_was_given():
    job, other = (RemoteJob(Request([1], Sampling(n=3)), []) for _ in range(2))
    seed = job.remote_request().request.sampling.seed
    assert seed not in (None, other.remote_request().request.sampling.seed)
    deltas = [
        Delta(choice=0, token_id=7, text="a", finish_reason=None),
        Delta(choice=1, token_id=8, text="b", finish_reason="stop"),
    ]
    job.accept(OutputBatch(deltas, is_last=False))
    assert (job.remote_request().request.sampling.seed, job.remote_request().resumed) == (
        seed,
        {0: [7], 2: []},
    )


def test_an_echo_that_moves_repeats_no_score():
    job = RemoteJob(Request([1, 2, 3], Sampling()), [], echo=True)
    scores = [Delta(choice=PROMPT_CHOICE, token_id=token, text="") for token in (2, 3)]
    first = Delta(choice=0, token_id=7, text="a")
    job.accept(OutputBatch(scores[:1], is_last=False))
    assert job.remote_request()[2:4] == (None, True)
    job.accept(OutputBatch([*scores, first], is_last=False))
    assert job.remote_request()[2:4] == ({0: [7]}, False)
    assert job.stream.drain() == ([*scores, first], False)


def test_a_replica_asks_for_a_gpu_for_each_device():
    manifest = Bundle(tiny_bundle()).manifest
    split = replace(manifest, target="cuda:sm_90", cpu_architecture="", shares=[None, None])
    assert resources.resources(split, EngineOptions(), 3) == {"num_cpus": 1, "num_gpus": 2}
    assert resources.resources(manifest, EngineOptions(threads=3), 2) == {
        "num_cpus": 3,
        "num_gpus": 0,
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"replica": 2}, "replica"),
        ({"vmfb": None}, "a bundle's path"),
        ({"vmfb": "absent.vmfb"}, "absent"),
        ({"replicas": "3-2"}, "a range such as"),
        ({"replicas": 0}, "a number from 1"),
        ({"replica_queue": "many"}, "replica_queue"),
        ({"threads": "0"}, "threads"),
        ({"trace": "a.json"}, "cannot share a --trace"),
    ],
)
def test_the_builder_refuses_bad_arguments(arguments, message):
    with pytest.raises(SharkrunError, match=message):
        build_app({"vmfb": str(tiny_bundle())} | arguments)


def test_serve_refuses_a_bad_address():
    done = sharkrun("serve", "--vmfb", tiny_bundle(), "--port=0", "--ray-address=ray://head:10001")
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and "the head's HOST:PORT, or auto" in line
