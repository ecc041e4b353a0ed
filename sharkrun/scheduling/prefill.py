"""Admits waiting sequences and cuts their tokens into chunks."""

import heapq

from sharkrun.scheduling.pages import PagePool
from sharkrun.scheduling.sequences import Plan, Sequence


class ChunkedPrefillScheduler:
    def __init__(self, pool: PagePool, max_chunked: int) -> None:
        self._pool, self._max_chunked = pool, max_chunked
        self._waiting: list[Sequence] = []  # A heap, so a preempted sequence keeps its place.
        self._queued: set[Sequence] = set()  # Those of the heap that have not been removed.
        self.chunking: list[Sequence] = []

    def add(self, sequence: Sequence) -> None:
        heapq.heappush(self._waiting, sequence)
        self._queued.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._queued.discard(sequence)
        if sequence in self.chunking:
            self.chunking.remove(sequence)

    def fill(self, plan: Plan, num_seats: int) -> list[Sequence]:
        """Spends the budget, and hands over the sequences whose last chunk it has planned.

        The prompts being chunked share the budget evenly. What a short one leaves goes to the
        others, and its place to the next in line.
        """
        done: list[Sequence] = []
        while plan.budget:
            self._admit(min(self._max_chunked, num_seats - len(done)))
            if not self.chunking:
                break
            shortest = min(self.chunking, key=lambda sequence: sequence.num_unplanned)
            if shortest.num_unplanned > max(plan.budget // len(self.chunking), 1):
                for index, sequence in enumerate(self.chunking):
                    if plan.budget:
                        plan.add(sequence, -(-plan.budget // (len(self.chunking) - index)))
            else:
                plan.add(shortest, shortest.num_unplanned)
            done += [sequence for sequence in self.chunking if not sequence.num_unplanned]
            self.chunking = [sequence for sequence in self.chunking if sequence.num_unplanned]
        return done

    def _admit(self, limit: int) -> None:
        """In order, and only with pages for every known token, so that no chunk has to wait."""
        while self._waiting and len(self.chunking) < limit:
            first = self._waiting[0]
            if first in self._queued:
                pages = self._pool.take(len(first.tokens))
                if pages is None:
                    return
                first.pages = pages
                self._queued.remove(first)
                self.chunking.append(first)
            heapq.heappop(self._waiting)
