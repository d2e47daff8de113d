"""What a worker changes in vLLM, once it has its GPU and before it builds the model."""

from typing import Any

from dsa_backend.vllm import adapters, internals, refusals, support
from dsa_backend.vllm.blocks import worker as blocks
from dsa_backend.vllm.internals import patches


def prepare(worker: Any) -> None:
    config = worker.vllm_config
    if not support.is_selected(config) and not support.is_converted(config):
        return
    from dsa_backend.vllm import kernels

    family, capability = support.family_of(config), kernels.capability(config.device_config.device)
    adapter = adapters.find(family)
    refusals.check_gpu(config, capability)
    # Converted models have classes of ours, which need no patch.
    if adapter.is_hybrid:
        _prepare_hybrid(adapter)
    elif family.kind == "latent":
        _prepare_latent(adapter, capability)
    elif family.kind == "compressed":
        _prepare_compressed(adapter.group)
    elif family.kind == "blocked":
        blocks.prepare(worker, adapter.group)
    if adapter.weight_name is not None:
        patches.rename_weights(f"{adapter.group}_model", adapter.weight_name)
    if internals.is_batch_invariant():
        from dsa_backend.vllm import invariance

        invariance.prepare(worker)
    if support.is_recording(config):
        from dsa_backend.vllm.recorder import Recorder

        Recorder(worker)


def _prepare_latent(adapter: adapters.Adapter, capability: int) -> None:
    from dsa_backend.vllm.indexer import IndexerLayer

    patches.substitute(f"{adapter.group}_indexer_layer", IndexerLayer, support.is_selected)
    if adapter.has_our_layer:
        patches.substitute(f"{adapter.group}_layer", _build_layer, support.is_selected)
    if adapter.has_triton_writers:
        _adapt_writers(adapter.group, capability)


def _build_layer(**options: Any) -> Any:
    if support.is_offloading(options["vllm_config"]):
        from dsa_backend.vllm.offload import OffloadLayer

        return OffloadLayer(**options)
    from dsa_backend.vllm.layer import LatentAttention

    return LatentAttention(**options)


def _adapt_writers(group: str, capability: int) -> None:
    """Make the model's Triton kernels run on this card, and write Hopper's page formats."""
    from dsa_backend.vllm.index_cache import IndexerMetadata

    patches.keep_fp32_index_scales(f"{group}_uses_mx_scales", IndexerMetadata)
    if capability < support.HOPPER and group == "mistral":  # V3.2's layer, being ours, adapts
        from dsa_backend.vllm import fp8_writers

        fp8_writers.replace_in_mistral()


def _prepare_hybrid(adapter: adapters.Adapter) -> None:
    from dsa_backend.vllm.hybrid import attention

    patches.substitute("hybrid_attention_layer", attention.build_layer, support.is_selected)
    if adapter.has_pools:
        from dsa_backend.vllm.hybrid import pooled, pooled_delta

        patches.substitute("pooled_indexer_layer", pooled.PoolIndexerLayer, support.is_selected)
        patches.substitute("pooled_delta_layer", pooled_delta.DeltaAttention, support.is_selected)
        return
    from dsa_backend.vllm.hybrid import kimi, kimi_delta

    patches.substitute("kimi_indexer_layer", kimi.Indexer, support.is_selected)
    patches.substitute("kimi_delta_layer", kimi_delta.build_layer, support.is_selected)
    patches.wrap("kimi_delta_prefill", kimi_delta.prefill)
    patches.keep_fp32_index_scales("kimi_uses_mx_scales", kimi.IndexMetadata)


def _prepare_compressed(group: str) -> None:
    from dsa_backend.vllm import v4, v4_metadata

    patches.substitute(f"{group}_layer_selector", v4.select_layer, support.is_selected)
    patches.substitute(f"{group}_indexer_layer", v4.Indexer, support.is_selected)
    patches.keep_fp32_index_scales(f"{group}_uses_mx_scales", v4_metadata.CacheMetadata)
