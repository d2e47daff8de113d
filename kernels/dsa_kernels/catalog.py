"""Every Hopper kernel variant that the operators can launch."""

import torch

from dsa_kernels.attention.sm90 import grouping
from dsa_kernels.attention.sm90.backward import launch as gradients
from dsa_kernels.attention.sm90.forward import launch as attention
from dsa_kernels.gqa.call import WIDTHS
from dsa_kernels.gqa.sm90 import launch as gqa
from dsa_kernels.indexer.sm90 import launch as indexer
from dsa_kernels.jit import compile_cache, driver
from dsa_kernels.jit.compile_cache import Variant
from dsa_kernels.kda.call import Recipe
from dsa_kernels.kda.sm90 import launch as kda
from dsa_kernels.loss.sm90 import launch as loss
from dsa_kernels.projection.sm90 import launch as projection

_BOTH = (False, True)


def variants() -> list[Variant]:
    found = indexer.top_k_variants() + gradients.variants() + loss.variants()
    found += projection.variants() + kda.variants()
    for fp8 in _BOTH:
        for heads in indexer.HEAD_CLASSES:
            found += indexer.variants(heads, fp8)
        for rope, window in ((False, False), (True, False), (False, True)):
            for heads in grouping.HEAD_CLASSES:
                found += attention.variants(heads, attention.Format(fp8, rope, window))
    for width in WIDTHS:
        found += gqa.variants(width, False) + gqa.variants(width, True)
        found += gqa.backward_variants(width)
    return list(dict.fromkeys(found))


def preload(
    device: torch.device,
    *,
    index_heads: int,
    index_dtype: torch.dtype,
    attention_heads: int,
    rope: bool,
    fp8_cache: bool,
    window: bool = False,
) -> None:
    """Compile or read, and load, all that one model can launch, so that serving never waits."""
    needed = indexer.variants(index_heads, index_dtype == torch.float8_e4m3fn)
    needed += attention.variants(attention_heads, attention.Format(fp8_cache, rope, window))
    _load(needed, device)


def preload_gqa(
    device: torch.device,
    *,
    index_heads: int | None,
    index_dtype: torch.dtype = torch.float8_e4m3fn,
    width: int,
    fp8_cache: bool,
) -> None:
    """As `preload`, for a grouped-query model. Without `index_heads`, it has its own indexer."""
    needed = gqa.variants(width, fp8_cache)
    if index_heads is not None:
        needed += indexer.variants(index_heads, index_dtype == torch.float8_e4m3fn)
    _load(needed, device)


def preload_layer(device: torch.device) -> None:
    """What `project_latent` and `attend_and_project` launch beyond `preload`'s kernels."""
    _load(projection.variants(), device)


def preload_kda(device: torch.device, gate_lower_bound: float) -> None:
    """What `kda` launches for BF16 inputs with a safe gate."""
    _load(kda.variants_for(Recipe(False, gate_lower_bound, 1, True)), device)


def _load(needed: list[Variant], device: torch.device) -> None:
    if driver.can_implement(device) and device.type == "cuda":
        for variant in needed:
            driver.load(compile_cache.ensure(variant), device)
