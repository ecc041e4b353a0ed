"""What the server needs of its models, and the catalog that has only one."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

from sharkrun.bundle.manifest import Manifest
from sharkrun.errors import SharkrunError
from sharkrun.server.backend import Backend
from sharkrun.server.errors import no_such_model


class Listing(NamedTuple):
    """What is known of a model, whether or not it is loaded."""

    name: str
    manifest: Manifest
    capacity: int  # The most tokens that a prompt may have.
    adapters: Sequence[str]
    state: str | None = None  # None for a model that is always loaded.


class Target(NamedTuple):
    """What a request's `model` names."""

    model: str
    adapter: str | None = None


class Catalog(Protocol):
    """The models on one port. Any thread may call `listings`, and the event loop the rest."""

    @property
    def stopped(self) -> SharkrunError | None:
        """Why the server has to stop, if it has to."""

    def listings(self) -> list[Listing]: ...

    def use(self, model: str) -> AbstractAsyncContextManager[Backend]:
        """Waits until a model is loaded, and keeps it loaded during the block."""

    def abort(self) -> None:
        """Stops, and fails the open requests."""

    async def health_problem(self, model: str | None) -> str | None:
        """Returns why a health check should fail: that of one model, or else the server's."""

    async def exposition(self) -> bytes:
        """Returns the metrics, in Prometheus's text format."""

    async def status(self, model: str) -> dict[str, Any]:
        """Returns what the page shows of a model."""


def find(listings: Sequence[Listing], name: object, serves: Callable[[Manifest], bool]) -> Target:
    """Looks up a request's `model`. With none, it is the first model that the route `serves`."""
    if name is None:
        return Target(next((each for each in listings if serves(each.manifest)), listings[0]).name)
    for each in listings:
        if name == each.name:
            return Target(each.name)
        if name in each.adapters:
            return Target(each.name, str(name))
    raise no_such_model(name)


def check_names(listings: Sequence[Listing]) -> None:
    """Refuses a name that stands for two things."""
    seen = set()
    for name in (each.name for each in listings):
        if name in seen:
            raise SharkrunError(
                f"two models are named {name!r}: give each model a --served-model-name, "
                "or a `name` in the config file"
            )
        seen.add(name)
    for listing in listings:
        for name in listing.adapters:
            if name in seen:
                whose = "the model's own name" if name == listing.name else "a name that is taken"
                raise SharkrunError(f"an adapter has {whose}, {name!r}: give it another")
            seen.add(name)


class OneModel:
    """The `Catalog` of a backend that is loaded for as long as the server runs."""

    def __init__(self, backend: Backend, name: str) -> None:
        # Builds the vocabulary now, or it would stall streams.
        backend.preprocessor.tokenizer.spell(0)
        self._backend = backend
        self._name = name
        check_names(self.listings())

    @property
    def stopped(self) -> SharkrunError | None:
        return self._backend.stopped

    def listings(self) -> list[Listing]:
        found = self._backend.preprocessor
        return [Listing(self._name, found.manifest, found.capacity, found.adapters)]

    def use(self, model: str) -> AbstractAsyncContextManager[Backend]:
        return nullcontext(self._backend)

    def abort(self) -> None:
        self._backend.abort()

    async def health_problem(self, model: str | None) -> str | None:
        return await self._backend.health_problem()

    async def exposition(self) -> bytes:
        return await self._backend.exposition()

    async def status(self, model: str) -> dict[str, Any]:
        return await self._backend.status()
