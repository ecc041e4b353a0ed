"""Sends a request to the replica that has seen most of its prompt, unless that one is too busy."""

import bisect
import hashlib
import itertools
from array import array
from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from sharkrun.requests import Request

MAX_LEAD = 32  # The most by which a prefix can make one queue longer than the shortest.
_PAGE_WORTH = 2
_DEFAULT_PAGES = 1 << 16  # Until a replica has said how many it has.


def page_keys(request: Request, tokens: Sequence[int], page_size: int) -> list[bytes]:
    """A name for each page that the prefix cache could supply, which stands for all before it."""
    chain = hashlib.blake2b(ascii((request.cache_salt or "", request.adapter)).encode())
    keys = []
    for stop in range(page_size, len(tokens), page_size):
        chain.update(array("i", tokens[stop - page_size : stop]))
        keys.append(chain.digest()[:8])
    return keys


class Seen:
    """The pages that were last sent to a replica: a guess at what its cache holds."""

    def __init__(self) -> None:
        self._keys: OrderedDict[bytes, None] = OrderedDict()
        self.last_turn = 0

    def match(self, keys: Sequence[bytes]) -> int:
        return bisect.bisect(keys, False, key=lambda key: key not in self._keys)

    def add(self, keys: Sequence[bytes], limit: int) -> None:
        for key in reversed(keys):  # So that no page is forgotten before those after it.
            self._keys[key] = None
            self._keys.move_to_end(key)
        while len(self._keys) > limit:
            self._keys.popitem(last=False)


def choose(queues: Sequence[int], matches: Sequence[int]) -> int:
    """Each page that a replica would save is worth `_PAGE_WORTH` more requests in its queue.

    So a short system prompt does not draw everyone to one replica. Ties go to the first.
    """
    places = range(len(queues))
    idlest = min(places, key=lambda n: (queues[n], -matches[n]))
    allowed = (
        n
        for n in places
        if queues[n] - queues[idlest] <= min(_PAGE_WORTH * (matches[n] - matches[idlest]), MAX_LEAD)
    )
    return min(allowed, key=lambda n: (-matches[n], queues[n]))


class PrefixRouter(RequestRouter):
    def initialize_state(self, **kwargs: Any) -> None:
        self._seen: dict[ReplicaID, Seen] = {}
        self._unsent = Counter[ReplicaID]()  # Ray routes a whole burst before it counts any.
        self._turns = itertools.count(1)

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        self._seen = {r.replica_id: self._seen.get(r.replica_id) or Seen() for r in replicas}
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
        replicas = sorted(candidate_replicas, key=lambda r: self._seen[r.replica_id].last_turn)
        ids = [replica.replica_id for replica in replicas]
        # A length that has expired counts as 0, and Ray asks for it once that replica is chosen.
        queues = [(self.replica_queue_len_cache.get(i) or 0) + self._unsent[i] for i in ids]
        chosen = replicas.pop(choose(queues, [self._seen[i].match(keys) for i in ids]))

        seen, own = self._seen[chosen.replica_id], Counter([chosen.replica_id])
        seen.add(keys, chosen.routing_stats.get("pages", _DEFAULT_PAGES))
        seen.last_turn = next(self._turns)
        self._unsent += own

        def forget(_: object) -> None:
            self._unsent -= own

        pending_request.future.add_done_callback(forget)
        return [[chosen], replicas]  # The rest, in case it does not answer.
