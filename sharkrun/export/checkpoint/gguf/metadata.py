"""Checked access to a GGUF file's metadata."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sharkrun.errors import SharkrunError, require, require_integer, require_number

_LIMIT = 2**32


class Metadata:
    """It remembers which keys were asked for, so that the others can be refused."""

    def __init__(self, values: Mapping[str, Any], prefix: str) -> None:
        self._prefix = prefix
        self._values = {
            k.removeprefix(prefix): v for k, v in values.items() if k.startswith(prefix)
        }
        self._unread = set(self._values)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, default: Any = None) -> Any:
        """With no default, the key has to be there."""
        self._unread.discard(key)
        if key not in self._values and default is None:
            raise SharkrunError(f"it lacks {self._prefix}{key}: convert the model again")
        return self._values.get(key, default)

    def integer(
        self, key: str, default: int | None = None, low: int = 1, high: int = _LIMIT
    ) -> int:
        require_integer(self._prefix + key, value := self.get(key, default), low, high)
        return value

    def number(self, key: str, default: float | None = None) -> float:
        """The shortest decimal that rounds to the stored f32, which is what its author wrote."""
        require_number(self._prefix + key, value := self.get(key, default), 0, 1e30)
        return float(str(np.float32(value)))

    def one_of(self, key: str, *choices: Any) -> Any:
        """The first is the default."""
        value = self.get(key, choices[0])
        require(value in choices, self._prefix + key, value, " or ".join(map(str, choices)))
        return value

    def array(self, key: str, kinds: tuple[type, ...], default: list[Any] | None = None) -> Any:
        """A default also gives the length that it has to have."""
        values = self.get(key, default)
        holds = isinstance(values, list) and all(type(each) in kinds for each in values)
        holds = holds and (default is None or len(values) == len(default))
        length = "" if default is None else f"{len(default)} "
        require(holds, self._prefix + key, values, f"an array of {length}{kinds[0].__name__}")
        return values

    def refuse_unread(self) -> None:
        """Zero is how GGUF says that a model lacks a feature."""
        if used := [key for key in self._unread if self._values[key] != 0]:
            raise SharkrunError(
                f"it sets {self._prefix + min(used)[:100]!r}, which may change the "
                "numbers and which sharkrun does not implement: use another model"
            )
