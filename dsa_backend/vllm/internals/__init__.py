"""The backend's only contact with vLLM, which has no stable interface for a sparse indexer.

Other modules import vLLM's names from here. They resolve on first use, because vLLM loads the
plugin into processes that never run a model.
"""

from collections.abc import Iterable
from typing import Any

from dsa_backend.vllm.internals.names import PLACES, logger
from dsa_backend.vllm.internals.release import check_release, checked, verify_all

__all__ = ["cache_scales", "check_release", "logger", "register_models", "verify_all"]


def __getattr__(name: str) -> Any:
    if name not in PLACES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return checked(name)


def register_models(module: str, architectures: Iterable[str]) -> None:
    """vLLM imports the module only when it meets one of these architectures."""
    from vllm import ModelRegistry

    for name in set(architectures) - set(ModelRegistry.get_supported_archs()):
        ModelRegistry.register_model(name, f"{module}:{name}")


def cache_scales(layer: Any) -> tuple[Any, Any]:
    """What an `Attention` layer's FP8 keys and values are multiplied by."""
    return layer._k_scale, layer._v_scale
