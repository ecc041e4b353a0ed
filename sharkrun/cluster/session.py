"""For `sharkrun serve`: starts or joins a Ray, and keeps replicas on it for as long as it runs."""

import asyncio
import logging
import os
import re
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any
from unittest import mock

import ray
from ray import serve
from ray._private import node, ray_constants

from sharkrun.cluster import application, shares
from sharkrun.cluster.client import Cluster
from sharkrun.cluster.options import ClusterOptions
from sharkrun.cluster.router import PrefixRouter
from sharkrun.errors import SharkrunError, require
from sharkrun.runtime import host
from sharkrun.runtime.bundle import Bundle
from sharkrun.runtime.options import EngineOptions

_QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
_OBJECT_STORE_BYTES = 256 << 20  # Only prompts pass through it. The rest is for the pools.
_log = logging.getLogger("sharkrun")


@contextmanager
def local_ray(least_cpus: int) -> Iterator[None]:
    """One that listens on loopback alone, and contacts no other machine."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
    ray_constants.ENABLE_RAY_CLUSTER = False  # Or it finds its address by a route to 8.8.8.8.
    try:
        # Even with no dashboard and no usage stats, its API server probes clouds' metadata
        # services, and no setting stops that. So would its search for TPUs, where there are any.
        with mock.patch.object(node.Node, "start_api_server"):
            ray.init(
                "local",
                num_cpus=max(host.num_cores(), least_cpus),
                resources={"TPU": 0},
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=False,
                **_QUIET,
            )
        yield
    finally:
        ray.shutdown(wait_for_processes=True)


@contextmanager
def joined_ray(address: str) -> Iterator[None]:
    found = re.fullmatch(r"\[?([^/\s]+?)\]?:([0-9]{1,5})", address)
    holds = address == "auto" or bool(found and int(found[2]) < 2**16)
    require(holds, "--ray-address", address, "the head's HOST:PORT, or auto")
    try:
        if found:  # Ray would keep trying for minutes.
            socket.create_connection((found[1], int(found[2])), timeout=10).close()
        ray.init(address, **_QUIET)
    except (OSError, RuntimeError, UnicodeError, ray.exceptions.RayError) as error:
        raise SharkrunError(
            f"cannot join the Ray at {address} ({_gist(error)}): "
            "it has to be running, with this machine as one of its nodes"
        ) from error
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def deployed(
    name: str,
    bundle: Bundle,
    engine: EngineOptions,
    cluster: ClusterOptions,
    model: str,
    router: type = PrefixRouter,
) -> Iterator[Cluster]:
    """Other applications on the same Ray are left as they are."""
    replicas = application.replicas(bundle, engine, cluster, model, router)
    logging.getLogger("ray.serve").disabled = True
    serve.start(proxy_location="Disabled")
    try:
        logs = ray._private.worker._global_node.get_logs_dir_path()
        _log.info("Starting %s replicas, whose logs are in %s", cluster.replicas, logs)
        try:
            handle = serve.run(replicas, name=name, route_prefix=None)
        except RuntimeError as error:
            raise SharkrunError(f"a replica cannot start: {_gist(error)}") from error
        backend = asyncio.run(Cluster.connect(handle, bundle, engine, model))
        with closing(backend.intake.tokenizer):
            yield backend
    finally:
        serve.delete(name)
        if not serve.status().applications:
            serve.shutdown()


@contextmanager
def open_cluster(
    name: str,
    bundle: Bundle,
    engine: EngineOptions,
    cluster: ClusterOptions,
    model: str,
) -> Iterator[Cluster]:
    address, cpus = cluster.ray_address, cluster.most * (engine.threads or 1)
    with local_ray(cpus) if address is None else joined_ray(address):
        wanted = cluster.fewest * shares.count_gpus(bundle.manifest)
        if address is None and wanted > (found := int(ray.cluster_resources().get("GPU", 0))):
            raise SharkrunError(
                f"the replicas need {wanted} GPUs, and Ray finds {found}: lower --replicas"
            )
        with deployed(name, bundle, engine, cluster, model) as backend:
            yield backend


def _gist(error: Exception) -> str:
    """Ray quotes a replica's traceback whole."""
    text = str(error).strip()
    ours = re.findall(r"^sharkrun\.errors\.\w+: (.+)", text, re.MULTILINE)
    return ours[-1] if ours else text.rpartition("\n")[2][:300]
