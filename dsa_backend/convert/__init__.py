"""Gives a dense model indexers. See docs/convert.md."""

import importlib
from typing import TYPE_CHECKING, Any

from dsa_backend.convert.options import Options

if TYPE_CHECKING:
    from dsa_backend.convert.conversion import convert
    from dsa_backend.convert.evaluation import evaluate

__all__ = ["Options", "convert", "evaluate"]

_MODULES = {"convert": "conversion", "evaluate": "evaluation"}


def __getattr__(name: str) -> Any:
    """They import torch, which the command's `--help` should not wait for."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
