"""One model of a pool: its engine while it is loaded, and what outlasts an unload."""

import gc
import logging
import time
from asyncio import Future
from contextlib import ExitStack
from dataclasses import replace

from sharkrun.engine import Preprocessor
from sharkrun.errors import ModelError, SharkrunError
from sharkrun.server.backend import Local
from sharkrun.server.instruments import Instruments
from sharkrun.server.models.budget import SizedModel
from sharkrun.server.models.catalog import Listing
from sharkrun.server.models.residency import Demand, State
from sharkrun.system import host

_log = logging.getLogger("sharkrun")


class Member:
    """The event loop's thread changes the attributes. `load` and `unload` run on other threads."""

    def __init__(self, model: SizedModel) -> None:
        self.name = model.spec.name
        self.size = model.size
        self.state = State.UNLOADED
        self.backend: Local | None = None
        # A request has one future, through which it gets the backend.
        self.waiting: dict[Future[Local], float] = {}  # With the time of arrival, oldest first.
        self.using: set[Future[Local]] = set()
        self.last_used = 0.0
        self.problem: str | None = None  # Why it failed, until it has loaded again.
        self.num_loads = 0
        self.instruments = Instruments(self.name)
        self._model = model
        # Parsing a tokenizer and building its vocabulary hold the GIL. In a load, that would stall
        # the other models' streams.
        _, bundle, options = model.spec
        self._preprocessor = Preprocessor(bundle, model.capacity, (), options.tool_format)
        self._preprocessor.tokenizer.spell(0)
        self._adapter_folders = dict(model.spec.options.lora)  # As of the last unload.

    def listing(self) -> Listing:
        spec = self._model.spec
        backend = self.backend
        adapters = list(backend.adapter_folders if backend else self._adapter_folders)
        return Listing(self.name, spec.bundle.manifest, self._model.capacity, adapters, self.state)

    def idle_since(self) -> float | None:
        is_idle = self.state == State.LOADED and not self.using and not self.waiting
        return self.last_used if is_idle else None

    def demand(self, idle_cutoff: float) -> Demand:
        """The model is to be unloaded if it has been idle since before the cutoff."""
        idle_since = self.idle_since()
        has_expired = idle_since is not None and idle_since <= idle_cutoff
        return Demand(
            self.name,
            self.size,
            self.state,
            is_busy=bool(self.using),
            last_used=self.last_used,
            waiting_since=next(iter(self.waiting.values()), None),
            must_unload=has_expired or bool(self.backend and self.backend.stopped),
        )

    def load(self) -> Local:
        start = time.monotonic()
        spec = self._model.spec
        with ExitStack() as on_failure:
            backend = Local(
                spec.bundle,
                replace(spec.options, lora={}),
                self.name,
                self.instruments,
                self._preprocessor,
            )
            on_failure.enter_context(backend.engine)
            self._load_adapters(backend)
            on_failure.pop_all()
        _log.info("Loaded %s in %.1f s", self.name, time.monotonic() - start)
        return backend

    def unload(self) -> None:
        """Closes the engine, which writes its last pages to the disk cache, and frees it."""
        assert self.backend
        self.backend.engine.close()
        self._preprocessor.tokenizer.stop_checkers()
        self._adapter_folders = self.backend.adapter_folders
        self.backend = None
        gc.collect()  # The engine's parts refer to each other.
        host.release_freed_memory()

    def _load_adapters(self, backend: Local) -> None:
        """Reads them from their folders again. One that is gone does not keep its model down."""
        for name, folder in self._adapter_folders.items():
            try:
                backend.load_adapter(name, folder, replace=False)
            except SharkrunError as error:
                if isinstance(error, ModelError) or backend.stopped:  # It is not at fault.
                    raise
                _log.error("%s goes on without the adapter %s: %s", self.name, name, error)
