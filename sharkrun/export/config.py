"""Checked access to a checkpoint's config.json."""

from collections.abc import Mapping
from typing import Any, Self

from sharkrun.errors import SharkrunError, require, require_integer, require_number


class Config:
    """The settings of a config.json. Null counts as absent, and one with no default is required.

    `notes` collects remarks for the user. Every config derived from this one shares the list.
    """

    def __init__(self, settings: Mapping[str, Any], notes: list[str] | None = None) -> None:
        self.with_nulls = dict(settings)
        self.settings = {name: value for name, value in settings.items() if value is not None}
        self.notes = [] if notes is None else notes

    def defaults(self, **settings: Any) -> Self:
        """Gives a copy with these values for settings that are left out. A null stays null."""
        return type(self)(settings | self.with_nulls, self.notes)

    def assuming(self, **settings: Any) -> Self:
        """Gives a copy with these values for absent settings, and notes each for the user."""
        for name, value in settings.items():
            if name not in self.settings:
                self.notes.append(f"config.json has no {name}: using {value}, as transformers does")
        return self.changed(**settings | self.settings)

    def changed(self, **settings: Any) -> Self:
        """Gives a copy with these settings replaced."""
        return type(self)(self.with_nulls | settings, self.notes)

    def section(self, name: str) -> Self:
        """Gives a nested object as a config."""
        value = self.get(name)
        require(isinstance(value, dict), f"config.json's {name}", value, "an object")
        return type(self)(value, self.notes)

    def get(self, name: str, default: Any = None) -> Any:
        """Gives a setting of any type, unchecked."""
        value = self.settings.get(name, default)
        if value is None:
            raise SharkrunError(f"config.json does not give {name}: add it")
        return value

    def size(self, name: str, limit: int, default: int | None = None) -> int:
        """Gives an integer from 1 to `limit`."""
        value: int = self.get(name, default)
        require_integer(f"config.json's {name}", value, 1, limit)
        return value

    def positive(self, name: str, default: float | None = None) -> float:
        """Gives a finite number above zero."""
        value = self.get(name, default)
        require_number(f"config.json's {name}", value, 1e-30, 1e30)
        return float(value)

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self.one_of(name, default, not default))

    def refuse(self, name: str) -> None:
        """Refuses a config that turns this setting on."""
        if self.settings.get(name):
            raise SharkrunError(f"config.json sets {name}, which sharkrun does not implement")

    def one_of(self, name: str, *supported: Any) -> Any:
        """Gives a setting that must be one of these values, of which the first is the default."""
        value = self.get(name, supported[0])
        wanted = " or ".join(map(repr, dict.fromkeys(supported)))
        require(value in supported, f"config.json's {name}", value, f"{wanted} in sharkrun")
        return value
