"""Reads a model as its authors published it. Nothing in its files is ever executed."""

from collections.abc import Callable, Collection, Mapping, Set
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from sharkrun.errors import SharkrunError
from sharkrun.export.checkpoint.files import refuse_revision
from sharkrun.export.checkpoint.folder import Folder
from sharkrun.export.checkpoint.gguf.container import MAGIC
from sharkrun.export.checkpoint.gguf.model import Gguf
from sharkrun.export.checkpoint.hub import Repository
from sharkrun.export.gguf_parts import part_names
from sharkrun.export.weights.formats import WeightFormat
from sharkrun.export.weights.quantise import Quantised
from sharkrun.system.files import open_binary


class Checkpoint(Protocol):
    """A model's files, seen with Hugging Face's settings, tensor names and layouts."""

    config: dict[str, Any]  # As in config.json.

    @property
    def names(self) -> Collection[str]:
        """The names of all the tensors."""

    def native_kind(self) -> str:
        """The weight format that `--weights native` stands for."""

    def own_format(self, name: str) -> WeightFormat | None:
        """The format that a matrix of a quantised checkpoint keeps under `--weights native`."""

    def format_notes(self, stored_as: Mapping[str, WeightFormat], cut: Set[str]) -> list[str]:
        """Says what becomes of a quantised checkpoint's tensors, if they get these formats.

        `cut` names those whose blocks are cut by a split between devices.
        """

    def notes(self) -> list[str]:
        """One-line remarks to show to the user."""

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        """Refuses a tensor that is missing, unreadable or of another shape, without reading it."""

    def tensor(self, name: str) -> Tensor | Quantised: ...

    def tokenizer(self) -> str | None:
        """The text of a tokenizer.json, if the checkpoint has or can give one."""

    def chat_template(self) -> str | None: ...

    def response_template(self) -> Any:
        """The format of replies that the checkpoint declares, unchecked, or None."""

    def image_processor(self) -> dict[str, Any]:
        """The settings of its image processor. They are empty if it has none."""

    def special_tokens(self) -> dict[str, str]: ...

    def stop_tokens(self) -> set[int]: ...

    def sampling(self) -> dict[str, Any]:
        """The defaults that the model's authors gave, as the manifest's `sampling` has them."""


def open_checkpoint(
    model: str, revision: str | None, check_config: Callable[[dict[str, Any]], object]
) -> Checkpoint:
    """Opens a folder or a GGUF file, on this machine or on the hub.

    `check_config` may raise to refuse the model. For a folder, it is called before any weights
    are downloaded.
    """
    path = Path(model)
    if path.is_file():
        refuse_revision(model, revision)
        with open_binary(path) as stream:  # Some tools store a GGUF file under its hash.
            if path.suffix.lower() != ".gguf" and stream.read(len(MAGIC)) != MAGIC:
                raise SharkrunError(
                    f"{model} is a file: name the checkpoint's folder, a GGUF file, or a bundle"
                )
        return Gguf(path, check_config)
    if is_hub_gguf(model):
        return Gguf(_download_gguf(model, revision), check_config)
    return Folder(model, revision, check_config)


def is_hub_gguf(model: str) -> bool:
    return model.lower().endswith(".gguf") and not Path(model).exists()


def split_hub_gguf(model: str) -> tuple[str, str]:
    """Splits OWNER/REPO/FILE.gguf into the repository and the file's name."""
    parts = model.split("/", 2)
    if len(parts) < 3 or parts[0] in ("", "~") or Path(parts[0]).is_dir():
        raise SharkrunError(f"there is no file {model}: give its path, or OWNER/REPO/FILE.gguf")
    owner, repository_name, name = parts
    return f"{owner}/{repository_name}", name


def _download_gguf(model: str, revision: str | None) -> Path:
    repository, name = split_hub_gguf(model)
    names = part_names(name)

    def has_all(folder: Path) -> bool:
        return all((folder / each).is_file() for each in names)

    path = Repository(repository).open(revision, names, has_all) / name
    if not path.is_file():
        raise SharkrunError(f"{repository} has no file {name}: check its spelling")
    return path
