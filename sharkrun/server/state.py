"""What all of a server's POST requests share."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from fastapi import Response

from sharkrun.bundle.manifest import Manifest
from sharkrun.engine import require_task
from sharkrun.server import body
from sharkrun.server.admission import AdmissionControl
from sharkrun.server.backend import Backend
from sharkrun.server.handler import ParsedRequest, Route
from sharkrun.server.lanes import SIZE_CLASSES, Lanes
from sharkrun.server.models.catalog import Catalog, Target, find

_BYTES_A_SEQUENCE = 1 << 10  # When a lane is chosen, each further sequence weighs this much.
_PICTURE_FIELDS = (b'"image_url"', b'"media_type"')


class Cost(NamedTuple):
    """What a request will take, as far as its fields tell."""

    target: Target
    num_sequences: int
    is_slow: bool
    has_pictures: bool
    is_streamed: bool


class ServerState:
    """Holds the models, the admission limits, and the threads on which handlers run."""

    def __init__(
        self, catalog: Catalog, admission: AdmissionControl, may_load_adapters: bool
    ) -> None:
        first, *others = catalog.listings()
        # With nothing to choose between, any name will do. Otherwise a name that is misspelt, or
        # whose adapter has been unloaded, must not go unnoticed.
        self._checks_names = bool(others or first.adapters or may_load_adapters)
        self._tasks = {each.name: each.manifest.task for each in (first, *others)}
        self.catalog = catalog
        self.admission = admission
        self._measuring_lanes = Lanes()
        self._plain_lanes = Lanes()
        # These mostly wait for the grammar compiler, which lets quick grammars pass slow ones.
        self._slow_lanes = Lanes(num_threads=(64, 16, 2))
        self._picture_lanes = Lanes()  # A small file can take a second to decode.

    def find(self, name: object, serves: Callable[[Manifest], bool] = lambda _: True) -> Target:
        """Looks up a `model`, which may be None."""
        return find(self.catalog.listings(), name if self._checks_names else None, serves)

    async def measure(self, route: Route, data: bytes) -> Cost:
        """Parses a body to find its cost.

        The fields are not kept while the request waits: they can take twenty times its bytes.
        """

        def find_cost() -> Cost:
            fields = body.parse(data)
            target = self.find(fields.get(route.model_field), route.serves)
            if route.task:  # Here, so that no model is loaded only to refuse the request.
                require_task(target.model, self._tasks[target.model], route.task)
            return Cost(
                target,
                route.count_sequences(fields),
                route.is_slow(fields),
                has_pictures=any(name in data for name in _PICTURE_FIELDS),
                is_streamed=fields.get("stream") is True,
            )

        if len(data) <= SIZE_CLASSES[0]:
            return find_cost()
        return await self._measuring_lanes.run(len(data), find_cost)

    async def run_handler(
        self, route: Route, backend: Backend, data: bytes, cost: Cost
    ) -> ParsedRequest | Response:
        """Calls a route's handler, off the event loop. JSON comes back encoded."""
        lanes = self._picture_lanes if cost.has_pictures else self._plain_lanes
        lanes = self._slow_lanes if cost.is_slow else lanes
        size = len(data) + (cost.num_sequences - 1) * _BYTES_A_SEQUENCE
        return await lanes.run(size, partial(_handle, route, backend, data, cost.target))


def _handle(
    route: Route, backend: Backend, data: bytes, target: Target
) -> ParsedRequest | Response:
    fields = body.parse(data)
    if target.adapter:
        fields["adapter"] = target.adapter
    result = route.handler(backend, fields)
    if isinstance(result, dict):
        return Response(body.encode_large(result), media_type="application/json")
    return result
