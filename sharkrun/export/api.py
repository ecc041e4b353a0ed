"""`export_model`, the Python form of `sharkrun export`. Importing it loads no torch."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from sharkrun.bundle.files import VMFB
from sharkrun.errors import SharkrunError, require, require_known
from sharkrun.export.child import export_in_child
from sharkrun.export.options import ExportOptions, read_recipe

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


class ExportKeywords(TypedDict, total=False):
    """The flags of `sharkrun export`, with underscores."""

    target: str
    weights: str
    kv: str
    page_size: int
    max_context: int
    revision: str
    tensor_parallel: int
    calibration: str | os.PathLike[str]
    implementation: str
    recipe: str | os.PathLike[str]


def export_model(
    model: str | os.PathLike[str] | PreTrainedModel,
    vmfb: str | os.PathLike[str],
    tokenizer: PreTrainedTokenizerBase | None = None,
    **options: Unpack[ExportKeywords],
) -> Path:
    """Compiles a model into a bundle at `vmfb`, in a child process, and returns that path.

    `model` is a hub name, a folder, a GGUF file, an older bundle, or a transformers model in
    memory. Only the last takes a `tokenizer`. Without one, its bundle takes only token ids.
    """
    require_known("option", options, list(ExportKeywords.__annotations__))
    is_output = isinstance(vmfb, str | os.PathLike) and Path(vmfb).suffix == VMFB
    require(is_output, "vmfb", vmfb, f"a path that ends in {VMFB}")
    path = Path(vmfb)
    if isinstance(model, str | os.PathLike):
        if tokenizer is not None:
            raise SharkrunError(
                "a checkpoint brings its own tokenizer: give one only with a model in memory",
                param="tokenizer",
            )
        export_in_child(read_keywords({**options, "model": model}), path)
        return path

    settings = read_keywords(options)  # Refuse bad options before a slow save.
    _check_savable(model, tokenizer)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Beside the bundle, since the system's temporary folder may be held in memory.
        with tempfile.TemporaryDirectory(prefix=".checkpoint-", dir=path.parent) as scratch:
            folder = Path(scratch) / type(model).__name__  # The manifest keeps this name.
            model.save_pretrained(folder)
            if tokenizer is not None:
                tokenizer.save_pretrained(folder)
            export_in_child(replace(settings, model=str(folder)), path)
    except OSError as error:
        raise SharkrunError(f"cannot write {path}: {error.strerror}") from error
    return path


def read_keywords(keywords: Mapping[str, Any]) -> ExportOptions:
    """Makes options from Python keywords, which may be paths, and which override a `recipe`."""
    given = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in keywords.items()
    }
    recipe = given.pop("recipe", None)
    require(isinstance(recipe, str | None), "recipe", recipe, "a path")
    options = ExportOptions(**given)
    return options if recipe is None else options.over(read_recipe(Path(recipe)))


def _check_savable(model: Any, tokenizer: Any) -> None:
    """Refuses a model that its config and weights do not describe: export reads only those."""
    is_model = any(base.__name__ == "PreTrainedModel" for base in type(model).__mro__)
    if not is_model:
        raise SharkrunError(
            f"model must be a name, a path or a transformers model, not a {type(model).__name__} "
            "(for a PEFT model, give its merge_and_unload())",
            param="model",
        )
    is_tokenizer = tokenizer is None or hasattr(tokenizer, "save_pretrained")
    require(is_tokenizer, "tokenizer", tokenizer, "a transformers tokenizer")
    for name, module in model.named_modules():
        state = vars(module)
        hooks = [*state["_forward_pre_hooks"].values(), *state["_forward_hooks"].values()]
        # accelerate replaces `forward` only to move tensors between devices.
        forward = state.get("_old_forward", module.forward)
        for code in (type(module), forward, *hooks):
            package = (getattr(code, "__module__", None) or "").partition(".")[0]
            if package not in ("torch", "transformers"):
                raise SharkrunError(
                    f"{name or 'the model'} runs {getattr(code, '__qualname__', 'a hook')}, which "
                    "is not transformers' code, and so would be missing from the bundle: remove it",
                    param="model",
                )
