"""Admits waiting sequences, and cuts their prompts into chunks."""

import itertools
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

from sharkrun.scheduling.chunk_order import ChunkOrder
from sharkrun.scheduling.fair_queue import FairQueue
from sharkrun.scheduling.image_encoder import ImageEncoder
from sharkrun.scheduling.pages import PageCache
from sharkrun.scheduling.plan import Plan
from sharkrun.scheduling.sequences import MAX_SKIPS, Sequence
from sharkrun.scheduling.tasks import Load, Stats
from sharkrun.scheduling.waiting_queue import Rank, WaitingQueue

# A plan stops admitting after this much work, so that a burst of requests cannot stall a step.
_MAX_LOOKUPS = 8192  # In pages.
_MAX_DEQUEUED = 512
_SUBMIT_ORDER = attrgetter("submit_order")
_LENGTH = attrgetter("length")


class ChunkedPrefillScheduler:
    """Holds each sequence from its submission until the last chunk of its prompt is planned.

    A sequence is in one of four places: the waiting queue; waiting for another sequence to compute
    a prefix that they share; admitted, and loading pages from the disk; or admitted and `chunking`.
    """

    def __init__(
        self,
        cache: PageCache,
        max_chunked: int,
        rank: Rank,
        allows: Callable[[Sequence], bool],
        stats: Stats,
        encoder: ImageEncoder | None = None,
    ) -> None:
        """`allows` says whether a sequence's LoRA adapter runs in this step."""
        self._cache = cache
        self._max_chunked = max_chunked
        self._rank = rank
        self._adapter_runs = allows
        self._stats = stats
        self._encoder = encoder or ImageEncoder(0, False, stats)
        self._waiting = WaitingQueue()
        self.fair_queue = FairQueue()  # The same sequences, in the orders that fairness needs.
        self._awaiting_prefix: set[Sequence] = set()
        self._loading: dict[Load, Sequence] = {}
        self.chunking: list[Sequence] = []
        self._admit_orders = itertools.count(1)
        self._usage_floor = 0  # The usage of the user who was admitted last.
        self._num_dequeued = 0  # In this plan.

    def add(self, sequence: Sequence) -> None:
        """Puts a sequence in the waiting queue."""
        if sequence.group.scorer not in (None, sequence):
            return
        usage = sequence.group.usage
        if not self._waiting.has_user(usage):  # A user who was quiet has not saved up credit.
            usage.num_tokens = max(usage.num_tokens, self._usage_floor)
        self._waiting.add(sequence, self._rank)
        self.fair_queue.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Takes a sequence out, and frees its slot if it has one. Its pages are left to free."""
        if not sequence.is_admitted:
            self._waiting.remove(sequence)
            self.fair_queue.remove(sequence)
            self._awaiting_prefix.discard(sequence)
            return
        self.fair_queue.free_slot(sequence)
        if sequence in self.chunking:
            self.chunking.remove(sequence)
        elif sequence in self._loading.values():
            self._loading = {load: s for load, s in self._loading.items() if s is not sequence}

    @property
    def is_overdue(self) -> bool:
        """Whether a prompt has been skipped so often that it has to advance now."""
        return any(sequence.num_skips >= MAX_SKIPS for sequence in self._watched())

    @property
    def may_admit(self) -> bool:
        """Whether any sequence waits, and this plan has time left to look at it."""
        has_time = self._cache.num_lookups < _MAX_LOOKUPS and self._num_dequeued < _MAX_DEQUEUED
        return has_time and bool(self._waiting)

    def begin_step(self) -> None:
        self._cache.num_lookups = 0
        self._num_dequeued = 0
        self._requeue_unblocked()

    def peek(self) -> Sequence:
        """Returns the waiting sequence that is next in the policy's order."""
        sequence, _ = self._waiting.peek(self._rank)
        return sequence

    def allowed(self) -> list[Sequence]:
        """Returns the prompts being chunked, without those whose adapter sits this step out."""
        return [sequence for sequence in self.chunking if self._adapter_runs(sequence)]

    def admit(self, num_seats: int) -> None:
        """Admits from the front of the queue, while the next would get chunks and its pages fit.

        `num_seats` is the most sequences that may be loading or chunking at once.
        """
        self._requeue_unblocked()
        while self.may_admit and len(self._loading) + len(self.chunking) < num_seats:
            sequence, ignores_rank = self._waiting.peek(self._rank)
            if self._cache.is_known_not_to_fit(sequence):
                return
            if not ignores_rank and self._is_crowded_out(sequence, num_seats):
                return
            if not (self.await_prefix(sequence) or self._try_admit(sequence)):
                return

    def await_prefix(self, sequence: Sequence) -> bool:
        """Sets a waiting sequence aside, if another is about to compute its next pages."""
        if not self._cache.wait_for_prefix(sequence, partial(self._may_wait_for, sequence)):
            return False
        self._dequeue(sequence)
        self._awaiting_prefix.add(sequence)
        return True

    def cut_in(self, sequence: Sequence, admit_order: int) -> bool:
        """Admits a waiting sequence out of the policy's order. False if its pages do not fit."""
        if not self._try_admit(sequence):
            return False
        sequence.admit_order = admit_order
        sequence.has_cut_in = True
        return True

    def demote(self, sequence: Sequence) -> None:
        """Makes a released sequence count as the newest, which is the first to be preempted."""
        sequence.admit_order = next(self._admit_orders)

    def loaded(self, load: Load, count: int) -> None:
        """Starts chunking the sequence that waited for this load, after the pages that arrived."""
        sequence = self._loading.pop(load, None)
        next_load = self._cache.end_load(load, count, sequence)
        if sequence:
            self._load_or_chunk(sequence, next_load)

    def fill(self, plan: Plan, budget: int, num_seats: int) -> list[Sequence]:
        """Adds up to `budget` tokens of prompts, and returns the sequences whose prompts end here.

        The best-ranked prompts share the budget evenly. When a short one ends, its unused share
        goes to the others, and another sequence can be admitted in its place. The work of
        encoding images counts as tokens.
        """
        prefilled: list[Sequence] = []
        watched = self._watched()
        order = ChunkOrder(self._rank_of, self._max_chunked)
        for sequence in self.allowed():
            sequence.num_skips += 1  # Until it gets a chunk.
            order.add(sequence)
        work_left = self._encoder.work_left
        has_spent_all = False
        while budget > 0 and order and not has_spent_all:
            # A starved prompt goes ahead of any rank. Its count already includes this step.
            sharing = [each for each in watched if each.num_skips > MAX_SKIPS] or order.sharing()
            if not self._cache.allows_chunks:  # One that is over the budget has a step to itself.
                sharing = sharing[:1]
                if plan.rows and sharing[0].length > budget:
                    break
                budget = max(budget, sharing[0].length)
            shortest = min(sharing, key=work_left)
            if work_left(shortest) <= budget // len(sharing):
                sharing = [shortest]  # Finish it first, then divide what is left.
            for index, sequence in enumerate(sharing):
                even_share = -(-budget // (len(sharing) - index))
                if even_share > 0:
                    budget -= self._encoder.advance(plan, sequence, even_share)
                    sequence.num_skips = 0
                if not sequence.num_unplanned:
                    self.chunking.remove(sequence)
                    order.remove(sequence)
                    prefilled.append(sequence)
                else:  # Another round could give it a second row.
                    has_spent_all = True
            if budget > 0:
                num_chunking = len(self.chunking)
                self.admit(num_seats - len(prefilled))
                for sequence in filter(self._adapter_runs, self.chunking[num_chunking:]):
                    order.add(sequence)
        for sequence in self.chunking:
            if sequence.num_skips == MAX_SKIPS:  # It has just stalled, so others stop waiting.
                self._cache.wake_waiters(sequence)
        return prefilled

    def _requeue_unblocked(self) -> None:
        while self._cache.unblocked:
            unblocked = self._cache.unblocked.pop()
            if unblocked in self._awaiting_prefix:
                self._awaiting_prefix.remove(unblocked)
                self.add(unblocked)

    def _is_crowded_out(self, sequence: Sequence, max_prefilling: int) -> bool:
        """Whether so many admitted prompts rank as well that it would get no chunks."""
        competitors = self._competitors(sequence, max_prefilling)
        if len(competitors) < self._max_chunked:
            return False
        rank = self._rank_of(sequence)
        ahead = (each for each in competitors if self._rank_of(each) <= rank)
        return len(list(itertools.islice(ahead, self._max_chunked))) == self._max_chunked

    def _competitors(self, sequence: Sequence, max_prefilling: int) -> list[Sequence]:
        """Returns the admitted prompts that can keep this sequence out, if they rank as well.

        Prompts whose adapter sits this step out usually keep nobody out. But once half the pages
        or half the places are taken, they do keep out more of their own kind.
        """
        pool = self._cache.device
        is_tight = 2 * pool.num_free < pool.num_pages or 2 * len(self.chunking) > max_prefilling
        if is_tight and not self._adapter_runs(sequence):
            return self.chunking
        return self.allowed()

    def _rank_of(self, sequence: Sequence) -> Any:
        return self._rank(sequence, sequence.group.usage.num_tokens)

    def _may_wait_for(self, sequence: Sequence, producer: Sequence) -> bool:
        if producer.group is sequence.group:
            return True
        # Don't wait for a sequence that is stalled or has a lower priority: that inverts priority.
        return producer.num_skips < MAX_SKIPS and self._rank_of(producer) <= self._rank_of(sequence)

    def _watched(self) -> list[Sequence]:
        """Returns the prompts that no policy may starve: the shortest and the oldest."""
        allowed = self.allowed()
        if not allowed:
            return []
        return list(dict.fromkeys([min(allowed, key=_LENGTH), min(allowed, key=_SUBMIT_ORDER)]))

    def _dequeue(self, sequence: Sequence) -> None:
        self._waiting.pop(sequence)
        self.fair_queue.remove(sequence)
        self._num_dequeued += 1

    def _try_admit(self, sequence: Sequence) -> bool:
        if not self._cache.admit(sequence):
            return False
        self._dequeue(sequence)
        self.fair_queue.take_slot(sequence)
        sequence.has_cut_in = False
        sequence.num_skips = 0
        if not sequence.admit_order:
            sequence.admit_order = next(self._admit_orders)
            self._usage_floor = sequence.group.usage.num_tokens
        self._load_or_chunk(sequence, self._cache.start_load(sequence))
        return True

    def _load_or_chunk(self, sequence: Sequence, load: Load | None) -> None:
        if load:
            self._loading[load] = sequence
            return
        if sequence.group.cached_tokens is None:
            sequence.group.cached_tokens = sequence.computed
            self._stats.cached_tokens += sequence.computed
        self.chunking.append(sequence)
