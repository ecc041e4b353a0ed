"""Checked access to a checkpoint's config.json."""

from collections.abc import Mapping
from typing import Any

from sharkrun.errors import SharkrunError, require, require_integer, require_number


class Config:
    """Null counts as absent. A setting with no default must be present."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = {name: value for name, value in settings.items() if value is not None}

    def get(self, name: str, default: Any = None) -> Any:
        value = self.settings.get(name, default)
        if value is None:
            raise SharkrunError(f"config.json does not give {name}: add it")
        return value

    def size(self, name: str, limit: int, default: int | None = None) -> int:
        value: int = self.get(name, default)
        require_integer(f"config.json's {name}", value, 1, limit)
        return value

    def positive(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        require_number(f"config.json's {name}", value, 1e-30, 1e30)
        return float(value)

    def one_of(self, name: str, *supported: Any) -> Any:
        """The first is the default."""
        value = self.get(name, supported[0])
        wanted = " or ".join(map(repr, supported))
        require(value in supported, f"config.json's {name}", value, f"{wanted} in sharkrun")
        return value
