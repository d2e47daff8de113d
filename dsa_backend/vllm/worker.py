"""What a worker changes in vLLM, once it has its GPU and before it builds the model."""

from typing import Any

from dsa_backend.vllm import internals, saved, support


def prepare(config: Any) -> None:
    if not support.is_selected(config) and not support.is_converted(config):
        return
    from dsa_backend.vllm import kernels

    capability = kernels.capability(config.device_config.device)
    support.check_gpu(config, capability)
    if support.is_converted(config):  # our own model classes, which need no patch
        return
    architecture = config.model_config.architecture
    if architecture in support.V4_MODELS:
        _prepare_v4()
        return
    from dsa_backend.vllm.indexer import IndexerLayer

    if architecture == support.HUNYUAN:
        internals.substitute("hunyuan_indexer_layer", IndexerLayer, support.is_selected)
        internals.rename_weights("HYV4ForCausalLM", saved.hunyuan_weight_name)
    elif architecture == support.MISTRAL:
        internals.substitute("mistral_indexer_layer", IndexerLayer, support.is_selected)
        _adapt_writers("mistral", capability)
    else:
        _prepare_v32(capability)


def _prepare_v32(capability: int) -> None:
    from dsa_backend.vllm.backend import Attention
    from dsa_backend.vllm.indexer import IndexerLayer
    from dsa_backend.vllm.queries import prepare_queries

    # vLLM's own layer is never called, but it insists on DeepGEMM and compiles FP8 kernels.
    if capability != support.HOPPER or not internals.has_deep_gemm():
        internals.substitute("v32_indexer_layer", IndexerLayer, support.is_selected)
    internals.replace_query_preparation(prepare_queries, Attention)
    _adapt_writers("v32", capability)


def _adapt_writers(model: str, capability: int) -> None:
    """Make the model's Triton kernels run on this card, and write the bytes that Hopper's do."""
    from dsa_backend.vllm.index_cache import IndexerMetadata

    internals.keep_fp32_index_scales(f"{model}_uses_mx_scales", IndexerMetadata)
    if capability < support.HOPPER:
        from dsa_backend.vllm.software_fp8 import without_fp8_instructions

        internals.rebuild_kernels(f"{model}_fp8_kernels", without_fp8_instructions)


def _prepare_v4() -> None:
    from dsa_backend.vllm import v4, v4_metadata

    internals.substitute("v4_layer_selector", v4.select_layer, support.is_selected)
    internals.substitute("v4_indexer_layer", v4.Indexer, support.is_selected)
    internals.rename_weights("DeepseekV4ForCausalLM", saved.v4_weight_name)
    internals.keep_fp32_index_scales("v4_uses_mx_scales", v4_metadata.CacheMetadata)
