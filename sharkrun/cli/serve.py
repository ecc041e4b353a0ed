"""`sharkrun serve` runs the HTTP server: over one engine, several models, or replicas on Ray."""

import logging
import resource
import socket
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from typing import TYPE_CHECKING

from sharkrun.cli.serve_settings import read_settings
from sharkrun.cli.terminal import say
from sharkrun.server import app, connections, listener
from sharkrun.server.backend import Local
from sharkrun.server.models.budget import ModelSpec, show, size_models
from sharkrun.server.models.catalog import Catalog, OneModel
from sharkrun.server.models.pool import ModelPool
from sharkrun.server.options import ServerOptions

if TYPE_CHECKING:
    from sharkrun.cluster.options import ClusterOptions

_IDLE_SECONDS = 900
_log = logging.getLogger("sharkrun")


def run(arguments: Sequence[str]) -> int:
    settings = read_settings(arguments)
    options = settings.server
    cluster = None
    if settings.cluster:
        from sharkrun.cluster.options import ClusterOptions  # Ray is optional, and slow to import.

        cluster = ClusterOptions(**settings.cluster)
    _prepare_process(options.log_level)
    if not options.is_loopback and options.api_key is None:
        say("Anyone who can reach this address can use the model: consider --api-key")

    with listener.listen(options) as listening:
        specs = [model.open() for model in settings.models]
        for spec in specs:
            _log.debug("%s is %s, with %s", spec.name, spec.bundle.path, spec.options)
        opening: AbstractContextManager[Catalog]
        if cluster:
            opening = _replicas(specs[0], cluster, listening.getsockname()[1])
        elif settings.loads_on_demand:
            opening = closing(_pool(specs, options))
        else:
            opening = _one_engine(specs[0])
        with opening as catalog:
            limits = connections.fit_limits(options.max_queue * len(specs))
            routes = app.build_for_catalog(catalog, options, limits.max_requests)
            listener.serve(routes, catalog, listening, options, limits.max_connections)
    return 0


@contextmanager
def _one_engine(spec: ModelSpec) -> Iterator[Catalog]:
    backend = Local(spec.bundle, spec.options, spec.name)
    with backend.engine:
        yield OneModel(backend, spec.name)
        if backend.failure:
            raise backend.failure


@contextmanager
def _replicas(spec: ModelSpec, cluster: "ClusterOptions", port: int) -> Iterator[Catalog]:
    from sharkrun.cluster import session

    # A restart then takes over any replicas that a killed server has left behind.
    name = f"sharkrun-{socket.gethostname()}-{port}"
    with session.open_cluster(name, spec.bundle, spec.options, cluster, spec.name) as backend:
        yield OneModel(backend, spec.name)


def _pool(specs: Sequence[ModelSpec], options: ServerOptions) -> ModelPool:
    models, budget = size_models(specs, options.memory_gb)
    idle_timeout = _IDLE_SECONDS if options.idle_timeout is None else options.idle_timeout
    pool = ModelPool(models, budget, idle_timeout)
    _log.info("The models share %s, and load on first use", show(budget))
    for spec, size, capacity in models:
        _log.info(
            "%s takes %s, with a context of %s tokens", spec.name, show(size), f"{capacity:,}"
        )
    return pool


def _prepare_process(log_level: str) -> None:
    """Sets up logging, and raises the limit on open files."""
    level = logging.getLevelNamesMapping()[log_level.upper()]
    logging.basicConfig(
        format="%(asctime)s %(message)s",
        datefmt="%Y-%m-%d %H:%M:%S",
        level=max(level, logging.WARNING),  # For libraries, whose details may quote a request.
    )
    _log.setLevel(level)
    # The usual limit of 1,024 open files would be reached before the queue is full.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 16)), hard))
