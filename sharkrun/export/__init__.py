"""Turns a checkpoint into a bundle. The only importer of torch, iree-turbine and the compiler.

`export_model` is public, and importing it loads none of those. Everything else is internal.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sharkrun.export.api import export_model

__all__ = ["export_model"]


def __getattr__(name: str) -> Any:
    # On demand, so that models, ops and kernels import where IREE is not installed.
    if name == "export_model":
        from importlib import import_module

        return import_module("sharkrun.export.api").export_model
    raise AttributeError(f"module 'sharkrun.export' has no attribute {name!r}")
