"""Finds a checkpoint's files, in a folder or on the Hugging Face hub."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sharkrun.errors import SharkrunError
from sharkrun.export.checkpoint.hub import Repository
from sharkrun.system.files import read_object


class Files:
    """A checkpoint's files by name. One on the hub is downloaded when it is first needed."""

    def __init__(self, model: str, revision: str | None, first: Sequence[str]) -> None:
        """Downloads the `first` files at once. The rest then come from the same commit."""
        self._repository = Repository(model)
        self._remote: set[str] = set()
        if Path(model).is_dir():
            refuse_revision(model, revision)
            self.folder = Path(model)
            return
        self.folder = self._repository.open(revision, first, has_weights)
        self._remote = self._repository.listing(self.folder.name)

    def __contains__(self, name: str) -> bool:
        return name in self._remote or (self.folder / name).is_file()

    def ending(self, suffix: str) -> list[str]:
        """Lists the names that end in `suffix`."""
        local = {path.name for path in self.folder.glob("*")}
        return sorted(name for name in self._remote | local if name.endswith(suffix))

    def fetch(self, *names: str) -> list[Path]:
        """Returns the files' local paths, having downloaded any that are only on the hub."""
        absent = [n for n in names if n in self._remote and not (self.folder / n).exists()]
        if absent:
            self._repository.download(self.folder.name, absent)
        return [self.folder / name for name in names]

    def path(self, name: str) -> Path:
        return self.fetch(name)[0]

    def settings(self, name: str) -> dict[str, Any]:
        """Reads a JSON file. One that is absent counts as empty."""
        return read_object(self.path(name)) if name in self else {}


def refuse_revision(model: str, revision: str | None) -> None:
    if revision is not None:
        raise SharkrunError(f"{model} is on this machine, so it has no revisions: drop --revision")


def has_weights(folder: Path) -> bool:
    return any(path.suffix in (".safetensors", ".bin") for path in folder.iterdir())
