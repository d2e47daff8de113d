"""Which kernels a worker runs, and loading them before it serves."""

import functools
import os
from typing import Any

import torch

from dsa_backend.vllm import internals
from dsa_backend.vllm.support import HOPPER, NAME, logger
from dsa_kernels import LatentWeights, catalog
from dsa_kernels.jit import driver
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
        catalog.preload_layer(device)
    logger.info("%s fuses the layer in steps of up to %d decoded tokens", NAME, latent.MOST_TOKENS)


@functools.cache
def take_over_delta(device: torch.device, implementation: str, gate_lower_bound: float) -> None:
    if implementation == "sm90":
        catalog.preload_kda(device, gate_lower_bound)
    logger.info("%s took over KDA's prefill with its %s kernels", NAME, implementation)


def reserve_workspace(device: torch.device, implementation: str) -> None:
    """Allocate the scratch block once, so that vLLM's memory profile counts it."""
    if implementation != "reference":
        workspace.borrow(device)


@functools.cache
def take_over(device: torch.device, implementation: str, layer: Any) -> None:
    """Load every kernel that a `warm_up` layer can reach, so that none compiles while serving."""
    if implementation == "sm90":
        if (verdict := driver.can_implement(device)) is not True:
            raise ValueError(f"The {NAME} attention backend cannot run here: {verdict.reason}")
        layer.preload(device)
    elif implementation == "portable":
        launch_every_variant(device, layer, internals.is_batch_invariant())
    logger.info(
        "%s took over %ssparse attention (%d heads, %s cache) with its %s kernels",
        NAME,
        "" if layer.index_heads is None else f"the indexer ({layer.index_heads} heads) and ",
        layer.heads,
        "FP8" if layer.fp8_cache else "unquantised",
        implementation,
    )


def launch_every_variant(device: torch.device, layer: Any, batch_invariant: bool = False) -> None:
    # One query leaves a GPU nearly idle and 1,024 fill it, so these span the launchers' choices.
    for count in (1 << power for power in range(11)):
        layer.launch(torch.zeros(count, dtype=torch.int32, device=device), batch_invariant)
