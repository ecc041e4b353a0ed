"""The names of an engine's adapters, and how long their weights stay in the runner.

The scheduler and the runner know an adapter only by the digest of its weights. So a name can be
given to other weights at any time: open requests keep their digest, and so do cached pages.
"""

import os
import threading
import weakref
from collections.abc import Callable, Mapping

from sharkrun.bundle.files import Bundle
from sharkrun.engine.preprocess import check_adapter
from sharkrun.engine.supervisor import Supervisor
from sharkrun.errors import SharkrunError
from sharkrun.runtime.lora.slots import read_adapters
from sharkrun.runtime.options import MAX_ADAPTERS, EngineOptions


class AdapterRef:
    """Keeps an adapter's weights in the runner for as long as this object lives.

    Its name refers to it, and so does each request for it, from the moment that it is prepared.
    """

    def __init__(self, digest: str, supervisor: Supervisor) -> None:
        self.digest = digest
        weakref.finalize(self, _release, weakref.ref(supervisor), digest).atexit = False

    def keep_for(self, request: object) -> None:
        weakref.finalize(request, lambda _: None, self).atexit = False


class NamedAdapters:
    """Any thread may call it. Changes are made one at a time, and lookups do not wait for them."""

    def __init__(
        self,
        bundle: Bundle,
        supervisor: Supervisor,
        digests: Mapping[str, str],
        on_change: Callable[[list[str]], None],
    ) -> None:
        """`digests` are those that the runner started with. `on_change` gets the new names."""
        self._bundle = bundle
        self._supervisor = supervisor
        self._on_change = on_change
        self._lock = threading.Lock()
        # Replaced whole, and never changed in place.
        self._by_name = {name: AdapterRef(digest, supervisor) for name, digest in digests.items()}

    def find(self, name: str | None) -> AdapterRef | None:
        by_name = self._by_name
        check_adapter(name, by_name)
        return None if name is None else by_name[name]

    def load(self, name: str, folder: str | os.PathLike[str], replace: bool) -> None:
        options = EngineOptions(lora={name: folder})  # It checks both.
        with self._lock:
            if name in self._by_name and not replace:
                raise SharkrunError(
                    f"the adapter {name!r} has already been loaded: unload it first"
                )
            if name not in self._by_name and len(self._by_name) >= MAX_ADAPTERS:
                raise SharkrunError(f"{MAX_ADAPTERS} adapters are loaded, the limit: unload one")
            adapter = read_adapters(self._bundle, options)[name]
            self._supervisor.add_adapter(adapter)
            self._set(self._by_name | {name: AdapterRef(adapter.digest, self._supervisor)})

    def unload(self, name: str) -> None:
        with self._lock:
            check_adapter(name, self._by_name)
            self._set({other: ref for other, ref in self._by_name.items() if other != name})

    def _set(self, by_name: dict[str, AdapterRef]) -> None:
        self._by_name = by_name
        self._on_change(list(by_name))


def _release(supervisor: "weakref.ref[Supervisor]", digest: str) -> None:
    if alive := supervisor():
        alive.release_adapter(digest)
