"""A model as its authors published it. Nothing in its files is ever executed."""

from collections.abc import Callable, Collection
from typing import Any, Protocol

from torch import Tensor

from sharkrun.export.checkpoint.folder import Folder
from sharkrun.export.quantise import Quantised


class Checkpoint(Protocol):
    """Settings, tensor names and layouts are Hugging Face's, whatever the files hold."""

    config: dict[str, Any]  # As in config.json.

    @property
    def names(self) -> Collection[str]:
        """Of all the tensors."""

    def native_kind(self) -> str:
        """How a bundle stores the matrices when it is not told."""

    def notes(self, weights: str) -> list[str]:
        """One-line remarks for whoever exports this to a bundle of that kind."""

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        """Refuses a tensor that is missing, unreadable or of another shape, without reading it."""

    def tensor(self, name: str) -> Tensor | Quantised: ...

    def tokenizer(self) -> str | None:
        """As in tokenizer.json."""

    def chat_template(self) -> str | None: ...

    def special_tokens(self) -> dict[str, str]: ...

    def stop_tokens(self) -> set[int]: ...

    def sampling(self) -> dict[str, Any]:
        """The defaults that the model's authors gave, as fields of `Sampling`."""


def open_checkpoint(
    model: str, revision: str | None, check_config: Callable[[dict[str, Any]], object]
) -> Checkpoint:
    """`check_config` gets to refuse the model before its weights are downloaded."""
    return Folder(model, revision, check_config)
