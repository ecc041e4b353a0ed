"""Checked access to a GGUF file's metadata."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from sharkrun.errors import SharkrunError, require, require_integer, require_number

_LIMIT = 2**32


class Metadata:
    """The keys under one prefix. It tracks which were read, so that the rest can be refused."""

    def __init__(self, values: Mapping[str, Any], prefix: str) -> None:
        self._prefix = prefix
        self._values = {
            key.removeprefix(prefix): value
            for key, value in values.items()
            if key.startswith(prefix)
        }
        self._unread = set(self._values)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, default: Any = None) -> Any:
        """Reads a value. A key with no default is required."""
        self._unread.discard(key)
        if key not in self._values and default is None:
            raise SharkrunError(f"it lacks {self._prefix}{key}: convert the model again")
        return self._values.get(key, default)

    def integer(
        self, key: str, default: int | None = None, low: int = 1, high: int = _LIMIT
    ) -> int:
        value = self.get(key, default)
        require_integer(self._prefix + key, value, low, high)
        return value

    def number(self, key: str, default: float | None = None) -> float:
        """Reads an f32 as the shortest decimal that rounds to it: what its author wrote."""
        value = self.get(key, default)
        require_number(self._prefix + key, value, 0, 1e30)
        return float(str(np.float32(value)))

    def one_of(self, key: str, *choices: Any) -> Any:
        """Reads a value that must be among the choices, of which the first is the default."""
        value = self.get(key, choices[0])
        require(value in choices, self._prefix + key, value, " or ".join(map(str, choices)))
        return value

    def array(self, key: str, types: tuple[type, ...], default: list[Any] | None = None) -> Any:
        """Reads an array of these Python types. If there is a default, it must be as long."""
        values = self.get(key, default)
        is_valid = isinstance(values, list) and all(type(each) in types for each in values)
        length = ""
        if default is not None:
            is_valid = is_valid and len(values) == len(default)
            length = f"{len(default)} "
        require(is_valid, self._prefix + key, values, f"an array of {length}{types[0].__name__}")
        return values

    def per_layer(self, key: str, num_blocks: int, default: int | None = None) -> list[int]:
        """Reads an integer or a flag for each layer. One value stands for them all."""
        given = self.get(key, default)
        values = given if isinstance(given, list) else [given] * num_blocks
        is_valid = all(type(each) in (int, bool) and 0 <= each <= _LIMIT for each in values)
        wanted = f"an integer, or an array of {num_blocks}"
        require(is_valid and len(values) == num_blocks, self._prefix + key, given, wanted)
        return [int(each) for each in values]

    def same_in(self, key: str, values: Iterable[int], default: int) -> int:
        """Gives the value that some layers have for a key, or refuses if they differ."""
        distinct = sorted(set(values)) or [default]
        wanted = "the same in all layers of a kind"
        require(len(distinct) == 1, self._prefix + key, distinct, wanted)
        return distinct[0]

    def refuse_unread(self, neutral: Mapping[str, tuple[Any, ...]]) -> None:
        """Refuses a key that nothing read, unless it has a value that changes nothing.

        `neutral` lists those values for some keys. For the rest it is 0, which turns a feature off.
        """
        if used := [key for key in self._unread if self._values[key] not in neutral.get(key, (0,))]:
            raise SharkrunError(
                f"it sets {self._prefix + min(used)[:100]!r}, which may change the "
                "numbers and which sharkrun does not implement: use another model"
            )
