"""Checked access to a checkpoint's config.json."""

from collections.abc import Mapping
from typing import Any, Self

from sharkrun.errors import SharkrunError, require, require_integer, require_number


class Config:
    """Null counts as absent. A setting with no default must be present."""

    def __init__(self, settings: Mapping[str, Any], notes: list[str] | None = None) -> None:
        self._given, self.notes = dict(settings), [] if notes is None else notes
        self.settings = {name: value for name, value in settings.items() if value is not None}

    def defaults(self, **settings: Any) -> Self:
        """For what is left out. Null stays null."""
        return type(self)(settings | self._given, self.notes)

    def assuming(self, **settings: Any) -> Self:
        """Defaults that the user has to hear of."""
        for name, value in settings.items():
            if name not in self.settings:
                self.notes.append(f"config.json has no {name}: using {value}, as transformers does")
        return self.changed(**settings | self.settings)

    def changed(self, **settings: Any) -> Self:
        return type(self)(self._given | settings, self.notes)

    def section(self, name: str) -> Self:
        value = self.get(name)
        require(isinstance(value, dict), f"config.json's {name}", value, "an object")
        return type(self)(value, self.notes)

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

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self.one_of(name, default, not default))

    def refuse(self, name: str) -> None:
        if self.settings.get(name):
            raise SharkrunError(f"config.json sets {name}, which sharkrun does not implement")

    def one_of(self, name: str, *supported: Any) -> Any:
        """The first is the default."""
        value = self.get(name, supported[0])
        wanted = " or ".join(map(repr, dict.fromkeys(supported)))
        require(value in supported, f"config.json's {name}", value, f"{wanted} in sharkrun")
        return value
