"""Tells transformers' Auto classes of the converted families, at almost no cost.

transformers takes seconds to import, so `import dsa_backend` only waits for someone else to do it.
Even then each model type gets a stand-in, and the real classes are built at its first use.
"""

import functools
import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from dsa_backend.models.description import Family
from dsa_backend.models.registry import all_families

_AUTO_CONFIG = "transformers.models.auto.configuration_auto"


@functools.cache
def register() -> None:
    """Let `AutoConfig` and `AutoModelForCausalLM` load converted models."""
    auto = importlib.import_module(_AUTO_CONFIG)
    for family in all_families():
        if family.converted_from and family.model_types[0] not in auto.CONFIG_MAPPING:
            auto.AutoConfig.register(family.model_types[0], _stand_in(family))


def register_on_import() -> None:
    """Call `register` as soon as `AutoConfig` exists."""
    if _AUTO_CONFIG in sys.modules:
        register()
    else:
        sys.meta_path.insert(0, _AfterAutoConfig())


def _stand_in(family: Family) -> type:
    from transformers.configuration_utils import PreTrainedConfig

    class StandIn(PreTrainedConfig):
        model_type = family.model_types[0]

        def __new__(cls, **fields: Any) -> Any:
            from dsa_backend.models.converted.classes import config_class

            return config_class(family)(**fields)

    return StandIn


class _AfterAutoConfig:
    """An import finder that leaves the finding to the others."""

    def __init__(self) -> None:
        self._is_searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _AUTO_CONFIG or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            register()

        spec.loader.exec_module = execute_and_register
        return spec
