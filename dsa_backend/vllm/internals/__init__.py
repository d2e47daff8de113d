"""The backend's only contact with vLLM, which has no stable interface for a sparse indexer.

Other modules import vLLM's names from here. They resolve on first use, because vLLM loads the
plugin into processes that never run a model.
"""

from collections.abc import Iterable
from typing import Any

from dsa_backend.vllm.internals.names import PLACES
from dsa_backend.vllm.internals.release import check_release, checked, has_group, verify_all

__all__ = ["check_release", "has_group", "verify_all"]


def __getattr__(name: str) -> Any:
    if name not in PLACES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return checked(name)


def register_models(module: str, architectures: Iterable[str]) -> None:
    """vLLM imports the module only when it meets one of these architectures."""
    from vllm import ModelRegistry

    for name in set(architectures) - set(ModelRegistry.get_supported_archs()):
        ModelRegistry.register_model(name, f"{module}:{name}")


def is_batch_invariant() -> bool:
    from vllm import envs

    return bool(envs.VLLM_BATCH_INVARIANT)


def is_sm100() -> bool:
    """The engine's front end asks, which must not start CUDA."""
    from vllm.platforms import current_platform

    return bool(current_platform.is_cuda() and current_platform.is_device_capability_family(100))


def avoid_low_latency_gemm(linear: Any) -> None:
    """vLLM keeps this one, which it picks by the number of tokens, even under batch invariance."""
    linear._use_min_latency_gemm = False


def cache_scales(layer: Any) -> tuple[Any, Any]:
    """What an `Attention` layer's FP8 keys and values are multiplied by."""
    return layer._k_scale, layer._v_scale
