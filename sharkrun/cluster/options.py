"""How many replicas there are, and where. docs/ray.md describes these settings, as flags."""

import re
from dataclasses import dataclass

from sharkrun.errors import require, require_integer

MAX_REPLICAS = 4096


@dataclass(frozen=True, kw_only=True)
class ClusterOptions:
    replicas: int | str = 1
    replica_queue: int = 32
    ray_address: str | None = None

    def __post_init__(self) -> None:
        holds = bool(re.fullmatch(r"[0-9]{1,4}(-[0-9]{1,4})?", str(self.replicas)))
        wanted = f"a number from 1 to {MAX_REPLICAS}, or a range such as 2-8"
        holds = holds and 1 <= self.fewest <= self.most <= MAX_REPLICAS
        require(holds, "replicas", self.replicas, wanted)
        require_integer("replica_queue", self.replica_queue, 1, 2**20)

    @property
    def fewest(self) -> int:
        return int(str(self.replicas).split("-")[0])

    @property
    def most(self) -> int:
        return int(str(self.replicas).split("-")[-1])
