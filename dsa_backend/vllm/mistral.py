"""Mistral Large 4, whose attention layer is vLLM's and asks for our backend."""

import os
from collections.abc import Callable
from typing import Any

from torch import Tensor

from dsa_backend.vllm import index_cache, indexer, internals, kernels, support
from dsa_backend.vllm.internals import patches
from dsa_backend.vllm.queries import prepare_queries


def prepare(worker: Any) -> None:
    patches.plug_in("SparseAttnIndexer", indexer.IndexerLayer)
    patches.keep_fp32_index_scales("mistral_uses_mx_scales", index_cache.IndexerMetadata)
    if kernels.capability(worker.vllm_config.device_config.device) < support.HOPPER:
        replace_fp8_conversions()


def replace_fp8_conversions() -> None:
    """For the reason that `fp8_writers` gives."""
    # Without this fusion, the model leaves its keys to our indexer layer, and quantises the queries
    # that have no RoPE with a CUDA operator.
    fusions = filter(internals.fusion_enabled, internals.FUSIONS)
    os.environ["VLLM_ML4_FUSIONS"] = ",".join(name for name in fusions if name != "indexer_q")
    patches.wrap("fused_indexer_q_rope_quant", _index_queries)


def _index_queries(
    stock: Callable[..., Any],
    positions: Tensor,
    q: Tensor,
    angles: Tensor,
    weights: Tensor,
    softmax_scale: float,
    head_scale: float,
    is_neox: bool,
) -> tuple[Tensor | None, Tensor | None]:
    no_heads = q[:, :0]  # the model rotates its attention's queries elsewhere
    index = (q, angles, weights, softmax_scale, head_scale, not is_neox)
    return prepare_queries(positions, no_heads, angles, no_heads, *index)
