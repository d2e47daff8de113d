"""What the backend refuses of a model with latent attention, and of its delta layers."""

from collections.abc import Iterator
from typing import Any

from dsa_backend import models
from dsa_backend.vllm import adapters, support


def unsupported(config: Any, family: models.Family) -> Iterator[str]:
    model, speculation = config.model_config, config.speculative_config
    name, adapter = model.architecture, adapters.find(family)
    if adapter.has_dense_layers and "full_attention" in (
        model.hf_text_config.layer_types or ["full_attention"]
    ):
        yield f"{name} with full_attention layers"
    is_sharded = config.parallel_config.decode_context_parallel_size > 1
    if is_sharded and not adapter.has_context_parallelism:
        yield f"{name} with --decode-context-parallel-size above 1"
    if speculation and speculation.method in adapter.refused_speculation:
        yield f"{name} with {speculation.method} speculation"
    if adapter.is_hybrid:
        yield from (f"{name} with {option}" for option in _unsupported_by_hybrids(config, adapter))


def _unsupported_by_hybrids(config: Any, adapter: adapters.Adapter) -> Iterator[str]:
    extra = config.additional_config
    if adapter.has_pools:
        yield from _unsupported_with_pools(config)
    elif isinstance(extra, dict) and extra.get("decode_backend") == "latency_specialized":
        yield "decode_backend latency_specialized, which has attention kernels of its own"
    if config.model_config.is_mm_prefix_lm:
        yield "is_mm_prefix_lm, where image tokens attend in both directions"
    if config.cache_config.use_replayssm:
        yield "--use-replayssm"
    if support.is_recording(config):
        yield support.SELECTIONS


def _unsupported_with_pools(config: Any) -> Iterator[str]:
    model = config.model_config.hf_text_config
    if (pool := model.index_kpool) < 2 or pool & (pool - 1):
        yield f"index_kpool={pool} (only powers of two from 2)"
    if not model.index_kpool_always_select_tail:
        yield "index_kpool_always_select_tail=False"
    if any(layer.indices_from is not None for layer in models.describe(model)):
        yield "shared selections (indexer_types), which vLLM ignores"
    if model.linear_head_dim != 128:
        yield f"linear_head_dim={model.linear_head_dim} (only 128)"
    if model.linear_lower_bound is None:
        yield "linear_lower_bound=None"
    if config.parallel_config.pipeline_parallel_size > 1:
        yield "--pipeline-parallel-size above 1"
    # A hit within a pool would not restore the keys that precede it there.
    if (unit := config.cache_config.prefix_match_unit) and unit % pool:
        yield f"--prefix-match-unit {unit} (only multiples of {pool})"
