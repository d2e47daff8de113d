"""Finds the families: each module of `families/` has one, named `FAMILY`."""

import functools
import importlib
import pkgutil
from typing import Any

from dsa_backend.models import families
from dsa_backend.models.description import Family, Layer


@functools.cache
def all_families() -> tuple[Family, ...]:
    modules = pkgutil.iter_modules(families.__path__, f"{families.__name__}.")
    return tuple(importlib.import_module(module.name).FAMILY for module in modules)


def find_family(name: str) -> Family | None:
    """Return the family that has this model type or architecture, if there is one."""
    return next((f for f in all_families() if name in (*f.model_types, *f.architectures)), None)


def describe(config: Any) -> tuple[Layer, ...]:
    """Describe each layer of a transformers configuration. A `ValueError` says why it cannot."""
    if (family := find_family(config.model_type)) is None:
        known = ", ".join(other.model_types[0] for other in all_families())
        raise ValueError(f"the model type {config.model_type} is not one of {known}")
    return family.describe(config)
