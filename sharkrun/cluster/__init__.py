"""Replicas on Ray Serve, and batch jobs on Ray Data. The names in `__all__` are the public ones."""

from sharkrun.errors import SharkrunError

try:
    import ray.serve  # noqa: F401
except ImportError as error:
    raise SharkrunError("replicas and batch jobs need Ray: install the `ray` extra") from error

from sharkrun.cluster.application import build_app
from sharkrun.cluster.batch import Embed, Generate

__all__ = ["Embed", "Generate", "build_app"]
