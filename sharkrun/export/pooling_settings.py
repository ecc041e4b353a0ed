"""What a checkpoint says of how to embed or rerank with it, besides its config.json.

Export adds these settings to the config, under `POOLING_KEY`. The manifest stores that config, so a
rebuild needs no other file.
"""

from dataclasses import dataclass, field
from typing import Any

POOLING_KEY = "sharkrun_pooling"


@dataclass(frozen=True, kw_only=True)
class PoolingSettings:
    usage: dict[str, Any]  # Fields of the manifest's `Pooling`.
    max_length: int = 0  # In tokens. 0 leaves it to the model.
    # What follows the trunk is one of three things. The family's own classifier:
    is_classifier: bool = False
    # A language model's logit for the first of these tokens, less that for any second:
    logit_tokens: list[int] = field(default_factory=list)
    # Or pooling, and then Dense and Normalize modules:
    modes: list[str] = field(default_factory=list)
    steps: list[dict[str, Any]] = field(default_factory=list)
