import inspect
import textwrap

import pytest

from sharkrun.scheduling import ChunkedPrefillScheduler, Scheduler
from sharkrun.scheduling.fairness import Fairness
from sharkrun.scheduling.page_hashes import hash_of_page
from sharkrun.scheduling.pages import PageCache
from sharkrun.scheduling.plan import Plan
from sharkrun.scheduling.tiered_pool import TieredPool
from tests.scheduling.simulator import simulate

RARE = [
    *("device to device", "device to host", "host to device", "device to disk", "disk_hit_pages"),
    *("failed load", "abandoned load", "preemptions", "swapped_pages", "cached_tokens"),
    *("awaited prefix", "overlap", "dropped result", "accepted_tokens", "rejected draft", "crash"),
    *("adapter waits", "scored prompt", "cut in", "turn"),
]
# Each is a method, some text that occurs once in it, and what to put in that text's place.
BUGS = {
    "no copy on write": (TieredPool.copy, "self._transfers.append", "len"),
    "hashes ignore their parent": (hash_of_page, "earlier[-1] if earlier else ", ""),
    "pages published before they are computed": (PageCache.publish, ".computed //", ".planned //"),
    "a partial page swapped too long": (
        PageCache._own_partial,
        "sequence.computed,",
        "sequence.length,",
    ),
    "a hit covers the last token": (
        PageCache._match_prefix,
        "sequence.first_logit",
        "len(sequence.tokens)",
    ),
    "a failed load counts": (PageCache.end_load, "[:count]", ""),
    "swapped pages leak": (Scheduler._finish, "self._cache.forget_saved(sequence)", "pass"),
    "the salt is ignored": (Scheduler._root_hash, " + request.cache_salt", ""),
    "the adapter is not hashed": (Scheduler._root_hash, ".encode() + seed", ".encode() and seed"),
    "stale results are kept": (Scheduler.commit, "sequence.epoch != epoch", "not sequence.pages"),
    "waiting for a prefix never ends": (
        ChunkedPrefillScheduler._requeue_unblocked,
        "self.add(unblocked)",
        "pass",
    ),
    "a wrong draft is accepted": (Scheduler._commit_decode, "guess != token", "False"),
    "no rewind after a draft": (Scheduler._commit_decode, "= sequence.computed", "+= 0"),
    "a draft is built on": (Plan.add_draft, "sequence.pending_task = None", "pass"),
    "the wrong pending token": (
        Plan.add_decodes,
        "_pending(sequence.pending_logit_index)",
        "_pending(0)",
    ),
    "shared pages leak": (PageCache.release, "default=0) :]", "default=999) :]"),
    "short requests get no turn": (Fairness._give_short_turns, "< MAX_SKIPS", "< 10**9"),
}


def test_two_thousand_seeds_match_the_oracle_and_reach_the_rare_paths():
    reached = simulate(range(2000))
    assert {name: reached[name] for name in RARE if reached[name] < 20} == {}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(bug, monkeypatch):
    function, right, wrong = BUGS[bug]
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(right) == 1
    scope = dict(function.__globals__)
    exec(source.replace(right, wrong), scope)
    monkeypatch.setattr(function, "__code__", scope[function.__name__].__code__)
    with pytest.raises((AssertionError, KeyError, IndexError)) as caught:
        simulate(range(2000))
    assert caught.value.__notes__[0].startswith("seed")
