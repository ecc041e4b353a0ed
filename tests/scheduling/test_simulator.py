import inspect
import textwrap

import pytest

from sharkrun.scheduling import ChunkedPrefillScheduler, Scheduler
from sharkrun.scheduling.fairness import Fairness
from sharkrun.scheduling.hybrid_cache import HybridCache, on_disk
from sharkrun.scheduling.image_encoder import ImageEncoder
from sharkrun.scheduling.page_hashes import _hash_page, hash_of_page
from sharkrun.scheduling.pages import PageCache
from sharkrun.scheduling.plan import Plan
from sharkrun.scheduling.state_cache import StateCache
from sharkrun.scheduling.tiered_pool import TieredPool
from sharkrun.scheduling.window_cache import WindowCache, WindowShape
from tests.scheduling.simulator import simulate

RARE = [
    *("device to device", "device to host", "host to device", "device to disk", "disk_hit_pages"),
    *("failed load", "abandoned load", "preemptions", "swapped_pages", "cached_tokens"),
    *("awaited prefix", "overlap", "dropped result", "accepted_tokens", "rejected draft", "crash"),
    *("adapter waits", "scored prompt", "cut in", "turn"),
]
RARE_SIDE = [
    *("side device to host", "side host to device", "side device to disk", "side swapped"),
    *("short side load", "abandoned side load", "side is full", "stuck", "disk_hit_pages"),
    *("awaited prefix", "cached_tokens", "preemptions", "overlap", "rejected draft", "crash"),
]
RARE_BY_KIND = {
    "window": [*RARE_SIDE, "left the window", "shared window"],
    "state": [*RARE_SIDE, "side device to device", "drafted snapshot"],
    "images": [
        *("cut image", "resumed in a block", "dropped image", "stage alone", "cached_tokens"),
        *("stage beside a decode", "preemptions", "crash", "disk_hit_pages", "encoded_images"),
    ],
}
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
WINDOW_BUGS = {
    "a window page goes too soon": (WindowCache.prepare_rows, "- num_before", "- num_before + 1"),
    "no window page ever goes": (WindowCache.prepare_rows, "> window.first_held", "> 10**9"),
    "a hit is not trimmed": (WindowCache._last_resume_point, "boundary = index\n", "pass\n"),
    "a hit lacks a window page": (WindowCache._first_needed, "num_before,", "num_before + 1,"),
    "the quota lacks a page": (WindowShape.of, "+ 1 - (1", "- (1"),
    "borrowed pages are free": (WindowCache._count_side_needed, "num_new + ", ""),
    "growth needs no reservation": (WindowCache.can_append, "self._side_room > 0", "True"),
    "a reservation leaks": (WindowCache.release, "-= window.num_reserved", "-= 0"),
    "a cancelled load's room goes": (WindowCache.release, "if window.load:", "if False:"),
    "an unfinished window page is cached": (
        WindowCache.release,
        "sequence.num_published",
        "sequence.length // self.page_size",
    ),
    "a short window load counts": (
        WindowCache._end_side_load,
        "count < len(pages)",
        "not (count := len(pages))",
    ),
    "both pools share names on disk": (on_disk, ' + b" side"', ""),
    "both pools share page numbers": (HybridCache.clear, ", offset=self._size", ""),
}
STATE_BUGS = {
    "a hit takes no copy": (StateCache._give_side, "if match.num_pages:", "if False:"),
    "a snapshot is a token early": (StateCache.prepare_rows, "start - 1, slot", "start - 2, slot"),
    "a snapshot is published early": (StateCache.publish, ".computed", ".planned"),
    "a rejected draft stays in the state": (
        Scheduler._commit_decode,
        "self._cache.end_draft(sequence)",
        "self._cache._drop_saves(self._cache._slots[sequence])",
    ),
    "a snapshot goes live": (StateCache.end_draft, "sequence.computed % self.page_size", "True"),
    "a rejected token's snapshot stays": (
        StateCache.end_draft,
        "self._drop_saves(slots)",
        "self._drop_saves(_Slots(0, 0, {}, slots.drafted))",
    ),
    "drafts outnumber the slots": (StateCache.max_drafted.fget, "self._num_spare", "99"),
    "the last free slot is copied": (StateCache._copy_snapshot, "num_free == 1", "num_free == 0"),
    "admission needs no slot": (StateCache._count_side_needed, "return 1", "return 0"),
    "a void row's slots leak": (StateCache.release, "self._drop_saves(slots)", "pass"),
    "the wrong snapshot is loaded": (
        StateCache._end_side_load,
        "num_published + count",
        "num_published + len(load.transfers)",
    ),
    "a swapped snapshot leaks": (HybridCache.release_swapped, "self.side.host.release", "int"),
    "private snapshots stay": (HybridCache._remove_hashes, "self.side.remove_hashes", "len"),
}
IMAGE_BUGS = {
    "a page's hash ignores the picture": (_hash_page, " + span.key", ""),
    "a chunk ends inside a block": (ImageEncoder.advance, "self._is_bidirectional", "False"),
    "the tower ignores the budget": (ImageEncoder.advance, "while left > 0 and", "while"),
    "stages of two images alternate": (
        ImageEncoder._add_stage,
        "span, costs, pixels = current.image",
        "span, costs, pixels = wanted",
    ),
    "features outlive a crash": (Scheduler.restart, "self._encoder.clear()", "pass"),
    "the next image is dropped": (ImageEncoder.finish_plan, " if key not in needed", ""),
}
BUGS_BY_KIND = {"full": BUGS, "window": WINDOW_BUGS, "state": STATE_BUGS, "images": IMAGE_BUGS}


def test_two_thousand_seeds_match_the_oracle_and_reach_the_rare_paths():
    reached = simulate(range(2000))
    assert {name: reached[name] for name in RARE if reached[name] < 20} == {}


@pytest.mark.parametrize("kind", RARE_BY_KIND)
def test_so_do_seven_hundred_with_windows_with_states_and_with_images(kind):
    reached = simulate(range(700), kind)
    assert {name: reached[name] for name in RARE_BY_KIND[kind] if reached[name] < 10} == {}


@pytest.mark.parametrize(
    ("kind", "bug"), [(kind, bug) for kind, bugs in BUGS_BY_KIND.items() for bug in bugs]
)
def test_a_planted_bug_is_caught(kind, bug, monkeypatch):
    function, right, wrong = BUGS_BY_KIND[kind][bug]
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(right) == 1
    # Inside a class, so that a method that calls `super` is compiled with the same free variables.
    planted = source[source.index("def ") :].replace(right, wrong)
    scope = dict(function.__globals__)
    exec("class Planted:\n" + textwrap.indent(planted, "    "), scope)
    monkeypatch.setattr(function, "__code__", vars(scope["Planted"])[function.__name__].__code__)
    with pytest.raises((AssertionError, KeyError, IndexError)) as caught:
        simulate(range(2000), kind)
    assert caught.value.__notes__[0].startswith("seed")
