"""A GGUF file's header while it is translated into a config.json and Hugging Face's tensors."""

import re
from collections.abc import Mapping
from typing import Any

from sharkrun.errors import SharkrunError
from sharkrun.export.checkpoint.gguf.container import Stored
from sharkrun.export.checkpoint.gguf.metadata import Metadata
from sharkrun.export.checkpoint.gguf.names import Scope
from sharkrun.export.checkpoint.gguf.views import View

_MAX_LAYERS = 1024
_LAYER = re.compile(r"blk\.([0-9]{1,4})\.")
_NEUTRAL = {  # Keys that any file may have, with the values at which they change nothing.
    "attention.causal": (True,),
    "expert_gating_func": (0, 1),  # Softmax.
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_weights_scale": (0, 1),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.finetuned": (False, True),
    "rope.scaling.yarn_ext_factor": (1,),
}


class Translation:
    """What an architecture's function reads from, and renames tensors through."""

    def __init__(self, keys: Metadata, stored: Mapping[str, Stored]) -> None:
        if "token_embd.weight" not in stored:
            raise SharkrunError(
                "it has no tensor token_embd.weight: use a file with a model's weights"
            )
        self.keys = keys
        self.shapes = {name: each.shape for name, each in stored.items()}
        self.notes: list[str] = []
        self.num_blocks = keys.integer("block_count", high=_MAX_LAYERS)
        # The last blocks may predict further tokens, for speculation. They are left out.
        num_drafters = keys.integer("nextn_predict_layers", 0, 0, self.num_blocks - 1)
        self.num_layers = self.num_blocks - num_drafters
        self._stored = {name: each for name, each in stored.items() if not self._is_drafter(name)}
        self._renamed: dict[str, View] = {}
        self.top = Scope(self._stored, self._renamed)

    def layers(self, prefix: str = "model.layers") -> list[Scope]:
        return [
            Scope(self._stored, self._renamed, f"blk.{index}.", f"{prefix}.{index}.")
            for index in range(self.num_layers)
        ]

    def has(self, pattern: str) -> bool:
        """Whether any tensor's name in the file has a match for a regular expression."""
        return any(map(re.compile(pattern).search, self.shapes))

    def per_layer(self, key: str, default: int | None = None) -> list[int]:
        return self.keys.per_layer(key, self.num_blocks, default)[: self.num_layers]

    def finish(self, config: Mapping[str, Any]) -> dict[str, View]:
        """Gives the renamed tensors. Refuses unknown keys and tensors: llama.cpp may use them."""
        self.keys.refuse_unread(_NEUTRAL)
        if self._stored:
            raise SharkrunError(
                f"it has the tensor {next(iter(self._stored))[:100]!r}, which is no part of "
                f"sharkrun's {config['model_type']}: convert the model again, or use another"
            )
        return self._renamed

    def _is_drafter(self, name: str) -> bool:
        found = _LAYER.match(name)
        return found is not None and self.num_layers <= int(found[1]) < self.num_blocks
