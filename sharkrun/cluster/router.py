"""Sends a request to the replica that has seen most of its prompt, unless that is busy or full."""

import asyncio
import bisect
import hashlib
import itertools
from array import array
from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from sharkrun.images.prompts import images_of
from sharkrun.requests import Request

MAX_EXTRA_QUEUE = 32  # The most by which a prefix can make one queue longer than the shortest.
_REQUESTS_A_PAGE = 2  # How much longer a queue may be for each page that its replica has cached.
_PAGES_BEYOND_KEYS = 2  # A guess at what the end of a prompt and its answer take.
_DEFAULT_PAGES = 1 << 16  # Until a replica has said how many it has.


def page_keys(request: Request, tokens: Sequence[int], page_size: int) -> list[bytes]:
    """Returns a chained hash for each of a prompt's pages that a prefix cache could supply."""
    chain = hashlib.blake2b(ascii((request.cache_salt or "", request.adapter)).encode())
    images = {span.start // page_size: span.key for span, _, _ in images_of(tokens)}
    keys: list[bytes] = []
    for stop in range(page_size, len(tokens), page_size):
        chain.update(array("i", tokens[stop - page_size : stop]))
        chain.update(images.get(len(keys), b""))
        keys.append(chain.digest()[:8])
    return keys


class SentPages:
    """The pages that a replica's requests used last: a guess at what its cache holds."""

    def __init__(self) -> None:
        self._keys: OrderedDict[bytes, None] = OrderedDict()

    def match(self, keys: Sequence[bytes]) -> int:
        """Counts the leading pages that the replica has been sent."""
        return bisect.bisect(keys, False, key=lambda key: key not in self._keys)

    def add(self, keys: Sequence[bytes], limit: int) -> None:
        for key in reversed(keys):  # So that no page is forgotten before those after it.
            self._keys[key] = None
            self._keys.move_to_end(key)
        while len(self._keys) > limit:
            self._keys.popitem(last=False)


class OpenPages:
    """The pages that a replica's open requests need. One that they share counts once."""

    def __init__(self) -> None:
        self._requests: dict[Hashable, Sequence[bytes]] = {}
        self._ref_counts = Counter[bytes]()

    def add(self, request_id: Hashable, keys: Sequence[bytes]) -> None:
        self.remove(request_id)
        self._requests[request_id] = keys
        self._ref_counts.update(keys)

    def remove(self, request_id: Hashable) -> Sequence[bytes]:
        """Returns the request's pages, or none if it was not open."""
        keys = self._requests.pop(request_id, ())
        for key in keys:
            self._ref_counts[key] -= 1
            if not self._ref_counts[key]:
                del self._ref_counts[key]
        return keys

    def match(self, keys: Sequence[bytes]) -> int:
        """Counts the leading pages that an open request has too."""
        return bisect.bisect(keys, False, key=lambda key: key not in self._ref_counts)

    def overflow(self, keys: Sequence[bytes], limit: int) -> int:
        """Counts the pages beyond `limit` that they would need, with one more request."""
        num_keyed = len(self._ref_counts) + len(keys) - self.match(keys)
        return max(num_keyed + _PAGES_BEYOND_KEYS * (len(self._requests) + 1) - limit, 0)


class ReplicaPages:
    """What the router knows of one replica's cache."""

    def __init__(self) -> None:
        self.sent = SentPages()
        self.open = OpenPages()
        self.last_chosen = 0
        self._limit = _DEFAULT_PAGES

    def saving(self, keys: Sequence[bytes], limit: int) -> int:
        """The pages that a request would find cached, less those for which there is no room.

        A replica whose open requests overfill its pool evicts each conversation between its turns.
        A request can push out no more pages than it has itself.
        """
        num_cached = max(self.sent.match(keys), self.open.match(keys))
        return num_cached - min(self.open.overflow(keys, limit), len(keys) + _PAGES_BEYOND_KEYS)

    def add(self, request_id: Hashable, keys: Sequence[bytes], limit: int) -> None:
        self._limit = limit
        self.sent.add(keys, limit)
        self.open.add(request_id, keys)

    def complete(self, request_id: Hashable) -> None:
        """A pool evicts in the order that requests end, so these pages are now its newest."""
        self.sent.add(self.open.remove(request_id), self._limit)


def choose(queues: Sequence[int], savings: Sequence[int]) -> int:
    """Returns the index of the replica that saves the most pages, of those not too busy.

    A replica may exceed the shortest queue by two requests for each extra page that it saves.
    So a short system prompt does not draw everyone to one replica. Ties go to the first.
    """
    replicas = range(len(queues))
    idlest = min(replicas, key=lambda index: (queues[index], -savings[index]))

    def is_allowed(index: int) -> bool:
        extra_pages = savings[index] - savings[idlest]
        extra_requests = queues[index] - queues[idlest]
        return extra_requests <= min(_REQUESTS_A_PAGE * extra_pages, MAX_EXTRA_QUEUE)

    return min(filter(is_allowed, replicas), key=lambda index: (-savings[index], queues[index]))


class PrefixRouter(RequestRouter):
    """Applies `choose` in Ray Serve. Among equals, it picks the replica least recently chosen."""

    def initialize_state(self, **kwargs: Any) -> None:
        self._pages: dict[ReplicaID, ReplicaPages] = {}
        self._unsent = Counter[ReplicaID]()  # Ray routes a whole burst before it counts any.
        self._decisions = itertools.count(1)

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        self._pages = {
            r.replica_id: self._pages.get(r.replica_id) or ReplicaPages() for r in replicas
        }
        super().update_replicas(replicas)

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        keys = pending_request.kwargs.get("keys", ())
        replicas = sorted(candidate_replicas, key=lambda r: self._pages[r.replica_id].last_chosen)
        ids = [replica.replica_id for replica in replicas]
        # A length that has expired counts as 0, and Ray asks for it once that replica is chosen.
        queues = [(self.replica_queue_len_cache.get(i) or 0) + self._unsent[i] for i in ids]
        request_id = pending_request.metadata.internal_request_id
        self._close(request_id)  # Ray routes a request again if its replica did not take it.
        for i in ids:
            # Ray reports no completion for a request that is cancelled just as it is routed.
            if self.replica_queue_len_cache.get(i) == 0 and not self._unsent[i]:
                self._pages[i].open = OpenPages()
        savings = [self._pages[r.replica_id].saving(keys, _num_pages(r)) for r in replicas]
        chosen = replicas.pop(choose(queues, savings))

        pages = self._pages[chosen.replica_id]
        pages.add(request_id, keys, _num_pages(chosen))
        pages.last_chosen = next(self._decisions)
        this_request = Counter([chosen.replica_id])
        self._unsent += this_request

        def forget(routed: asyncio.Future[Any]) -> None:
            self._unsent -= this_request
            if routed.cancelled():
                self._close(request_id)

        pending_request.future.add_done_callback(forget)
        return [[chosen], replicas]  # The rest, in case it does not answer.

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        if pages := self._pages.get(replica_id):
            pages.complete(internal_request_id)
        self._close(internal_request_id)

    def _close(self, request_id: str) -> None:
        """Looks on every replica, since Ray may have fallen back on another than the chosen one."""
        for pages in self._pages.values():
            pages.open.remove(request_id)


def _num_pages(replica: RunningReplica) -> int:
    return int(replica.routing_stats.get("pages", _DEFAULT_PAGES))
