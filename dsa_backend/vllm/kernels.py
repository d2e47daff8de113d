"""Which kernels a worker runs, and loading them before it serves."""

import functools
import os

import torch

from dsa_backend.vllm import internals
from dsa_backend.vllm.internals import logger
from dsa_backend.vllm.support import HOPPER, NAME
from dsa_backend.vllm.warm_up import GroupedLayer, Layer, launch_every_variant
from dsa_kernels import LatentWeights
from dsa_kernels.portable import gpu
from dsa_kernels.projection import latent
from dsa_kernels.runtime import dispatch, workspace


def capability(device: torch.device) -> int:
    """80 for SM80. Without a GPU, the references take Hopper's paths through vLLM."""
    return gpu.describe(device).capability if device.type == "cuda" else HOPPER


def implementation(device: torch.device) -> str:
    """Asking by name makes a call that the kernels cannot take an error, not a slow step."""
    if asked := os.environ.get(dispatch.ENVIRONMENT_VARIABLE):
        return asked
    if device.type != "cuda":
        return "reference"
    return "sm90" if capability(device) == HOPPER else "portable"


def runs_as_hopper(device: torch.device, implementation: str) -> bool:
    """Only there are the fused decode step and KDA's prefill kernels of ours."""
    return implementation != "portable" and capability(device) == HOPPER


def fuses(weights: LatentWeights, tokens: int, implementation: str) -> bool:
    """Whether a step of this many decodes runs the fused operators."""
    if implementation == "reference":
        return tokens <= latent.MOST_TOKENS
    return latent.is_tuned(weights, tokens)


@functools.cache
def load_fused(device: torch.device, implementation: str) -> None:
    if implementation == "sm90":
        from dsa_kernels import catalog

        catalog.preload_layer(device)
    logger.info("%s fuses the layer in steps of up to %d decoded tokens", NAME, latent.MOST_TOKENS)


@functools.cache
def take_over_delta(device: torch.device, implementation: str, gate_lower_bound: float) -> None:
    if implementation == "sm90":
        from dsa_kernels import catalog

        catalog.preload_kda(device, gate_lower_bound)
    logger.info("%s took over KDA's prefill with its %s kernels", NAME, implementation)


def reserve_workspace(device: torch.device, implementation: str) -> None:
    """Allocate the scratch block once, so that vLLM's memory profile counts it."""
    if implementation != "reference":
        workspace.borrow(device)


@functools.cache
def take_over(device: torch.device, implementation: str, layer: Layer | GroupedLayer) -> None:
    """Load every kernel that such a layer can reach, so that none compiles while serving."""
    if implementation == "sm90":
        _preload_hopper_kernels(device, layer)
    elif implementation == "portable":
        launch_every_variant(device, layer, internals.is_batch_invariant())
    logger.info(
        "%s took over the indexer (%d heads) and sparse attention (%d heads, %s cache) "
        "with its %s kernels",
        NAME,
        layer.index_heads,
        layer.heads,
        "FP8" if layer.fp8_cache else "unquantised",
        implementation,
    )


def _preload_hopper_kernels(device: torch.device, layer: Layer | GroupedLayer) -> None:
    from dsa_kernels import catalog
    from dsa_kernels.jit import driver

    if (verdict := driver.can_implement(device)) is not True:
        raise ValueError(f"The {NAME} attention backend cannot run here: {verdict.reason}")
    if isinstance(layer, GroupedLayer):
        catalog.preload_gqa(
            device,
            index_heads=layer.index_heads,
            width=layer.width,
            fp8_cache=layer.fp8_cache,
        )
        return
    catalog.preload(
        device,
        index_heads=layer.index_heads,
        index_dtype=torch.float8_e4m3fn,
        attention_heads=layer.heads,
        rope=layer.rope and not layer.window,
        fp8_cache=layer.fp8_cache,
        window=bool(layer.window),
    )
